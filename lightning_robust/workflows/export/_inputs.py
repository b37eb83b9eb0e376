"""How raw data becomes the network's input, in words and numbers for somebody without this library."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import FrozenFeatures
from lightning_robust.models._text import Tokenizer

_IMAGE_STEPS = (
    "Turn the image upright by its EXIF orientation, and lay any transparency on white.",
    "Convert it to {mode}.",
    "Scale it to cover {width} wide by {height} high and crop about the centre, as PIL.ImageOps.fit does with bilinear "
    "resampling.",
    "Divide by 255, and put the channels first. Do not normalise: the network does that itself.",
)
_TABLE_STEPS = (
    "Take the columns that have a `mean`, in order. Each gives (value - mean) / scale, or 0 for an empty cell; if "
    "`has_gaps`, a second number follows that is 1 for an empty cell.",
    "Then take the columns that have `categories`, in order. Each gives a one-hot vector, which is all zeros for a "
    'value that is not listed. Values are trimmed{case}; an empty cell is "", and null matches no value.',
)
_FEATURES_STEP = (
    "Compute the features that {model} gives its head, as FrozenFeatures does. That network is not in this export; "
    "to export it too, train it by name with `freeze_backbone=True`."
)
_AUDIO_STEPS = (
    "Read the clip as floats in [-1, 1], average its channels, and resample it to {rate} Hz.",
    "Keep its first {samples} samples, or pad it with zeros at the end to that many.",
)


def save_tokenizer(tokenizer: Tokenizer, path: Path, *, pairs: bool) -> dict[str, Any]:
    """Write a file for the `tokenizers` package that cuts and pads as training did, and say how to use it."""
    if not tokenizer.tokenizer.is_fast:
        step = f"Tokenise with the base model's tokenizer, cut at {tokenizer.max_length} tokens and pad on the right."
        return {"steps": [step]}
    backend = copy.deepcopy(tokenizer.tokenizer.backend_tokenizer)
    backend.enable_truncation(tokenizer.max_length, direction=tokenizer.tokenizer.truncation_side)
    backend.enable_padding(pad_id=tokenizer.pad_id, pad_token=backend.id_to_token(tokenizer.pad_id))
    backend.save(str(path))
    steps = [
        f"Call tokenizers.Tokenizer.from_file({path.name!r}).encode_batch(texts), which also cuts and pads.",
        "`input_ids` are the encodings' `ids`, and `attention_mask` their `attention_mask`.",
    ]
    if pairs and tokenizer.is_decoder:
        steps = [
            f"With tokenizers.Tokenizer.from_file({path.name!r}) and `no_truncation()`, encode the prompt and keep its "
            f"last {tokenizer.max_length // 2} tokens.",
            "Append the answer, encoded with add_special_tokens=False, and the end token "
            f"({tokenizer.tokenizer.eos_token_id}). Keep the first {tokenizer.max_length} tokens as `input_ids`.",
            f"Pad on the right with {tokenizer.pad_id}. `attention_mask` is 0 there and 1 elsewhere.",
        ]
    elif pairs:
        steps.append("Each text is a pair (prompt, answer). `token_type_ids`, if listed, are the `type_ids`.")
    return {"steps": steps}


def describe_inputs(datamodule: Any, shape: Sequence[int]) -> dict[str, Any]:
    """The steps are only known for this library's DataModules."""
    unknown = {"steps": ["Prepare inputs as the training data's validation samples were prepared."]}
    datamodule = getattr(datamodule, "datamodule", datamodule)
    if not isinstance(datamodule, SourceDataModule):
        return unknown
    source = datamodule.source
    if isinstance(source, FrozenFeatures):
        return {"steps": [_FEATURES_STEP.format(model=source.model)]}
    if datamodule.eval_transform is not None:
        return {"steps": [f"Read samples as {type(source).__name__} does, then apply {datamodule.eval_transform!r}."]}
    if rate := datamodule.sample_rate:
        return {"sample_rate": rate, "steps": [step.format(rate=rate, samples=shape[0]) for step in _AUDIO_STEPS]}
    if columns := source.state_dict().get("encodings"):
        case = "" if getattr(source, "match_case", False) else " and in lower case"
        return {"steps": [step.format(case=case) for step in _TABLE_STEPS], "columns": columns}
    if len(shape) != 3 or not type(source).__module__.startswith("lightning_robust."):
        return unknown
    if type(source).__name__ == "Digits":
        return {"range": [0, 1], "steps": ["Divide scikit-learn's 8×8 digits by 16, and add an axis of channels."]}
    words = {"mode": "grey" if shape[0] == 1 else "RGB", "height": shape[1], "width": shape[2]}
    return {"range": [0, 1], "steps": [step.format(**words) for step in _IMAGE_STEPS]}
