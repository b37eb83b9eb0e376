"""Each config in configs/tasks trains and tests, as it is shipped, on a few files in its dataset's own layout."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from lightning_robust.cli import main
from tests.support import ROOT

QUICK = {"max_epochs": 1, "limit_train_batches": 2, "accelerator": "cpu", "devices": 1, "enable_progress_bar": False}


def place(name):
    (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
    return path


def write(name, lines):
    place(name).write_text("\n".join(lines) + "\n")


def picture(name, seed, shape=(18, 24, 3), values=256):
    Image.fromarray(np.random.default_rng(seed).integers(0, values, shape, np.uint8)).save(place(name))


def banking77():
    for part in ("train", "test"):
        write(f"banking77/{part}.csv", ["text,category", *(f"A {part} request {i},intent_{i % 3}" for i in range(18))])


def goemotions():
    write("goemotions/labels.txt", ["joy", "fear", "neutral"])
    for part in ("train", "dev", "test"):
        write(f"goemotions/{part}.tsv", [f"Well, {part} {i}\t{['0,1', '2'][i % 2]}\te{part}{i}" for i in range(8)])


def celeba_attributes():
    rows = [f"{i}.jpg " + " ".join(str(2 * (i >> bit & 1) - 1) for bit in range(3)) for i in range(24)]
    write("celeba/list_attr_celeba.txt", ["24", "Bald Male Young", *rows])
    write("celeba/list_eval_partition.txt", [f"{i}.jpg {i // 8}" for i in range(24)])
    for i in range(24):
        picture(f"celeba/img_align_celeba/{i}.jpg", i)


def law_school():
    rows = [f"{30 + i / 4},{2 + i % 7 / 4},{['Black', 'White'][i % 2]},1,{i / 30 - 1:.2f},1" for i in range(60)]
    write("tabular_regression/law_school.csv", ["LSAT,UGPA,race,sex,ZFYA,PF", *rows])


def camvid():
    write("camvid/classes.txt", ["sky", "road", "car", "void"])
    for i, part in enumerate(["train", "train", "val", "test"]):
        picture(f"camvid/{part}/0001TP_{i}.jpg", i)
        picture(f"camvid/{part}annot/0001TP_{i}.png", i, (18, 24), 4)


def spoken_digits():
    import soundfile

    for i in range(32):
        name = f"fsdd/recordings/{i % 2}_{['jackson', 'theo'][i // 2 % 2]}_{i // 4 + 3}.wav"
        soundfile.write(place(name), np.random.default_rng(i).uniform(-0.5, 0.5, 2000), 8000)


def case(files, key, *marks):
    return pytest.param(files, key, id=files.__name__, marks=marks)


DOWNLOADS = pytest.mark.pretrained, pytest.mark.slow
CASES = [
    case(banking77, "worst_class_accuracy", *DOWNLOADS),
    case(goemotions, "macro_f1", *DOWNLOADS),
    case(celeba_attributes, "worst_group_accuracy", pytest.mark.slow),
    case(law_school, "worst_group_mae"),
    case(camvid, "worst_class_iou", pytest.mark.slow),
    case(spoken_digits, "worst_group_accuracy", *DOWNLOADS),
]


def test_every_config_has_a_case():
    assert {path.stem for path in (ROOT / "configs/tasks").iterdir()} == {case.id for case in CASES}


@pytest.mark.parametrize(("files", "key"), CASES)
def test_config_trains_and_tests(files, key, downloads, capsys):
    files()
    Path("quick.yaml").write_text(yaml.safe_dump({"trainer": QUICK}))
    assert main(["fit", "-c", str(ROOT / f"configs/tasks/{files.__name__}.yaml"), "-c", "quick.yaml"]) == 0
    assert main(["test", "--ckpt_path", str(next(Path().rglob("*.ckpt")))]) == 0
    assert f"test/{key}" in capsys.readouterr().out
