"""A config for each finding: its remedy, on the audited model's own network, optimizer and data."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from lightning_robust._files import printable, write_text
from lightning_robust.config import Spec
from lightning_robust.config._arguments import NotPlainError, describe
from lightning_robust.losses import BalancedSoftmaxLoss
from lightning_robust.methods import ERM
from lightning_robust.workflows._subject import Subject
from lightning_robust.workflows.audit._remedies import REMEDIES
from lightning_robust.workflows.audit.checks import Finding

_KEPT_ARGUMENTS = (
    "model",
    "model_options",
    "pretrained",
    "freeze_backbone",
    "adapter",
    "checkpoint_weights",
    "head",
    "num_classes",
    "criterion",
    "penalties",
    "optimizer",
    "learning_rate",
    "scheduler",
    "scheduler_interval",
    "scheduler_monitor",
)
_KEPT_PRIVATE_ARGUMENTS = ("target_delta", "max_physical_batch_size", "sample_rate", "batch_norm")
_FIXED_PRIVATELY = ("class", "group", "intersection")
_NEED_PIXELS = ("attack", "tail_attack")
# No such class exists, so `fit` stops at it rather than train on the default digits.
_MISSING_DATA = "FILL_IN.YourDataModule"


class ConfigWriter:
    """`values` are what every remedy may refer to, beside its finding's own."""

    def __init__(
        self, subject: Subject, datamodule: Any, epochs: int, values: Mapping[str, Any], task: Any = None
    ) -> None:
        self._subject, self._epochs, self._values = subject, epochs, values
        self._caveats: list[str] = []
        self._has_stand_in = False
        self._arguments = self._describe_training() | ({} if task is None else {"task": task})
        self._data = self._describe_data(datamodule)

    def write(self, finding: Finding, folder: Path) -> dict[str, Any]:
        """Write the config, and return what the report says about it."""
        subject, caveats, arguments = self._subject, list(self._caveats), dict(self._arguments)
        found = {name: value for name, value in finding.values.items() if value is not None}
        values, remedy = {**self._values, **found}, REMEDIES[finding.kind]
        if finding.kind in _NEED_PIXELS and values["mean"] is not None:
            caveats.append("This config needs pixels in [0, 1]: move the normalisation into the network first.")
        if finding.kind == "class":
            remedy = REMEDIES[values["class_remedy"]]
        if subject.is_private and finding.kind in _FIXED_PRIVATELY:
            remedy, stored = REMEDIES["private"], getattr(subject.module, "hparams", {})
            spent = float(subject.privacy().get("epsilon", 0))
            values["epsilon"] = stored.get("target_epsilon") or (spent if 0 < spent < math.inf else 1.0)
            arguments |= {name: stored[name] for name in _KEPT_PRIVATE_ARGUMENTS if stored.get(name) is not None}
            caveats.append("Training again on the same records spends privacy again, and the two ε add up.")
        elif subject.is_private:
            caveats.append(f"{remedy.method} is not private: a model trained with this config has no ε.")
        # ERM is a remedy only through its loss.
        is_balanced = isinstance(getattr(subject.module, "criterion", None), BalancedSoftmaxLoss)
        if remedy.method == "ERM" and is_balanced:
            caveats.append("The model was trained with Balanced Softmax already, so this may gain little.")
        if type(subject.module).__name__ == remedy.method != "ERM":
            caveats.append(f"The model was trained with {remedy.method} already, so this may gain little.")
        elif subject.is_method and not subject.is_private and type(subject.module) is not ERM:
            caveats.append(f"{remedy.method} replaces {type(subject.module).__name__}, whose own gains may be lost.")
        schedule = {"scheduler": arguments["scheduler"]} if "scheduler" in arguments else {}
        arguments |= _filled(remedy.arguments, values) | schedule
        config = {
            "seed_everything": 0,
            "model": {"class_path": remedy.method, "init_args": arguments},
            "data": self._data,
            "trainer": {"max_epochs": self._epochs},
        }
        path = folder / config_name(finding.kind)
        comments = "".join(f"# {printable(line)}\n" for line in [f"{finding.title}.", *caveats])
        write_text(path, comments + yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        command = f"lightning-robust fit --config {shlex.quote(str(path))}"
        if self._data["class_path"] == _MISSING_DATA or self._has_stand_in:
            # Only Python has the user's own objects.
            network = ", network" if self._has_stand_in else ""
            command = f'Trainer(max_epochs={self._epochs}).fit(report.remedy("{finding.kind}"{network}), data)'
        return {"method": remedy.method, "why": remedy.why, "config": path.name, "command": command, "caveats": caveats}

    def _describe_training(self) -> dict[str, Any]:
        subject, arguments = self._subject, {}
        if subject.is_method:
            stored = subject.module.hparams
            arguments = {name: describe(stored[name]) for name in _KEPT_ARGUMENTS if stored.get(name)}
            if "scheduler" not in arguments:
                arguments = {name: value for name, value in arguments.items() if not name.startswith("scheduler")}
            lost = [
                name
                for name in subject.module.record.objects | subject.module.missing_objects
                if name in _KEPT_ARGUMENTS
            ]
            if lost := [f"`{name}`" for name in lost if name != "model"]:
                self._caveats.append(f"The config leaves out the Python objects given as {', '.join(lost)}.")
        return arguments if "model" in arguments else self._describe_network(arguments)

    def _describe_network(self, arguments: dict[str, Any]) -> dict[str, Any]:
        network = self._subject.network
        published = getattr(getattr(network, "backbone", network), "pretrained_cfg", None)
        is_timm = hasattr(network, "timm_arguments") or type(network).__module__.startswith("timm.")
        if is_timm and isinstance(published, Mapping) and "architecture" in published:
            self._caveats.append("The config starts from scratch. Add `pretrained: true` to start from timm's weights.")
            return {"model": published["architecture"], **arguments}
        try:
            return {"model": Spec.of(network).source, **arguments}
        except NotPlainError:
            self._has_stand_in = True
            self._caveats.append(
                f"A config cannot name your {type(network).__name__}, so pass a new one as `network`. For the "
                "command line, put its `class_path` under `model` in the config, which otherwise trains a small "
                "built-in network."
            )
            return {"model": "auto", **{name: value for name, value in arguments.items() if name != "head"}}

    def _describe_data(self, datamodule: Any) -> dict[str, Any]:
        try:
            return Spec.of(datamodule).source
        except NotPlainError:
            what = "a DataLoader" if datamodule is None else f"your {type(datamodule).__name__}"
            self._caveats.append(
                f"A config cannot name {what}, so pass your training data as `data`. For the command line, replace "
                f"{_MISSING_DATA} in the config with the import path of a DataModule."
            )
            return {"class_path": _MISSING_DATA}


def config_name(kind: str) -> str:
    return f"fix-{kind.replace('_', '-')}.yaml"


def _filled(template: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(template, dict):
        return {key: _filled(item, values) for key, item in template.items()}
    if isinstance(template, list):
        return [_filled(item, values) for item in template]
    return values[template[1:]] if isinstance(template, str) and template.startswith("$") else template
