from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_robust.workflows.audit._population import Population
from lightning_robust.workflows.audit._settings import choose_settings
from lightning_robust.workflows.audit.checks import BUILT_IN

CORRUPTIONS = ["fog", "snow", "frost", "contrast", "pixelate", "spatter"]
GROUPS = ["young & north", "young & south", "old & north", "old & south"]


def simulated_findings(seed, *, classes=30, size=1200, right=None, withstands=None, survives=None, flips=0.01):
    """A model that is right, withstands fog and survives an attack with chances that may depend on class and group."""
    generator = torch.Generator().manual_seed(seed)
    target, group = (torch.randint(count, (size,), generator=generator) for count in (classes, len(GROUPS)))

    def chance(rule, default):
        return torch.rand(size, generator=generator) < (default if rule is None else rule(target, group))

    def table(*hits, **columns):
        preds = torch.stack([torch.where(own, target, (target + 1) % classes) for own in hits], 1).squeeze(1)
        columns |= {
            "preds": preds,
            "is_nan": preds < 0,
            "target": target,
            "group": group,
            "position": torch.arange(size),
        }
        return [{name: values.numpy() for name, values in columns.items()}]

    clean = chance(right, 0.75)
    corrupted = [clean & chance(withstands if name == "fog" else None, 0.88) for name in CORRUPTIONS]
    robust = (clean & chance(survives, 0.6))[:, None].expand(-1, 2)
    results = {
        "corruptions": table(clean, *corrupted),
        "attacks": table(clean, correct=clean, robust=robust, masked=torch.zeros_like(clean)),
        "drift": table(clean, clean ^ chance(None, flips)),
    }
    counts = np.geomspace(1000, 10, classes).astype(int)
    measurement = SimpleNamespace(
        population=Population([f"c{index}" for index in range(classes)], GROUPS, counts),
        settings=choose_settings(corruptions=CORRUPTIONS, attack_budgets="8/255"),
    )
    checks = [check for check in BUILT_IN if not check.opt_in]
    return [own for check in checks for own in check.findings(measurement, results.get(check.name, table(clean)))]


@pytest.mark.parametrize(("classes", "size"), [(3, 120), (300, 3000)])
def test_a_model_without_a_weakness_seldom_gets_a_finding(classes, size):
    alarms = [bool(simulated_findings(seed, classes=classes, size=size)) for seed in range(100)]
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize(
    ("weakness", "kind", "named"),
    [
        ({"right": lambda y, g: torch.where(y == 7, 0.3, 0.8)}, "class", "“c7”"),
        ({"right": lambda y, g: torch.where(y >= 20, 0.7, 0.85), "size": 1500}, "class", "rarest"),
        ({"right": lambda y, g: torch.where(g == 2, 0.6, 0.8)}, "group", "“old & north”"),
        (
            {"right": lambda y, g: 0.8 + (g == 1) * torch.tensor([-0.3, 0.15, 0.15])[y], "classes": 3},
            "intersection",
            "“c0”",
        ),
        ({"withstands": lambda y, g: torch.where(g == 3, 0.6, 0.97)}, "unequal_degradation", "“old & south”"),
        ({"withstands": lambda y, g: 0.6}, "degradation", "Fog"),
        ({"survives": lambda y, g: torch.where(y >= 20, 0.5, 0.8)}, "tail_attack", "rarest"),
        ({"survives": lambda y, g: 0.2}, "tail_attack", "overturns"),
        ({"flips": 0.15}, "drift", "Faint noise"),
    ],
)
def test_a_planted_weakness_is_found_and_named(weakness, kind, named):
    titles = {finding.kind: finding.title for finding in simulated_findings(0, **weakness)}
    assert named in titles[kind]


def test_a_gap_that_is_certain_but_tiny_is_no_finding():
    assert not simulated_findings(0, classes=3, size=200_000, right=lambda y, g: torch.where(y == 0, 0.72, 0.75))
