"""What a user sees of the library, through public names only, as plain values.

`record_release` stores these under ``release/``, and `test_release` compares today's with the stored ones.
"""

import contextlib
import csv
import functools
import io
import json
import re
import shlex
import warnings
from pathlib import Path
from unittest import mock

import torch
import yaml
from lightning.pytorch import LightningModule

from lightning_robust import ERM, SAM, RobustModule, callbacks
from lightning_robust.attacks import PGD
from lightning_robust.cli import main
from lightning_robust.data import (
    CorruptedDataModule,
    DemographicDataModule,
    LongTailedDataModule,
    ShiftedDataModule,
    SourceDataModule,
    sources,
)
from lightning_robust.nuisance import LowRankCovariance
from lightning_robust.reports import audit, compare
from tests.compatibility import datasets
from tests.support import quiet_trainer

RELEASE = Path(__file__).resolve().parent / "release"
#: Stands for a value that is not pinned, under a key that is.
ANY = "any"
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]


def run(*arguments):
    """What the command printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    assert not status, f"lightning-robust {arguments} ended with status {status}"
    return printed.getvalue()


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_csv(path):
    return list(csv.reader(Path(path).read_text(encoding="utf-8-sig").splitlines()))


# Which rows are held out


def table(path="rows.csv", **options):
    return sources.Table(path, target="outcome", **{"features": ["amount", "hours", "city", "sex"], **options})


def photo_table(**options):
    return sources.Table("photos.csv", target="kind", group="site", image="file", size=8, **options)


def served(source, datamodule=SourceDataModule, **options):
    return lambda: datamodule(source(), **options)


SPLITS = {
    "Digits": (None, SourceDataModule),
    "Digits, another seed and shares": (None, served(sources.Digits, seed=3, val_fraction=0.05, test_fraction=0.3)),
    "Digits, long-tailed": (None, LongTailedDataModule),
    "Digits, corrupted": (None, CorruptedDataModule),
    "Digits, shifted": (None, ShiftedDataModule),
    "MNIST": (datasets.mnist, served(sources.MNIST)),
    "FashionMNIST": (datasets.mnist, served(sources.FashionMNIST, seed=1)),
    "MNIST, a random class order": (datasets.mnist, served(sources.MNIST, LongTailedDataModule, class_order=2, seed=1)),
    "MNIST, a step": (
        datasets.mnist,
        served(sources.MNIST, LongTailedDataModule, profile="step", imbalance_ratio=4, max_per_class=12),
    ),
    "MNIST, one rare class": (
        datasets.mnist,
        served(sources.MNIST, LongTailedDataModule, profile="single", rare_class=8, imbalance_ratio=6),
    ),
    "CIFAR10": (datasets.cifar, served(sources.CIFAR10)),
    "CIFAR10, long-tailed": (datasets.cifar, served(sources.CIFAR10, LongTailedDataModule, imbalance_ratio=5)),
    "CIFAR100": (datasets.cifar, served(sources.CIFAR100)),
    "TinyImageNet": (datasets.tiny_imagenet, served(sources.TinyImageNet)),
    "ImageFolder": (datasets.photos, served(lambda: sources.ImageFolder("photos"))),
    "ImageFolder, imbalanced already": (
        datasets.photos,
        served(lambda: sources.ImageFolder("photos"), LongTailedDataModule),
    ),
    "ImageFolder, thinned further": (
        datasets.photos,
        served(lambda: sources.ImageFolder("photos"), LongTailedDataModule, imbalance_ratio=8),
    ),
    "ImageFolder, with a test folder": (datasets.divided_photos, served(lambda: sources.ImageFolder("divided"))),
    "ImageList": (datasets.photos, served(lambda: sources.ImageList(".", size=8))),
    "ImageList, with a test list": (datasets.photos, served(lambda: sources.ImageList(".", test="test.txt", size=8))),
    "ImageNetLT": (datasets.photos, served(lambda: sources.ImageNetLT(".", size=8))),
    "INaturalist2018": (datasets.photos, served(lambda: sources.INaturalist2018(".", size=8))),
    "FrozenFeatures": (
        datasets.photos,
        served(lambda: sources.FrozenFeatures(photo_table(unit="person"), model="test_resnet", input_size=16)),
    ),
    "Adult": (datasets.census, served(sources.Adult, DemographicDataModule)),
    "Dutch": (datasets.census, served(sources.Dutch, DemographicDataModule)),
    "UTKFace": (datasets.utkface, served(lambda: sources.UTKFace(size=8), DemographicDataModule)),
    "CelebA": (datasets.celeba, served(lambda: sources.CelebA(size=8), DemographicDataModule)),
    "FairFace": (datasets.fairface, served(lambda: sources.FairFace(size=8), DemographicDataModule)),
    "LFW": (datasets.lfw, served(lambda: sources.LFW(size=8), DemographicDataModule)),
    "CheXpert": (datasets.chexpert, served(lambda: sources.CheXpert(size=8), DemographicDataModule)),
    "Table": (datasets.tables, served(table)),
    "Table, another seed": (datasets.tables, served(table, seed=7)),
    "Table, with groups": (datasets.tables, served(lambda: table(group="sex"), DemographicDataModule)),
    "Table, with units": (datasets.tables, served(lambda: table(group="sex", unit="person"), seed=2)),
    "Table, with a column of three parts": (datasets.tables, served(lambda: table(split="part"))),
    "Table, with a column of two parts": (datasets.tables, served(lambda: table(split="half", unit="person"))),
    "Table, with a test file": (datasets.tables, served(lambda: table("first.csv", test_path="second.csv"))),
    "Table, with a test source": (
        datasets.tables,
        lambda: SourceDataModule(table("first.csv"), test_source=table("second.csv")),
    ),
    "Table, long-tailed": (datasets.tables, served(table, LongTailedDataModule, imbalance_ratio=12)),
    "Table, of images with units, corrupted": (
        datasets.photos,
        lambda: CorruptedDataModule(DemographicDataModule(photo_table(unit="person"))),
    ),
}


@contextlib.contextmanager
def stand_in_weights():
    """Asking timm for published weights gives weights that follow from their position."""
    import timm

    create = timm.create_model

    def create_offline(model_name, pretrained=False, **options):
        network = create(model_name, **options)
        if pretrained:
            for weight in network.parameters():
                weight.data.copy_(torch.arange(weight.numel()).double().square().sin().view_as(weight) / 4)
        return network

    with mock.patch.object(timm, "create_model", create_offline):
        yield


def split(name):
    write, make = SPLITS[name]
    if write:
        write()
    with stand_in_weights() if name == "FrozenFeatures" else contextlib.nullcontext():
        data = make()
        data.setup()
    seen = {"class_names": data.class_names, "group_names": data.group_names}
    for part in ("train", "val", "test"):
        samples = getattr(data, f"{part}_set")
        seen[part] = " | ".join(samples.sample_names())
        seen[f"{part}_targets"] = " ".join(map(str, samples.targets.tolist()))
    return seen


# Checkpoints

TABLE = {
    "class_path": "Table",
    "init_args": {
        "path": "rows.csv",
        "target": "outcome",
        "group": "sex",
        "features": ["amount", "hours", "city", "sex"],
    },
}
PHOTO_TABLE = {
    "class_path": "Table",
    "init_args": {
        "path": "photos.csv",
        "target": "kind",
        "group": "site",
        "unit": "person",
        "image": "file",
        "size": 8,
    },
}
FOLDER = {"class_path": "ImageFolder", "init_args": {"root": "photos"}}


def described(class_path, **arguments):
    return {"class_path": class_path, "init_args": arguments}


SMALL = {"model": "mlp", "model_options": {"hidden": [6]}, "learning_rate": 0.02}
TABLE_DATA = described("DemographicDataModule", source=TABLE, test_fraction=0.4)
#: The method, the data, and the new samples to predict.
FITS = {
    "demographic_table": (described("ERM", **SMALL), TABLE_DATA, "new.csv"),
    "corrupted_table": (
        described("GroupDRO", **SMALL),
        described(
            "CorruptedDataModule",
            datamodule=described("DemographicDataModule", source=PHOTO_TABLE, augmentation=False),
            corruptions=["contrast"],
            severities=[3],
        ),
        "new",
    ),
    "numbered_folders": (
        described("ERM", **SMALL),
        described("SourceDataModule", source=FOLDER, augmentation=False),
        "new",
    ),
    "pretrained": (
        described(
            "ERM",
            model="test_vit",
            pretrained=True,
            learning_rate=0.02,
            model_options={"embed_dim": 4, "depth": 1, "num_heads": 1, "patch_size": 16},
        ),
        described("SourceDataModule", source=FOLDER, augmentation=False),
        "new",
    ),
    "private_table": (described("DPSGD", target_epsilon=4.0, target_delta=1e-4, **SMALL), TABLE_DATA, "new.csv"),
}


def write_training_files():
    datasets.tables()
    datasets.photos()


def predictions(name):
    """What the stored checkpoint says of its test set and of new samples, given nothing but its path."""
    checkpoint, (_, data, new) = RELEASE / f"{name}.ckpt", FITS[name]
    inner = "datamodule." if data["class_path"] == "CorruptedDataModule" else ""
    seen = {}
    for key, flags in {"test_set": [], "new": [f"--data.{inner}predict_path={new}"]}.items():
        run("predict", f"--ckpt_path={checkpoint}", f"--output={key}_predictions.csv", *flags, *QUIET)
        header, *rows = read_csv(f"{key}_predictions.csv")
        seen[key] = [header, *([*row[:2], *map(float, row[2:])] for row in rows)]
    return seen


def photo_data():
    return DemographicDataModule(photo_table(unit="person"), augmentation=False)


def scores_from_python(name):
    """A stored checkpoint, tested on a DataModule that is built anew."""
    data = {
        "demographic_table": lambda: DemographicDataModule(table(group="sex"), test_fraction=0.4),
        "private_table": lambda: DemographicDataModule(table(group="sex"), test_fraction=0.4),
        "corrupted_table": lambda: CorruptedDataModule(photo_data(), ["contrast"], [3]),
    }.get(name, lambda: SourceDataModule(sources.ImageFolder("photos")))()
    module = RobustModule.load_from_checkpoint(RELEASE / f"{name}.ckpt")
    (scores,) = quiet_trainer().test(module, data, verbose=False)
    return without_random_values(scores)


def checkpoint(name):
    write_training_files()
    return predictions(name) | {"scores": scores_from_python(name)}


def without_random_values(scores):
    """Keeps every key, and only the values that no random draw decides."""
    return {
        key: ANY if re.search("tdi|drift|robust|attack|_low|_high", key) else value for key, value in scores.items()
    }


# Callbacks on a LightningModule that is not this library's


class Plain(LightningModule):
    """Takes the brightest of an image's first three rows for its class."""

    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3)), torch.nn.Linear(3, 3)
        with torch.no_grad():
            rows = torch.eye(3, 8).view(3, 1, 8, 1).expand(3, 3, 8, 8).flatten(1)
            self.body[1].weight.copy_(rows / 8 + torch.arange(576.0).view(3, 192).square().remainder(7).sub(2) / 5)
            self.body[1].bias.zero_()
            self.head.weight.copy_(torch.eye(3))
            self.head.bias.zero_()

    def forward(self, inputs):
        return self.head(self.body(inputs))

    def validation_step(self, batch, batch_idx):
        pass

    def test_step(self, batch, batch_idx):
        pass


CALLBACKS = {
    "AttackEvaluation": lambda: callbacks.AttackEvaluation(),
    "AttackEvaluation, named": lambda: callbacks.AttackEvaluation(
        PGD(steps=2), name="quick", class_counts=[150, 50, 5]
    ),
    "CorruptionEvaluation": lambda: callbacks.CorruptionEvaluation(["contrast", "brightness"], [1, 5], resamples=20),
    "CorruptionEvaluation, named": lambda: callbacks.CorruptionEvaluation("contrast", 5, name="dull", resamples=20),
    "DriftEvaluation": lambda: callbacks.DriftEvaluation(),
    "DriftEvaluation, with a covariance": lambda: callbacks.DriftEvaluation(LowRankCovariance(torch.eye(192, 2))),
    "LongTailEvaluation": lambda: callbacks.LongTailEvaluation([150, 50, 5]),
    "ParityEvaluation": lambda: callbacks.ParityEvaluation(),
}


def callback(name):
    datasets.photos()
    data = DemographicDataModule(photo_table(), test_fraction=0.5, val_fraction=0.5)
    trainer, module = quiet_trainer(callbacks=[CALLBACKS[name]()]), Plain()
    scores = trainer.validate(module, data, verbose=False) + trainer.test(module, data, verbose=False)
    return without_random_values({key: value for stage in scores for key, value in stage.items()})


# Audits

CLEAN_HEADLINES = ("accuracy", "balanced_accuracy", "worst_class_accuracy", "worst_group_accuracy")
AUDITS = ["table", "private table against a baseline", "images"]
CLEAN_ONLY = {"corruptions": [], "attack_budgets": [], "verbose": False}


def key_paths(node, path=""):
    if isinstance(node, dict):
        return {found for key, item in node.items() for found in (f"{path}.{key}", *key_paths(item, f"{path}.{key}"))}
    return {found for item in node for found in key_paths(item, f"{path}[]")} if isinstance(node, list) else set()


def without_prose(node):
    if isinstance(node, dict):
        return {key: ANY if key in ("note", "skipped") else without_prose(item) for key, item in node.items()}
    return [without_prose(item) for item in node] if isinstance(node, list) else node


def audited(name):
    write_training_files()
    if name == "table":
        run("audit", f"--ckpt_path={RELEASE / 'demographic_table.ckpt'}", "--device=cpu", "--output_dir=audit")
    elif name == "private table against a baseline":
        private, plain = (
            RobustModule.load_from_checkpoint(RELEASE / f"{kind}_table.ckpt") for kind in ("private", "demographic")
        )
        data = DemographicDataModule(table(group="sex"), test_fraction=0.4)
        audit(private, data, "audit", baseline=plain, thresholds=["accuracy >= 0.1"], **CLEAN_ONLY)
    else:
        data = DemographicDataModule(photo_table(), test_fraction=0.6)
        audit(Plain(), data, "audit", corruptions=["contrast"], attack_budgets=[8 / 255], quick=True, verbose=False)
    figures, (header, *rows) = read_json("audit/audit.json"), read_csv("audit/audit.csv")
    return {
        "summary": {headline: figures["summary"][headline] for headline in CLEAN_HEADLINES},
        **{section: without_prose(figures[section]) for section in ("data", "classes", "confusions", "groups")},
        "json_keys": dict.fromkeys(sorted(key_paths(figures)), ANY),
        "csv_header": header,
        "csv_figures": dict.fromkeys(sorted({row[0] for row in rows}), ANY),
    }


def compare_from_python(folder):
    """Classes rather than descriptions, which name their runs by another rule."""
    options = {"shared": {"model": "linear"}, "trainer": {"max_epochs": 1, "accelerator": "cpu"}, "seeds": 1}
    methods = {"ERM": ERM, "SAM": functools.partial(SAM, rho=0.1)}
    return compare(methods, TABLE_DATA, output_dir=folder, progress=False, **options)


# The command line

_TRAINING = "--model=ERM --data=SourceDataModule"
_TRAINER_FLAGS = "--seed_everything=4 --ckpt_path=null --weights_only=true --trainer.max_epochs=2"
#: The flags that a command needs, and a value for each of the others.
COMMANDS = {
    "fit": (_TRAINING, _TRAINER_FLAGS),
    "validate": (_TRAINING, f"{_TRAINER_FLAGS} --verbose=false"),
    "test": (_TRAINING, f"{_TRAINER_FLAGS} --verbose=false"),
    "predict": (_TRAINING, f"{_TRAINER_FLAGS} --output=a.csv"),
    "demo": ("", "--seeds=2 --output_dir=out"),
    "audit": (
        "--data=SourceDataModule",
        "--ckpt_path=a.ckpt --model=resnet18 --model_options='{drop_rate: 0.1}' --baseline_ckpt_path=a.ckpt "
        "--baseline=mlp --output_dir=out --thresholds=[accuracy>=0.5] --quick=true --split=val --max_samples=9 "
        "--corruptions=[fog] --severity=2 --attack_budgets=[0.25,8/255] --examples=2 --name=new --baseline_name=old "
        "--device=cpu --seed=4",
    ),
    "compare": (
        "--methods=[ERM,CAR] --data=SourceDataModule",
        "--trainer.max_epochs=2 --shared.model=linear --seeds=[4,5] --baseline=CAR --output_dir=out --stage=val "
        "--metrics=[accuracy] --select=[accuracy,loss] --tuning_seeds=2 --seeded_data_arguments=[seed]",
    ),
    "controls": (
        "--model=PMH --data=ShiftedDataModule",
        "--trainer.max_epochs=2 --seeds=2 --metric=accuracy --tolerance=0.1 --candidates='[{weight: 2}]' "
        "--others='{ERM: ERM}' --output_dir=out --stage=val",
    ),
    "search": (
        "--model=DPSGD --data=SourceDataModule --candidates='{learning_rate: [0.1, 0.2]}'",
        "--trainer.max_epochs=2 --mean_runs=3 --distribution=poisson --monitor=val/loss --mode=min --output_dir=out",
    ),
    "export": (
        "--ckpt_path=a.ckpt",
        "--output_dir=out --model=torch.nn.Identity --data=SourceDataModule --input_shape=[4] --onnx=false",
    ),
}


def flags(command):
    """The long options that ``--help`` lists, without those of the classes that a command takes."""
    entries = re.findall(r"^  (?:-\w[^,\n]*, )?--(\w+)(?=[ ,\n])", run(command, "--help"), flags=re.MULTILINE)
    return sorted(set(entries))


def command_line(command):
    """How the parser reads the defaults, and a value for every flag."""
    Path("a.ckpt").write_bytes((RELEASE / "demographic_table.ckpt").read_bytes())
    needed, others = map(shlex.split, COMMANDS[command])
    seen = {"flags": dict.fromkeys(flags(command), ANY)}
    for key, given in {"defaults": needed, "given": [*needed, *others]}.items():
        with warnings.catch_warnings(action="ignore"):
            config = yaml.safe_load(run(command, *given, "--print_config"))
        # A section holds a class's own arguments, which `public_names.json` covers. No default is as good as none.
        seen[key] = {flag: ANY if isinstance(value, dict) or value is None else value for flag, value in config.items()}
    return seen


OBSERVATIONS = {
    "splits": (split, list(SPLITS)),
    "checkpoints": (checkpoint, list(FITS)),
    "callbacks": (callback, list(CALLBACKS)),
    "audits": (audited, AUDITS),
    "commands": (command_line, list(COMMANDS)),
}
