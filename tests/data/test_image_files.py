import os
import pickle
import struct
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from lightning_robust import ERM
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import ImageFiles, ImageFolder, Split, _images
from lightning_robust.facts import DataFacts
from tests.data.files import noise, ready, save_image, write_folder
from tests.support import quiet_trainer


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
    return (
        b"\x89PNG\r\n\x1a\n"
        + png_chunk(b"IHDR", struct.pack(">II5B", 20000, 20000, 8, 0, 0, 0, 0))
        + png_chunk(b"IDAT", b"")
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


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "depth"), [("png", 8), ("tif", 8), ("png", 16), ("tif", 16)])
def test_every_orientation_is_undone(orientation, suffix, depth):
    upright, exif = noise(6, 4), Image.Exif()
    exif[0x0112] = orientation
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [upright.T, np.rot90(upright), upright[::-1, ::-1].T, np.rot90(upright, -1)]
    pixels = stored[orientation - 1].copy()
    for name in "ab":
        save_image(f"root/{name}/0.{suffix}", pixels if depth == 8 else pixels.astype(np.uint16) * 257, exif=exif)
    assert np.array_equal(ImageFolder("root", channels=1).load().train.inputs[0][0], upright)


@pytest.mark.parametrize("stored", [np.uint16(65535 - 257 * 51), np.float32(0.8)])
def test_a_deep_tiff_may_say_that_zero_is_white(stored):
    assert read(save_image("scan.tif", np.full((8, 8), stored), tiffinfo={262: 0})).unique().tolist() == [51]


def test_a_tiff_of_twelve_bits_has_its_own_white():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 12) + bytes.fromhex("fff33300")
    Path("scan.tif").write_bytes(header + struct.pack("<H", len(tags)) + entries + bytes(4))
    assert read("scan.tif", (1, 2), channels=1).tolist() == [[[255, 51]]]


def test_lab_colour_can_be_read_as_grey():
    lab = Image.new("RGB", (8, 8), (90, 90, 90)).convert("LAB")
    assert abs(int(read(save_image("print.tif", lab), channels=1)[0, 0, 0]) - 90) <= 1


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def save_deep_colour(name, value):
    rows = zlib.compress((b"\0" + struct.pack(">H", value) * 24) * 8)
    header = png_chunk(b"IHDR", struct.pack(">II5B", 8, 8, 16, 2, 0, 0, 0))
    Path(name).write_bytes(b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b""))
    return name


FRAMES = {"save_all": True, "append_images": [Image.new("L", (8, 8), 200)]}


@pytest.mark.parametrize(
    ("save", "loss"),
    [
        (lambda: save_image("a.tif", noise(8, 8).astype(np.uint16)), "nearly black"),
        (lambda: save_image("a.png", np.full((8, 8), 4095, np.uint16)), "nearly black"),
        (lambda: save_deep_colour("a.png", 4095), "nearly black"),
        (lambda: save_image("a.png", np.dstack([np.full((8, 8), 255, np.uint8), noise(8, 8)])), "is blank"),
        (lambda: save_image("a.png", np.dstack([noise(8, 8, 3), np.zeros((8, 8), np.uint8)])), "is blank"),
        (lambda: save_image("a.tif", noise(8, 8), **FRAMES), "several frames"),
        (lambda: save_image("a.gif", noise(8, 8), **FRAMES), "several frames"),
    ],
)
def test_a_picture_that_is_lost_gets_one_warning(save, loss):
    with pytest.warns(UserWarning, match=rf"The image a\.\w+ .*{loss}") as caught:
        ImageFiles([save()] * 3, size=8)[[0, 1, 2]]
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::UserWarning")
def test_sound_pictures_get_no_warning():
    assert read(save_deep_colour("deep.png", 257 * 100)).unique().tolist() == [100]
    assert read(save_image("night.png", np.full((8, 8), 3, np.uint8))).unique().tolist() == [3]
    assert read(save_image("phone.jpg", Image.new("L", (8, 8), 90), format="MPO", **FRAMES)).unique().tolist() == [90]


def numbered_folders(name="{}"):
    for label in range(12):
        for copy in range(3):
            save_image(f"root/{name.format(label)}/{copy}.png", Image.new("L", (8, 8), 10 * label + copy))
    return [name.format(label) for label in range(12)]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["{}", "class_{}", "{}-bird"])
def test_numbered_folders_have_two_orders_and_the_default_warns(name):
    names = numbered_folders(name)
    with pytest.warns(UserWarning, match="sorted as text.*`class_order`"):
        assert ImageFolder("root").load().class_names == sorted(names)
    assert ImageFolder("root", class_order="text").load().class_names == sorted(names)
    data = ImageFolder("root", class_order="numeric").load()
    assert data.class_names == names
    assert torch.equal(data.train.inputs[range(36)][:, 0, 0, 0].long() // 10, data.train.targets)


@pytest.mark.filterwarnings("error::UserWarning")
def test_padded_numbers_need_no_warning():
    names = numbered_folders("{:02}")
    assert ImageFolder("root").load().class_names == names


@pytest.mark.parametrize(("trained", "given"), [("text", "numeric"), ("numeric", "text"), ("numeric", None)])
def test_a_checkpoint_keeps_its_class_order(trained, given):
    numbered_folders()
    first, second = (SourceDataModule(ImageFolder("root", class_order=order)) for order in (trained, given))
    trainer = quiet_trainer()
    trainer.fit(ERM("linear"), first)
    trainer.save_checkpoint("run.ckpt")
    expected = trainer.test(trainer.lightning_module, first, verbose=False)[0]["test/loss"]
    scores = quiet_trainer().test(ERM.load_from_checkpoint("run.ckpt"), second, verbose=False)[0]
    assert scores["test/loss"] == expected
    assert second.class_names == first.class_names


def test_splits_under_other_names_do_not_pass_for_classes_in_silence():
    for split in ("seg_train", "seg_test"):
        write_folder(f"root/{split}", {"forest": 1, "sea": 1})
    with pytest.warns(UserWarning, match="each has the folders forest, sea"):
        ImageFolder("root").load()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_are_spelled_out():
    latin = os.fsdecode(b"caf\xe9")
    write_folder("root", {latin: 1, "dog": 1})
    source = ImageFolder("root")
    data = source.load()
    assert data.class_names == ["caf\\xe9", "dog"]
    # What an older checkpoint stored still names the same classes.
    assert DataFacts({"class_names": [latin, "dog"]}).class_names == data.class_names
    for split in (data.train, source.load_unlabelled(Path("root"))):
        assert (split.sample_names()[0], split[0][0].shape) == ("caf\\xe9/0.png", (3, 8, 8))


def test_predict_can_skip_and_list_damaged_images():
    write_folder("root", {"a": 3, "b": 3})
    paths = [save_image(f"new/{index}.jpg", noise(8, 8, 3) // (index + 1)) for index in range(4)]
    module = ERM("linear")
    quiet_trainer().fit(module, SourceDataModule(ImageFolder("root")))

    def predict(**options):
        data = SourceDataModule(ImageFolder("root"), predict_path="new", **options)
        return torch.cat(quiet_trainer().predict(module, data)), data

    expected = predict()[0][[1, 3]]
    paths[0].write_bytes(paths[0].read_bytes()[:-20])
    paths[2].write_text("<html>")
    with pytest.raises(ValueError, match=r"0\.jpg"):
        predict()
    with pytest.warns(UserWarning, match=r"(?s)Skipped 2 .*0\.jpg.*2\.jpg is an HTML page"):
        predicted, data = predict(skip_damaged=True)
        assert data.predict_dataloader().dataset.sample_names() == ["1.jpg", "3.jpg"]
    torch.testing.assert_close(predicted, expected)
    assert len(data.skipped) == 2
    for path in paths:
        path.write_text("")
    with pytest.raises(ValueError, match="None of the 4 samples"):
        predict(skip_damaged=True)
