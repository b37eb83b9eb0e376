import shutil

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.audit.models import CLEAN_ONLY, RowReader, run
from tests.support import loader

HOSTILE = '</title></style><script>window.ran = 1</script><img src="x" onerror="window.ran = 1"> $x^2$ {{ 7 * 7 }}'
QUIET = ["background-networking", "component-update", "sync", "quic"]
# What sticks out of the window without a scrolling box around it.
OVERFLOWING = """() => [...document.querySelectorAll("body *")].filter(element =>
    !element.closest(".scroll") && element.getBoundingClientRect().right > innerWidth + 1).map(e => e.outerHTML)"""


def test_images_are_embedded_only_when_asked_for():
    model = RowReader([0.0, 9.0, 0.0])
    assert "data:image" not in run(model, loader(), **CLEAN_ONLY).page.read_text()
    assert run(model, loader(), examples=3, **CLEAN_ONLY).page.read_text().count("data:image/png") == 3


def crowded_page():
    """1,000 classes, 20 groups, two models, and names that are long or markup."""
    classes, images = 1000, torch.rand(1500, 1, 4, 4)
    models = [nn.Sequential(nn.Flatten(), nn.Linear(16, classes)) for _ in range(2)]
    data = DataLoader(TensorDataset(images, torch.arange(1500) % classes, torch.arange(1500) % 20), 500)
    return run(
        models[0],
        data,
        output_dir="crowded",
        baseline=models[1],
        name=HOSTILE,
        class_names=[HOSTILE, *(f"{'unbroken' * (k % 12)}{k}" for k in range(1, classes))],
        group_names=[f"{g}{HOSTILE}" for g in range(20)],
        class_counts=[5000 // (k + 1) for k in range(classes)],
        corruptions=["fog", "contrast"],
        attack_budgets=["4/255"],
        thresholds="accuracy >= 0.5",
        examples=2,
    ).page


def test_the_page_in_a_browser_wide_and_narrow():
    browser_path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser_path is None:
        pytest.skip("needs Chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    weak = run(
        RowReader([0.0, 0.0, -9.0]), loader(), class_names=["a", "b", HOSTILE], class_counts=[90, 9, 1], quick=True
    )
    with playwright.sync_playwright() as driver:
        flags = [*(f"--disable-{feature}" for feature in QUIET), "--no-first-run"]
        page, requests = driver.chromium.launch(executable_path=browser_path, args=flags).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        for path in (weak.page, crowded_page()):
            requests.clear()
            page.goto(address := path.resolve().as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [address]
            assert page.evaluate("[window.ran, document.scripts.length]") == [None, 0]
            assert HOSTILE[:60] in page.locator("#classes").text_content()
            for width in (1280, 360):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate(OVERFLOWING) == []
                assert page.locator("#classes").bounding_box()["height"] < 3000
        rows = page.locator("#classes details tbody tr").all_text_contents()
        assert len(rows) == 1000 and all(" to " in row and "n = " in row for row in rows)
        assert page.locator("details[open]").count() == 0
