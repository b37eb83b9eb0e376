"""How the contract suite builds each method. A method without an entry in `tests/contract/methods/` fails it."""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field

from lightning_robust import ERM, methods
from tests.contract import methods as entries


@dataclass(frozen=True)
class Case:
    """`arguments` exercise all of a method's state on `tests.support.blobs` within four epochs.

    With them, it must train differently from ERM and from `baseline`.

    With `zero_strength` on top, the method must train exactly like `baseline(**baseline_arguments())`. Leave it
    None only for a method that has no such setting.
    """

    arguments: Callable[[], dict] = dict
    zero_strength: Callable[[], dict] | None = None
    baseline: type = ERM
    baseline_arguments: Callable[[], dict] = dict
    #: Names of contract tests that do not apply, each with the reason.
    exempt: dict[str, str] = field(default_factory=dict)


EVERY_METHOD = {name: getattr(methods, name) for name in methods.__all__ if name != "RobustModule"}
#: The others train language models alone, and keep the same promises in `test_language_models.py`.
METHODS = {name: method for name, method in EVERY_METHOD.items() if method.serves("multiclass")}
CASES: dict[str, Case] = {}


def case(name):
    if not CASES:
        for module in pkgutil.iter_modules(entries.__path__):
            CASES.update(importlib.import_module(f"{entries.__name__}.{module.name}").CASES)
    return CASES[name]


def build(name, model, **overrides):
    return METHODS[name](model, **{**case(name).arguments(), **overrides})
