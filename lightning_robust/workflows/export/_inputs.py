"""How raw data becomes the network's input, in words and numbers for somebody without this library."""

from collections.abc import Sequence
from typing import Any

from lightning_robust.data import SourceDataModule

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
    'value that is not listed. Values are trimmed{case}; an empty cell is "".',
)


def describe_inputs(datamodule: Any, shape: Sequence[int]) -> dict[str, Any]:
    """The steps are only known for this library's DataModules."""
    unknown = {"steps": ["Prepare inputs as the training data's validation samples were prepared."]}
    datamodule = getattr(datamodule, "datamodule", datamodule)
    if not isinstance(datamodule, SourceDataModule):
        return unknown
    source = datamodule.source
    if datamodule.eval_transform is not None:
        return {"steps": [f"Read samples as {type(source).__name__} does, then apply {datamodule.eval_transform!r}."]}
    if columns := source.state_dict().get("encodings"):
        case = "" if getattr(source, "match_case", False) else " and in lower case"
        return {"steps": [step.format(case=case) for step in _TABLE_STEPS], "columns": columns}
    if len(shape) != 3 or not type(source).__module__.startswith("lightning_robust."):
        return unknown
    if type(source).__name__ == "Digits":
        return {"range": [0, 1], "steps": ["Divide scikit-learn's 8×8 digits by 16, and add an axis of channels."]}
    words = {"mode": "grey" if shape[0] == 1 else "RGB", "height": shape[1], "width": shape[2]}
    return {"range": [0, 1], "steps": [step.format(**words) for step in _IMAGE_STEPS]}
