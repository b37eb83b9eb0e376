import math
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningModule

from lightning_robust import ERM, AdversarialTraining, compare
from lightning_robust.attacks import PGD
from lightning_robust.config import Spec
from lightning_robust.losses import CrossEntropyLoss
from lightning_robust.penalties import ConfusionSpectralPenalty
from lightning_robust.reports import Comparison
from lightning_robust.workflows.compare._paper import write_paper_tables
from tests.cli.test_compare import FAST, Blobs

ODD = "[a|b] 50% & x_1"


@pytest.fixture
def tables():
    scores = {"ERM": [(0.5, 0.1), (0.6, 0.1), (0.7, math.nan)], ODD: [(0.8, 0.3), (0.8, 0.3)], "tie": [(0.8002, 0.2)]}
    runs = [
        {"method": method, "seed": seed, "scores": {"accuracy": accuracy, "demographic_parity": parity}}
        for method, values in scores.items()
        for seed, (accuracy, parity) in enumerate(values)
    ]
    chosen = {"weight": 2, "criterion": {"class_path": "Mine", "init_args": {"eps": 0.1}}}
    comparison = Comparison(
        methods=[*scores, "broken"],
        baseline="ERM",
        stage="test",
        runs=runs,
        failures=[{"method": method, "seed": 2, "error": ""} for method in (ODD, "broken", "broken")],
        tuning={"tie": [{"arguments": {"weight": 1}, "chosen": False}, {"arguments": chosen, "chosen": True}]},
    )
    write_paper_tables(comparison, Path())
    return [Path(f"table.{kind}").read_text(encoding="utf-8").splitlines() for kind in ("md", "tex")]


def test_the_markdown_table_shows_the_best_the_seeds_the_failures_and_the_settings(tables):
    # t(0.975, 2) = 4.303, and 4.303 × 10 / √3 = 24.8.
    assert tables[0][2:6] == [
        "| ERM | 3 | 60.0 ± 24.8 | **10.0 ± 0.0 (n = 2)** | – |",
        r"| \[a\|b\] 50% \& x\_1 † | 2 | **80.0 ± 0.0** | 30.0 ± 0.0 | – |",
        "| tie | 1 | **80.0** | 20.0 | weight = 2, criterion = Mine, criterion.eps = 0.1 |",
        "| broken † | 0 | – | – | – |",
    ]
    assert tables[0][-1].endswith("x\\_1: 1; broken: 2.")


def test_the_latex_table_keeps_labels_as_text(tables):
    assert r"\begin{tabular}{lrrrl}" in tables[1]
    assert r"{[}a$|$b] 50\% \& x\_1 \dag{} & 2 & \textbf{80.0 $\pm$ 0.0} & 30.0 $\pm$ 0.0 & -- \\" in tables[1]
    assert all(line.isascii() for line in tables[1])


def test_symbols_in_a_label_become_latex_commands():
    label = "λ ≤ ρ, ω, Ω, ℓ∞"
    runs = [{"method": label, "seed": 0, "scores": {"accuracy": 0.5}}]
    write_paper_tables(Comparison(methods=[label], baseline=label, stage="test", runs=runs), Path())
    assert r"$\lambda$ $\leq$ $\rho$, $\omega$, $\Omega$, $\ell$$\infty$ & 1" in Path("table.tex").read_text()


PLAIN = {
    "attack": {"class_path": "PGD", "init_args": {"eps": 0.3, "steps": 2}},
    "criterion": "lightning_robust.losses.CrossEntropyLoss",
    "optimizer": {"class_path": "SGD", "init_args": {"momentum": 0.5}},
    "penalties": [{"class_path": "ConfusionSpectralPenalty"}],
}
OBJECTS = {
    "attack": PGD(eps=0.3, steps=2),
    "criterion": CrossEntropyLoss(),
    "optimizer": partial(torch.optim.SGD, momentum=0.5),
    "penalties": [ConfusionSpectralPenalty()],
}


@pytest.mark.parametrize(
    "method", [{"class_path": "AdversarialTraining", "init_args": PLAIN}, partial(AdversarialTraining, **OBJECTS)]
)
def test_a_dotted_name_sets_one_field_and_keeps_the_others(method):
    changes = {"attack.eps": 0.1, "criterion.label_smoothing": 0.2, "optimizer.lr": 0.4, "penalties.0.weight": 3.0}
    module = Spec(method).updated({**changes, "model_options.hidden": [5]}).build(LightningModule)
    assert (module.attack.eps, module.attack.steps, module.criterion.label_smoothing) == (0.1, 2, 0.2)
    assert module.penalties[0].weight == 3.0 and module.hparams.model_options == {"hidden": [5]}
    settings = module.build({"input_shape": [4], "num_classes": 2}).configure_optimizers().defaults
    assert (settings["lr"], settings["momentum"]) == (0.4, 0.5)
    assert Spec(method).build(LightningModule).attack.eps == 0.3


class Halved(torch.nn.Module):
    def __init__(self, scale=1.0, eps=0.0):
        super().__init__()
        self.scale, self.eps = scale / 2, eps


def test_a_dotted_name_changes_a_default_or_says_why_not():
    assert Spec({"class_path": "MCAT"}).updated({"attack.eps": 0.1}).build(LightningModule).attack.eps == 0.1
    with pytest.raises(ValueError, match="`criterion`, which the method is not given"):
        Spec(ERM).updated({"criterion.eps": 0.1})
    with pytest.raises(ValueError, match="whole of `criterion`"):
        Spec(partial(ERM, criterion=Halved())).updated({"criterion.eps": 0.1})


@pytest.mark.slow
def test_dotted_candidates_are_tried_and_reported():
    entry = {"model": ERM, "candidates": [{"optimizer.lr": 1e-6}, {"optimizer.lr": 0.02}]}
    compare({"a": entry}, Blobs, shared={"optimizer": torch.optim.Adam}, trainer=FAST, seeds=1, select="loss")
    assert "| optimizer.lr = 0.02 |" in Path("runs/compare/table.md").read_text(encoding="utf-8")
