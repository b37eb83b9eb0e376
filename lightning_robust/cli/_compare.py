"""``lightning-robust compare``."""

import inspect
from typing import Any

from lightning_robust import reports
from lightning_robust._distributed import launched_tasks
from lightning_robust.cli._flags import flags_of
from lightning_robust.cli._model_and_data import with_launched_tasks
from lightning_robust.cli._outcome import print_outcome
from lightning_robust.methods import RobustModule

MODEL_CLASS = RobustModule


@flags_of(reports.compare, skip={"progress"})
def compare(*, model: dict[str, Any] | None = None, **options: Any) -> int:
    """Train methods over seeds on one dataset. Run it again to resume.

    Args:
        model: As in a config for `fit`. Its arguments, such as the network and the task, go to every method.
    """
    if model is not None:
        options["shared"] = {**_common_arguments(model), **options.get("shared", {})}
    options = with_launched_tasks(options)
    comparison = reports.compare(**options)
    if options.get("devices", 1) != 1 and launched_tasks().rank:
        return int(bool(comparison.failures))
    return print_outcome(comparison, options["output_dir"])


def _common_arguments(model: dict[str, Any]) -> dict[str, Any]:
    arguments = {**model.get("init_args", {}), **model.get("dict_kwargs", {})}
    if others := [name for name in arguments if name not in inspect.signature(RobustModule).parameters]:
        raise ValueError(
            f"The arguments of `model` go to every method, and `{others[0]}` is not one that all of them take. "
            "Move it to its own method under `methods`."
        )
    return arguments
