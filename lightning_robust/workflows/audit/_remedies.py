"""Which method addresses which kind of finding, and with what settings."""

from typing import Any, NamedTuple

import numpy as np

from lightning_robust.workflows.audit._population import LEAST_IMBALANCE

#: Up to this many classes, the worst one is worth a penalty and a figure of its own.
FEW_CLASSES = 10
#: Balanced Softmax's τ for more classes than that.
PRIOR_SCALE = 1.25


class Remedy(NamedTuple):
    """`arguments` are in LightningCLI's form. The text ``$name`` stands for that value of the finding.

    A ``scheduler`` is only for a run that had none.
    """

    method: str
    why: str
    arguments: dict[str, Any]


def _make(class_path: str, **init_args: Any) -> dict[str, Any]:
    return {"class_path": class_path, **({"init_args": init_args} if init_args else {})}


_BALANCED_SOFTMAX = _make("lightning_robust.losses.BalancedSoftmaxLoss")
_ATTACK = _make("lightning_robust.attacks.PGD", eps="$budget", bounds="$bounds")
_CORRUPTION = _make("lightning_robust.corruptions.RandomCorruption", corruptions="$corruption", severities="$severity")
_AUGMENTED = {"transform": _CORRUPTION, "mean": "$mean", "std": "$std"}
_COSINE_DECAY = _make("lightning_robust.schedules.CosineDecay")
_WORST_CLASS = {
    "norm": "worst_class",
    "frequency_offset": 1.0,
    "criterion": _BALANCED_SOFTMAX,
    "scheduler": _COSINE_DECAY,
}

REMEDIES = {
    "class": Remedy(
        "CAR",
        "It penalises the mistakes of the worst class, and Balanced Softmax undoes the class imbalance.",
        {**_WORST_CLASS, "weight": 0.25},
    ),
    "class_among_many": Remedy(
        "ERM",
        "Its loss becomes Balanced Softmax, which undoes the class imbalance, and its learning rate decays. With this "
        "many classes, CAR's penalty added nothing to that in our studies.",
        {"criterion": {**_BALANCED_SOFTMAX, "init_args": {"prior_scale": PRIOR_SCALE}}, "scheduler": _COSINE_DECAY},
    ),
    # Without a tail Balanced Softmax does nothing, and the penalty has all the work.
    "class_without_tail": Remedy(
        "CAR", "It penalises all the mistakes of whichever class is doing worst.", {**_WORST_CLASS, "weight": 0.5}
    ),
    "group": Remedy("GroupDRO", "It shifts the loss towards whichever group is doing worst.", {}),
    "intersection": Remedy(
        "GroupDRO", "It shifts the loss towards the worst pair of group and class.", {"by": "group_and_label"}
    ),
    "unequal_degradation": Remedy(
        "AugmentedTraining",
        "It corrupts half of the training samples in this way. As the loss shrinks for everyone, the gap often does "
        "too. Clean accuracy and other corruptions can get worse.",
        _AUGMENTED,
    ),
    "degradation": Remedy(
        "AugmentedTraining",
        "It corrupts half of the training samples in this way. Clean accuracy and other corruptions can get worse.",
        _AUGMENTED,
    ),
    "drift": Remedy("PMH", "It holds the features still under noise in any direction.", {}),
    "attack": Remedy("AdversarialTraining", "It trains on attacked samples.", {"attack": _ATTACK}),
    "tail_attack": Remedy(
        "AdversarialTraining",
        "It trains on attacked samples, corrects for the class imbalance, and discounts hopeless examples. The "
        "discount can give up the hardest class: if that one matters, set it to 0.",
        {"attack": _ATTACK, "criterion": {**_BALANCED_SOFTMAX, "init_args": {"prior_scale": 1.1, "discount": 0.5}}},
    ),
    # For a private model's weak classes and groups, since each method above would give up its guarantee.
    "private": Remedy(
        "DPSGD",
        "A floor under the clipping bound keeps the gradients of rare records from being clipped away. If the class "
        "shares are public, also give them to BalancedSoftmaxLoss, which gained more in our studies.",
        {
            "target_epsilon": "$epsilon",
            "clipping": _make("lightning_robust.privacy.BoundedAdaptiveClipping", lower_bound=2.0),
        },
    ),
}


def class_remedy(counts: np.ndarray | None) -> str:
    """The key in `REMEDIES` for a weak class, from the training samples of each class."""
    if counts is None or counts.max() < LEAST_IMBALANCE * counts.min():
        return "class_without_tail"
    return "class" if len(counts) <= FEW_CLASSES else "class_among_many"
