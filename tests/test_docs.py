"""Every code sample in the manual runs, or says what it needs."""

import re
import shlex
import shutil
import sys
import types

import pytest

from lightning_robust.cli import main
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^(?P<note><!-- .* -->\n+)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```", re.MULTILINE)
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def commands(code):
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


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
                assert main(arguments) == 0, shlex.join(arguments)


@by_page
def test_links_and_named_configs_exist(page):
    text = page.read_text()
    prose = BLOCK.sub("", text)
    links = [page.parent / link for link in re.findall(r"\]\((?!https?:)([^)#]+)", prose)]
    configs = [ROOT / path for path in re.findall(r"\bconfigs/[\w/.-]+\.yaml", text)]
    assert [path for path in links + configs if not path.exists()] == []
