from functools import partial

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from lightning_robust import CAR, ERM, SAM
from lightning_robust._spectral import top_singular_triple
from lightning_robust.facts import DataFacts
from lightning_robust.penalties import ConfusionSpectralPenalty, _soft_confusion
from tests.support import flat_weights, loader, network, quiet_trainer, run_on_ranks

COUNTS = [50, 20, 5, 2]
sgd = partial(torch.optim.SGD, lr=0.1)


class NaivePenalty:
    """The definition, class by class, with an SVD and autograd."""

    def __init__(self, counts, ema_decay=0.5, frequency_offset=0.2, margin=0.0, present_only=False, norm="spectral"):
        self.rarity = torch.tensor([(n / sum(counts) + frequency_offset) ** -0.5 for n in counts], dtype=torch.double)
        self.confusion = torch.zeros(len(counts), len(counts), dtype=torch.double)
        self.decay, self.margin, self.present_only = ema_decay, margin, present_only
        self.order = {"spectral": 2, "worst_class": 1}[norm]

    def __call__(self, logits, target):
        logits, size = logits.double(), logits.shape[1]
        labels = (F.one_hot(target, size) if target.ndim == 1 else target).double()
        columns = []
        for j in range(size):
            old = self.confusion[:, j]
            if labels[:, j].sum() == 0:
                columns.append(old if self.present_only else self.decay * old)
                continue
            others = logits.exp() * (torch.arange(size) != j)
            each = torch.sigmoid(self.margin + logits - logits[:, [j]]) * others / others.sum(1, keepdim=True)
            columns.append(self.decay * old + (1 - self.decay) * (labels[:, j] @ each) / labels[:, j].sum())
        matrix = torch.stack(columns, 1)
        self.confusion = matrix.detach()
        return 0.5 * torch.linalg.matrix_norm(matrix @ self.rarity.diag(), self.order)


def value_and_gradient(penalty, logits, target, **options):
    logits = logits.clone().requires_grad_()
    value = penalty(logits, target, **options)
    return value.detach().float(), torch.autograd.grad(value, logits)[0]


def draw(size=12, classes=4, labels="hard"):
    logits, target = 2 * torch.randn(size, classes), torch.randint(classes, (size,))
    if labels == "mixed":
        target = 0.7 * F.one_hot(target, classes) + 0.3 * F.one_hot(target.roll(1), classes)
    return logits, torch.randn(size, classes).softmax(1) if labels == "dense" else target


@given(
    classes=st.integers(2, 7),
    size=st.integers(1, 9),
    labels=st.sampled_from(["hard", "mixed", "dense"]),
    options=st.fixed_dictionaries(
        {
            "ema_decay": st.sampled_from([0.0, 0.5, 0.9]),
            "frequency_offset": st.sampled_from([0.0, 0.2]),
            "margin": st.sampled_from([-1.0, 0.0, 2.0]),
            "present_only": st.booleans(),
        }
    ),
)
def test_value_gradient_and_matrix_follow_the_definition(classes, size, labels, options):
    counts = [3**k for k in range(classes)]
    ours, naive = ConfusionSpectralPenalty(counts, **options), NaivePenalty(counts, **options)
    for _ in range(3):
        batch = draw(size, classes, labels)
        assert_close(value_and_gradient(ours, *batch), value_and_gradient(naive, *batch), rtol=1e-3, atol=1e-5)
        assert_close(ours.confusion, naive.confusion.float())


@pytest.mark.parametrize("present_only", [False, True])
def test_many_classes_follow_the_definition(present_only):
    counts = list(range(1, 201))
    ours, naive = (kind(counts, present_only=present_only) for kind in (ConfusionSpectralPenalty, NaivePenalty))
    for _ in range(12):
        batch = draw(8, 200)
        ours(*batch), naive(*batch)
    batch = draw(8, 200)
    (value, gradient), (wanted, wanted_gradient) = (value_and_gradient(p, *batch) for p in (ours, naive))
    assert_close(value, wanted, rtol=1e-4, atol=0)
    assert (gradient - wanted_gradient).norm() < 0.01 * wanted_gradient.norm()


@pytest.mark.parametrize("labels", ["hard", "mixed"])
def test_the_worst_class_norm_is_the_largest_column_sum(labels):
    ours, naive = (kind(COUNTS, norm="worst_class") for kind in (ConfusionSpectralPenalty, NaivePenalty))
    for batch in (draw(labels=labels) for _ in range(3)):
        assert_close(value_and_gradient(ours, *batch), value_and_gradient(naive, *batch))


def test_soft_labels_give_the_same_in_chunks(monkeypatch):
    batch = draw(labels="dense")
    whole = value_and_gradient(ConfusionSpectralPenalty(COUNTS), *batch)
    monkeypatch.setattr(_soft_confusion, "_ENTRIES_PER_CHUNK", 20)
    assert_close(value_and_gradient(ConfusionSpectralPenalty(COUNTS), *batch), whole)


@pytest.mark.parametrize("size", [6, 128, 129, 300])
@pytest.mark.parametrize("scale", [1e-10, 1.0])
def test_near_tied_singular_values_are_told_apart(size, scale):
    values = torch.linspace(0.2, 0.97, size)
    values[1], values[4] = 0.995, 1.0
    triple = top_singular_triple(scale * values.diag().roll(1, 1), torch.ones(size))
    assert triple.value.item() == pytest.approx(scale, rel=1e-4)
    assert triple.left[4] > 0.999 and triple.right[5] > 0.999


@pytest.mark.parametrize("size", [3, 200])
def test_degenerate_matrices_have_finite_vectors(size):
    ones = torch.ones(size)
    assert not any(part.any() for part in top_singular_triple(torch.zeros(size, size), ones))
    for matrix, norm in ((torch.eye(size), 1), (torch.ones(size, size), size), ((ones.cumsum(0) == 1).diag() * 2.0, 2)):
        value, left, right = top_singular_triple(matrix, ones)
        assert [value.item(), (left @ matrix @ right).item()] == pytest.approx([norm, norm], rel=1e-5)


@pytest.mark.parametrize("how", ["eval", "extra pass"])
def test_the_matrix_is_frozen_outside_the_training_pass(how):
    penalty, batch = ConfusionSpectralPenalty(COUNTS), draw()
    penalty(*draw())
    before = penalty.confusion
    frozen = value_and_gradient(penalty.train(how != "eval"), *batch, update=how == "eval")
    assert torch.equal(penalty.confusion, before)
    assert_close(value_and_gradient(penalty.train(), *batch), frozen)
    assert not torch.equal(penalty.confusion, before)


def test_half_precision_leaves_the_matrix_in_single_precision():
    logits, target = draw()
    rounded, halved = logits.bfloat16(), ConfusionSpectralPenalty(COUNTS).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        value, gradient = value_and_gradient(halved, rounded, target)
    wanted, wanted_gradient = value_and_gradient(exact := ConfusionSpectralPenalty(COUNTS), rounded.float(), target)
    assert torch.equal(value, wanted) and torch.equal(gradient, wanted_gradient.bfloat16())
    assert torch.equal(halved.bfloat16().confusion, exact.confusion)


def test_an_overflow_shows_in_its_step_and_then_passes():
    penalty, (logits, target) = ConfusionSpectralPenalty(COUNTS), draw()
    assert penalty(logits.index_fill(0, torch.tensor(0), torch.inf), target).isnan()
    assert all(part.isfinite().all() for part in value_and_gradient(penalty, logits, target))


def test_a_perfect_network_has_no_penalty():
    target = torch.arange(4)
    value, gradient = value_and_gradient(ConfusionSpectralPenalty(COUNTS), 1e4 * torch.eye(4), target)
    assert value == 0 and not gradient.any()


def test_state_is_restored_into_a_penalty_without_counts():
    trained, restored, batch = ConfusionSpectralPenalty(COUNTS), ConfusionSpectralPenalty(), draw()
    trained(*draw())
    restored.load_state_dict(trained.state_dict())
    assert torch.equal(trained(*batch), restored(*batch))


def test_sam_updates_the_matrix_once_per_step():
    sam = SAM(network(), rho=0.0, penalties=[ConfusionSpectralPenalty()], optimizer=sgd)
    car, erm = CAR(network(), optimizer=sgd), ERM(network(), optimizer=sgd)
    for module in (sam, car, erm):
        quiet_trainer().fit(module, loader())
    assert_close(sam.penalties[0].confusion, car.confusion)
    assert_close(flat_weights(sam.model), flat_weights(car.model))
    assert not torch.allclose(flat_weights(car.model), flat_weights(erm.model), atol=1e-3)


class WithPenalty(torch.nn.Module):
    def __init__(self, classes):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.penalty = torch.nn.Linear(3, classes), ConfusionSpectralPenalty(range(1, classes + 1))

    def forward(self, inputs, target):
        return self.penalty(self.head(inputs), target)


def unequal_batches(classes):
    """Three steps of two ranks' batches, which differ in size and classes, and last in being soft."""
    torch.manual_seed(1)
    steps = [[(torch.randn(n, 3), torch.randint(high, (n,))) for n, high in ((3, 2), (5, classes))] for _ in range(3)]
    steps[2][0] = (steps[2][0][0], 0.5 * F.one_hot(torch.tensor([[0, 1], [1, 3], [2, 2]]), classes).sum(1))
    return steps


def penalize_on_rank(classes):
    dist.init_process_group("gloo")
    model, sent, all_gather = DistributedDataParallel(WithPenalty(classes)), [], dist.all_gather
    dist.all_gather = lambda parts, tensor: sent.append(tensor.numel()) or all_gather(parts, tensor)
    for step in unequal_batches(classes):
        model(*step[dist.get_rank()]).backward()
    if dist.get_rank() == 0:
        model.module.eval()(*step[0])  # Would hang if evaluation talked to the other rank.
    largest = max(*sent, *(buffer.numel() for buffer in model.buffers()))
    return model.module.penalty.confusion, model.module.head.weight.grad, largest


def test_two_ranks_equal_one_process_on_the_union_without_sending_the_matrix():
    classes = 40
    first, second = run_on_ranks(penalize_on_rank, classes, timeout=60)
    single = WithPenalty(classes)
    for step in unequal_batches(classes):
        labels = [F.one_hot(target, classes).float() if target.ndim == 1 else target for _, target in step]
        single(torch.cat([inputs for inputs, _ in step]), torch.cat(labels)).backward()
    assert torch.equal(first[0], second[0])
    assert_close(first[:2], (single.penalty.confusion, single.head.weight.grad))
    assert first[2] <= 5 * 2 * classes


@pytest.mark.parametrize(
    ("name", "size", "options"),
    [
        ("resnet10t", 16, {}),
        ("vit_tiny_patch16_224", 16, {"depth": 1}),
        ("swin_tiny_patch4_window7_224", 32, {"depths": (1, 1), "num_heads": (1, 2), "embed_dim": 8}),
    ],
)
@pytest.mark.parametrize("freeze_backbone", [False, True])
def test_car_trains_timm_networks(name, size, options, freeze_backbone):
    data = torch.utils.data.TensorDataset(torch.rand(6, 1, size, size), torch.tensor([0, 0, 0, 1, 1, 2]))
    car = CAR(name, model_options=options, freeze_backbone=freeze_backbone, optimizer=sgd)
    quiet_trainer().fit(car, torch.utils.data.DataLoader(data, 6))
    assert (car.confusion + torch.eye(3) > 0).all()
    has_gradient = [weight.grad is not None for weight in car.model.parameters()]
    assert sum(has_gradient) == (2 if freeze_backbone else len(has_gradient))


def test_a_class_without_samples_is_named_and_harmless():
    penalty = ConfusionSpectralPenalty()
    with pytest.warns(UserWarning, match="no training samples of class 'emu'"):
        penalty.prepare(network(), DataFacts({"class_counts": [4, 0, 2], "class_names": ["cat", "emu", "dog"]}))
    assert all(part.isfinite().all() for part in value_and_gradient(penalty, *draw(classes=3)))
    with pytest.raises(ValueError, match="no training samples of class 1"):
        ConfusionSpectralPenalty([4, 0, 2], frequency_offset=0)


@pytest.mark.parametrize(
    "options", [{"weight": -1}, {"ema_decay": 1}, {"frequency_offset": -0.1}, {"margin": float("nan")}, {"norm": "max"}]
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CAR(**options)


@pytest.mark.parametrize(
    ("logits", "target", "message"),
    [
        (torch.zeros(2, 4), torch.tensor([0, 4]), "label 4"),
        (torch.zeros(2, 4), torch.tensor([0]), "shape"),
        (torch.zeros(2, 3), torch.tensor([0, 1]), "for 4 classes, but there are 3"),
    ],
)
def test_bad_batches_are_refused(logits, target, message):
    with pytest.raises(ValueError, match=message):
        ConfusionSpectralPenalty(COUNTS)(logits, target)
