import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import ImageFiles, ImageFolder, Split, _images
from tests.data.files import noise, ready, save_image, write_folder


def read(path, size=8, channels=3):
    return ImageFiles([path], size=size, channels=channels)[torch.tensor([0])][0]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("grey.png", Image.new("L", (8, 8), 90), [90, 90, 90]),
        ("opaque.png", Image.new("RGBA", (8, 8), (10, 20, 30, 255)), [10, 20, 30]),
        ("clear.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)), [255, 255, 255]),
        ("grey_clear.png", Image.new("LA", (8, 8), (0, 51)), [204, 204, 204]),
        ("palette.gif", Image.new("RGB", (8, 8), (255, 0, 51)).convert("P"), [255, 0, 51]),
        ("deep.png", np.full((8, 8), 257 * 100, np.uint16), [100, 100, 100]),
        ("deep.tif", np.full((8, 8), 257 * 100, np.uint16), [100, 100, 100]),
        ("float.tif", np.full((8, 8), 0.2, np.float32), [51, 51, 51]),
        ("print.tif", Image.new("CMYK", (8, 8), (255, 0, 0, 0)), [0, 255, 255]),
        ("bits.bmp", Image.new("1", (8, 8), 1), [255, 255, 255]),
        ("wide.png", Image.new("RGB", (50, 13), (1, 2, 3)), [1, 2, 3]),
    ],
)
def test_every_mode_keeps_its_colour(name, image, expected):
    pixels = read(save_image(name, image))
    assert pixels.dtype == torch.uint8
    assert torch.equal(pixels, torch.tensor(expected, dtype=torch.uint8).view(3, 1, 1).expand(3, 8, 8))


def test_exif_rotation_is_undone():
    upright, exif = noise(6, 4, 3), Image.Exif()
    exif[0x0112] = 6
    for name in ("a", "b"):
        path = save_image(f"root/{name}/turned.png", np.rot90(upright).copy(), exif=exif)
    assert np.array_equal(read(path, (6, 4)).permute(1, 2, 0), upright)
    assert ImageFolder("root").load().train[0][0].shape == (3, 6, 4)


def test_other_proportions_are_cropped_not_squeezed():
    pixels = np.zeros((8, 24), np.uint8)
    pixels[:, 8:16] = noise(8, 8)
    assert np.array_equal(read(save_image("wide.png", pixels), channels=1)[0], pixels[:, 8:16])


def huge_png():
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">II5B", 20000, 20000, 8, 0, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda whole: whole[: len(whole) // 2], "truncated"),
        (lambda _: b"\n<!DOCTYPE html><html>Quota exceeded</html>", "HTML page"),
        (lambda _: b"", "is empty"),
        (lambda _: b"no picture", "none of the formats"),
        (lambda _: huge_png(), "more than 150,000,000 pixels"),
    ],
)
def test_a_bad_file_is_named(damage, cause):
    path = save_image("photo.jpg", noise(64, 64, 3))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"photo.jpg .*{cause}"):
        read(path)


def test_a_missing_file_is_named():
    files = ImageFiles([save_image("here.png"), "gone/away.png"], size=8)
    with pytest.raises(FileNotFoundError, match=r"1 of 2 images .*away\.png"):
        files.check_present()
    with pytest.raises(FileNotFoundError, match=r"away\.png"):
        files[torch.tensor([1])]


@pytest.mark.parametrize("size", [0, 8193, (8, 8, 8), 2.5])
def test_bad_sizes_are_refused(size):
    with pytest.raises(ValueError, match="`size`"):
        ImageFiles([], size=size)


def test_only_small_sets_are_cached_and_never_pickled(monkeypatch):
    path = save_image("once.png", noise(64, 64, 3))
    small = ImageFiles([path], size=64)
    monkeypatch.setattr(_images, "CACHE_BYTES", 100)
    large = ImageFiles([path], size=64)
    first = large[[0]]
    small[[0]].zero_()
    assert len(pickle.dumps(small)) < 1000
    assert torch.equal(pickle.loads(pickle.dumps(small))[[0]], first)
    path.unlink()
    assert torch.equal(small[[0]], first)
    with pytest.raises(FileNotFoundError):
        large[[0]]


@pytest.mark.skipif("fork" not in torch.multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_workers_fill_the_cache_for_later_epochs():
    path = save_image("once.png")
    split = Split(ImageFiles([path], size=8), torch.tensor([0]))
    ((first, _),) = DataLoader(split, num_workers=1, multiprocessing_context="fork")
    path.unlink()
    assert torch.equal(split[0][0], first[0])


def test_an_untidy_folder_loads_and_a_class_missing_from_test_shifts_no_label():
    write_folder("root/Train", {"ant": 2, "bee": 2, "cat": 2})
    save_image("root/Train/ant/deeper/SHOUT.JPG", size=(30, 20))
    save_image("root/Train/.ipynb_checkpoints/copy.png")
    save_image("root/test/cat/0.png")
    save_image("root/valid/bee/0.png")
    for stray in (".DS_Store", "Train/.DS_Store", "Train/ant/._0.png", "Train/ant/notes.txt"):
        Path("root", stray).write_text("junk")
    with pytest.warns(UserWarning, match=r"Skipped 1 .*ant/notes\.txt"):
        data = ready(SourceDataModule(ImageFolder("root")))
    assert data.class_names == ["ant", "bee", "cat"]
    assert data.class_counts.tolist() == [3, 2, 2]
    assert (data.val_set.targets.tolist(), data.test_set.targets.tolist()) == ([1], [2])
    assert data.test_set.sample_names() == ["test/cat/0.png"]
    assert next(iter(data.train_dataloader()))[0].shape == (7, 3, 8, 8)


def test_a_class_may_be_called_train():
    write_folder("root", {"bus": 2, "train": 2})
    data = ImageFolder("root").load()
    assert (data.class_names, data.test) == (["bus", "train"], None)


@pytest.mark.parametrize(("size", "expected"), [((10, 12), (12, 10)), ((400, 300), (224, 224))])
def test_default_size(size, expected):
    write_folder("root", {"a": 1, "b": 1}, size)
    assert ImageFolder("root").load().train[0][0].shape[1:] == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "does not exist"),
        (["notes/"], "holds no images"),
        (["0.png"], "no class folders"),
        (["a/0.png"], "at least two"),
        (["a/0.png", "b/0.png", "c/"], r"\['c'\] have no training samples"),
        (["test/a/0.png"], "no train folder"),
        (["train/0.png", "test/0.png"], "no class folders"),
        (["train/a/0.png", "train/b/0.png", "test/c/0.png"], r"\['c'\], which have no training samples"),
    ],
)
def test_a_bad_folder_is_explained(files, message):
    for name in files:
        Path("root", name).mkdir(parents=True) if name.endswith("/") else save_image(Path("root", name))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ready(SourceDataModule(ImageFolder("root")))
