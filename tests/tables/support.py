"""Small tables and images, written into the test's folder."""

from pathlib import Path

import torch
from PIL import Image

HEADER = ["age", "income", "city", "sex", "outcome"]
ROWS = [
    [23, 1234.5, "São Paulo", "female", "denied"],
    [35, 25000.0, "Köln, Nord", "male", "approved"],
    [47, 87.25, "Oslo", "female", "approved"],
    [61, -1200.75, "Oslo", "male", "denied"],
    [15, 300.0, "São Paulo", "male", "approved"],
    [60, 0.5, "Köln, Nord", "female", "denied"],
]


def csv_text(rows=ROWS, header=HEADER, separator=",", number=str):
    def cell(value):
        text = number(value) if isinstance(value, float) else str(value)
        return f'"{text}"' if separator in text else text

    return "".join(separator.join(map(cell, row)) + "\n" for row in [header, *rows])


def write(name, content, encoding="utf-8"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return path


def write_image(name, grey):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (6, 8), (grey,) * 3).save(name)


def inputs_of(split):
    return split.batch(torch.arange(len(split)))[0]


def greys_of(split):
    """The grey level of each image, which says what file a row was given."""
    return (inputs_of(split).flatten(1).mean(1) * 255).round().long().tolist()


def labels_of(data, split):
    """Each row's class and group, by name."""
    classes = [data.class_names[index] for index in split.targets]
    return (
        classes
        if split.groups is None
        else list(zip(classes, [data.group_names[g] for g in split.groups], strict=True))
    )


def fitted(source):
    data = source.load()
    source.fit(data.train)
    return data
