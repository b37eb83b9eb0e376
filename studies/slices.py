"""The figures of docs/slices.md: false alarms, planted slices beside sliceline, and two real datasets.

python studies/slices.py null
python studies/slices.py planted
python studies/slices.py adult --root data/adult
python studies/slices.py faces --root data/UTKFace
"""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from jsonargparse import auto_cli
from scipy.special import expit, logit
from scipy.stats import binomtest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from lightning_robust.data.sources import Adult, UTKFace
from lightning_robust.evaluation.slices import Outcomes, SliceResult, find_slices, membership

SIZE = 3000
LEAST_OVERLAP = 0.7


def _table(random: np.random.Generator, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Eight columns, two of which go with the class."""
    size = len(labels)
    return {
        "age": random.integers(18, 90, size).astype(float),
        "pay": random.lognormal(10 + 0.5 * labels, 1),
        "hours": random.normal(40, 10, size).round(),
        "score": random.normal(labels, 1),
        "town": random.choice(list("ABCDE"), size),
        "job": random.choice(list("abcdefgh"), size, p=[0.3, 0.2, 0.15, 0.1, 0.1, 0.05, 0.05, 0.05]),
        "plan": random.choice(["basic", "plus", "pro"], size),
        "new": random.choice(["yes", "no"], size),
    }


def _features(random: np.random.Generator, labels: np.ndarray) -> np.ndarray:
    """32 features, around a mean per class."""
    return random.normal(size=(labels.max() + 1, 32))[labels] + random.normal(size=(len(labels), 32))


def _outcomes(random: np.random.Generator, labels: np.ndarray, rates: np.ndarray, **others: np.ndarray) -> Outcomes:
    wrong = random.random(len(labels)) < rates
    return Outcomes(labels, np.where(wrong, (labels + 1) % (labels.max() + 1), labels), **others)


def _confirmed(samples: dict | np.ndarray, outcomes: Outcomes) -> list[SliceResult]:
    return [result for result in find_slices(samples, outcomes) if result.confirmed]


def null(repeats: int = 200) -> None:
    """How often a slice is confirmed where errors depend only on the class, and on luck that a person's rows share."""
    cases = {
        "equal classes": ([0.15, 0.15, 0.15], lambda random: np.ones(1500, int)),
        "unequal classes": ([0.03, 0.15, 0.5], lambda random: np.ones(1500, int)),
        "and 10 rows a person": ([0.03, 0.15, 0.5], lambda random: np.full(150, 10)),
        "and 1 to 50 rows a person": ([0.03, 0.15, 0.5], lambda random: np.minimum(random.zipf(1.6, 250), 50)),
    }
    for kind, (name, (rates, row_counts)) in itertools.product(("table", "features"), cases.items()):
        alarms = 0
        for seed in range(repeats):
            random = np.random.default_rng(seed)
            counts = row_counts(random)
            people, own = np.arange(len(counts)).repeat(counts), random.choice(3, len(counts), p=[0.6, 0.3, 0.1])
            if kind == "table":
                samples = {column: values[people] for column, values in _table(random, own).items()}
            else:
                samples = _features(random, own)[people] + 0.3 * random.normal(size=(len(people), 32))
            luck = random.normal(0, 2 * (counts.max() > 1), len(counts))
            chances = expit(logit(rates)[own] + luck)[people]
            alarms += bool(_confirmed(samples, _outcomes(random, own[people], chances, units=people)))
        high = binomtest(alarms, repeats).proportion_ci().high
        print(f"{kind:<9}{name:<27}{alarms:>3} of {repeats}  {alarms / repeats:.1%} (at most {high:.1%})", flush=True)


def _planted_cases(name: str, rate: float, seeds: range) -> Iterator[tuple[dict | np.ndarray, Outcomes, np.ndarray]]:
    """Samples, outcomes and the planted members. The classes' error rates are 5% and 15%, and `rate` in the slice."""
    for seed in seeds:
        random = np.random.default_rng(seed)
        labels = (random.random(SIZE) < 0.4).astype(int)
        if name == "a cluster":
            inside = random.random(SIZE) < 0.08
            samples = _features(random, labels) + inside[:, None] * random.normal(size=32)
        else:
            samples = _table(random, labels)
            inside = {
                "two categories": (samples["town"] == "B") & (samples["plan"] == "pro"),
                "a threshold and a category": (samples["age"] >= random.integers(55, 75)) & (samples["job"] == "a"),
                "two thresholds": (samples["age"] < random.integers(32, 45)) & (samples["hours"] >= 46),
                "a category in one class": (samples["town"] == "C") & (labels == 0),
            }[name]
        yield samples, _outcomes(random, labels, np.where(inside, rate, 0.05 + 0.1 * labels)), inside


def _sliceline(samples: dict | np.ndarray, outcomes: Outcomes, alpha: float, bins: int, nested: bool) -> np.ndarray:
    """The members of its top five slices. It sees all the samples, the class as a column, and binned numbers."""
    from sliceline import Slicefinder

    columns = [outcomes.labels]
    for values in samples.values() if isinstance(samples, dict) else PCA(4, random_state=0).fit_transform(samples).T:
        if values.dtype.kind != "f":
            columns.append(np.unique(values, return_inverse=True)[1])
            continue
        codes = np.searchsorted(np.quantile(values, np.arange(1, bins) / bins), values, side="right")
        # It tests only for equality, so a column per threshold lets it say "at least".
        columns += [codes >= code for code in range(1, bins)] if nested else [codes]
    coded = np.stack(columns, 1).astype(int)
    finder = Slicefinder(alpha=alpha, k=5, max_l=2, min_sup=10, verbose=False).fit(coded, outcomes.errors.astype(float))
    found = [[coded[:, at] == code for at, code in enumerate(row) if code is not None] for row in finder.top_slices_]
    return np.array([np.all(conditions, 0) for conditions in found], bool).reshape(-1, len(coded)).T


def planted(repeats: int = 30, tuning_repeats: int = 2) -> None:
    """How often a reported slice overlaps the planted one. sliceline is tuned for each row, on other seeds."""
    names = ("two categories", "a threshold and a category", "two thresholds", "a category in one class", "a cluster")
    grid = list(itertools.product((0.9, 0.95, 0.99), (5, 10), (False, True)))
    for name, rate in itertools.product(names, (0.3, 0.5)):
        tuning = list(_planted_cases(name, rate, range(1000, 1000 + tuning_repeats)))
        best = max(grid, key=lambda one: sum(_best_overlap(_sliceline(x, y, *one), inside) for x, y, inside in tuning))
        ours = theirs = 0
        for samples, outcomes, inside in _planted_cases(name, rate, range(repeats)):
            slices = [result.slice for result in _confirmed(samples, outcomes)]
            ours += _best_overlap(membership(slices, samples, outcomes.labels), inside) >= LEAST_OVERLAP
            theirs += _best_overlap(_sliceline(samples, outcomes, *best), inside) >= LEAST_OVERLAP
        print(f"{name:<28}errors {rate:.0%}  ours {ours / repeats:>4.0%}  sliceline {theirs / repeats:>4.0%} {best}")
    ours = theirs = 0
    for samples, outcomes, _ in _planted_cases("a category in one class", 0.05, range(repeats)):
        ours += bool(_confirmed(samples, outcomes))
        theirs += bool(_sliceline(samples, outcomes, 0.95, 5, True).size)
    print(f"nothing planted, any slice reported: ours {ours / repeats:.0%}  sliceline {theirs / repeats:.0%}")


def _best_overlap(members: np.ndarray, inside: np.ndarray) -> float:
    return max(((found & inside).sum() / (found | inside).sum() for found in members.T), default=0.0)


def _describe(result: SliceResult, class_names: list[str]) -> str:
    scope = "any class" if result.slice.label is None else class_names[result.slice.label]
    figures = f"{result.inside.value:.1%} of {result.inside.count}, against {result.outside.value:.1%}"
    return f"{scope}, {result.slice}: {figures}{', ambiguous' * result.ambiguous}"


def _scored(model: LogisticRegression | MLPClassifier, inputs: np.ndarray, labels: np.ndarray) -> Outcomes:
    probabilities = model.predict_proba(inputs)
    return Outcomes(labels, probabilities.argmax(1), probabilities.max(1))


def adult(root: Path) -> None:
    """The slices of a small network on Adult's test set, with no group named."""
    source = Adult(root, group=None)
    data = source.load()
    source.fit(data.train)
    (train, known), (test, labels) = (split.batch(torch.arange(len(split))) for split in (data.train, data.test))
    model = MLPClassifier((32,), early_stopping=True, random_state=0).fit(train.numpy(), known.numpy())
    outcomes = _scored(model, test.numpy(), labels.numpy())
    print(f"accuracy {1 - outcomes.errors.mean():.1%}")
    for result in _confirmed(source.decode(test), outcomes):
        print(_describe(result, data.class_names))


def _face_features(root: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Frozen ResNet-18 features of 8,000 faces, whether each is 40 or over, and whether it is male."""
    import timm

    data = UTKFace(root, target="age >= 40", group="gender", size=64).load()
    network = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    rows = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))[:8000]
    with torch.inference_mode():
        features = torch.cat([network((data.train.batch(part)[0] - mean) / std) for part in rows.split(128)]).numpy()
    return features, data.train.targets[rows].numpy(), (np.array(data.group_names) == "male")[data.train.groups[rows]]


def faces(root: Path, repeats: int = 5) -> None:
    """A head that predicts age, trained without 95% of the younger men and older women. The search is not told sex."""
    features, labels, is_male = _face_features(root)
    is_rare = is_male != labels
    for seed in range(repeats):
        random = np.random.default_rng(seed)
        test = random.permutation(len(labels)) < SIZE
        train = ~test & (~is_rare | (random.random(len(labels)) < 0.05))
        model = LogisticRegression(C=0.01, max_iter=500).fit(features[train], labels[train])
        for result in _confirmed(features[test], _scored(model, features[test], labels[test])):
            members = result.slice.members(features[test], labels[test])
            chance = np.mean([is_rare[test & (labels == label)].mean() for label in labels[test][members]])
            share = f"{is_rare[test][members].mean():.0%} of the rare sex ({chance:.0%} by chance)"
            print(f"seed {seed}: {_describe(result, ['under 40', '40 or over'])}; {share}")


if __name__ == "__main__":
    auto_cli([null, planted, adult, faces], as_positional=False)
