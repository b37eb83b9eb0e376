"""Fetching a publisher's files. A file appears under its name only when it is whole and its checksum matches."""

import hashlib
import logging
import os
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from urllib.request import Request, urlopen

from lightning_robust._files import replacing

OFFLINE_VARIABLE = "LIGHTNING_ROBUST_OFFLINE"

_TIMEOUT_SECONDS = 30
_MAX_BYTES = 8_000_000_000
_log = logging.getLogger("lightning.pytorch")


def download_files(dataset: str, base_url: str, checksums: dict[str, str | None], folder: Path) -> None:
    """Fetch ``base_url + name`` into `folder` for each name that is not there yet.

    Args:
        dataset: What to call the dataset in messages.
        base_url: The address of the publisher's folder, ending in a slash.
        checksums: Each file's MD5 or SHA-256 in hexadecimal, or None if none is published.
        folder: Where the files belong.
    """
    missing = [name for name in checksums if not (folder / name).is_file()]
    while missing:
        try:
            _fetch(base_url + missing[0], folder / missing[0], checksums[missing[0]])
        except (OSError, HTTPException) as error:
            remedy = where_to_put(missing, folder, base_url)
            raise OSError(f"Could not download {dataset}: {error}. {remedy}") from None
        missing.pop(0)


def where_to_put(names: Sequence[str], folder: Path, origin: str) -> str:
    """The remedy for missing files."""
    return f"Get {', '.join(names)} from {origin} and put {'it' if len(names) == 1 else 'them'} in {folder.absolute()}."


def _fetch(url: str, path: Path, checksum: str | None) -> None:
    if os.environ.get(OFFLINE_VARIABLE, "0") not in ("", "0"):
        raise OSError(f"{OFFLINE_VARIABLE} is set")
    _log.info("Downloading %s to %s", url, path)
    digest = hashlib.new("md5" if checksum and len(checksum) == 32 else "sha256", usedforsecurity=False)
    request = Request(url, headers={"User-Agent": "lightning-robust"})
    with replacing(path) as draft, urlopen(request, timeout=_TIMEOUT_SECONDS) as response, draft.open("wb") as file:
        if response.headers.get_content_type() == "text/html":
            raise OSError(f"{url} answered with an HTML page")
        while chunk := response.read(1 << 20):
            digest.update(chunk)
            file.write(chunk)
            if file.tell() > _MAX_BYTES:
                raise OSError(f"{url} sent more than {_MAX_BYTES:,} bytes")
        if file.tell() < int(response.headers.get("Content-Length", 0)):
            raise OSError(f"{url} broke off after {file.tell():,} bytes")
        if checksum is not None and digest.hexdigest() != checksum:
            raise OSError(f"{url} has the checksum {digest.hexdigest()}, not {checksum}")
