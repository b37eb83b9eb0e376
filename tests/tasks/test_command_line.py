"""Each task from a YAML file and a table: fit, test, predict and compare."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from sklearn import metrics

from lightning_robust import RobustModule, compare
from lightning_robust.cli import main
from lightning_robust.cli._predictions import check_output, write_predictions
from lightning_robust.tasks import CausalLM, Preference, Regression, Segmentation

pytestmark = pytest.mark.slow
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 2}
SIZE = 90
VALUES = np.random.default_rng(0).normal(size=(SIZE, 2)).round(3)
LABELS = (VALUES > 0).astype(int)
MASKS = np.random.default_rng(0).integers(3, size=(SIZE, 8, 8), dtype=np.uint8)
TESTED = np.arange(SIZE) >= 60
SOURCES = {
    "binary": {"target": "a", "features": ["x", "y"]},
    "multilabel": {"target": ["a", "b"], "task": "multilabel", "features": ["x", "y"]},
    "regression": {"target": "x", "task": "regression", "features": ["a", "y"]},
    "segmentation": {"target": [], "image": "image", "mask": "mask", "size": 8, "ignore_label": 2},
}


def data(task):
    with Path("table.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["x", "y", "a", "b", "site", "part", "image", "mask"])
        for row, mask in enumerate(MASKS):
            Image.fromarray(100 * mask).save(f"image{row}.png")
            Image.fromarray(mask).save(f"mask{row}.png")
            part = "test" if TESTED[row] else "train"
            table.writerow([*VALUES[row], *LABELS[row], "ns"[row % 2], part, f"image{row}.png", f"mask{row}.png"])
    arguments = {"path": "table.csv", "group": "site", "split": "part", **SOURCES[task]}
    source = {"class_path": "Table", "init_args": arguments}
    return {"class_path": "SourceDataModule", "init_args": {"source": source, "batch_size": 16}}


def read(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def from_table(task, rows):
    """A figure's key, and its value from the written predictions."""
    if task == "binary":
        return "accuracy", metrics.accuracy_score(LABELS[TESTED, 0], [int(row["prediction"]) for row in rows])
    if task == "multilabel":
        preds = [[name in row["prediction"].split("|") for name in "ab"] for row in rows]
        return "macro_f1", metrics.f1_score(LABELS[TESTED], preds, average="macro")
    if task == "regression":
        return "mae", metrics.mean_absolute_error(VALUES[TESTED, 0], [float(row["predicted_x"]) for row in rows])
    preds, kept = np.stack([Image.open(row["mask"]) for row in rows]), MASKS[TESTED] != 2
    return "mean_iou", metrics.jaccard_score(MASKS[TESTED][kept], preds[kept], average="macro")


@pytest.mark.parametrize("task", SOURCES)
def test_the_table_of_predictions_gives_the_tested_figure(task):
    model = {"class_path": "Reweighing", "init_args": {"model": "mlp", "task": task}}
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}
    Path("run.yaml").write_text(yaml.dump({"model": model, "data": data(task), "trainer": {**QUIET, "logger": logger}}))
    assert main(["fit", "--config=run.yaml"]) == 0
    saved = f"--ckpt_path={next(Path().rglob('*.ckpt'))}"
    assert main(["test", "--config=run.yaml", saved]) == 0
    for _ in range(2):  # The second run replaces what the first wrote.
        assert main(["predict", saved, "--output=out.csv"]) == 0
    key, expected = from_table(task, read("out.csv"))
    assert float(read("lightning_logs/version_1/metrics.csv")[0][f"test/{key}"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("task", "key"), [("multilabel", "macro_f1"), ("regression", "worst_group_mae"), ("segmentation", "mean_iou")]
)
def test_compare_chooses_the_candidate_that_learns(task, key):
    candidates = [{"learning_rate": 1e-9}, {"learning_rate": 0.1}]
    found = compare(
        {"tuned": {"class_path": "ERM", "candidates": candidates}},
        data(task),
        shared={"model": "linear", "task": task},
        trainer={"max_epochs": 6},
        seeds=1,
        progress=False,
    )
    assert not found.failures
    assert [trial["chosen"] for trial in found.tuning["tuned"]] == [False, True]
    assert found.estimate("tuned", key).mean > 0


@pytest.mark.parametrize(
    ("task", "batches", "last"),
    [
        (CausalLM(), [torch.tensor([[5]]), torch.tensor([[1, 2, -100]])], ["1", "1 2"]),
        (Preference(), [torch.tensor([[0.5, 2.0]])], ["0", "second", "0.5", "2.0"]),
        (Regression(), [torch.tensor([[1234567.0, 0.1]])], ["0", "1234567.0", "0.1"]),
    ],
)
def test_other_tables(task, batches, last):
    write_predictions(Path("out.csv"), batches, task, ["a", 'b,"'], None)
    assert list(read("out.csv")[-1].values()) == last
    check_output(Path("out.csv"), [])


def test_masks_that_are_not_ours_stay():
    Path("out_masks").mkdir()
    Image.fromarray(MASKS[0]).save("out_masks/0.png")
    with pytest.raises(FileExistsError):
        write_predictions(Path("out.csv"), [torch.zeros(1, 2, 2, dtype=torch.long)], Segmentation(), ["a", "b"], None)


def test_compare_takes_the_config_of_a_fit(capsys):
    model = {"class_path": "ERM", "init_args": {"model": "linear", "task": "regression", "learning_rate": 1e-9}}
    Path("run.yaml").write_text(yaml.dump({"model": model, "data": data("regression"), "trainer": {"max_epochs": 1}}))
    command = ["compare", "--config=run.yaml", "--methods=[SAM]", "--seeds=1"]
    assert main([*command, "--shared={learning_rate: 0.1}"]) == 0
    trained = RobustModule.load_from_checkpoint(next(Path().rglob("final.ckpt")))
    assert (type(trained).__name__, trained.task.name, trained.hparams["learning_rate"]) == ("SAM", "regression", 0.1)
    assert main([*command, "--model=SAM", "--model.rho=0.1"]) == 2
    assert "`rho` is not one that all of them take" in capsys.readouterr().err


class Deviation(Regression):
    def summarise(self, columns):
        return {"loss": columns["loss"].mean(), "deviation": columns["absolute_error"].mean()}


def test_compare_is_told_which_way_a_figure_of_your_own_is_better():
    def chosen(**options):
        tuned = {"class_path": "ERM", "candidates": [{"learning_rate": 1e-9}, {"learning_rate": 0.1}]}
        shared = {"model": "linear", "task": {"class_path": f"{__name__}.Deviation"}}
        options |= {"shared": shared, "trainer": {"max_epochs": 6}, "seeds": 1, "progress": False}
        found = compare({"tuned": tuned, "plain": "ERM"}, data("regression"), **options)
        return [trial["chosen"] for trial in found.tuning["tuned"]].index(True)

    assert (chosen(), chosen(select="min:deviation"), chosen(select="max:deviation")) == (1, 1, 0)
    with pytest.warns(UserWarning, match="'min:deviation' if less is better"):
        chosen(select="deviation")
    assert "**" not in Path("runs/compare/table.md").read_text(encoding="utf-8")
