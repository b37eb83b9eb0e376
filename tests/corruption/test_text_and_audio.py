import re

import pytest
import torch

from lightning_robust.batch import Batch
from lightning_robust.corruptions import AUDIO_CORRUPTIONS, CORRUPTIONS, TEXT_CORRUPTIONS, RandomCorruption, corrupt
from lightning_robust.corruptions._suite import Suite

TEXTS = [f"Please do not refund the 1,200 € for order {i}, señora;  thanks" for i in range(300)]
WAVES = 0.01 * torch.sin(torch.arange(4000) * torch.linspace(0.1, 1, 8)[:, None] + 1)


@pytest.mark.parametrize("name", [*TEXT_CORRUPTIONS, *AUDIO_CORRUPTIONS])
def test_a_sample_depends_on_its_position_and_the_seed_alone(name):
    inputs = TEXTS[:8] if name in TEXT_CORRUPTIONS else WAVES

    def listed(values):
        return values if isinstance(values, list) else values.tolist()

    whole = listed(corrupt(inputs, name, 4, seed=1))
    assert listed(corrupt(inputs[5:], name, 4, seed=1, indices=[5, 6, 7])) == whole[5:]
    assert listed(inputs) != whole != listed(corrupt(inputs, name, 4, seed=2))
    assert len(corrupt(inputs[:0], name, 1)) == 0 and name not in CORRUPTIONS


@pytest.mark.parametrize(("severity", "share"), [(1, 0.05), (3, 0.2), (5, 0.5)])
def test_typos_change_the_stated_share_of_long_words_and_nothing_else(severity, share):
    word, changed = r"[^\W\d_]+", []
    for text, mistyped in zip(TEXTS, corrupt(TEXTS, "typos", severity, seed=0), strict=True):
        assert re.split(word, text) == re.split(word, mistyped)
        for before, after in zip(re.findall(word, text), re.findall(word, mistyped), strict=True):
            assert before[0] == after[0] and abs(len(before) - len(after)) <= 1
            if len(before) < 4:
                assert before == after
            else:
                changed.append(before != after)
    assert sum(changed) / len(changed) == pytest.approx(share, abs=0.03)


def test_letter_case_changes_every_word_at_the_highest_severity_and_no_letter():
    changed = corrupt(TEXTS[0], "letter_case", 5, seed=0)
    assert changed.lower() == TEXTS[0].lower() and not {"Please", "do", "not", "refund"} & set(changed.split())


@pytest.mark.parametrize(("severity", "decibels"), [(1, 30), (5, 5)])
def test_noise_has_the_stated_ratio_however_long_the_padding(severity, decibels):
    noisy = corrupt(torch.nn.functional.pad(WAVES, (0, 12000)), "white_noise", severity, seed=0)
    ratios = 10 * (WAVES.square().mean(1) / (noisy[:, :4000] - WAVES).square().mean(1)).log10()
    assert (ratios - decibels).abs().max() < 0.3 and not noisy[:, 4000:].any()
    assert not corrupt(torch.zeros(2, 10), "white_noise", 5).any()


def test_gain_goes_both_ways_and_clips():
    decibels = 20 * (corrupt(WAVES, "gain", 2, seed=0).norm(dim=1) / WAVES.norm(dim=1)).log10()
    assert set(decibels.round(decimals=3).tolist()) == {-12, 12}
    assert corrupt(WAVES * 50, "gain", 5, seed=0).abs().max() == 1


def test_each_group_of_texts_gets_its_severity():
    suite = Suite("all", None, [0, 5], "auto", 3)
    suite.use_for("text")
    suite.name_groups(["a", "b"])
    texts = suite.images(Batch(TEXTS[:2], torch.zeros(2), torch.tensor([0, 1])), torch.tensor([8, 9]), "typos", None)
    assert suite.corruptions == TEXT_CORRUPTIONS
    assert texts == [TEXTS[0], corrupt(TEXTS[1], "typos", 5, seed=3, indices=[9])]


def test_the_transform_takes_text_and_audio():
    torch.manual_seed(0)
    assert RandomCorruption("letter_case", 5)(TEXTS[0]) != TEXTS[0]
    assert not torch.equal(RandomCorruption("audio")(WAVES[0]), WAVES[0])


@pytest.mark.parametrize(
    "call",
    [
        lambda: corrupt(TEXTS, "snow", 1),
        lambda: corrupt(WAVES, "typos", 1),
        lambda: corrupt(torch.rand(2, 3, 8, 8), "gain", 1),
        lambda: RandomCorruption()("text"),
        lambda: RandomCorruption("typos")(WAVES),
        lambda: Suite(["snow"], 1, None, "auto", 0).use_for("text"),
    ],
)
def test_a_corruption_of_another_kind_is_refused(call):
    with pytest.raises((TypeError, ValueError), match="typos, letter_case"):
        call()
