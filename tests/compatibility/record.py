"""Adds new public names, and new methods' checkpoints, to the record: ``python -m tests.compatibility.record``.

It never changes what is recorded already. That is what users may have written code against, or stored.
"""

import contextlib
import inspect
import json
import re
import shutil
import tempfile
from importlib import import_module
from pathlib import Path

import torch

import lightning_robust
from lightning_robust.cli import main
from lightning_robust.nuisance import LowRankCovariance
from tests.compatibility.observations import flags, run
from tests.contract.cases import METHODS, build
from tests.support import blobs, loader, quiet_trainer

HERE = Path(__file__).resolve().parent
NAMES, CHECKPOINTS, FILES = HERE / "public_names.json", HERE / "checkpoints", HERE / "files"
COMMAND = "lightning-robust "
_NESTED = ["data.sources", "metrics.functional", "evaluation.slices", "workflows.audit", "workflows.audit.checks"]
PACKAGES = [*lightning_robust._PACKAGES, "cli", "evaluation", *_NESTED]


def parameters(function):
    """Each parameter as ``name`` or ``name=default``, with ``*`` before the keyword-only ones."""
    described = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "self" or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in described:
            described.append("*")
        is_plain = is_literal(parameter.default)
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if is_plain else "=..."
        described.append(name + default)
    return described


def is_literal(value):
    """Whether its ``repr`` is the same in every process."""
    if isinstance(value, tuple):
        return all(map(is_literal, value))
    return isinstance(value, bool | int | float | str | None)


def is_ours(value):
    return getattr(value, "__module__", "").startswith("lightning_robust")


def public_names():
    found = dict.fromkeys(lightning_robust.__all__)
    for package in PACKAGES:
        module = import_module(f"lightning_robust.{package}")
        for name in module.__all__:
            value, path = getattr(module, name), f"{package}.{name}"
            found[path] = parameters(value) if inspect.isfunction(value) else None
            if inspect.isclass(value):
                found[path] = parameters(value.__init__) if is_ours(value.__init__) else None
                found.update({f"{path}.{member}": signature for member, signature in members(value)})
    return found


def commands():
    """The flags that each command's parser takes."""
    names = re.findall(r"^  (\w+)  ", run("--help"), flags=re.MULTILINE)
    return {f"{COMMAND}{name}": ["*", *flags(name)] for name in names}


def members(cls):
    """Methods and properties that the library introduces, rather than hooks that it overrides."""
    foreign = [base for base in cls.__mro__ if not is_ours(base)]
    inherited = [base for base in cls.__mro__[1:] if is_ours(base) and is_exported(base)]
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        is_hook = name not in ("forward", "update") and any(hasattr(base, name) for base in foreign)
        is_repeat = any(inspect.getattr_static(base, name, None) is member for base in inherited)
        if name.startswith("_") or is_hook or is_repeat:
            continue
        if isinstance(member, property):
            yield name, None
        elif inspect.isroutine(member) and is_ours(getattr(cls, name)):
            yield name, parameters(getattr(cls, name))


def is_exported(cls):
    return any(cls.__name__ in import_module(f"lightning_robust.{package}").__all__ for package in PACKAGES)


def record_checkpoint(name):
    torch.manual_seed(0)
    tiny = {"model_options": {"hidden": [4]}} | ({"embedding_size": 4} if name == "ConCutMix" else {})
    module, trainer = build(name, "mlp", **tiny), quiet_trainer(max_epochs=3)
    trainer.fit(module, loader(32))
    trainer.save_checkpoint(CHECKPOINTS / f"{name}.ckpt")
    with torch.no_grad():
        expected = {"logits": module.eval()(blobs(3).tensors[0]).tolist(), "epsilon": getattr(module, "epsilon", 0)}
    (CHECKPOINTS / f"{name}.json").write_text(json.dumps(expected | {"keys": logged_keys(module, trainer)}) + "\n")


def logged_keys(module, trainer):
    """What the fit logged, and what a test logs."""
    return sorted({*trainer.callback_metrics, *trainer.test(module, loader(16), verbose=False)[0]})


def record_files():
    LowRankCovariance(torch.tensor([[3.0], [4.0]])).save(FILES / "covariance.npz")
    options = {"shared": {"model": "linear"}, "trainer": {"max_epochs": 1}, "seeds": 2}
    lightning_robust.compare(["ERM", "CAR"], "LongTailedDataModule", **options)
    shutil.copy("runs/compare/results.json", FILES)
    Path("rows.csv").write_text("amount,kind,outcome\n" + "1,a,no\n2,b,no\n30,a,yes\n40,b,yes\n" * 20)
    source = ["--data=SourceDataModule", "--data.source=Table", "--data.source.path=rows.csv"]
    method = ["--model=ERM", "--model.model=linear", "--model.learning_rate=0.2", "--trainer.max_epochs=10"]
    main(["fit", *method, *source, "--data.source.target=outcome", "--seed_everything=0"])
    # ModelCheckpoint's state is only the scratch folder's path.
    torch.save(torch.load(next(Path().rglob("epoch*.ckpt"))) | {"callbacks": {}}, FILES / "table.ckpt")


if __name__ == "__main__":
    names = public_names() | commands() | (json.loads(NAMES.read_text()) if NAMES.exists() else {})
    lines = (f"{json.dumps(name)}: {json.dumps(names[name], ensure_ascii=False)}" for name in sorted(names))
    NAMES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for method in METHODS:
            if not (CHECKPOINTS / f"{method}.ckpt").exists():
                record_checkpoint(method)
        if not FILES.exists():
            FILES.mkdir()
            record_files()
