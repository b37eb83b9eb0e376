"""A URL given as a path is refused before anything is read or written."""

from pathlib import Path

import pytest

from lightning_robust.data import SourceDataModule, sources
from lightning_robust.data._local_files import local_path
from tests.data.files import write_folder

WITH_ROOT = sorted(
    set(sources.__all__) - {"Digits", "FrozenFeatures", "ImageFiles", "Source", "SourceData", "Split", "Table"}
)


@pytest.mark.parametrize("name", WITH_ROOT)
def test_a_root(name):
    with pytest.raises(ValueError, match="is a URL"):
        source = getattr(sources, name)("memory://bucket/data")
        source.download()
        source.load()
    assert not list(Path().iterdir())


@pytest.mark.parametrize("url", ["memory://t.csv", Path("memory://t.csv"), "simplecache::memory://t.csv"])
@pytest.mark.parametrize("option", ["path", "test_path", "fit_on"])
def test_a_table(option, url):
    Path("t.csv").write_text("x,y\n1,a\n2,b\n")
    source = sources.Table(**{"path": "t.csv", option: url}, target="y")
    with pytest.raises(ValueError, match="is a URL"):
        source.fit(source.load().train)


def test_images_and_new_samples():
    Path("t.csv").write_text("file,y\nmemory://a.png,a\nmemory://b.png,b\n")
    with pytest.raises(ValueError, match="is a URL"):
        sources.Table("t.csv", target="y", image="file").load()
    write_folder("root", {"a": 3, "b": 3})
    with pytest.raises(ValueError, match="is a URL"):
        SourceDataModule(sources.ImageFolder("root"), predict_path="memory://new").predict_dataloader()


@pytest.mark.parametrize("path", ["C:/data", "c:\\data", "run::1.csv", "12:30/a.csv", "data/s3:/a"])
def test_local_paths_with_colons_are_no_urls(path):
    assert local_path(path) == Path(path)
