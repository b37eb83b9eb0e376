import hashlib
import pickle
import shutil
import threading
from fractions import Fraction
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision import datasets

from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import (
    CIFAR10,
    CIFAR100,
    MNIST,
    Digits,
    FashionMNIST,
    ImageList,
    ImageNetLT,
    INaturalist2018,
    Split,
    TinyImageNet,
)
from lightning_robust.data.sources._download import OFFLINE_VARIABLE, download_files
from tests.data.files import noise, ready, save_image, write_cifar, write_mnist, write_tiny_imagenet


class Publisher(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/short.bin":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", "100")
        self.end_headers()
        self.wfile.write(b"half")

    def log_message(self, *_):
        pass


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    """Serves the folder ``site`` on the loopback interface, in place of every publisher."""
    (tmp_path / "site").mkdir()
    with HTTPServer(("127.0.0.1", 0), partial(Publisher, directory=tmp_path / "site")) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        for source in (MNIST, FashionMNIST, CIFAR10, CIFAR100, TinyImageNet):
            monkeypatch.setattr(source, "_url", url)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.delenv(OFFLINE_VARIABLE)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield url
        server.shutdown()


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("folder", ["data", "data/raw", "data/FashionMNIST/raw"])
def test_idx_files_read_as_in_torchvision(folder, gzipped):
    write_mnist(folder, gzipped=gzipped)
    write_mnist("oracle/FashionMNIST/raw")
    source = FashionMNIST("data")
    source.download()
    data = source.load()
    for split, train in ((data.train, True), (data.test, False)):
        oracle = datasets.FashionMNIST("oracle", train=train)
        assert torch.equal(split.inputs[:, 0], oracle.data)
        assert torch.equal(split.targets, oracle.targets)
    assert data.class_names == oracle.classes


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda whole: whole[:-20], "cannot be read"), (lambda _: b"<html>403</html>", "HTML page")]
)
def test_a_bad_idx_file_is_named(damage, cause, gzipped):
    write_mnist("data", gzipped=gzipped)
    (path,) = Path("data").glob("t10k-images*")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"t10k-images.*{cause}"):
        MNIST("data").load()


def test_checksums_are_those_that_torchvision_knows():
    for ours, theirs in ((MNIST, datasets.MNIST), (FashionMNIST, datasets.FashionMNIST)):
        assert list(ours._checksums) == [checksum for _, checksum in theirs.resources]
    for ours, theirs in ((CIFAR10, datasets.CIFAR10), (CIFAR100, datasets.CIFAR100)):
        assert (ours._archive, ours._checksum) == (theirs.filename, theirs.tgz_md5)


@pytest.mark.parametrize("root", ["data", "unpacked"])
@pytest.mark.parametrize(("source", "classes", "size"), [(CIFAR10, 10, 50), (CIFAR100, 100, 100)])
def test_cifar_reads_packed_or_unpacked(source, classes, size, root):
    write_cifar("data", classes)
    data = source(root).load()
    assert (len(data.train), len(data.test), data.class_names[3]) == (size, classes, "thing 3")
    image, label = data.train[1]
    assert label == classes - 2
    # A row holds the red plane, then the green, then the blue.
    assert image[1, 2, 3] * 255 == pytest.approx(noise(classes, 3072)[1, 1024 + 2 * 32 + 3])


def test_cifar_files_hold_data_only():
    (write_cifar("data", 100) / "meta").write_bytes(pickle.dumps({"fine_label_names": Fraction(1, 2)}))
    with pytest.raises(ValueError, match=r"meta .*fractions\.Fraction"):
        CIFAR100("unpacked").load()


def test_a_truncated_archive_is_named():
    write_cifar("data", 10)
    path = Path("data/cifar-10-python.tar.gz")
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(ValueError, match=r"tar\.gz is truncated"):
        CIFAR10("data").load()


def test_tiny_imagenet():
    folder = write_tiny_imagenet("data")
    for root in ("data", folder):
        data = TinyImageNet(root).load()
        assert data.class_names == ["n01", "n02"]
        assert (data.train.targets.tolist(), data.test.targets.tolist()) == ([0, 0, 1, 1], [1, 0])
        assert data.train.batch(torch.arange(4))[0].shape == (4, 3, 64, 64)
    (folder / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\nval_1.JPEG\n")
    with pytest.raises(ValueError, match=r"val_annotations\.txt, line 2"):
        TinyImageNet("data").load()


@pytest.mark.parametrize("test_image", ["val/n9/t.JPEG", "val/t.JPEG"])
def test_imagenet_lt(test_image):
    for name in ("train/n9/a b.JPEG", "train/n9/c.JPEG", "train/n9/v.JPEG", "train/n5/d.JPEG", test_image):
        save_image(Path("root", name))
    lines = "\ufefftrain/n9/a b.JPEG 1\r\ntrain/n9/c.JPEG\t1\r\n\r\ntrain/n5/d.JPEG 0\r\n"
    Path("root/ImageNet_LT_train.txt").write_bytes(lines.encode())
    Path("root/ImageNet_LT_val.txt").write_text("train/n9/v.JPEG 1\n")
    Path("root/ImageNet_LT_test.txt").write_text("val/n9/t.JPEG 1\n")
    data = ready(SourceDataModule(ImageNetLT("root", size=8)))
    assert (data.class_names, data.class_counts.tolist()) == (["n5", "n9"], [1, 2])
    assert data.val_set.sample_names() == ["train/n9/v.JPEG"]
    assert data.test_set[0][0].shape == (3, 8, 8)


def test_inaturalist_tests_on_its_validation_list():
    for name in "abc":
        save_image(f"root/train_val2018/{name}.jpg")
    Path("root/iNaturalist18_train.txt").write_text("train_val2018/a.jpg 0\ntrain_val2018/b.jpg 1\n")
    Path("root/iNaturalist18_val.txt").write_text("train_val2018/c.jpg 1\n")
    data = INaturalist2018("root").load()
    assert (data.val, data.test.sample_names(), data.class_names) == (None, ["train_val2018/c.jpg"], ["0", "1"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *((line, r"train\.txt, line 2") for line in (b"b.png", b"b.png cat", b"b.png -1", b"b.png 1.5", b"\xff 1")),
        (b"b.png 99999999", "line 2: .* the limit"),
        (b"gone.png 1", r"missing, such as .*gone\.png"),
        (b"b.png 2", r"no training samples: \['1'\]"),
    ],
)
def test_a_bad_list_is_explained(line, message):
    save_image("a.png"), save_image("b.png")
    Path("train.txt").write_bytes(b"a.png 0\n" + line)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ready(SourceDataModule(ImageList(".")))


def test_lists_that_overlap_warn():
    save_image("a.png"), save_image("b.png")
    Path("train.txt").write_text("a.png 0\nb.png 1\n")
    Path("test.txt").write_text("b.png 1\n")
    with pytest.warns(UserWarning, match=r"b\.png.*not held out"):
        ImageList(".", test="test.txt").load()


@pytest.mark.parametrize(
    ("source", "shape"),
    [(Digits(), (1, 8, 8)), (MNIST(), (1, 28, 28)), (CIFAR10(), (3, 32, 32)), (TinyImageNet(), (3, 64, 64))],
)
def test_new_images_are_prepared_like_the_training_ones(source, shape):
    save_image("new/b/1.png"), save_image("new/a.jpg")
    split = source.load_unlabelled(Path("new"))
    assert (split.sample_names(), split.targets.tolist(), split[0][0].shape) == (["a.jpg", "b/1.png"], [-1, -1], shape)
    assert source.load_unlabelled(Path("new/a.jpg")).sample_names() == ["a.jpg"]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        (MNIST, "t10k-labels-idx1-ubyte.gz"),
        (CIFAR100, "cifar-100-python.tar.gz"),
        (TinyImageNet, "tiny-imagenet-200.zip"),
        (ImageNetLT, "ImageNet_LT_test.txt"),
    ],
)
def test_missing_files_are_listed(source, name):
    with pytest.raises(FileNotFoundError, match=name):
        source("data").load()


def test_sources_download_once(publisher, monkeypatch):
    write_mnist("site", gzipped=True)
    write_cifar("site", 10)
    shutil.make_archive("site/tiny-imagenet-200", "zip", write_tiny_imagenet("packed").parent)
    monkeypatch.setattr(MNIST, "_checksums", [md5(f"site/{name}") for name, _ in datasets.MNIST.resources])
    monkeypatch.setattr(CIFAR10, "_checksum", md5("site/cifar-10-python.tar.gz"))
    monkeypatch.setattr(TinyImageNet, "_checksum", md5("site/tiny-imagenet-200.zip"))
    for _ in range(2):
        sources = [MNIST("data"), CIFAR10("data"), TinyImageNet("data")]
        assert [ready(SourceDataModule(source)).num_classes for source in sources] == [10, 10, 2]
        shutil.rmtree("site", ignore_errors=True)
    assert len(list(Path("data/MNIST/raw").iterdir())) == 4


@pytest.mark.parametrize(
    ("name", "checksum", "cause"),
    [
        ("file.bin", "0" * 32, "checksum"),
        ("file.bin", "0" * 64, "checksum"),
        ("absent.bin", None, "404"),
        ("page.html", None, "HTML page"),
        ("short.bin", None, "broke off"),
    ],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_put_where(publisher, name, checksum, cause):
    Path("site/file.bin").write_text("content")
    Path("site/page.html").write_text("<html>")
    with pytest.raises(OSError, match=f"{cause}.* Get {name} from {publisher} and put it in .*data"):
        download_files("Things", publisher, {name: checksum}, Path("data"))
    assert not list(Path("data").iterdir())


def test_offline_fetches_nothing(publisher, monkeypatch):
    Path("site/file.bin").write_text("content")
    monkeypatch.setenv(OFFLINE_VARIABLE, "1")
    with pytest.raises(OSError, match=OFFLINE_VARIABLE):
        download_files("Things", publisher, {"file.bin": None}, Path("data"))


def test_a_split_needs_one_label_per_sample():
    assert Split(torch.zeros(2, 1), np.array([1, 0], np.uint8))[-1][1].dtype == torch.long
    for targets in ([0], [0.5, 1], [[0], [1]]):
        with pytest.raises(ValueError, match="one integer for each of its 2 samples"):
            Split(torch.zeros(2, 1), targets)
