"""Naming the target and the groups."""

import pytest

from lightning_robust.data.sources import Table
from tests.tables.support import HEADER, ROWS, csv_text, labels_of, write


def load(rows=ROWS, header=HEADER, **options):
    return Table(write("loans.csv", csv_text(rows, header)), **{"target": "outcome", **options}).load()


@pytest.mark.parametrize(
    ("rule", "names", "ids"),
    [
        ("Sex", ["female", "male"], [0, 1, 0, 1, 1, 0]),
        ("age >= 60", ["age < 60", "age >= 60"], [0, 0, 0, 1, 0, 1]),
        ("AGE>60", ["age <= 60", "age > 60"], [0, 0, 0, 1, 0, 0]),
        ("income < -0.5", ["income >= -0.5", "income < -0.5"], [0, 0, 0, 1, 0, 0]),
        ("city = Köln, Nord", ["city != Köln, Nord", "city == Köln, Nord"], [0, 1, 0, 0, 0, 1]),
        ("city != oslo", ["city == oslo", "city != oslo"], [1, 1, 0, 0, 1, 1]),
        ("age == 35.0", ["age != 35.0", "age == 35.0"], [0, 1, 0, 0, 0, 0]),
        ("age < 20 or age >= 60", ["not (age < 20 or age >= 60)", "age < 20 or age >= 60"], [0, 0, 0, 1, 1, 1]),
        ("age cut at 23, 60", ["age < 23", "23 <= age < 60", "age >= 60"], [1, 1, 1, 2, 0, 2]),
        (
            ["sex", "age > 40"],
            ["female & age <= 40", "female & age > 40", "male & age <= 40", "male & age > 40"],
            [0, 2, 1, 3, 2, 1],
        ),
    ],
)
def test_rules_give_named_groups_and_classes(rule, names, ids):
    grouped, classified = load(group=rule), load(target=rule)
    assert (grouped.group_names, grouped.train.groups.tolist()) == (names, ids)
    assert (classified.class_names, classified.train.targets.tolist()) == (names, ids)


def test_and_binds_tighter_than_or():
    groups = load(group="age < 20 or age > 40 and sex == female").train.groups
    assert groups.tolist() == [int(age < 20 or (age > 40 and sex == "female")) for age, _, _, sex, _ in ROWS]


def test_names_may_contain_the_words_and_signs_of_conditions():
    rows = [[1, "Trinidad and Tobago", "<=50K"], [0, "Peru", ">50K"]]
    header = ["a > b", "born or raised", "pay"]
    data = load(rows, header, target="pay == <=50K", group="born or raised == Trinidad and Tobago")
    assert data.train.targets.tolist() == data.train.groups.tolist() == [1, 0]
    assert load(rows, header, target="pay", group="a > b").group_names == ["a > b = 0", "a > b = 1"]


def test_numbers_are_one_class_however_written_and_sort_by_value():
    data = load([[1, label] for label in ["10", "2", "2.0", "-1", "1E+01"]], ["x", "outcome"])
    assert (data.class_names, data.train.targets.tolist()) == (["-1", "2", "10"], [2, 1, 1, 0, 2])


def test_letter_case_can_be_made_to_count():
    assert load([[1, "A"], [2, "a"], [3, "b"]], ["x", "outcome"], match_case=True).class_names == ["A", "a", "b"]


def test_renaming_merges():
    data = load(group="city", rename_groups={"oslo": "Europe", "Köln, Nord": "Europe"}, rename_classes={"denied": "no"})
    assert labels_of(data, data.train)[:3] == [("no", "São Paulo"), ("approved", "Europe"), ("approved", "Europe")]


def test_where_keeps_the_rows_that_meet_it():
    data = load(group="city", where="age > 30")
    assert data.train.sample_names() == [f"loans.csv:{line}" for line in (3, 4, 5, 7)]
    assert data.group_names == ["Köln, Nord", "Oslo"]


def test_an_empty_intersection_is_named():
    with pytest.warns(
        UserWarning, match=r"no samples.*: Köln, Nord & age < 30, Oslo & age < 30, São Paulo & age >= 30"
    ):
        data = load(group=["city", "age < 30"])
    assert data.group_names == ["Köln, Nord & age >= 30", "Oslo & age >= 30", "São Paulo & age < 30"]
    assert data.train.groups.tolist() == [2, 0, 1, 1, 2, 0]


def test_incomplete_rows_are_refused_or_counted():
    rows = [*ROWS, [30, 1.0, "Oslo", "n/a", "pending"]]
    with pytest.raises(ValueError, match=r"line 8: 'sex' is 'n/a'.*1 of 7 rows"):
        load(rows, group="sex")
    with pytest.warns(UserWarning, match=r"Left out 1 of 7 rows.*line 8"):
        data = load(rows, group="sex", drop_incomplete=True)
    assert (len(data.train), data.class_names) == (6, ["approved", "denied"])
    assert load(rows, group="sex", missing_values=[]).group_names == ["female", "male", "n/a"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "outcom"}, "no column 'outcom'. Its columns are: age, income, city, sex, outcome"),
        ({"group": "height > 2"}, "no column 'height'. Its columns are: age"),
        ({"group": "age > 99"}, "The group 'age > 99' has no samples"),
        ({"group": "age cut at 24, 25"}, "The group '24 <= age < 25' has no samples"),
        ({"group": "city == Rome"}, "'Rome', which has no samples.*Köln, Nord, Oslo, São Paulo"),
        ({"group": "age cut at 60, 20"}, "do not rise"),
        ({"group": "20 < age < 60"}, "no column '20'"),
        ({"group": "age > old"}, "'old' is not a number"),
        ({"group": "city > 3"}, "line 2: 'city' is 'São Paulo', which is not a finite number"),
        ({"group": []}, "`group` is \\[\\]"),
        ({"target": 3}, "`target` is 3"),
        ({"where": "age"}, "`where` is 'age'"),
        ({"where": "age > 99"}, "No row of loans.csv meets"),
        ({"where": "outcome == denied"}, "Every row of loans.csv has the class 'denied'"),
        ({"rename_classes": {"maybe": "no"}}, "'maybe'.*approved, denied"),
    ],
)
def test_bad_rules_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        load(**options)


def test_a_measurement_is_no_target_without_a_threshold():
    with pytest.raises(ValueError, match="give a threshold"):
        load([[1, index / 7] for index in range(30)], ["x", "outcome"])


def test_too_many_groups_are_refused():
    rows = [[index % 40, index % 41, index % 2] for index in range(200)]
    with pytest.raises(ValueError, match=r"1,640 values.*limit for a group is 1,000"):
        load(rows, ["a", "b", "outcome"], group=["a", "b"])


@pytest.mark.parametrize(
    ("renames", "expected"),
    [
        ({"f & R&D & QA": "first"}, {"sex": ["f", "f", "m", "m"], "team": ["R&D & QA", "sales"] * 2}),
        ({"f & R&D & QA": "women", "f & sales": "women"}, {"sex": ["f", "m", "m"]}),
    ],
)
def test_groups_keep_their_attributes_whatever_they_are_called(tmp_path, renames, expected):
    rows = (f"{row},{'fm'[row % 2]},{('R&D & QA', 'sales')[row // 2 % 2]},{row // 4 % 2}\n" for row in range(40))
    (tmp_path / "t.csv").write_text("x,sex,team,y\n" + "".join(rows))
    source = Table(tmp_path / "t.csv", target="y", group=["sex", "team"], rename_groups=renames)
    assert source.load().group_attributes == expected
