import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_robust import ERM, RobustModule
from lightning_robust.facts import DataFacts
from lightning_robust.losses import BalancedSoftmaxLoss, ClassBalancedLoss, FocalLoss
from lightning_robust.models import CosineHead, build_model, find_head, use_cosine_head
from tests.support import loader, quiet_trainer

COUNTS = [5000, 300, 7, 1]


def balanced_softmax(z, y, scale=1.0):
    terms = [n**scale * math.exp(value) for n, value in zip(COUNTS, z, strict=True)]
    return -math.log(terms[y] / sum(terms))


def focal(z, y, focus):
    p = math.exp(z[y]) / sum(map(math.exp, z))
    return -((1 - p) ** focus) * math.log(p)


def class_weight(y, b):
    weights = [(1 - b) / (1 - b**n) for n in COUNTS]
    return weights[y] * len(COUNTS) / sum(weights)


CRITERIA = [
    (BalancedSoftmaxLoss(COUNTS), balanced_softmax),
    (BalancedSoftmaxLoss(COUNTS, prior_scale=1.5), lambda z, y: balanced_softmax(z, y, 1.5)),
    (FocalLoss(), lambda z, y: focal(z, y, 2)),
    (FocalLoss(focus=0.5), lambda z, y: focal(z, y, 0.5)),
    (ClassBalancedLoss(COUNTS), lambda z, y: class_weight(y, 0.9999) * focal(z, y, 0)),
    (ClassBalancedLoss(COUNTS, overlap=0.0), lambda z, y: focal(z, y, 0)),
    (ClassBalancedLoss(COUNTS, overlap=0.99, focus=1.0), lambda z, y: class_weight(y, 0.99) * focal(z, y, 1)),
]


@pytest.mark.parametrize(("criterion", "naive"), CRITERIA)
def test_losses_follow_their_formulas_for_hard_and_soft_labels(criterion, naive):
    logits, target, soft = 2 * torch.randn(8, 4), torch.arange(8) % 4, torch.rand(8, 4).softmax(1)
    by_class = torch.tensor([[naive(z, y) for y in range(4)] for z in logits.tolist()])
    assert_close(criterion(logits, target), by_class[range(8), target], rtol=1e-5, atol=1e-6)
    assert_close(criterion(logits, soft), (soft * by_class).sum(1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("criterion", [criterion for criterion, _ in CRITERIA])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_saturated_logits_give_finite_gradients(criterion, dtype):
    logits = (500 * torch.eye(4, dtype=dtype)).requires_grad_()
    losses = criterion(logits, torch.tensor([0, 1, 0, 0]))
    losses.sum().backward()
    assert losses.isfinite().all() and logits.grad.isfinite().all()


def test_counts_follow_the_data_unless_given_or_restored():
    inferred, given, restored = BalancedSoftmaxLoss(), BalancedSoftmaxLoss([9, 1]), BalancedSoftmaxLoss()
    restored.load_state_dict(given.state_dict())
    for counts in ([3, 4], [5, 6]):
        for criterion in (inferred, given, restored):
            criterion.prepare(DataFacts({"class_counts": counts}))
        assert [c.class_counts.tolist() for c in (inferred, given, restored)] == [counts, [9, 1], [9, 1]]


def test_a_checkpoint_brings_back_the_criterion_and_its_counts():
    trainer = quiet_trainer()
    trainer.fit(ERM("linear", criterion=BalancedSoftmaxLoss(prior_scale=1.5)), loader())
    trainer.save_checkpoint("a.ckpt")
    criterion = RobustModule.load_from_checkpoint("a.ckpt").criterion
    assert (criterion.prior_scale, criterion.class_counts.tolist()) == (1.5, [48, 32, 16])


@pytest.mark.parametrize("kind", [BalancedSoftmaxLoss, ClassBalancedLoss])
def test_a_class_without_samples_is_refused_before_training(kind):
    with pytest.raises(ValueError, match="no training samples of class '3'"):
        quiet_trainer().fit(ERM("linear", num_classes=4, criterion=kind()), loader())


@pytest.mark.parametrize("counts", [[3, -1], [0.7, 0.3], [3, math.nan], [5], [[1, 2]], "many", [0, 0], [3, 0]])
def test_bad_counts_are_refused(counts):
    with pytest.raises(ValueError, match="`class_counts`"):
        BalancedSoftmaxLoss(counts)


def test_unknown_counts_are_asked_for():
    with pytest.raises(ValueError, match="Pass `class_counts=`"):
        BalancedSoftmaxLoss()(torch.zeros(1, 2), torch.tensor([0]))


def test_cosine_head_follows_its_formula_also_under_autocast():
    head, features = CosineHead(5, 3, scale=10.0, norm_offset=0.25), torch.randn(4, 5)
    lengths = head.weight.norm(dim=1)
    wanted = 10 * F.cosine_similarity(features[:, None], head.weight, dim=2) * lengths / (lengths + 0.25)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(head(features), wanted)
    assert not head(torch.zeros(1, 5)).any()


@pytest.mark.parametrize("name", ["cnn", "test_resnet", "test_vit"])
def test_the_swapped_head_keeps_the_weight_and_is_found_again(name):
    model = build_model(name, (1, 16, 16), 3)
    weight = find_head(model).weight
    head = find_head(use_cosine_head(model, scale=2.0))
    assert isinstance(head, CosineHead) and head.weight is weight and head.bias is None
    assert 0 < model(torch.rand(2, 1, 16, 16)).abs().max() <= 2


def test_a_bare_or_zero_head_is_swapped_and_a_convolution_refused():
    bare = nn.Linear(4, 2)
    nn.init.zeros_(bare.weight)
    assert use_cosine_head(bare)(torch.ones(1, 4)).all()
    with pytest.raises(ValueError, match="Conv2d"):
        use_cosine_head(nn.Sequential(nn.Conv2d(1, 2, 1)), head="0")


def test_the_discount_weighs_by_the_plain_probability_and_has_no_gradient_of_its_own():
    logits, target = torch.randn(6, 2, requires_grad=True), torch.tensor([0, 1] * 3)
    right = logits.softmax(1)[range(6), target]
    plain, discounted = (BalancedSoftmaxLoss([9, 1], discount=q)(logits, target) for q in (0.0, 0.5))
    torch.testing.assert_close(discounted, plain * right.sqrt())
    # Without a prior, that is the gradient of Zhang and Sabuncu's generalised cross-entropy.
    ours = BalancedSoftmaxLoss([9, 1], prior_scale=0, discount=0.5)(logits, target)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), logits) for loss in (ours, 2 * (1 - right.sqrt()))))
    with pytest.raises(ValueError, match="discount"):
        BalancedSoftmaxLoss(discount=1)
