"""PMH as a module: where its covariance comes from, and where it goes."""

from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler

from lightning_robust import CORAL, ERM, PMH, IRMv1
from lightning_robust.attacks import PGD
from lightning_robust.data import ShiftedDataModule
from lightning_robust.nuisance import (
    AttackEstimator,
    AugmentationEstimator,
    CoordinateEstimator,
    CovarianceFile,
    DiagonalCovariance,
    DomainEstimator,
    EigengapWarning,
    LightingShift,
    LowRankCovariance,
    PairEstimator,
    water_fill,
)
from lightning_robust.penalties import MatchingPenalty, Penalty
from tests.matching.oracles import dense, overlap
from tests.support import blobs, flat_weights, loader, network, quiet_trainer

LIGHTING = LightingShift().covariance((1, 8, 8))


def fit(module, data=None, **options):
    torch.manual_seed(0)
    trainer = quiet_trainer(**options)
    trainer.fit(module, loader() if data is None else data)
    return trainer


def test_it_is_erm_with_the_penalty():
    covariance = LowRankCovariance(torch.randn(16, 2))
    method = PMH(network(batch_norm=True, dropout=0.2), covariance=covariance)
    composed = ERM(network(batch_norm=True, dropout=0.2), penalties=[MatchingPenalty(covariance)])
    plain = ERM(network(batch_norm=True, dropout=0.2))
    for module in (method, composed, plain):
        fit(module, max_epochs=2)
    assert_close(flat_weights(method.model), flat_weights(composed.model))
    assert not torch.allclose(flat_weights(method.model), flat_weights(plain.model))


@pytest.mark.parametrize("estimator", [AugmentationEstimator(), PairEstimator()])
def test_it_estimates_the_lighting_before_training(estimator):
    module = PMH(covariance=estimator)
    fit(module, ShiftedDataModule(), max_steps=1)
    assert overlap(module.covariance, LIGHTING.eigenpairs()[1]) > 0.999
    assert module.covariance.trace() == pytest.approx(LIGHTING.trace(), rel=0.06)


def test_it_aligns_the_second_domain():
    module = PMH(covariance=DomainEstimator(rank=1))
    fit(module, ShiftedDataModule(shift=partial(torch.add, other=0.5)), max_steps=1)
    assert_close(dense(module.covariance), torch.full((64, 64), 0.25))


def test_samples_that_the_sampler_leaves_out_stay_out_of_the_estimate():
    data, module = blobs(), PMH(network(), covariance=CoordinateEstimator([0]))
    fit(module, DataLoader(data, 8, sampler=SubsetRandomSampler(range(10))), max_steps=1)
    assert module.covariance.trace() == pytest.approx(data.tensors[0][:10, 0, 0, 0].var(correction=0).item())


def test_a_failed_eigengap_warns_before_the_first_step():
    noise = AugmentationEstimator([lambda inputs: inputs + torch.randn_like(inputs)], rank=5)

    class Stop(Callback):
        def on_train_start(self, *_):
            raise InterruptedError

    with pytest.warns(EigengapWarning, match="is failed"), pytest.raises(InterruptedError):
        fit(PMH(network(), covariance=noise), loader(6000, 500), callbacks=[Stop()])


def test_a_stored_estimate_with_a_failed_eigengap_warns_again():
    LowRankCovariance.from_matrix(torch.eye(16), rank=3).save("sigma.npz")
    with pytest.warns(EigengapWarning, match="rank 3 is failed"):
        PMH(covariance=CovarianceFile("sigma.npz"))


@pytest.mark.filterwarnings("ignore::lightning_robust.nuisance.EigengapWarning")
@pytest.mark.parametrize(
    ("refresh_every", "changes"), [(None, [True] * 3), (2, [False, True, False]), (0, [False] * 3)]
)
def test_attack_directions_are_estimated_again_on_a_schedule(refresh_every, changes):
    seen = []

    class Watch(Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append(module.covariance.factor)

    module = PMH(network(), covariance=AttackEstimator(PGD(0.1, steps=1), rank=2), refresh_every=refresh_every)
    fit(module, loader(32), max_epochs=4, callbacks=[Watch()])
    assert [not torch.equal(seen[epoch], seen[epoch + 1]) for epoch in range(3)] == changes


def test_an_estimate_at_a_named_layer_lives_there():
    model = network()
    direction = model[1].weight.detach().sum(1, keepdim=True)
    module = PMH(model, covariance=AugmentationEstimator([lambda inputs: inputs + 1]), inject_at="1")
    fit(module)
    assert_close(dense(module.covariance), direction @ direction.T)


@pytest.mark.parametrize("control", ["isotropic", "wrong", "signal"])
def test_controls_move_the_trace_once(control):
    matched = LowRankCovariance(torch.eye(16)[:, -2:] * torch.tensor([1.0, 2.0]))
    module = PMH(network(), covariance=matched, control=control)
    fit(module, max_steps=1)
    first = dense(module.covariance, 16)
    fit(module, max_steps=1)
    assert first.trace().item() == pytest.approx(5)
    assert first[-2:, -2:].trace() < 2
    assert torch.equal(dense(module.covariance, 16), first)
    assert matched.rank == 2


@pytest.mark.parametrize("control", ["isotropic", "wrong", "signal"])
def test_controls_of_one_position_keep_its_size_and_trace(control):
    matched = LowRankCovariance(2 * torch.eye(4)[:, :1])
    module = PMH(network(), covariance=matched, broadcast="independent", control=control)
    fit(module, max_steps=1)
    assert (module.covariance.dimension, module.covariance.trace()) == (4, pytest.approx(4))


def test_the_augmentation_control_is_not_water_filled():
    matched = LowRankCovariance(torch.eye(16)[:, :2] * torch.tensor([3.0, 0.1]))
    module = PMH(network(), covariance=matched, water_filling=True, control="augmentation")
    fit(module, max_steps=1)
    assert_close(dense(module.covariance), dense(matched))


def test_the_augmentation_control_adds_draws_and_takes_one_pass():
    model, seen = network(), []
    model.register_forward_pre_hook(lambda module, args: seen.append(args[0]) if module.training else None)
    fit(PMH(model, covariance=DiagonalCovariance([4.0] + [0.0] * 15), control="augmentation"), loader(600, 600))
    (change,) = [(inputs - blobs(600).tensors[0]).flatten(1) for inputs in seen]
    assert change[:, 0].std().item() == pytest.approx(2, rel=0.1)
    assert not change[:, 1:].any()


def test_water_filling_uses_the_weight():
    covariance = DiagonalCovariance(torch.rand(16))
    module = PMH(network(), covariance=covariance, weight=2.0, water_filling=True)
    fit(module, max_steps=1)
    assert_close(module.covariance.variances, water_fill(covariance, 2.0).variances)


class Own(Penalty):
    def penalize(self, step):
        return 0 * step.task_loss


@pytest.mark.parametrize("source", ["object", "file", "own transform"])
def test_the_checkpoint_alone_restores_the_covariance(source):
    LowRankCovariance(torch.randn(16, 3)).save("sigma.npz")
    covariance = {
        "object": LowRankCovariance(torch.randn(16, 3)),
        "file": CovarianceFile("sigma.npz"),
        "own transform": AugmentationEstimator([lambda inputs: inputs + 1]),
    }[source]
    module = PMH("mlp", covariance=covariance, penalties=[Own()])
    fit(module, max_steps=1).save_checkpoint("a.ckpt")
    Path("sigma.npz").unlink()
    loaded = PMH.load_from_checkpoint("a.ckpt")
    assert_close(loaded.covariance.factor, module.covariance.factor, rtol=0, atol=0)
    resumed = PMH.load_from_checkpoint("a.ckpt", penalties=[Own()])
    fit(resumed, max_steps=1)
    assert_close(resumed.covariance.factor, module.covariance.factor, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": LIGHTING}, "over 64 values"),
        ({"covariance": PairEstimator()}, "paired_dataloader"),
        ({"covariance": DomainEstimator()}, "shifted_dataloader"),
        ({"covariance": AugmentationEstimator([torch.clone])}, "All differences are zero"),
        ({"layers": ["nowhere"]}, "no layer named"),
        ({"control": "wrong"}, "nothing to control for"),
    ],
)
def test_mistakes_are_refused_before_training(options, message):
    module = PMH(network(), **options)
    with pytest.raises(ValueError, match=message):
        fit(module)
    assert torch.equal(flat_weights(module.model), flat_weights(network()))


@pytest.mark.parametrize("options", [{"augmentation": torch.zeros_like}, {"mixing": "mixup"}])
def test_augmentation_does_not_pass_for_a_shift_between_domains(options):
    module = PMH(covariance=DomainEstimator())
    fit(module, ShiftedDataModule(shift=partial(torch.add, other=0.5), **options), max_steps=1)
    assert_close(dense(module.covariance), torch.full((64, 64), 0.25))


class Rescaled(ShiftedDataModule):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 10 * batch[0], *batch[1:]


def test_side_data_passes_through_the_transfer_hooks():
    module = PMH(covariance=DomainEstimator())
    fit(module, Rescaled(shift=partial(torch.add, other=0.5)), max_steps=1)
    assert_close(dense(module.covariance), torch.full((64, 64), 25.0), rtol=1e-4, atol=0)
    with pytest.warns(UserWarning, match="Pairs do not pass"):
        fit(PMH(covariance=PairEstimator(max_samples=64)), Rescaled(), max_steps=1)
    model, peaks = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)), []
    model.register_forward_pre_hook(lambda net, args: peaks.append(args[0].max().item()) if net.training else None)
    fit(CORAL(model), Rescaled(shift=torch.clone), max_steps=1)
    assert peaks == [10, 10]


@pytest.mark.parametrize("method", [PMH, IRMv1])
def test_stopping_inside_the_warm_up_warns(method):
    class Stop(Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.should_stop = True

    with pytest.warns(UserWarning, match="penalty has not acted"):
        fit(method(network()), max_epochs=1000, callbacks=[Stop()])


def test_a_refreshed_estimate_does_not_go_stale_unnoticed_after_loading():
    estimator = AugmentationEstimator([lambda inputs: inputs + 1])
    fit(PMH("mlp", covariance=estimator, refresh_every=1), max_steps=1).save_checkpoint("a.ckpt")
    with pytest.raises(ValueError, match="Pass it again"):
        fit(PMH.load_from_checkpoint("a.ckpt"))
    for arguments in ({"covariance": estimator}, {"refresh_every": 0}):
        assert fit(PMH.load_from_checkpoint("a.ckpt", **arguments), max_steps=1).global_step == 1


@pytest.mark.filterwarnings("ignore::lightning_robust.nuisance.EigengapWarning")
def test_attack_directions_in_double_precision():
    module = PMH(network(), covariance=AttackEstimator(PGD(0.1, steps=1), rank=2))
    fit(module, max_steps=1, precision="64-true")
    assert module.covariance.rank == 2
