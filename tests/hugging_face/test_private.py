"""Private steps, matching and alignment on networks that are given by name."""

from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("transformers")
pytest.importorskip("peft")

from lightning_robust import CORAL, DPSGD, PMH
from lightning_robust.models import BiasOnly, LoRA
from lightning_robust.privacy import ConstantClipping, PrivateStep, _gradients
from tests.hugging_face.tiny import loader
from tests.privacy.fits import fit
from tests.privacy.oracles import flat
from tests.support import quiet_trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*is above 1/N")]
OPTIONS = {"gpt": dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)}


@pytest.mark.parametrize(
    ("kind", "task", "adapter"),
    [
        ("bert", "multiclass", LoRA),
        ("bert", "multilabel", BiasOnly),
        ("bert", "preference", LoRA),
        ("gpt", "causal_lm", LoRA),
        ("gpt", "preference", BiasOnly),
        ("vit", "segmentation", LoRA),
    ],
)
def test_raw_inputs_take_the_fast_path_and_equal_one_record_at_a_time(named, kind, task, adapter, monkeypatch):
    monkeypatch.setattr(_gradients, "gradients_alone", None)
    module = DPSGD(
        named(kind),
        task=task,
        pretrained=True,
        adapter=adapter(),
        model_options=OPTIONS.get(kind),
        noise_multiplier=0,
        clipping=ConstantClipping(1e-4),
        optimizer=lambda weights: torch.optim.SGD(weights, lr=0),
    )
    (gradient,) = fit(module, loader(kind, task, 6), max_steps=1).gradients
    weights, expected = [weight for weight in module.model.parameters() if weight.requires_grad], 0
    for record in loader(kind, task, 1):
        inputs, target, _ = module.unpack_batch(record)
        loss = module.task.losses(module.task.outputs(module.model, inputs), target).sum()
        own = flat(torch.autograd.grad(loss, weights, allow_unused=True, materialize_grads=True))
        expected += own / own.norm().clamp(min=1e-4)
    assert_close(6 * gradient, expected, rtol=1e-3, atol=1e-4)

    step = PrivateStep(deepcopy(module.model), loader(kind, task), task=task, noise_multiplier=1, sample_rate=1e-9)
    step.add(next(step.batches()))
    step.release()
    assert not step.slow_parameters


@pytest.mark.parametrize(
    ("kind", "task"), [("bert", "multiclass"), ("bert", "preference"), ("gpt", "causal_lm"), ("vit", "segmentation")]
)
def test_pmh_and_coral_add_their_penalty(named, kind, task):
    site = {"bert": "embeddings.word_embeddings", "gpt": "transformer.wte"}.get(kind)
    for method, options in [(PMH, {"inject_at": site, "warmup": 0, "ramp": 0}), (CORAL, {"match_means": True})]:
        gradients = []
        for weight in (0, 1):
            torch.manual_seed(0)
            module = method(named(kind), task=task, pretrained=True, adapter=LoRA(), weight=weight, **options)
            quiet_trainer(max_steps=1).fit(module, loader(kind, task, 6))
            gradients.append(flat(part.grad for part in module.parameters() if part.grad is not None))
        assert gradients[1].isfinite().all() and not torch.equal(*gradients)
