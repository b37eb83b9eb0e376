"""Tiny random models, saved as published ones are, and data for them."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.utils.data import DataLoader

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "good", "bad", "film", "a", "very", "plot", "the", "was"]
TEXTS = ["good film", "a very bad plot", "the plot was very good", "bad", "good", "the film was bad"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokenizer(*, decoder=False):
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    if decoder:
        return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="[SEP]")
    words.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def bert_config(**options):
    return hf.BertConfig(vocab_size=len(WORDS), max_position_embeddings=24, **SIZES, **NO_DROPOUT | options)


def parts(kind):
    """A model and its preprocessor."""
    if kind == "bert":
        return hf.BertModel(bert_config()), tokenizer()
    if kind == "classifier":
        return hf.BertForSequenceClassification(bert_config()), tokenizer()
    if kind == "gpt":
        sizes = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 24, "bos_token_id": 3, "eos_token_id": 3}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=len(WORDS), **sizes)), tokenizer(decoder=True)
    if kind == "vit":
        return hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, **SIZES)), hf.ViTImageProcessor(size=16)
    if kind == "dino":
        processor = hf.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16)
        return hf.Dinov2Model(hf.Dinov2Config(image_size=16, patch_size=4, **SIZES)), processor
    if kind == "whisper":
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
        sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "decoder_start")}
        return hf.WhisperModel(hf.WhisperConfig(vocab_size=8, d_model=16, **sizes, **ids)), hf.WhisperFeatureExtractor()
    layers = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 8), "num_conv_pos_embeddings": 16}
    return hf.Wav2Vec2Model(hf.Wav2Vec2Config(**SIZES, **layers)), hf.Wav2Vec2FeatureExtractor()


def saved(kind, folder, seed=0):
    """The name under which the model can be loaded."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        for part in parts(kind):
            part.save_pretrained(folder)
    return f"hf:{folder}"


def loader(kind, task="multiclass", batch_size=3):
    """Raw inputs, targets and groups, as this library's DataModules yield them."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.tensor([1, 0, 1, 0, 1, 0])
    inputs = TEXTS
    if kind in ("vit", "dino"):
        inputs = torch.rand(6, 3, 12, 18, generator=generator)
    elif kind in ("whisper", "wav2vec2"):
        inputs = torch.randn(6, 1500, generator=generator) / 10
    elif task == "preference":
        inputs = [(text, " good", " very bad") for text in TEXTS]
    target = {
        "multilabel": torch.stack([labels, 1 - labels, labels], 1).float(),
        "regression": labels + 0.5,
        "segmentation": torch.randint(3, (6, 12, 18), generator=generator),
        "causal_lm": 0 * labels,
        "preference": 0 * labels,
    }.get(task, labels)

    def collate(rows):
        chosen = inputs[rows] if isinstance(inputs, torch.Tensor) else [inputs[row] for row in rows]
        return chosen, target[rows], torch.tensor([0, 0, 1, 1, 0, 1])[rows]

    return DataLoader(range(6), batch_size, collate_fn=collate)
