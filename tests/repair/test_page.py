"""What the repair's page tells its reader."""

import re
import shutil

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import RobustModule
from lightning_robust.workflows.audit._thresholds import Threshold
from lightning_robust.workflows.repair._page import _in_words, _trade_off
from tests.audit.test_page import HOSTILE, OVERFLOWING, QUIET
from tests.repair.support import biased, loaders, quick_repair, worst_cell


def section(result, name):
    html = re.search(f'<section id="{name}">(.*?)</section>', result.page.read_text(), re.DOTALL)
    return html and " ".join(re.sub("<[^>]+>", " ", html[1]).split())


def crowded(classes=1000):
    """A model that never predicts half of its classes, whose names are long or markup."""
    generator = torch.Generator().manual_seed(0)
    centres = nn.functional.normalize(torch.randn(classes, 16, generator=generator))
    model = nn.Sequential(nn.Linear(16, classes))
    model[0].load_state_dict({"weight": 10 * centres, "bias": -5.0 * (torch.arange(classes) % 2)})

    def split(counts):
        target = torch.arange(classes).repeat_interleave(counts)
        inputs = centres[target] + 0.15 * torch.randn(len(target), 16, generator=generator)
        return DataLoader(TensorDataset(inputs, target, torch.arange(len(target)) % 2), 2000)

    data = {"train": split(9 - 8 * (torch.arange(classes) % 2)), "val": split(2), "test": split(2)}
    names = [HOSTILE, *(f"{'unbroken' * (k % 12)}{k}" for k in range(1, classes))]
    options = {"class_names": names, "group_names": ["a", HOSTILE], "objective": "balanced_accuracy"}
    return quick_repair(model, data, output_dir="crowded", fixes="prior_offsets", **options)


def test_the_page_has_the_figures_and_does_not_send_the_reader_round_again():
    data = loaders()
    result = quick_repair(biased(), data, constraints="accuracy.difference >= -0.01")
    before, after = (f"{100 * worst_cell(own, data['test']):.1f}%" for own in (biased(), result.model))
    assert re.search(f"the goal {before} [^%]+ {after} ", section(result, "summary"))
    assert re.search(rf"Class “\d” in group “\d” n&nbsp;=&nbsp;\d+ {before}", section(result, "pairs"))
    assert "Class “0” in group “0”" in section(result, "worse-off")
    assert "Class “0” in group “1”" not in section(result, "worse-off")
    assert "Held: Accuracy may fall by at most 1.0 points" in section(result, "constraints")
    assert re.search(
        rf"The worst was <bdi>class “\d” in group “\d”</bdi>, which went from {before}", result.page.read_text()
    )
    assert re.search(r"\. Over all samples, accuracy went from \S+ to \S+%\. It has a price", result.page.read_text())
    assert result.page.read_text().count("<circle") == len(result.trials)
    weak = quick_repair(biased(), data, constraints="accuracy >= 0.999")
    assert weak.after.findings and "next-step" not in weak.after.page.read_text()
    assert section(weak, "worse-off") is None and "no new model was saved" in section(weak, "use")


@pytest.mark.parametrize("bias", [True, False])
def test_the_line_that_loads_the_model_works(bias, monkeypatch):
    data = loaders()
    result = quick_repair(biased(bias=bias), data)
    line = re.search(r"(model\.load|model =).*\)", section(result, "use"))[0].replace("&#34;", '"')
    monkeypatch.chdir(result.page.parent)
    names = {"torch": torch, "RobustModule": RobustModule, "model": biased(), "network": biased(bias=bias)}
    exec(line, names)
    assert worst_cell(names["model"], data["test"]) == worst_cell(result.model, data["test"])


@pytest.mark.parametrize(
    ("parts", "comparison", "limit", "words"),
    [
        ((), ">=", 0.7, "must be at least 70.0%"),
        (("low",), ">", 0.7, "must be above 70.0%, at the low end of its interval"),
        (("difference",), ">=", 0.0, "must not fall"),
        (("difference",), ">=", 0.05, "must rise by at least 5.0 points"),
        (("difference",), "<=", 0.05, "may rise by at most 5.0 points"),
        (("difference",), "<=", -0.05, "must fall by at least 5.0 points"),
    ],
)
def test_constraints_in_words(parts, comparison, limit, words):
    assert _in_words(Threshold("accuracy", parts, comparison, limit), {"accuracy": "It"}) == f"It {words}"


def test_the_curve_joins_the_candidates_that_none_beats_on_both():
    scores = [(0.3, 0.9), (0.2, 0.85), (0.1, 0.7), (0.25, 0.8), (float("nan"), 0.5)]
    chart = _trade_off([{"figures": {"degradation_disparity": gap, "accuracy": own}} for gap, own in scores])
    assert [tuple(point["trial"]["figures"].values()) for point in chart["curve"]] == scores[:3]
    assert dict(map(reversed, chart["x_ticks"]))["80%"] == pytest.approx(chart["points"][3]["x"])


@pytest.mark.slow
def test_every_verdict_in_a_browser_wide_and_narrow():
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser_path is None:
        pytest.skip("needs Chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    results = {
        "Unchanged": quick_repair(biased(0.0), loaders(), output_dir="sound"),
        "Unproven": quick_repair(biased(), loaders(test=12)),
        "Repaired": crowded(),
    }
    with playwright.sync_playwright() as driver:
        flags = [*(f"--disable-{feature}" for feature in QUIET), "--no-first-run"]
        page, requests = driver.chromium.launch(executable_path=browser_path, args=flags).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        for verdict, result in results.items():
            requests.clear()
            page.goto(address := result.page.resolve().as_uri())
            assert requests == [address] and page.evaluate("[window.ran, document.scripts.length]") == [None, 0]
            assert page.locator(".badge").text_content() == verdict
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate(OVERFLOWING) == []
                assert page.locator("#classes").bounding_box()["height"] < 3000
        assert HOSTILE[:60] in page.locator("#classes").text_content()
        assert page.locator("#classes tbody tr").count() == 1000
