"""Which method addresses which kind of finding, and with what settings."""

from typing import Any, NamedTuple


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
_WORST_CLASS = {
    "norm": "worst_class",
    "frequency_offset": 1.0,
    "criterion": _BALANCED_SOFTMAX,
    "scheduler": _make("lightning_robust.schedules.CosineDecay"),
}

REMEDIES = {
    "class": Remedy(
        "CAR",
        "It penalises the mistakes of the worst class, and Balanced Softmax undoes the class imbalance.",
        {**_WORST_CLASS, "weight": 0.25},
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
        "FairSAM",
        "It seeks weights that are flat for every group alike, and needs no knowledge of the corruption. If you know "
        "which to expect, the matching principle (PMH) on group-balanced batches can close more of the gap.",
        {},
    ),
    "degradation": Remedy(
        "PMH",
        "It holds the features still along the directions in which this corruption moves an image.",
        {"covariance": _make("lightning_robust.nuisance.AugmentationEstimator", transforms=[_CORRUPTION], rank=32)},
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
        "A floor under the clipping bound keeps the gradients of rare records from being clipped away.",
        {
            "target_epsilon": "$epsilon",
            "clipping": _make("lightning_robust.privacy.BoundedAdaptiveClipping", lower_bound=2.0),
        },
    ),
}
