"""A user's criterion or penalty may make its buffers in `prepare`, which otherwise runs only before a fit."""

from collections.abc import Mapping
from typing import Any

from torch import nn


def prepare_for_state(module: Any, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """A method's hook before `load_state_dict`: prepare the parts that have no place yet for what is stored."""
    if _lacks_state(module.criterion, f"{prefix}criterion.", state):
        module.criterion.prepare(module.facts)
    for index, penalty in enumerate(module.penalties):
        if _lacks_state(penalty, f"{prefix}penalties.{index}.", state):
            penalty.prepare(module.model, module.facts, head=module.head)


def _lacks_state(part: Any, prefix: str, state: Mapping[str, Any]) -> bool:
    prepare = getattr(part, "prepare", None)
    # The library's own parts size their buffers as they load.
    if not isinstance(part, nn.Module) or prepare is None or prepare.__module__.startswith("lightning_robust."):
        return False
    own = {key: getattr(value, "shape", None) for key, value in part.state_dict(prefix=prefix).items()}
    return any(own.get(key) != getattr(value, "shape", None) for key, value in state.items() if key.startswith(prefix))
