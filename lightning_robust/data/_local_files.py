"""Checks that every reader makes of the user's files."""

from pathlib import Path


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
