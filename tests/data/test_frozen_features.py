from functools import partial

import pytest
import torch

from lightning_robust import ERM
from lightning_robust.data import LongTailedDataModule
from lightning_robust.data.sources import Digits, FrozenFeatures, Source, SourceData, Split
from lightning_robust.models import TimmClassifier, build_model
from lightning_robust.reports import export
from tests.support import quiet_trainer


def test_features_are_the_backbones_and_are_computed_once(downloads):
    source, images = FrozenFeatures(Digits(), model="test_resnet", input_size=16), Digits().load().train
    features, rows = source.load().train, torch.tensor([5, 2, 5])
    network = build_model("test_resnet", (1, 8, 8), 2, pretrained=True, input_size=16).eval()
    network.backbone.reset_classifier(0)
    torch.testing.assert_close(features.batch(rows)[0], network(images.batch(rows)[0]))
    assert torch.equal(features.targets, images.targets) and torch.equal(features.groups, images.groups)
    sizes = []
    source._network.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    features.batch(torch.tensor([2, 7, 5]))
    assert sizes == [1]


def test_features_first_computed_in_validation_can_be_trained_on(downloads):
    data = LongTailedDataModule(FrozenFeatures(Digits(), model="test_resnet", input_size=16))
    module, options = ERM("linear"), {"limit_train_batches": 2, "limit_val_batches": 1, "precision": "bf16-mixed"}
    quiet_trainer(**options).validate(module, data, verbose=False)
    quiet_trainer(**options).fit(module, data)
    assert data.val_set[0][0].dtype == torch.float32
    assert module.model.head.in_features == data.input_shape[0]
    assert downloads == ["test_resnet"]
    described = export(module, onnx=False)["model.json"].read_text(encoding="utf-8")
    assert "the features that test_resnet gives its head" in described


def test_a_state_from_before_the_published_crop_keeps_the_stretched_features(downloads):
    def features(source):
        return source.load().train.batch(torch.tensor([0]))[0]

    make = partial(FrozenFeatures, Digits(), model="test_resnet", input_size=40)
    source, stretched = make(), features(make(preprocessing="resize"))
    cropped, state = features(source), source.state_dict()
    assert not torch.allclose(cropped, stretched)
    source.load_state_dict({})
    assert torch.equal(features(source), stretched)
    source.load_state_dict(state)
    assert torch.equal(features(source), cropped)


class Pictures(Source):
    def __init__(self, pixels):
        self.pixels = pixels

    def load(self):
        return SourceData(train=Split(self.pixels, torch.arange(len(self.pixels)) % 2), class_names=["a", "b"])


def encode(pixels, monkeypatch, **options):
    """The features, and how many images went through the network."""
    sizes, forward = [], TimmClassifier.forward
    with monkeypatch.context() as patch:
        patch.setattr(TimmClassifier, "forward", lambda self, x: sizes.append(len(x)) or forward(self, x))
        source = FrozenFeatures(Pictures(pixels), **{"model": "test_resnet", "input_size": 16, **options})
        return source.load().train.batch(torch.arange(len(pixels)))[0], sum(sizes)


def test_the_disk_cache_computes_only_what_is_new(downloads, monkeypatch, tmp_path):
    pixels = torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    assert encode(pixels, monkeypatch, cache_dir=tmp_path)[1] == 6
    edited = pixels.flip(0)
    edited[3, 0, 4, 4] = 1
    features, computed = encode(edited, monkeypatch, cache_dir=tmp_path)
    torch.testing.assert_close(features, encode(edited, monkeypatch)[0])
    assert computed == 2  # The edited image, and one to check the file by.
    for other in ({"input_size": 24}, {"preprocessing": "resize"}):
        assert encode(pixels, monkeypatch, cache_dir=tmp_path, **other)[1] == 6


@pytest.mark.parametrize("change", ["weights", "code"])
def test_a_stale_cache_is_not_used(downloads, monkeypatch, tmp_path, change):
    import timm

    pixels = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    before, create, forward = (
        encode(pixels, monkeypatch, cache_dir=tmp_path)[0],
        timm.create_model,
        TimmClassifier.forward,
    )

    def retrained(*args, **options):
        network = create(*args, **options)
        network.bn1.bias.data += 1e-3
        return network

    if change == "weights":
        monkeypatch.setattr(timm, "create_model", retrained)
    else:
        monkeypatch.setattr(TimmClassifier, "forward", lambda self, x: forward(self, 1 - x))
    after = encode(pixels, monkeypatch, cache_dir=tmp_path)[0]
    assert not torch.equal(after, before) and torch.equal(after, encode(pixels, monkeypatch)[0])


def test_a_damaged_cache_is_named(downloads, monkeypatch, tmp_path):
    encode(torch.rand(2, 3, 8, 8), monkeypatch, cache_dir=tmp_path)
    next(tmp_path.glob("*.sqlite")).write_text("not a database" * 100)
    with pytest.raises(OSError, match=r"features-\w+\.sqlite cannot be used.*Delete it"):
        encode(torch.rand(2, 3, 8, 8), monkeypatch, cache_dir=tmp_path)
