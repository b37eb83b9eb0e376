import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, TensorDataset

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
