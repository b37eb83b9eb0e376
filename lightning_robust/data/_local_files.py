"""Checks that every reader makes of the user's files."""

import re
from pathlib import Path

# `Path` has often dropped the second slash already. One letter before the colon is a Windows drive.
_URL = re.compile(r"(\w+::)*[a-z][a-z\d+]+:[/\\]", re.IGNORECASE)


def local_path(path: str | Path) -> Path:
    """`path` with ``~`` expanded. Refuses a URL, which would otherwise pass for a folder such as ``s3:``."""
    if _URL.match(str(path)):
        raise ValueError(
            f"{str(path)!r} is a URL, and data is read from local files only. Download or mount it, and give that path."
        )
    return Path(path).expanduser()


def describe_bad_download(path: str | Path) -> str | None:
    """How to end a sentence about a file that a failed download left, or None if it is not one."""
    with Path(path).open("rb") as file:
        start = file.read(512).removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "is an HTML page, which a failed download leaves behind"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself"
    return None if start else "is empty"


def damaged(path: Path, cause: str = "is truncated or damaged") -> ValueError:
    """The error for a publisher's file that cannot be read."""
    cause = (path.is_file() and describe_bad_download(path)) or cause
    return ValueError(f"{path} {cause}. Delete it and get it again.")
