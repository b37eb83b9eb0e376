"""The studies' own parts do what their results assume, and their configs name things that exist."""

import ast
import copy

import pytest
import timm
import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule
from torch import nn
from torch.nn import functional as F
from transformers import ViTConfig, ViTModel

from lightning_robust.config import Spec
from studies.corruption import resnet
from studies.frozen import Remembered
from studies.long_tail import vit
from studies.matching import activity, molecules, renaming
from studies.privacy.banking77 import NamedHead
from tests.support import ROOT
from tests.test_configs import methods_of


@pytest.fixture
def small_vit(monkeypatch):
    network = ViTModel(ViTConfig(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64))
    nn.init.normal_(network.layers[-1].mlp.fc2.weight)
    monkeypatch.setattr(vit, "pretrained", network.eval)
    yield network
    vit.class_tokens.cache_clear()


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("studies/*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_the_last_candidate_of_each_config_builds(path, small_vit, downloads, monkeypatch):
    monkeypatch.chdir(ROOT)
    config = yaml.safe_load(path.read_text())
    assert isinstance(Spec(config["data"]).build(LightningDataModule), LightningDataModule)
    assert isinstance(list(methods_of(config))[-1].build(LightningModule), LightningModule)


def test_a_remembered_stage_computes_each_input_once_across_runs(tmp_path):
    inputs, seen = torch.rand(5, 3), []

    def stage(rows):
        seen.append(len(rows))
        return rows.cumsum(1)

    Remembered(stage, tmp_path)(inputs[:3])
    assert torch.equal(Remembered(stage, tmp_path)(inputs.flip(0)), inputs.flip(0).cumsum(1))
    assert seen == [3, 2]
    with pytest.raises(ValueError, match="no gradient"):
        Remembered(stage)(inputs.requires_grad_())


def test_the_split_vit_is_the_whole_one(small_vit):
    images, split = torch.rand(2, 3, 32, 32), vit.LastBlock().eval()
    pixels = 2 * F.interpolate(images, vit.SIDE, mode="bicubic").clamp(0, 1) - 1
    whole = small_vit(pixels, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    torch.testing.assert_close(split(images), split.head(whole), atol=0.03, rtol=0)


def test_the_split_resnet_is_the_whole_one(downloads):
    images, split = torch.rand(2, 3, 64, 64), resnet.LastStage().eval()
    whole = timm.create_model("resnet18", pretrained=True).eval()
    whole.fc = copy.deepcopy(split.head)
    mean, std = (torch.tensor(whole.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(split(images), whole((images - mean) / std), atol=0.005, rtol=0)
    resnet.early_stages.cache_clear()


def test_a_tilt_turns_both_sensors_alike(monkeypatch):
    monkeypatch.setattr(activity, "GAIN", 0.0)
    monkeypatch.setattr(activity, "BIAS", 0.0)
    windows = torch.randn(4, 6, 8)
    tilted = activity.stress(windows)
    assert not torch.allclose(tilted, windows)
    torch.testing.assert_close((tilted[:, :3] * tilted[:, 3:]).sum(1), (windows[:, :3] * windows[:, 3:]).sum(1))


def test_a_molecule_is_read_whatever_its_place_order_and_padding():
    atoms = torch.cat([torch.randn(1, 6, 3), F.one_hot(torch.randint(5, (1, 6)), 5)], -1)
    moved = F.pad(atoms.flip(1), (0, 0, 0, 3))
    moved[..., :3] += 1
    network = molecules.Network()
    torch.testing.assert_close(network(moved), network(atoms))


def test_only_local_names_count_as_variables():
    variables, others = renaming.tokens(ast.parse("def f(path):\n  size = len(path.name)\n  return size").body[0])
    assert variables == {"path", "size"}
    assert {"len", "name", "Return"} <= others and not variables & others


def test_a_named_head_starts_by_choosing_the_nearest_name():
    names = torch.randn(5, 16)
    assert NamedHead(names)(3 * names).argmax(1).tolist() == [0, 1, 2, 3, 4]
    assert not NamedHead(names, reads_names=False)(names).any()
