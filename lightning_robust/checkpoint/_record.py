"""The library's own record inside a Lightning checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

RECORD_KEY = "lightning_robust"
# The command line keeps the DataModule's settings here, in LightningCLI's form.
DATA_SETTINGS_KEY = "lightning_robust_data"
FORMAT_VERSION = 2


@dataclass
class RunRecord:
    """What a module needs beside its arguments and weights. A field's default is what older formats meant.

    Attributes:
        class_path: The method.
        task: The name of the task's class.
        facts: The `DataFacts` that were known.
        source_state: What the DataModule's source had fitted, such as a table's encoders.
        split: Which samples were trained on and which held out, by source. A private module lists none.
        objects: The arguments that are Python objects, and so are not stored, with their types' names.
        run_seed: From which every random stream of the fit follows.
        adapted_by: Earlier methods that changed the network's layers, each as its class path and arguments.
        left_out: The weights that the optimizer does not hold, because they have been frozen all along.
        trains_all_heads: Whether every head of a network with several counts as the head, or only the last.
        repairs: What each `repair` changed, and which data it read.
        adjusts_logits: How many logits a layer that a repair added to the network remaps; 0 if there is none.
        numbered_groups: How many groups the user's own dataloaders showed in training, where none were declared.
        base: If the base model's frozen weights are left out: its name, their names, and a digest of them all.
    """

    class_path: str = ""
    task: str = "Multiclass"
    facts: dict[str, Any] = field(default_factory=dict)
    source_state: dict[str, Any] | None = None
    split: dict[str, Any] | None = None
    objects: dict[str, str] = field(default_factory=dict)
    run_seed: int = 0
    adapted_by: list[dict[str, Any]] = field(default_factory=list)
    left_out: list[str] | None = None
    trains_all_heads: bool = False
    repairs: list[dict[str, Any]] = field(default_factory=list)
    adjusts_logits: int = 0
    base: dict[str, Any] | None = None
    numbered_groups: int = 0

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Keys that a method added for itself are left out."""
        if "split" not in stored and stored.get("source_state"):
            # Format 1 drew its split again each time. Its counts can at least show that the data has changed.
            stored = {**stored, "split": {"source": {"class_counts": stored["facts"].get("class_counts")}}}
        return cls(**{entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored})

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **vars(self)}


def read_record(checkpoint: Any) -> dict[str, Any]:
    """The record in the current format, with any keys that its method added."""
    if not isinstance(checkpoint, Mapping) or RECORD_KEY not in checkpoint:
        raise ValueError(
            "This checkpoint was not written by a lightning_robust module. Load its weights into your own "
            "network and pass that network as `model`."
        )
    record = checkpoint[RECORD_KEY]
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has format {record['format_version']}, and this version of lightning_robust "
            f"reads up to {FORMAT_VERSION}. Upgrade lightning_robust."
        )
    return {**record, **RunRecord.from_dict(record).to_dict()}
