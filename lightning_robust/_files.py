"""Writing results so that no file of the user's is lost, a failure leaves the old file whole, and text stays text."""

import csv
import hashlib
import itertools
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from filelock import FileLock, Timeout

from lightning_robust._distributed import is_one_of_several_ranks

#: How a picture from matplotlib begins.
PLOT = rb"\x89PNG.*Matplotlib"
# `Path` turns "s3://bucket" into "s3:/bucket". A single letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.:-]+):[/\\]+(.*)", re.DOTALL)


@contextmanager
def output_folder(output_dir: str | Path, files: Mapping[str, bytes | None]) -> Iterator[Path]:
    """Reserve a folder for one run, which may then write `files` there. Refuses if that would lose anything.

    A hidden file keeps the digests of what the run leaves, so the next run knows what nobody has changed since.

    Args:
        output_dir: A local folder, which need not exist.
        files: Every name that the run may write, its main JSON file first. Each has a pattern for how such a file
            begins, or None. Version 0.1 kept no digests, so its folders are recognised by these.
    """
    main = next(iter(files))
    with locked_folder(output_dir, main) as folder:
        check_output_folder(folder, files)
        try:
            yield folder
        finally:
            if written := {name: file_digest(folder / name) for name in files if (folder / name).is_file()}:
                write_json(folder / f".{main}.sha256", written)


def check_output_folder(output_dir: str | Path, files: Mapping[str, bytes | None]) -> None:
    """Refuse the files that `output_folder` would, without making or reserving the folder."""
    folder, main, digests = _local_folder(output_dir), next(iter(files)), None
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        digests = json.loads((folder / f".{main}.sha256").read_bytes())
    is_older = digests is None and _begins(folder / main, files[main])
    for name, beginning in files.items():
        require_ours(folder / name, beginning if is_older else None, digest=(digests or {}).get(name))


@contextmanager
def locked_folder(output_dir: str | Path, name: str) -> Iterator[Path]:
    """Make a local folder, and keep out other runs that ask for it under `name`. A killed run leaves no lock.

    The ranks of one job run the same script, so they take turns instead.
    """
    folder = _local_folder(output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    takes_turns = is_one_of_several_ranks()
    try:
        held = FileLock(path := folder / f".{name}.lock").acquire(blocking=takes_turns)
    except Timeout:
        raise FileExistsError(
            f"Another run is writing to {folder}. Wait for it, or use another `output_dir`."
        ) from None
    with held:
        try:
            yield folder
        finally:
            # Another rank may be waiting on this very file.
            if not takes_turns:
                with suppress(OSError):
                    path.unlink()


@contextmanager
def own_folder(root: str | Path, name: str) -> Iterator[Path | None]:
    """Reserve `root` under `name`, and yield None; or, while another run has it, a new ``version_N`` inside it."""
    with ExitStack() as held:
        try:
            held.enter_context(locked_folder(root, name))
            other = None
        except FileExistsError:
            for number in itertools.count():
                with suppress(FileExistsError):
                    (other := Path(root, f"version_{number}").expanduser()).mkdir()
                    break
        except (OSError, NotImplementedError):  # Training must not depend on a file system that has locks.
            other = None
        yield other


def require_ours(
    path: str | Path, beginning: bytes | None = None, *, digest: str | None = None, writer: str = "an earlier run"
) -> None:
    """Refuse to replace a file, unless it is empty, starts with the pattern `beginning`, or has this `digest`."""
    system, name = _locate(path)
    if not system.exists(name):
        return
    # A device such as /dev/null has no content either, but is no file.
    if system.isfile(name) and (
        not system.size(name) or _begins(path, beginning) or (digest and digest == file_digest(Path(name)))
    ):
        return
    cause = "has been changed since it was written" if digest else f"is not from {writer}"
    raise FileExistsError(f"{path} {cause}, so this run must not replace it. Move it, or write somewhere else.")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a local draft with the same suffix, which replaces the file or URL `path` only if the block succeeds."""
    if _url(path):
        system, name = _locate(path)
        with tempfile.TemporaryDirectory() as scratch:
            yield (draft := Path(scratch, Path(name).name))
            system.makedirs(name.rpartition("/")[0], exist_ok=True)
            system.put_file(str(draft), name)
        return
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    # Process numbers repeat between machines that share a disk, and the name itself may be as long as names can be.
    draft = path.with_name(f".{os.urandom(8).hex()}.draft{path.suffix}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: str | Path, value: Any) -> None:
    """Write strict JSON, in which an undefined figure is null."""
    write_text(path, json.dumps(_finite_or_none(value), indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a table in which no text cell can run as a spreadsheet formula. Undefined figures are empty."""
    with replacing(path) as draft, draft.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_cell, header))
        writer.writerows(map(_as_cell, row) for row in rows)


def printable(text: str) -> str:
    r"""Spell out control characters, so that a name cannot steer a terminal.

    >>> printable("a\x1b[2Jb")
    'a\\x1b[2Jb'
    """
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def valid_text(name: str) -> str:
    r"""Spell out the bytes of a file's name that are not UTF-8, so that it can be printed and stored.

    >>> valid_text(b"caf\xe9".decode(errors="surrogateescape"))
    'caf\\xe9'
    """
    return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) - 0xDC00:x}", name)


def show(text: object) -> None:
    """Print, spelling out what the output's encoding lacks, as a redirected one on Windows lacks Greek."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(str(text).encode(encoding, "backslashreplace").decode(encoding))


def _local_folder(output_dir: str | Path) -> Path:
    if _url(output_dir):
        raise ValueError(f"`output_dir` is the URL {_url(output_dir)}. Name a local folder, and copy it afterwards.")
    return Path(output_dir).expanduser()


def _url(path: str | Path) -> str | None:
    match = _URL.fullmatch(str(path))
    if match is None or "://" in str(path):
        return match and str(path)
    return f"{match[1]}://{'/' * (match[1] == 'file')}{match[2]}"


def _locate(path: str | Path) -> tuple[Any, str]:
    """The file system of `path`, and its name there."""
    if url := _url(path):
        return fsspec.core.url_to_fs(url)
    return fsspec.filesystem("file"), str(Path(path).expanduser())


def _begins(path: str | Path, pattern: bytes | None) -> bool:
    system, name = _locate(path)
    if pattern is None or not system.isfile(name):
        return False
    with system.open(name) as file:
        return re.match(pattern, file.read(4096), re.DOTALL) is not None


def _as_cell(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        is_plain_number = value[0] == "-" and value[1:].replace(".", "", 1).isdecimal()
        return value if is_plain_number else f"'{value}"
    return _finite_or_none(value)


def _finite_or_none(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite_or_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
