"""Each estimator recovers a planted nuisance, and says when there is none to find."""

import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from lightning_robust.attacks import PGD
from lightning_robust.nuisance import (
    AttackEstimator,
    AugmentationEstimator,
    CoordinateEstimator,
    DomainEstimator,
    EigengapWarning,
    IsotropicEstimator,
    LowRankCovariance,
    PairEstimator,
    SequenceEstimator,
    SubspaceEstimator,
    eigengap,
    signal_control,
)
from lightning_robust.nuisance._moments import SecondMoment
from tests.matching.oracles import batches, dense, overlap, planted
from tests.support import run_on_ranks

pytestmark = pytest.mark.filterwarnings("error::lightning_robust.nuisance.EigengapWarning")
SIZE = 20
BASIS = planted(SIZE, 3)


def nuisance(count):
    return torch.randn(count, 3) @ BASIS.T


def domains(count=1200):
    """Two unpaired samples of six well separated classes; the second's class means are moved inside the basis."""
    means, moves = 5 * torch.randn(6, SIZE), 3 * nuisance(6)
    first, second = torch.randint(6, (count,)), torch.randint(6, (count,))
    return (
        batches(means[first] + 0.1 * torch.randn(count, SIZE), first),
        batches(means[second] + moves[second] + 0.1 * torch.randn(count, SIZE), second),
    )


def as_pairs(differences):
    return batches(torch.zeros_like(differences), differences)


@pytest.mark.parametrize("align", ["class_means", "samples"])
def test_domain_estimators_cancel_the_signal(align):
    first, second = domains()
    moment = DomainEstimator(rank=3, align=align).estimate(first, second)
    projector = SubspaceEstimator(rank=3, align=align, variance=2.0).estimate(first, second)
    assert overlap(moment, BASIS) > 0.99
    assert_close(dense(projector), 2 * BASIS @ BASIS.T, atol=0.05, rtol=0)


def test_class_means_keep_one_direction_for_each_class():
    target, moves = torch.arange(60) % 6, torch.eye(SIZE)[:6]
    with warnings.catch_warnings(action="error"):
        found = DomainEstimator().estimate([(torch.zeros(60, SIZE), target)], [(moves[target], target)])
    assert_close(dense(found), moves.T @ moves / 6)


def test_isotropic_estimator_finds_the_variance():
    assert IsotropicEstimator().estimate(as_pairs(0.5 * torch.randn(2000, SIZE))).variance == pytest.approx(0.25, 0.03)


def test_augmentation_estimator_averages_the_modes_without_centring():
    modes = [lambda inputs: inputs.add_(BASIS[:, 0]), lambda inputs: inputs + 2 * BASIS[:, 1]]
    inputs = torch.randn(100, SIZE)
    before = inputs.clone()
    found = AugmentationEstimator(modes, rank=2).estimate(batches(inputs))
    assert_close(dense(found), BASIS[:, :2] * torch.tensor([0.5, 2.0]) @ BASIS[:, :2].T)
    assert torch.equal(inputs, before)


@pytest.mark.parametrize("estimator", [PairEstimator(), DomainEstimator(align="pairs")])
def test_paired_estimators_find_the_subspace_and_its_rank(estimator):
    original = 5 * torch.randn(800, SIZE)
    found = estimator.estimate(batches(original, original + nuisance(800) + 0.05 * torch.randn(800, SIZE)))
    assert overlap(found, BASIS) > 0.999


@pytest.mark.parametrize("diagonal", [False, True])
def test_coordinate_estimator_is_the_covariance_on_them(diagonal):
    inputs, chosen = 7 + torch.randn(300, SIZE) @ torch.randn(SIZE, SIZE), torch.tensor([2, 5, 11])
    expected = torch.zeros(SIZE, SIZE)
    expected[chosen[:, None], chosen] = inputs[:, chosen].T.cov(correction=0)
    found = CoordinateEstimator([11, 2, 5], diagonal=diagonal).estimate(batches(inputs))
    assert_close(dense(found), expected.diag().diag() if diagonal else expected, atol=1e-4, rtol=1e-4)


def test_sequence_estimator_skips_content_and_padding():
    sequences = 5 * torch.randn(90, 1, SIZE) + nuisance(90 * 8).view(90, 8, SIZE)
    sequences[::2, 5:] = 0
    assert overlap(SequenceEstimator(padding_value=0.0).estimate(batches(sequences)), BASIS) > 0.999


def test_attack_estimator_finds_the_directions_that_the_network_reads():
    model = nn.Sequential(nn.Linear(SIZE, 3, bias=False), nn.BatchNorm1d(3), nn.Linear(3, 8))
    model[0].weight.data = BASIS.T.clone()
    attack = PGD(eps=1.0, steps=3, norm="l2", bounds=None, random_start=False)
    data = batches(torch.randn(300, SIZE), torch.randint(8, (300,)))
    assert overlap(AttackEstimator(attack, rank=3).estimate(data, model=model), BASIS) > 0.999
    assert model.training and model[1].num_batches_tracked == 0 and model[0].weight.grad is None


@given(st.integers(1, 700))
def test_the_estimate_is_the_dense_one_for_any_batch_size(batch_size):
    differences = torch.randn(600, SIZE) * torch.tensor([9.0, 5.0] + [1.0] * 18)
    values, vectors = torch.linalg.eigh(differences.T @ differences / 600)
    found = PairEstimator(rank=2).estimate(batches(0 * differences, differences, size=batch_size))
    assert_close(dense(found), vectors[:, -2:] * values[-2:] @ vectors[:, -2:].T, atol=1e-3, rtol=1e-3)
    assert_close(found.spectrum, values.flip(0), atol=1e-3, rtol=1e-3)


def test_the_sketch_stays_small_and_close_when_it_must_drop_directions():
    basis = planted(600, 4)
    differences = 4 * torch.randn(1500, 4) @ basis.T + torch.randn(1500, 600)
    moment = SecondMoment(4)
    for rows in differences.split(100):
        moment.add(rows)
    values, vectors = torch.linalg.eigh(differences.T @ differences / 1500)
    found = moment.finish()
    assert len(moment._rows) == 256
    assert overlap(found, vectors[:, -4:]) > 0.999
    assert_close(found.spectrum[:4], values.flip(0)[:4], atol=0, rtol=0.02)
    assert eigengap(found).suggested_rank == 4


@pytest.mark.parametrize(("count", "size", "rank"), [(3000, 30, 4), (900, 500, 8), (12, 900, 12), (60, 60, None)])
def test_white_noise_never_passes(count, size, rank):
    with pytest.warns(EigengapWarning, match="No rank has a good gap"):
        found = PairEstimator(rank=rank).estimate(as_pairs(torch.randn(count, size)))
    assert eigengap(found).verdict == "failed" or rank is None


@pytest.mark.parametrize(("third", "verdict"), [(1.0, "good"), (3.0, "marginal"), (3.9, "failed")])
def test_the_verdict_follows_the_spectrum_before_truncation(third, verdict):
    differences = torch.diag(torch.tensor([9.0, 4.0, third, 0.01, 0.01]).sqrt()).repeat(8, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check = eigengap(PairEstimator(rank=2).estimate(as_pairs(differences)))
    assert (check.verdict, check.ratio) == (verdict, pytest.approx(4 / third, rel=1e-4))
    assert check.explained == pytest.approx(13 / (13.02 + third))
    assert check.suggested_rank == (2 if verdict == "good" else 3)
    assert [str(warning.message) for warning in caught] == ([] if verdict == "good" else [str(check)])


def test_the_spectrum_is_plotted():
    figure = eigengap(PairEstimator().estimate(as_pairs(nuisance(100)))).plot("spectrum.png")
    assert len(figure.axes[0].lines[0].get_xdata()) == 3
    assert Path("spectrum.png").read_bytes().startswith(b"\x89PNG")


def test_max_samples_stops_an_endless_stream():
    def endless():
        yield torch.zeros(10, 2), torch.ones(10, 2)
        while True:
            yield torch.zeros(10, 2), torch.full((10, 2), 3.0)

    assert PairEstimator(max_samples=15).estimate(endless()).trace() == pytest.approx((10 * 2 + 5 * 18) / 15)


ROWS, LABELS = torch.arange(40.0).view(8, 5).sin(), torch.arange(8) % 2


@pytest.mark.parametrize(
    ("estimate", "message"),
    [
        (lambda: PairEstimator(rank=4).estimate([(ROWS[:3], 2 * ROWS[:3])]), "above the 3 differences"),
        (lambda: PairEstimator(rank=6).estimate([(ROWS, 2 * ROWS)]), "above the 5 values"),
        (lambda: PairEstimator().estimate([(ROWS, ROWS)]), "All differences are zero"),
        (lambda: IsotropicEstimator().estimate([(ROWS, ROWS)]), "All differences are zero"),
        (lambda: PairEstimator().estimate([(ROWS, ROWS / 0)]), "NaN or infinity"),
        (lambda: PairEstimator().estimate([]), "no samples"),
        (lambda: PairEstimator().estimate([(ROWS, LABELS)]), "without labels"),
        (lambda: PairEstimator().estimate([ROWS]), "needs pairs"),
        (lambda: PairEstimator().estimate([ROWS], [ROWS]), "from `data` alone"),
        (lambda: AugmentationEstimator().estimate(ROWS), "not one tensor"),
        (lambda: AugmentationEstimator([lambda rows: rows[:, :3]]).estimate([ROWS]), "one shape"),
        (lambda: DomainEstimator().estimate([(ROWS, LABELS)]), "needs a second domain"),
        (lambda: DomainEstimator().estimate([(ROWS, LABELS)], [ROWS]), "contain the signal"),
        (lambda: DomainEstimator().estimate([(ROWS, LABELS)], [(ROWS, 0 * LABELS - 1)]), "contain the signal"),
        (lambda: DomainEstimator().estimate([(ROWS, LABELS)], [(ROWS, LABELS + 2)]), "no class in common"),
        (lambda: CoordinateEstimator([5]).estimate([ROWS]), "a sample has 5 values"),
        (lambda: CoordinateEstimator([1]).estimate(iter([ROWS])), "twice"),
        (lambda: SequenceEstimator().estimate([ROWS]), "batch, time, features"),
        (lambda: AttackEstimator().estimate([(ROWS, LABELS)]), "needs a network"),
        (lambda: eigengap(LowRankCovariance(ROWS)), "no spectrum"),
    ],
)
def test_bad_input(estimate, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate()


def estimate_from_share(rank, ranks):
    torch.manual_seed(0)
    first, second = (data[rank::ranks] for data in domains(300))
    pairs = as_pairs(nuisance(300))
    return [
        PairEstimator().estimate(pairs[rank::ranks]),
        # The second rank has nothing to read.
        PairEstimator().estimate([] if rank else pairs),
        IsotropicEstimator().estimate(pairs[rank::ranks]),
        DomainEstimator(rank=3).estimate(first, second),
        SubspaceEstimator(rank=3, align="samples").estimate(first, second),
        CoordinateEstimator([0, 3]).estimate(first),
    ]


def estimate_on_a_rank():
    torch.distributed.init_process_group("gloo")
    return [dense(found, SIZE) for found in estimate_from_share(torch.distributed.get_rank(), 2)]


def test_two_ranks_agree_with_each_other_and_with_one_process():
    first, second = run_on_ranks(estimate_on_a_rank)
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first, [dense(found, SIZE) for found in estimate_from_share(0, 1)], rtol=1e-3, atol=1e-3)


def test_the_signal_control_of_large_samples_is_that_of_an_svd():
    means = torch.randn(6, 5000, generator=torch.Generator().manual_seed(0)) * torch.arange(1.0, 7)[:, None] + 3
    axes = torch.linalg.svd((means - means.mean(0)).double(), full_matrices=False).Vh.float()
    for rank, kept in ((2, 2), (9, 5)):
        control = signal_control(LowRankCovariance(torch.eye(5000, rank)), [(means, torch.arange(6))])
        overlap = axes[:kept] @ control.factor / (rank / kept) ** 0.5
        torch.testing.assert_close(overlap.abs(), torch.eye(kept), atol=1e-4, rtol=0)
