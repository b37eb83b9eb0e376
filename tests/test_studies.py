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
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM, ViTConfig, ViTModel

from lightning_robust import DPO
from lightning_robust.config import Spec
from lightning_robust.config._specs import build_trainer
from studies import precision
from studies.alignment import dpo, language_model
from studies.alignment.rm_bench import accuracies
from studies.corruption import resnet
from studies.frozen import Remembered
from studies.long_tail import vit
from studies.matching import activity, molecules, renaming
from studies.privacy import banking77_adapters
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


@pytest.mark.parametrize("name", ["attack/cifar10", "corruption/celeba", "long_tail/cifar100"])
@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16-mixed"), (False, "32-true")])
def test_a_study_takes_bf16_only_where_the_cpu_has_it(name, has_bf16, expected, monkeypatch):
    monkeypatch.setattr(precision, "HAS_BF16", has_bf16)
    options = yaml.safe_load((ROOT / f"studies/{name}.yaml").read_text())["trainer"]
    assert build_trainer({**options, "accelerator": "cpu"}).precision == expected


def test_a_remembered_stage_computes_each_input_once_across_runs():
    inputs, seen, network = torch.rand(5, 3), [], nn.Identity()

    def stage(rows):
        seen.append(len(rows))
        return rows.cumsum(1)

    Remembered(stage, network)(inputs[:3])
    assert torch.equal(Remembered(stage, network)(inputs.flip(0)), inputs.flip(0).cumsum(1))
    assert seen == [3, 1, 2]  # One stored row is computed again, to notice a stale store.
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


@pytest.fixture
def small_llama(monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 6}
    network = LlamaForCausalLM(LlamaConfig(vocab_size=50, tie_word_embeddings=True, initializer_range=0.1, **sizes))
    monkeypatch.setattr(language_model, "pretrained", network.eval().model.eval)
    yield network
    language_model.early_blocks.cache_clear()


def test_the_split_language_model_is_the_whole_one_on_its_vocabulary(small_llama):
    vocabulary, positions = torch.arange(0, 50, 3), torch.randint(17, (2, 9))
    split = language_model.LastBlocks(vocabulary)(positions, torch.ones(2, 9))
    torch.testing.assert_close(split, small_llama(vocabulary[positions]).logits[..., vocabulary], atol=0.06, rtol=0)


def test_the_dpo_study_scores_the_rewards_that_dpo_trains(small_llama):
    places, ends = torch.arange(language_model.LENGTH), torch.randint(6, 12, (1, 3, 2, 1))
    tokens = torch.randint(1, 50, (1, 3, 2, len(places))) * (places < ends)
    answers = torch.stack([tokens, tokens.where((places >= 4) & (places < ends), dpo.IGNORED)], -2)
    module = DPO(language_model.LastBlocks(torch.arange(50))).build({})
    before, _ = dpo.read(module.model, answers)
    module.model.blocks.norm.weight.data *= 2
    after, states = dpo.read(module.model, answers)
    inputs = dpo.as_inputs(answers[0].flatten(0, 1))
    assert inputs["attention_mask"].sum(1).tolist() == ends.flatten().tolist()
    torch.testing.assert_close(module(inputs).view(1, 3, 2), 0.1 * (after - before), atol=0.01, rtol=0)
    last = module.model.states(inputs["input_ids"])[torch.arange(6), ends.flatten() - 1]
    torch.testing.assert_close(states.flatten(0, 2), last, atol=0.15, rtol=0)


def test_a_reward_for_style_alone_loses_every_hard_pair():
    rewards = torch.arange(3.0).view(1, 3, 1).expand(5, 3, 2)
    assert accuracies(rewards)[:, :3].tolist() == [[0, 0, 100]] * 5
    assert accuracies(rewards, tie=0.5).tolist() == [[0, 50, 100, 50]] * 5


@pytest.mark.parametrize("kind", banking77_adapters.ADAPTERS)
def test_a_private_adapter_starts_as_the_whole_encoder_with_a_named_head(kind):
    config = BertConfig(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    encoder, tokens = BertModel(config).eval(), torch.randint(1000, (4, 6))
    mask = (torch.arange(6) < torch.tensor([[6], [3], [4], [2]])).long()
    outputs = encoder(tokens, mask, output_hidden_states=True)
    inputs = {"states": outputs.hidden_states[-2].detach(), "attention_mask": mask}
    features = (outputs.last_hidden_state * mask[..., None]).sum(1).detach()
    module = banking77_adapters.private_adapter(banking77_adapters.LastBlock(encoder, inputs), kind, 1.0, 100)
    torch.testing.assert_close(module.model.eval()(**inputs), NamedHead(features)(features), atol=1e-4, rtol=0)
