"""FSDP2 on two CPU ranks, against one process that takes both ranks' samples as one batch."""

import copy
import importlib.util
import os
import pickle
import runpy
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_robust import CAR, DPO, ERM, PMH, SAM, FairSAM, GroupDRO, GroupSAM, RobustModule, audit
from lightning_robust.attacks import PGD
from lightning_robust.callbacks import AttackEvaluation
from lightning_robust.cli import main
from lightning_robust.methods._sharded_strategy import SHARDED_METHODS
from lightning_robust.models import BiasOnly, LoRA
from lightning_robust.nuisance import AttackEstimator, LowRankCovariance
from lightning_robust.penalties import MatchingPenalty, SimplexGeometryPenalty, StylePenalty
from tests.contract.cases import METHODS, build
from tests.support import blobs, flat_weights, loader, quiet_trainer, run_on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The model was trained")]

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
# A whole basis and no cap, since random probes and the cap are each rank's own.
NUISANCE = LowRankCovariance(torch.linspace(-0.3, 0.5, 16)[:, None])
MATCHING = {"covariance": NUISANCE, "probes": "all", "cap": None, "warmup": 0.0, "ramp": 0.0, "weight": 3.0}
HAS_HF = all(map(importlib.util.find_spec, ("transformers", "peft")))


def rank():
    return int(os.environ.get("RANK", 0))


class Block(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.inner, self.outer, self.recomputes = nn.Linear(12, 9), nn.Linear(9, 12), recomputes

    def branch(self, features):
        return self.outer(self.inner(features).tanh())

    def forward(self, features):
        recomputed = partial(checkpoint, self.branch, use_reentrant=False)
        return features + (recomputed if self.recomputes else self.branch)(features)


def blocks(outputs=3, *, recomputes=False):
    layers = Block(recomputes), Block(recomputes), nn.LayerNorm(12), nn.Linear(12, outputs)
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 12), *layers)


def dpo(**options):
    return DPO("hf:gpt", pretrained=True, **{"optimizer": SGD, "beta": 0.5, **options})


def small(method, outputs=3, recomputes=False, **options):
    return lambda: method(blocks(outputs, recomputes=recomputes), **{"optimizer": SGD, **options})


ACCUMULATING = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}
#: Each case's module, and the options of its Trainer.
CASES = {
    "ERM": (small(ERM), {}),
    "ERM, clipped by norm": (small(ERM), ACCUMULATING),
    "ERM, clipped by value": (small(ERM), {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}),
    "CAR": (small(CAR, weight=3.0), {}),
    "CAR, biases and a cosine head": (small(CAR, adapter=BiasOnly(), cosine_head=4.0), {}),
    "GroupDRO": (small(GroupDRO, step_size=1.0), {}),
    "PMH": (small(PMH, **MATCHING), {}),
    "PMH, inside a block": (small(PMH, **MATCHING, layers=["3.inner"]), {}),
    "SAM": (small(SAM, rho=0.3), {}),
    "SAM, recomputing": (small(SAM, recomputes=True, rho=0.3, perturb_every=2), {}),
    "FairSAM": (small(FairSAM, rho=0.3), {}),
    "FairSAM, regression": (small(FairSAM, 1, rho=0.3, task="regression"), ACCUMULATING),
    "GroupSAM": (small(GroupSAM, rho=0.3), ACCUMULATING),
    "GroupSAM, matching": (lambda: GroupSAM(blocks(), optimizer=SGD, penalties=[MatchingPenalty(**MATCHING)]), {}),
}
if HAS_HF:
    CASES |= {
        "SAM, LoRA": (small(SAM, rho=0.3, adapter=LoRA(rank=3)), ACCUMULATING),
        "DPO": (dpo, ACCUMULATING),
        "DPO, LoRA": (lambda: dpo(adapter=LoRA(rank=3), checkpoint_weights="trained"), {}),
        "DPO, style": (lambda: dpo(adapter=LoRA(rank=3), penalties=[StylePenalty(5.0, keep="states", cap=None)]), {}),
    }
#: These follow each rank's own batch in a penalty or in BatchNorm, so the oracle is DDP.
LIKE_DDP = {
    "BatchNorm": lambda: ERM(blocks().insert(3, nn.BatchNorm1d(12)), optimizer=SGD),
    "PMH, capped": small(PMH, warmup=0.0),
    "PMH, estimated": small(PMH, covariance=AttackEstimator(PGD(0.05, steps=2), rank=2), warmup=0.0),
}
COMMAND = """fit --model CAR --model.model mlp --data LongTailedDataModule --trainer.accelerator cpu --trainer.devices 2
    --trainer.strategy {"class_path":"ModelParallelStrategy"} --trainer.max_steps 2 --trainer.enable_progress_bar false
    --trainer.callbacks+ LongTailEvaluation --trainer.default_root_dir command"""
RESUMED = ["CAR, biases and a cosine head", "GroupDRO", "SAM", *(["DPO", "DPO, LoRA"] if HAS_HF else [])]


class Shares(Callback):
    """The parts of the weights, gradients and optimizer's state that this rank holds, and of a block out of turn."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        weights = list(module.parameters())
        state = [value for own in optimizer.state.values() for value in own.values()]
        for name, tensors in (("weights", weights), ("gradients", [w.grad for w in weights]), ("state", state)):
            if tensors := [tensor for tensor in tensors if tensor is not None]:
                held = sum(getattr(tensor, "to_local", tensor.detach)().numel() for tensor in tensors)
                self.found[name] = held / sum(tensor.numel() for tensor in tensors)

    def on_train_start(self, trainer, module):
        self.found, self._hook = {}, None
        if isinstance(network := module.model, nn.Sequential):
            self._hook = network[-1].register_forward_hook(
                lambda *_: self.found.update(block_is_freed=hasattr(network[2].outer.weight, "to_local"))
            )

    def on_train_end(self, trainer, module):
        if self._hook is not None:
            self._hook.remove()


def data_for(module, ranks):
    if isinstance(module, DPO):
        from tests.alignment import support

        rows = [*support.REWRITTEN, *support.REWRITTEN[:2]]
        sampler = DistributedSampler(rows, ranks, rank(), shuffle=False)
        return support.loader(rows, 4 // ranks, sampler=sampler)
    inputs, target, group = blobs(16).tensors
    dataset = TensorDataset(inputs, target.float() if module.task.name == "regression" else target, group)
    return DataLoader(dataset, 8 // ranks, sampler=DistributedSampler(dataset, ranks, rank(), shuffle=False))


def trainer_for(ranks, **options):
    strategy = ModelParallelStrategy() if ranks > 1 else "auto"
    return quiet_trainer(**{"max_epochs": 2, "devices": ranks, "strategy": strategy, **options})


def fit(make, ranks, *, ckpt_path=None, callbacks=(), **options):
    # Only rank 0's initial weights may count.
    torch.manual_seed(rank())
    module, shares = make(), Shares()
    trainer = trainer_for(ranks, callbacks=[shares, *callbacks], **options)
    trainer.fit(module, data_for(module, ranks), ckpt_path=ckpt_path)
    return {"state": dict(module.state_dict()), "shares": shares.found}


def train_all(ranks):
    results = {}
    for name, (make, options) in CASES.items():
        saver = ModelCheckpoint(f"{ranks}/{name}", "{epoch}", save_top_k=-1)
        results[name] = fit(make, ranks, callbacks=[saver], enable_checkpointing=True, **options)
    for name in RESUMED:
        make, options = CASES[name]
        results[name, "resumed"] = fit(make, ranks, ckpt_path=f"{ranks}/{name}/epoch=0.ckpt", **options)
    return results


def whole_life(ranks):
    """A named network with AdamW, validated under attack on an odd number of samples, fitted twice, then used."""
    torch.manual_seed(0)
    module = SAM("mlp", model_options={"hidden": [8]}, learning_rate=0.01)
    trainer = trainer_for(ranks, callbacks=[AttackEvaluation(PGD(0.2, steps=3))], num_sanity_val_steps=1)
    trainer.fit(module, data_for(module, ranks), loader(9, 4, seed=1))
    trainer.save_checkpoint(f"{ranks}/named.ckpt")
    scores = {key: value.item() for key, value in trainer.callback_metrics.items() if key.startswith("val/")}
    scores |= trainer.test(module, loader(9, 4, seed=2), verbose=False)[0]
    scores |= trainer_for(ranks).validate(
        SAM("mlp", model_options={"hidden": [8]}), loader(9, 4, seed=3), f"{ranks}/named.ckpt", False
    )[0]
    predictions = torch.cat(trainer_for(ranks).predict(module, loader(8)))
    trainer_for(ranks).fit(module, data_for(module, ranks))
    return {
        "scores": scores,
        "predictions": predictions,
        "weights": flat_weights(copy.deepcopy(module.model)),
        "pickled": pickle.dumps(module.model),
    }


def refusals():
    class Thaw(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.requires_grad_(True)

    skipping = blocks()
    skipping.layerdrop = 0.1
    messages = {}
    for expected, make, options in [
        ("WeightAveraging", small(ERM), {"callbacks": [WeightAveraging()]}),
        ("sync_batchnorm", small(ERM), {"sync_batchnorm": True}),
        ("second_order", small(FairSAM, sharpness="second_order"), {}),
        ("SimplexGeometryPenalty", small(ERM, penalties=[SimplexGeometryPenalty()]), {}),
        ("exact=True", small(PMH, exact=True), {}),
        ("LayerDrop", lambda: ERM(skipping), {}),
        ("tensor parallelism", small(ERM), {"strategy": ModelParallelStrategy(1, 2)}),
        ("unfrozen", small(ERM, freeze_backbone=True), {"callbacks": [Thaw()]}),
    ]:
        with pytest.raises(ValueError) as caught:
            fit(make, 2, **options)
        messages[expected] = str(caught.value)
    return messages


def on_two_ranks():
    results = train_all(2)
    for name, make in LIKE_DDP.items():
        results[name] = fit(make, 2), fit(make, 2, strategy="ddp")
    results["from one process"] = fit(CASES["GroupDRO"][0], 2, ckpt_path="1/GroupDRO/epoch=0.ckpt")
    results["bf16"] = fit(CASES["SAM"][0], 2, precision="bf16-mixed")
    assert main(COMMAND.split()) == 0
    return results | {"life": whole_life(2), "refusals": refusals()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("sharded"))
        if HAS_HF:
            from tests.hugging_face.tiny import saved

            saved("gpt", "gpt")
        alone = train_all(1) | {"life": whole_life(1)}
        return alone, run_on_ranks(on_two_ranks, timeout=900), folder


def test_every_method_that_is_let_through_has_a_case():
    assert {name.split(",")[0] for name in CASES} | {"DPO"} == set(SHARDED_METHODS)


@pytest.mark.parametrize("name", CASES)
def test_weights_and_state_equal_one_process(runs, name):
    alone, ranks, _ = runs
    for own in ranks:
        assert_close(own[name]["state"], alone[name]["state"], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", LIKE_DDP)
def test_what_follows_each_ranks_batch_equals_ddp(runs, name):
    sharded, replicated = runs[1][0][name]
    assert_close(sharded["state"], replicated["state"], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_each_rank_holds_its_share(runs, name):
    first, second = (own[name]["shares"] for own in runs[1])
    for part in ("weights", "gradients", "state"):
        assert first[part] + second[part] == pytest.approx(1) and 0.35 < first[part] < 0.65
    assert first.get("block_is_freed", True)


def test_perturbed_weights_are_cast_anew_under_autocast(runs):
    alone, (own, _), _ = runs
    error, effect = (
        sum((state[key] - value).square().sum() for key, value in alone["SAM"]["state"].items()).sqrt()
        for state in (own["bf16"]["state"], alone["ERM"]["state"])
    )
    assert error < 0.15 * effect


def test_resuming_is_exact_and_crosses_strategies(runs, monkeypatch):
    alone, ranks, folder = runs
    for own in ranks:
        for name in RESUMED:
            assert_close(own[name, "resumed"]["state"], own[name]["state"], atol=0, rtol=0)
    monkeypatch.chdir(folder)
    for crossed in (ranks[1]["from one process"], fit(CASES["GroupDRO"][0], 1, ckpt_path="2/GroupDRO/epoch=0.ckpt")):
        assert_close(crossed["state"], alone["GroupDRO"]["state"], atol=2e-5, rtol=1e-4)


def test_scores_equal_one_process_and_the_network_is_ordinary_afterwards(runs):
    alone, ranks, _ = runs
    for own in ranks:
        assert own["life"]["scores"] == pytest.approx(alone["life"]["scores"], abs=1e-4, nan_ok=True)
        assert_close(own["life"]["weights"], alone["life"]["weights"], atol=1e-4, rtol=1e-3)
        assert b"fsdp" not in own["life"]["pickled"].lower()
    assert sum(len(own["life"]["predictions"]) for own in ranks) == 8


def test_checkpoints_open_in_one_process(runs, monkeypatch):
    _, (own, _), folder = runs
    monkeypatch.chdir(folder)
    module = RobustModule.load_from_checkpoint("2/named.ckpt").eval()
    (scores,) = quiet_trainer().test(module, loader(9, 4, seed=2), verbose=False)
    assert scores["test/loss"] == pytest.approx(own["life"]["scores"]["test/loss"])
    report = audit(module, loader(9, 4, seed=2), "audit", checks="classes")
    assert report.summary["accuracy"]["value"] == pytest.approx(scores["test/accuracy"])
    assert main(["export", "--ckpt_path", "2/named.ckpt", "--output_dir", "exported", "--onnx", "false"]) == 0
    (saved,) = folder.glob("command/**/*.ckpt")
    assert main(["test", "--ckpt_path", str(saved)]) == 0
    inputs = blobs(4).tensors[0]
    assert_close(runpy.run_path("exported/network.py")["load"]()(inputs), module(inputs))
    if HAS_HF:
        assert all("lora" in key for key in torch.load("2/DPO, LoRA/epoch=1.ckpt")["state_dict"])
        assert_close(dict(DPO.load_from_checkpoint("2/DPO, LoRA/epoch=1.ckpt").state_dict()), own["DPO, LoRA"]["state"])


def test_settings_that_need_whole_weights_are_refused(runs):
    assert all(expected in message for expected, message in runs[1][0]["refusals"].items())


@pytest.mark.parametrize("name", sorted(METHODS.keys() - set(SHARDED_METHODS)))
def test_other_methods_are_refused(name):
    with pytest.raises(ValueError, match=rf"{name} does not support ModelParallelStrategy.*'ddp'"):
        quiet_trainer(strategy=ModelParallelStrategy()).fit(build(name, blocks()), loader())


def test_a_step_of_the_users_is_refused():
    class Own(ERM):
        def training_loss(self, batch):
            return self.objective(self.model, batch)

    with pytest.raises(ValueError, match="own `training_loss`"):
        quiet_trainer(strategy=ModelParallelStrategy()).fit(Own(), loader())
