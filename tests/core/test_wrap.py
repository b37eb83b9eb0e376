"""`SAM.wrap` on a user's own LightningModule, against SAM written out by hand."""

import copy
import csv
import pickle
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.loops.optimization.automatic import Closure
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torchmetrics import SumMetric

from lightning_robust import ERM, SAM, audit, methods, repair
from lightning_robust.reports import export
from tests.support import SHAPE, blobs, flat_weights, loader, network, quiet_trainer, run_on_ranks

RHO = 0.3


class Mine(LightningModule):
    def __init__(self, batch_norm=True, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(batch_norm=batch_norm, dropout=dropout)

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.net.parameters(), lr=0.2, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def by_hand(module, batches, *, epochs=2, accumulate=1, clip=None, bf16=False):
    """Two backward passes, with the weights moved in place, and the second pass on a throwaway copy."""
    (optimizer,), (scheduler,) = module.configure_optimizers()

    def gradients(model, batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            loss = F.cross_entropy(model(batch[0]), batch[1])
        return torch.autograd.grad(loss, list(model.parameters()))

    for _ in range(epochs):
        for index, batch in enumerate(batches):
            moved, state = copy.deepcopy(module.net), torch.get_rng_state()
            ascent = gradients(module.net, batch)
            norm = torch.stack([gradient.norm() for gradient in ascent]).norm()
            for weight, gradient in zip(moved.parameters(), ascent, strict=True):
                weight.data += gradient * (RHO / norm)
            torch.set_rng_state(state)
            for weight, gradient in zip(module.net.parameters(), gradients(moved, batch), strict=True):
                weight.grad = gradient / accumulate + (0 if weight.grad is None else weight.grad)
            if (index + 1) % accumulate == 0 or index + 1 == len(batches):
                if clip:
                    nn.utils.clip_grad_norm_(module.net.parameters(), clip)
                optimizer.step()
                optimizer.zero_grad()
        scheduler.step()
    return module


def fitted(module, batches=None, **options):
    torch.manual_seed(1)
    trainer = quiet_trainer(**{"max_epochs": 2, **options})
    trainer.fit(module, batches or loader())
    return module


def expected(module, **options):
    torch.manual_seed(1)
    return by_hand(module, loader(), **options)


@pytest.mark.parametrize(
    ("options", "same"),
    [
        ({}, {}),
        ({"accumulate_grad_batches": 4, "gradient_clip_val": 0.1}, {"accumulate": 4, "clip": 0.1}),
        ({"precision": "bf16-mixed"}, {"bf16": True}),
        ({"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=256))]}, {}),
    ],
)
def test_equals_a_hand_written_loop(options, same):
    wrapped = fitted(SAM.wrap(Mine(), rho=RHO), **options)
    tolerance = {"atol": 5e-3, "rtol": 0} if "plugins" in options else {}
    assert_close(wrapped.state_dict(), expected(Mine(), **same).state_dict(), **tolerance)
    assert (flat_weights(wrapped) - flat_weights(fitted(Mine(), **options))).abs().max() > 0.01


def on_two_ranks():
    module = SAM.wrap(Mine(batch_norm=False, dropout=0.0), rho=RHO)
    return flat_weights(fitted(module, loader(64, 8), strategy="ddp", devices=2, accumulate_grad_batches=2))


@pytest.mark.slow
def test_two_ranks_equal_a_hand_written_loop():
    module, inputs = Mine(batch_norm=False, dropout=0.0), blobs(64)

    class Shards(list):
        epoch = 0

        def __iter__(self):
            order = torch.randperm(64, generator=torch.Generator().manual_seed(self.epoch))
            self.epoch += 1
            return (inputs[rows[rank::2]] for rows in order.split(16) for rank in range(2))

    by_hand(module, Shards(range(8)), accumulate=4)
    for weights in run_on_ranks(on_two_ranks):
        assert_close(weights, flat_weights(module))


def test_the_checkpoint_is_the_users_own_and_resumes():
    for name, module in (("plain", Mine(dropout=0.0)), ("sam", SAM.wrap(Mine(dropout=0.0), rho=RHO))):
        fitted(module, max_epochs=1).trainer.save_checkpoint(f"{name}.ckpt")
    plain, stored = torch.load("plain.ckpt"), torch.load("sam.ckpt")
    assert (list(stored), list(stored["state_dict"])) == (list(plain), list(plain["state_dict"]))
    assert stored["hyper_parameters"] == plain["hyper_parameters"]
    assert b"lightning_robust" not in Path("sam.ckpt").read_bytes()
    resumed = SAM.wrap(Mine.load_from_checkpoint("sam.ckpt"), rho=RHO)
    quiet_trainer(max_epochs=2).fit(resumed, loader(), ckpt_path="sam.ckpt")
    assert_close(resumed.state_dict(), expected(Mine(dropout=0.0)).state_dict())


class Busy(Mine):
    """Does all that a step should do once a batch."""

    def __init__(self):
        super().__init__()
        self.samples, self.history, self.calls, self.seen = SumMetric(), {"loss": []}, 0, []
        self.register_buffer("running", torch.zeros(()))
        self.noise = torch.Generator().manual_seed(0)

    def training_step(self, batch):
        inputs, target = batch.pop(0), batch.pop(0)
        inputs *= 2
        self.calls += 1
        noisy = inputs + torch.rand(inputs.shape, generator=self.noise) / self.calls
        loss = F.cross_entropy(self(noisy) * (1 + self.running), target)
        self.running += 0.1
        self.samples(len(target))
        self.history["loss"].append(loss.item())
        self.log("samples", self.samples, on_step=False, on_epoch=True)
        self.log_dict({"total": loss}, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        self.logger.log_metrics({"direct": 1.0})
        return {"loss": loss, "extra": self.calls}

    def validation_step(self, batch):
        self.log("checked", Mine.training_step(self, batch, 0))

    def on_before_backward(self, loss):
        self.seen.append("backward")

    def on_train_batch_end(self, outputs, *_):
        self.seen.append((outputs["loss"].item(), outputs["extra"]))


def busy_run(module):
    trainer = quiet_trainer(logger=CSVLogger("."), log_every_n_steps=1)
    torch.manual_seed(1)
    trainer.fit(module, loader(), loader())
    rows = csv.DictReader(Path(trainer.log_dir, "metrics.csv").read_text().splitlines())
    return module.state_dict(), module.history, module.calls, module.seen, list(rows)


def test_at_radius_zero_the_second_pass_leaves_no_trace():
    (state, *rest), (plain_state, *plain_rest) = busy_run(SAM.wrap(Busy(), rho=0)), busy_run(Busy())
    assert_close(state, plain_state, atol=0, rtol=0)
    assert rest == plain_rest


def test_logs_and_hooks_see_the_loss_at_the_modules_own_weights():
    _, history, _, seen, rows = busy_run(SAM.wrap(Busy(), rho=RHO))
    assert history["loss"][0] == busy_run(Busy())[1]["loss"][0]
    assert [loss for loss, _ in seen[1::2]] == history["loss"]
    assert (float(rows[-1]["samples"]), float(rows[-1]["total"])) == (96, pytest.approx(sum(history["loss"])))


def test_weights_outside_the_optimizer_are_not_perturbed():
    class Tempered(Mine):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, inputs):
            return self.net(inputs) / self.temperature

    module = fitted(SAM.wrap(Tempered(), rho=RHO))
    assert_close(module.net.state_dict(), expected(Mine()).net.state_dict())
    assert module.temperature.requires_grad


def test_a_step_may_skip_batches_and_serve_validation():
    class Shared(Mine):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

        def validation_step(self, batch):
            self.log("checked", self.training_step(batch, 0))

    trainer = quiet_trainer()
    Closure.warning_cache.clear()  # Lightning says this once in a process.
    with pytest.warns(UserWarning, match="returned `None`"):
        trainer.fit(SAM.wrap(Shared()), loader(), loader())
    assert trainer.callback_metrics["checked"] < 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_trains_its_own_weights(duplicate):
    module = SAM.wrap(Mine(), rho=RHO)
    assert_close(fitted(duplicate(module)).state_dict(), expected(Mine()).state_dict())
    assert_close(module.state_dict(), Mine().state_dict())


@pytest.mark.slow
def test_a_wrapped_module_compiles():
    module = SAM.wrap(Mine(), rho=RHO)
    fitted(torch.compile(module, backend="eager"))
    assert_close(module.state_dict(), expected(Mine()).state_dict())


def test_the_last_wrap_holds():
    assert_close(fitted(SAM.wrap(SAM.wrap(Mine()), rho=RHO)).state_dict(), expected(Mine()).state_dict())
    assert_close(fitted(ERM.wrap(SAM.wrap(Mine()))).state_dict(), fitted(Mine()).state_dict())


@pytest.mark.slow
def test_audit_repair_and_export_take_a_wrapped_module():
    module = fitted(SAM.wrap(Mine()))
    plain = Mine()
    plain.load_state_dict(module.state_dict())
    reports = [audit(model, loader(seed=1), checks=["classes"], verbose=False) for model in (module, plain)]
    assert reports[0].summary == reports[1].summary
    data, inputs = {"val": loader(seed=2), "test": loader(seed=1)}, blobs().tensors[0]
    options = {"objective": "worst_class_accuracy", "corruptions": [], "verbose": False}
    assert_close(*(repair(model, data, **options).model.eval()(inputs) for model in (module, plain)))
    files = export(module, input_shape=SHAPE, onnx=False)
    assert_close(torch.export.load(files["model.pt2"]).module()(inputs), plain.eval()(inputs))


def test_what_cannot_be_wrapped_is_refused():
    class Drawing(Mine):
        def training_step(self, dataloader_iter): ...

    manual = Mine()
    manual.automatic_optimization = False
    for module, remedy in ((network(), r"SAM\(network\)"), (manual, "perturb"), (Drawing(), "Take `batch`")):
        with pytest.raises(TypeError, match=remedy):
            SAM.wrap(module)
    with pytest.raises(ValueError, match="rho"):
        SAM.wrap(Mine(), rho=-1)


def test_other_methods_refuse_and_name_a_piece_that_exists():
    pieces = {}
    for name in set(methods.__all__) - {"SAM", "ERM"}:
        with pytest.raises(TypeError, match=rf"{name}\(network\)") as refusal:
            getattr(methods, name).wrap(Mine(), rho=0.1)
        if found := re.search(r"`(lightning_robust[\w.]+)`", str(refusal.value)):
            pieces[name] = pkgutil.resolve_name(found[1]).__name__
    assert (pieces["DPSGD"], pieces["TRADES"], pieces["PMH"]) == ("PrivateStep", "PGD", "MatchingPenalty")


@pytest.mark.parametrize("in_place", [False, True])
def test_a_teacher_that_the_step_averages_follows_the_real_weights_once(in_place):
    class Distils(Mine):
        def __init__(self):
            super().__init__(batch_norm=False, dropout=0.0)
            self.teacher, self.students = network(seed=1).requires_grad_(False), []

        def on_train_batch_start(self, *_):
            self.students.append(flat_weights(self.net))

        def training_step(self, batch):
            for ours, theirs in zip(self.net.parameters(), self.teacher.parameters(), strict=True):
                theirs.data = theirs.data.lerp_(ours.data, 0.1) if in_place else theirs.data.lerp(ours.data, 0.1)
            return F.cross_entropy(self(batch[0]) + 0.1 * self.teacher(batch[0]), batch[1])

    module, average = fitted(SAM.wrap(Distils(), rho=RHO)), flat_weights(network(seed=1))
    for student in module.students:
        average = average.lerp(student, 0.1)
    assert_close(flat_weights(module.teacher), average)
