"""Text and audio through a Hugging Face network: as frozen features, and under corruption."""

from pathlib import Path

import pytest
import torch

from lightning_robust import FairSAM
from lightning_robust.corruptions import corrupt
from lightning_robust.data import CorruptedDataModule, DemographicDataModule
from lightning_robust.data.sources import FrozenFeatures, Table
from lightning_robust.models import build_model
from tests.hugging_face import tiny
from tests.support import quiet_trainer
from tests.tables.test_tasks import clips, spoken, whole, write


def remarks():
    words = [word for word in tiny.WORDS if word.isalpha()]
    rows = [
        f"{' '.join(words[(i * k) % len(words)] for k in range(1, 2 + i % 5))} {i},{i % 2},{'ab'[i % 3 > 0]}"
        for i in range(60)
    ]
    return Table(write("remarks.csv", "text,y,site", *rows), text="text", target="y", group="site")


def recordings():
    clips()
    return spoken(group="speaker")


CASES = pytest.mark.parametrize(("make", "kind"), [(remarks, "bert"), (recordings, "whisper")])


@CASES
def test_frozen_features_are_those_of_each_sample_alone_also_from_the_cache(make, kind, tmp_path):
    source, name = make(), tiny.saved(kind, tmp_path / "model")
    inputs = whole(source.load().train)[0]
    network = build_model(name, getattr(inputs[0], "shape", ()), 2, pretrained=True).eval()
    network.head = torch.nn.Identity()
    expected = torch.cat([network(inputs[row : row + 1]) for row in range(len(inputs))])
    for _ in range(2):
        features = whole(FrozenFeatures(source, model=name, cache_dir="cache").load().train)[0]
        torch.testing.assert_close(features, expected, atol=1e-5, rtol=1e-4)
    assert len(list(Path("cache").iterdir())) == 1
    with pytest.raises(ValueError, match=r"takes images.*'hf:"):
        FrozenFeatures(source)


@pytest.mark.slow
@CASES
def test_fairsam_is_scored_under_the_corruptions_of_the_data(make, kind, tmp_path):
    torch.manual_seed(0)
    data = CorruptedDataModule(DemographicDataModule(make(), batch_size=8, test_fraction=0.5), severities=5)
    module, trainer = FairSAM(tiny.saved(kind, tmp_path / "model"), pretrained=True), quiet_trainer()
    trainer.fit(module, data)
    seen = []
    module.model.register_forward_hook(lambda _, inputs, logits: seen.append(logits))
    (logged,) = trainer.test(module, data, verbose=False)
    (inputs, target, _), scored = whole(data.test_set), torch.cat(seen)
    names = {"bert": ["typos", "letter_case"], "whisper": ["white_noise", "gain"]}[kind]
    logits = torch.cat([module.eval().model(corrupt(inputs, name, 5, seed=0)) for name in names])
    assert (logits[:, None] - scored).abs().amax(2).amin(1).max() < 1e-5
    assert logged["test/corrupted_accuracy"] == pytest.approx((logits.argmax(1) == target.repeat(2)).float().mean())
    assert "test/degradation_disparity" in logged
