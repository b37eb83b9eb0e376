"""DPO against a token-by-token oracle and against trl, and its way from a config to an export."""

import json
import math
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from torch.nn import functional as F
from torch.optim import SGD
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_robust import DPO, ERM, RobustModule, audit
from lightning_robust.cli import main
from lightning_robust.models import BiasOnly, LoRA
from lightning_robust.reports import export
from tests.alignment.support import REWRITTEN, ROWS, loader, published, rewards, write
from tests.hugging_face import tiny
from tests.support import ROOT, flat_weights, quiet_trainer
from tests.tasks.problems import problem

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained")


def fitted(module, data=None, **options):
    quiet_trainer(**{"max_epochs": 2, **options}).fit(module, data or loader())
    return module


def predicted(module, data=None):
    return torch.cat(quiet_trainer().predict(module, data or loader()))


def loss_of(found):
    return -F.logsigmoid(found[:, 0] - found[:, 1]).mean()


@pytest.mark.parametrize("adapter", [None, LoRA, BiasOnly])
def test_rewards_are_log_ratios_against_the_network_as_it_was_given(named, adapter):
    module = DPO(named("gpt"), pretrained=True, beta=0.3, adapter=adapter and adapter(), learning_rate=0.02)
    trainer = quiet_trainer(max_steps=1, log_every_n_steps=1)
    trainer.fit(module, loader())
    # The published network has dropout, which would move the first loss.
    assert trainer.callback_metrics["train/loss"].item() == pytest.approx(math.log(2))
    expected = rewards(fitted(module).model.backbone.eval(), published(named("gpt")), ROWS, 0.3)
    assert expected.abs().min() > 1e-3 and (module.reference is None) == (adapter is LoRA)
    assert_close(predicted(module), expected, atol=1e-5, rtol=1e-4)
    (logged,) = trainer.test(module, loader(), verbose=False)
    assert logged["test/loss"] == pytest.approx(loss_of(expected).item(), rel=1e-4)


def test_steps_follow_the_gradient_of_the_formula(named):
    policy, reference = published(named("gpt")), published(named("gpt"))
    optimizer = SGD(policy.parameters(), lr=0.2)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(rewards(policy, reference, ROWS, 0.3)).backward()
        optimizer.step()
    module = DPO(named("gpt"), pretrained=True, beta=0.3, optimizer=partial(SGD, lr=0.2))
    assert_close(flat_weights(fitted(module, loader(batch_size=6)).model), flat_weights(policy))


@pytest.mark.slow
def test_the_loss_and_its_gradient_are_trls(named):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    module = fitted(DPO(named("gpt"), pretrained=True, beta=0.3, learning_rate=0.01)).train()
    policy, words = published(named("gpt")), tiny.tokenizer(decoder=True)
    policy.load_state_dict(module.model.backbone.state_dict())
    words.pad_token = "[PAD]"
    peer = trl.DPOTrainer(
        policy,
        published(named("gpt")),
        trl.DPOConfig("peer", beta=0.3, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to="none"),
        train_dataset=datasets.Dataset.from_list(
            [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in ROWS]
        ),
        processing_class=words,
    )
    theirs = peer.compute_loss(peer.model, peer.data_collator(list(peer.train_dataset)))
    ours = module.training_loss(module.unpack_batch(next(iter(loader(batch_size=6)))))
    assert ours < 0.6
    assert_close(ours, theirs)
    assert_close(
        *(torch.autograd.grad(*own) for own in [(ours, [*module.model.parameters()]), (theirs, [*policy.parameters()])])
    )


@pytest.mark.parametrize("adapter", [None, LoRA])
def test_a_fine_tuned_model_becomes_the_reference_and_stays_it_after_loading(named, adapter):
    tuned = ERM(named("gpt"), pretrained=True, task="causal_lm", adapter=adapter and adapter(), learning_rate=0.02)
    fitted(tuned, tiny.loader("gpt", "causal_lm"))
    module, trainer = DPO.from_module(tuned, learning_rate=0.02), quiet_trainer()
    trainer.fit(module, loader())
    trainer.save_checkpoint("a.ckpt")
    expected = rewards(module.model.backbone.eval(), tuned.model.backbone.eval(), ROWS, 0.1)
    assert_close(predicted(RobustModule.load_from_checkpoint("a.ckpt")), expected, atol=1e-5, rtol=1e-4)


def test_a_network_of_your_own_takes_tokens_with_or_without_labels(named):
    by_name = fitted(DPO(named("gpt"), pretrained=True, optimizer=partial(SGD, lr=0.2)))
    batches = [dict(by_name.unpack_batch(batch).inputs) for batch in loader()]
    unlabelled = [{key: own for key, own in batch.items() if key != "labels"} for batch in batches]
    for data in (unlabelled, batches):
        own = fitted(DPO(published(named("gpt")).train(), optimizer=partial(SGD, lr=0.2)), DataLoader(data, None))
        assert_close(flat_weights(own.model), flat_weights(by_name.model))
    assert_close(predicted(own, DataLoader(batches, None)), predicted(by_name))


def test_the_audit_scores_the_rewards_and_the_export_is_the_language_model(named):
    module = fitted(DPO(named("gpt"), pretrained=True, learning_rate=0.02))
    mixed = [*ROWS[:4], *((prompt, worse, better) for prompt, better, worse in ROWS[4:])]
    assert audit(module, loader(mixed), output_dir="audit").summary["accuracy"]["value"] == pytest.approx(4 / 6)
    files, tokens = export(module, "out", onnx=False), torch.tensor([[4, 5, 6]])
    assert json.loads(files["model.json"].read_text())["task"] == "causal_lm"
    assert torch.load(files["weights.pt"]).keys() == module.model.state_dict().keys()
    logits = torch.export.load(files["model.pt2"]).module()(tokens, torch.ones_like(tokens))
    assert_close(logits, module.model.backbone(tokens).logits, atol=1e-4, rtol=1e-4)


def test_the_papers_config_trains_and_tests_with_a_stand_in(named, capsys):
    config = yaml.safe_load((ROOT / "configs/papers/style_pmh/dpo_7b.yaml").read_text())
    config["model"]["init_args"]["model"] = named("gpt")
    config["model"]["init_args"]["model_options"]["max_length"] = 24
    config["trainer"] |= {"accelerator": "cpu", "devices": 1, "enable_progress_bar": False}
    Path("small.yaml").write_text(yaml.safe_dump(config))
    write("data/style_pairs/train.jsonl", REWRITTEN[:4])
    write("data/style_pairs/test.jsonl", REWRITTEN[4:])
    assert main(["fit", "-c", "small.yaml"]) == 0
    state = torch.load(path := next(Path().rglob("*.ckpt")))["state_dict"]
    assert all("lora" in key for key in state) and all(state[key].any() for key in state)
    assert main(["test", "--ckpt_path", str(path)]) == 0
    assert "test/accuracy" in capsys.readouterr().out


def test_what_cannot_work_is_refused(named):
    pairs, thawed = problem("preference"), fitted(DPO(named("gpt"), pretrained=True, adapter=LoRA()))
    for module, data, message in [
        (DPO(), None, "trains a language model, and 'auto' is none"),
        (DPO(named("bert")), None, "left-to-right"),
        (DPO(published(named("gpt")).train()), None, "DPO reads tokens"),
        (DPO(pairs.network), pairs.loader(), "For a reward model"),
        (ERM(deepcopy(thawed.model), task=thawed.task), None, "Use DPO"),
        (deepcopy(thawed).requires_grad_(True), None, "unfrozen"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted(module, data)
    with pytest.raises(ValueError, match="weights would be lost"):
        ERM.from_module(thawed)
    assert_close(flat_weights(ERM.from_module(thawed, task="causal_lm")), flat_weights(thawed))
    with pytest.raises(ValueError, match="beta"):
        DPO(named("gpt"), beta=0)
