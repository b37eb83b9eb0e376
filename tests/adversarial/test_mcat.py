import copy
import math
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import ERM, MCAT
from lightning_robust.attacks import PGD
from lightning_robust.batch import Batch
from lightning_robust.methods import _manifolds
from lightning_robust.methods._manifolds import ClassManifolds, FeatureMemory
from lightning_robust.metrics.functional import smallest_class_angle
from lightning_robust.penalties import SimplexGeometryPenalty
from tests.support import blobs, flat_weights, loader, network, quiet_trainer


def quick_mcat(model, **options):
    return MCAT(model, **{"attack": PGD(0.05, steps=2), "warmup_epochs": 1, "generator_steps": 5, **options})


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    module = quick_mcat(network(), attack=PGD(0.15, steps=5), generator_steps=60, latent_size=2, learning_rate=0.01)
    quiet_trainer(max_epochs=2).fit(module, loader())
    return module


def test_the_manifold_weight_changes_the_examples_and_lowers_their_distance(trained):
    module, batch = copy.deepcopy(trained), Batch(*blobs(seed=1).tensors)
    examples = []
    for module.manifold_weight in (0.0, 0.1, 10.0):
        examples.append(module.adversarial_examples(batch))
    assert torch.equal(examples[0], module.attack(module.model, batch.inputs, batch.target))
    assert not torch.equal(examples[0], examples[1])
    plain, light, heavy = (module.manifold_distance(inputs, batch.target).mean() for inputs in examples)
    assert heavy < light < plain and heavy < 0.5 * plain
    assert max((inputs - batch.inputs).abs().max() for inputs in examples) <= 0.15 + 1e-6


def test_a_step_of_ms_pgd_follows_the_loss_minus_the_distance(trained):
    module, (inputs, target, _) = copy.deepcopy(trained), blobs(12, seed=1).tensors
    module.attack, module.manifold_weight = PGD(0.01, steps=1, norm="l2", random_start=False), 2.0
    generator, live = module.manifolds, inputs.clone().requires_grad_()
    features = module.model[:-1](live)
    _, codes = generator.distance(features, target, module.search_steps)
    hidden = (codes @ generator.code_weights + generator.class_biases[target]).tanh()
    distance = (F.normalize(features) - generator.means[target] - hidden @ generator.output_weights).square().sum()
    loss = F.cross_entropy(module.model[-1](features), target, reduction="sum") - 2.0 * distance
    direction = F.normalize(torch.autograd.grad(loss, live)[0].flatten(1)).view_as(inputs)
    assert_close(module.adversarial_examples(Batch(inputs, target)), inputs + 0.01 * direction)


def curved_classes(size, seed):
    """Each of three classes lies on its own curved sheet in 24 dimensions."""
    sheets = torch.randn(3, 4, 24, generator=torch.Generator().manual_seed(0))
    place = 2 * torch.rand(size, 2, generator=torch.Generator().manual_seed(seed)) - 1
    terms, labels = torch.cat([place, place[:, :1] ** 2, torch.full((size, 1), 2.0)], 1), torch.arange(size) % 3
    return torch.einsum("nt,ntd->nd", terms, sheets[labels]), labels


def test_generators_beat_the_class_mean_and_the_search_nears_the_minimum():
    manifolds = ClassManifolds(4, 32)
    manifolds.fit(*curved_classes(300, 1), num_classes=3, steps=150)
    features, labels = curved_classes(60, 2)
    units = F.normalize(features)
    to_mean = (units - torch.stack([units[labels == k].mean(0) for k in range(3)])[labels]).square().sum(1)
    encoded, searched = (manifolds.distance(features, labels, steps)[0] for steps in (0, 5))
    assert (searched <= encoded + 1e-7).all() and searched.mean() < 0.25 * to_mean.mean()
    assert manifolds.distance(features, (labels + 1) % 3, 5)[0].min() > searched.max()

    codes = manifolds.distance(features, labels, 0)[1].requires_grad_()
    optimizer = torch.optim.Adam([codes], 0.02)
    for _ in range(200):
        hidden = (codes.clamp(-1, 1) @ manifolds.code_weights + manifolds.class_biases[labels]).tanh()
        lowest = (manifolds.means[labels] + hidden @ manifolds.output_weights - units).square().sum(1).mean()
        optimizer.zero_grad()
        lowest.backward()
        optimizer.step()
    assert searched.mean() - lowest < 0.5 * (encoded.mean() - lowest)


@pytest.mark.parametrize(("refit_every", "fitted_in"), [(None, [1]), (2, [1, 3])])
def test_generators_are_fitted_after_the_warm_up_and_otherwise_frozen(refit_every, fitted_in):
    history = [torch.zeros(0)]

    class Watch(Callback):
        def on_train_epoch_end(self, trainer, module):
            history.append(module.manifolds.output_weights.clone())

    module = quick_mcat(network(), warmup_epochs=2, refit_every=refit_every)
    quiet_trainer(max_epochs=5, callbacks=[Watch()]).fit(module, loader(32))
    assert [epoch for epoch in range(5) if not torch.equal(history[epoch], history[epoch + 1])] == fitted_in


def test_the_warm_up_is_ordinary_adversarial_training_and_warns_if_it_never_ends():
    modules = [quick_mcat(network(), warmup_epochs=2, manifold_weight=weight) for weight in (0.0, 50.0)]
    with pytest.warns(UserWarning, match="warm-up epochs"):
        for module in modules:
            torch.manual_seed(0)
            quiet_trainer(max_epochs=2).fit(module, loader(32))
    assert torch.equal(*(flat_weights(module.model) for module in modules))


def test_evaluation_uses_ordinary_pgd_and_reports_angle_and_drift(trained):
    module, (inputs, target, _) = copy.deepcopy(trained), blobs(seed=1).tensors
    module.manifold_weight = 1e3
    (scores,) = quiet_trainer().test(module, loader(seed=1), verbose=False)
    robust = PGD(0.15, steps=20).evaluate(module.model, inputs, target).robust
    assert scores["test/robust_accuracy"] == pytest.approx(robust.float().mean().item())
    assert scores["test/tail_robust_accuracy"] == pytest.approx(robust[target == 2].float().mean().item())
    assert scores["test/smallest_class_angle"] == pytest.approx(smallest_class_angle(module.model[-1].weight).item())
    attacked = PGD(0.15, steps=20)(module.model, inputs, target)
    drift = module.manifold_distance(attacked, target).mean() - module.manifold_distance(inputs, target).mean()
    assert scores["test/off_manifold_drift"] == pytest.approx(drift.item(), rel=0.05)
    assert math.isnan(quiet_trainer().test(MCAT(network()), loader(4), verbose=False)[0]["test/off_manifold_drift"])


def test_a_class_without_training_samples_has_no_manifold_and_causes_no_nan():
    inputs, target, _ = blobs(48).tensors
    module = quick_mcat(network())
    with pytest.warns(UserWarning, match="no training samples of class 2"):
        quiet_trainer(max_epochs=2).fit(module, DataLoader(TensorDataset(inputs[target < 2], target[target < 2]), 16))
    assert torch.equal(module.manifold_distance(inputs, target).isnan(), target == 2)
    assert module.adversarial_examples(Batch(inputs, target)).isfinite().all()
    assert all(values.isfinite().all() for values in module.state_dict().values())


def test_memory_keeps_the_newest_of_each_class(monkeypatch):
    monkeypatch.setattr(_manifolds, "_MEMORY_SIZE", 20)
    memory, labels = FeatureMemory(), (torch.arange(100) == 3).long()
    for rows in torch.arange(100).split(7):
        memory.add(rows[:, None], labels[rows], 2)
    assert memory.gather()[0][:, 0].tolist() == [*range(90, 100), 3]


@pytest.mark.parametrize("precision", ["bf16-true", "64-true"])
def test_runs_in_other_precisions(precision):
    module, trainer = quick_mcat(network()), quiet_trainer(max_epochs=2, precision=precision)
    trainer.fit(module, loader(16))
    assert math.isfinite(trainer.test(module, loader(8), verbose=False)[0]["test/off_manifold_drift"])


@pytest.mark.parametrize("freeze_backbone", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet10t", {"channels": [8, 8, 8, 8]}),
        ("vit_tiny_patch16_224", {"depth": 1, "embed_dim": 12}),
        ("swin_tiny_patch4_window7_224", {"depths": [1, 1], "num_heads": [1, 2], "embed_dim": 8}),
    ],
)
def test_trains_timm_networks_by_name(name, options, freeze_backbone):
    data = DataLoader(TensorDataset(torch.rand(6, 3, 8, 8), torch.arange(6) % 3), 6)
    module = quick_mcat(name, model_options=options, freeze_backbone=freeze_backbone, manifold_weight=100.0)
    quiet_trainer(max_epochs=2).fit(module, data)
    batch = Batch(*data.dataset.tensors)
    constrained, plain = module.adversarial_examples(batch), module.attack(module.model, *batch[:2])
    assert (
        module.manifold_distance(constrained, batch.target).mean()
        < module.manifold_distance(plain, batch.target).mean()
    )


@given(st.integers(2, 9), st.integers(1, 9), st.integers(0, 99))
@pytest.mark.filterwarnings("ignore:A simplex")
def test_simplex_penalty_equals_a_sum_over_pairs(classes, features, seed):
    vectors = torch.randn(classes, features, generator=torch.Generator().manual_seed(seed)).double().requires_grad_()
    expected = 0.5 * sum(
        (F.cosine_similarity(vectors[i], vectors[j], 0) + 1 / (classes - 1)) ** 2
        for i in range(classes)
        for j in range(classes)
        if i != j
    )
    found = SimplexGeometryPenalty(0.5)(vectors)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(value, vectors) for value in (found, expected)))


def test_simplex_penalty_opens_the_angles_of_any_method():
    module = ERM(network(), penalties=[SimplexGeometryPenalty(1.0)], learning_rate=0.01)
    assert smallest_class_angle(module.model[-1].weight) < 100
    quiet_trainer(max_epochs=8).fit(module, loader())
    assert smallest_class_angle(module.model[-1].weight) > 117


def test_too_few_features_warn_and_a_zero_head_gives_no_nan():
    with pytest.warns(UserWarning, match="5 classes needs at least 4 features"):
        assert SimplexGeometryPenalty()(torch.randn(5, 3)).isfinite()
    vectors = torch.zeros(5, 4, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        SimplexGeometryPenalty()(vectors).backward()
    assert vectors.grad.eq(0).all()


@pytest.mark.parametrize(
    "options",
    [{"manifold_weight": -1}, {"geometry_weight": math.nan}, {"warmup_epochs": 0}, {"refit_every": 0}, {"attack": 8}],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        MCAT(**options)


def test_a_network_without_a_head_is_refused_before_training():
    with pytest.raises(ValueError, match="head="):
        quiet_trainer().fit(MCAT(nn.Sequential(nn.Conv2d(1, 3, 4), nn.Flatten())), loader())


def test_the_margin_is_the_shortest_move_from_a_class_vector_to_another_class():
    head = nn.Linear(4, 3, bias=False)
    vectors = head.weight.data = nn.functional.normalize(head.weight.data)
    normals = vectors[:, None] - vectors
    to_boundaries = (normals * vectors[:, None]).sum(2) / normals.norm(dim=2)
    data = torch.utils.data.DataLoader([(torch.rand(4), 0)])
    (scores,) = quiet_trainer().validate(MCAT(head), data, verbose=False)
    assert scores["val/class_angle_margin"] == pytest.approx(to_boundaries.nan_to_num(2).min().item(), rel=1e-4)
