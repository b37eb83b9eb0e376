"""What CAR's penalty costs: against an SVD, at 8,142 classes, and within a training step."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Figure, call_seconds, peak_megabytes, step_seconds
from lightning_robust import CAR, ERM
from lightning_robust.penalties import ConfusionSpectralPenalty

BATCH = 128


def run(device: torch.device) -> Iterator[Figure]:
    torch.manual_seed(0)
    yield from _against_svd("a long tail", _counts(1000), _batch, device)
    yield from _against_svd("near-tied singular values", torch.ones(1000), _near_tied_batch, device)

    megabytes = peak_megabytes(_train_penalty, device, 8142)
    yield Figure("CAR penalty, 8,142 classes: peak memory above the imports", megabytes, "MB", at_most=1500)
    counts = _counts(8142)
    penalty = _warmed(counts, _batch, device, steps=16)
    seconds = call_seconds({"penalty": lambda: _step(penalty, *_batch(counts, device))}, device, rounds=3)
    yield Figure("CAR penalty, 8,142 classes: forward and backward", 1000 * seconds["penalty"], "ms")

    loader = DataLoader(TensorDataset(torch.rand(5 * BATCH, 3, 32, 32), torch.arange(5 * BATCH) % 100), BATCH)
    methods = {"ERM": lambda: ERM("resnet32"), "CAR": lambda: CAR("resnet32")}
    seconds = step_seconds(methods, loader, device, steps=3, rounds=4)
    yield Figure("CAR step ÷ ERM step, ResNet-32, 100 classes", seconds["CAR"] / seconds["ERM"], at_most=1.05)


def _against_svd(case: str, counts: Tensor, make_batch, device: torch.device) -> Iterator[Figure]:
    """The penalty and its gradient on the same run of batches, from this library and through `matrix_norm`."""
    penalty = _warmed(counts, make_batch, device, steps=30)
    rounds, per_round = 3, 5
    batches = [make_batch(counts, device) for _ in range((rounds + 1) * per_round)]
    running, rarity = penalty.confusion, (counts / counts.sum() + 0.2).rsqrt().to(device)
    values: dict[str, list[Tensor]] = {"svd": [], "ours": []}

    def by_svd(logits: Tensor, target: Tensor) -> Tensor:
        logits, labels = logits.clone().requires_grad_(), F.one_hot(target, len(counts)).float()
        rivals = logits.masked_fill(labels.bool(), -torch.inf).softmax(1)
        confusions = (logits - logits.gather(1, target[:, None])).sigmoid() * rivals
        matrix = 0.5 * running + 0.5 * confusions.T @ (labels / labels.sum(0).clamp_min(1))
        value = 0.5 * torch.linalg.matrix_norm(matrix * rarity, 2)
        value.backward()
        running.copy_(matrix.detach())
        return value.detach()

    def take_turn(name: str, step: Callable[[Tensor, Tensor], Tensor]) -> None:
        values[name] += [step(*batch) for batch in batches[len(values[name]) :][:per_round]]

    steps = {"svd": by_svd, "ours": partial(_step, penalty)}
    seconds = call_seconds(
        {name: partial(take_turn, name, step) for name, step in steps.items()}, device, rounds=rounds
    )
    error = float((torch.stack(values["ours"]) / torch.stack(values["svd"]) - 1).abs().max())
    name = f"CAR penalty, 1,000 classes, {case}"
    yield Figure(f"{name}: speed-up over an SVD", seconds["svd"] / seconds["ours"], at_least=50)
    yield Figure(f"{name}: largest error of the value", 100 * error, "%", at_most=1)


def _counts(num_classes: int) -> Tensor:
    return (1000 * 200 ** -torch.linspace(0, 1, num_classes)).long()


def _batch(counts: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """A half-trained network: the true class is often, but not always, ahead."""
    target = torch.multinomial(counts.float(), BATCH, replacement=True)
    return (2 * torch.randn(BATCH, len(counts)) + 6 * F.one_hot(target, len(counts))).to(device), target.to(device)


def _near_tied_batch(counts: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each class is taken for the next with almost the same confidence, so each adds a similar singular value."""
    target = torch.randperm(len(counts))[:BATCH]
    rival = F.one_hot((target + 1) % len(counts), len(counts))
    return (0.1 * torch.randn(BATCH, len(counts)) + 12 * rival).to(device), target.to(device)


def _step(penalty: ConfusionSpectralPenalty, logits: Tensor, target: Tensor, *, update: bool = True) -> Tensor:
    value = penalty(logits.clone().requires_grad_(), target, update=update)
    value.backward()
    return value.detach()


def _warmed(counts: Tensor, make_batch, device: torch.device, *, steps: int) -> ConfusionSpectralPenalty:
    penalty = ConfusionSpectralPenalty(counts).to(device)
    for _ in range(steps):
        _step(penalty, *make_batch(counts, device))
    return penalty


def _train_penalty(device: torch.device, num_classes: int) -> None:
    counts = _counts(num_classes)
    penalty = _warmed(counts, _batch, device, steps=3)
    # SAM's extra pass is the most that the penalty ever holds: a second copy of the matrix.
    _step(penalty, *_batch(counts, device), update=False)
