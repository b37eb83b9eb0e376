"""Adapters, and checkpoints that hold the trained weights alone."""

from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from lightning.pytorch import Callback
from torch import nn

from lightning_robust import CAR, ERM, LDAM, SAM
from lightning_robust.cli import main
from lightning_robust.models import BiasOnly, LoRA, build_model, find_head, forward_with_features
from lightning_robust.models._adapters import merge_adapters, without_adapters
from tests.contract.cases import METHODS, build
from tests.hugging_face import tiny
from tests.support import flat_weights, loader, network, quiet_trainer


def fit(module, data=None, **options):
    trainer = quiet_trainer(**options)
    trainer.fit(module, data or loader(32))
    return trainer


def trainable(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


def randomised(model):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.1)
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_every_method_trains_the_adapter_and_leaves_the_base(name):
    model = network()
    base, before = model[1].weight, model[1].weight.clone()
    fit(build(name, model, adapter=LoRA(rank=2)), loader(64), max_steps=4)
    assert torch.equal(base, before) and model[1].lora_B.default.weight.any()


def test_lora_adds_its_scaled_product_to_the_weight():
    model, inputs = randomised(LoRA(rank=2, alpha=6).apply(network())), torch.rand(5, 16)
    plain, layer = network(), model[1]
    with without_adapters(model):
        assert torch.equal(model(inputs), plain(inputs))
    assert trainable(model) == {"1.lora_A.default.weight", "1.lora_B.default.weight", "5.weight", "5.bias"}
    plain[1].weight.data += 3 * layer.lora_B.default.weight @ layer.lora_A.default.weight
    torch.testing.assert_close(model(inputs), plain(inputs))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "eva02_tiny_patch14_224", "torch"])
def test_every_update_takes_part_and_merging_changes_no_output(name):
    torch.manual_seed(0)
    inputs, layer = torch.rand(2, 1, 8, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    own = nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(64, 3))
    model = randomised(LoRA().apply(own if name == "torch" else build_model(name, (1, 8, 8), 3)))
    model(inputs).sum().backward()
    assert all(weight.grad is not None for weight in model.parameters() if weight.requires_grad)
    with torch.no_grad():
        adapted = model(inputs)
        merge_adapters(model)
        torch.testing.assert_close(model(inputs), adapted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("own", [False, True])
def test_a_frozen_backbone_keeps_its_adapters_training(own):
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["1"]), network()) if own else network()
    fit(ERM(model, freeze_backbone=True, adapter=None if own else LoRA()))
    assert model[1].lora_B.default.weight.any() and torch.equal(model[1].weight, network()[1].weight)


def test_the_features_of_an_adapted_head_are_its_input():
    model = peft.get_peft_model(network(), peft.LoraConfig(r=2, target_modules=["5"]))
    assert find_head(model) is model.base_model.model[5]
    assert forward_with_features(model, torch.rand(4, 16))[1].shape == (4, 12)


def test_what_cannot_be_adapted_is_refused():
    with pytest.raises(ValueError, match=r"\['query'\] match no layer.*Use: 1"):
        LoRA(targets=["1", "query"]).apply(network())
    with pytest.raises(ValueError, match="other adapters"):
        LoRA(rank=4).apply(LoRA(rank=2).apply(network()))
    with pytest.raises(TypeError, match=r"models\.LoRA"):
        ERM(adapter="lora")
    with pytest.raises(ValueError, match="pretrained=True"):
        ERM("resnet18", checkpoint_weights="trained")


def test_a_further_method_goes_on_with_the_adapter_or_merges_it():
    fit(first := ERM(network(), adapter=LoRA(), learning_rate=0.1))
    assert trainable(SAM.from_module(first)) == trainable(first)
    merged, inputs = SAM.from_module(first, adapter=None), torch.rand(4, 16)
    assert trainable(merged.model) == trainable(network())
    torch.testing.assert_close(merged(inputs), first(inputs))


@pytest.mark.parametrize("method", [ERM, LDAM])
@pytest.mark.parametrize("options", [{"adapter": LoRA()}, {"adapter": BiasOnly()}, {"freeze_backbone": True}])
def test_a_small_checkpoint_needs_its_own_base(method, options):
    module = method(network(batch_norm=True), checkpoint_weights="trained", **options)
    fit(module).save_checkpoint("small.ckpt")
    assert not any(value.shape == (12, 16) for value in torch.load("small.ckpt")["state_dict"].values())
    loaded = method.load_from_checkpoint("small.ckpt", model=network(batch_norm=True))
    torch.testing.assert_close(loaded.state_dict(), module.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="base at hand has other weights"):
        method.load_from_checkpoint("small.ckpt", model=network(batch_norm=True, seed=1))


def test_a_frozen_weight_that_has_changed_is_stored():
    class Change(Callback):
        def on_train_end(self, trainer, module):
            module.model[1].weight.data += 1

    module = ERM(network(), freeze_backbone=True, checkpoint_weights="trained")
    fit(module, callbacks=[Change()]).save_checkpoint("small.ckpt")
    assert torch.equal(flat_weights(ERM.load_from_checkpoint("small.ckpt", model=network())), flat_weights(module))


@pytest.mark.slow
def test_a_small_checkpoint_of_a_named_model_resumes_and_refuses_a_changed_folder():
    name, data = tiny.saved("gpt", Path("base")), tiny.loader("gpt", "causal_lm")
    make = partial(SAM, name, pretrained=True, task="causal_lm", adapter=LoRA(), checkpoint_weights="trained")
    torch.manual_seed(0)
    fit(whole := make(), data, max_epochs=2)
    torch.manual_seed(0)
    fit(make(), data).save_checkpoint("small.ckpt")
    assert all("lora_" in key for key in torch.load("small.ckpt")["state_dict"])
    quiet_trainer(max_epochs=2).fit(resumed := make(), data, ckpt_path="small.ckpt")
    assert torch.equal(flat_weights(resumed), flat_weights(whole))
    tiny.saved("gpt", Path("base"), seed=1)
    with pytest.raises(ValueError, match="on top of hf:base"):
        SAM.load_from_checkpoint("small.ckpt")


@pytest.mark.slow
def test_sam_steps_alike_with_activation_checkpointing(named):
    weights = []
    for recomputes in (False, True):
        torch.manual_seed(0)
        options = {"activation_checkpointing": recomputes, "hidden_dropout_prob": 0.1}
        sgd = partial(torch.optim.SGD, lr=0.5)
        module = SAM(named("bert"), rho=1, pretrained=True, adapter=LoRA(), model_options=options, optimizer=sgd)
        fit(module, tiny.loader("bert"))
        assert module.model.backbone.is_activation_checkpointing == recomputes
        weights.append(flat_weights(module))
    torch.testing.assert_close(*weights)


@pytest.mark.slow
def test_a_config_alone_trains_an_adapter_on_texts_and_exports_it(named):
    rows = (f"{text} {'a ' * index},{int('good' in text)}" for index in range(5) for text in tiny.TEXTS)
    Path("rows.csv").write_text("\n".join(["text,y", *rows]))
    Path("run.yaml").write_text(f"""
model:
  class_path: SAM
  init_args:
    model: {named("bert")}
    pretrained: true
    adapter: {{class_path: LoRA, init_args: {{rank: 2}}}}
    checkpoint_weights: trained
data:
  class_path: SourceDataModule
  init_args:
    source: {{class_path: Table, init_args: {{path: rows.csv, text: text, target: "y"}}}}
trainer: {{max_epochs: 1, accelerator: cpu}}
""")
    assert main(["fit", "--config", "run.yaml"]) == 0
    path = next(Path().rglob("*.ckpt"))
    assert SAM.load_from_checkpoint(path).network_spec.adapter.rank == 2
    assert not any("embeddings" in key for key in torch.load(path)["state_dict"])
    assert main(["export", "--ckpt_path", str(path), "--output_dir", "out", "--onnx", "false"]) == 0
    assert Path("out/tokenizer.json").exists()


def test_a_cosine_head_starts_beside_an_adapter_and_loads_without_its_base(named):
    options = {"pretrained": True, "adapter": LoRA(), "checkpoint_weights": "trained", "cosine_head": True}
    module, trainer = CAR(named("bert"), **options), quiet_trainer()
    trainer.fit(module, tiny.loader("bert"))
    trainer.save_checkpoint("cosine.ckpt")
    loaded = CAR.load_from_checkpoint("cosine.ckpt").eval()
    assert loaded.has_class_means and loaded.model.get_classifier().scale == 25
    torch.testing.assert_close(loaded(tiny.TEXTS), module.eval()(tiny.TEXTS))
