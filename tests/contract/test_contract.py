"""What every method promises. Methods are found by discovery."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import OneCycleLR, StepLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset

import lightning_robust
from lightning_robust import ERM, RobustModule
from lightning_robust.methods._random_streams import seed_batch
from lightning_robust.privacy import ConstantClipping
from tests.contract.cases import METHODS, build, case
from tests.support import blobs, flat_weights, loader, network, quiet_trainer, run_on_ranks

sgd = partial(SGD, lr=0.1)


@pytest.fixture(params=METHODS)
def name(request):
    if reason := case(request.param).exempt.get(request.function.__name__):
        pytest.skip(reason)
    return request.param


def fit(module, data=None, *, ckpt_path=None, **options):
    torch.manual_seed(0)
    trainer = quiet_trainer(**options)
    trainer.fit(module, loader() if data is None else data, ckpt_path=ckpt_path)
    return trainer


def test_is_public_and_steps_its_own_optimizer(name):
    assert getattr(lightning_robust, name) is METHODS[name]
    module, moved = build(name, network()), []

    def training_step(*arguments):
        before = flat_weights(module.model)
        loss = METHODS[name].training_step(module, *arguments)
        moved.append(not torch.equal(flat_weights(module.model), before))
        return loss

    module.training_step = training_step
    fit(module, max_steps=2)
    assert moved == [True, True]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_learns(name, precision):
    module = build(name, network(), learning_rate=0.03)
    trainer = fit(module, max_epochs=6, precision=precision)
    (scores,) = trainer.test(module, loader(seed=1), verbose=False)
    assert scores["test/balanced_accuracy"] > 0.9
    assert module.automatic_optimization is False


def test_equals_its_baseline_at_zero_strength(name):
    setup = case(name)
    if setup.zero_strength is None:
        pytest.skip("has no zero-strength setting")
    method = build(name, network(dropout=0.2), optimizer=sgd, **setup.zero_strength())
    baseline = setup.baseline(network(dropout=0.2), optimizer=sgd, **setup.baseline_arguments())
    for module in (method, baseline):
        fit(module, max_epochs=3)
    assert_close(flat_weights(method.model), flat_weights(baseline.model))


def trained_logits(make):
    """With nothing but the objective to tell two methods apart.

    There is no dropout to notice other random draws, every batch is the whole data, and Adam ignores a loss's scale.
    """
    module = make(network(), optimizer=partial(Adam, lr=0.02))
    fit(module, loader(48, 48), max_epochs=8)
    logits = module.eval()(blobs(seed=1).tensors[0]).detach()
    return logits - logits.mean(1, keepdim=True)


def assert_trains_differently(method, baseline):
    own, plain = trained_logits(method), trained_logits(baseline)
    assert (own - plain).norm() > 1e-3 * plain.norm(), "the method trains like its baseline"


def test_differs_from_erm_and_its_baseline_at_full_strength(name):
    setup = case(name)
    assert_trains_differently(partial(build, name), ERM)
    if setup.baseline is not ERM:
        assert_trains_differently(partial(build, name), partial(setup.baseline, **setup.baseline_arguments()))


class Inert(RobustModule):
    """Looks like a method, and is ERM: its attack is unused, its penalty detached, and its weight only a scale."""

    def training_loss(self, batch):
        attacked = batch.inputs + 0.1 * torch.randn_like(batch.inputs)
        return 3 * self.objective(self.model, batch) + self.model(attacked).detach().square().mean()


@pytest.mark.parametrize(
    "inert",
    [
        Inert,
        partial(build, "SAM", rho=0.0),
        partial(build, "DPSGD", noise_multiplier=1e-9, clipping=ConstantClipping(1e3)),
    ],
    ids=["its own", "switched off", "neither clipped nor noisy"],
)
def test_a_method_that_is_erm_fails_the_contract(inert):
    with pytest.raises(AssertionError, match="trains like its baseline"):
        assert_trains_differently(inert, ERM)


def test_loop_equals_the_automatic_one(name):
    class Automatic(METHODS[name]):
        def setup(self, stage):
            super().setup(stage)
            self.automatic_optimization = True

        def training_step(self, batch, batch_idx):
            seed_batch(self._run_seed, self.current_epoch, batch_idx, 0, self.device)
            return self.training_loss(self.unpack_batch(batch))

        def configure_gradient_clipping(self, optimizer, *args, **kwargs):
            # Lightning's own call passes keywords; the manual loop's must not clip a second time.
            if kwargs:
                super().configure_gradient_clipping(optimizer, **kwargs)

    options = {
        "optimizer": partial(SGD, lr=0.1, momentum=0.9),
        "scheduler": partial(StepLR, step_size=1, gamma=0.5),
    }
    manual = build(name, network(batch_norm=True), **options)
    automatic = Automatic(network(batch_norm=True), **{**case(name).arguments(), **options})
    for module in (manual, automatic):
        fit(module, loader(80), max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=0.3)
    assert_close(manual.model.state_dict(), automatic.model.state_dict(), rtol=0, atol=0)


def test_one_optimizer_step_is_one_global_step(name):
    checkpoints = ModelCheckpoint("saved", every_n_train_steps=2, save_top_k=-1)
    trainer = fit(build(name, network()), loader(64), max_steps=4, callbacks=[checkpoints], enable_checkpointing=True)
    assert trainer.global_step == 4
    assert len(list(Path("saved").glob("*.ckpt"))) == 2


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "fp16"])
def test_gradient_clipping_sets_the_step_length(name, precision):
    module = build(name, network(), optimizer=partial(SGD, lr=0.5))

    class Before(Callback):
        def on_train_batch_start(self, *_):
            self.weights = flat_weights(module.model)

    scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
    options = (
        {"plugins": MixedPrecision("16-mixed", "cpu", scaler)} if precision == "fp16" else {"precision": precision}
    )
    fit(module, max_steps=1, gradient_clip_val=1e-3, callbacks=[before := Before()], **options)
    assert (flat_weights(module.model) - before.weights).norm().item() == pytest.approx(5e-4, rel=0.01)


def test_batch_norm_sees_each_batch_once_and_frozen_layers_stay_frozen(name):
    model = network(batch_norm=True)
    frozen = model[1].weight.requires_grad_(False).clone()
    model[4].eval()
    fit(build(name, model), max_epochs=2)
    assert model[2].num_batches_tracked == 12
    assert torch.equal(model[1].weight, frozen)
    assert model[2].training and not model[4].training


def test_loads_safely_with_nothing_typed_again(name):
    module = build(name, "mlp", optimizer=sgd)
    fit(module, max_epochs=4).save_checkpoint("a.ckpt")
    assert torch.load("a.ckpt", weights_only=True)["lightning_robust"]["format_version"] == 2
    loaded = RobustModule.load_from_checkpoint("a.ckpt")
    assert type(loaded) is METHODS[name]
    assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0, equal_nan=True)
    inputs = blobs().tensors[0]
    assert torch.equal(loaded.eval()(inputs), module.eval()(inputs))


def test_resume_is_exact(name):
    def make(seed):
        cycle = partial(OneCycleLR, max_lr=0.02, total_steps=13)
        model = network(batch_norm=name != "DPSGD", dropout=0.2, seed=seed)
        return build(name, model, optimizer=Adam, scheduler=cycle, scheduler_interval="step")

    whole, checkpoints = make(0), ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
    fit(whole, loader(48, shuffle=True), max_epochs=4, callbacks=[checkpoints], enable_checkpointing=True)
    for epoch in range(3):
        resumed = make(1)
        torch.manual_seed(7)
        quiet_trainer(max_epochs=4).fit(resumed, loader(48, shuffle=True), ckpt_path=f"saved/epoch={epoch}.ckpt")
        assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0, equal_nan=True)


def train_on_two_ranks(name):
    data = blobs()
    _, target, group = data.tensors
    # Even positions go to rank 0, which so never sees the last class or group.
    narrow = ((target < 2) & (group == 0)).nonzero()[:24, 0]
    rows = torch.stack([narrow, torch.arange(24)], 1).flatten().tolist()
    reductions = []

    class CountReductions(Callback):
        def on_fit_start(self, trainer, module):
            trainer.model.register_comm_hook(
                None, lambda _, bucket: reductions.append(1) or allreduce_hook(None, bucket)
            )

        def on_train_start(self, trainer, module):
            trainer.train_dataloader.sampler.shuffle = False

    module = build(name, network(batch_norm=name != "DPSGD"))
    callbacks = [] if name == "DPSGD" else [CountReductions()]
    trainer = quiet_trainer(strategy="ddp", devices=2, max_epochs=4, accumulate_grad_batches=2, callbacks=callbacks)
    trainer.fit(module, DataLoader(Subset(data, rows), 6), loader(15, 4))
    return module.state_dict(), len(reductions), trainer.global_step, trainer.callback_metrics["val/accuracy"]


def test_two_ranks_stay_equal(name):
    (first, reductions, steps, score), (second, _, _, other_score) = run_on_ranks(train_on_two_ranks, name)
    assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    assert all(value.isfinite().all() for key, value in first.items() if key.startswith("model."))
    assert score == other_score
    assert steps == 8
    assert name == "DPSGD" or reductions == steps
