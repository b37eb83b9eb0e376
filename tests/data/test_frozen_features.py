from functools import partial

import torch

from lightning_robust import ERM
from lightning_robust.data import LongTailedDataModule
from lightning_robust.data.sources import Digits, FrozenFeatures
from lightning_robust.models import build_model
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
