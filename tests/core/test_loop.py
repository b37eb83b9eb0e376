"""The shared loop, beyond what the contract suite checks for every method."""

import logging
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

from lightning_robust import ERM, SAM, FairSAM
from lightning_robust.losses import BalancedSoftmaxLoss
from lightning_robust.penalties import Penalty
from lightning_robust.schedules import CosineDecay, StepDecay
from tests.support import blobs, flat_weights, loader, network, quiet_trainer, run_on_ranks

sgd = partial(SGD, lr=0.1)


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, *_):
        self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])


def test_erm_equals_a_hand_written_module():
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network(batch_norm=True)

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [StepLR(optimizer, 1, 0.5)]

    modules = Plain(), ERM(network(batch_norm=True), scheduler=partial(StepLR, step_size=1, gamma=0.5))
    for module in modules:
        quiet_trainer(max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=0.2).fit(module, loader(80))
    assert_close(*(module.model.state_dict() for module in modules))


def test_accumulation_is_the_mean_and_a_short_window_steps():
    accumulated, whole = ERM(network(), optimizer=sgd), ERM(network(), optimizer=sgd)
    quiet_trainer(accumulate_grad_batches=2).fit(accumulated, loader(32, 16))
    quiet_trainer().fit(whole, loader(32, 32))
    assert_close(flat_weights(accumulated), flat_weights(whole))
    trainer = quiet_trainer(accumulate_grad_batches=2, limit_train_batches=3)
    trainer.fit(ERM(network()), loader())
    assert trainer.global_step == trainer.estimated_stepping_batches == 2


@pytest.mark.parametrize("method", [SAM, FairSAM])
@pytest.mark.parametrize("overflowing_pass", [0, 1])
def test_an_overflow_in_either_pass_skips_the_step(method, overflowing_pass):
    model, passes = network(batch_norm=True), []

    def overflow(_layer, _inputs, output):
        if output.requires_grad:
            if len(passes) == overflowing_pass:
                output.register_hook(lambda gradient: gradient * torch.inf)
            passes.append(1)

    model[1].register_forward_hook(overflow)
    before, scaler = flat_weights(model), torch.amp.GradScaler("cpu", init_scale=64.0)
    quiet_trainer(max_steps=1, plugins=MixedPrecision("16-mixed", "cpu", scaler)).fit(method(model), loader())
    assert torch.equal(flat_weights(model), before)
    assert model[2].running_mean.isfinite().all()
    assert scaler.get_scale() == 32


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scheduler": partial(StepLR, step_size=1, gamma=0.5)}, [1, 1, 0.5, 0.5]),
        ({"scheduler": partial(StepLR, step_size=1, gamma=0.5), "scheduler_interval": "step"}, [1, 0.5, 0.25, 0.125]),
        ({"scheduler": CosineDecay}, [1, 0.8535534, 0.5, 0.1464466]),
        ({"scheduler": partial(CosineDecay, warmup=0.5)}, [0.5, 1, 1, 0.5]),
        ({"scheduler": partial(StepDecay, milestones=[0.5, 0.75])}, [1, 1, 0.1, 0.01]),
    ],
)
def test_schedulers_are_stepped(options, expected):
    module = ERM(network(), optimizer=sgd, learning_rate=1.0, **options)
    quiet_trainer(max_epochs=2, callbacks=[rates := Rates()]).fit(module, loader(32))
    assert rates.seen == pytest.approx(expected)


def test_plateau_follows_validation():
    module = ERM(network(), optimizer=sgd, scheduler=partial(ReduceLROnPlateau, mode="max", patience=0))
    quiet_trainer(max_epochs=3, callbacks=[rates := Rates()]).fit(module, loader(16), loader(16))
    assert rates.seen == pytest.approx([0.1, 0.1, 0.01])
    with pytest.raises(ValueError, match=r"val/loss.*not logged"):
        quiet_trainer().fit(module, loader(16))


@pytest.mark.parametrize("workers", [0, 1])
def test_resume_is_exact_with_random_transforms_and_a_decay_schedule(workers):
    class Noisy(Subset):
        def __getitems__(self, indices):
            return [(inputs + 0.1 * torch.randn_like(inputs), *rest) for inputs, *rest in super().__getitems__(indices)]

    def run(**options):
        module = SAM(network(dropout=0.3), scheduler=CosineDecay)
        data = DataLoader(Noisy(blobs(), range(32)), 16, shuffle=True, num_workers=workers)
        saving = ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)
        quiet_trainer(max_epochs=3, callbacks=saving, enable_checkpointing=True).fit(
            module, data, loader(16), **options
        )
        return flat_weights(module)

    assert torch.equal(run(), run(ckpt_path="saved/epoch=0.ckpt"))


@pytest.mark.parametrize("when", [{"train_time_interval": timedelta(microseconds=1)}, {"every_n_train_steps": 1}])
def test_checkpoints_within_an_epoch(when):
    module = SAM(network(), optimizer=sgd, scheduler=partial(StepLR, step_size=1, gamma=0.5))
    callbacks = [ModelCheckpoint("saved", save_top_k=-1, **when), rates := Rates()]
    quiet_trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True).fit(module, loader(32))
    assert len(list(Path("saved").iterdir())) == 4
    assert rates.seen == [0.1, 0.1, 0.05, 0.05]
    assert module.automatic_optimization is False


def test_a_users_penalty_sees_both_passes_and_the_perturbed_weights():
    class Spy(Penalty):
        def penalize(self, step):
            seen.append((step.update, flat_weights(step.model), step.progress))
            return step.logits.new_zeros(())

    seen = []
    quiet_trainer(max_steps=2).fit(SAM(network(), rho=0.3, penalties=[Spy()]), loader())
    assert [(update, progress) for update, _, progress in seen] == [(False, 0), (True, 0), (False, 0.5), (True, 0.5)]
    assert (seen[1][1] - seen[0][1]).norm().item() == pytest.approx(0.3)


class Dicts(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"image": blobs(12).tensors[0][index], "label": int(blobs(12).tensors[1][index])}


def test_counts_come_from_labels_or_one_announced_pass(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    for data, passes in ((Subset(blobs(), range(12)), False), (Dicts(), True)):
        module = ERM("mlp", criterion=BalancedSoftmaxLoss())
        quiet_trainer().fit(module, DataLoader(data, 5, drop_last=True))
        assert module.facts.class_counts.tolist() == [6, 4, 2]
        assert ("one pass over the data" in caplog.text) is passes


def test_unpack_batch_is_the_one_hook():
    class Swapped(ERM):
        def unpack_batch(self, batch):
            return super().unpack_batch(batch[::-1])

    inputs, target, _ = blobs().tensors
    data, module, trainer = (
        DataLoader(TensorDataset(target, inputs), 16),
        Swapped(learning_rate=0.02),
        quiet_trainer(max_epochs=5),
    )
    trainer.fit(module, data)
    assert torch.equal(torch.cat(trainer.predict(module, data)).argmax(1), target)


def one_hit_in_five(ranks):
    data = TensorDataset(torch.eye(2)[[0] * 5], torch.tensor([0, 1, 1, 1, 1]), torch.tensor([0, 0, 0, 0, 1]))
    options = {"strategy": "ddp", "devices": ranks} if ranks > 1 else {}
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.eye(2)
    return quiet_trainer(**options).test(ERM(model), DataLoader(data, 2), verbose=False)[0]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_sampler_padding_is_not_counted(ranks):
    for scores in run_on_ranks(one_hit_in_five, ranks, ranks=ranks):
        assert scores["test/accuracy"] == pytest.approx(0.2)
        assert scores["test/balanced_accuracy"] == 0.5
        assert scores["test/worst_group_accuracy"] == 0


def test_logged_keys_do_not_depend_on_groups_and_loaders_are_named():
    plain = DataLoader(TensorDataset(*blobs().tensors[:2]), 32)
    first, second = quiet_trainer().validate(ERM(network()), {"clean": plain, "shifted": loader()}, verbose=False)
    scores = first | second
    assert torch.tensor(scores["val/worst_group_accuracy"]).isnan()
    assert 0 <= scores["val/shifted_worst_group_accuracy"] <= scores["val/shifted_accuracy"] == scores["val/accuracy"]


def with_labels(target):
    return DataLoader(TensorDataset(torch.rand(len(target), 16), torch.tensor(target)), 4)


@pytest.mark.parametrize(
    ("make", "data", "error", "message"),
    [
        (lambda: ERM(network()), with_labels([0, 3]), ValueError, "label 3, out of range for 3 classes"),
        (lambda: ERM(network()), with_labels([0, -100]), ValueError, "label -100"),
        (lambda: ERM(network()), with_labels([0.5, 1]), ValueError, "not whole numbers"),
        (lambda: ERM(network(), criterion=nn.CrossEntropyLoss()), loader(), ValueError, "reduction='none'"),
        (lambda: FairSAM(network()), with_labels([0, 1]), ValueError, "group"),
        (lambda: SAM(network(), rho=-1), loader(), ValueError, "`rho` is -1"),
        (lambda: ERM(nn.Linear(16, 1)), with_labels([0, 1]), ValueError, "one logit per class"),
        (lambda: ERM("resnet81"), loader(), ValueError, "resnet18"),
        (lambda: ERM("cnn"), with_labels([0, 1]), ValueError, "takes images"),
        (lambda: ERM(network(), optimizer=sgd(network().parameters())), loader(), TypeError, "callable"),
        (lambda: ERM(network(), penalties=[nn.Identity()]), loader(), TypeError, "Penalty"),
        (lambda: ERM(network()), DataLoader([{"a": 1}]), ValueError, "unpack_batch"),
    ],
)
def test_bad_input_names_its_cause(make, data, error, message):
    with pytest.raises(error, match=message):
        quiet_trainer().fit(make(), data)


def test_a_non_finite_loss_stops_before_any_checkpoint_is_replaced():
    class Poison(Callback):
        def on_train_batch_start(self, trainer, _module, batch, _index):
            if trainer.current_epoch == 1:
                batch[0].fill_(torch.nan)

    callbacks = [Poison(), ModelCheckpoint("saved", save_last=True, save_on_exception=True)]
    with pytest.raises(FloatingPointError, match=r"non-finite.*learning rate"):
        quiet_trainer(max_epochs=2, callbacks=callbacks, enable_checkpointing=True).fit(ERM("mlp"), loader())
    assert flat_weights(ERM.load_from_checkpoint("saved/last.ckpt")).isfinite().all()


def test_the_other_lightning_package_is_refused_with_the_fix():
    class Old(pytorch_lightning.LightningDataModule):
        def train_dataloader(self):
            return loader()

    for arguments in ({"datamodule": Old()}, {"train_dataloaders": Old()}):
        with pytest.raises(TypeError, match=r"from lightning\.pytorch import"):
            quiet_trainer().fit(ERM(), **arguments)
    with pytest.raises(TypeError, match="must be a `LightningModule`"):
        pytorch_lightning.Trainer(logger=False).fit(ERM(), loader())


def test_the_first_fsdp_is_refused_by_name(monkeypatch):
    from lightning.pytorch.strategies import FSDPStrategy

    module = ERM()
    module.trainer = quiet_trainer()
    # Without a GPU, Lightning would refuse FSDP before the module could.
    monkeypatch.setattr(type(module.trainer), "strategy", FSDPStrategy())
    with pytest.raises(ValueError, match=r"FSDPStrategy.*'ddp'.*ModelParallelStrategy"):
        module.setup("fit")


def test_other_classes_than_those_trained_on_are_refused():
    class Named(LightningDataModule):
        def __init__(self, names):
            super().__init__()
            self.class_names = names

        train_dataloader = test_dataloader = staticmethod(loader)

    trainer = quiet_trainer()
    trainer.fit(ERM(), Named(["cat", "dog", "fox"]))
    trainer.save_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match="labels would not mean the same"):
        quiet_trainer().test(ERM(), Named(["dog", "cat", "fox"]), ckpt_path="a.ckpt")
