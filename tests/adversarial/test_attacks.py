import copy
import sys
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from lightning_robust.attacks import FGSM, PGD, AutoAttack
from tests.adversarial.support import Apply, distances, linear_problem, truly_robust
from tests.support import blobs, network

norms = pytest.mark.parametrize("norm", ["linf", "l2"])


def quick_autoattack(eps, **options):
    return AutoAttack(eps, steps=6, queries=15, **options)


every_attack = pytest.mark.parametrize("make", [PGD, FGSM, quick_autoattack])


@norms
def test_pgd_equals_the_textbook_loop(norm):
    model, (inputs, target, _) = network(), blobs(12).tensors
    expected = inputs.clone()
    for _ in range(4):
        (gradient,) = torch.autograd.grad(F.cross_entropy(model(expected.requires_grad_()), target), expected)
        if norm == "linf":
            offset = (expected + 0.06 * gradient.sign() - inputs).clamp(-0.15, 0.15)
        else:
            direction = F.normalize(gradient.flatten(1)).view_as(inputs)
            offset = (expected + 0.06 * direction - inputs).renorm(2, 0, 0.15)
        expected = (inputs + offset).clamp(0, 1).detach()
    assert_close(PGD(0.15, steps=4, step_size=0.06, norm=norm, random_start=False)(model, inputs, target), expected)


def test_pgd_equals_torchattacks():
    torchattacks = pytest.importorskip("torchattacks")
    model, (inputs, target, _) = network().eval(), blobs(12).tensors
    peer = torchattacks.PGD(model, eps=8 / 255, alpha=2 / 255, steps=10, random_start=False)
    assert_close(PGD(random_start=False)(model, inputs, target), peer(inputs, target))
    assert_close(FGSM()(model, inputs, target), torchattacks.FGSM(model, eps=8 / 255)(inputs, target))


@norms
@every_attack
def test_finds_the_exact_worst_case_of_a_linear_network(make, norm):
    layer, inputs, target = linear_problem()
    result = make(0.05, norm=norm).evaluate(layer, inputs, target)
    expected = truly_robust(layer, inputs, target, 0.05, norm)
    assert 0.1 < expected.float().mean() < 0.8
    assert torch.equal(result.robust, expected)
    assert torch.equal(layer(result.adversarial).argmax(1) == target, expected)
    assert distances(result.adversarial, inputs, norm).max() <= 0.05 + 1e-6


@given(
    eps=st.floats(0, 0.9),
    norm=st.sampled_from(["linf", "l2"]),
    loss=st.sampled_from(["cross_entropy", "margin"]),
    restarts=st.integers(1, 2),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_stays_in_the_ball_and_the_bounds_whatever_the_normalisation(eps, norm, loss, restarts, dtype):
    model = nn.Sequential(Apply(lambda images: (images - 0.4) / 0.02), network()).to(dtype)
    inputs, target = torch.rand(6, 1, 4, 4).mul(1.4).sub(0.2).clamp(0, 1).to(dtype), torch.arange(6) % 3
    adversarial = PGD(eps, steps=3, norm=norm, loss=loss, restarts=restarts)(model, inputs, target)
    assert adversarial.dtype == dtype and not adversarial.requires_grad
    assert distances(adversarial, inputs, norm).max() <= eps + 1e-6
    assert adversarial.min() >= 0 and adversarial.max() <= 1


@every_attack
def test_no_budget_gives_clean_accuracy(make):
    layer, inputs, target = linear_problem(3)
    assert torch.equal(make(0).evaluate(layer, inputs, target).robust, layer(inputs).argmax(1) == target)
    assert torch.equal(make(0)(layer, inputs, target), inputs)


@every_attack
@pytest.mark.parametrize("bounds", [None, (-20, 20), (-20, float("inf"))])
def test_tabular_inputs_need_not_lie_in_the_unit_range(make, bounds):
    layer, inputs, target = linear_problem()
    model = nn.Sequential(Apply(lambda rows: rows / 30 + 0.5), layer)
    result = make(1.5, bounds=bounds).evaluate(model, (inputs - 0.5) * 30, target)
    assert torch.equal(result.robust, truly_robust(layer, inputs, target, 0.05))


@every_attack
@pytest.mark.parametrize("evaluating", [False, True])
def test_changes_nothing_but_its_output(make, evaluating):
    model, (inputs, _, _) = network(batch_norm=True, dropout=0.5), blobs(12).tensors
    target = copy.deepcopy(model).eval()(inputs).argmax(1)
    model[3].eval()
    model[1].weight.grad = torch.ones_like(model[1].weight)
    weights, state = list(model.parameters()), copy.deepcopy(model.state_dict())
    modes, stream, original = [layer.training for layer in model.modules()], torch.get_rng_state(), inputs.clone()
    attack = make(0.002)
    (attack.evaluate if evaluating else attack)(model, inputs, target)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(new is old and new.requires_grad for new, old in zip(model.parameters(), weights, strict=True))
    assert [layer.training for layer in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), stream) and torch.equal(inputs, original)
    assert model[1].weight.grad.eq(1).all() and model[5].weight.grad is None and not inputs.requires_grad


@norms
def test_starts_are_uniform_and_differ_between_batches_of_one_random_state(norm):
    flat = nn.Sequential(nn.Linear(2, 2), Apply(lambda logits: 0 * logits))
    attack, target = PGD(1.0, steps=1, norm=norm, bounds=None), torch.zeros(4000, dtype=torch.long)
    batches = torch.randn(2, 4000, 2)
    first, second = (attack(flat, inputs, target) - inputs for inputs in batches)
    assert (first.mean(0).abs() < 0.05).all() and (first * second).mean().abs() < 0.03
    assert (distances(first, 0 * first, norm) < 0.5).float().mean() == pytest.approx(0.25, abs=0.03)


def rugged_problem():
    model = nn.Sequential(nn.Linear(4, 16), Apply(lambda hidden: (12 * hidden).sin()), nn.Linear(16, 3))
    inputs = torch.rand(200, 4)
    return model, inputs, model(inputs).argmax(1)


@pytest.mark.filterwarnings("ignore:.*input gradient")
def test_evaluation_does_not_depend_on_batches_or_on_the_random_state():
    model, inputs, target = rugged_problem()
    attack = PGD(0.06, steps=2, restarts=2)
    whole = attack.evaluate(model, inputs, target)
    torch.manual_seed(1)
    parts = [attack.evaluate(model, inputs[rows], target[rows]) for rows in torch.arange(200).split(37)]
    assert torch.equal(torch.cat([part.robust for part in parts]), whole.robust)
    assert not torch.equal(attack.evaluate(model, inputs, target, seed=1).adversarial, whole.adversarial)


@pytest.mark.filterwarnings("ignore:.*input gradient")
def test_restarts_only_add_successes():
    model, inputs, target = rugged_problem()
    attacks = [PGD(0.08, steps=1, restarts=restarts) for restarts in (1, 6)]
    one, six = (model(attack(model, inputs, target)).argmax(1) != target for attack in attacks)
    assert (six >= one).all() and six.sum() > one.sum()
    one, six = (model(attack.evaluate(model, inputs, target).adversarial).argmax(1) != target for attack in attacks)
    assert (six >= one).all() and six.sum() > one.sum()


@pytest.mark.filterwarnings("ignore:.*input gradient")
def test_dropping_fooled_samples_saves_work_and_never_reports_more():
    model, inputs, target = rugged_problem()
    attack, sizes = PGD(0.1, steps=20, random_start=False), []
    survives_all_steps = model(attack(model, inputs, target)).argmax(1) == target
    model.register_forward_pre_hook(lambda _, arguments: sizes.append(len(arguments[0])))
    robust = attack.evaluate(model, inputs, target).robust
    assert (robust <= survives_all_steps).all() and robust.any()
    assert sum(sizes) < 20 * len(inputs) * (robust.float().mean() + 0.25)


def test_margin_loss_heads_for_the_closest_rival():
    layer, inputs, target = linear_problem(5)
    rival = layer(inputs).scatter(1, target[:, None], -torch.inf).argmax(1)
    expected = inputs + 0.01 * (layer.weight[rival] - layer.weight[target]).sign()
    assert_close(FGSM(0.01, loss="margin")(layer, inputs, target), expected)


def test_soft_labels_are_attacked_as_they_are():
    layer, inputs, _ = linear_problem(3)
    soft = torch.rand(len(inputs), 3).softmax(1)
    expected = inputs + 0.01 * ((layer(inputs).softmax(1) - soft) @ layer.weight).sign()
    assert_close(FGSM(0.01)(layer, inputs, soft), expected)


@norms
@pytest.mark.parametrize("scale", [1e-25, 1e6])
def test_the_scale_of_the_logits_hides_nothing(norm, scale):
    layer, inputs, target = linear_problem()
    result = PGD(0.05, norm=norm).evaluate(nn.Sequential(layer, Apply(lambda z: z * scale)), inputs, target)
    assert torch.equal(result.robust, truly_robust(layer, inputs, target, 0.05, norm))


MASKS = {
    "rounded": lambda x: (x * 255).round() / 255,
    "detached": lambda x: x.detach(),
    "nan": lambda x: torch.where(x < 2, x, (x - 2).sqrt()),
    "partly nan": lambda x: torch.where(x < 2, x, (x - 2 * (torch.arange(8) > 0)).sqrt()),
    "reversed": lambda x: 2 * x.detach() - x,
}


@every_attack
@pytest.mark.parametrize("mask", MASKS)
def test_masked_gradients_do_not_pass_as_robustness(make, mask):
    layer, inputs, target = linear_problem()
    with pytest.warns(UserWarning, match="count as not robust"):
        result = make(0.05).evaluate(nn.Sequential(Apply(MASKS[mask]), layer), inputs, target)
    assert (result.robust <= truly_robust(layer, inputs, target, 0.05)).all()
    assert result.masked.any() and result.adversarial.isfinite().all()


@pytest.mark.filterwarnings("ignore:The network's input gradient")
def test_restarts_never_clear_a_masked_sample():
    layer, inputs, target = linear_problem(size=200)
    partly_flat = nn.Sequential(Apply(lambda x: torch.where((x[:, :1] * 997).sin() > 0, x, x.detach())), layer)
    once, often = (PGD(0.02, steps=1, restarts=count).evaluate(partly_flat, inputs, target) for count in (1, 8))
    assert once.masked.any() and (often.robust <= once.robust).all()


def test_a_gradient_that_points_elsewhere_warns():
    layer, inputs, target = linear_problem(size=400, features=64)

    def shuffled_gradient(x):
        return x.detach() + x.roll(1, 1) - x.roll(1, 1).detach()

    with pytest.warns(UserWarning, match="too high"):
        PGD(0.01).evaluate(nn.Sequential(Apply(shuffled_gradient), layer), inputs, target)
    with warnings.catch_warnings(action="error"):
        PGD(0.01).evaluate(layer, inputs, target)


def test_probabilities_in_place_of_logits_warn():
    layer, inputs, target = linear_problem(classes=3)
    with pytest.warns(UserWarning, match="Return logits"):
        PGD(0.01).evaluate(nn.Sequential(layer, nn.Softmax(1)), inputs, target)


def test_a_sample_that_is_wrong_when_clean_or_nan_is_not_robust():
    inputs, target = torch.full((4, 1), 0.5), torch.zeros(4, dtype=torch.long)
    wrong_only_here = Apply(lambda x: torch.cat([(x - 0.5).abs(), torch.full_like(x, 1e-6)], 1))
    assert not PGD(0.1).evaluate(wrong_only_here, inputs, target).robust.any()
    assert not PGD(0.1).evaluate(Apply(lambda x: x.repeat(1, 2) * torch.nan), inputs, target).correct.any()


@every_attack
@pytest.mark.parametrize("how", ["made", "moved"])
def test_works_on_tensors_from_inference_mode(make, how):
    layer, inputs, target = linear_problem()
    expected = truly_robust(layer, inputs, target, 0.05)
    model = nn.Sequential(nn.BatchNorm1d(8, eps=1e-12), Apply(lambda x: x * model[1].gain), layer)
    with torch.inference_mode():
        if how == "made":
            model[0], model[2] = nn.BatchNorm1d(8, eps=1e-12), copy.deepcopy(layer)
        else:
            model.double().float()
        model[1].gain = torch.ones(8)
        assert torch.equal(make(0.05).evaluate(model, inputs.clone(), target.clone()).robust, expected)
        assert torch.equal(layer(make(0.05)(model, inputs.clone(), target.clone())).argmax(1) == target, expected)


@every_attack
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_evaluation_runs_in_fp32(make, dtype):
    layer, inputs, target = linear_problem()
    seen = set()
    layer.to(dtype).register_forward_hook(lambda _, __, logits: seen.add(logits.dtype))
    with torch.autocast("cpu", torch.bfloat16):
        make(0.05).evaluate(layer, inputs.to(dtype), target)
    assert seen == {torch.float32} and layer.weight.dtype == dtype


@norms
@pytest.mark.parametrize(
    ("classes", "names"),
    [(2, "apgd-ce fab-t square"), (3, "apgd-ce apgd-dlr fab-t square"), (8, "apgd-ce apgd-t fab-t square")],
)
def test_autoattack_adapts_to_few_classes_and_names_its_attacks(classes, names, norm):
    layer, inputs, target = linear_problem(classes, size=24, features=36)
    model, images, eps = nn.Sequential(nn.Flatten(), layer), inputs.view(-1, 1, 6, 6), {"linf": 0.008, "l2": 0.04}[norm]
    result = quick_autoattack(eps, norm=norm).evaluate(model, images, target)
    assert result.robust.any() and torch.equal(result.robust, truly_robust(layer, inputs, target, eps, norm))
    assert [name.rsplit("-", 1)[0] for name in result.attacks] == ["pgd", *names.split()]
    assert AutoAttack(0, norm=norm).evaluate(model, images, target).attacks == ("pgd-5", *names.split())


def test_autoattack_fools_what_its_first_pgd_cannot():
    layer, inputs, target = linear_problem(8, size=200)
    expected = truly_robust(layer, inputs, target, 0.02)
    assert PGD(0.02, steps=5).evaluate(layer, inputs, target).robust.sum() > expected.sum()
    assert torch.equal(quick_autoattack(0.02).evaluate(layer, inputs, target).robust, expected)


def test_autoattack_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyautoattack", None)
    with pytest.raises(ImportError, match="pip install pyautoattack"):
        AutoAttack()


def test_budgets_in_the_wrong_units_warn():
    layer, inputs, target = linear_problem()
    with pytest.warns(UserWarning, match="8/255"):
        PGD(8)
    with pytest.warns(UserWarning, match="8/255"):
        PGD(8, bounds=None)(layer, inputs, target)
    with pytest.warns(UserWarning, match="128/255"):
        PGD(128, norm="l2")(layer, inputs, target)
    with pytest.warns(UserWarning, match="cannot cover"):
        PGD(0.3, step_size="2/255")
    with warnings.catch_warnings(action="error"):
        assert PGD(8, bounds=[0, 255]).bounds == (0, 255) and PGD("8/255").eps == 8 / 255


@pytest.mark.parametrize(
    "options",
    [
        {"eps": -0.1},
        {"eps": "8/0"},
        {"steps": 0},
        {"step_size": 0},
        {"norm": "l1"},
        {"loss": "dlr"},
        {"bounds": (1, 0)},
        {"bounds": 1},
        {"restarts": 2, "random_start": False},
    ],
    ids=str,
)
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        PGD(**options)


@pytest.mark.parametrize("evaluating", [False, True])
def test_bad_inputs_are_refused(evaluating):
    layer, inputs, target = linear_problem()
    run = PGD().evaluate if evaluating else PGD()
    for arguments, message in [
        ((layer, inputs - 0.5, target), "outside the attack's bounds"),
        ((layer, inputs * torch.nan, target), "non-finite"),
        ((layer, inputs.byte(), target), "floating-point"),
        ((layer, inputs, target + 1), "label 2"),
        ((layer, inputs, target[:5]), "one integer per sample"),
        ((nn.Linear(8, 1), inputs, target), "one logit per class"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            run(*arguments)


def test_requests_that_cannot_be_met_are_refused():
    layer, inputs, target = linear_problem()
    with pytest.raises(ValueError, match="no gradient"):
        PGD()(nn.Sequential(Apply(MASKS["detached"]), layer), inputs, target)
    with pytest.raises(ValueError, match="apgd-t cannot attack 2 classes"):
        AutoAttack(attacks=["apgd-t"]).evaluate(layer, inputs, target)
