import pytest
import torch
from torch import nn

from lightning_robust import ERM
from lightning_robust._passes import evaluation_mode
from lightning_robust.models import build_model, find_head, find_layer, forward_with_features
from tests.support import loader, network, quiet_trainer

TINY_VIT, TINY_SWIN = {"depth": 1}, {"depths": (1, 1, 1, 1), "embed_dim": 24}


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 70, 50)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("auto", "linear", "mlp", "cnn", "resnet32", "resnet10t", "test_efficientnet")),
        ("strided_cnn", {}),
        ("test_convnext", {}),
        ("vit_tiny_patch16_224", TINY_VIT),
        ("vit_small_patch16_dinov3", TINY_VIT),
        ("swin_tiny_patch4_window7_224", TINY_SWIN),
    ],
)
def test_networks_fit_grey_small_and_odd_inputs(name, options, shape):
    model = build_model(name, shape, 7, **options)
    logits, features = forward_with_features(model, torch.rand(2, *shape))
    assert logits.shape == (2, 7)
    assert torch.allclose(find_head(model)(features), logits, atol=1e-5)


def test_resnet32_has_the_published_size():
    assert sum(weight.numel() for weight in build_model("resnet32", (3, 32, 32), 10).parameters()) == 464_154


def test_a_pretrained_network_keeps_its_stem_size_and_statistics():
    model = build_model("resnet18", (3, 32, 32), 5, pretrained=True, download=False).eval()
    images = torch.rand(1, 3, 224, 224)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    assert model.size == (224, 224)
    assert model.backbone.conv1.kernel_size == (7, 7)
    assert torch.allclose(model(images), model.backbone((images - mean) / std))


def test_a_frozen_backbone_keeps_its_weights_and_statistics():
    model = network(batch_norm=True)
    before = {key: value.clone() for key, value in model.state_dict().items()}
    quiet_trainer(max_epochs=2).fit(ERM(model, freeze_backbone=True), loader(), loader())
    changed = {key for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {"5.weight", "5.bias"}


def test_missing_layers_and_options_are_named():
    with pytest.raises(ValueError, match="head="):
        find_head(nn.Conv2d(1, 2, 1))
    with pytest.raises(ValueError, match="hidden1"):
        find_layer(build_model("mlp", (4,), 2), "hiden1")
    with pytest.raises(ValueError, match="options: hidden"):
        build_model("mlp", (4,), 2, width=3)
    with pytest.raises(RuntimeError, match="built once the data is known"):
        ERM("mlp")(torch.rand(1, 4))


def test_layers_are_told_when_an_evaluation_pass_ends():
    class Merging(torch.nn.Identity):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = torch.nn.Sequential(Merging(), torch.nn.Sequential(Merging()).eval())
    with evaluation_mode(model):
        assert model[0].is_merged
    assert (model[0].is_merged, model[1][0].is_merged) == (False, True)
    assert [layer.training for layer in model.modules()] == [True, True, False, False]
