"""Every shipped config builds its own networks, without weights, and runs through the real command on the digits."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningDataModule, LightningModule
from torchvision.transforms.v2 import Compose

from lightning_robust import RobustModule
from lightning_robust.cli import main
from lightning_robust.config import Spec
from lightning_robust.facts import DataFacts
from lightning_robust.models import build_model
from tests.support import ROOT

CONFIGS = {str(path.relative_to(ROOT / "configs")): path for path in sorted((ROOT / "configs").rglob("*.yaml"))}
# The digits cannot stand in for these, so test_task_configs.py writes files in each dataset's own layout.
CONFIGS = {name: path for name, path in CONFIGS.items() if path.parent.name != "tasks"}
# Nor for pairs of answers, which tests/alignment writes.
CONFIGS = {name: path for name, path in CONFIGS.items() if path.parent.name != "style_pmh"}
SHORT = {"max_epochs": 1, "max_steps": -1, "limit_train_batches": 2, "limit_test_batches": 1, "limit_val_batches": 1}
ON_CPU = {"accelerator": "cpu", "devices": 1, "strategy": "auto", "precision": "32-true", "sync_batchnorm": False}
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
STAND_INS = {
    "source": "Digits",
    "test_source": "Digits",
    "shifted_source": "Digits",
    "imbalance_ratio": 5,
    "batch_size": 32,
    "eval_batch_size": 32,
    "num_workers": 0,
    "max_samples": 32,
    "rank": 4,
    "severities": [1],
    "corruptions": ["gaussian_noise"],
}
TIED_TO_THE_ORIGINAL = {
    "num_classes",
    "class_order",
    "test_names",
    "released",
    "eval_transform",
    "augmentation",
    "persistent_workers",
}
SMALL_NETWORKS = ("linear", "mlp", "cnn", "strided_cnn")
#: The channels, side and classes of each source as published. A table has no side.
SOURCES = {
    "Digits": (1, 8, 10),
    **dict.fromkeys(["MNIST", "FashionMNIST"], (1, 28, 10)),
    "CIFAR10": (3, 32, 10),
    "CIFAR100": (3, 32, 100),
    "TinyImageNet": (3, 64, 200),
    "ImageNetLT": (3, 224, 1000),
    "INaturalist2018": (3, 224, 8142),
    "ImageFolder": (3, 32, 100),
    "UTKFace": (3, 64, 2),
    **dict.fromkeys(["CelebA", "FairFace", "LFW"], (3, 224, 2)),
    "CheXpert": (1, 224, 2),
    **dict.fromkeys(["Adult", "Dutch", "Table"], (100, None, 2)),
}


def read(name):
    return yaml.safe_load(CONFIGS[name].read_text())


def sample_of(source):
    """One blank sample of `source`, as a batch, and the number of classes."""
    name, arguments = source["class_path"], source.get("init_args", {})
    if name == "FrozenFeatures":
        images, classes = sample_of(arguments["source"])
        options = {"pretrained": True, "download": False, "input_size": arguments.get("input_size")}
        with torch.device("meta"):
            network = build_model(arguments["model"], images.shape[1:], 0, **options).eval()
        return torch.zeros(network(images.to("meta")).shape), classes
    channels, side, classes = SOURCES[name]
    sides = [] if side is None else [arguments.get("size", side)] * 2
    return torch.zeros(1, arguments.get("channels", channels), *sides), classes


def facts_of(data):
    """The shape that the config's own transforms give a sample of its own source."""
    built = Spec(data).build(LightningDataModule)
    arguments = data.get("init_args", {})
    arguments = arguments.get("datamodule", data).get("init_args", {})
    (sample,), classes = sample_of(arguments.get("source", {"class_path": "Digits"}))
    shapes = set()
    for transforms in (built.eval_transform, built.augmentation):
        if transforms and transforms is not True:
            shapes.add(Compose(transforms if isinstance(transforms, list) else [transforms])(sample).shape)
    (shape,) = shapes or {sample.shape}
    return DataFacts({"input_shape": tuple(shape), "num_classes": classes})


def methods_of(config):
    """Every method that the config can train, with every candidate."""
    entries = dict(config.get("methods", {}))
    if "model" in config:
        entries["model"] = {"model": config["model"], "candidates": config.get("candidates", [])}
    for entry in [*entries.values(), *config.get("others", {}).values()]:
        entry = entry if isinstance(entry, dict) else {"model": entry}
        method = Spec.read(entry.get("model", entry.get("class_path")), "model").updated(entry.get("init_args", {}))
        method = method.updated(config.get("shared", {}), as_defaults=True)
        yield from (method.updated(candidate) for candidate in entry.get("candidates") or [{}])


def build_networks(config):
    facts = facts_of(config.get("data", {"class_path": "SourceDataModule"}))
    for method in methods_of(config):
        module = method.build(LightningModule)
        # A method that adapts its network may read the weights, so that one gets real ones.
        is_adapted = type(module).adapt_model is not RobustModule.adapt_model or module.network_spec.cosine_scale
        with torch.device("cpu" if is_adapted else "meta"):
            network = module.build(facts, download=False).model.eval()
            assert network(torch.zeros(2, *facts.input_shape)).shape == (2, facts.num_classes)


@pytest.mark.parametrize("name", CONFIGS)
def test_config_builds_its_own_networks(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    build_networks(read(name))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("papers/car/imagenet_lt.yaml", {"input_sise": 224}, "input_sise"),
        ("papers/car/imagenet_lt.yaml", {"num_heads": 7}, "divisible"),
        ("papers/mcat/cifar10_lt.yaml", {"hidden": [64]}, "hidden"),
        ("studies/privacy_adult.yaml", {"channels": [8]}, "channels"),
    ],
)
def test_wrong_model_options_are_noticed(name, options, message):
    config = read(name)
    (config["shared"] if "methods" in config else config["model"]["init_args"])["model_options"] = options
    with pytest.raises((TypeError, ValueError, AssertionError), match=message):
        build_networks(config)


def on_digits(value):
    if isinstance(value, list):
        return [on_digits(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("class_path") == "AutoAttack":
        return value | {"init_args": value.get("init_args", {}) | {"steps": 2, "queries": 2}}
    name = value.get("model")
    if isinstance(name, str) and name.islower() and not name.endswith(".yaml") and name not in SMALL_NETWORKS:
        value = {key: item for key, item in value.items() if key not in ("pretrained", "model_options")}
        value["model"] = "cnn"
    result = {}
    for key, item in value.items():
        if key in STAND_INS:
            result[key] = STAND_INS[key]
        elif key == "group_severities":
            result[key] = dict(zip(["light strokes", "heavy strokes"], item.values(), strict=False))
        elif key == "steps":
            result[key] = min(item, 2)
        elif key == "class_counts":
            result[key] = (item * 10)[:10]
        elif key == "candidates":
            result[key] = on_digits(item[-1:])
        elif key not in TIED_TO_THE_ORIGINAL:
            result[key] = on_digits(item)
    return result


def run(command, config):
    Path("config_under_test.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    assert main([command, "-c", "config_under_test.yaml"]) == 0


def shortened(name):
    config = on_digits(read(name))
    return config | {"trainer": config.get("trainer", {}) | SHORT | ON_CPU | QUIET}


# Configs that differ only in what the digits and the small network stand in for make the same run.
DISTINCT = sorted({yaml.safe_dump(shortened(name)): name for name in CONFIGS}.values())


@pytest.mark.parametrize("name", DISTINCT)
def test_config_runs(name, tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    config, small = read(name), shortened(name)
    if "methods" in config:
        run("compare", small | {"seeds": 1, "tuning_seeds": 1, "output_dir": "out"})
        assert len(json.loads(Path("out/results.json").read_text())["runs"]) == len(config["methods"])
    elif "mean_runs" in config:
        run("search", small | {"mean_runs": 1.01, "output_dir": "out"})
        assert Path("out/best.ckpt").exists()
    elif name.startswith("studies/shift_"):
        run("controls", small | {"seeds": 1, "output_dir": "out"})
        assert len(json.loads(Path("out/controls.json").read_text())["predictions"]) == 5
    else:
        run("fit", {"model": {"class_path": "ERM"}, "data": {"class_path": "ShiftedDataModule"}} | small)
        (checkpoint,) = Path().rglob("*.ckpt")
        assert torch.load(checkpoint, weights_only=True)["global_step"] >= 1


def test_a_search_is_repeated_with_and_without_the_floor(capsys):
    config = on_digits(read("studies/privacy_search.yaml"))
    Path("search.yaml").write_text(yaml.safe_dump(config | {"trainer": {"max_steps": 2}, "mean_runs": 1.01}))
    runpy.run_path(str(ROOT / "studies/repeat_search.py"))["main"](Path("search.yaml"), 2)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[0] for row in rows] == ["| 0", "| 0.1"]
    assert all(float(row[-1].strip("| ")) > 1 for row in rows)
