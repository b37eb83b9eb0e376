"""What methods and attacks do under tasks other than the default, against values worked out another way."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import ERM, FairSAM, Reweighing
from lightning_robust.attacks import PGD
from lightning_robust.batch import Batch, unpack_batch, unpack_inputs
from lightning_robust.callbacks import AttackEvaluation
from lightning_robust.losses._last_layer import last_layer_gradient_norms, recording_layers
from lightning_robust.tasks import Binary, CausalLM, Multilabel, Preference, Segmentation
from lightning_robust.tasks._names import as_task
from tests.support import flat_weights, quiet_trainer
from tests.tasks.problems import NAMES, problem

INPUTS = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
GROUPS = (torch.arange(40) < 10).long()


def linear(outputs=1):
    torch.manual_seed(1)
    return nn.Linear(5, outputs)


@pytest.mark.parametrize("name", NAMES)
def test_fairsam_sees_each_samples_own_gradient_at_the_last_layer(name):
    data, task = problem(name), as_task(name)
    batch, last = task.unpack(next(iter(data.loader()))), list(data.network.children())[-1]
    with recording_layers(data.network) as calls:
        losses = task.losses(task.outputs(data.network, batch.inputs), batch.target)
    alone = (torch.autograd.grad(loss, list(last.parameters()), retain_graph=True) for loss in losses)
    expected = torch.stack([torch.cat([part.flatten() for part in gradient]).norm() for gradient in alone])
    assert_close(last_layer_gradient_norms(losses, calls), expected)

    module = FairSAM(data.network, task=name, sharpness="second_order")
    quiet_trainer(max_steps=1).fit(module, data.loader())
    assert not torch.equal(flat_weights(module.model), flat_weights(problem(name).network))


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (Reweighing, lambda errors: (errors[:10].square().mean() + errors[10:].square().mean()) / 2),
        (partial(ERM, criterion=nn.L1Loss(reduction="none")), lambda errors: errors.abs().mean()),
    ],
)
def test_a_regression_step(make, loss):
    model, target = linear(), INPUTS.sum(1)
    expected = model.weight - 0.1 * torch.autograd.grad(loss(model(INPUTS)[:, 0] - target), model.weight)[0]
    module = make(model, task="regression", optimizer=partial(SGD, lr=0.1))
    quiet_trainer(max_steps=1).fit(module, DataLoader(TensorDataset(INPUTS, target, GROUPS), 40))
    assert_close(model.weight, expected)


def attacked(model, task, target, inputs=INPUTS, **options):
    trainer = quiet_trainer(callbacks=[AttackEvaluation(PGD(0.2, bounds=None), **options)])
    data = DataLoader(list(zip(inputs, target, GROUPS, strict=True)), 16)
    return trainer.test(ERM(model, task=task), data, verbose=False)[0]


def test_the_attack_finds_the_exact_worst_case_of_a_linear_regression():
    model = linear()
    target = model(INPUTS)[:, 0].detach() + 0.05 * INPUTS[:, 0]
    worst = 0.05 * INPUTS[:, 0].abs() + 0.2 * model.weight.abs().sum().item()
    logged = attacked(model, "regression", target)
    assert logged["test/robust_mae"] == pytest.approx(worst.mean().item(), rel=1e-4)
    assert logged["test/robust_worst_group_mae"] == pytest.approx(
        max(worst[:10].mean(), worst[10:].mean()).item(), rel=1e-4
    )
    one = attacked(model, "regression", target, max_samples=1)["test/robust_mae"]
    assert (worst - one).abs().min() < 1e-5


class Keywords(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_values, attention_mask):
        return self.model(input_values * attention_mask)


@pytest.mark.parametrize("task", ["binary", "multilabel", "segmentation", "mapping"])
def test_the_attack_finds_the_exact_robust_accuracy_of_a_linear_classifier(task):
    model, inputs = linear(), INPUTS
    logits = model(INPUTS)[:, 0].detach()
    target, holds = (logits > 0).long(), logits.abs() > 0.2 * model.weight.abs().sum()
    key, expected = "test/robust_accuracy", holds.float().mean().item()
    if task == "mapping":
        inputs = [{"input_values": row, "attention_mask": torch.ones(5)} for row in INPUTS]
        model, task = Keywords(model), "binary"
    elif task == "segmentation":
        key = "test/robust_worst_class_iou"
        expected = min((holds & (target == label)).sum() / (~holds | (target == label)).sum() for label in (0, 1))
        model = nn.Sequential(model, nn.ConstantPad1d((1, 0), 0.0), nn.Unflatten(1, (2, 1, 1)))
    shape = {"binary": (40,), "multilabel": (40, 1), "segmentation": (40, 1, 1)}[task]
    assert 0.1 < expected < 0.9
    assert attacked(model, task, target.view(shape), inputs)[key] == pytest.approx(float(expected))


def test_an_attack_without_a_gradient_says_so():
    model = linear()
    model.register_forward_pre_hook(lambda _, args: args[0].round())
    with pytest.warns(UserWarning, match="attack is blind"):
        attacked(model, "regression", INPUTS[:, 0])


@pytest.mark.parametrize("name", ["linear", "mlp", "cnn", "resnet10t"])
def test_a_named_network_segments(name):
    images = torch.rand(4, 3, 36, 44)
    data = DataLoader(TensorDataset(images, images.argmax(1).masked_fill(images[:, 0] < 0.1, 255)), 2)
    module, trainer = ERM(name, task="segmentation", freeze_backbone=True), quiet_trainer(max_steps=1)
    trainer.fit(module, data)
    trained = {name.split(".")[1] for name, weight in module.named_parameters() if weight.requires_grad}
    assert trained == {"decoder"}
    trainer.save_checkpoint("a.ckpt")
    logits = ERM.load_from_checkpoint("a.ckpt").eval()(images)
    assert logits.shape == (4, 3, 36, 44)
    assert torch.equal(torch.cat(trainer.predict(module, data)), logits.argmax(1))


def test_a_named_network_rewards_each_of_two_feature_vectors():
    pairs = torch.stack([INPUTS + 1, INPUTS.flip(0) - 1], 1)
    module, trainer = ERM("linear", task="preference", learning_rate=0.3), quiet_trainer(max_epochs=2)
    trainer.fit(module, DataLoader(pairs, 8))
    assert trainer.test(module, DataLoader(pairs, 8), verbose=False)[0]["test/accuracy"] > 0.95
    swapped = DataLoader(TensorDataset(pairs.flip(1), torch.ones(40)), 8)
    assert trainer.test(module, swapped, verbose=False)[0]["test/accuracy"] > 0.95


def test_small_logits_under_out_are_resized_to_the_image():
    small = torch.randn(2, 3, 2, 2)
    outputs = Segmentation().outputs(lambda _: {"out": small}, torch.rand(2, 3, 8, 8))
    assert_close(outputs, F.interpolate(small, (8, 8), mode="bilinear"))


def test_a_language_model_needs_no_labels_and_never_scores_padding():
    mask = torch.tensor([[1, 1, 1, 0], [0, 0, 1, 1]])
    batch = CausalLM().unpack({"input_ids": torch.ones(2, 4, dtype=torch.long), "attention_mask": mask})
    assert CausalLM().scores(torch.zeros(2, 4, 3), batch.target)["tokens"].tolist() == [2, 1]


def test_a_nan_output_is_never_right():
    nan, labels = torch.full((2, 2), torch.nan), torch.tensor([0, 1])
    assert Binary().summarise(Binary().scores(nan[:, :1], labels))["accuracy"] == 0
    assert Preference().scores(nan, labels)["accuracy"].sum() == 0
    figures = Multilabel().summarise(Multilabel().scores(nan, torch.eye(2)))
    assert (figures["accuracy"], figures["macro_f1"], figures["mean_average_precision"]) == (0, 0, 0.5)
    assert Segmentation().summarise(Segmentation().scores(nan.view(1, 2, 1, 2), labels.view(1, 1, 2)))["mean_iou"] == 0


def test_texts_and_mappings_are_unpacked_and_selected():
    labels, mask = torch.arange(3), torch.tensor([True, False, True])
    for raw in ([("a", "b", "c"), labels], {"text": ["a", "b", "c"], "label": labels}):
        assert unpack_batch(raw).select(mask).inputs == unpack_batch(raw).select(labels[::2]).inputs == ["a", "c"]
        assert unpack_inputs(raw) == unpack_inputs(["a", "b", "c"]) == ["a", "b", "c"]
    flat = unpack_batch({"input_ids": torch.eye(3), "attention_mask": torch.eye(3), "labels": labels, "group": labels})
    second = torch.eye(3)[1:2]
    assert_close(flat.select(slice(1, 2)), Batch({"input_ids": second, "attention_mask": second}, *[labels[1:2]] * 2))
