"""What a statement says about its data, and which run it belongs to."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_robust import DPSGD, ERM, audit
from lightning_robust.data import ShiftedDataModule, SourceDataModule
from lightning_robust.data.sources import Split, Table
from lightning_robust.privacy import PrivateStep
from lightning_robust.reports import export
from tests.privacy.fits import fit, numbered, private
from tests.support import network, quiet_trainer

SPLIT = Split(*numbered(12).dataset.tensors[:2])


def caveats_of(dataset):
    return " ".join(PrivateStep(network(), DataLoader(dataset, 4), noise_multiplier=1).privacy_statement()["caveats"])


def test_a_table_that_lists_each_image_thrice_is_stated_in_every_checkpoint():
    for index in range(10):
        Image.new("L", (4, 4), index).save(f"{index}.png")
    Path("t.csv").write_text("file,y\n" + "".join(f"{index}.png,{index % 2}\n" * 3 for index in range(10)))
    data = SourceDataModule(Table("t.csv", target="y", image="file", size=4), val_fraction=0)
    with pytest.warns(UserWarning, match="same file.*k is up to 3"):
        trainer = fit(module := private("linear"), data).trainer
    trainer.save_checkpoint("a.ckpt", weights_only=True)
    statement = DPSGD.load_from_checkpoint("a.ckpt").privacy_statement()
    assert statement == module.privacy_statement()
    (caveat,) = statement["caveats"]
    assert "same file" in caveat
    assert caveat in statement["not_covered"]


def test_repeated_units_and_names_count_only_among_the_records_trained_on():
    people = replace(SPLIT, units=torch.arange(12) // 4)
    with pytest.warns(UserWarning, match="same unit.*k is up to 4"):
        assert "same unit" in caveats_of(people)
    with pytest.warns(UserWarning, match="k is up to 2"):
        assert "same unit" in caveats_of(people.select(torch.tensor([0, 4])) + people.select(torch.tensor([5])))
    assert not caveats_of(Subset(people, [0, 4, 8]))
    named = replace(SPLIT, names=["./a.png", *"bcdefghijk", "a.png"])
    with pytest.warns(UserWarning, match="same file"):
        assert "same file" in caveats_of(named)
    assert not caveats_of(named.select(torch.arange(1, 12)))


@pytest.mark.parametrize("twice", [SPLIT.select(torch.tensor([0, 1, 1])), SPLIT + SPLIT.transformed(torch.neg)])
def test_a_split_that_holds_one_sample_twice_is_refused(twice):
    with pytest.raises(ValueError, match="lists a record twice"):
        caveats_of(twice)


def telling_table(**options):
    """One person, in four rows, has a kind and an award that nobody else has."""
    rows = [f"p{index},{index % 7},0,{'ab'[index % 3 % 2]},{index % 2}\n" for index in range(40)]
    Path("public.csv").write_text("who,x,award,kind,y\n" + "".join(rows))
    Path("t.csv").write_text("who,x,award,kind,y\n" + "".join(rows) + "me,3,4400,unheard-of,1\n" * 4)
    source = Table("t.csv", target="y", unit="who", **options)
    return SourceDataModule(source, val_fraction=0, test_fraction=0)


@pytest.mark.parametrize("fit_on", [None, "public.csv"])
@pytest.mark.parametrize("loader_alone", [False, True])
def test_encoders_from_private_rows_are_stated_and_spell_out_nobodys_values(fit_on, loader_alone, recwarn):
    (data := telling_table(fit_on=fit_on)).setup()
    module = private(nn.Linear(data.input_shape[0], 2))
    fit(module, data.train_dataloader() if loader_alone else data).trainer.save_checkpoint("a.ckpt")
    described = export(module, datamodule=data, onnx=False)["model.json"].read_text()
    assert b"unheard-of" not in Path("a.ckpt").read_bytes() and "unheard-of" not in described
    _, award, kind = json.loads(described)["input"]["columns"]
    assert (award["mean"], award["scale"], kind["categories"][:2]) == (0, 1, ["a", "b"])
    # Training saw the rows as the stored encoders make them.
    assert data.train_set[43][0][1:].tolist() == [4400, 0, 0] + [0] * (fit_on is None)
    is_stated = any("encoders" in caveat for caveat in module.privacy_statement()["caveats"])
    is_told = any("`fit_on`" in str(warning.message) for warning in recwarn)
    assert is_stated == is_told == (fit_on is None)


def test_a_plain_model_after_a_private_one_gets_every_category_and_serves_as_its_baseline():
    data = telling_table(ignore=["award"], test_where="x = 5")
    fit(module := private("linear"), data)
    quiet_trainer().fit(plain := ERM("linear"), data)
    assert "kind = unheard-of" in data.source.feature_names
    report = audit(module, data, baseline=plain, corruptions=[], attack_budgets=[], verbose=False)
    (logged,) = quiet_trainer().test(module, data, verbose=False)
    assert report.figures["summary"]["accuracy"]["value"] == pytest.approx(logged["test/accuracy"])


def test_a_private_model_with_withheld_values_still_knows_its_table():
    telling_table()
    data = SourceDataModule(Table("t.csv", target="y", ignore=["who"]), test_fraction=0.5)
    Path("t.csv").write_text(Path("public.csv").read_text() + "me,3,4400,c,1\nyou,2,17,d,0\n")
    fit(private("linear"), data).trainer.save_checkpoint("a.ckpt")
    again = SourceDataModule(Table("t.csv", target="y", ignore=["who"]), test_fraction=0.5)
    quiet_trainer().test(DPSGD.load_from_checkpoint("a.ckpt"), again, verbose=False)
    assert any("withheld" in column for column in again.source.state_dict()["encodings"])
    assert again.test_set.rows.tolist() == data.test_set.rows.tolist()


def test_epsilon_does_not_start_again_in_silence_on_privately_trained_weights():
    fit(first := private())
    fit(second := private(first))
    fit(third := private(nn.Sequential(second)))
    assert (second.ledger.steps, third.ledger.steps) == (16, 24)
    with pytest.warns(UserWarning, match="from_module"):
        fit(private(first.model))


def test_overlapping_runs_each_keep_one_statement_that_names_their_checkpoint():
    class OtherRun(Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                fit(private(noise_multiplier=0.8)).trainer.save_checkpoint(f"{trainer.current_epoch}.ckpt")

    fit(module := private(noise_multiplier=5.0), max_epochs=3, callbacks=[OtherRun()]).trainer.save_checkpoint("0.ckpt")
    files = [json.loads(path.read_text()) for path in Path().glob("privacy_statement*.json")]
    held = [torch.load(path)["lightning_robust"]["privacy_statement"] for path in Path().glob("*.ckpt")]
    assert len(files) == len(list(Path().iterdir())) - 3 == 3
    assert {file["run"]: file for file in files} == {statement["run"]: statement for statement in held}
    assert json.loads(Path("privacy_statement.json").read_text()) == module.privacy_statement()


@pytest.mark.parametrize("text", ['{"format_version": 1, "epsilon": 0.1}', "my notes", "[]"])
def test_an_older_or_foreign_file_is_kept(text):
    Path("privacy_statement.json").write_text(text)
    fit(private())
    assert Path("privacy_statement-v1.json").read_text() == text


def test_units_are_known_through_two_joined_domains():
    for name in ("here", "there"):
        Path(f"{name}.csv").write_text("x,who,y\n" + "".join(f"{row},{row // 3},{row // 3 % 2}\n" for row in range(60)))
    here, there = (Table(f"{name}.csv", target="y", unit="who") for name in ("here", "there"))
    with pytest.warns(UserWarning, match="same unit.*k is up to 3"):
        fit(private("linear"), ShiftedDataModule(here, shifted_source=there, train_on_shifted=True))
