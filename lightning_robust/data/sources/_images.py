"""Image files, decoded when a batch needs them."""

import mmap
import os
import re
import struct
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from lightning_robust._checks import whole_number
from lightning_robust._files import printable, valid_text
from lightning_robust._splits import Fingerprints, file_fingerprints
from lightning_robust.data._local_files import describe_bad_download, local_path
from lightning_robust.data.sources._split import Split

MAX_FILE_PIXELS = 150_000_000
MAX_SIDE = 8192
CACHE_BYTES = 1_500_000_000

_SUFFIXES = (".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_EXIF_ORIENTATION = 0x0112
_TURNS_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_TIFF_BITS, _TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0
# What 12 bits come to when 16 are scaled to 8.
_NEARLY_BLACK = 16


class DamagedFileError(ValueError):
    """An image or audio file that is there, but cannot be decoded."""


class ImageFiles:
    """Image files that index like a uint8 tensor ``(N, channels, height, width)``.

    Each image is turned upright, laid on white if it is transparent, scaled to cover `size` and cropped about
    its centre. A set that fits in 1.5 GB once decoded is read from disk only once.

    JPEG, PNG, BMP, GIF, PPM, TIFF and WebP are read. There is a warning if a 16-bit image comes out nearly black, if
    transparency leaves an image blank, and if a file has several frames, of which only the first is read.

    Args:
        paths: One file per row. None is opened until its row is asked for.
        size: The side of a square, or (height, width).
        channels: 3 for RGB, 1 for grey.
    """

    def __init__(self, paths: Sequence[str | Path], *, size: int | Sequence[int], channels: int = 3) -> None:
        self.paths, self.size, self.channels = paths, height_and_width(size), channel_count(channels)
        self._warned: set[str] = set()
        self._allocate_cache()

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: Any, /) -> Tensor:
        rows = np.asarray(rows, dtype=np.int64)
        if rows.ndim == 0:
            return self[rows[None]][0]
        if self._cache is None:
            pixels = np.empty((len(rows), self.channels, *self.size), np.uint8)
            for position, row in enumerate(rows.tolist()):
                pixels[position] = self._read(row)
            return torch.from_numpy(pixels)
        for row in set(rows[~self._is_cached[rows]].tolist()):
            self._cache[row] = self._read(row)
            self._is_cached[row] = True
        return torch.from_numpy(self._cache[rows])

    def fingerprints(self, rows: Tensor) -> Fingerprints:
        """Hashes of these files' bytes, by which a checkpoint recognises them after a move."""
        return file_fingerprints([self.paths[row] for row in rows.tolist()])

    def check_present(self) -> None:
        """Name missing files now rather than in the middle of an epoch."""
        check_present(self.paths, "images")

    def __getstate__(self) -> dict[str, Any]:
        return {"paths": self.paths, "size": self.size, "channels": self.channels}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _warned=set())
        self._allocate_cache()

    def _read(self, row: int) -> np.ndarray:
        return read_image(self.paths[row], self.size, self.channels, self._warned)

    def _allocate_cache(self) -> None:
        self._cache: np.ndarray | None = None
        count = len(self)
        total = count * self.channels * self.size[0] * self.size[1]
        if 0 < total <= CACHE_BYTES:
            # An anonymous map takes memory only as it fills, and forked workers fill it for one another
            # without needing room in /dev/shm.
            memory = np.frombuffer(mmap.mmap(-1, total + count), np.uint8)
            self._cache = memory[:total].reshape(count, self.channels, *self.size)
            self._is_cached = memory[total:].view(bool)


def check_present(paths: Sequence[str | Path], kind: str) -> None:
    """Refuse missing files. Lists each folder once."""
    by_folder = defaultdict(list)
    for path in paths:
        folder, name = os.path.split(path)
        by_folder[folder].append(name)
    missing = []
    for folder, names in by_folder.items():
        present = set(os.listdir(folder or ".")) if Path(folder).is_dir() else set()  # noqa: PTH208
        # Some file systems ignore letter case, so an unlisted name may still open.
        missing += [path for name in names if name not in present and not (path := Path(folder, name)).is_file()]
        if len(missing) > 1000:
            break
    if missing:
        count = "More than 1,000" if len(missing) > 1000 else len(missing)
        raise FileNotFoundError(
            f"{count} of {len(paths):,} {kind} are missing, such as {', '.join(map(str, missing[:3]))}. "
            "Correct the folder's path or put the files there."
        )


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    """Check a `size` argument.

    >>> height_and_width(32), height_and_width([218, 178])
    ((32, 32), (218, 178))
    """
    sides: Sequence[Any] = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"`size` is {size!r}. Give one number for a square, or [height, width].")
    return whole_number("size", sides[0], at_most=MAX_SIDE), whole_number("size", sides[1], at_most=MAX_SIDE)


def channel_count(channels: int) -> int:
    if channels not in (1, 3):
        raise ValueError(f"`channels` is {channels!r}. Set it to 1 for grey or 3 for RGB.")
    return channels


def read_image(
    path: str | Path, size: tuple[int, int] | None, channels: int, warned: set[str] | None = None
) -> np.ndarray:
    """One file as uint8 ``(channels, height, width)``, at its own size if `size` is None.

    Warns if much of the picture is lost, unless `warned` shows that it has done so for that cause.
    """
    losses: list[str] = []
    with _opened(path) as image:
        pixels = _decode(image, size, channels, losses.append)
    warned = set() if warned is None else warned
    for loss in set(losses) - warned:
        warned.add(loss)
        warnings.warn(f"The image {_shown(path)} {loss} Other images may be like it.", stacklevel=2)
    return pixels


def without_damaged(samples: Split) -> tuple[Split, list[str]]:
    """The samples whose files can be read, and what is wrong with each of the others."""
    readable, faults = [], []
    for index in range(len(samples)):
        try:
            samples[index]
        except (DamagedFileError, FileNotFoundError) as error:
            faults.append(str(error))
        else:
            readable.append(index)
    if not readable:
        raise ValueError(f"None of the {len(samples):,} samples can be read. {faults[0]}")
    return samples.select(torch.tensor(readable)), faults


def upright_size(path: str | Path) -> tuple[int, int]:
    """A file's height and width."""
    with _opened(path) as image:
        if image.format == "TIFF":
            image.load()  # Pillow turns a TIFF itself, and its size and its tag agree only after that.
        is_on_its_side = image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
        return image.size if is_on_its_side else (image.height, image.width)


def find_images(folder: Path) -> list[str]:
    """The images anywhere under `folder`, as sorted paths relative to it with forward slashes."""
    return [name for name in find_files(folder) if is_image(name)]


def find_files(folder: Path) -> list[str]:
    """Like `find_images`, for every file that is not hidden."""
    found: list[str] = []

    def visit(directory: str, prefix: str, above: frozenset[str]) -> None:
        real = os.path.realpath(directory)
        if real in above:  # A link that leads back up.
            return
        with os.scandir(directory) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                if entry.is_dir():
                    visit(entry.path, f"{prefix}{entry.name}/", above | {real})
                else:
                    found.append(prefix + entry.name)

    visit(str(folder), "", frozenset())
    return sorted(found)


def with_suffixes(paths: Sequence[str], suffixes: tuple[str, ...] = _SUFFIXES) -> list[str]:
    """Complete each path that is no file, but is a file's path without one of these suffixes."""
    found: dict[str, list[str]] = defaultdict(list)
    bare = {path for path in paths if not path.lower().endswith(suffixes)}
    for folder in {path.removesuffix(os.path.basename(path)) for path in bare}:  # noqa: PTH119
        for file in Path(folder).glob("*"):
            if file.name.lower().endswith(suffixes):
                found[folder + file.stem].append(folder + file.name)
    completed = {path: found[path] for path in bare & found.keys() if not Path(path).is_file()}
    if unclear := sorted(sorted(files) for files in completed.values() if len(files) > 1):
        raise ValueError(f"An image's id fits both {unclear[0][0]} and {unclear[0][1]}. Add the suffix in the table.")
    return [completed[path][0] if path in completed else path for path in paths]


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def warn_of_skipped(folder: Path, names: Sequence[str], reason: str = "not a supported image") -> None:
    if names:
        examples = printable(", ".join(names[:3]))
        warnings.warn(f"Skipped {len(names):,} item(s) in {folder} ({reason}): {examples}", stacklevel=2)


def is_hidden(name: str) -> bool:
    """Whether an operating system or an editor, rather than the user, made this file or folder."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")


def unlabelled_images(path: str | Path, *, size: int | Sequence[int], channels: int = 3) -> Split:
    """One image, or all images under a folder, as samples to predict."""
    path = local_path(path)
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give an image or a folder of images.")
    folder, names = path.parent, [path.name]
    if path.is_dir():
        folder, found = path, find_files(path)
        names = [name for name in found if is_image(name)]
        warn_of_skipped(folder, [name for name in found if not is_image(name)])
    if not names:
        raise ValueError(f"Found no images under {path}. Images end in {', '.join(_SUFFIXES)}.")
    files = ImageFiles([f"{folder}/{name}" for name in names], size=size, channels=channels)
    return Split(files, torch.full((len(names),), -1), names=list(map(valid_text, names)))


@contextmanager
def _opened(path: str | Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that lies on its side.
        with Path(path).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_FILE_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except FileNotFoundError:
        raise FileNotFoundError(f"The image {_shown(path)} is missing. Put it there, or correct the path.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise DamagedFileError(
            f"The image {_shown(path)} has more than {MAX_FILE_PIXELS:,} pixels. Scale it down."
        ) from None
    except UnidentifiedImageError:
        cause = describe_bad_download(path) or f"is damaged, or in none of the formats {', '.join(_FORMATS)}"
        raise DamagedFileError(f"The image {_shown(path)} {cause}. Replace or remove it.") from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise DamagedFileError(f"The image {_shown(path)} cannot be read: {error}. Replace or remove it.") from None


def _shown(path: str | Path) -> str:
    return printable(valid_text(str(path)))


def _decode(image: Any, size: tuple[int, int] | None, channels: int, report: Callable[[str], None]) -> np.ndarray:
    # Phones store a second picture, such as a depth map, in a JPEG.
    if image.format != "MPO" and getattr(image, "is_animated", False):
        report("has several frames or pages, of which only the first is read. Save each as a file of its own.")
    if size is not None:
        # A JPEG decodes several times faster at a fraction of its size; twice the target keeps the quality.
        image.draft(None, (2 * max(size), 2 * max(size)))
    # Pillow opens 16-bit colour as 8-bit, so only the decoder's arguments show the depth.
    is_deep = image.mode.startswith(("I", "F")) or any(re.search(";16[BLN]", str(tile[3])) for tile in image.tile)
    image.load()
    turn = _TURNS_UPRIGHT.get(image.getexif().get(_EXIF_ORIENTATION))
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if turn is not None:
        image = image.transpose(turn)
    if image.has_transparency_data:
        layers = image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layers)
        if _is_uniform(image) and not _is_uniform(layers):
            report("is blank once its transparent parts are laid on white. Save it without transparency.")
    if image.mode == "LAB":  # Pillow cannot turn it grey in one step.
        image = image.convert("RGB")
    mode = "L" if channels == 1 or image.mode == "L" else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    if size is not None and image.size != size[::-1]:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
    pixels = np.asarray(image)
    if is_deep and pixels.max() <= _NEARLY_BLACK:
        report(
            "is read as nearly black, because white is 65,535 in a 16-bit image and 1 in a float one. If it holds "
            "8-bit or 12-bit values, stretch them to that range or save it with 8 bits."
        )
    return pixels.transpose(2, 0, 1) if mode == "RGB" else np.broadcast_to(pixels, (channels, *pixels.shape))


def _is_uniform(image: Any) -> bool:
    return all(low == high for low, high in image.getextrema())


def _to_eight_bits(image: Any) -> Image.Image:
    # Pillow's own conversion clips at 255, and at this depth it ignores what a TIFF says of white.
    tags = image.tag_v2 if image.format == "TIFF" else {}
    white = 1 if image.mode == "F" else 4095 if tags.get(_TIFF_BITS) == (12,) else 65535
    values = np.asarray(image, dtype=np.float32) / white
    if not (values.min() >= 0 and values.max() <= 1):
        raise ValueError(f"its values lie outside 0 to {white}")
    if tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO:
        values = 1 - values
    return Image.fromarray((values * 255).round().astype(np.uint8))
