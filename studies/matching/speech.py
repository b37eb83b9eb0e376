"""Spoken digits (FSDD) on Whisper's frozen encoder, for speakers who were not trained on."""

from pathlib import Path

import torch

from lightning_robust.data.sources import FrozenFeatures, Table
from studies.matching.domains import Samples, Sets

ENCODER = "hf:openai/whisper-tiny"


def read(root: Path) -> Sets:
    """Of the six speakers, by name, the first three train, the fourth validates and the last two test."""
    clips = Table(
        root, pattern="{digit}_{speaker}_{take}.wav", audio="file", duration=1.0, target="digit", group="speaker"
    )
    data = FrozenFeatures(clips, model=ENCODER).load().train
    features, digits = data.batch(torch.arange(len(data)))[:2]
    speakers, draw = data.groups, torch.rand(len(data))
    assert speakers is not None
    is_train = (speakers < 3) & (draw < 0.7)
    features = (features - features[is_train].mean(0)) / features[is_train].std(0)

    def samples(known: torch.Tensor, new: torch.Tensor) -> Samples:
        return Samples(features[known], digits[known], features[new], digits[new])

    return (
        samples(is_train, is_train),
        samples((speakers < 3) & ~is_train & (draw < 0.85), speakers == 3),
        samples((speakers < 3) & (draw >= 0.85), speakers > 3),
    )
