"""What `help`, `inspect.signature` and editors show of a constructor that hands its keywords on."""

import ast
import inspect
import pydoc
import sys
import textwrap
from typing import get_args, get_type_hints

import pytest
from jsonargparse import ArgumentParser

from lightning_robust import CAR, MCAT, data, methods

CLASSES = [
    value
    for package in (methods, data)
    for name in package.__all__
    if inspect.isclass(value := getattr(package, name)) and (package is methods or name.endswith("DataModule"))
]


def written_options(cls):
    """The TypedDict that an editor finds on ``**kwargs`` in the source, if the constructor has them."""
    function = ast.parse(textwrap.dedent(inspect.getsource(cls.__init__))).body[0]
    if function.args.kwarg is None:
        return {}
    annotation = eval(ast.unparse(function.args.kwarg.annotation), vars(sys.modules[cls.__init__.__module__]))
    assert get_args(annotation), f"annotate **kwargs of {cls.__name__} with Unpack[...]"
    return get_type_hints(get_args(annotation)[0])


def test_editors_and_help_show_the_same_arguments():
    for cls in CLASSES:
        own = inspect.signature(cls.__init__).parameters
        shared = {name: p.annotation for name, p in inspect.signature(cls).parameters.items() if name not in own}
        assert written_options(cls) == shared, cls
        assert "kwargs" not in inspect.signature(cls).parameters


@pytest.mark.parametrize("cls", [MCAT, data.LongTailedDataModule, data.CorruptedDataModule])
def test_the_signature_is_what_the_command_line_finds_by_following_the_calls(cls):
    parser = ArgumentParser()
    parser.add_class_arguments(cls)
    defaults, shown = parser.get_defaults(), inspect.signature(cls).parameters
    assert set(defaults.keys()) == set(shown)
    plain = {name: p.default for name, p in shown.items() if isinstance(p.default, int | float | str)}
    assert {name: defaults[name] for name in plain} == plain


def test_help_opens_with_the_shared_arguments():
    heading = next(line for line in pydoc.plain(pydoc.render_doc(CAR)).splitlines() if "|  CAR(" in line)
    assert "ema_decay: float = 0.5" in heading and "freeze_backbone: bool = False" in heading


def test_subclasses_and_instances_keep_their_own_signatures():
    class Mine(CAR):
        def __init__(self, strength=2.0, **kwargs):
            super().__init__("linear", weight=strength, **kwargs)
            self.save_hyperparameters()

    assert list(inspect.signature(Mine).parameters) == ["strength", "kwargs"]
    assert dict(Mine(learning_rate=0.1).hparams) == {"strength": 2.0, "learning_rate": 0.1}
    assert "weight" not in inspect.signature(CAR()).parameters
