"""Style-PMH for reward models and DPO, Style TDI, and RM-Bench's files."""

import json
from functools import partial
from itertools import combinations
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_robust import DPO, ERM, PMH, RobustModule
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import Preferences
from lightning_robust.metrics import StyleTDI
from lightning_robust.models import LoRA
from lightning_robust.nuisance import StyleEstimator
from lightning_robust.penalties import StylePenalty
from tests.alignment.support import REWRITTEN, ROWS, ids, loader, published, rewards
from tests.support import flat_weights, quiet_trainer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.nuisance.EigengapWarning", "ignore:The model was")
RESTYLED = [(row[0], *row[3:]) for row in REWRITTEN]


def added(module, batch):
    """What the penalties add to the loss."""
    batch, penalties = module.unpack_batch(batch), module.penalties
    total, module.penalties = module.training_loss(batch), nn.ModuleList()
    total, module.penalties = total - module.training_loss(batch), penalties
    return total


def last_states(language_model, rows):
    tokens = [torch.tensor([ids(f"{row[0]}{answer} [SEP]")]) for row in rows for answer in row[1:3]]
    return torch.stack([language_model.base_model(own).last_hidden_state[0, -1] for own in tokens])


@pytest.mark.parametrize("adapter", [None, LoRA])
@pytest.mark.parametrize("keep", ["margin", "states"])
def test_dpo_adds_how_far_rewrites_move_the_margin_or_the_states(named, keep, adapter):
    options = {"pretrained": True, "beta": 1.0, "learning_rate": 0.02, "adapter": adapter and adapter()}
    module = DPO(named("gpt"), penalties=[StylePenalty(2.0, keep=keep, cap=None)], **options)
    quiet_trainer().fit(module, loader(REWRITTEN))
    policy, reference = module.model.backbone, published(named("gpt"))
    if keep == "margin":
        before, after = (rewards(policy, reference, rows, 1.0).diff() for rows in (ROWS, RESTYLED))
    else:
        before, after = (F.normalize(last_states(policy, rows)) for rows in (ROWS, RESTYLED))
    expected, found = 2 * (after - before).square().sum(1).mean(), added(module, next(iter(loader(REWRITTEN, 6))))
    weight = [weight for weight in policy.parameters() if weight.requires_grad][3]
    assert expected > 1e-3
    assert_close(found, expected, atol=1e-5, rtol=1e-3)
    assert_close(*(torch.autograd.grad(value, weight) for value in (found, expected)), atol=1e-4, rtol=1e-2)


def styled(count, seed, *, style=1.0):
    """Feature 0 is quality, and feature 1 a style that favours the chosen answer. Rewrites swap the styles."""
    generator = torch.Generator().manual_seed(seed)
    pairs = 0.2 * torch.randn(count, 2, 4, generator=generator)
    pairs[:, 0, :2] += torch.tensor([1.0, 3 * style])
    rewrites = pairs.clone()
    rewrites[:, :, 1] = pairs[:, :, 1].flip(1)
    return {"inputs": pairs, "rewritten_inputs": rewrites}, torch.zeros(count, dtype=torch.long)


def batches(batch):
    inputs, target = batch
    return DataLoader([({key: own[row] for key, own in inputs.items()}, label) for row, label in enumerate(target)], 64)


def test_only_the_matched_arms_learn_to_prefer_a_plain_good_answer():
    def hard_accuracy(method, **options):
        model = nn.Linear(4, 1)
        nn.init.zeros_(model.weight)
        module = method(model, task="preference", optimizer=partial(SGD, lr=0.02), **options)
        quiet_trainer(max_epochs=25).fit(module, batches(styled(64, 0)))
        return (model(styled(200, 1, style=-1.0)[0]["inputs"]).diff(dim=1) < 0).float().mean()

    matching = {"covariance": StyleEstimator(rank=1), "broadcast": "independent", "weight": 1.0, "cap": None}
    assert hard_accuracy(ERM) < 0.1
    assert hard_accuracy(ERM, penalties=[StylePenalty(cap=None)]) > 0.9
    assert hard_accuracy(PMH, **matching) > 0.9
    assert hard_accuracy(ERM, penalties=[StylePenalty(cap=None, control="content")]) < 0.6
    assert hard_accuracy(PMH, **matching, control="wrong") < 0.6


def test_the_content_control_has_the_matched_value_and_the_gradient_of_content():
    model, batch = nn.Linear(4, 1), styled(5, 0)
    matched, control, limited = (
        added(ERM(model, task="preference", penalties=[StylePenalty(50.0, **options)]), batch)
        for options in ({"cap": None}, {"cap": None, "control": "content"}, {"cap": 1e-3})
    )
    margins = -model(batch[0]["inputs"]).diff(dim=1).flatten()
    content = sum((margins[row] - margins[row - 1]) ** 2 for row in range(5))
    assert_close(control, matched)
    assert_close(limited, 1e-3 * F.softplus(-margins).mean())
    gradients = (torch.autograd.grad(own, model.weight) for own in (control, content * (matched / content).detach()))
    assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_a_reward_model_is_penalised_by_its_heads_weights_along_the_style_covariance(named):
    options = {"covariance": StyleEstimator(rank=12), "inject_at": "pooled", "probes": "all", "cap": None, "warmup": 0}
    no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    module = PMH(named("gpt"), pretrained=True, task="preference", model_options=no_dropout, weight=2.0, **options)
    (trainer := quiet_trainer(max_steps=1)).fit(module, loader(REWRITTEN))
    rows = (last_states(published(named("gpt")), RESTYLED) - last_states(published(named("gpt")), ROWS)).detach()
    moment, batch = rows.T @ rows / len(rows), module.unpack_batch(next(iter(loader(REWRITTEN))))
    found = module.training_loss(batch) - module.task_loss(module.task.outputs(module, batch.inputs), batch)
    weight = module.model.head.weight[0]
    assert_close(found, 2 * weight @ moment @ weight, atol=1e-4, rtol=1e-3)
    trainer.save_checkpoint("a.ckpt")
    assert RobustModule.load_from_checkpoint("a.ckpt").covariance.trace() == pytest.approx(
        moment.trace().item(), rel=1e-3
    )


def test_rewrites_change_nothing_without_a_penalty(named):
    modules = [DPO(named("gpt"), pretrained=True, penalties=own) for own in ([], [StylePenalty(0.0)])]
    for module, rows in zip(modules, (ROWS, REWRITTEN), strict=True):
        quiet_trainer().fit(module, loader(rows))
    assert_close(*map(flat_weights, modules), rtol=0, atol=0)


def test_what_the_penalty_cannot_do_is_refused(named):
    for options, penalty, data, message in [
        ({}, StylePenalty(), loader(), "no rewrites"),
        ({"freeze_backbone": True}, StylePenalty(keep="states"), loader(REWRITTEN), "Nothing before the head"),
        ({}, StylePenalty(control="content"), loader(REWRITTEN, 1), "at least 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            quiet_trainer().fit(ERM(named("bert"), task="preference", penalties=[penalty], **options), data)


def test_style_tdi_is_the_ratio_of_mean_distances_over_any_batches():
    states, content = torch.randn(11, 5) * torch.rand(11, 1), torch.tensor([4, 9, 4, 2, 9, 4, 7, 2, 9, 2, 9])
    groups = [F.normalize(states)[content == label] for label in (2, 4, 9, 7)]

    def mean_distance(points):
        return torch.stack([(first - second).norm() for first, second in combinations(points, 2)]).mean()

    expected = sum(map(mean_distance, groups[:3])) / 3 / mean_distance([own.mean(0) for own in groups])
    metric = StyleTDI()
    for part in zip(states.split(4), content.split(4), strict=True):
        metric.update(*part)
    assert_close(metric.compute(), expected)
    for undefined in ((states, 0 * content), (states, torch.arange(11)), (torch.ones(11, 5), content)):
        assert StyleTDI()(*undefined).isnan()


def test_broken_json_names_its_line():
    Path("bench.json").write_text('[\n{"prompt": "a",,}]')
    with pytest.raises(ValueError, match=r"not valid JSON.*line 2"):
        Preferences("bench.json").load()


def test_rm_benchs_files_give_every_pair_of_styles():
    Path("bench").mkdir()
    for name, numbers in (("chat", range(12)), ("code", range(12, 20))):
        answers = [
            {kind: [f"{kind} {n} {style}" for style in "abc"] for kind in ("chosen", "rejected")} for n in numbers
        ]
        entries = [{"id": n, "prompt": f"why {n}", **own} for n, own in zip(numbers, answers, strict=True)]
        Path(f"bench/{name}.json").write_text(json.dumps(entries, indent=1))
    data = Preferences("bench", group="difficulty", rewrites=["chosen_rewrite", "rejected_rewrite"]).load()
    rows = {data.train[row][0]: data.group_names[data.train.groups[row]] for row in range(9)}
    assert len(data.train) == 180 and data.train.groups.bincount().tolist() == [60] * 3
    assert rows["why 0", "chosen 0 a", "rejected 0 c", "chosen 0 c", "rejected 0 a"] == "hard"
    assert rows["why 0", "chosen 0 c", "rejected 0 c", "chosen 0 a", "rejected 0 a"] == "same_style"
    assert rows["why 0", "chosen 0 b", "rejected 0 a", "chosen 0 a", "rejected 0 b"] == "easy"
    assert len(Preferences("bench", where="file == code").load().train) == 72

    def prompts(**options):
        (module := SourceDataModule(Preferences("bench", **options))).setup()
        return [{sample[0][0] for sample in split} for split in (module.train_set, module.val_set, module.test_set)]

    assert sum(map(len, prompts())) == 20 and prompts() == prompts(rewrites=["chosen_rewrite", "rejected_rewrite"])
    Path("talk.json").write_text(json.dumps([{"prompt": "a", "chosen": [{"role": "user"}], "rejected": ["b"]}]))
    with pytest.raises(ValueError, match=r"entry 1.*chat template"):
        Preferences("talk.json").load()
