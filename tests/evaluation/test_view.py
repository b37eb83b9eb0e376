import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Subset, SubsetRandomSampler, TensorDataset

from lightning_robust.data.sources import Split
from lightning_robust.evaluation import LoaderView

DATA = TensorDataset(torch.zeros(11, 1), torch.arange(11))


def read(view):
    pairs = [(batch.target, positions) for batch, positions in view.batches()]
    return [torch.cat(column).tolist() for column in zip(*pairs, strict=True)]


@pytest.mark.parametrize("loader", [DataLoader(DATA, 4, shuffle=True, drop_last=True), list(DataLoader(DATA, 4))])
def test_shards_hold_every_sample_once_at_its_position(loader):
    shards = [read(LoaderView(loader).shard(rank, 3)) for rank in range(3)]
    assert all(labels == positions for labels, positions in shards)
    assert sorted(label for labels, _ in shards for label in labels) == list(range(11))
    assert read(LoaderView(loader).select([1, 2, 7, 9]).shard(1, 2)) == [[2, 9], [2, 9]]


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": SubsetRandomSampler(torch.tensor([8, 3, 5]))},
        {"sampler": [8, 3, 5]},
        {"batch_sampler": BatchSampler(SubsetRandomSampler([8, 3, 5]), 2, drop_last=False)},
    ],
)
def test_rows_that_a_sampler_keeps_out_stay_out(options):
    view = LoaderView(DataLoader(DATA, **options))
    assert read(view) == [[8, 3, 5], [0, 1, 2]]
    assert view.collate([2, 0])[1].tolist() == [5, 8]
    assert sorted(view.shuffled(1).rows) == [3, 5, 8]


def test_an_iterator_is_not_used_up():
    with pytest.raises(ValueError, match="iterator"):
        LoaderView(iter(DataLoader(DATA)))


def test_joined_datasets_keep_their_units_and_names():
    def split(names):
        return Split(torch.zeros(4, 1), torch.zeros(4), units=torch.tensor([0, 1, 0, 1]), names=names)

    ours, other = split("abcd"), split("wxyz")
    joined = ours.select(torch.tensor([0, 1])) + Subset(DATA, [4, 5]) + other + ours.select(torch.tensor([2]))
    view = LoaderView(DataLoader(Subset(joined, range(8, -1, -1))))
    assert view.names == ["c", "z", "y", "x", "w", "5", "6", "b", "a"]
    members = [(view.units == unit).nonzero()[:, 0].tolist() for unit in view.units.unique()]
    assert sorted(members) == [[0, 8], [1, 3], [2, 4], [5], [6], [7]]
    assert LoaderView(DataLoader(DATA + DATA)).units is None
