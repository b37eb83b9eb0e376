"""ε over resumes, repeated fits, budgets and searches."""

import csv
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_robust import DPSGD
from lightning_robust.cli import main
from lightning_robust.data import LongTailedDataModule
from lightning_robust.privacy import BoundedAdaptiveClipping, compute_epsilon, search_epsilon
from lightning_robust.privacy._search import RunCount
from lightning_robust.reports import private_search
from lightning_robust.schedules import CosineDecay
from tests.privacy.fits import drawn, fit, numbered, private, sgd
from tests.support import flat_weights, network, quiet_trainer


def saving(**options):
    return {"callbacks": [ModelCheckpoint(".", save_top_k=-1, **options)], "enable_checkpointing": True}


def test_epsilon_goes_on_through_a_resume_a_load_and_a_second_fit():
    first = private("mlp")
    watch = fit(first, max_epochs=3)
    watch.trainer.save_checkpoint("three.ckpt")
    watch.trainer.save_checkpoint("weights.ckpt", weights_only=True)
    assert first.epsilon == pytest.approx(4.68, abs=0.02)
    resumed, loaded = private("mlp"), DPSGD.load_from_checkpoint("weights.ckpt")
    assert loaded.clipping.bound == first.clipping.bound != 1
    bound = float(first.clipping.bound)
    watches = [fit(resumed, max_epochs=4, ckpt_path="three.ckpt"), fit(loaded), fit(first)]
    assert [module.epsilon for module in (resumed, loaded, first)] == pytest.approx([5.26] * 3, abs=0.02)
    assert abs(watches[0].bounds[0] / bound - 1) < 0.11
    assert len({str(drawn(each)[:8]) for each in (watch, *watches)}) == 4


def test_a_second_fit_with_another_rate_and_noise_composes():
    module = private()
    fit(module)
    module.noise_multiplier, before = 2.0, module.epsilon
    fit(module, numbered(64, 32))
    assert module.ledger.phases == [(0.125, 1.0, 8), (0.5, 2.0, 2)]
    assert module.epsilon > before


def test_going_back_to_a_checkpoint_takes_no_step_off_the_ledger():
    module = private()
    trainer = fit(module, max_epochs=2, **saving(filename="{step}", every_n_train_steps=3)).trainer
    trainer.test(module, numbered(), ckpt_path="step=3.ckpt", verbose=False)
    assert module.to(torch.bfloat16).ledger.steps == 16
    resumed = private()
    steps_after = len(fit(resumed, max_epochs=2, ckpt_path="step=3.ckpt").gradients)
    assert resumed.ledger.steps == 3 + steps_after == 16
    with pytest.raises(ValueError, match="ε is unknown"):
        private().load_state_dict({k: v for k, v in resumed.state_dict().items() if "ledger" not in k}, strict=False)


def test_weight_averaging_saves_the_true_ledger():
    module = private()
    fit(module, max_epochs=2, callbacks=[EMAWeightAveraging(decay=0.9)]).trainer.save_checkpoint("a.ckpt")
    assert DPSGD.load_from_checkpoint("a.ckpt", model=network()).ledger.steps == module.ledger.steps == 16


@pytest.mark.parametrize(
    "length", [{"max_epochs": 3}, {"max_steps": 13}, {"max_epochs": 3, "accumulate_grad_batches": 3}]
)
def test_a_target_is_met_just_from_below(length):
    module = private(target_epsilon=1.0, scheduler=CosineDecay)
    trainer = fit(module, **length).trainer
    assert 0.99 <= module.epsilon <= 1
    assert module.ledger.steps == trainer.global_step == trainer.estimated_stepping_batches


def test_a_target_holds_over_resumes_and_further_fits():
    whole = private(target_epsilon=1.0)
    fit(whole, max_epochs=3, **saving(filename="{epoch}"))
    same, longer, other_rate = (private(target_epsilon=1.0) for _ in range(3))
    fit(same, max_epochs=3, ckpt_path="epoch=0.ckpt")
    fit(longer, max_epochs=5, ckpt_path="epoch=0.ckpt")
    fit(other_rate, numbered(64, 16), max_epochs=3, ckpt_path="epoch=0.ckpt")
    assert same.ledger.phases == whole.ledger.phases
    assert (longer.ledger.steps, other_rate.ledger.steps) == (40, 16)
    assert all(0.97 <= module.epsilon <= 1 for module in (longer, other_rate))
    before = flat_weights(whole.model)
    with pytest.warns(UserWarning, match="is spent"):
        fit(whole)
    assert torch.equal(flat_weights(whole.model), before)


@pytest.mark.parametrize("max_epochs", [9, -1])
def test_training_stops_when_the_budget_is_spent(max_epochs):
    module = private(target_epsilon=4.0, noise_multiplier=1.0)
    with pytest.warns(UserWarning, match="is spent"):
        steps = fit(module, max_epochs=max_epochs).trainer.global_step
    assert module.epsilon <= 4 < compute_epsilon(sample_rate=1 / 8, noise_multiplier=1, steps=steps + 1, delta=1e-5)


def test_lengths_that_a_budget_cannot_cover_are_refused():
    with pytest.raises(ValueError, match="min_steps"):
        fit(private(target_epsilon=4.0, noise_multiplier=1.0), min_epochs=5, max_epochs=9)
    with pytest.raises(ValueError, match="Set `max_epochs` or `max_steps`"):
        fit(private(target_epsilon=4.0), max_epochs=-1)


def test_only_noisy_figures_are_logged_and_the_statement_is_saved():
    module, logger = private("linear"), CSVLogger("logs")
    trainer = quiet_trainer(logger=logger, log_every_n_steps=1, limit_val_batches=0)
    trainer.fit(module, data := LongTailedDataModule())
    trainer.save_checkpoint("a.ckpt")
    with Path(logger.log_dir, "metrics.csv").open() as file:
        assert set(csv.DictReader(file).fieldnames) == {"epoch", "step", "privacy/epsilon", "privacy/clip_bound"}
    record = torch.load("a.ckpt", weights_only=True)["lightning_robust"]
    assert not any("counts" in name for name in record["facts"])
    statement = json.loads(Path(logger.log_dir, "privacy_statement.json").read_text())
    assert statement == record["privacy_statement"] == module.privacy_statement()
    assert statement["guarantee_holds"]
    assert (statement["steps"], statement["sample_rate"]) == (trainer.global_step, 64 / len(data.train_set))


def test_the_statement_of_a_run_that_dies_covers_its_last_checkpoint():
    class Crash(Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 12:
                raise MemoryError

    checkpoints = ModelCheckpoint(".", every_n_train_steps=11)
    with pytest.raises(MemoryError):
        fit(private(), max_epochs=2, callbacks=[checkpoints, Crash()], enable_checkpointing=True)
    assert json.loads(Path("privacy_statement.json").read_text())["steps"] == 11


def test_a_cheaper_run_in_the_same_folder_keeps_the_higher_statement():
    costly, cheap = private(), private(noise_multiplier=5.0)
    for module in (costly, cheap):
        fit(module)
    stated = {path.name: json.loads(path.read_text())["epsilon"] for path in Path().glob("*.json")}
    assert stated == {"privacy_statement-v1.json": costly.epsilon, "privacy_statement.json": cheap.epsilon}


def test_the_command_line_tests_a_searchs_winner_from_its_checkpoint_alone(monkeypatch, capsys):
    monkeypatch.setattr(RunCount, "draw", lambda *_: 1)
    model = ["--model=DPSGD", "--model.model=linear", "--model.noise_multiplier=2", "--data=DemographicDataModule"]
    assert not main(["search", *model, '--candidates={"learning_rate": [0.1]}', '--trainer={"max_steps": 2}'])
    assert not main(["test", "--ckpt_path=runs/search/best.ckpt"])
    assert "test/worst_group_accuracy" in capsys.readouterr().out


def search(runs, monkeypatch, candidates, method=None, **options):
    monkeypatch.setattr(RunCount, "draw", lambda *_: runs)
    method = method or partial(DPSGD, "linear", noise_multiplier=2.0, optimizer=sgd)
    return private_search(
        method, LongTailedDataModule(batch_size=128), candidates, **{"trainer": {"max_steps": 8}, **options}
    )


def test_a_search_releases_the_best_run_with_the_total_epsilon(monkeypatch, capsys):
    shared = BoundedAdaptiveClipping()
    candidates = [{"learning_rate": 1.0, "clipping": shared}, {"learning_rate": 1.0, "noise_multiplier": 3.0}]
    scores = iter([0.0, 0.0, 0.2, float("nan"), 0.9, 0.5])
    monkeypatch.setattr(DPSGD, "on_validation_epoch_end", lambda self: self.log("val/own", next(scores)))
    options = {"monitor": "val/own", "output_dir": "out", "trainer": {"max_steps": 8, "limit_val_batches": 0}}
    result = search(4, monkeypatch, candidates, **options)
    rate = result.module.privacy_statement()["sample_rate"]
    assert result.score == pytest.approx(0.9)
    assert result.epsilon == pytest.approx(search_epsilon(sample_rate=rate, noise_multiplier=2, steps=8, delta=1e-5))
    assert shared.bound == 1
    assert capsys.readouterr() == ("", "")
    files = sorted(str(path) for path in Path().rglob("*.*"))
    assert files == [str(Path("out", name)) for name in ("best.ckpt", "privacy_statement.json", "search.json")]
    loaded = DPSGD.load_from_checkpoint("out/best.ckpt")
    assert loaded.epsilon == result.epsilon
    assert loaded.privacy_statement()["includes_search"]
    fit(loaded, LongTailedDataModule(), max_steps=2, limit_val_batches=0)
    assert loaded.epsilon > result.epsilon
    with pytest.raises(FileExistsError, match="spend ε again"):
        search(1, monkeypatch, candidates, **options)


def test_a_search_warns_of_held_out_validation_and_its_winner_takes_no_larger_target(monkeypatch):
    with pytest.warns(UserWarning, match="ε does not cover them"):
        result = search(1, monkeypatch, {"learning_rate": [0.1]}, output_dir="out")
    longer = DPSGD.load_from_checkpoint("out/best.ckpt", noise_multiplier=None, target_epsilon=3 * result.epsilon)
    with pytest.raises(ValueError, match="on top of a search"):
        fit(longer, LongTailedDataModule(), max_steps=2)


def test_a_search_that_draws_no_run_still_costs_its_epsilon(monkeypatch):
    result = search(0, monkeypatch, {"learning_rate": [0.1]}, distribution="poisson")
    assert result.module is None
    assert result.epsilon > 1


@pytest.mark.filterwarnings("ignore:`insecure_seed`")
@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ([], {}, "must be a list of dicts"),
        ([{}, {"noise_multiplier": 0}], {}, "no noise"),
        ([{"insecure_seed": 0}], {}, "independent runs"),
        ([{}, {"target_delta": 1e-6}], {}, "one δ"),
        ([{}], {"monitor": "val/nothing"}, "validation logs"),
        ([{}], {"trainer": {"logger": True}}, "losing runs"),
        ([{}], {"mean_runs": 1}, "mean_runs"),
    ],
)
def test_searches_that_cannot_be_accounted_are_refused(candidates, options, message, monkeypatch):
    with pytest.raises(ValueError, match=message):
        search(0, monkeypatch, candidates, **options)
