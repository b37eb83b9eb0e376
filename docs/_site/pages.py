"""MkDocs hooks that bring the README, the changelog and the notebooks into the site, with their links."""

import logging
import posixpath
import re
from pathlib import Path

import nbformat
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter

ROOT = Path(__file__).resolve().parents[2]
#: The page of each file outside docs/.
PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
    **{f"notebooks/{path.name}": f"notebooks/{path.stem}.md" for path in sorted(ROOT.glob("notebooks/*.ipynb"))},
}
CODE_OR_LINK = re.compile(r"(?s:^```.*?^```)|\[(?P<text>[^\]]*)\]\((?!\w+:)(?P<path>[^)#]+)(?P<anchor>[^)]*)\)", re.M)
log = logging.getLogger("mkdocs.hooks.pages")


def on_files(files, config):
    for source, page in PAGES.items():
        if source.endswith(".ipynb"):
            name = Path(source).stem
            notebook = nbformat.read(ROOT / source, as_version=4)
            notebook.metadata.setdefault("language_info", {"name": "python"})
            text, resources = MarkdownExporter().from_notebook_node(notebook, {"output_files_dir": name})
            for picture, content in resources["outputs"].items():
                files.append(File.generated(config, f"notebooks/{picture}", content=content))
            files.append(File.generated(config, source, abs_src_path=str(ROOT / source)))
            text += f'\n\n<a href="{name}.ipynb" download>Download this notebook</a>\n'
        else:
            text = (ROOT / source).read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, files, **_):
    """Links are written for the repository. One to a file that has no page, such as a config, becomes plain text."""
    here = page.file.src_uri
    source = next((source for source, own in PAGES.items() if own == here), f"docs/{here}")

    def relink(link):
        if link["path"] is None:
            return link[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(source), link["path"]))
        there = PAGES.get(target, target.removeprefix("docs/"))
        if files.get_file_from_path(there):
            return f"[{link['text']}]({posixpath.relpath(there, posixpath.dirname(here) or '.')}{link['anchor']})"
        if not (ROOT / target).exists():
            log.warning("%s links to %s, which does not exist.", source, target)
        return link["text"]

    # A figure and its interval stay on one line.
    return CODE_OR_LINK.sub(relink, markdown).replace(" ± ", "\N{NO-BREAK SPACE}±\N{NO-BREAK SPACE}")
