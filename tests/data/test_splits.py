"""Nothing that a model was trained on is scored. Each row carries an id that the library never sees as a feature."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule
from opacus.optimizers import DPOptimizer
from PIL import Image
from torch import nn

from lightning_robust import DPSGD, ERM, audit
from lightning_robust.cli import main
from lightning_robust.data import LongTailedDataModule, ShiftedDataModule, SourceDataModule
from lightning_robust.data.sources import ImageFolder, Table
from lightning_robust.reports import export
from tests.data.files import noise, ready, save_image
from tests.support import quiet_trainer

FEATURES = [f"f{column}" for column in range(8)]


def rows(count=300, *, start=0, categorical=False):
    random = np.random.default_rng(start)
    values = random.choice(["p", "q"], (count, 8)) if categorical else random.normal(size=(count, 8)).round(5)
    table = pd.DataFrame(values, columns=FEATURES)
    if categorical:
        table[FEATURES[4:]] = "p"
    ids = np.arange(start, start + count)
    others = {name: random.integers(size, size=count) for name, size in (("age", 60), ("site", 3), ("y", 2))}
    return table.assign(id=[f"r{number}" for number in ids], person=ids // 5, **others)


def source(table, path="t.csv", **options):
    (table if "unit" in options else table.drop(columns="person")).to_csv(path, index=False)
    return Table(path, target="y", name="id", features=FEATURES, **options)


def ids(split):
    return set(split.sample_names())


def fit(data, module=None, path="a.ckpt", **options):
    module, trainer = module or ERM("linear"), quiet_trainer(**{"max_steps": 1, **options})
    trainer.fit(module, data)
    trainer.save_checkpoint(path)
    return module


def private():
    return DPSGD("linear", noise_multiplier=1.0)


def score(data, path="a.ckpt", module=None):
    """The warnings of a test from the checkpoint."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        quiet_trainer().test(module or ERM("linear"), data, ckpt_path=path, verbose=False)
    return " ".join(str(w.message) for w in seen if w.category is UserWarning and "LeafSpec" not in str(w.message))


def edited(table):
    return table.assign(f0=table.f0 + (table.index % 3 == 0))


CHANGES = {
    "appended": lambda table: (pd.concat([table, rows(1, start=900)]), {}, {}),
    "sorted": lambda table: (table.sort_values("f1"), {}, {}),
    "first row deleted": lambda table: (table[1:], {}, {}),
    "filtered": lambda table: (table, {"where": "age >= 18"}, {}),
    "regrouped": lambda table: (table, {"group": "site"}, {}),
    "relabelled": lambda table: (table.assign(y=(table.y + (table.index % 7 == 0)) % 2), {}, {}),
    "edited and regrouped": lambda table: (edited(table), {"group": "site"}, {}),
    "rounded and appended": lambda table: (pd.concat([table.round(2), rows(1, start=900)]), {}, {}),
    "columns reordered": lambda table: (table[table.columns[::-1]].iloc[::-1], {}, {}),
    "seed": lambda table: (table, {}, {"seed": 5}),
    "fractions": lambda table: (table, {}, {"test_fraction": 0.5, "val_fraction": 0.3}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_sample_stays_on_its_side(change):
    fit(before := SourceDataModule(source(rows())))
    table, options, settings = CHANGES[change](rows())
    after = SourceDataModule(source(table, **options), **settings)
    assert "checkpoint's split is kept" in score(after)
    present = set(table.id[table.age >= 18] if "where" in options else table.id)
    assert ids(after.test_set) == ids(before.test_set) & present
    assert ids(after.val_set) == ids(before.val_set) & present


@pytest.mark.parametrize("categorical", [False, True])
def test_unchanged_data_is_divided_as_in_training_without_a_word(categorical):
    fit(before := LongTailedDataModule(source(rows(categorical=categorical), group="site")))
    after = SourceDataModule(source(rows(categorical=categorical), "moved.csv", group="site"))
    assert score(after) == ""
    assert after.test_set.sample_names() == before.test_set.sample_names() and len(after.test_set) == 60


@pytest.mark.parametrize(("count", "categorical"), [(12, False), (300, True)])
def test_rows_that_could_be_equal_by_chance_keep_their_side_too(count, categorical):
    def contents(split):
        return sorted((*inputs.tolist(), int(target)) for inputs, target in map(split.__getitem__, range(len(split))))

    table = rows(count, categorical=categorical)
    fit(before := SourceDataModule(source(table)))
    score(after := SourceDataModule(source(pd.concat([table, rows(1, start=900, categorical=categorical)])[::-1])))
    assert contents(after.test_set) == contents(before.test_set)


def test_random_labels_audit_at_chance_and_the_page_says_why():
    table = pd.concat([rows(400), rows(400, start=400)[FEATURES].add_prefix("g")], axis=1)

    def data(table):
        table.drop(columns=["id", "person"]).to_csv("t.csv", index=False)
        return SourceDataModule(Table("t.csv", target="y"), test_fraction=0.4)

    torch.manual_seed(0)
    model = fit(before := data(table), ERM(learning_rate=0.02), max_steps=120, max_epochs=-1, limit_val_batches=0)
    inputs, target = before.train_set.batch(torch.arange(len(before.train_set)))
    assert (model(inputs).argmax(1) == target).float().mean() > 0.9
    report = audit(model, data(table.sort_values("f0")), "a", checks=["classes"], verbose=False)
    assert report.summary["accuracy"]["low"] < 0.5 < report.summary["accuracy"]["high"]
    assert "split is kept" in " ".join(json.loads(Path("a/audit.json").read_text())["notes"])


def test_new_rows_are_shared_out_unless_they_may_be_edited_training_rows():
    fit(before := SourceDataModule(source(rows())))
    score(grown := SourceDataModule(source(pd.concat([rows(100, start=900), rows()]))))
    assert len(ids(grown.test_set) - ids(before.test_set)) == 20 and not ids(grown.test_set) & ids(before.train_set)
    assert "may be edited" in score(after := SourceDataModule(source(edited(rows()).sort_values("f1"))))
    assert ids(after.test_set) == {name for name in ids(before.test_set) if int(name[1:]) % 3}


def test_a_table_with_every_row_edited_and_moved_is_refused():
    fit(SourceDataModule(source(rows())))
    with pytest.raises(ValueError, match="edited versions of the training data"):
        score(SourceDataModule(source(rows().assign(f0=lambda table: table.f0 * 2 + 9).sort_values("f1"))))


def test_a_new_table_is_scored_whole_but_divided_for_further_training():
    module = fit(SourceDataModule(source(rows())))
    new = SourceDataModule(source(rows(200, start=900)))
    assert "has seen none" in score(new)
    assert len(new.test_set) == 200 and not len(new.train_set)
    assert quiet_trainer().validate(module, new, verbose=False)[0]["val/accuracy"] >= 0
    fit(new, module)
    assert len(new.test_set) == 40 and not ids(new.test_set) & ids(new.train_set)


@pytest.mark.parametrize("categorical", [False, True])
def test_a_test_fraction_of_one_scores_all_that_is_unseen(categorical):
    fit(before := SourceDataModule(source(rows(categorical=categorical))))
    new = rows(200, start=900, categorical=categorical)
    score(data := SourceDataModule(source(new), test_fraction=1))
    assert len(data.test_set) == 200
    score(data := SourceDataModule(source(pd.concat([rows(categorical=categorical), new])), test_fraction=1))
    assert ids(data.test_set) == ids(before.test_set) | set(new.id)
    with pytest.raises(ValueError, match="no training samples"):
        fit(SourceDataModule(source(new), test_fraction=1))


@pytest.mark.parametrize("keeps_old_rows", [False, True])
def test_a_new_row_of_a_person_who_was_trained_on_is_not_held_out(keeps_old_rows):
    fit(before := SourceDataModule(source(rows(), unit="person")))
    visits = rows(100, start=900).assign(person=np.arange(100))
    table = pd.concat([visits, rows()]) if keeps_old_rows else visits
    score(after := SourceDataModule(source(table, unit="person")))

    def people(split):
        return set(pd.concat([visits, rows()]).set_index("id").person[list(ids(split))])

    assert people(after.test_set) & set(range(60)) == people(before.test_set)
    second = SourceDataModule(source(rows(), unit="person"), test_source=source(visits, "u.csv", unit="person"))
    assert "same unit" in score(second)
    assert people(second.test_set) == people(before.test_set) | set(range(60, 100))


def test_a_unit_that_is_named_only_after_training_or_only_in_it_is_accounted_for():
    fit(SourceDataModule(source(rows())))
    with pytest.raises(ValueError, match="has seen others of their unit"):
        score(SourceDataModule(source(rows(), unit="person")))
    fit(before := SourceDataModule(source(rows(), unit="person")))
    score(after := SourceDataModule(source(pd.concat([rows(), rows(100, start=900)]))))
    assert ids(after.test_set) == ids(before.test_set)
    assert "same people may be in both" in score(SourceDataModule(source(rows(100, start=900))))


def test_a_resumed_fit_keeps_its_held_out_sets_and_remembers_deleted_rows():
    fit(first := SourceDataModule(source(rows())))
    second, trainer = SourceDataModule(source(rows()[100:].sort_values("f0")), seed=3), quiet_trainer(max_epochs=3)
    with pytest.warns(UserWarning, match="split is kept"):
        trainer.fit(ERM("linear"), second, ckpt_path="a.ckpt")
    assert ids(second.train_set) <= ids(first.train_set) and ids(second.val_set) <= ids(first.val_set)
    trainer.save_checkpoint("b.ckpt", weights_only=True)
    score(third := SourceDataModule(source(rows()), test_fraction=1), "b.ckpt")
    assert ids(third.test_set) == ids(first.test_set)


def test_a_new_module_gets_a_fresh_split_from_a_used_datamodule():
    fit(SourceDataModule(source(rows())))
    score(data := SourceDataModule(source(rows()), seed=4))
    fit(data)
    assert ids(data.val_set) == ids(ready(SourceDataModule(source(rows()), seed=4)).val_set)


class Plain(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 2)

    def forward(self, inputs):
        return self.layer(inputs)

    def training_step(self, batch):
        return self.layer(batch[0]).sum()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("route", ["any LightningModule", "its dataloader alone", "state dict", "from_module"])
def test_the_split_travels_with_the_weights(route):
    before = ready(SourceDataModule(source(rows())))
    module = fit(before.train_dataloader() if "loader" in route else before, Plain() if "any" in route else None)
    if route == "state dict":
        weights, module = module.state_dict(), fit(SourceDataModule(source(rows(start=900))), path="b.ckpt")
        module.load_state_dict(weights)
    module = {"any LightningModule": Plain, "from_module": lambda: ERM.from_module(module)}.get(route, lambda: module)()
    score(after := SourceDataModule(source(rows()[::-1])), "a.ckpt" if "any" in route else None, module)
    assert ids(after.test_set) == ids(before.test_set)


@pytest.mark.parametrize("kind", ["any LightningModule", "a wrapped method"])
def test_an_audit_finds_the_split_of_other_modules(kind):
    before = SourceDataModule(source(rows()))
    model = fit(before, Plain()) if "any" in kind else nn.Sequential(fit(before))
    audit(model, after := SourceDataModule(source(rows()[::-1])), "a", checks=["classes"], verbose=False)
    assert ids(after.test_set) == ids(before.test_set)


@pytest.mark.slow
def test_the_command_line_keeps_the_split():
    before = ready(SourceDataModule(source(rows())))
    table = {"class_path": "Table", "init_args": {"path": "t.csv", "target": "y", "name": "id", "features": FEATURES}}
    options = ["--data=SourceDataModule", f"--data.source={json.dumps(table)}", "--trainer.max_steps=1"]
    assert main(["fit", "--model=ERM", *options, "--trainer.accelerator=cpu"]) == 0
    source(rows().sort_values("f0"))
    assert main(["predict", f"--ckpt_path={next(Path().rglob('*.ckpt'))}", "--trainer.accelerator=cpu"]) == 0
    assert set(pd.read_csv("predictions.csv").iloc[:, 0]) == ids(before.test_set)


def test_two_models_are_compared_on_what_neither_has_seen():
    first, second = (SourceDataModule(source(rows(), fit_on="t.csv", group=group)) for group in (None, "site"))
    data = SourceDataModule(source(rows(), fit_on="t.csv"))
    audit(fit(first), data, "a", baseline=fit(second), checks=["classes"], verbose=False)
    assert ids(data.test_set) == ids(first.test_set) & ids(second.test_set) != ids(first.test_set)


def test_the_second_domain_keeps_its_split_too():
    def data(second):
        return ShiftedDataModule(source(rows()), shifted_source=source(second, "u.csv"), train_on_shifted=True)

    fit(before := data(rows(start=900)))
    score(after := data(rows(start=900).sort_values("f0")))
    assert ids(after.shifted_test_set) == ids(before.shifted_test_set)


# Images


def photos(root="p", count=30, start=0):
    for number in range(start, start + count):
        save_image(f"{root}/{'ab'[number % 2]}/{number}.png", noise(8, 8, 3, seed=number))
    return root


def pixels(split):
    return {split[index][0].numpy().tobytes() for index in range(len(split))}


@pytest.mark.parametrize("change", ["added", "deleted", "renamed", "moved", "given another class", "copied"])
def test_images_are_recognised_by_their_content(change):
    fit(before := SourceDataModule(ImageFolder(photos())))
    trained, tested = pixels(before.train_set) | pixels(before.val_set), pixels(before.test_set)
    victim = Path("p", before.train_set.sample_names()[0])
    if change == "added":
        photos(count=1, start=100)
    elif change == "deleted":
        victim.unlink()
    elif change == "given another class":
        victim.rename(f"p/b/{victim.name}")
    elif change == "copied":
        for number in range(20):
            shutil.copy(victim, f"p/a/copy {number}.png")
    for number, path in enumerate(sorted(Path("p").glob("*/*")) if change == "renamed" else []):
        path.rename(path.with_name(f"x{99 - number}.png"))
    score(after := SourceDataModule(ImageFolder(shutil.move("p", "q") if change == "moved" else "p")))
    assert pixels(after.test_set) == tested and not tested & trained


# The same samples on both sides


def test_copies_of_training_images_are_left_out_of_a_test_folder():
    photos("p/train"), photos("p/test", 10, start=26)
    with pytest.warns(UserWarning, match=r"4 of the 10 test samples.*left out"):
        data = ready(SourceDataModule(ImageFolder("p")))
    assert len(data.test_set) == 6 and not pixels(data.test_set) & pixels(data.train_set)
    with pytest.warns(UserWarning, match="too high"):
        assert len(ready(SourceDataModule(ImageFolder("p"), keep_overlap=True)).test_set) == 10


def test_a_folder_of_nothing_but_repeats_is_scored_with_a_warning():
    for label in range(2):
        Path(f"p/{label}").mkdir(parents=True)
        for number in range(10):
            Image.new("L", (8, 8), 100 * label).save(f"p/{label}/{number}.png")
    with pytest.warns(UserWarning, match="4 of the 4 test samples.*too high"):
        fit(data := SourceDataModule(ImageFolder("p")))
    assert len(data.test_set) == 4 and "too high" in score(SourceDataModule(ImageFolder("p")))


def test_a_set_that_the_user_both_validates_and_tests_on_is_kept_with_a_warning():
    photos("p/train"), photos("p/val", 10, start=100), photos("p/test", 10, start=100)
    with pytest.warns(UserWarning, match="10 of the 10 test samples.*validation samples too"):
        fit(data := SourceDataModule(ImageFolder("p")))
    assert len(data.test_set) == 10
    shutil.rmtree("p/val")
    with pytest.raises(ValueError, match="no test samples"):
        score(SourceDataModule(ImageFolder("p")))


def test_a_file_that_is_listed_in_two_spellings_is_on_one_side():
    files = sorted(Path(photos(count=60)).glob("*/*"))
    lines = [f"{start}{path},{path.parent.name}\n" for start in ("", "./") for path in files]
    Path("i.csv").write_text("file,y\n" + "".join(lines))
    with pytest.warns(UserWarning, match="left out"):
        data = ready(SourceDataModule(Table("i.csv", target="y", image="file", size=8), test_fraction=0.4))
    assert len(data.test_set) and not pixels(data.test_set) & pixels(data.train_set)


@pytest.mark.parametrize("categorical", [False, True])
def test_the_training_table_is_not_its_own_test_set(categorical):
    table = rows(categorical=categorical)
    with pytest.warns(UserWarning, match="300 of the 300"), pytest.raises(ValueError, match="no test samples"):
        ready(SourceDataModule(source(table, test_path="t.csv"))).test_dataloader()
    with pytest.warns(UserWarning, match="240 of the 300"):
        data = ready(SourceDataModule(source(table), test_source=source(table)))
    assert ids(data.test_set) == ids(ready(SourceDataModule(source(table))).test_set)


@pytest.mark.slow
def test_repeated_measurements_are_one_sample_and_equal_categories_are_not():
    with pytest.warns(UserWarning, match="left out"):
        data = ready(SourceDataModule(source(pd.concat([rows(), rows()]))))
    assert len(data.test_set) and not ids(data.test_set) & ids(data.train_set)
    with warnings.catch_warnings(action="error"):
        for width in (4, 10, 14):
            for seed in range(5):
                values = np.random.default_rng(seed).choice(["p", "q"], (500, width + 1))
                table = pd.DataFrame(values).rename(columns={0: "y"}).add_prefix("c")
                table[:400].to_csv("t.csv", index=False), table[400:].to_csv("u.csv", index=False)
                assert len(ready(SourceDataModule(Table("t.csv", target="cy", test_path="u.csv"))).test_set) == 100


# Checkpoints that list no samples


def test_a_private_checkpoint_is_the_same_whatever_the_records_are():
    rows(start=5000).to_csv("public.csv", index=False)
    stored = []
    for start in (0, 900):
        fit(SourceDataModule(source(rows(start=start).assign(y=rows().y), fit_on="public.csv")), private())
        checkpoint = torch.load("a.ckpt")
        metadata = checkpoint["state_dict"]._metadata[""]
        stored.append([checkpoint["lightning_robust"]["split"], checkpoint["SourceDataModule"], metadata["split"]])
    assert stored[0] == stored[1] and len(json.dumps(stored[0][0])) < 300


@pytest.mark.parametrize("change", ["appended", "sorted", "filtered", "regrouped", "seed", "fractions"])
def test_a_private_model_is_right_or_refuses(change):
    fit(before := SourceDataModule(source(rows())), private())
    table, options, settings = CHANGES[change](rows())
    after = SourceDataModule(source(table, **options), **settings)
    if settings:
        assert "these settings divide the data" in score(after, module=private())
        assert ids(after.test_set) == ids(before.test_set) and ids(after.val_set) == ids(before.val_set)
    else:
        with pytest.raises(ValueError, match="data has changed"):
            score(after, module=private())


def test_a_private_model_that_went_on_with_changed_data_has_no_held_out_set():
    module, changed = fit(SourceDataModule(source(rows())), private()), rows()[1:]
    with pytest.warns(UserWarning, match="nothing can be held out"):
        fit(SourceDataModule(source(changed)), module)
    with pytest.raises(ValueError, match="no test samples"):
        score(SourceDataModule(source(changed)), module=private())


def test_a_module_that_trains_with_opacus_saves_no_hashes():
    class WithOpacus(Plain):
        def training_step(self, batch):
            pass

        def configure_optimizers(self):
            self.automatic_optimization = False
            plain = super().configure_optimizers()
            return DPOptimizer(plain, noise_multiplier=1, max_grad_norm=1, expected_batch_size=64)

    fit(SourceDataModule(source(rows())), WithOpacus(), max_steps=-1)
    assert "split" not in torch.load("a.ckpt")["SourceDataModule"]


def test_a_private_model_says_what_it_cannot_check():
    fit(SourceDataModule(ImageFolder(photos()), batch_size=8), private())
    assert "if its order has changed" in score(SourceDataModule(ImageFolder("p")), module=private())
    whole = SourceDataModule(ImageFolder(photos("q", start=100)), test_fraction=1)
    assert "nothing checked" in score(whole, module=private()) and len(whole.test_set) == 30
    photos("r/train"), photos("r/test", start=100)
    fit(SourceDataModule(ImageFolder("r"), batch_size=8), private())
    with pytest.raises(ValueError, match="data has changed"):
        score(SourceDataModule(ImageFolder("r/train")), module=private())


def test_a_checkpoint_of_the_first_format_keeps_its_draw_and_warns_of_changes():
    fit(before := SourceDataModule(source(rows())))
    checkpoint = torch.load("a.ckpt")
    record, state = checkpoint["lightning_robust"], checkpoint["SourceDataModule"]
    del record["split"], state["split"], checkpoint["state_dict"]._metadata[""]["split"]
    record["format_version"] = record["source_state"]["format_version"] = state["format_version"] = 1
    torch.save(checkpoint, "a.ckpt")
    assert score(same := SourceDataModule(source(rows()))) == "" and ids(same.test_set) == ids(before.test_set)
    assert "may hold training samples" in score(SourceDataModule(source(rows().sort_values("f0"))))


@pytest.mark.slow
def test_the_record_is_small_and_stays_out_of_an_export():
    module = fit(data := SourceDataModule(source(rows(3000))))
    assert len(json.dumps(module.record.split)) < 13 * 3000
    export(module, "out", datamodule=data)
    start = module.record.split["source"]["samples"]["entries"][:40].encode()
    assert Path("a.ckpt").read_bytes().count(start) == 1
    assert not any(start in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def categories(count, shares, columns, seed):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.choice(list("pqrs"), (count, columns), p=shares)).add_prefix("c")
    return table.assign(y=random.integers(2, size=count))


@pytest.mark.parametrize("columns", [6, 10])
def test_a_test_table_of_common_categories_is_no_leak_but_copied_rows_are(columns):
    train = categories(2000, [0.55, 0.25, 0.1, 0.1], columns, 0)
    train.to_csv("train.csv", index=False)
    categories(500, [0.8, 0.1, 0.05, 0.05], columns, 1).to_csv("common.csv", index=False)
    train[:500].to_csv("copied.csv", index=False)
    assert len(ready(SourceDataModule(Table("train.csv", target="y", test_path="common.csv"))).test_set) == 500
    with pytest.warns(UserWarning, match="500 of the 500 test samples"):
        ready(SourceDataModule(Table("train.csv", target="y", test_path="copied.csv")))


def test_a_loader_of_a_table_that_was_divided_afresh_is_not_scored_in_silence():
    module = fit(SourceDataModule(source(rows())))
    same, changed = (ready(SourceDataModule(source(table))) for table in (rows(), rows().sort_values("f0")))
    assert ids(changed.test_set) & ids(same.train_set)
    assert "Pass the DataModule itself" in score(changed.test_dataloader())
    assert "divided afresh" in str(audit(module, changed.test_dataloader(), "a", checks="classes", verbose=False))
    assert score(same.test_dataloader()) == ""


@pytest.mark.filterwarnings("ignore:The data or its settings have changed")
@pytest.mark.parametrize("sites", [["east", "south", "west"], ["n", "s", "w"]])
def test_a_group_that_only_training_had_does_not_pass(sites):
    table = rows().assign(site=lambda table: np.array(sites)[table.site], old=lambda table: table.age > 30)
    module = fit(SourceDataModule(source(table, group="site")))

    def gate(table, group):
        options = {"checks": "groups", "thresholds": "worst_group_accuracy >= 0", "verbose": False}
        return audit(module, SourceDataModule(source(table, group=group)), "a", **options)

    report = gate(table[table.site != sites[0]], "site")
    assert not report.passed and f"{sites[0]}”" in report.figures["thresholds"][0]["objection"]
    assert gate(table, "site").passed and gate(table, "old").passed


@pytest.mark.parametrize("later", [rows(start=900), rows().query("site == 0")], ids=["another table", "a part"])
def test_further_training_on_other_data_keeps_the_first_test_set(later):
    module = fit(before := SourceDataModule(source(rows())))
    for _ in range(2):
        fit(SourceDataModule(source(later, "later.csv")), module)
    score(after := SourceDataModule(source(rows())))
    assert ids(after.test_set) == ids(before.test_set)


def test_a_test_row_is_not_scored_once_an_edited_version_has_been_trained_on():
    module = fit(SourceDataModule(source(rows())))
    fit(later := SourceDataModule(source(edited(rows()).sort_values("f1"))), module)
    score(after := SourceDataModule(source(rows())))
    assert ids(after.test_set) and not ids(after.test_set) & ids(later.train_set)


def test_a_new_folder_with_the_same_counts_names_the_way_to_score_it_all():
    fit(SourceDataModule(ImageFolder(photos())))
    assert "test_fraction=1" in score(SourceDataModule(ImageFolder(photos("q", start=100))))
