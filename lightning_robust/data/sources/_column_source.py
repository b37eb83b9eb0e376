"""Sources whose labels are columns, so that any column can be the target or the group."""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch

from lightning_robust._checks import one_of
from lightning_robust._files import valid_text
from lightning_robust.data._local_files import local_path
from lightning_robust.data.sources._base import Source, SourceData
from lightning_robust.data.sources._images import ImageFiles, channel_count, height_and_width, unlabelled_images
from lightning_robust.data.sources._split import Inputs, Split
from lightning_robust.data.tables import _rules
from lightning_robust.data.tables._sheet import Categories, Sheet, listing
from lightning_robust.data.tables._values import Values, read_amounts, read_flags

TRAIN, VAL, TEST = range(3)
_PART_NAMES = ("training", "validation", "test")
_TASKS = ("multiclass", "binary", "multilabel", "regression")


class ColumnSource(Source):
    """Turns the rows of a table into splits.

    Args:
        target: What to predict: a column, a condition such as ``age >= 60``, bins such as
            ``age cut at 15, 60``, or a list of these for their intersections.
        group: The groups, written like `target`; None for no groups.
        task: How to read `target`. ``regression`` takes each column as an amount, and ``multilabel`` each column
            or condition as a label that is yes or no. By default, and for ``binary``, a row has one class.
        where: A condition; only the rows that meet it are used.
        rename_classes: New names for classes. Classes that get one name are merged.
        rename_groups: The same for groups.
    """

    #: Whether rows without a target or a group are left out with a warning, rather than refused.
    drop_incomplete = False
    _why_incomplete = ""
    _refuses_shared_units = True

    def __init__(
        self,
        *,
        target: str | list[str] | None,
        group: str | list[str] | None,
        task: Literal["multiclass", "binary", "multilabel", "regression"] | None = None,
        where: str | None = None,
        rename_classes: dict[str, str] | None = None,
        rename_groups: dict[str, str] | None = None,
    ) -> None:
        self.task = task
        self._task = self._default_task() if task is None else one_of("task", task, _TASKS)
        is_optional = target is None and self._task not in _TASKS
        self.target = None if is_optional else _rules.check_rules("target", target)  # type: ignore[arg-type]
        self.group = None if group is None else _rules.check_rules("group", group)
        self.where, self.rename_classes, self.rename_groups = where, rename_classes, rename_groups

    def load(self) -> SourceData:
        sheet = self._read()
        if self.where is not None:
            sheet = sheet.select(_rules.rows_where(sheet, self.where))
        task = "multilabel" if self._task == "multiclass" and self._means_all(sheet) else self._task
        values = self._values(sheet, task)
        sheet, complete, labels, attributes = self._label(sheet, task, values)
        classes, groups = labels.get("class"), labels.get("group")
        parts, units = self._parts(sheet), self._units(sheet)
        _check_parts(sheet, parts, classes, units if self._refuses_shared_units else None)
        inputs, names = self._inputs(sheet)
        group_ids, unit_ids = (None if found is None else torch.from_numpy(found.codes) for found in (groups, units))
        if classes is not None:
            targets, class_names, task = torch.from_numpy(classes.codes), classes.names, "multiclass"
        elif values is not None:
            targets, class_names = self._renamed_values(sheet, values[0][complete], values[1], task)
        else:
            targets, class_names = self._other_targets(sheet, inputs)
        everything = Split(inputs, targets, group_ids, unit_ids, names=names, task=task)
        train, val, test = (everything.select(torch.from_numpy(np.flatnonzero(parts == part))) for part in range(3))
        return SourceData(
            train=train,
            val=val or None,
            test=test or None,
            class_names=class_names,
            group_names=None if groups is None else groups.names,
            group_attributes=attributes or None,
            unit_names=None if units is None else list(map(sheet.value_key, units.names)),
        )

    @abstractmethod
    def _read(self) -> Sheet:
        """All rows. If there are two files, the second is the test set."""

    @abstractmethod
    def _inputs(self, sheet: Sheet) -> tuple[Inputs, Sequence[str]]:
        """Each row's inputs and name."""

    def _parts(self, sheet: Sheet) -> np.ndarray:
        """Each row's split."""
        return np.where(sheet.files == 0, TRAIN, TEST)

    def _units(self, sheet: Sheet) -> Categories | None:
        """Each row's person or patient."""
        return None

    def _rules(self) -> list[str]:
        return [rule for rules in (self.target, self.group, self.where) for rule in _rules.as_list(rules)]

    def _default_task(self) -> str:
        return "multiclass"

    def _is_complete(self, sheet: Sheet) -> np.ndarray:
        """Which rows have their inputs."""
        return np.ones(len(sheet), bool)

    def _means_all(self, sheet: Sheet) -> bool:
        return self.target == "all" and bool(sheet.flags) and not sheet.has("all")

    def _target_rules(self, sheet: Sheet) -> list[str]:
        if not self._means_all(sheet):
            return _rules.as_list(self.target)
        # Within a group, the attribute that defines it is constant.
        return [name for name in sheet.columns if name in sheet.flags - set(_rules.columns_in(self.group, sheet))]

    def _values(self, sheet: Sheet, task: str) -> Values | None:
        read = {"regression": read_amounts, "multilabel": read_flags}.get(task)
        return None if read is None else read(sheet, self._target_rules(sheet))

    def _other_targets(self, sheet: Sheet, inputs: Inputs) -> tuple[Any, list[str]]:
        """The targets and the class names where no column holds them."""
        return torch.zeros(len(sheet), dtype=torch.long), []

    def _renamed_values(self, sheet: Sheet, values: np.ndarray, names: list[str], task: str) -> tuple[Any, list[str]]:
        places, names = _rules.renamed(
            sheet, Categories(np.arange(len(names)), names), self.rename_classes, "rename_classes"
        )
        if task == "regression" and len(names) < len(places):
            raise ValueError("Two regression targets have one name. List each once, and give them different names.")
        merged = np.stack([values[:, places == place].max(1) for place in range(len(names))], 1)
        return torch.from_numpy(merged[:, 0] if task == "regression" and len(names) == 1 else merged), names

    def _label(
        self, sheet: Sheet, task: str, values: Values | None
    ) -> tuple[Sheet, np.ndarray, dict[str, Categories], dict[str, list[str]]]:
        """The complete rows, their mask, their ``class`` and ``group`` if any, and the groups' attributes."""
        given = {"class": self.target if task in ("multiclass", "binary") else None, "group": self.group}
        rules = {kind: rule for kind, rule in given.items() if rule is not None}
        found = {kind: _rules.read_labels(sheet, rule, kind) for kind, rule in rules.items()}
        has_values = self._is_complete(sheet) & (values is None or ~np.isnan(values[0]).any(1))
        complete = np.all([has_values, *(part.codes >= 0 for parts in found.values() for part in parts)], axis=0)
        if not complete.all():
            self._report_incomplete(sheet, complete)
            sheet = sheet.select(complete)
        labels, attributes = {}, {}
        for kind, parts in found.items():
            parts = [Categories(codes[complete], names) for codes, names in parts]
            for index, rule in enumerate(_rules.as_list(rules[kind])):
                # A value may have occurred only in rows that were left out; a condition's sides must both remain.
                if _rules.is_plain_column(sheet, rule):
                    parts[index] = _rules.without_unused(parts[index])
            option = "rename_classes" if kind == "class" else "rename_groups"
            labels[kind] = _rules.renamed(sheet, _rules.intersect(sheet, parts, kind), getattr(self, option), option)
            if kind == "group" and len(parts) > 1:
                attributes = _attributes(dict(zip(rules[kind], parts, strict=True)), labels[kind])
        if task == "binary" and len(labels["class"].names) > 2:
            raise ValueError(
                f"`task` is 'binary', but {sheet.path} has the classes {listing(labels['class'].names, 12)}. Write "
                "`target` as a condition, or leave out `task`."
            )
        if "class" in labels and len(labels["class"].names) < 2:
            raise ValueError(
                f"Every row of {sheet.path} has the class {labels['class'].names[0]!r}. Choose a `target` with at "
                "least two values."
            )
        return sheet, complete, labels, attributes

    def _report_incomplete(self, sheet: Sheet, complete: np.ndarray) -> None:
        row = complete.argmin()
        only_row = sheet.select(np.arange(len(sheet)) == row)
        columns = _rules.columns_in([*self._target_rules(sheet), *_rules.as_list(self.group)], sheet)
        cause, lacking = f"{sheet.place(row)}: there is no text", "a target or a group"
        if self._is_complete(only_row)[0]:
            column = next((name for name in columns if only_row.categories(name).codes[0] < 0), columns[0])
            written = sheet.cell(column, row)
            state = f"is {written!r}, a missing value" if written else "has no value"
            cause = f"{sheet.place(row)}: {column!r} {state}"
        if not self._is_complete(sheet).all():
            lacking = "text, a target or a group"
        count = f"{(~complete).sum():,} of {len(sheet):,} rows"
        if not complete.any():
            raise ValueError(f"{cause}. No row has both a target and a group. Choose other columns.")
        if not self.drop_incomplete:
            remedy = "Fill them in, or set `drop_incomplete` to leave them out."
            raise ValueError(f"{cause}. In all, {count} lack {lacking}. {remedy}")
        warnings.warn(
            f"Left out {count}, which lack {lacking}. The first is {cause}.{self._why_incomplete}",
            stacklevel=2,
        )


class AnnotatedImages(ColumnSource):
    """A published set of images with a table of annotations.

    Args:
        root: The dataset's folder, or the folder above it.
        size: The side of a square, or (height, width), to which images are scaled and cropped.
        channels: 3 for RGB, 1 for grey.
    """

    # Users cannot be asked to complete a publisher's files.
    drop_incomplete = True
    is_benchmark = True
    #: Which files to get and how to lay them out, to end a message with.
    _layout: ClassVar[str]

    def __init__(self, root: str | Path, *, size: int | list[int], channels: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        height_and_width(size)
        self.root, self.size, self.channels = root, size, channel_count(channels)

    def load_unlabelled(self, path: Path) -> Split:
        return unlabelled_images(path, size=self.size, channels=self.channels)

    @abstractmethod
    def _image_files(self, sheet: Sheet) -> tuple[Path, list[str]]:
        """A folder, and each row's file below it."""

    def _inputs(self, sheet: Sheet) -> tuple[Inputs, Sequence[str]]:
        folder, names = self._image_files(sheet)
        prefix = f"{folder}/"
        images = ImageFiles([prefix + name for name in names], size=self.size, channels=self.channels)
        images.check_present()
        return images, list(map(valid_text, names))

    def _find(self, *names: str, inside: Path | None = None) -> Path:
        return find_file(inside or Path(self.root), names, type(self).__name__, self._layout)


def find_file(root: Path, names: Sequence[str], dataset: str, layout: str) -> Path:
    """The first of `names` that exists in `root`, else in a folder of `root` that is named after the dataset."""
    root = local_path(root)
    below = sorted(entry for entry in root.glob("*/") if entry.name.lower().startswith(dataset.lower()))
    for folder in (root, *below):
        for name in names:
            if (folder / name).exists():
                return folder / name
    raise FileNotFoundError(f"Found no {names[0]} of {dataset} in {root.absolute()}. {layout}")


def _attributes(parts: dict[str, Categories], groups: Categories) -> dict[str, list[str]]:
    """Each attribute's value in every group, but for attributes whose values `rename_groups` has merged."""
    members = np.unique(groups.codes, return_index=True)[1]
    return {
        rule: [names[code] for code in codes[members]]
        for rule, (codes, names) in parts.items()
        if (codes == codes[members][groups.codes]).all()
    }


def _check_parts(sheet: Sheet, parts: np.ndarray, classes: Categories | None, units: Categories | None) -> None:
    if not (parts == TRAIN).any():
        raise ValueError(f"{sheet.path} has no training rows. Check `where` and the split.")
    if classes is not None and (is_untrained := ~np.isin(classes.codes, classes.codes[parts == TRAIN])).any():
        row = is_untrained.argmax()
        raise ValueError(
            f"{sheet.place(row)}: the class {classes.names[classes.codes[row]]!r} occurs in no training row. Correct "
            "its spelling, merge it with another through `rename_classes`, or leave it out with `where`."
        )
    if units is not None:
        first_rows = np.zeros(len(units.names), np.int64)
        first_rows[units.codes[::-1]] = np.arange(len(sheet))[::-1]
        is_split = parts != parts[first_rows[units.codes]]
        if is_split.any():
            row = is_split.argmax()
            first = first_rows[units.codes[row]]
            raise ValueError(
                f"{units.names[units.codes[row]]!r} is in both the {_PART_NAMES[parts[first]]} set "
                f"({sheet.place(first)}) and the {_PART_NAMES[parts[row]]} set ({sheet.place(row)}), which would "
                "inflate the scores. Keep all of its rows on one side."
            )
