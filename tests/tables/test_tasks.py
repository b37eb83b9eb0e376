"""Tables of text, audio, masks, amounts, several labels and preferences."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

from lightning_robust.batch import Batch
from lightning_robust.config._arguments import describe, revive
from lightning_robust.corruptions import corrupt
from lightning_robust.data import (
    CorruptedDataModule,
    DemographicDataModule,
    LongTailedDataModule,
    ShiftedDataModule,
    SourceDataModule,
)
from lightning_robust.data.sources import CelebA, CheXpert, Preferences, Split, Table
from lightning_robust.evaluation import LoaderView
from lightning_robust.evaluation._labels import stored_labels


def write(name, *lines):
    Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
    return name


def ready(source, kind=SourceDataModule, **options):
    data = kind(source, **options)
    data.setup()
    return data


def whole(split):
    return split.batch(torch.arange(len(split)))


def comments(count=200, order=1):
    """Label 2 is on five rows, and only beside label 0."""
    rows = [f'remark {i},"{"0,2" if i % 40 == 7 else i % 2}",{i / 8},{"xy"[i % 3 > 0]}' for i in range(count)]
    return write("comments.csv", "text,labels,score,site", *rows[::order])


def scenes(count=12):
    """Each image's red channel is 50 times its mask."""
    random = np.random.default_rng(0)
    for folder in ("frames", "masks"):
        Path("scenes", folder).mkdir(parents=True, exist_ok=True)
    masks = random.integers(0, 4, (count, 4, 6), np.uint8).repeat(4, 1).repeat(4, 2)
    for index, mask in enumerate(masks):
        Image.fromarray(np.stack([mask * 50, mask * 0 + 255, mask], 2)).save(f"scenes/frames/{index:02}.png")
        indexed = Image.fromarray(mask)
        indexed.putpalette([200, 0, 0, 0, 200, 0, 0, 0, 200, 9, 9, 9])
        indexed.save(f"scenes/masks/{index:02}.png")
    return masks


def segmented(**options):
    usual = {"pattern": "frames/{id}.png", "image": "file", "mask": "masks/{id}.png", "size": [16, 24]}
    return Table("scenes", target=None, **(usual | options))


def clips():
    soundfile = pytest.importorskip("soundfile")
    Path("clips").mkdir()
    for digit in (1, 2):
        for take in range(8):
            wave = (0.1 + take / 20) * np.sin(2 * np.pi * 400 * digit * np.arange(800) / 8000)
            soundfile.write(
                f"clips/{digit}_{['ann', 'bo'][take % 2]}_{take}.wav", np.stack([2 * wave, 0 * wave], 1), 8000
            )


def spoken(**options):
    usual = {"pattern": "{digit}_{speaker}_{take}.wav", "audio": "file", "target": "digit", "duration": 0.2}
    return Table("clips", **(usual | options))


def pairs(name="pairs.jsonl", numbers=range(90)):
    rows = ({"prompt": f"Why {i // 3}?\n", "chosen": f" So {i}.", "rejected": "NA"} for i in numbers)
    return write(name, *map(json.dumps, rows))


def test_text_comes_as_it_is_written():
    path = write("t.csv", "text,y", "NA,a", '"Two\nlines, ""quoted"" ",b', "?,a", "007,b")
    data = ready(Table(path, text="text", target="y"), val_fraction=0, test_fraction=0, predict_path=path)
    texts = ["NA", 'Two\nlines, "quoted" ', "?", "007"]
    assert next(iter(data.plain_train_dataloader()))[0] == next(iter(data.predict_dataloader()))[0] == texts
    assert (data.task, data.modality, data.input_shape, data.sample_rate) == ("multiclass", "text", (), None)


def test_empty_text_is_refused_or_left_out():
    path = write("t.csv", "text,y", "one,a", " ,b", "two,b")
    with pytest.raises(ValueError, match="line 3: 'text' has no text"):
        Table(path, text="text", target="y").load()
    with pytest.warns(UserWarning, match="Left out 1 of 3 rows, which lack text.*line 3"):
        assert whole(Table(path, text="text", target="y", drop_incomplete=True).load().train)[0] == ["one", "two"]


def test_joined_labels_in_three_files_without_a_header():
    source = Table(
        write("train.tsv", "Well, well\t0,2\tx", "Fine\t1\ty", "Hm\t\tz"),
        val_path=write("dev.tsv", "No\t2\tv\t"),
        test_path=write("test.tsv", "Yes\t1, joy\tw"),
        column_names=["text", "labels", "id"],
        text="text",
        target="labels",
        label_separator=",",
        class_names=write("names.txt", "joy", "fear", "anger"),
    )
    with pytest.warns(UserWarning, match="line 3: 'labels' is empty, in 1 rows"):
        data = ready(source)
    assert data.train_set.targets.tolist() == [[1, 0, 1], [0, 1, 0], [0, 0, 0]]
    assert (data.val_set.targets.tolist(), data.test_set.targets.tolist()) == ([[0, 0, 1]], [[1, 1, 0]])
    assert (data.task, data.class_names, data.train_set.targets.dtype) == (
        "multilabel",
        ["joy", "fear", "anger"],
        torch.float32,
    )


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ("NA", {}, "line 4: 'y' is 'NA', a missing value"),
        ("a|b", {}, r"looks like several labels.*Set it to '\|'"),
        ("2", {"class_names": ["a", "b"]}, "line 4: '2' is neither"),
    ],
)
def test_doubtful_joined_labels_are_refused(cell, options, message):
    with pytest.raises(ValueError, match=message):
        Table(write("t.csv", "x,y", "1,a", "2,b", f"3,{cell}"), target="y", label_separator=";", **options).load()


def test_labels_may_be_lists():
    rows = [{"text": "a", "tags": [10, 2]}, {"text": "b", "tags": [2]}]
    for table in (pa.Table.from_pylist(rows), write("t.jsonl", *map(json.dumps, rows))):
        data = Table(table, text="text", target="tags", label_separator=",").load()
        assert (data.class_names, data.train.targets.tolist()) == (["2", "10"], [[1, 1], [1, 0]])


def test_a_list_of_targets_is_read_as_the_task_says():
    path = write("t.csv", "x,a,b,c", "1,1,0.5,yes", "2,0,2.5,no", "3,0,0.5,Yes", "4,1,2.5,yes")
    assert Table(path, target=["a", "b"]).load().train.targets.tolist() == [2, 1, 0, 3]
    amounts = Table(path, target=["b", "a"], task="regression").load()
    assert amounts.train.targets.tolist() == [[0.5, 1], [2.5, 0], [0.5, 0], [2.5, 1]]
    data = ready(Table(path, target=["c", "a", "b > 1"], task="multilabel"), val_fraction=0, test_fraction=0)
    assert data.train_set.targets.tolist() == [[1, 1, 0], [0, 0, 1], [1, 0, 0], [1, 1, 1]]
    assert (data.class_names, data.class_counts.tolist()) == (["c", "a", "b > 1"], [3, 2, 2])
    assert data.source.feature_names == ["x"]
    with pytest.raises(ValueError, match="must be yes or no"):
        Table(path, target=["a", "b"], task="multilabel").load()


def test_amounts_are_held_out_from_their_whole_range_and_never_rounded():
    data = ready(
        Table(comments(500), text="text", target="score", task="regression", group="site"), DemographicDataModule
    )
    assert (data.test_set.targets * 8 / 500).histc(10, 0, 1).sub(10).abs().max() <= 1
    assert data.class_counts is None and data.num_classes == 1 and data.group_counts.sum() == len(data.train_set)
    target, _ = stored_labels(LoaderView(data.test_dataloader()), lambda batch: Batch(*batch))
    assert torch.equal(target, data.test_set.targets) and target.frac().any()


def test_a_rare_label_is_on_every_side_and_sampled_as_often_as_others():
    source = Table(comments(), text="text", target="labels", label_separator=",", group="site")
    data = ready(source, sampling="class_balanced", batch_size=200)
    assert [int(split.targets[:, 2].sum()) for split in (data.train_set, data.val_set, data.test_set)] == [3, 1, 1]
    _, target, group = whole(data.train_set)
    assert torch.equal(data.group_class_counts, torch.stack([target[group == own].sum(0) for own in (0, 1)]).long())
    torch.manual_seed(0)
    assert next(iter(data.train_dataloader()))[1][:, 2].mean() == pytest.approx(1 / 3, abs=0.1)


@pytest.mark.filterwarnings("ignore:The data or its settings have changed")
@pytest.mark.parametrize(
    "options",
    [{"target": "labels", "label_separator": ","}, {"target": "score", "task": "regression"}, {"target": None}],
)
def test_trained_texts_stay_out_of_a_table_that_was_reordered_and_grew(options):
    first = ready(Table(comments(), text="text", **options))
    later = SourceDataModule(Table(comments(260, order=-1), text="text", **options), seed=4)
    later.keep_split(first.record_split(private=False), training=False)
    later.setup()
    tested = set(whole(later.test_set)[0])
    assert tested > set(whole(first.test_set)[0]) and not tested & set(whole(first.train_set)[0])


def test_a_test_text_that_was_trained_on_is_left_out():
    test = write("test.csv", "text,site", "REMARK  3,x", "other,y")
    with pytest.warns(UserWarning, match="1 of the 2 test samples"):
        data = ready(Table(comments(), test_path=test, text="text", target="site"), val_fraction=0)
    assert whole(data.test_set)[0] == ["other"]


def test_a_second_source_is_matched_by_the_names_of_its_labels():
    options = {"text": "text", "task": "multilabel"}
    train, test = write("a.csv", "text,p,q", "u,1,0", "v,0,1"), write("b.csv", "text,p,q", "w,1,0")
    second = Table(test, target=["q", "p"], **options)
    data = ready(Table(train, target=["p", "q"], **options), test_source=second, val_fraction=0, test_fraction=0)
    assert data.test_set.targets.tolist() == [[1, 0]]


def test_preferences_keep_a_prompt_on_one_side():
    data = ready(Preferences(pairs()))
    assert (data.task, data.modality, data.num_classes) == ("preference", "text", None)
    assert Preferences(pairs()).load().train[4][0] == ("Why 1?\n", " So 4.", "NA")
    prompts = [{row[0] for row in whole(split)[0]} for split in (data.train_set, data.val_set, data.test_set)]
    assert all(prompts) and sum(map(len, prompts)) == 30
    with pytest.warns(UserWarning, match="1 of the 4 test samples"):
        data = ready(Preferences(pairs(numbers=range(89)), test_path=pairs("test.jsonl", range(89, 93))))
    assert {row[0] for row in whole(data.test_set)[0]} == {"Why 30?\n"}


def test_masks_are_palette_indices_without_the_ignored_label():
    masks = torch.from_numpy(scenes()).long()
    data = segmented(class_names=["sky", "void", "road", "car"], ignore_label="void").load()
    assert data.class_names == ["sky", "road", "car"]
    assert torch.equal(whole(data.train)[1], torch.tensor([0, -100, 1, 2])[masks])
    assert torch.equal(whole(segmented(size=8).load().train)[1], masks[:, ::2, 4:20:2])
    data = ready(segmented(), val_fraction=0, test_fraction=0)
    assert torch.equal(data.class_counts, masks.flatten().bincount())


@pytest.mark.parametrize(
    "augmentation", [True, [v2.RandomHorizontalFlip(), v2.RandomCrop((16, 24), padding=3), v2.RandomRotation(30)]]
)
def test_augmentation_moves_masks_with_their_images_and_ignores_the_border(augmentation):
    scenes()
    torch.manual_seed(0)
    images, masks = next(iter(ready(segmented(), augmentation=augmentation).train_dataloader()))
    is_border = images[:, 1] == 0
    assert is_border.any() and masks.dtype == torch.int64
    assert torch.equal(masks, torch.where(is_border, -100, (images[:, 0] * 255 / 50).round().long()))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.full((16, 24), 9, np.uint8), "03.png has the value 9"),
        (np.tile(np.uint8([1, 2, 3]), (16, 24, 1)), "03.png has colours"),
        (np.zeros((24, 16), np.uint8), "do not cover each other"),
    ],
)
def test_a_faulty_mask_is_named(mask, message):
    scenes()
    Image.fromarray(mask).save("scenes/masks/03.png")
    with pytest.raises(ValueError, match=message):
        segmented(class_names=list("abcd")).load()


def test_audio_is_mono_resampled_and_padded():
    clips()
    data = ready(spoken(group="speaker", test_where="take < 2"), DemographicDataModule, predict_path="clips")
    assert (data.modality, data.sample_rate, data.input_shape, data.group_names) == (
        "audio",
        16000,
        (3200,),
        ["ann", "bo"],
    )
    assert data.test_set.sample_names() == ["1_ann_0.wav", "1_bo_1.wav", "2_ann_0.wav", "2_bo_1.wav"]
    wave, expected = data.test_set[2][0], 0.1 * torch.sin(2 * torch.pi * 800 * torch.arange(1600) / 16000)
    assert (wave[:1600] - expected)[50:-50].abs().max() < 1e-3 and not wave[1600:].any()
    assert torch.equal(next(iter(data.predict_dataloader()))[0][8], wave)
    with pytest.warns(UserWarning, match="lasts 0.1 s, of which the first 0.05 s"):
        spoken(duration=0.05).load().train[0]


def test_a_damaged_clip_is_named_or_skipped():
    clips()
    shutil.copytree("clips", "new")
    Path("new/1_bo_1.wav").write_text("<html>")
    data = ready(spoken(), predict_path="new", skip_damaged=True)
    with pytest.warns(UserWarning, match="1_bo_1.wav is an HTML page"):
        assert len(data.predict_dataloader().dataset) == 15


@pytest.mark.filterwarnings("ignore:The data or its settings have changed")
@pytest.mark.parametrize(("make", "source"), [(clips, spoken), (scenes, segmented)])
def test_files_keep_their_side_under_another_draw(make, source):
    make()
    first, later = ready(source()), SourceDataModule(source(), seed=3, test_fraction=0.6)
    later.keep_split(first.record_split(private=False), training=False)
    later.setup()
    assert later.test_set.sample_names() == first.test_set.sample_names()


def test_file_names_that_do_not_fit_are_reported():
    clips()
    shutil.copy("clips/1_bo_1.wav", "clips/notes.wav")
    with pytest.warns(UserWarning, match=r"do not fit.*notes\.wav"):
        spoken().load()
    shutil.copy("clips/1_bo_1.wav", "clips/1_mary_jo_1.wav")
    with pytest.raises(ValueError, match="both as 1, mary, jo_1 and as 1_mary, jo, 1"):
        spoken().load()


def test_published_sets_offer_their_labels_together():
    Path("img_align_celeba").mkdir()
    Path("img_align_celeba/1.jpg").touch()
    Path("img_align_celeba/2.jpg").touch()
    write("list_attr_celeba.txt", "2", "Young Male Bald", "1.jpg 1 -1 -1", "2.jpg -1 1 1")
    write("list_eval_partition.txt", "1.jpg 0", "2.jpg 0")
    faces = CelebA(".", target="all").load()
    assert (faces.class_names, faces.train.targets.tolist()) == (["Young", "Bald"], [[1, 0], [0, 1]])
    for part, patient, cells in (
        ("train", 1, "Male,50,Frontal,AP,-1.0,"),
        ("valid", 2, "Female,50,Frontal,AP,0.0,1.0"),
    ):
        (file := Path(f"{part}/patient{patient}/a.jpg")).parent.mkdir(parents=True)
        file.touch()
        write(f"{part}.csv", "Path,Sex,Age,Frontal/Lateral,AP/PA,Edema,Fracture", f"{file},{cells}")
    scans = CheXpert(".", target="all", uncertain="positive").load()
    assert scans.class_names == ["Edema", "Fracture"]
    assert (scans.train.targets.tolist(), scans.test.targets.tolist()) == ([[1, 0]], [[0, 1]])


def test_the_corrupted_datamodule_serves_text():
    data = ready(SourceDataModule(Table(comments(), text="text", target="site"), batch_size=7), CorruptedDataModule)
    texts = [text for batch in data.corrupted_dataloader("typos", 5) for text in batch[0]]
    assert texts == corrupt(whole(data.test_set)[0], "typos", 5, seed=0) != whole(data.test_set)[0]


def test_a_shift_keeps_real_targets():
    source = Table(comments(), features=["site"], target="score", task="regression")
    data = ready(source, ShiftedDataModule, shift=torch.neg, train_on_shifted=True)
    assert torch.equal(data.shifted_test_set.targets, data.test_set.targets) and data.train_set.task == "regression"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ready(segmented(), mixing="mixup"), "one class per image"),
        (lambda: ready(segmented(), LongTailedDataModule), "thins classes"),
        (lambda: ready(segmented(), augmentation=transforms.RandomHorizontalFlip()), "cannot take a mask"),
        (lambda: ready(Preferences(pairs()), sampling="class_balanced"), "has no classes"),
        (lambda: Table("a.csv", target=None), "`target` is None"),
        (lambda: Table("a.csv", target="y", text="a", audio="b"), "only one of"),
        (lambda: Table("a.csv", target="y", image="a", mask="b"), "With `mask`, set"),
        (lambda: Split(torch.zeros(2, 1), [[1, 2], [0, 1]], task="multilabel"), "a row of 0 and 1"),
    ],
)
def test_what_cannot_work_is_refused(call, message):
    scenes()
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("source", [segmented(), spoken(sample_rate=8000), Preferences("a.jsonl", group="topic")])
def test_a_source_is_rebuilt_from_its_description(source):
    assert vars(revive(describe(source))) == vars(source)
