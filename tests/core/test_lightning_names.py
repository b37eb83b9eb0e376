"""Lightning's private names are used in one file, and the loss of one breaks one feature."""

import ast
import re
from pathlib import Path

import lightning.pytorch
import pytest
from lightning.fabric.utilities import cloud_io

from lightning_robust import ERM
from lightning_robust._lightning import through_transfer_hooks
from tests.core.test_checkpoints import saved
from tests.support import ROOT, loader, network, quiet_trainer

DEFINITION = re.compile(r"(?:def |self\.)(_[a-z]\w*)(?:\(|: .*| = )")
OWNERS = re.compile(r"trainer|strategy|loop|connector|plugin|saver|callback|logger|module|super\(\)", re.IGNORECASE)


def defined_in(*paths):
    return {name for path in paths for name in DEFINITION.findall(path.read_text(encoding="utf-8"))}


def strays(source, theirs, inherited):
    """Private imports, `theirs` on what looks like a Lightning object, and `inherited` on or in a subclass."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "lightning":
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            yield from (name for name in names if name.startswith("_"))
        elif isinstance(node, ast.Attribute) and node.attr in theirs and OWNERS.search(ast.unparse(node.value)):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in inherited:
            yield node.value
        elif isinstance(node, ast.ClassDef) and any(OWNERS.search(ast.unparse(base)) for base in node.bases):
            used = {getattr(part, "attr", None) or getattr(part, "name", None) for part in ast.walk(node)}
            yield from used & inherited


@pytest.fixture(scope="module")
def names():
    folder = Path(lightning.pytorch.__file__).parent
    own = defined_in(*(ROOT / "lightning_robust").glob("*/*.py"))
    inherited = defined_in(folder / "core/module.py", *folder.glob("core/mixins/*.py"))
    return (defined_in(*folder.rglob("*.py")) - own) | inherited, inherited


def test_no_private_name_is_used_elsewhere(names):
    files = [path for path in (ROOT / "lightning_robust").rglob("*.py") if path.name != "_lightning.py"]
    assert {path.name: found for path in files if (found := set(strays(path.read_text("utf-8"), *names)))} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from lightning.fabric.utilities.cloud_io import _load",
        "trainer.fit_loop._data_source",
        "getattr(model, '_trainer', None)",
        "class A(RobustModule):\n def _apply_batch_transfer_handler(self): pass",
        "class A(RobustModule):\n def f(self): return self._trainer",
    ],
)
def test_the_scan_finds_each_kind_of_use(source, names):
    assert list(strays(source, *names))


def test_a_missing_name_breaks_its_own_feature(monkeypatch):
    monkeypatch.delattr(cloud_io, "_load")
    path = saved(ERM("mlp"))
    with pytest.raises(RuntimeError, match=r"Opening a checkpoint relies on a part of Lightning.*_load"):
        ERM.load_from_checkpoint(path)


def test_a_mistake_in_a_users_hook_is_not_blamed_on_lightning():
    class Mistaken(ERM):
        def on_train_start(self):
            through_transfer_hooks(self, [])

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return self.misspelt

    with pytest.raises(AttributeError, match="misspelt"):
        quiet_trainer().fit(Mistaken(network()), loader())
