"""Every code sample in the manual runs, or says what it needs, and the stored files are as it describes them."""

import json
import re
import shlex
import shutil
import sys
import tomllib
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from lightning_robust import __version__
from lightning_robust.cli import main
from lightning_robust.nuisance import IsotropicCovariance
from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?P<note><!-- .* -->\n+)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```", re.MULTILINE)
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def commands(code):
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


def expanded(words):
    """As a shell expands them."""
    return [str(match) for word in words for match in (sorted(Path().glob(word)) if "*" in word else [word])]


@by_page
def test_samples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "configs", "configs")
    # A real module, so that classes defined in a sample can be inspected and pickled.
    script = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", script)
    for block in BLOCK.finditer(page.read_text()):
        note, code = block["note"] or "", block["code"]
        if saved := re.search(r"file: (\S+)", note):
            (tmp_path / saved[1]).write_text(code)
        elif block["language"] == "python":
            compiled = compile(code, str(page), "exec")
            if "needs:" not in note:
                exec(compiled, vars(script))
        elif block["language"] == "bash" and "needs:" not in note:
            for program, *arguments in commands(code):
                assert program == "lightning-robust", f"mark the block with `{program}` as <!-- needs: ... -->"
                assert main(expanded(arguments)) == 0, shlex.join(arguments)


@by_page
def test_links_and_named_configs_exist(page):
    text = page.read_text()
    prose = BLOCK.sub("", text)
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose)]
    configs = [ROOT / path for path in re.findall(r"\bconfigs/[\w/.-]+\.yaml", text)]
    assert [path for path in links + configs if not path.exists()] == []


def test_the_version_is_the_same_everywhere():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == __version__
    assert yaml.safe_load((ROOT / "CITATION.cff").read_text())["version"] == __version__
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def documented_files():
    """The keys and the format's version under each heading of the page that has a table of keys."""
    for section in (ROOT / "docs/stored-files.md").read_text().split("\n## ")[1:]:
        if version := re.search(r"\| `format_version` \| (\d+) \|", section):
            cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
            yield section.partition("\n")[0], set(re.findall(r"`(\S+?)`", cells)), int(version[1])


@pytest.mark.slow
def test_stored_files_have_the_documented_keys():
    data = "--data LongTailedDataModule --data.imbalance_ratio 30"
    checkpoint = "--ckpt_path lightning_logs/version_0/checkpoints/*.ckpt"
    for words in commands(f"""
        fit --seed_everything 0 --model DPSGD --model.model linear --model.noise_multiplier 1 \
            --model.insecure_seed 0 --model.learning_rate 0.05 {data} --trainer.max_epochs 2
        audit {checkpoint} --checks classes
        repair {checkpoint} --objective balanced_accuracy --fixes equalising_offsets
        export {checkpoint} --onnx false --output_dir runs/export
        compare --methods [ERM] {data} --trainer.max_steps 1 --seeds 1
    """):
        assert main(expanded(words)) != 2, words
    IsotropicCovariance(1.0).save("sigma.npz")
    stored = {path.name: json.loads(path.read_bytes()) for path in sorted(Path().rglob("*.json"), reverse=True)}
    stored["Checkpoints"] = torch.load(expanded(checkpoint.split())[1], weights_only=True)["lightning_robust"]
    stored["Covariances"] = dict(np.load("sigma.npz"))

    documented = list(documented_files())
    assert len(documented) == 7
    for name, keys, version in documented:
        content, lists = stored[name], {key.partition(".")[0] for key in keys if "." in key}
        inner = {f"{key}.{field}" for key in lists for item in content[key] for field in item}
        assert (set(content) - lists) | inner == keys, name
        assert content["format_version"] == version, name
