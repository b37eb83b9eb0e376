"""What a step of DPSGD computes."""

import math

import pytest
import timm
import torch
import torchvision
from lightning.pytorch import Callback, seed_everything
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust.privacy import AutomaticClipping, BoundedAdaptiveClipping, ConstantClipping, replace_batch_norm
from lightning_robust.privacy._randomness import Randomness
from tests.privacy.fits import drawn, fit, numbered, private, sgd
from tests.privacy.oracles import flat, one_at_a_time
from tests.support import flat_weights, network, run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:`insecure_seed`", "ignore:BatchNorm couples")


def no_gradient(logits, target):
    return 0 * logits.sum(1)


@pytest.mark.parametrize("parts", [1, 2])
def test_without_noise_or_clipping_it_is_plain_training_on_the_drawn_batches(parts):
    module = private(noise_multiplier=0, clipping=ConstantClipping(1e6, normalize=False))
    watch = fit(module, max_epochs=2, accumulate_grad_batches=parts)
    optimizer = sgd((plain := network()).parameters())
    for index, (inputs, target, _) in enumerate(watch.batches, start=1):
        (F.cross_entropy(plain(inputs), target, reduction="sum") / (8 * parts)).backward()
        if index % parts == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(flat_weights(module.model), flat_weights(plain))
    assert module.ledger.steps == watch.trainer.global_step == 16 // parts
    assert module.epsilon == math.inf
    assert not module.privacy_statement()["guarantee_holds"]


def test_steps_follow_the_papers_algorithm():
    clipping = BoundedAdaptiveClipping(0.5, initial_bound=0.8)
    module = private(network().double(), noise_multiplier=0, clipping=clipping, insecure_seed=0)
    watch = fit(module, max_epochs=3, precision="64-true")
    plain, bound, bounds = network().double(), float(torch.tensor(0.8)), []
    for inputs, target, _ in watch.batches:
        rows = one_at_a_time(plain, inputs.double(), target)
        norms = rows.norm(dim=1)
        step = (rows / norms.clamp(min=bound)[:, None]).sum(0) / 8
        nn.utils.vector_to_parameters(flat_weights(plain) - 0.1 * step, plain.parameters())
        bound = max(0.5, bound * math.exp(0.2 * (min(1, int((norms > 2.5 * bound).sum()) / 8) - 0.5)))
        bounds.append(bound)
    assert_close(flat_weights(module.model), flat_weights(plain))
    assert watch.bounds[: len(bounds)] == pytest.approx(bounds)
    assert min(bounds) == 0.5


@pytest.mark.parametrize(
    ("clipping", "deviation"),
    [
        (lambda: ConstantClipping(5.0), 2.0),
        (lambda: ConstantClipping(5.0, normalize=False), 10.0),
        (AutomaticClipping, 2.0),
        (lambda: BoundedAdaptiveClipping(count_noise_ratio=1.0), 2.0 * 2**0.5),
        (lambda: BoundedAdaptiveClipping(initial_bound=3.0, adaptation_rate=3.0, normalize=False), 6 * 1.01**0.5),
    ],
)
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_the_noise_has_the_stated_deviation(clipping, deviation, precision):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 4000))
    module = private(model, noise_multiplier=2.0, clipping=clipping(), criterion=no_gradient)
    (gradient,) = fit(module, max_steps=1, accumulate_grad_batches=2, precision=precision).gradients
    assert 16 * gradient.std().item() == pytest.approx(deviation, rel=0.02)
    assert not torch.equal(gradient, gradient.bfloat16().float())


def test_the_count_has_the_stated_noise():
    class Recording(BoundedAdaptiveClipping):
        def update(self, fraction):
            counts.append(8 * float(fraction))

    counts = []
    module = private(clipping=Recording(count_noise_ratio=2.0), criterion=no_gradient, insecure_seed=0)
    fit(module, numbered(1200))
    assert torch.tensor(counts).square().mean().sqrt().item() == pytest.approx(5**0.5, rel=0.15)


def test_the_bound_stays_finite_and_positive():
    clipping = BoundedAdaptiveClipping(0, adaptation_rate=1000)
    for fraction in (-5.0, -5.0, 5.0, 5.0, math.inf):
        clipping.update(torch.tensor(fraction))
        assert 0 < clipping.bound < math.inf


@pytest.mark.parametrize("floor", [0.0, 0.3, 0.9])
def test_mean_estimation_settles_at_its_closed_form(floor):
    class Mean(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).expand(-1, 2)

    class Cooling(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            trainer.optimizers[0].param_groups[0]["lr"] = 1.2 * float(module.clipping.bound)

    model = Mean(1, 1, bias=False)
    nn.init.constant_(model.weight, 0.5)
    module = private(
        model,
        noise_multiplier=0,
        clipping=BoundedAdaptiveClipping(floor, adaptation_rate=1.0),
        criterion=lambda mean, value: 0.5 * (mean[:, 0] - value) ** 2,
    )
    data = DataLoader(TensorDataset(torch.ones(10, 1), torch.tensor([0] * 6 + [1] * 4)), 10)
    fit(module, data, max_steps=70, callbacks=[Cooling()])
    assert model.weight.item() == pytest.approx(min(0.4, 2 * floor / 3), abs=2e-3)


def test_the_physical_batch_size_changes_nothing_but_the_passes():
    outcomes = []
    for limit in (4, 16, None):
        module, sizes = private(max_physical_batch_size=limit, insecure_seed=3), []
        module.model.register_forward_pre_hook(lambda _, args, sizes=sizes: sizes.append(len(args[0])))
        fit(module, numbered(64, 32), max_epochs=2)
        assert max(sizes) == limit if limit else max(sizes) > 16
        outcomes.append(module.state_dict())
    assert_close(outcomes[0], outcomes[2])
    assert_close(outcomes[1], outcomes[2])


def test_a_non_finite_record_adds_nothing_and_raises_nothing():
    data = numbered(8, 8)
    data.dataset.tensors[0][0], data.dataset.tensors[0][1] = math.nan, math.inf
    watch = fit(private(noise_multiplier=0, clipping=ConstantClipping(1e-3)), data, detect_anomaly=True)
    rows = one_at_a_time(network(), *data.dataset[2:][:2])
    assert_close(watch.gradients[0], F.normalize(rows).sum(0) / 8)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_the_trainers_gradient_clipping_applies_to_the_noisy_gradient(precision):
    module = private()
    fit(module, max_steps=1, gradient_clip_val=1e-3, precision=precision)
    assert flat(w.grad for w in module.model.parameters()).float().norm().item() == pytest.approx(1e-3, rel=0.02)


def test_no_seed_replays_draws_noise_dropout_or_augmentation():
    class Augmented(TensorDataset):
        def __getitem__(self, index):
            return torch.rand(16), *super().__getitem__(index)[1:]

    def run():
        seed_everything(0, verbose=False)
        module, masks = private(network(dropout=0.5), criterion=no_gradient), []
        module.model[4].register_forward_hook(lambda _, __, output: masks.append(output[0] == 0))
        watch = fit(module, DataLoader(Augmented(*numbered(128).dataset.tensors), 32))
        pixels = torch.stack([batch[0][0] for batch in watch.batches])
        return drawn(watch), torch.stack(watch.gradients).tolist(), torch.stack(masks[-4:]).tolist(), pixels.tolist()

    assert all(first != second for first, second in zip(run(), run(), strict=True))


def test_the_reproducible_option_warns_and_voids_the_statement():
    with pytest.warns(UserWarning, match="not private"):
        modules = [private(network(dropout=0.2), insecure_seed=5) for _ in range(2)]
    for module in modules:
        torch.manual_seed(0)
        fit(module)
    assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)
    assert not modules[0].privacy_statement()["guarantee_holds"]


def on_ranks(ranks):
    options = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    same = private(noise_multiplier=0, insecure_seed=1)
    watch = fit(same, numbered(64, 8 // ranks), max_epochs=2, accumulate_grad_batches=2, **options)
    secret = private(nn.Sequential(nn.Flatten(), nn.Linear(16, 4000)), noise_multiplier=2.0, criterion=no_gradient)
    noisy = fit(secret, numbered(64, 32 // ranks), max_epochs=2, **options)
    refusal = None
    if ranks > 1:
        rows = torch.randperm(64, generator=torch.Generator().manual_seed(watch.trainer.global_rank))
        with pytest.raises(ValueError, match="different training data") as refusal:
            fit(private(), DataLoader(torch.utils.data.Subset(numbered().dataset, rows), 8), **options)
        # Sorted by class, the ranks' labels agree though their records do not.
        inputs, target, _ = numbered().dataset[rows]
        by_class = torch.utils.data.TensorDataset(inputs[target.argsort(stable=True)], target.sort().values)
        with pytest.raises(ValueError, match="different training data"):
            fit(private(), DataLoader(by_class, 8), **options)
    return same.state_dict(), drawn(watch), secret.state_dict(), drawn(noisy), noisy.gradients[0], bool(refusal)


def test_two_ranks_are_one_process_on_the_union():
    first, second = run_on_ranks(on_ranks, 2)
    alone = on_ranks(1)
    for same_or_secret in (0, 2):
        assert_close(first[same_or_secret], second[same_or_secret], rtol=0, atol=0)
        assert not set(sum(first[same_or_secret + 1], [])) & set(sum(second[same_or_secret + 1], []))  # noqa: RUF017
    assert_close(first[0], alone[0])
    for step in range(0, 16, 2):
        union = [record for rank in (first, second) for batch in rank[1][step : step + 2] for record in batch]
        assert sorted(union) == sorted(alone[1][step] + alone[1][step + 1])
    assert_close(first[2]["ledger.steps"], alone[2]["ledger.steps"])
    assert 32 * first[4].std().item() == pytest.approx(2 * 1.01**0.5, rel=0.02)


def images(side):
    return DataLoader(TensorDataset(torch.rand(4, 3, side, side), torch.arange(4) % 3), 4)


@pytest.mark.parametrize("batch_norm", ["auto", "freeze"])
def test_an_unedited_resnet_trains_and_loads_into_a_plain_one(batch_norm):
    def resnet():
        # Narrow, since the gradients of the full ResNet-18 are checked elsewhere.
        block = torchvision.models.resnet.BasicBlock
        return nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), block(64, 64), nn.Flatten(), nn.Linear(256, 3))

    module, data = private(model := resnet(), batch_norm=batch_norm), images(4)
    with pytest.warns(UserWarning, match="BatchNorm couples records"):
        trainer = fit(module, data).trainer
    trainer.test(module, data, verbose=False)
    fit(module.train(), data)
    assert module.model is model
    assert not any(
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks for layer in model.modules()
    )
    plain = resnet() if batch_norm == "freeze" else replace_batch_norm(resnet())
    assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
    plain.load_state_dict(model.state_dict())
    assert_close(plain.eval()(data.dataset.tensors[0]), module.eval()(data.dataset.tensors[0]))


def test_an_unedited_vit_trains():
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, num_classes=3, drop_path_rate=0.1)
    before = [weight.clone() for weight in model.parameters()]
    fit(private(model), images(32), precision="bf16-mixed")
    assert all(new.isfinite().all() and (new != old).any() for new, old in zip(model.parameters(), before, strict=True))


def audited_epsilon(module, canaries=2000):
    """A lower bound on ε from one run (Steinke, Nasr and Jagielski, 2023), at 99.9% confidence and δ = 0.

    Each canary has a huge gradient along its own coordinate, and is in the data by the toss of a coin. The audit
    guesses that those whose weights moved most were in, and those that moved least were out.
    """
    is_in = torch.rand(canaries, generator=torch.Generator().manual_seed(0)) < 0.5
    members = is_in.nonzero()
    fit(module, DataLoader(TensorDataset(members, torch.zeros(len(members), dtype=torch.long)), 500), max_steps=8)
    order = module.model[0].weight[:, 0].argsort()
    right = int(is_in[order[:200]].sum() + (~is_in[order[-200:]]).sum())
    accuracy = stats.beta.ppf(1e-3, right, 400 - right + 1)
    return math.log(accuracy / (1 - accuracy))


@pytest.mark.parametrize("fault", [None, "too little noise", "no clipping"])
def test_gradient_canaries_stay_below_the_claim_and_catch_a_broken_mechanism(fault, monkeypatch):
    if fault == "too little noise":
        add_noise = Randomness.add_noise
        monkeypatch.setattr(Randomness, "add_noise", lambda self, values, size: add_noise(self, values, size / 5))
    elif fault == "no clipping":
        monkeypatch.setattr(BoundedAdaptiveClipping, "weights", lambda self, norms: torch.ones_like(norms))
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.zeros(2000, 2), freeze=False), nn.Flatten())
    module = private(model, target_epsilon=2.0, criterion=lambda logits, _: 1e3 * logits[:, 0], insecure_seed=0)
    lower_bound = audited_epsilon(module)
    assert lower_bound > module.epsilon if fault else 0 < lower_bound < module.epsilon


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_on_a_gpu(precision):
    module = private(nn.Sequential(nn.Flatten(), nn.Linear(16, 4000)), criterion=no_gradient)
    (gradient,) = fit(module, max_steps=1, accelerator="gpu", devices=1, precision=precision).gradients
    assert 8 * gradient.std().item() == pytest.approx(1.005, rel=0.02)
