import copy
from functools import partial

import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_pil_image

from lightning_robust import ERM, LDAM, LOS
from lightning_robust._passes import evaluation_mode
from lightning_robust.checkpoint import write_checkpoint
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import Digits
from lightning_robust.methods._trainer_support import support_stock_callbacks
from lightning_robust.models import CosineHead, build_model, find_head, find_layer, forward_with_features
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


DISTILLED = {"model": "deit_tiny_distilled_patch16_224", "model_options": {"depth": 1, "embed_dim": 12}}


def photos():
    return DataLoader(TensorDataset(torch.rand(6, 3, 16, 16), torch.tensor([0, 0, 0, 1, 1, 2])), 6)


@pytest.mark.parametrize("method", [partial(ERM, freeze_backbone=True), partial(LOS, head_fraction=1)])
def test_both_heads_of_a_distilled_network_are_trained(method):
    module = method(**DISTILLED).build({"input_shape": (3, 16, 16), "num_classes": 3})
    before = copy.deepcopy(module.model.backbone.state_dict())
    quiet_trainer().fit(module, photos())
    changed = {key for key, value in module.model.backbone.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {"head.weight", "head.bias", "head_dist.weight", "head_dist.bias"}


def test_both_heads_become_cosine_heads_but_an_old_checkpoint_keeps_its_one():
    facts = {"input_shape": (3, 16, 16), "num_classes": 3, "class_counts": [3, 2, 1]}
    backbone = LDAM(**DISTILLED).build(facts).model.backbone
    assert type(backbone.head) is type(backbone.head_dist) is CosineHead

    write_checkpoint(old := LDAM(**DISTILLED, head="head_dist").build(facts), "old.ckpt")
    checkpoint, (images, _) = torch.load("old.ckpt"), next(iter(photos()))
    del checkpoint["hyper_parameters"]["head"], checkpoint["lightning_robust"]["trains_all_heads"]
    checkpoint["lightning_robust"]["format_version"] = 1
    torch.save(checkpoint, "old.ckpt")
    assert torch.equal(LDAM.load_from_checkpoint("old.ckpt")(images), old(images))
    quiet_trainer().test(fresh := LDAM(**DISTILLED), photos(), ckpt_path="old.ckpt", verbose=False)
    assert torch.equal(fresh(images), old(images))


@pytest.mark.parametrize("shape", [(300, 200), (100, 130)])
@pytest.mark.parametrize(
    ("mode", "interpolation"),
    [("center", "bicubic"), ("center", "bilinear"), ("squash", "bicubic"), ("border", "bicubic")],
)
def test_published_weights_get_timms_own_preprocessing(shape, mode, interpolation):
    model = build_model("test_resnet", (3, *shape), 2, pretrained=True, download=False)
    config = timm.data.resolve_data_config(model=model.backbone)
    assert model.crop == (config["crop_pct"], config["crop_mode"], config["interpolation"])
    model.crop, model.backbone = (config["crop_pct"], mode, interpolation), torch.nn.Identity()
    pixels = torch.randint(40, 216, (3, *shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    transform = timm.data.create_transform(**config | {"crop_mode": mode, "interpolation": interpolation})
    # PIL rounds to whole grey levels after each of its two passes.
    assert ((model(pixels[None] / 255)[0] - transform(to_pil_image(pixels))) * model.std).abs().max() < 2 / 255


def test_stored_weights_keep_the_preprocessing_that_they_were_trained_with():
    make = partial(build_model, "test_resnet", (3, 160, 160), 2, pretrained=True, download=False)
    images, seen = torch.rand(1, 3, 160, 160), []
    for preprocessing in ("resize", "auto", "published"):
        trained, loaded = make(preprocessing=preprocessing).eval(), make().eval()
        loaded.load_state_dict(dict(trained.state_dict()))
        assert all(torch.equal(loaded(batch), trained(batch)) for batch in (images, images[..., :90]))
        seen.append(set(trained.state_dict()) - {f"backbone.{key}" for key in trained.backbone.state_dict()})
    assert seen[0] == {"mean", "std"}


def test_a_sources_whole_images_are_cropped_at_any_size(downloads):
    module = ERM("test_resnet", pretrained=True, model_options={"input_size": 8})
    quiet_trainer(limit_test_batches=1).test(module, SourceDataModule(Digits()), verbose=False)
    images = torch.rand(1, 1, 8, 8)
    module.model.crop = (0.5, "center", "bilinear")
    assert torch.equal(module.eval()(images), module(images * F.pad(torch.ones(6, 6), (1, 1, 1, 1))))


def test_syncing_batch_norm_keeps_timms_fused_activations():
    model = torch.nn.Sequential(timm.layers.BatchNormAct2d(3)).eval()
    images, module = torch.randn(2, 3, 4, 4), ERM(model)
    trainer = quiet_trainer(strategy="ddp", sync_batchnorm=True)
    support_stock_callbacks(trainer, model)
    expected, sync = model(images), trainer.strategy._layer_sync
    assert isinstance(sync.apply(module).model[0], torch.nn.SyncBatchNorm)
    assert torch.equal(module(images), expected) and expected.min() == 0
    module.model[0].running_mean = torch.ones(3)
    assert type(sync.revert(module).model[0]) is timm.layers.BatchNormAct2d
    assert torch.allclose(module(images + 1), expected, atol=1e-6)
