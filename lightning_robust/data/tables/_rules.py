"""The one way to name a target or a group: ``race``, ``age >= 60``, ``age cut at 15, 60``, or a list of these."""

import itertools
import math
import operator
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightning_robust.data.tables._sheet import Categories, Sheet, listing
from lightning_robust.data.tables._warnings import warn_of_merged_values, warn_of_placeholders

MAX_LABELS = {"class": 100_000, "group": 1_000}

_COMPARISON = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|<|>|=)\s*(.+?)\s*")
_CUT = re.compile(r"\s*(.+?)\s+cut at\s+(.+)", re.IGNORECASE)
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


class _Comparison(NamedTuple):
    column: str
    sign: str
    value: str


def as_list(names: str | Sequence[str] | None) -> list[str]:
    return [] if names is None else [names] if isinstance(names, str) else list(names)


def check_rules(option: str, rules: str | Sequence[str]) -> str | list[str]:
    """Refuse what cannot name a column, before any file is read."""
    listed = as_list(rules) if isinstance(rules, str | list | tuple) else []
    if not listed or not all(isinstance(rule, str) and rule.strip() for rule in listed):
        raise ValueError(
            f"`{option}` is {rules!r}. Give a column's name, a condition such as 'age >= 60', or a list of these."
        )
    return rules if isinstance(rules, str) else listed


def columns_in(rules: str | Sequence[str] | None, sheet: Sheet | None = None) -> list[str]:
    """The columns of `sheet` that `rules` read. Without a sheet, every name that could be one."""
    names = []
    for rule in as_list(rules):
        cut = _CUT.fullmatch(rule)
        parts = [cut[1]] if cut else [test.column for tests in _parse_condition(rule) for test in tests]
        if sheet is None:
            names += [rule, *parts]
        else:
            names += map(sheet.find, parts if parts and not sheet.has(rule) else [rule])
    return list(dict.fromkeys(names))


def rows_where(sheet: Sheet, condition: str, option: str = "where") -> np.ndarray:
    """A mask of the rows that meet `condition`. A row without a value does not."""
    is_flag = sheet.has(condition) and sheet.find(condition) in sheet.flags
    if not is_flag and (sheet.has(condition) or not _parse_condition(condition)):
        raise ValueError(f"`{option}` is {condition!r}. Give a condition such as 'age >= 18' or 'site == north'.")
    codes = _apply(sheet, condition, "group", name_column=False).codes
    rows, undecided = codes == 1, codes < 0
    if not rows.any():
        raise ValueError(f"No row of {sheet.path} meets `{option}`: {condition!r}. Loosen the condition.")
    if "!=" in condition and undecided.any():
        # `region != EU` seems to promise all other rows, and NA may be North America.
        warnings.warn(
            f"`{option}` also leaves out {undecided.sum():,} rows with no value for {condition!r}. The first is "
            f"{sheet.place(undecided.argmax())}. If a text such as NA is a value there, set `missing_values`.",
            stacklevel=2,
        )
    return rows


def read_labels(sheet: Sheet, rules: str | Sequence[str], kind: str) -> list[Categories]:
    """What each rule says of each row. `kind` is ``class`` or ``group``."""
    listed = as_list(rules)
    return [_apply(sheet, rule, kind, name_column=kind == "group" or len(listed) > 1) for rule in listed]


def intersect(sheet: Sheet, parts: Sequence[Categories], kind: str) -> Categories:
    """One label per combination that occurs, from `parts` that have no missing rows."""
    for codes, names in parts:
        if empty := [names[index] for index in np.flatnonzero(np.bincount(codes, minlength=len(names)) == 0)]:
            raise ValueError(
                f"The {kind} {empty[0]!r} has no samples in {sheet.path}. Change the condition or the threshold."
            )
    _check_count(sheet, math.prod(len(names) for _, names in parts), kind, "The intersection")
    joint = np.ravel_multi_index([codes for codes, _ in parts], [len(names) for _, names in parts])
    everything = [" & ".join(names) for names in itertools.product(*(names for _, names in parts))]
    occurs = np.bincount(joint, minlength=len(everything)) > 0
    if not occurs.all():
        absent = listing(itertools.compress(everything, ~occurs), 20)
        warnings.warn(f"{sheet.path} has no samples of these, so they form no {kind}: {absent}.", stacklevel=2)
    return without_unused(Categories(joint, everything))


def without_unused(labels: Categories) -> Categories:
    occurs = np.bincount(labels.codes, minlength=len(labels.names)) > 0
    return Categories((occurs.cumsum() - 1)[labels.codes], list(itertools.compress(labels.names, occurs)))


def renamed(sheet: Sheet, labels: Categories, new_names: Mapping[str, str] | None, option: str) -> Categories:
    """Give labels other names. Labels that end up with one name are merged."""
    index = {sheet.value_key(name): position for position, name in enumerate(labels.names)}
    names = list(labels.names)
    for old, new in (new_names or {}).items():
        if sheet.value_key(str(old)) not in index:
            raise ValueError(f"`{option}` has the key {old!r}. The names to choose from are: {listing(labels.names)}.")
        names[index[sheet.value_key(str(old))]] = str(new)
    merged = {name: position for position, name in enumerate(dict.fromkeys(names))}
    return Categories(np.array([merged[name] for name in names])[labels.codes], list(merged))


def is_plain_column(sheet: Sheet, rule: str) -> bool:
    return sheet.has(rule) and sheet.find(rule) not in sheet.flags


def _apply(sheet: Sheet, rule: str, kind: str, *, name_column: bool) -> Categories:
    if not sheet.has(rule):
        if cut := _CUT.fullmatch(rule):
            return _cut(sheet, sheet.find(cut[1]), re.split(r"[,\s]+", cut[2].strip()), rule)
        if alternatives := _parse_condition(rule):
            return _condition(sheet, alternatives, rule)
    column = sheet.find(rule)
    if column in sheet.flags:
        return Categories(_compare(sheet, _Comparison(column, ">", "0"), rule), [f"not {column}", column])
    return _values(sheet, column, kind, name_column=name_column)


def _values(sheet: Sheet, column: str, kind: str, *, name_column: bool) -> Categories:
    written = sheet.distinct(column)[1]
    # Leaves room for a few spellings of each value, and spares a column of measurements the slow sorting.
    if len(written) > 4 * MAX_LABELS[kind]:
        _check_count(sheet, len(written), kind, repr(column))
    codes, names = sheet.labels(column)
    _check_count(sheet, len(names), kind, repr(column))
    if len(names) > 20 and len(names) > 0.9 * len(sheet):
        raise ValueError(
            f"In {sheet.path}, {column!r} has {len(names):,} values in {len(sheet):,} rows, so nearly every row would "
            f"be a {kind} of its own. Choose another column, or give a threshold such as '{column} >= 10'."
        )
    warn_of_merged_values(sheet, column)
    says_little = any(re.fullmatch(r"[-\d.,]+|yes|no|true|false|y|n", name, re.IGNORECASE) for name in names)
    return Categories(codes, [f"{column} = {name}" for name in names] if name_column and says_little else names)


def _cut(sheet: Sheet, column: str, edges: Sequence[str], rule: str) -> Categories:
    thresholds = [_threshold(edge, rule) for edge in edges]
    if thresholds != sorted(set(thresholds)):
        raise ValueError(f"The thresholds in {rule!r} do not rise. List them from lowest to highest.")
    values = sheet.numbers(column, f"Correct it, or drop the thresholds from {rule!r}.")
    warn_of_placeholders(sheet, column, values)
    between = [f"{low} <= {column} < {high}" for low, high in itertools.pairwise(edges)]
    names = [f"{column} < {edges[0]}", *between, f"{column} >= {edges[-1]}"]
    return Categories(np.where(np.isnan(values), -1, np.digitize(values, thresholds)), names)


def _parse_condition(rule: str) -> list[list[_Comparison]]:
    """Comparisons joined by ``and``, in alternatives joined by ``or``. Empty if `rule` is no condition."""
    words = re.split(r"(\s+(?:and|or)\s+)", rule, flags=re.IGNORECASE)
    alternatives = [[words[0]]]
    for joint, text in zip(words[1::2], words[2::2], strict=True):
        if not (_COMPARISON.fullmatch(text) and _COMPARISON.fullmatch(alternatives[-1][-1])):
            # The word is part of a name, as in "country == Trinidad and Tobago".
            alternatives[-1][-1] += joint + text
        elif joint.strip().lower() == "and":
            alternatives[-1].append(text)
        else:
            alternatives.append([text])
    found = [[_COMPARISON.fullmatch(text) for text in texts] for texts in alternatives]
    parsed = [[_Comparison(m[1], "==" if m[2] == "=" else m[2], m[3]) for m in tests if m] for tests in found]
    return [tests for tests in parsed if tests]


def _condition(sheet: Sheet, alternatives: list[list[_Comparison]], rule: str) -> Categories:
    alternatives = [[test._replace(column=sheet.find(test.column)) for test in tests] for tests in alternatives]
    outcomes = [np.stack([_compare(sheet, test, rule) for test in tests]) for tests in alternatives]
    holds = np.any([(outcome == 1).all(0) for outcome in outcomes], axis=0)
    fails = np.all([(outcome == 0).any(0) for outcome in outcomes], axis=0)
    name = " or ".join(" and ".join(" ".join(test) for test in tests) for tests in alternatives)
    column, sign, value = alternatives[0][0]
    opposite = f"{column} {_OPPOSITES[sign]} {value}" if sum(map(len, alternatives)) == 1 else f"not ({name})"
    return Categories(np.select([holds, fails], [1, 0], -1), [opposite, name])


def _compare(sheet: Sheet, test: _Comparison, rule: str) -> np.ndarray:
    """1 where the comparison holds, 0 where it does not, and -1 where the cell is missing."""
    if test.sign in _ORDERINGS:
        threshold = _threshold(test.value, rule)
        values = sheet.numbers(test.column, f"Correct it, or use == in place of {test.sign} in {rule!r}.")
        warn_of_placeholders(sheet, test.column, values)
        return np.where(np.isnan(values), -1, _ORDERINGS[test.sign](values, threshold))
    codes, names = sheet.labels(test.column)
    warn_of_merged_values(sheet, test.column)
    keys, wanted = list(map(sheet.value_key, names)), sheet.value_key(test.value.strip("'\""))
    if wanted not in keys:
        raise ValueError(
            f"{rule!r} asks for {test.value!r}, which has no samples in {sheet.path}. The values of "
            f"{test.column!r} are: {listing(names, 50)}."
        )
    return np.where(codes < 0, -1, (codes == keys.index(wanted)) == (test.sign == "=="))


def _threshold(text: str, rule: str) -> float:
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        raise ValueError(
            f"In {rule!r}, {text!r} is not a number. Write thresholds as in 'age >= 15 and age < 60' or "
            "'score cut at 0.5, 2', with a decimal point."
        )
    return float(text)


def _check_count(sheet: Sheet, count: int, kind: str, subject: str) -> None:
    if count > MAX_LABELS[kind]:
        raise ValueError(
            f"{subject} has {count:,} values in {sheet.path}, and the limit for a {kind} is {MAX_LABELS[kind]:,}. "
            "Use fewer columns, or thresholds such as 'age cut at 30, 60'."
        )
