from pathlib import Path

import pytest

from lightning_robust.config._specs import Spec


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("model: SAM\nmodel: ERM\n", "'model' in line 1 and again in line 2"),
        ("model:\n  penalties:\n  - weight: 1\n    weight: 2\n", "'weight' in line 3 and again in line 4"),
    ],
)
def test_a_key_given_twice_is_named(text, warning):
    Path("run.yaml").write_text(text)
    with pytest.warns(UserWarning, match=warning):
        Spec.read("run.yaml", "model")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_key_may_override_an_anchor_and_recur_in_other_sections():
    Path("run.yaml").write_text("base: &base {a: 1}\nmodel:\n  <<: *base\n  a: 2\n")
    assert Spec.read("run.yaml", "model").source == {"a": 2}
