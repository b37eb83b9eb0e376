"""The private step in a loop without Lightning, and a fit's plan."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import default_collate

from lightning_robust.privacy import ConstantClipping, PrivateStep, compute_epsilon
from tests.privacy.fits import fit, numbered, private, sgd
from tests.privacy.oracles import flat, one_at_a_time
from tests.support import flat_weights, network, quiet_trainer, run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:`insecure_seed`")


def train(step, epochs=1):
    optimizer, batches = sgd(step.model.parameters()), []
    for _ in range(epochs):
        for batch in step.batches():
            step.add(batch)
            step.release()
            optimizer.step()
            batches.append(batch)
    return batches


def test_a_plain_loop_equals_clipping_one_record_at_a_time():
    step = PrivateStep(network(), numbered(), noise_multiplier=0, clipping=ConstantClipping(2.0), insecure_seed=0)
    batches, plain = train(step, epochs=2), network()
    for inputs, target, _ in batches:
        rows = one_at_a_time(plain, inputs, target)
        mean = (rows / rows.norm(dim=1, keepdim=True).clamp(min=2.0)).sum(0) / 8
        nn.utils.vector_to_parameters(flat_weights(plain) - 0.1 * mean, plain.parameters())
    assert_close(flat_weights(step.model), flat_weights(plain))
    assert len({str(batch[2]) for batch in batches}) == step.ledger.steps == 16
    assert len({len(batch[2]) for batch in batches}) > 2


def test_its_noise_and_epsilon_are_those_stated_and_survive_saving():
    def make():
        model = nn.Sequential(nn.Flatten(), nn.Linear(16, 4000))
        return PrivateStep(model, numbered(64, 32), noise_multiplier=2.0, criterion=lambda logits, _: 0 * logits[:, 0])

    first, second = make(), make()
    train(first)
    gradient = flat(weight.grad for weight in first.model.parameters())
    assert 32 * gradient.std().item() == pytest.approx(2 * 1.01**0.5, rel=0.02)
    torch.save(first.state_dict(), "step.pt")
    second.load_state_dict(torch.load("step.pt", weights_only=True))
    assert second.clipping.bound == first.clipping.bound != 1
    train(second)
    assert second.epsilon == compute_epsilon(sample_rate=0.5, noise_multiplier=2.0, steps=4, delta=1e-5)
    assert second.privacy_statement()["guarantee_holds"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda step, _: step.add(next(iter(numbered()))), "batch was changed"),
        (lambda step, batch: step.add([batch[0].roll(1, 0), batch[1]]), "batch was changed"),
        (lambda step, batch: [step.add(batch), step.add(batch)], "not a fresh Poisson draw"),
        (lambda step, _: step.release(), "nothing to release"),
        (lambda step, _: None, "draw was skipped"),
    ],
)
def test_a_loop_that_epsilon_would_not_describe_is_refused(misuse, message):
    step = PrivateStep(network(), numbered(), noise_multiplier=1.0)
    with pytest.raises(ValueError, match=message):
        [misuse(step, batch) for batch in step.batches()]
    assert step.ledger.steps == 0


def test_what_couples_records_is_refused_before_the_first_step():
    def centred(samples):
        inputs, *rest = default_collate(samples)
        return [inputs - inputs.mean(0), *rest]

    with pytest.raises(ValueError, match="couples records"):
        PrivateStep(network(), numbered(collate_fn=centred), noise_multiplier=1.0)
    with pytest.raises(ValueError, match="replace_batch_norm"):
        PrivateStep(nn.Sequential(nn.BatchNorm2d(1), network()), numbered(), noise_multiplier=1.0)


def on_ranks(ranks):
    model = network()
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    if ranks > 1 and torch.distributed.get_rank():
        nn.init.zeros_(next(model.parameters()))
    step = PrivateStep(model, numbered(64, 16 // ranks), noise_multiplier=1.0, insecure_seed=0)
    train(step)
    return flat_weights(model), step.ledger.phases


@pytest.mark.slow
def test_two_ranks_equal_one_process():
    for outcome in run_on_ranks(on_ranks, 2):
        assert_close(outcome, on_ranks(1))


@pytest.mark.slow
def test_it_imports_no_lightning():
    program = "import sys; from lightning_robust.privacy import PrivateStep; sys.exit('lightning' in sys.modules)"
    assert not subprocess.run([sys.executable, "-c", program], check=False).returncode


@pytest.mark.filterwarnings("ignore:The privacy budget")
@pytest.mark.parametrize(
    ("budget", "length"),
    [
        ({"target_epsilon": 2.0}, {"max_epochs": 2, "accumulate_grad_batches": 3}),
        ({"target_epsilon": 4.0, "noise_multiplier": 1.0}, {"max_epochs": 9}),
        ({"sample_rate": 0.1}, {"max_epochs": 2, "limit_train_batches": 0.55}),
        ({}, {"max_epochs": 3, "limit_train_batches": 3, "max_steps": 7}),
    ],
)
def test_a_plan_is_what_the_fit_then_does(budget, length):
    module = private(**budget)
    plan = module.plan(quiet_trainer(**length), numbered())
    assert module.ledger.steps == 0
    fit(module, **length)
    assert [plan[:3]] == module.ledger.phases
    assert plan.delta == module.delta


def test_a_plan_refuses_a_network_that_the_fit_would():
    module, trainer = private(nn.Sequential(network(), nn.Softmax(0))), quiet_trainer()
    trainer.validate(module, numbered(), verbose=False)
    with pytest.raises(ValueError, match="couples records"):
        module.plan(trainer, numbered())


@pytest.mark.parametrize("owner", ["all", "matmul", "older switch"])
def test_clipping_is_in_full_precision_whatever_the_program_has_set(owner):
    class Recording(ConstantClipping):
        def weights(self, norms):
            during.add(matmul.fp32_precision)
            return super().weights(norms)

    during, matmul = set(), torch.backends.mkldnn.matmul
    setting = torch.backends if owner == "all" else matmul
    try:
        if owner == "older switch":
            torch.set_float32_matmul_precision("medium")
        else:
            setting.fp32_precision = "bf16"
        train(PrivateStep(network(), numbered(8, 8), noise_multiplier=1.0, clipping=Recording()))
        assert (during, matmul.fp32_precision) == ({"ieee"}, "bf16")
        if owner == "older switch":
            assert torch.get_float32_matmul_precision() == "medium"
        setting.fp32_precision = "none"
        assert matmul.fp32_precision == "none"
    finally:
        torch.set_float32_matmul_precision("highest")
        for each in (torch.backends, matmul, torch.backends.cuda.matmul):
            each.fp32_precision = "none"


def test_inputs_that_are_not_tensors_are_refused():
    records = [({"pixels": inputs, "name": "a"}, label) for inputs, label, _ in numbered().dataset]
    with pytest.raises(TypeError, match="hold a str"):
        PrivateStep(network(), torch.utils.data.DataLoader(records, 8), noise_multiplier=1.0)
