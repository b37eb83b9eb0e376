"""Another source's samples as the features of a frozen pretrained network."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_robust._checks import one_of, whole_number
from lightning_robust._passes import forked_rng
from lightning_robust._splits import Fingerprints
from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._feature_cache import FeatureCache
from lightning_robust.data.sources._split import Split
from lightning_robust.models import build_model, forward_with_features
from lightning_robust.models._build import check_model_name
from lightning_robust.models._hugging_face import is_hugging_face
from lightning_robust.models._text import encode_inputs, is_text

_SAMPLES_PER_PASS = 64


class FrozenFeatures(Source):
    """Each image, text or clip of `source` as the vector that a pretrained network gives its head.

    A sample's features are computed when first needed and then kept in memory, so every epoch after the first
    costs a lookup. `freeze_backbone=True` trains the same head with augmentation, at the backbone's full cost.
    Leave `num_workers` at 0: workers would each compute the features again.

    Args:
        source: A source of images, text or audio.
        model: A timm name for images, or a Hugging Face model as ``hf:<id>``.
        input_size: Resize images to this side; by default, the size that the network was trained at.
        preprocessing: ``published`` crops and interpolates as the weights expect; ``resize`` stretches the whole
            image. A checkpoint keeps the one that it was trained with. For timm networks only.
        device: Where the network runs.
        cache_dir: A folder in which features are kept for later runs. They are filed under the content of the
            input and the network's weights, so an edited file or another model gets its own.
    """

    def __init__(
        self,
        source: Source,
        *,
        model: str = "resnet18",
        input_size: int | None = None,
        preprocessing: Literal["published", "resize"] = "published",
        device: str = "cpu",
        cache_dir: str | Path | None = None,
    ) -> None:
        check_model_name(model, pretrained=True)
        if source.modality is not None and not is_hugging_face(model):
            example = "sentence-transformers/all-MiniLM-L6-v2" if source.modality == "text" else "openai/whisper-tiny"
            raise ValueError(
                f"{model!r} takes images, not {source.modality}. Set `model` to one such as 'hf:{example}'."
            )
        if preprocessing == "resize" and is_hugging_face(model):
            raise ValueError("A Hugging Face model brings its own preprocessing. Leave out `preprocessing`.")
        self.source, self.model, self.device = source, model, device
        self.input_size = None if input_size is None else whole_number("input_size", input_size)
        self.preprocessing = one_of("preprocessing", preprocessing, ("published", "resize"))
        self._network: nn.Module | None = None
        self.cache_dir = cache_dir
        self._cache: FeatureCache | None = None

    @property
    def is_benchmark(self) -> bool:  # type: ignore[override]
        return self.source.is_benchmark

    def download(self) -> None:
        self.source.download()

    def load(self) -> SourceData:
        data = self.source.load()
        val, test = (None if split is None else self._encoded(split) for split in (data.val, data.test))
        return replace(data, train=self._encoded(data.train), val=val, test=test)

    def load_unlabelled(self, path: Path) -> Split:
        return self._encoded(self.source.load_unlabelled(path))

    def state_dict(self) -> dict[str, Any]:
        return self.source.state_dict() | ({"published": True} if self.preprocessing == "published" else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.source.load_state_dict({key: value for key, value in state.items() if key != "published"})
        if (stored := "published" if state.get("published") else "resize") != self.preprocessing:
            self.preprocessing, self._network = stored, None

    def _encoded(self, samples: Split) -> Split:
        if samples.task not in ("multiclass", "multilabel", "regression"):
            raise ValueError(
                f"FrozenFeatures gives one vector per sample, too little for {samples.task}. Use the source itself."
            )
        return replace(
            samples, inputs=_Features(self, samples), rows=None, names=samples.sample_names(), transform=None
        )

    def _encode(self, inputs: Any) -> Tensor:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(torch.device(self.device).type, enabled=False),
        ):
            if self._network is None:
                self._build(() if is_text(inputs) else inputs.shape[1:])
            if self._cache is None:
                return self._forward(inputs)
            if not is_text(inputs):
                return self._cache.features(inputs, lambda missing: self._forward(inputs[missing]))
            # Filed under its tokens, a text is computed again under another tokenizer.
            tokens = encode_inputs(self._network, inputs)
            keys = [ids[mask > 0] for ids, mask in zip(tokens["input_ids"], tokens["attention_mask"], strict=True)]
            return self._cache.features(keys, lambda missing: self._forward([inputs[at] for at in missing]))

    def _build(self, shape: Sequence[int]) -> None:
        options: dict[str, Any] = {"input_size": self.input_size, "preprocessing": self.preprocessing}
        if is_hugging_face(self.model):
            rate = self.source.sample_rate if self.source.modality == "audio" else None
            options = {"input_size": self.input_size, "sample_rate": rate}
        with forked_rng(torch.device("cpu")):
            # Layers without published weights must be the same in every run.
            torch.default_generator.manual_seed(0)
            network = build_model(self.model, shape, 2, pretrained=True, **options)
        if self.cache_dir is not None:
            library = metadata.version("transformers" if is_hugging_face(self.model) else "timm")
            self._cache = FeatureCache(self.cache_dir, network, (self.model, options, tuple(shape), library))
        self._network = network.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _forward(self, inputs: Any) -> Tensor:
        assert self._network is not None
        return forward_with_features(self._network, inputs if is_text(inputs) else inputs.to(self.device))[1].cpu()


class _Features:
    def __init__(self, source: FrozenFeatures, samples: Split) -> None:
        self._source, self._samples = source, samples
        self._known: dict[int, Tensor] = {}

    def __len__(self) -> int:
        return len(self._samples)

    def fingerprints(self, rows: Tensor) -> Fingerprints:
        return self._samples.fingerprints(rows)

    def __getitem__(self, rows: Tensor) -> Tensor:
        wanted = rows.tolist()
        missing = sorted(set(wanted) - self._known.keys())
        if missing and self._source.source.modality == "text":
            # Texts of like length need little padding.
            lengths = map(len, self._samples.batch(torch.tensor(missing))[0])
            missing = [row for _, row in sorted(zip(lengths, missing, strict=True))]
        for start in range(0, len(missing), _SAMPLES_PER_PASS):
            chunk = missing[start : start + _SAMPLES_PER_PASS]
            self._known.update(
                zip(chunk, self._source._encode(self._samples.batch(torch.tensor(chunk))[0]), strict=True)
            )
        return torch.stack([self._known[row] for row in wanted])
