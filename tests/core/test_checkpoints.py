from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD

from lightning_robust import DPSGD, ERM, LDAM, SAM, RobustModule
from lightning_robust.checkpoint import write_checkpoint
from lightning_robust.losses import BalancedSoftmaxLoss
from lightning_robust.protocols import is_private
from lightning_robust.schedules import StepDecay
from tests.support import flat_weights, loader, network, quiet_trainer


def saved(module, path="a.ckpt", **options):
    trainer = quiet_trainer()
    trainer.fit(module, loader())
    trainer.save_checkpoint(path, **options)
    return path


@pytest.mark.parametrize("weights_only", [False, True])
def test_the_librarys_own_objects_come_back_by_value(weights_only):
    module = SAM(
        "mlp",
        rho=0.2,
        criterion=BalancedSoftmaxLoss(torch.tensor([5, 3, 1])),
        optimizer=partial(SGD, lr=0.3, momentum=0.5),
        scheduler=partial(StepDecay, milestones=(0.5,)),
        model_options={"hidden": [7]},
    )
    loaded = SAM.load_from_checkpoint(saved(module, weights_only=weights_only))
    assert loaded.rho == loaded.hparams.rho == 0.2
    assert torch.equal(flat_weights(loaded), flat_weights(module))
    logits, target = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    assert torch.equal(loaded.criterion(logits, target), module.criterion(logits, target))
    assert loaded.configure_optimizers()["optimizer"].defaults["momentum"] == 0.5
    assert SAM.load_from_checkpoint("a.ckpt", rho=0.7).rho == 0.7


def test_a_network_must_be_passed_again():
    path = saved(module := ERM(network()))
    with pytest.raises(ValueError, match=r"`model` \(Sequential\).*model=\.\.\."):
        ERM.load_from_checkpoint(path)
    assert torch.equal(flat_weights(ERM.load_from_checkpoint(path, model=network(seed=5))), flat_weights(module))


def test_training_only_objects_are_needed_only_to_train():
    objects = {
        "optimizer": lambda weights: SGD(weights, 0.1),
        "criterion": nn.CrossEntropyLoss(torch.ones(3), reduction="none"),
    }
    loaded = ERM.load_from_checkpoint(saved(ERM("mlp", **objects)))
    assert quiet_trainer().test(loaded, loader(), verbose=False)[0]["test/accuracy"] > 0
    with pytest.raises(ValueError, match=r"`optimizer` \(function\)"):
        quiet_trainer().fit(loaded, loader())
    quiet_trainer().fit(ERM.load_from_checkpoint("a.ckpt", **objects), loader())


def test_a_subclass_is_rebuilt_from_its_own_arguments():
    class Wide(SAM):
        def __init__(self, width=4):
            super().__init__("mlp", rho=0.4, model_options={"hidden": [width]})

    assert Wide.load_from_checkpoint(saved(Wide(9))).model.head.in_features == 9
    with pytest.raises(ValueError, match="Load it with that class"):
        RobustModule.load_from_checkpoint("a.ckpt")


def test_a_state_dict_builds_a_fresh_module():
    saved(trained := ERM("mlp"))
    fresh = ERM("mlp")
    fresh.load_state_dict(trained.state_dict())
    assert torch.equal(flat_weights(fresh), flat_weights(trained))


def test_wrong_files_are_named():
    checkpoint = torch.load(saved(SAM("mlp")), weights_only=True)
    Path("cut.ckpt").write_bytes(Path("a.ckpt").read_bytes()[:500])
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save({**checkpoint, "lightning_robust": {"format_version": 99}}, "future.ckpt")
    checkpoint["hyper_parameters"]["model"] = {"class_path": "subprocess.Popen", "init_args": {"args": "true"}}
    torch.save(checkpoint, "calls.ckpt")
    expected = {"cut": "incomplete", "foreign": "not written by", "future": "Upgrade", "calls": "Pass it again"}
    for name, message in expected.items():
        with pytest.raises(ValueError, match=message):
            SAM.load_from_checkpoint(f"{name}.ckpt")
    with pytest.raises(FileNotFoundError, match="absent"):
        SAM.load_from_checkpoint("absent.ckpt")
    with pytest.raises(ValueError, match="written by SAM, not ERM"):
        ERM.load_from_checkpoint("a.ckpt")


def test_changed_weights_are_written_without_a_trainer():
    module = SAM.load_from_checkpoint(saved(SAM("mlp", rho=0.3)))
    module.model.head.bias.data += torch.tensor([0.0, 0.0, 50.0])
    write_checkpoint(module, "changed.ckpt")
    assert torch.equal(flat_weights(RobustModule.load_from_checkpoint("changed.ckpt")), flat_weights(module))
    (scores,) = quiet_trainer().test(SAM("mlp"), loader(), ckpt_path="changed.ckpt", verbose=False)
    assert scores["test/accuracy"] == pytest.approx(1 / 6)

    write_checkpoint(ERM(plain := network()).build({"class_names": "abc"}), "plain.ckpt")
    loaded = ERM.load_from_checkpoint("plain.ckpt", model=network(seed=1))
    assert torch.equal(flat_weights(loaded), flat_weights(plain))
    assert loaded.facts.class_names == ["a", "b", "c"]


@pytest.mark.parametrize(("first", "second"), [(ERM, LDAM), (LDAM, SAM), (partial(ERM, freeze_backbone=True), ERM)])
def test_a_method_starts_from_anothers_network_and_reloads_by_name(first, second):
    trained = RobustModule.load_from_checkpoint(saved(first("mlp", model_options={"hidden": [5]})))
    before, inputs = flat_weights(trained), torch.rand(4, 1, 4, 4)
    module = second.from_module(trained, learning_rate=0.01)
    assert torch.equal(module.model.head.weight, trained.model.head.weight)
    path = saved(module, "b.ckpt")
    assert torch.equal(flat_weights(trained), before)
    assert 0 < (module.model.hidden1[0].weight - trained.model.hidden1[0].weight).abs().max() < 0.1
    assert torch.equal(RobustModule.load_from_checkpoint(path)(inputs), module(inputs))
    fresh = second("mlp", model_options={"hidden": [5]})
    quiet_trainer().test(fresh, loader(), ckpt_path=path, verbose=False)
    assert torch.equal(fresh(inputs), module(inputs))


def test_spent_privacy_carries_over_to_private_methods_alone():
    trained = DPSGD.load_from_checkpoint(saved(DPSGD("linear", noise_multiplier=1.0)))
    write_checkpoint(DPSGD.from_module(trained, noise_multiplier=2.0), "b.ckpt")
    assert DPSGD.load_from_checkpoint("b.ckpt").epsilon == trained.epsilon > 0
    assert not is_private(ERM.from_module(trained))


@pytest.mark.parametrize("is_saved_compiled", [True, False])
def test_compiled_and_plain_networks_share_checkpoints(is_saved_compiled):
    def make(is_compiled, seed):
        model = network(batch_norm=True, seed=seed)
        return torch.compile(model, backend="eager") if is_compiled else model

    write_checkpoint(module := ERM(make(is_saved_compiled, 0)).build({}), "a.ckpt")
    loaded = ERM.load_from_checkpoint("a.ckpt", model=make(not is_saved_compiled, 1))
    assert torch.equal(flat_weights(loaded), flat_weights(module))
