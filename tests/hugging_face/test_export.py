"""Exports of every task, of token inputs and of adapters."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from torch.utils.data import DataLoader

from lightning_robust import ERM
from lightning_robust.checkpoint import write_checkpoint
from lightning_robust.models import LoRA
from lightning_robust.reports import export
from tests.hugging_face import tiny
from tests.support import loader, quiet_trainer
from tests.tasks import problems

pytestmark = pytest.mark.slow

CONSUMER = """
import json, sys
sys.modules.update(dict.fromkeys(["lightning_robust", "lightning", "transformers", "peft"]))
import onnxruntime, tokenizers, torch

results = {}
for folder in sys.argv[2:]:
    encodings = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(json.loads(sys.argv[1]))
    ids, mask = (torch.tensor([getattr(each, name) for each in encodings]) for name in ("ids", "attention_mask"))
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    results[folder] = [
        torch.export.load(f"{folder}/model.pt2").module()(ids, mask).tolist(),
        session.run(None, {"input_ids": ids.numpy(), "attention_mask": mask.numpy()})[0].tolist(),
    ]
print(json.dumps(results))
"""


def fitted(model, data, **options):
    module = ERM(model, learning_rate=0.05, **options)
    quiet_trainer().fit(module, data)
    return module.eval()


def program():
    return torch.export.load("out/model.pt2").module()


@pytest.mark.filterwarnings("ignore:Texts are cut")
def test_a_text_model_runs_where_neither_this_library_nor_transformers_can_be_imported(named):
    texts, expected = [*tiny.TEXTS, "very " * 40], {}
    for kind, task in (("bert", "multiclass"), ("gpt", "causal_lm")):
        module = fitted(named(kind), tiny.loader(kind, task), pretrained=True, task=task, adapter=LoRA())
        files, expected[kind] = export(module, kind), module(texts).detach()
        assert not any("lora" in key for key in torch.load(files["weights.pt"]))
        assert any("lora" in key for key in module.state_dict())
    run = subprocess.run([sys.executable, "-c", CONSUMER, json.dumps(texts), *expected], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for kind, results in json.loads(run.stdout).items():
        for logits in results:
            torch.testing.assert_close(torch.tensor(logits), expected[kind], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "task"), [("dino", "segmentation"), ("whisper", "binary"), ("wav2vec2", "regression")]
)
def test_images_and_waveforms_go_in_raw(named, kind, task):
    module = fitted(named(kind), data := tiny.loader(kind, task, 6), pretrained=True, task=task, adapter=LoRA())
    export(module, "out")
    inputs = next(iter(data))[0]
    torch.testing.assert_close(program()(inputs), module(inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["bert", "gpt"])
def test_a_reward_model_scores_single_answers(named, kind):
    module = fitted(named(kind), data := tiny.loader(kind, "preference"), pretrained=True, task="preference")
    export(module, "out", onnx=False)
    pairs = module.unpack_batch(next(iter(data))).inputs
    names = json.loads(Path("out/model.json").read_text())["input"]["tensors"]
    rewards = program()(*(pairs[name][:, 1] for name in names))
    torch.testing.assert_close(rewards[:, 0], module.task.outputs(module, pairs)[:, 1])


def test_a_model_object_needs_no_example():
    tokenizer = tiny.tokenizer()
    rows = [{**tokenizer(text), "label": 1} for text in tiny.TEXTS]
    data = DataLoader(rows, 3, collate_fn=hf.DataCollatorWithPadding(tokenizer))
    module = fitted(hf.BertForSequenceClassification(tiny.bert_config()), data, adapter=LoRA())
    export(module, "out", onnx=False)
    tokens = tokenizer(tiny.TEXTS, tiny.TEXTS, padding=True, return_token_type_ids=True, return_tensors="pt")
    logits = program()(tokens.input_ids, tokens.attention_mask, tokens.token_type_ids)
    torch.testing.assert_close(logits, module(**tokens).logits)


@pytest.mark.parametrize("name", problems.NAMES)
def test_every_task_exports_a_network_of_your_own(name):
    problem = problems.problem(name)
    module = fitted(problem.network, problem.loader(), task=name)
    inputs = module.unpack_batch(next(iter(problem.loader()))).inputs
    if name == "preference":
        inputs = {key: values[:, 0] for key, values in inputs.items() if key != "labels"}
    if name in problems.CONTINUOUS:
        files, expected = export(module, "out", input_shape=inputs.shape[1:], onnx=False), module(inputs)
    else:
        files, expected = export(module, "out", example=inputs, onnx=False), module(inputs)["logits"]
    assert json.loads(files["model.json"].read_text())["task"] == name
    exported = runpy.run_path("out/network.py")["load"]() if "network.py" in files else program()
    torch.testing.assert_close(exported(*inputs.values()) if isinstance(inputs, dict) else exported(inputs), expected)


@pytest.mark.parametrize("kind", ["mlp", "bert"])
def test_a_repaired_checkpoint_exports_with_its_adjustment(named, kind):
    data = loader() if kind == "mlp" else tiny.loader(kind)
    options = {} if kind == "mlp" else {"pretrained": True, "checkpoint_weights": "trained"}
    module = fitted("mlp" if kind == "mlp" else named(kind), data, adapter=LoRA(), **options)
    module.record.adjusts_logits = module.facts.num_classes
    torch.nn.init.normal_(module.build(module.facts).model.adjustment.weight)
    write_checkpoint(module, "repaired.ckpt")
    export(ERM.load_from_checkpoint("repaired.ckpt"), "out", onnx=kind == "mlp")
    inputs = module.unpack_batch(next(iter(data))).inputs
    tensors = [inputs] if kind == "mlp" else [inputs["input_ids"], inputs["attention_mask"]]
    torch.testing.assert_close(program()(*tensors), module(inputs), atol=1e-4, rtol=1e-4)
