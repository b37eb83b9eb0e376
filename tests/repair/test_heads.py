"""The fits and the scores, against independent oracles."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.preprocessing import StandardScaler
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_robust.workflows.repair import _store
from lightning_robust.workflows.repair._candidates import Candidate
from lightning_robust.workflows.repair._head_fixes import HEAD_FIXES, NO_CHANGE, Problem, equalising_offsets
from lightning_robust.workflows.repair._heads import Basis, Head, equal_shares, fit_head, fit_offsets
from lightning_robust.workflows.repair._samples import Samples, Shifted, assign_folds
from lightning_robust.workflows.repair._scoring import Outcome, Scorer


def samples(size=300, classes=3, seed=0):
    generator = torch.Generator().manual_seed(seed)
    target = torch.multinomial(torch.arange(1.0, classes + 1), size, replacement=True, generator=generator)
    features = torch.randn(size, 6, generator=generator) + F.one_hot(target, 6)
    group = torch.randint(2, (size,), generator=generator)
    return Samples(features * torch.arange(1, 7) + 5, target, group, torch.arange(size), classes)


def test_a_balanced_head_is_scikit_learns():
    data, l2 = samples(), 0.05
    basis, shares = Basis(data.features), equal_shares(data.target)
    head = fit_head(
        basis, basis(data.features), lambda z: F.cross_entropy(z, data.target, reduction="none") @ shares, 3, l2=l2
    )
    standard = StandardScaler().fit_transform(data.features.numpy())
    oracle = LogisticRegression(C=1 / (l2 * len(data)), class_weight="balanced", tol=1e-8).fit(standard, data.target)
    assert np.abs(head(data.features).softmax(1).numpy() - oracle.predict_proba(standard)).max() < 0.01


def test_the_matching_penalty_gives_the_closed_form_under_squared_loss():
    data = samples()
    basis, wanted, shifts = Basis(data.features), F.one_hot(data.target).float(), torch.randn(50, 6) * torch.arange(6)
    moves = shifts @ basis.directions
    loss = lambda z: 10 * (z - wanted).square().sum(1).mean()  # noqa: E731
    head = fit_head(basis, basis(data.features), loss, 3, l2=1e-9, shift_moment=10 * moves.T @ moves / 50)
    centred = data.features - data.features.mean(0)
    exact = torch.linalg.solve(centred.T @ centred / 300 + shifts.T @ shifts / 50, centred.T @ wanted / 300)
    assert_close(head.weight, exact.T, atol=3e-3, rtol=0)


def test_offsets_find_the_threshold_of_equal_errors():
    # The classes are unit normals about 0 and 2, so their errors are equal at 1, however unequal their sizes.
    target = (torch.arange(6000) % 6 == 0).long()
    scores = torch.randn(6000) + 2 * target
    logits = torch.stack([torch.zeros(6000), scores], 1)
    offsets = fit_offsets(logits, target, target, factor=2.0, temperature=0.02)
    assert float(offsets[0] - offsets[1]) == pytest.approx(1.0, abs=0.08)


def test_the_scorer_gives_the_figures_of_scikit_learn():
    data = samples()
    outcome, scorer = Outcome.of(data, lambda features, _: features[:, :3] / torch.arange(1, 4)), Scorer(data, 0)
    preds = (data.features[:, :3] / torch.arange(1, 4)).argmax(1)
    cells = [(preds == data.target)[data.cells == cell].float().mean() for cell in range(6)]
    assert float(scorer.figure("balanced_accuracy", outcome)[0]) == pytest.approx(
        balanced_accuracy_score(data.target, preds)
    )
    assert_close(scorer.figure("worst_group_class_accuracy", outcome)[0], min(cells))
    accuracy = scorer.figure("accuracy", outcome)
    assert float(accuracy[1:].std()) == pytest.approx(float(accuracy[0] * (1 - accuracy[0]) / 300) ** 0.5, rel=0.3)


@given(st.integers(0, 1000), st.integers(1, 4))
def test_folds_keep_a_unit_together_and_spread_every_cell(seed, rows):
    cells = torch.randint(4, (60,), generator=torch.Generator().manual_seed(seed)).repeat_interleave(rows)
    folds = assign_folds(cells, torch.arange(60).repeat_interleave(rows), 5, seed)
    assert (folds.view(60, rows) == folds[::rows, None]).all()
    for cell in cells.unique():
        counts = folds[cells == cell].bincount(minlength=5) // rows
        assert counts.max() - counts.min() <= 1


@pytest.mark.parametrize("fix", ["held_out_head", "error_weighted_head", "matched_head"])
def test_no_label_reaches_its_own_out_of_fold_logits(fix):
    def first_fold(change):
        val, folds = samples(100), torch.arange(100) % 5
        copies = {"corrupted": Shifted(val.features + val.features.roll(1, 1) / 9, torch.arange(100))}
        target = torch.where(folds == 0, (val.target + change) % 3, val.target)
        val = Samples(val.features, target, val.group, val.units, 3, shifted=copies)
        problem = Problem(Head(torch.eye(3, 6), torch.zeros(3)), val, None, folds, "cell", None, 0)
        refit = next(HEAD_FIXES[fix](problem))
        bases = refit, Candidate.fixed(NO_CHANGE, {}, problem.original)
        candidates = refit, *(next(equalising_offsets(problem, base)) for base in bases)
        logits = torch.stack([own.out_of_fold(val.features, folds) for own in candidates])
        return logits[:, folds == 0], logits[:, folds == 1]

    (own, other), (own_changed, other_changed) = first_fold(0), first_fold(1)
    assert torch.equal(own, own_changed)
    assert all(not torch.allclose(one, two) for one, two in zip(other, other_changed, strict=True))


def test_stored_features_are_reused_only_for_the_same_inputs_and_network(tmp_path):
    inputs, calls = torch.randn(5, 3, 2), []

    def read(batches, factor=2):
        calls.clear()
        compute = lambda batch: calls.append(1) or factor * batch  # noqa: E731
        found = _store.stored_features(tmp_path / "f.bin", ((batch, 3) for batch in batches), compute)
        assert torch.equal(found, factor * batches.flatten(0, 1))
        return len(calls)

    assert [read(inputs[:3]), read(inputs), read(inputs)] == [3, 3, 1]
    inputs[3, 0, 0] += 1
    assert [read(inputs), read(inputs, factor=3)] == [3, 5]
    with (tmp_path / "f.bin").open("r+b") as file:
        file.truncate(4 * 6 * 4 + 5)
    assert read(inputs, factor=3) == 2


def test_features_past_the_limit_stay_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(_store, "MEMORY_BYTES", 10)
    monkeypatch.setattr(np, "fromfile", None)
    inputs = torch.randn(4, 2)
    assert torch.equal(_store.stored_features(tmp_path / "f.bin", [(inputs, 4)], lambda batch: batch), inputs)
