"""What attacks cost: MCAT's step, N-FGSM's, PGD against torchattacks, and dropping fooled samples in evaluation."""

import importlib.util
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.harness import Figure, call_seconds, step_seconds
from lightning_robust import MCAT, AdversarialTraining
from lightning_robust.attacks import NFGSM, PGD
from lightning_robust.models import build_model, forward_with_features

SHAPE, CLASSES = (3, 32, 32), 100


def run(device: torch.device) -> Iterator[Figure]:
    torch.manual_seed(0)
    batch_size = 16 if device.type == "cpu" else 128
    images, labels = torch.rand(batch_size, *SHAPE), torch.randint(CLASSES, (batch_size,))
    yield from _training_steps(images, labels, device)
    if importlib.util.find_spec("torchattacks"):
        yield _against_torchattacks(images.to(device), labels.to(device), device)
    else:
        print("Not compared with torchattacks: pip install --no-deps torchattacks", file=sys.stderr)
    yield from _evaluation(device)


def _training_steps(images: Tensor, labels: Tensor, device: torch.device) -> Iterator[Figure]:
    def plain(attack: PGD) -> AdversarialTraining:
        return AdversarialTraining(build_model("resnet32", SHAPE, CLASSES), attack=attack)

    def past_warm_up() -> MCAT:
        module = MCAT(build_model("resnet32", SHAPE, CLASSES), generator_steps=10)
        with torch.no_grad():
            _, features = forward_with_features(module.model, images)
        module.manifolds.fit(features, labels, CLASSES, module.generator_steps)
        # Every timed step then runs MS-PGD, and none of them fits the generators.
        module.warmup_epochs = 0
        return module

    methods = {"PGD-AT": lambda: plain(PGD()), "N-FGSM": lambda: plain(NFGSM()), "MCAT": past_warm_up}
    loader = DataLoader(TensorDataset(images, labels), len(labels))
    seconds = step_seconds(methods, loader, device, steps=2, rounds=3)
    yield Figure("PGD-10 training step ÷ N-FGSM step, ResNet-32", seconds["PGD-AT"] / seconds["N-FGSM"], at_least=4.0)
    yield Figure("MCAT step ÷ PGD-AT step, ResNet-32, 100 classes", seconds["MCAT"] / seconds["PGD-AT"], at_most=1.15)


def _against_torchattacks(images: Tensor, labels: Tensor, device: torch.device) -> Figure:
    import torchattacks

    model = build_model("resnet32", SHAPE, CLASSES).to(device)
    ours, theirs = PGD(8 / 255, steps=10), torchattacks.PGD(model, eps=8 / 255, alpha=2 / 255, steps=10)
    calls = {"ours": lambda: ours(model, images, labels), "theirs": lambda: theirs(images, labels)}
    seconds = call_seconds(calls, device, rounds=7)
    return Figure("PGD-10 for training ÷ torchattacks, ResNet-32", seconds["ours"] / seconds["theirs"], at_most=1.0)


def _evaluation(device: torch.device) -> Iterator[Figure]:
    model, images, labels = _trained_on_digits(device)

    def accuracy(attack: PGD) -> float:
        return attack.evaluate(model, images, labels).robust.float().mean().item()

    def accuracy_without_dropping(attack: PGD) -> float:
        adversarial = attack(model, images, labels)
        with torch.no_grad():
            return (model(adversarial).argmax(1) == labels).float().mean().item()

    low, high = 0.0, 0.25
    for _ in range(6):
        attack = PGD((low + high) / 2, steps=20)
        low, high = (attack.eps, high) if accuracy(attack) > 0.3 else (low, attack.eps)
    calls = {"dropping": lambda: accuracy(attack), "plain": lambda: accuracy_without_dropping(attack)}
    seconds = call_seconds(calls, device, rounds=3)
    reported = accuracy(attack)
    yield Figure("PGD-20 for evaluation: robust accuracy at which it is timed", 100 * reported, "%", 35, 25)
    yield Figure("PGD-20 for evaluation: speed-up from dropping", seconds["plain"] / seconds["dropping"], at_least=1.8)
    excess = 100 * (reported - accuracy_without_dropping(attack))
    yield Figure("PGD-20 for evaluation: accuracy above that without dropping", excess, "points", at_most=1.0)


def _trained_on_digits(device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
    """A trained network and held-out samples: how soon samples are fooled depends on a real decision boundary."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = torch.tensor(digits.images / 16, dtype=torch.float32, device=device)[:, None]
    images = nn.functional.interpolate(images, size=24, mode="bilinear")
    labels = torch.tensor(digits.target, device=device)
    model = build_model("cnn", images.shape[1:], 10).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in torch.randint(1500, (100, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()
    return model.eval(), images[1500:1756], labels[1500:1756]
