"""Hold-outs, long-tail profiles, groups and transfer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_robust.data import DemographicDataModule, LongTailedDataModule, SourceDataModule
from lightning_robust.data.sources import MNIST, ImageFolder
from lightning_robust.facts import DataFacts
from tests.data.files import Counted, ready, save_image, write_mnist


def long_tail(counts, **options):
    return ready(LongTailedDataModule(Counted(counts), **{"val_fraction": 0, "test_fraction": 0, **options}))


def rows(split):
    return set(split.rows.tolist())


@pytest.mark.parametrize(
    ("classes", "size", "published"),
    [
        (10, 5000, [20431, 13996, 12406, 11203]),
        (100, 500, [19573, 12608, 10847, 9502]),
        (200, 500, [39072, 25082, 21549, 18836]),
    ],
)
def test_published_counts(classes, size, published):
    assert [len(long_tail([size] * classes, imbalance_ratio=r).train_set) for r in (10, 50, 100, 200)] == published


@pytest.mark.parametrize(
    ("counts", "options", "expected"),
    [
        ([100] * 3, {"imbalance_ratio": 100}, [100, 10, 1]),
        ([49] * 2, {"imbalance_ratio": 49}, [49, 1]),
        ([100] * 4, {"profile": "step"}, [100, 100, 10, 10]),
        ([100, 110, 120], {"profile": "single", "rare_class": 1}, [100, 11, 120]),
        ([100, 110, 120], {"profile": "single", "rare_class": "c0", "max_per_class": 50}, [5, 50, 50]),
        ([120, 110, 100], {"imbalance_ratio": 4}, [100, 50, 25]),
        ([100] * 3, {"imbalance_ratio": 4, "max_per_class": 40}, [40, 20, 10]),
        ([100] * 3, {"imbalance_ratio": 4, "class_order": [2, "c0", 1]}, [50, 25, 100]),
        ([100, 110], {"imbalance_ratio": None}, [100, 110]),
        ([100, 110], {"imbalance_ratio": 1}, [100, 110]),
        ([5, 100, 30], {}, [5, 100, 30]),
        ([30, 100, 8], {"imbalance_ratio": 25}, [20, 100, 4]),
    ],
)
def test_profiles(counts, options, expected):
    assert long_tail(counts, **options).class_counts.tolist() == expected


def test_data_more_imbalanced_than_asked_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match="ratio of 20"):
        assert long_tail([5, 100, 90], imbalance_ratio=10).class_counts.tolist() == [5, 100, 90]


def test_seeds_decide_the_subset_and_the_order():
    def kept(**options):
        torch.seed()
        return rows(long_tail([50] * 6, **options).train_set)

    assert kept() == kept() != kept(seed=1)
    assert kept(imbalance_ratio=50) < kept(imbalance_ratio=10)
    counts = [long_tail([50] * 6, class_order=seed).class_counts.tolist() for seed in (1, 1, 2)]
    assert counts[0] == counts[1] != counts[2]
    assert sorted(counts[0]) == sorted(counts[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"imbalance_ratio": 0.01}, "`imbalance_ratio` is 0.01.* Set it to 100"),
        ({"imbalance_ratio": -1}, "`imbalance_ratio`"),
        ({"imbalance_ratio": 21}, r"\['c2'\] with no training samples.* at most 20"),
        ({"class_order": [0, 0, 1]}, "each of the 3 classes once"),
        ({"profile": "single", "rare_class": "cat"}, "c0, c1, c2"),
        ({"rare_class": 1}, "'single'"),
        ({"profile": "linear"}, "exponential, step, single"),
        ({"val_fraction": 1}, "`val_fraction`"),
        ({"sampling": "group_balanced"}, "no groups"),
        ({"mixing": "mixup"}, "needs images"),
        ({"test_names": {"a": "b"}}, "`test_source`"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        long_tail([20] * 3, **options)


def test_a_class_with_no_samples_is_named():
    with pytest.raises(ValueError, match=r"no training samples: \['c1'\]"):
        long_tail([20, 0, 20])


def test_balanced_data_gives_the_same_number_per_class_before_the_profile():
    data = long_tail([110, 100, 120], val_fraction=0.1, imbalance_ratio=9)
    assert data.val_set.targets.bincount().tolist() == [10, 10, 10]
    assert data.class_counts.tolist() == [90, 30, 10]


def test_imbalanced_data_gives_a_share_but_not_its_last_sample():
    assert long_tail([200, 30, 2, 1], val_fraction=0.1).class_counts.tolist() == [180, 27, 1, 1]


def test_groups_are_held_out_in_proportion():
    data = ready(DemographicDataModule(Counted([100, 100], groups=(torch.arange(200) % 10 == 0).long())))
    assert data.test_set.groups.bincount().tolist() == [36, 4]


@given(
    counts=st.lists(st.integers(1, 40), min_size=2, max_size=5),
    fraction=st.floats(0.01, 0.9),
    people=st.none() | st.integers(1, 30),
    seed=st.integers(0, 9),
)
def test_hold_outs_divide_samples_and_people(counts, fraction, people, seed):
    units = people and torch.randint(people, (sum(counts),), generator=torch.Generator().manual_seed(seed))
    data, other = (
        ready(SourceDataModule(Counted(counts, units=units), val_fraction=fraction, seed=s)) for s in (seed, seed + 1)
    )
    splits = (data.train_set, data.val_set, data.test_set)
    assert sorted(row for split in splits for row in split.rows.tolist()) == list(range(sum(counts)))
    assert data.class_counts.min() >= 1
    assert rows(data.test_set) == rows(other.test_set)
    if people:
        assert sum(len(split.units.unique()) for split in splits) == len(units.unique())


def test_people_are_held_out_to_about_the_fraction():
    data = ready(SourceDataModule(Counted([500, 500], units=torch.arange(1000) % 200)))
    assert (len(data.train_set), len(data.val_set), len(data.test_set)) == (720, 80, 200)


def test_setup_declares_every_fact_once_and_leaves_the_random_stream_alone():
    source = Counted([2, 3], shape=(3, 16, 16), groups=torch.tensor([0, 1, 1, 1, 0]), group_names=["x", "y"])
    before = torch.get_rng_state()
    data = ready(ready(DemographicDataModule(source, val_fraction=0, test_fraction=0)))
    assert source.loads == 1
    assert torch.equal(torch.get_rng_state(), before)
    assert DataFacts({name: getattr(data, name) for name in DataFacts.NAMES}).known() == {
        "num_classes": 2,
        "input_shape": [3, 16, 16],
        "class_counts": [2, 3],
        "num_groups": 2,
        "group_counts": [2, 3],
        "group_class_counts": [[1, 1], [1, 2]],
        "class_names": ["c0", "c1"],
        "group_names": ["x", "y"],
    }


def test_demographic_data_needs_every_group():
    with pytest.raises(ValueError, match="Counted has no groups"):
        ready(DemographicDataModule(Counted([5, 5])))
    with pytest.raises(ValueError, match=r"\['old'\] have no training samples"):
        ready(DemographicDataModule(Counted([5, 5], groups=[0] * 10, group_names=["young", "old"])))


def test_transfer_matches_names_and_adapts_images():
    write_mnist("data")
    save_image("other/7/a.png", (255, 0, 0), (20, 16))
    save_image("other/3/a.png", (255, 255, 255), (20, 16))
    data = ready(SourceDataModule(MNIST("data"), test_source=ImageFolder("other")))
    images, targets = next(iter(data.test_dataloader()))
    assert targets.tolist() == [3, 7]
    assert torch.allclose(images, torch.tensor([1, 0.299]).view(2, 1, 1, 1).expand(2, 1, 28, 28))
    assert images.shape == (2, 1, 28, 28)


def test_transfer_renames_or_refuses_what_does_not_match():
    first = Counted([9, 9], names=["cat", "dog"], groups=[0, 1] * 9, group_names=["female", "male"])
    second = Counted([1, 1, 1], names=["Dog", "emu", "kitten"], groups=[0, 0, 1], group_names=["Male", "F"])

    def test_set(**names):
        return ready(DemographicDataModule(first, test_source=second, test_names=names)).test_set

    test = test_set(emu=None, kitten="cat", F="female")
    assert (test.targets.tolist(), test.groups.tolist()) == ([1, 0], [1, 0])
    with pytest.raises(ValueError, match=r"class names \['emu', 'kitten'\]"):
        test_set()
    with pytest.raises(ValueError, match=r"group names \['F'\]"):
        test_set(emu=None, kitten="cat")
    with pytest.raises(ValueError, match=r"\['yak'\]"):
        test_set(yak=None)
    with pytest.raises(ValueError, match="same features"):
        ready(SourceDataModule(first, test_source=Counted([1, 1], names=["cat", "dog"], shape=(5,))))
