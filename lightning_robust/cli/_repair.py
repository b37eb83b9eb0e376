"""``lightning-robust repair``."""

from contextlib import suppress
from typing import Any

from lightning_robust import reports
from lightning_robust.cli._flags import flags_of
from lightning_robust.cli._model_and_data import model_and_data
from lightning_robust.config import Spec
from lightning_robust.config._arguments import NotPlainError

STATUSES = {"repaired": 0, "unproven": 1, "unchanged": 3}


@flags_of(reports.repair, skip={"class_names", "group_names", "origin", "accelerator", "verbose"})
@flags_of(model_and_data)
def repair(*, fixes: list[str] | str = "auto", **options: Any) -> int:
    """Fix a model's weakness and prove the gain. The exit status is 0 if repaired, 1 if unproven, 3 if unchanged.

    Args:
        fixes: The fixes to try, such as [balanced_head,equalising_offsets].
    """
    origin = {name: options[name] for name in ("ckpt_path", "model", "model_options") if options.get(name) is not None}
    if not isinstance(origin.get("model", ""), str):
        network = origin.pop("model")
        with suppress(NotPlainError):
            origin["model"] = Spec.of(network).source
    saved, data, options = model_and_data(**options)
    return STATUSES[reports.repair(saved.module, data, fixes=fixes, origin=origin, **options).verdict]
