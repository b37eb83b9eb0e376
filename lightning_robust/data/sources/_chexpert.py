"""CheXpert."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from lightning_robust._checks import one_of
from lightning_robust.data.sources._column_source import AnnotatedImages
from lightning_robust.data.tables._reader import read_table
from lightning_robust.data.tables._sheet import Categories, Sheet

_COLUMNS = ("Path", "Sex", "Age", "Frontal/Lateral", "AP/PA")
_FINDINGS = (
    *("No Finding", "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema"),
    *("Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other"),
    *("Fracture", "Support Devices"),
)
_UNCERTAIN = {"drop": None, "negative": "0", "positive": "1"}
# A path may begin with the release's top folder, whose name users change.
_PATH = re.compile(r"(?:.*/)?((?:train|valid)/(patient\d+)/.+)")


class CheXpert(AnnotatedImages):
    """Chest X-rays with 14 findings (Irvin et al., 2019), split by patient. ``valid.csv`` is the test set.

    A finding such as ``Edema`` gives the labels ``not Edema`` and ``Edema``; one that the report does not mention
    counts as absent. All views are used, unless `where` is ``Frontal/Lateral == Frontal``.

    Args:
        root: The folder of ``train.csv`` and ``valid.csv``, or the folder that holds it as ``CheXpert-v1.0-small``.
        target: A column, a condition, bins or a list of these. ``all`` gives every finding but
            the group's as a multi-label target; for some of them, list those and set ``task="multilabel"``.
        group: Written like `target`.
        uncertain: What an uncertain finding counts as: ``negative``, ``positive``, or ``drop`` to leave its
            row out, with a warning, if the target or the group depends on it.
        size: The side of a square, or (height, width).
        channels: 1 for grey, 3 to repeat it as RGB.
    """

    mirror_keeps_label = False
    _why_incomplete = " An unknown sex counts as no value, and so does an uncertain finding with `uncertain='drop'`."
    _layout = (
        "Register at https://stanfordmlgroup.github.io/competitions/chexpert/ and unpack the archive there: "
        "train.csv, valid.csv, train/ and valid/."
    )

    def __init__(
        self,
        root: str | Path = "data/chexpert",
        *,
        target: str | list[str] = "Pleural Effusion",
        group: str | list[str] | None = "Sex",
        uncertain: str = "drop",
        size: int | list[int] = 224,
        channels: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(root, target=target, group=group, size=size, channels=channels, **kwargs)
        self.uncertain = one_of("uncertain", uncertain, _UNCERTAIN)

    def _read(self) -> Sheet:
        train, test = (read_table(self._find(name), _COLUMNS) for name in ("train.csv", "valid.csv"))
        findings = [train.find(finding) for finding in _FINDINGS if train.has(finding)]
        sheet = train.followed_by(test, required=[*_COLUMNS, *findings])
        for finding in findings:
            sheet = sheet.recoded(finding, {"": "0", "0": "0", "1": "1", "-1": _UNCERTAIN[self.uncertain]})
        sheet = sheet.recoded("Sex", {"Female": "female", "Male": "male", "Unknown": None})
        return _with_patients(replace(sheet, flags=frozenset(findings)))

    def _units(self, sheet: Sheet) -> Categories:
        return sheet.categories("patient")

    def _image_files(self, sheet: Sheet) -> tuple[Path, list[str]]:
        return sheet.path.parent, sheet.texts("Path")


def _with_patients(sheet: Sheet) -> Sheet:
    files, patients = [], []
    for row, path in enumerate(sheet.texts("Path")):
        found = _PATH.fullmatch(path.replace("\\", "/"))
        if found is None:
            raise ValueError(
                f"{sheet.place(row)}: the path {path!r} names no patient. Write it as train/patient00001/study1/"
                "view1_frontal.jpg, or read other layouts with Table."
            )
        files.append(found[1])
        patients.append(found[2])
    return sheet.with_column("Path", pa.array(files)).with_column("patient", pa.array(patients))
