"""Auditing Hugging Face models as they were published."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers as hf

from lightning_robust import FairSAM, audit
from lightning_robust.cli import main
from lightning_robust.data import CorruptedDataModule, DemographicDataModule
from lightning_robust.data.sources import Table
from lightning_robust.models import build_model
from tests.hugging_face import tiny
from tests.support import quiet_trainer

pytestmark = pytest.mark.slow


def rows():
    texts = [" ".join(random.Random(row).choices(tiny.WORDS[4:], k=6)) for row in range(90)]
    labels, parts = ["up" if "good" in text else "down" for text in texts], ["train"] * 50 + ["test"] * 40
    return pd.DataFrame({"text": texts, "label": labels, "site": ["a", "b"] * 45, "part": parts})


def audited(name, *options, target="label"):
    rows().to_csv("rows.csv", index=False)
    table = f"{{class_path: Table, init_args: {{path: rows.csv, text: text, target: {target}, split: part}}}}"
    return main(["audit", f"--model={name}", "--data=SourceDataModule", f"--data.source={table}", *options])


def summary():
    return json.loads(Path("runs/audit/audit.json").read_bytes())["summary"]


def classifier(names):
    torch.manual_seed(0)
    model = hf.BertForSequenceClassification(tiny.bert_config(id2label=dict(enumerate(names)), initializer_range=1.0))
    model.save_pretrained("own")
    tiny.tokenizer().save_pretrained("own")
    return model.eval()


def test_a_published_classifier_is_audited_by_name():
    model, tested = classifier(["down", "up"]), rows()[50:]
    preds = model(**tiny.tokenizer()(list(tested.text), padding=True, return_tensors="pt")).logits.argmax(1)
    assert audited("hf:own") == 0
    assert summary()["accuracy"]["value"] == pytest.approx((preds.numpy() == (tested.label == "up")).mean())


def test_a_published_language_model_is_audited_by_name(named):
    model = hf.AutoModelForCausalLM.from_pretrained(named("gpt").removeprefix("hf:"))
    tokens = tiny.tokenizer(decoder=True)(list(rows().text[50:]), return_tensors="pt")["input_ids"]
    assert audited(named("gpt"), "--task=causal_lm", target="[]") == 0
    assert summary()["perplexity"]["value"] == pytest.approx(model(tokens, labels=tokens).loss.exp().item(), rel=1e-4)


def test_a_random_head_and_another_order_of_classes_are_refused(named, capsys):
    assert audited(named("bert")) == 2
    assert "head would be random" in capsys.readouterr().err
    classifier(["up", "down"])
    assert audited("hf:own") == 2
    assert "order" in capsys.readouterr().err


def test_audio_at_another_rate_is_refused(named):
    data = DemographicDataModule()
    data.sample_rate = 8000
    with pytest.raises(ValueError, match="8000 Hz"):
        audit(build_model(named("wav2vec2"), (1500,), 10), data)


def test_the_texts_of_a_data_frame_degrade_alike_in_test_and_in_an_audit(named):
    source = Table(rows(), text="text", target="label", group="site", split="part")
    data = CorruptedDataModule(DemographicDataModule(source, batch_size=8), ["typos"], 3)
    module, trainer = FairSAM(named("bert"), learning_rate=0.01), quiet_trainer(max_epochs=4)
    trainer.fit(module, data)
    (logged,), report = trainer.test(module, data, verbose=False), audit(module, data, corruptions=["typos"])
    assert logged["test/corrupted_accuracy"] < logged["test/accuracy"]
    for key in ("corrupted_accuracy", "degradation_disparity"):
        assert report.summary[key]["value"] == pytest.approx(logged[f"test/{key}"], abs=1e-6)
