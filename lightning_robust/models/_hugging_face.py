"""Hugging Face models by name, with their own preprocessing and a head for the task."""

import inspect
import logging
import math
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._checks import whole_number
from lightning_robust.batch import is_text
from lightning_robust.models._signals import ImageProcessor, LogMel, UnitVariance
from lightning_robust.models._text import TEXT_KEY, Tokenizer

_MODALITIES = {"input_ids": "text", "pixel_values": "image", "input_values": "audio", "input_features": "audio"}
_CLASSIFIERS = {"text": "ForSequenceClassification", "image": "ForImageClassification"}
_TASK_MODALITIES = {"causal_lm": "text", "preference": "text", "segmentation": "image"}
_TAKES = {"text": "texts or tokens", "image": "images in [0, 1], (B, C, H, W)", "audio": "waveforms, (B, samples)"}
# These skip weights at random, which DDP cannot follow, and draw from streams that a second pass cannot repeat.
_SPEECH_DEFAULTS = {"layerdrop": 0.0, "encoder_layerdrop": 0.0, "mask_time_prob": 0.0, "mask_feature_prob": 0.0}


def is_hugging_face(name: str) -> bool:
    """``hf:<id>``, or the path of a folder that `save_pretrained` wrote."""
    return name.startswith("hf:") or ("/" in name.replace("\\", "/") and Path(name, "config.json").is_file())


def require_extra(package: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ImportError(f"{purpose} needs {package}. Run `pip install 'lightning-robust[hf]'`.")


def modality_of(name: str, revision: str | None = None) -> str:
    """``text``, ``image`` or ``audio``."""
    return _describe(name, revision)[2]


class HuggingFaceNetwork(nn.Module):
    """A `transformers` model that takes raw texts, images in [0, 1] or waveforms, and returns a tensor.

    Args:
        name: ``hf:<id>``, or a folder.
        input_shape: The shape of one image or waveform. Text ignores it.
        num_outputs: The width of the head. A published classifier of this width keeps its own head.
        task: ``causal_lm`` keeps the model's head over tokens, ``segmentation`` scores every pixel, and any other
            name puts an nn.Linear on pooled features.
        pretrained: Start from the published weights.
        download: Load those weights. False builds the same network for weights that come from a checkpoint.
        revision: The branch, tag or commit on the Hub.
        max_length: Cut texts at this many tokens; by default at the model's limit.
        input_size: The side to which images are resized; for segmentation, the shorter one.
        sample_rate: That of the waveforms, which is refused unless it is the model's.
        options: Replace entries of the model's config, such as ``hidden_dropout_prob``.
    """

    def __init__(
        self,
        name: str,
        input_shape: Sequence[int],
        num_outputs: int,
        *,
        task: str | None = "multiclass",
        pretrained: bool = False,
        download: bool = True,
        revision: str | None = None,
        max_length: int | None = None,
        input_size: int | None = None,
        sample_rate: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        config, kind, self.modality = _describe(name, revision)
        import transformers

        self.name, self.task, self.input_shape = name, task, tuple(input_shape)
        self.is_decoder = self.modality == "text" and _is_decoder(config)
        self._check(input_shape)
        _configure(config, options)
        suffix = _CLASSIFIERS.get(self.modality, "no classifier")
        is_classifier = any(architecture.endswith(suffix) for architecture in config.architectures or ())
        # A decoder's classifier finds the last token by a padding id, which many of them lack.
        keeps_head = is_classifier and config.num_labels == num_outputs and task != "segmentation"
        keeps_head = keeps_head and (not self.is_decoder or config.pad_token_id is not None)
        auto = "AutoModelForCausalLM" if task == "causal_lm" else f"AutoModel{suffix if keeps_head else ''}"
        has_pooler = auto == "AutoModel" and "add_pooling_layer" in inspect.signature(kind.__init__).parameters
        source = {"pretrained_model_name_or_path": _location(name), "revision": revision}
        backbone = _load(
            getattr(transformers, auto),
            config,
            source if pretrained and download else None,
            {"add_pooling_layer": False} if has_pooler else {},
        )
        self.backbone: Any = backbone.get_encoder() if auto == "AutoModel" and config.is_encoder_decoder else backbone
        self._takes = set(inspect.signature(self.backbone.forward).parameters)
        self._has_class_token = any(key.endswith("cls_token") for key, _ in self.backbone.named_parameters())
        for key, weight in self.backbone.named_parameters():
            if key.endswith("mask_token"):  # Only pretraining uses it, and DDP would wait for its gradient.
                weight.requires_grad_(False)
        self.sample_rate: int | None = None
        if self.modality == "text":
            self.preprocess: nn.Module = self._tokenizer(source, config, max_length)
        elif self.modality == "image":
            self.preprocess = self._image_processor(source, config, input_size)
        else:
            self.preprocess = self._feature_extractor(source, config, sample_rate)
        # Gives the head's input a name, for `inject_at`.
        self.pooled = nn.Identity()
        self.head: nn.Module | None = None
        if auto == "AutoModel":
            with torch.no_grad():
                example = self.preprocess(["a"] if self.modality == "text" else torch.zeros(1, *input_shape))
                self.head = nn.Linear(self.eval()._features(example).shape[-1], num_outputs)
        self.train()

    def get_classifier(self) -> nn.Module:
        if self.head is not None:
            return self.head
        return [layer for layer in self.backbone.modules() if isinstance(layer, nn.Linear)][-1]

    def get_output_embeddings(self) -> nn.Module | None:
        """The head, if it scores tokens."""
        return self.backbone.get_output_embeddings() if self.task == "causal_lm" else None

    def forward(self, inputs: Any = None, **tokens: Tensor) -> Tensor:
        """Logits ``(B, K)``; ``(B, K, H, W)`` for segmentation, and ``(B, T, V)`` for a language model."""
        prepared = self._prepare(tokens or inputs)
        if self.head is None:
            return self._run(prepared).logits
        outputs = self.head(self.pooled(self._features(prepared)))
        if self.task == "segmentation":
            return F.interpolate(outputs.permute(0, 3, 1, 2), inputs.shape[-2:], mode="bilinear")
        return outputs

    def _prepare(self, inputs: Any) -> Any:
        if self.modality == "text":
            inputs = self.preprocess(inputs) if is_text(inputs) else inputs
            if isinstance(inputs, Tensor) and not inputs.is_floating_point():
                inputs = {"input_ids": inputs}
            if isinstance(inputs, Mapping) and "input_ids" in inputs:
                return inputs
        elif isinstance(inputs, Tensor) and inputs.ndim == (4 if self.modality == "image" else 2):
            return self.preprocess(inputs)
        got = f"shape {tuple(inputs.shape)}" if isinstance(inputs, Tensor) else f"a {type(inputs).__name__}"
        raise ValueError(
            f"{self.name!r} takes {_TAKES[self.modality]} and prepares them itself, but got {got}. Choose a model "
            "for this data; for batches that a processor has prepared, pass the `transformers` model as an object."
        )

    def _run(self, prepared: Any) -> Any:
        wanted = {"use_cache": False, "interpolate_pos_encoding": True}
        settings = {key: value for key, value in wanted.items() if key in self._takes}
        if self.modality != "text":
            return self.backbone(prepared, **settings)
        tokens = {key: value for key, value in prepared.items() if key not in (TEXT_KEY, "labels")}
        return self.backbone(**tokens, **settings)

    def _features(self, prepared: Any) -> Tensor:
        returned = self._run(prepared)
        hidden = returned.last_hidden_state
        if self.modality == "audio":
            return hidden.mean(1)
        if self.modality == "text":
            mask = prepared.get("attention_mask", torch.ones_like(prepared["input_ids"]))
            if self.is_decoder:  # Only the last token has seen the whole text.
                mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
            weights = mask[..., None].to(hidden.dtype)
            return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)
        if self.task == "segmentation":
            if hidden.ndim == 4:
                return hidden.permute(0, 2, 3, 1)
            height, width = prepared.shape[-2:]
            config = self.backbone.config
            stride = config.patch_size if self._has_class_token else round(math.sqrt(height * width / hidden.shape[1]))
            rows, columns = height // stride, width // stride
            return hidden[:, -rows * columns :].unflatten(1, (rows, columns))
        if (pooled := returned.get("pooler_output")) is not None:
            return pooled.flatten(1)
        return hidden.mean((2, 3)) if hidden.ndim == 4 else hidden[:, 0] if self._has_class_token else hidden.mean(1)

    def _check(self, shape: Sequence[int]) -> None:
        if (needed := _TASK_MODALITIES.get(self.task or "", self.modality)) != self.modality:
            raise ValueError(f"The task {self.task!r} needs a model of {needed}, and {self.name!r} is not one.")
        if self.task == "causal_lm" and not self.is_decoder:
            raise ValueError(
                f"{self.name!r} sees the tokens that it would have to predict. Use a left-to-right language model, "
                "such as 'hf:distilbert/distilgpt2'."
            )
        fits = {"text": True, "image": len(shape) == 3 and shape[0] in (1, 3), "audio": len(shape) == 1}
        if not fits[self.modality]:
            raise ValueError(
                f"{self.name!r} takes {_TAKES[self.modality]}, but a sample has shape {tuple(shape)}. "
                "Choose a model for this data."
            )

    def _tokenizer(self, source: Mapping[str, Any], config: Any, max_length: int | None) -> Tokenizer:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(**source)
        # Without its files, a tokenizer is made all the same, and reads every word as unknown.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError(f"{self.name!r} has no tokenizer. Save one there with `tokenizer.save_pretrained`.")
        limit = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", None) or 2**20)
        length = limit if max_length is None else whole_number("max_length", max_length, at_least=4, at_most=limit)
        return Tokenizer(tokenizer, length, is_decoder=self.is_decoder, predicts_tokens=self.task == "causal_lm")

    def _image_processor(self, source: Mapping[str, Any], config: Any, input_size: int | None) -> ImageProcessor:
        from transformers import AutoImageProcessor

        input_size = None if input_size is None else whole_number("input_size", input_size)
        whole: Any = None
        if self.task == "segmentation":
            sides, unit = self.input_shape[1:], config.patch_size if self._has_class_token else 32
            scale = 1 if input_size is None else input_size / min(sides)
            whole = tuple(math.ceil(side * scale / unit) * unit for side in sides)
        return ImageProcessor(AutoImageProcessor.from_pretrained(**source), input_size, whole)

    def _feature_extractor(self, source: Mapping[str, Any], config: Any, sample_rate: int | None) -> nn.Module:
        from transformers import AutoFeatureExtractor, Wav2Vec2FeatureExtractor, WhisperFeatureExtractor

        extractor = AutoFeatureExtractor.from_pretrained(**source)
        self.sample_rate = extractor.sampling_rate
        self.check_sample_rate(sample_rate)
        if isinstance(extractor, Wav2Vec2FeatureExtractor):
            return UnitVariance() if extractor.do_normalize else nn.Identity()
        if not isinstance(extractor, WhisperFeatureExtractor):
            raise ValueError(
                f"{self.name!r} needs a {type(extractor).__name__}. By name, speech models of the Whisper and "
                "wav2vec2 families are served; pass another as an object, with its collator's batches."
            )
        positions = math.ceil(self.input_shape[0] / (2 * extractor.hop_length))
        if positions > config.max_source_positions:
            longest = 2 * config.max_source_positions * extractor.hop_length / extractor.sampling_rate
            raise ValueError(f"{self.name!r} hears at most {longest:g} seconds. Use shorter clips.")
        # The encoder insists on as many frames as it has positions, so it keeps only those that a clip fills.
        kept = self.backbone.embed_positions.weight[:positions].detach().clone()
        self.backbone.embed_positions = nn.Embedding.from_pretrained(kept)
        self.backbone.config.max_source_positions = positions
        return LogMel(extractor, 2 * positions)

    def check_sample_rate(self, sample_rate: int | None) -> None:
        """Refuse waveforms at another rate than the model's."""
        if None not in (sample_rate, self.sample_rate) and sample_rate != self.sample_rate:
            raise ValueError(
                f"{self.name!r} was trained on audio at {self.sample_rate} Hz, and the data is at {sample_rate} Hz. "
                f"Set the data's `sample_rate` to {self.sample_rate}."
            )


def _location(name: str) -> str:
    location = name.removeprefix("hf:")
    return str(Path(location).expanduser()) if location.startswith("~") else location


def _describe(name: str, revision: str | None = None) -> tuple[Any, Any, str]:
    """The config, the class of the bare model, and its modality."""
    require_extra("transformers", f"The network {name!r}")
    from transformers import MODEL_MAPPING, AutoConfig

    try:
        config = AutoConfig.from_pretrained(_location(name), revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot open the model {name!r}: {str(error).splitlines()[0]} Give 'hf:<owner>/<model>' from the "
            "Hugging Face Hub, or a folder that `save_pretrained` wrote."
        ) from error
    kind: Any = MODEL_MAPPING.get(type(config), None)
    modality = _MODALITIES.get(getattr(kind, "main_input_name", ""))
    if modality is None or hasattr(config, "vision_config"):
        raise ValueError(
            f"{name!r} is not a model of text, images or speech alone. Pass it as an object, with its collator's "
            "batches."
        )
    return config, kind, modality


def _is_decoder(config: Any) -> bool:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    return type(config) not in MODEL_FOR_MASKED_LM_MAPPING or getattr(config, "is_decoder", False)


def _configure(config: Any, options: Mapping[str, Any]) -> None:
    if unknown := [key for key in options if not hasattr(config, key)]:
        raise ValueError(
            f"The model has no option {unknown[0]!r}. Use revision, max_length, input_size, activation_checkpointing "
            f"or an entry of its config: {', '.join(sorted(config.to_dict()))}."
        )
    config.update({key: value for key, value in _SPEECH_DEFAULTS.items() if hasattr(config, key)} | dict(options))


def _load(auto: Any, config: Any, source: Mapping[str, Any] | None, arguments: Mapping[str, Any]) -> Any:
    if source is None:
        return auto.from_config(config, dtype=torch.float32, **arguments)
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(_is_worth_showing)
    try:
        model, report = auto.from_pretrained(
            **source, config=config, dtype=torch.float32, output_loading_info=True, **arguments
        )
    finally:
        logger.removeFilter(_is_worth_showing)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith("decoder.")):
        raise ValueError(
            f"The published weights lack {len(missing)} of the network's, such as {missing[0]}, which would stay "
            "random. Choose another model, or pass this one as an object."
        )
    return model


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Published heads and poolers are left out on purpose, and missing weights get an error of their own."""
    message = record.getMessage()
    return "LOAD REPORT" not in message or "MISMATCH" in message or "CONVERSION" in message
