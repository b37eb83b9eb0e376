"""Hugging Face models by name and as objects, against what transformers itself computes."""

import logging

import pytest
import torch
import transformers as hf
from torch import nn
from torch.utils.data import DataLoader

from lightning_robust import ERM, SAM
from lightning_robust.models import LoRA, build_model, find_head, forward_with_features
from lightning_robust.models._text import encode_inputs, raw_inputs
from tests.hugging_face import tiny
from tests.support import quiet_trainer

pytestmark = pytest.mark.slow

PAIRS = [
    *(("bert", task) for task in ("multiclass", "binary", "multilabel", "regression", "preference")),
    *(("gpt", task) for task in ("multiclass", "causal_lm", "preference")),
    *((kind, task) for kind in ("vit", "dino") for task in ("multiclass", "segmentation")),
    ("classifier", "multiclass"),
    ("whisper", "multiclass"),
    ("wav2vec2", "multiclass"),
]


def features(name, inputs, shape=(), **options):
    with torch.no_grad():
        return forward_with_features(build_model(name, shape, 5, pretrained=True, **options).eval(), inputs)[1]


def published(name, auto=hf.AutoModel):
    return auto.from_pretrained(name.removeprefix("hf:"))


@pytest.mark.parametrize("adapter", [None, LoRA(rank=2)])
@pytest.mark.parametrize(("kind", "task"), PAIRS)
def test_raw_inputs_train_every_weight_and_reload(named, tmp_path, kind, task, adapter):
    module, data = SAM(named(kind), pretrained=True, task=task, adapter=adapter), tiny.loader(kind, task)
    trainer = quiet_trainer()
    trainer.fit(module, data)
    # DDP waits for every trainable weight's gradient.
    assert not [name for name, weight in module.named_parameters() if weight.requires_grad and weight.grad is None]
    assert type(find_head(module.model)) is nn.Linear
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    before = trainer.test(module, data, verbose=False)[0]
    after = quiet_trainer().test(SAM.load_from_checkpoint(tmp_path / "last.ckpt"), data, verbose=False)[0]
    assert after == pytest.approx(before, nan_ok=True)
    assert len(trainer.predict(module, data)) == 2


@pytest.mark.parametrize(("kind", "pool"), [("bert", lambda h: h.mean(0)), ("gpt", lambda h: h[-1])])
def test_padding_changes_no_text_s_features(named, kind, pool):
    model, tokenizer = published(named(kind)), published(named(kind), hf.AutoTokenizer)
    alone = [pool(model(tokenizer(text, return_tensors="pt").input_ids)[0][0]) for text in tiny.TEXTS]
    torch.testing.assert_close(features(named(kind), tiny.TEXTS), torch.stack(alone))


def test_a_published_classifier_keeps_its_head(named):
    name = named("classifier")
    tokens = tiny.tokenizer()(tiny.TEXTS, padding=True, return_tensors="pt")
    expected = published(name, hf.AutoModelForSequenceClassification)(**tokens).logits
    torch.testing.assert_close(build_model(name, (), 2, pretrained=True).eval()(tiny.TEXTS), expected)


def test_perplexity_is_that_of_transformers(named):
    model, tokenizer = published(named("gpt"), hf.AutoModelForCausalLM), tiny.tokenizer(decoder=True)
    rows = [ids for text in tiny.TEXTS if (ids := tokenizer(text, return_tensors="pt").input_ids).shape[1] > 1]
    total = sum(model(ids, labels=ids).loss * (ids.shape[1] - 1) for ids in rows)
    module = ERM(named("gpt"), pretrained=True, task="causal_lm")
    scores = quiet_trainer().test(module, tiny.loader("gpt", "causal_lm"), verbose=False)[0]
    expected = (total / sum(ids.shape[1] - 1 for ids in rows)).exp().item()
    assert scores["test/perplexity"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["vit", "dino"])
def test_images_are_prepared_as_the_processor_does(named, kind):
    pixels = torch.randint(40, 216, (2, 3, 30, 45), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = published(named(kind), hf.AutoImageProcessor)(list(pixels), return_tensors="pt").pixel_values
    prepared = build_model(named(kind), (3, 30, 45), 2).preprocess(pixels / 255)
    torch.testing.assert_close(prepared, expected, atol=0.02, rtol=0)  # The processor rounds to whole levels.


@pytest.mark.parametrize(("kind", "options"), [("whisper", {"max_length": 1600}), ("wav2vec2", {})])
def test_waveforms_are_prepared_as_the_extractor_does(named, kind, options):
    waves = next(iter(tiny.loader(kind)))[0]
    extractor = published(named(kind), hf.AutoFeatureExtractor)
    expected = extractor(list(waves.numpy()), sampling_rate=16_000, return_tensors="pt", **options)
    prepared = build_model(named(kind), (1500,), 2).preprocess(waves)
    torch.testing.assert_close(prepared, expected[extractor.model_input_names[0]], atol=1e-3, rtol=0)


def test_the_raw_text_survives_a_selection_of_rows(named):
    texts = ["good ñ 猫", "", "bad "]
    tokens = encode_inputs(build_model(named("bert"), (), 2), texts)
    assert raw_inputs({key: values[[2, 0, 1]] for key, values in tokens.items()}) == [texts[2], *texts[:2]]


def test_a_long_prompt_leaves_room_for_the_answers(named):
    network = build_model(named("gpt"), (), 1, max_length=8)
    with pytest.warns(UserWarning, match="cut at 8 tokens"):
        tokens = encode_inputs(network, [("the " * 30 + "plot", " good", " bad " * 9)])
    assert tokens["labels"].tolist() == [[[-100] * 4 + [4, 3, -100, -100], [-100] * 4 + [5] * 4]]
    assert tokens["input_ids"][0, :, 3].tolist() == [9, 9]


def test_a_model_object_trains_on_its_collator_s_batches():
    torch.manual_seed(0)
    model, tokenizer = hf.BertForSequenceClassification(tiny.bert_config()), tiny.tokenizer()
    rows = [{**tokenizer(text), "label": int("good" in text)} for text in tiny.TEXTS]
    data = DataLoader(rows, 3, collate_fn=hf.DataCollatorWithPadding(tokenizer))
    module, trainer = ERM(model, adapter=LoRA(), learning_rate=0.03), quiet_trainer(max_epochs=20)
    trainer.fit(module, data)
    scores = trainer.test(module, data, verbose=False)[0]
    assert scores["test/accuracy"] == 1
    assert scores["test/loss"] == pytest.approx(sum(model.eval()(**batch).loss.item() for batch in data) / 2, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "shape", "options", "message"),
    [
        ("bert", (), {"task": "causal_lm"}, "left-to-right"),
        ("bert", (), {"task": "segmentation"}, "needs a model of image"),
        ("bert", (), {"hidden_dropout": 0.1}, "no option 'hidden_dropout'"),
        ("vit", (5,), {}, "takes images"),
        ("whisper", (1500,), {"sample_rate": 8000}, "16000 Hz"),
        ("whisper", (500_000,), {}, "at most 30 seconds"),
    ],
)
def test_a_mismatch_is_refused(named, kind, shape, options, message):
    with pytest.raises(ValueError, match=message):
        build_model(named(kind), shape, 2, **options)


def test_a_folder_needs_a_model_and_its_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="Cannot open the model"):
        build_model(f"hf:{tmp_path}", (), 2)
    tiny.parts("bert")[0].save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no tokenizer"):
        build_model(str(tmp_path), (), 2)


@pytest.mark.pretrained
def test_minilm_gives_its_published_sentence_vectors():
    name, texts = "hf:sentence-transformers/all-MiniLM-L6-v2", ["My card has not arrived.", "Why?"]
    model, tokenizer = published(name), published(name, hf.AutoTokenizer)
    expected = torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].mean(1) for text in texts])
    torch.testing.assert_close(features(name, texts), expected, atol=1e-4, rtol=0)


@pytest.mark.pretrained
def test_dinov2_gives_its_published_features():
    name, ramp = "hf:facebook/dinov2-small", torch.arange(3 * 90 * 120).view(1, 3, 90, 120)
    pixels = (127 + 100 * (ramp / 9).sin()).to(torch.uint8)
    expected = published(name)(**published(name, hf.AutoImageProcessor)(list(pixels), return_tensors="pt"))
    assert torch.cosine_similarity(features(name, pixels / 255, (3, 90, 120)), expected.pooler_output) > 0.995


@pytest.mark.parametrize("kind", ["BertForMaskedLM", "BertForTokenClassification"])
def test_a_model_object_that_predicts_no_next_token_gets_no_perplexity(kind):
    model = getattr(hf, kind)(tiny.bert_config(num_labels=len(tiny.WORDS)))
    with pytest.raises(ValueError, match="not those of the next token"):
        quiet_trainer().test(ERM(model, task="causal_lm"), DataLoader([{"input_ids": torch.arange(5)}]))


def test_a_pooler_that_is_left_out_goes_unreported(named, caplog):
    name, logger = named("bert"), logging.getLogger("transformers")
    logger.addHandler(caplog.handler)
    try:
        build_model(name, (), 2, pretrained=True)
        assert "pooler" not in caplog.text
        hf.AutoModel.from_pretrained(name.removeprefix("hf:"), add_pooling_layer=False)
        assert "pooler" in caplog.text
    finally:
        logger.removeHandler(caplog.handler)
