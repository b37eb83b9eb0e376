"""A tiny dataset for every source, computed without a random generator so that it is the same everywhere.

The stored results depend on these files. Add new datasets beside them, and leave these as they are.
"""

import pickle
import struct
from pathlib import Path

import numpy as np
from PIL import Image


def scatter(*keys):
    """An integer below 1009 that looks unrelated to `keys`."""
    value = 17
    for key in keys:
        value = pow(value * 31 + key + 2, 5, 1009)
    return value


def write(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_image(path, label, index):
    """An 8×8 image with a bright row for its class. The content is PNG under any name, as JPEG decoders differ."""
    pixels = np.array([scatter(index, label, place) % 120 for place in range(192)], dtype=np.uint8).reshape(8, 8, 3)
    pixels[label % 8] += 120
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, format="PNG")


def pixels(count, size):
    return ((np.arange(count)[:, None] * 7 + np.arange(size) * (1 + np.arange(count)[:, None] // 256)) % 256).astype(
        "B"
    )


def tables():
    """``rows.csv`` has unequal classes and groups, three rows per person, and two columns for a split."""
    rows = ["amount,hours,city,sex,person,part,half,outcome"]
    for row in range(240):
        label = [0, 0, 0, 0, 0, 1, 1, 2][scatter(row, 1) % 8]
        sex = "female" if scatter(row, 2) % 3 == 0 else "male"
        amount = scatter(row, 3) / 50 + (12 * label if sex == "male" else -4 * label)
        city = ["Oslo", "Lima", "Pune", "?"][scatter(row, 4) % 4]
        part, half = ["train", "train", "train", "val", "test"][row // 3 % 5], "train" if row < 180 else "test"
        outcome = ["repaid", "late", "lost"][label]
        rows.append(f"{amount:.2f},{scatter(row, 5) % 40},{city},{sex},p{row // 3},{part},{half},{outcome}")
    write("rows.csv", rows)
    write("first.csv", rows[:121])
    write("second.csv", [rows[0], *rows[121:161]])
    write("new.csv", ["sex,city,hours,amount", "male,Lima,3,31.5", "female,Oslo,20,-2", "male,,39,8.25"])


def photos():
    """Folders whose names sort differently as text and as numbers, and a table and lists of the same images."""
    table, listed = ["file,kind,site,person"], []
    for label, (name, count) in enumerate({"1": 30, "2": 20, "10": 12}.items()):
        for index in range(count):
            write_image(f"photos/{name}/{index}.png", label, index)
            table.append(f"photos/{name}/{index}.png,kind {name},{'ab'[scatter(index, label) % 2]},{name}-{index // 2}")
            listed.append(f"photos/{name}/{index}.png {label}")
        write_image(f"new/{name}.png", label, 99)
    write("photos.csv", table)
    for name in ("train", "ImageNet_LT_train", "iNaturalist18_train"):
        write(f"{name}.txt", [line for place, line in enumerate(listed) if place % 5 > 1])
    for place, names in enumerate([("ImageNet_LT_val",), ("test", "ImageNet_LT_test", "iNaturalist18_val")]):
        for name in names:
            write(f"{name}.txt", listed[place::5])


def divided_photos():
    for start, (part, count) in enumerate({"train": 12, "test": 3}.items()):
        for label, name in enumerate(["cat", "dog"]):
            for index in range(count):
                write_image(f"divided/{part}/{name}/{index}.png", label, 50 * start + index)


def mnist():
    Path("data").mkdir()
    for part, count in (("train", 200), ("t10k", 20)):
        arrays = {"images-idx3": pixels(count, 784).reshape(-1, 28, 28), "labels-idx1": (np.arange(count) * 7 % 10)}
        for kind, array in arrays.items():
            header = struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape)
            Path(f"data/{part}-{kind}-ubyte").write_bytes(header + array.astype("B").tobytes())


def cifar():
    for folder, meta, key, classes, counts in (
        (
            "cifar-10-batches-py",
            "batches.meta",
            "label",
            10,
            {f"data_batch_{n}": 30 for n in range(1, 6)} | {"test_batch": 10},
        ),
        ("cifar-100-python", "meta", "fine_label", 100, {"train": 400, "test": 100}),
    ):
        Path("data", folder).mkdir(parents=True)
        for start, (name, count) in enumerate(counts.items()):
            content = {"data": pixels(count, 3072) + start, f"{key}s": [row * 7 % classes for row in range(count)]}
            Path("data", folder, name).write_bytes(pickle.dumps(content, protocol=2))
        names = {f"{key}_names": [str(label) for label in range(classes)]}
        Path("data", folder, meta).write_bytes(pickle.dumps(names, protocol=2))


def tiny_imagenet():
    root = "data/tiny-imagenet-200"
    for label, wnid in enumerate(["n02", "n01"]):
        write_image(f"{root}/val/images/val_{label}.JPEG", label, 99)
        for index in range(15):
            write_image(f"{root}/train/{wnid}/images/{wnid}_{index}.JPEG", label, index)
    write(f"{root}/wnids.txt", ["n02", "n01"])
    write(f"{root}/val/val_annotations.txt", ["val_0.JPEG\tn02\t0\t0\t7\t7", "val_1.JPEG\tn01\t0\t0\t7\t7"])


def census():
    def adult(row, end=""):
        sex, income = ["Male", "Female"][scatter(row, 1) % 2], ["<=50K", "<=50K", ">50K"][scatter(row, 2) % 3]
        person = f"{20 + row % 50}, Private, {1000 + row}, Masters, 14, Divorced, Sales, Unmarried, Other"
        return f"{person}, {sex}, {row}, 0, 40, Peru, {income}{end}"

    write("data/adult/adult.data", map(adult, range(60)))
    write("data/adult/adult.test", ["|1x3 Cross validator", *(adult(row, ".") for row in range(60, 72))])
    rows = (
        f"{['male', 'female'][scatter(row, 1) % 2]},{row % 12},{row // 12},{scatter(row, 2) % 2}" for row in range(72)
    )
    write("data/dutch/dutch.csv", ["sex,age,edu_level,occupation", *rows])


def utkface():
    for index in range(48):
        age, gender = 1 + scatter(index, 1) % 80, scatter(index, 2) % 2
        write_image(f"data/UTKFace/{age}_{gender}_{index % 5}_2017{index:04}.jpg.chip.jpg", gender, index)


def celeba():
    signs = [[1 - 2 * (scatter(index, column) % 2) for column in (1, 2)] for index in range(40)]
    write(
        "data/celeba/list_attr_celeba.txt",
        [40, "Blond_Hair Male", *(f"{i}.jpg {a} {b}" for i, (a, b) in enumerate(signs))],
    )
    write("data/celeba/list_eval_partition.txt", (f"{index}.jpg {[0, 0, 0, 1, 2][index % 5]}" for index in range(40)))
    for index in range(40):
        write_image(f"data/celeba/img_align_celeba/{index}.jpg", 0, index)


def fairface():
    for part, indices in (("train", range(40)), ("val", range(40, 48))):
        rows = ["file,age,gender,race,service_test"]
        for index in indices:
            write_image(f"data/fairface/{part}/{index}.jpg", 0, index)
            gender, race = ["Male", "Female"][scatter(index) % 2], ["Black", "Indian"][index % 2]
            rows.append(f"{part}/{index}.jpg,20-29,{gender},{race},True")
        write(f"data/fairface/fairface_label_{part}.csv", rows)


def lfw():
    rows = ["# Attributes", "#\tperson\timagenum\tMale\tSmiling"]
    for person in range(24):
        for number in range(1, 2 + person % 3):
            write_image(f"data/lfw/lfw-deepfunneled/Made_Up_{person}/Made_Up_{person}_{number:04}.jpg", number, person)
            rows.append(f"Made Up {person}\t{number}\t{person % 2 - 0.5}\t{scatter(person, number) % 2 - 0.5}")
    write("data/lfw/lfw_attributes.txt", rows)


def chexpert():
    for part, patients in (("train", range(20)), ("valid", range(20, 24))):
        rows = ["Path,Sex,Age,Frontal/Lateral,AP/PA,Pleural Effusion"]
        for patient in patients:
            for study in range(1 + patient % 3):
                file = f"{part}/patient{patient:05}/study{study}/view1_frontal.jpg"
                write_image(f"data/chexpert/{file}", study, patient)
                sex, finding = ["Male", "Female"][patient % 2], scatter(patient, study) % 2
                rows.append(f"CheXpert-v1.0-small/{file},{sex},50,Frontal,AP,{finding}.0")
        write(f"data/chexpert/{part}.csv", rows)
