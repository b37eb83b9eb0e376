"""Training does what the user wrote. The oracle is a plain LightningModule, or a loop written out by hand."""

import copy
import math
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD
from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau, StepLR
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_robust import CAR, DPSGD, ERM, LOS, SAM, AdversarialTraining, GroupDRO
from lightning_robust.schedules import CosineDecay
from tests.core.test_loop import Rates
from tests.support import blobs, flat_weights, loader, network, quiet_trainer, run_on_ranks

sgd = partial(SGD, lr=0.1, momentum=0.9)


class Plain(LightningModule):
    def __init__(self, model, optimizer=sgd, cosine_steps=None):
        super().__init__()
        self.model, self.make_optimizer, self.cosine_steps = model, optimizer, cosine_steps

    def training_step(self, batch):
        return F.cross_entropy(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(list(self.parameters()))
        if self.cosine_steps is None:
            return optimizer
        return [optimizer], [{"scheduler": CosineAnnealingLR(optimizer, self.cosine_steps), "interval": "step"}]


class AtEpoch(Callback):
    def __init__(self, action, epoch=1):
        self.action, self.epoch = action, epoch

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch >= self.epoch and (trainer.current_epoch == self.epoch or self.action is thaw):
            self.action(trainer, module)


def thaw(_trainer, module):
    module.model.requires_grad_(True)


def halve(trainer, _module):
    trainer.optimizers[0].param_groups[0]["lr"] /= 2


def swap(trainer, module):
    trainer.optimizers = [torch.optim.Adam(module.model[5].parameters(), 0.01)]


def half_frozen():
    model = network()
    model[1].requires_grad_(False)
    return model


def decay_matrices(weights):
    groups = [[weight for weight in weights if (weight.ndim == 2) == is_matrix] for is_matrix in (True, False)]
    return sgd([{"params": groups[0], "weight_decay": 0.1}, {"params": groups[1], "lr": 0.3}])


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize(
    ("actions", "optimizer"), [([thaw], sgd), ([thaw], decay_matrices), ([halve], sgd), ([swap, thaw], sgd)]
)
def test_changes_in_mid_run_act_as_in_plain_lightning(actions, optimizer, cosine):
    plain = Plain(half_frozen(), optimizer, 6 if cosine else None)
    ours = ERM(half_frozen(), optimizer=optimizer, scheduler=CosineDecay if cosine else None)
    for module in (plain, ours):
        quiet_trainer(max_epochs=3, callbacks=[AtEpoch(action) for action in actions]).fit(module, loader(32))
    assert_close(flat_weights(ours), flat_weights(plain))


@pytest.mark.parametrize("saved_epoch", [0, 1])
def test_a_run_with_thawed_layers_resumes_exactly(saved_epoch):
    def run(model, **options):
        callbacks = [AtEpoch(thaw), ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1)]
        trainer = quiet_trainer(max_epochs=3, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(ERM(model, optimizer=sgd, scheduler=CosineDecay), loader(32), **options)
        return flat_weights(model)

    whole = run(half_frozen())
    for model in (half_frozen(), network()):
        assert torch.equal(run(model, ckpt_path=f"saved/epoch={saved_epoch}.ckpt"), whole)


def thawed_on_two_ranks(ranks):
    options = {"strategy": "ddp", "devices": 2} if ranks == 2 else {}
    trainer, module = quiet_trainer(max_epochs=2, callbacks=AtEpoch(thaw), **options), ERM(half_frozen(), optimizer=sgd)
    trainer.fit(module, loader(32, 32 // ranks))
    return flat_weights(module)


@pytest.mark.slow
def test_thawed_layers_stay_equal_on_all_ranks():
    for weights in run_on_ranks(thawed_on_two_ranks, 2):
        assert_close(weights, thawed_on_two_ranks(1))


def test_backbone_finetuning_adds_a_group_to_our_schedule():
    class Trainable(Plain):
        def __init__(self, model):
            super().__init__(model, lambda weights: sgd([w for w in weights if w.requires_grad]), 6)

    modules = Trainable(network()), ERM(network(), optimizer=sgd, scheduler=CosineDecay)
    for module in modules:
        module.backbone = module.model[1]
        quiet_trainer(max_epochs=3, callbacks=BackboneFinetuning(1)).fit(module, loader(32))
    assert not torch.equal(modules[1].model[1].weight, network()[1].weight)
    assert_close(*map(flat_weights, modules))


def test_a_callback_can_freeze_a_network_that_is_given_by_name():
    class Freeze(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.model.hidden1)
            self.before = module.model.hidden1[0].weight.clone()

        def finetune_function(self, *_):
            pass

    quiet_trainer(callbacks=[freeze := Freeze()]).fit(module := ERM("mlp"), loader(32))
    assert torch.equal(module.model.hidden1[0].weight, freeze.before)


def test_the_last_epoch_of_swa_leaves_the_averaged_weights_alone():
    module, averaged = ERM(network(batch_norm=True), optimizer=sgd), []
    watchers = [AtEpoch(lambda _, module: averaged.append(flat_weights(module)), epoch) for epoch in (1, 2)]
    quiet_trainer(max_epochs=3, callbacks=[*watchers, StochasticWeightAveraging(0.05, 2)]).fit(module, loader(32))
    assert_close(flat_weights(module), sum(averaged) / 2)
    assert_close(module.model[2].running_mean, module.model[:2](blobs(32).tensors[0]).mean(0))


def test_the_rate_that_the_finder_announces_is_the_one_scheduled():
    module, rates = ERM(network(), scheduler=CosineDecay), Rates()
    finder = LearningRateFinder(min_lr=3e-3, num_training_steps=20)
    quiet_trainer(max_epochs=4, callbacks=[finder, rates]).fit(module, loader())
    assert rates.seen == pytest.approx([module.learning_rate * (1 + math.cos(math.pi * i / 24)) / 2 for i in range(24)])


def test_a_schedule_made_in_mid_run_spans_the_rest():
    restart = AtEpoch(lambda trainer, _: trainer.strategy.setup_optimizers(trainer))
    module = ERM(network(), optimizer=sgd, scheduler=CosineDecay)
    quiet_trainer(max_epochs=2, callbacks=[restart, rates := Rates()]).fit(module, loader(32))
    assert rates.seen == pytest.approx([0.1, 0.0853553, 0.1, 0.05])


def test_a_changed_rate_lasts_while_the_head_is_retrained():
    module = LOS(network(), head_fraction=1, head_learning_rate=1.0)
    seen = []
    module.on_before_backward = lambda _: seen.append(module.trainer.optimizers[0].param_groups[0]["lr"])
    quiet_trainer(max_epochs=2, callbacks=AtEpoch(halve)).fit(module, loader(32))
    assert seen == pytest.approx([1, 0.8535534, 0.5 / 2, 0.1464466 / 2])


def test_a_schedule_on_a_stream_asks_for_steps():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(blobs(32))

    data = DataLoader(Stream(), 16)
    with pytest.raises(ValueError, match=r"Set `max_steps`;"):
        quiet_trainer().fit(ERM(network(), scheduler=CosineDecay), data)
    module = ERM(network(), optimizer=sgd, scheduler=partial(CosineDecay, total_steps=2))
    quiet_trainer(callbacks=[rates := Rates()]).fit(module, data)
    assert rates.seen == pytest.approx([0.1, 0.05])


class OwnHooks:
    """What Lightning's own guides put in a module, none of it calling `super()`."""

    def training_step(self, batch, batch_idx):
        if batch_idx == 2:
            return None
        loss = F.cross_entropy(self.model(batch[0]), batch[1], label_smoothing=0.2)
        self.log("own", loss, on_step=False, on_epoch=True)
        return {"loss": loss}

    def validation_step(self, batch):
        self.log("rising", float(self.current_epoch))

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] *= 1.1

    def configure_optimizers(self):
        optimizer = sgd(self.parameters())
        plateau = {"scheduler": ReduceLROnPlateau(optimizer, patience=0, factor=0.5), "monitor": "rising"}
        return [optimizer], [plateau, {"scheduler": StepLR(optimizer, 1, 0.7), "interval": "step", "frequency": 2}]

    def nothing(self, *_, **__):
        pass

    setup = on_train_start = on_train_epoch_end = on_before_optimizer_step = on_save_checkpoint = nothing

    def configure_callbacks(self):
        return [Rates()]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_a_subclass_with_its_own_hooks_trains_as_in_plain_lightning(accumulation):
    class Reference(OwnHooks, Plain):
        pass

    class Ours(OwnHooks, ERM):
        pass

    modules, logged = (Reference(network()), Ours(network())), []
    for module in modules:
        trainer = quiet_trainer(max_epochs=4, gradient_clip_val=0.1, accumulate_grad_batches=accumulation)
        trainer.fit(module, loader(), loader(16))
        logged.append(trainer.callback_metrics["own"])
    assert_close(*map(flat_weights, modules))
    assert_close(*logged)
    trainer.save_checkpoint("a.ckpt")
    assert torch.equal(flat_weights(Ours.load_from_checkpoint("a.ckpt", model=network())), flat_weights(module))


def test_an_own_step_under_sam_equals_a_hand_written_loop():
    class Mine(SAM):
        def __init__(self):
            super().__init__(rho=0.3, optimizer=partial(SGD, lr=0.1))
            self.model = network(batch_norm=True)

        def training_step(self, batch):
            draws.append(torch.rand(()))
            loss = F.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.2)
            self.log("own", loss, on_step=False, on_epoch=True)
            return loss

    draws, losses, model = [], [], network(batch_norm=True)
    for inputs, target, _ in loader(32):
        losses.append(F.cross_entropy(model(inputs), target, label_smoothing=0.2))
        ascent, moved = torch.autograd.grad(losses[-1], list(model.parameters())), copy.deepcopy(model)
        for weight, gradient in zip(moved.parameters(), ascent, strict=True):
            weight.data += 0.3 * gradient / torch.cat([part.flatten() for part in ascent]).norm()
        F.cross_entropy(moved(inputs), target, label_smoothing=0.2).backward()
        for weight, perturbed in zip(model.parameters(), moved.parameters(), strict=True):
            weight.data -= 0.1 * perturbed.grad
    trainer = quiet_trainer()
    trainer.fit(module := Mine(), loader(32))
    assert_close(module.model.state_dict(), model.state_dict())
    assert_close(trainer.callback_metrics["own"], sum(losses).detach() / 2)
    assert draws[0] == draws[1] != draws[2] == draws[3]


@pytest.mark.parametrize("style", ["super", "manual", "training_loss"])
def test_a_step_that_uses_the_method_itself_is_taken_once(style):
    class Mine(SAM):
        def training_step(self, batch, batch_idx):
            if style == "super":
                return super().training_step(batch, batch_idx)
            loss = self.training_loss(self.unpack_batch(batch))
            if style == "manual":
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

    modules = Mine(network(), optimizer=sgd), SAM(network(), optimizer=sgd)
    for module in modules:
        quiet_trainer().fit(module, loader(48))
    assert torch.equal(*map(flat_weights, modules))


@pytest.mark.parametrize("method", [CAR, GroupDRO, AdversarialTraining, DPSGD])
def test_methods_that_need_more_than_a_loss_refuse_an_own_step(method):
    own = type("Mine", (method,), {"training_step": Plain.training_step, "__module__": __name__})
    module = own(network(), **({"noise_multiplier": 1.0} if method is DPSGD else {}))
    with pytest.raises((TypeError, ValueError), match="training_step"):
        quiet_trainer().fit(module, loader(32))
    assert torch.equal(flat_weights(module), flat_weights(network()))


def test_a_wrapped_modules_step_is_not_dropped_in_silence():
    class Mine(Plain):
        def forward(self, inputs):
            return self.model(inputs)

    with pytest.warns(UserWarning, match=r"neither its `training_step`.*SAM.wrap.*derive Mine from ERM or SAM"):
        quiet_trainer().fit(SAM(Mine(network())), loader(16))


def test_the_users_callbacks_stay_and_ours_leave_with_their_module():
    trainer = quiet_trainer(callbacks=[first := Rates(), second := AtEpoch(halve)])
    callbacks = trainer.callbacks
    trainer.test(AdversarialTraining(network()), loader(6), verbose=False)
    assert trainer.callbacks is callbacks and callbacks[:2] == [first, second] and len(callbacks) == 3
    assert "test/robust_accuracy" not in trainer.test(ERM(network()), loader(6), verbose=False)[0]
    assert trainer.callbacks == [first, second]


def test_sam_steps_a_sparse_embedding_as_a_dense_one():
    data, weights = DataLoader(TensorDataset(torch.arange(80).view(16, 5) % 7, torch.arange(16) % 2), 16), []
    for sparse in (False, True):
        torch.manual_seed(1)
        model = nn.Sequential(nn.EmbeddingBag(20, 4, sparse=sparse), nn.Linear(4, 2))
        quiet_trainer().fit(SAM(model, rho=1.0, optimizer=partial(SGD, lr=0.5)), data)
        weights.append(flat_weights(model))
    assert_close(*weights)
    assert model[0].weight.grad.is_sparse


def test_scheduled_accumulation_acts_as_in_plain_lightning_and_the_schedule_spans_it():
    plain, ours = Plain(network(), cosine_steps=6 + 2 + 2), ERM(network(), optimizer=sgd, scheduler=CosineDecay)
    for module in (plain, ours):
        quiet_trainer(max_epochs=3, callbacks=GradientAccumulationScheduler({1: 4})).fit(module, loader())
    assert_close(flat_weights(ours), flat_weights(plain))
    assert ours.progress == 1
    with pytest.raises(ValueError, match="sampling rate"):
        quiet_trainer(callbacks=GradientAccumulationScheduler({1: 4})).fit(DPSGD(noise_multiplier=1), loader())


class WarmsUp:
    def configure_optimizers(self):
        return sgd(self.parameters())

    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] = 0.01 * (self.global_step + 1)


class FollowsEachValidation:
    def configure_optimizers(self):
        scheduler = ReduceLROnPlateau(optimizer := sgd(self.parameters()), "max", patience=0, factor=0.5)
        entry = {"scheduler": scheduler, "monitor": "mine", "interval": "step", "frequency": 3}
        return {"optimizer": optimizer, "lr_scheduler": entry}

    def validation_step(self, batch, batch_idx):
        self.log("mine", F.cross_entropy(self.model(batch[0]), batch[1]))


@pytest.mark.parametrize("hooks", [WarmsUp, FollowsEachValidation])
def test_a_rate_that_changes_within_epochs_does_so_as_in_plain_lightning(hooks):
    plain, ours = (type("Mine", (hooks, base), {})(network()) for base in (Plain, ERM))
    for module in (plain, ours):
        quiet_trainer(max_epochs=2, val_check_interval=3).fit(module, loader(), loader(16))
    assert_close(flat_weights(ours), flat_weights(plain))
    assert ours.global_step == 12 and ours.trainer.optimizers[0].param_groups[0]["lr"] != 0.1


def test_an_optimizer_gets_the_loss_once_from_its_closure():
    once = partial(torch.optim.LBFGS, lr=0.1, max_iter=1)
    plain, ours = Plain(network(), once), ERM(network(), optimizer=once)
    for module in (plain, ours):
        quiet_trainer().fit(module, loader())
    assert_close(flat_weights(ours), flat_weights(plain))
    with pytest.raises(ValueError, match="LBFGS evaluates the loss several times"):
        quiet_trainer().fit(ERM(network(), optimizer=torch.optim.LBFGS), loader())


def test_a_forward_that_training_passes_by_is_named(recwarn):
    class Inverts(ERM):
        def forward(self, inputs):
            return self.model(1 - inputs)

    class TrainsOnIt(Inverts):
        def training_loss(self, batch):
            return F.cross_entropy(self(batch.inputs), batch.target)

    for method in (Inverts, TrainsOnIt, ERM):
        quiet_trainer(max_steps=1).fit(method(network()), loader())
    (told,) = (str(own.message) for own in recwarn if "`forward`" in str(own.message))
    assert "Inverts" in told
