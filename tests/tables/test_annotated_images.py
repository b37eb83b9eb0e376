"""The demographic image datasets, from made-up rows and plain grey images in the published layouts."""

from pathlib import Path

import pytest

from lightning_robust.data import DemographicDataModule
from lightning_robust.data.sources import LFW, CelebA, CheXpert, FairFace, UTKFace
from tests.tables.support import greys_of, labels_of, write, write_image


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (UTKFace, "<age>_<gender>_<race>"),
        (CelebA, "list_eval_partition.txt and img_align_celeba.zip"),
        (FairFace, "fairface_label_val.csv"),
        (LFW, "lfw-deepfunneled/"),
        (CheXpert, "train.csv, valid.csv"),
    ],
)
def test_missing_files_are_named_with_their_place(source, message):
    with pytest.raises(FileNotFoundError, match=f"nowhere.*{message}"):
        source("nowhere").load()


def write_utkface():
    names = ["14_0_0_201701.jpg", "15_1_2_201702 .jpg", "59_0_4_201703jpg", "60_1_1_201704.jpg", "61_1_201705.jpg"]
    for index, name in enumerate(names):
        write_image(f"data/UTKFace/{name}.chip.jpg", 10 * index)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("root", ["data", "data/UTKFace"])
def test_utkface_keeps_a_name_whose_missing_field_is_not_needed(root):
    write_utkface()
    write("data/UTKFace/._14_0_0_201701.jpg", "")
    data = UTKFace(root, size=4).load()
    assert labels_of(data, data.train)[0] == ("male", "age < 15 or age >= 60")
    assert (data.train.targets.tolist(), data.train.groups.tolist()) == ([0, 1, 0, 1, 1], [1, 0, 0, 1, 1])
    assert greys_of(data.train) == [0, 10, 20, 30, 40]


def test_utkface_names_what_it_leaves_out():
    write_utkface()
    write_image("data/UTKFace/holiday.jpg", 0)
    with pytest.warns(UserWarning) as caught:
        data = UTKFace(group="race", size=4).load()
    stray, incomplete = (str(warning.message) for warning in caught)
    assert "holiday.jpg" in stray
    assert "61_1_201705.jpg.chip.jpg: 'race' has no value" in incomplete
    assert [group for _, group in labels_of(data, data.train)] == ["White", "Asian", "Other", "Black"]


ATTRIBUTES = "4\r\nBlond_Hair Male Young \r\n1.jpg  1 -1  1\r\n2.jpg -1  1  1\r\n3.jpg -1 -1 -1\r\n4.jpg  1  1 -1\r\n"
PARTITIONS = "4.jpg 2\r\n1.jpg 0\r\n2.jpg 0\r\n3.jpg 1\r\n"


def write_celeba(attributes=ATTRIBUTES, partitions=PARTITIONS, *, kaggle=False):
    if kaggle:
        attributes = "image_id," + "\n".join(",".join(line.split()) for line in attributes.splitlines()[1:])
        partitions = "image_id,partition\n" + partitions.replace(" ", ",")
    write(f"data/celeba/list_attr_celeba.{'csv' if kaggle else 'txt'}", attributes)
    write(f"data/celeba/list_eval_partition.{'csv' if kaggle else 'txt'}", partitions)
    for index in range(1, 5):
        write_image(f"data/celeba/{'img_align_celeba/' * (1 + kaggle)}{index}.jpg", 10 * index)


@pytest.mark.parametrize("kaggle", [False, True])
def test_celeba(kaggle):
    write_celeba(kaggle=kaggle)
    data = CelebA("data", size=4).load()
    assert (data.class_names, data.group_names) == (["not Blond_Hair", "Blond_Hair"], ["not Male", "Male"])
    assert labels_of(data, data.train) == [("Blond_Hair", "not Male"), ("not Blond_Hair", "Male")]
    assert [greys_of(split) for split in (data.train, data.val, data.test)] == [[10, 20], [30], [40]]
    data = CelebA(target="blond hair", group=["gender", "Young"], size=4).load()
    assert labels_of(data, data.test) == [("Blond_Hair", "male & not Young")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"attributes": "<!DOCTYPE html><title>Quota exceeded</title>"}, "list_attr_celeba.txt is an HTML page"),
        ({"attributes": ATTRIBUTES.replace("4\r", "5\r")}, "announces 5 rows, but the file has 4"),
        ({"attributes": ATTRIBUTES[:-5]}, "line 6 has 3 cells"),
        ({"attributes": ATTRIBUTES.replace("-1 -1 -1", "-1 0 -1")}, "line 5: 'Male' is '0'"),
        ({"attributes": ATTRIBUTES.replace("3.jpg", "2.jpg")}, "line 5: '2.jpg' is listed twice"),
        ({"attributes": ATTRIBUTES.split("\n", 2)[2]}, "lacks the line of attribute names"),
        ({"partitions": PARTITIONS[:-9]}, "line 5: '3.jpg' is not in .*list_eval_partition.txt"),
        ({"partitions": PARTITIONS.replace("4.jpg 2", "4.jpg 3")}, "partition.txt, line 1: 'partition' is '3'"),
    ],
)
def test_celeba_faults_are_placed(files, message):
    write_celeba(**files)
    with pytest.raises(ValueError, match=message):
        CelebA().load()


def test_celeba_names_an_unknown_column_and_a_missing_image():
    write_celeba()
    with pytest.raises(ValueError, match=r"no column 'Blonde'.*Blond_Hair, Male, Young, gender"):
        CelebA(target="Blonde").load()
    Path("data/celeba/img_align_celeba/3.jpg").unlink()
    with pytest.raises(FileNotFoundError, match=r"3\.jpg"):
        CelebA().load()


def write_fairface(ages=("3-9", "10-19", "more than 70"), true="True"):
    for part in ("train", "val"):
        rows = [
            f"{part}/{index}.jpg,{age},{['Male', 'Female'][index % 2]},East Asian,{true if index else 'False'}\n"
            for index, age in enumerate(ages)
        ]
        write(f"data/fairface/fairface_label_{part}.csv", "file,age,gender,race,service_test\n" + "".join(rows))
        for index in range(3):
            write_image(f"data/fairface/{part}/{index}.jpg", 10 * index + 100 * (part == "val"))


@pytest.mark.parametrize("young", [("3-9", "10-19"), ("03-Sep", "Oct-19"), ("9-Mar", "19-Oct")])
def test_fairface_ages_survive_a_spreadsheet(young):
    write_fairface((*young, "more than 70"), "TRUE")
    data = FairFace(target="age", group="min_age >= 10", size=4).load()
    assert data.class_names == ["3-9", "10-19", "more than 70"]
    assert (data.test.targets.tolist(), data.test.groups.tolist()) == ([0, 1, 2], [0, 1, 1])
    assert (greys_of(data.train), data.val, greys_of(data.test)) == ([0, 10, 20], None, [100, 110, 120])
    assert len(FairFace(where="service_test == True").load().train) == 2


def test_fairface_refuses_a_date_that_it_cannot_undo():
    write_fairface(("3-9", "43739", "20-29"))
    with pytest.raises(ValueError, match=r"fairface_label_train\.csv, line 3: 'age' is '43739'"):
        FairFace().load()


def test_training_on_one_face_dataset_and_testing_on_another():
    write_celeba(ATTRIBUTES.replace("2.jpg -1  1  1", "2.jpg -1  1 -1"))
    write_fairface()
    data = DemographicDataModule(
        CelebA(target="gender", group="Young", size=4),
        test_source=FairFace(
            group="min_age < 40", size=4, rename_groups={"min_age < 40": "Young", "min_age >= 40": "not Young"}
        ),
    )
    data.setup("test")
    assert labels_of(data, data.test_set) == [("male", "Young"), ("female", "Young"), ("male", "not Young")]


def write_lfw(people=2):
    rows = []
    for person in range(people):
        for number, smile in ((1, "1.234"), (12, "-0.25")):
            rows.append(f"Made Up {person}\t{number}\t{person % 2 - 0.5}\t{smile}\n")
            write_image(f"data/lfw/lfw-deepfunneled/Made_Up_{person}/Made_Up_{person}_{number:04}.jpg", 10 * number)
    write("data/lfw/lfw_attributes.txt", "# Attributes, v1\n#\tperson\timagenum\tMale\tSmiling\n" + "".join(rows))


@pytest.mark.filterwarnings("error::UserWarning")
def test_lfw_scores_mean_yes_where_positive():
    write_lfw()
    data = LFW("data", size=4).load()
    assert labels_of(data, data.train)[1:3] == [("not Smiling", "not Male"), ("Smiling", "Male")]
    assert greys_of(data.train) == [10, 120, 10, 120]
    data = LFW(target="Smiling < 1", group="gender").load()
    assert labels_of(data, data.train)[1:3] == [("Smiling < 1", "female"), ("Smiling >= 1", "male")]


def test_lfw_is_split_by_person():
    write_lfw(people=20)
    data = DemographicDataModule(LFW(size=4))
    data.setup("fit")
    people = [{name.split("/")[0] for name in s.sample_names()} for s in (data.train_set, data.val_set, data.test_set)]
    assert all(people) and sum(map(len, people)) == 20


def write_chexpert(top="CheXpert-v1.0-small/", test_patient=9):
    tables = {
        "train": [(1, "Female", "Frontal", "1.0"), (1, "Female", "Lateral", ""), (2, "Male", "Frontal", "0.0"),
                  (3, "Male", "Frontal", "-1.0"), (4, "Unknown", "Frontal", "1.0")],
        "valid": [(test_patient, "Male", "Frontal", "1.0")],
    }  # fmt: skip
    for part, rows in tables.items():
        text = "Path,Sex,Age,Frontal/Lateral,AP/PA,Edema,Pleural Effusion\n"
        for patient, sex, view, finding in rows:
            file = f"{part}/patient{patient:05}/study1/{view}.jpg"
            write_image(f"data/CheXpert-v1.0-small/{file}", 10 * patient)
            text += f"{top}{file},{sex},{20 * patient},{view},,-1.0,{finding}\n"
        write(f"data/CheXpert-v1.0-small/{part}.csv", text)


@pytest.mark.parametrize("top", ["CheXpert-v1.0-small/", "CheXpert-v1.0/", ""])
def test_chexpert_leaves_out_uncertain_findings_and_an_unknown_sex_aloud(top):
    write_chexpert(top)
    with pytest.warns(UserWarning, match=r"Left out 2 of 6 rows.*train\.csv, line 5.*uncertain"):
        data = CheXpert("data", size=4).load()
    assert labels_of(data, data.train)[:2] == [("Pleural Effusion", "female"), ("not Pleural Effusion", "female")]
    assert (greys_of(data.train), data.train.units.tolist(), greys_of(data.test)) == ([10, 10, 20], [0, 0, 1], [90])
    assert data.train[0][0].shape == (1, 4, 4)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("policy", "label"), [("positive", 1), ("negative", 0)])
def test_chexpert_policies_and_views(policy, label):
    write_chexpert()
    source = CheXpert("data", group="Age >= 60", uncertain=policy, where="Frontal/Lateral == Frontal")
    assert source.load().train.targets.tolist() == [1, 0, label, 1]


def test_chexpert_refuses_a_patient_on_both_sides():
    write_chexpert(test_patient=2)
    with pytest.raises(ValueError, match=r"'patient00002' is in both.*train\.csv, line 4.*valid\.csv, line 2"):
        CheXpert("data", group=None, uncertain="negative").load()
