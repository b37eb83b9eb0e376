"""The user's own datasets: their class names, and the same samples on both sides."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, SubsetRandomSampler, TensorDataset
from torchvision import datasets
from torchvision.transforms import ToTensor

from lightning_robust import ERM, audit
from lightning_robust._splits import file_fingerprints, text_hashes, value_fingerprints
from lightning_robust.data import SourceDataModule
from lightning_robust.data.sources import ImageFolder
from lightning_robust.methods._same_data import check_class_names
from tests.data.files import noise, save_image
from tests.support import quiet_trainer


def folder(root, names=("cat", "dog", "fox"), **options):
    for name in names:
        for number in range(10):
            save_image(f"{root}/{name}/{number}.png", noise(8, 8, 3, seed=[*(root + name).encode(), number]))
    return datasets.ImageFolder(root, ToTensor(), **options)


def fit(*loaders, **options):
    quiet_trainer(max_steps=1).fit(module := ERM("linear"), *loaders, **options)
    return module


def run(stage, module, dataset):
    loader = DataLoader(dataset, 8)
    if stage == "audit":
        return audit(module, loader, "a", checks=["classes"], verbose=False)
    return getattr(quiet_trainer(max_steps=1), stage)(module, loader)


@pytest.mark.parametrize("stage", ["fit", "validate", "test", "audit"])
@pytest.mark.parametrize("wrap", [lambda data: Subset(Subset(data, range(20)), range(5, 15)), lambda data: data + data])
@pytest.mark.parametrize("trained_by_source", [False, True])
def test_a_folder_that_lacks_a_class_is_refused(stage, wrap, trained_by_source):
    train = folder("train")
    module = fit(SourceDataModule(ImageFolder("train")) if trained_by_source else DataLoader(train, 8))
    assert module.facts.class_names == ["cat", "dog", "fox"]
    with pytest.raises(ValueError, match="Label 1 means 'dog' to the model and 'fox'"):
        run(stage, module, wrap(folder("test", ["cat", "fox"])))


def test_labels_that_mean_the_same_are_accepted_and_validation_is_compared_with_training():
    module = fit(train := DataLoader(folder("train"), 8))
    run("test", module, folder("mapped", ["cat", "fox"], target_transform=[0, 2].__getitem__))
    run("test", module, folder("spelt", ["Cat", "Dog"]))
    with pytest.raises(ValueError, match="Label 0 means 'cat'"):
        fit(train, DataLoader(folder("val", ["dog", "fox"]), 8))


@pytest.mark.parametrize(
    ("ours", "theirs", "agree"),
    [
        (["0", "1"], ["0 - zero", "1 - one"], True),
        (["0", "1"], ["cat", "dog"], True),
        (["0", "1", "2"], ["0", "1", "10"], False),
        (["cat", "dog"], ["fox", "wolf"], False),
    ],
)
def test_which_names_agree(ours, theirs, agree):
    dataset = TensorDataset(torch.zeros(2))
    dataset.classes = theirs
    if agree:
        assert check_class_names(ours, DataLoader(dataset)) == ours
    else:
        with pytest.raises(ValueError, match="means"):
            check_class_names(ours, DataLoader(dataset))


def test_an_audit_refuses_names_in_another_order():
    network, loader = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3)), DataLoader(folder("p"), 8)
    options = {"checks": ["classes"], "verbose": False}
    audit(network, loader, "a", class_names=["Katze", "Hund", "Fuchs"], **options)
    with pytest.raises(ValueError, match="'dog' is class 0 in `class_names` and class 1"):
        audit(network, loader, "a", class_names=["dog", "cat", "fox"], **options)
    network.config = SimpleNamespace(id2label={0: "cat", 1: "Fox", 2: "dog"})
    with pytest.raises(ValueError, match="'Fox' is class 1 in the model's config and class 2"):
        audit(network, loader, "a", **options)


class Opaque(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, row):
        return torch.full((4,), float(row)), row % 3


KINDS = {
    "tensors": lambda: TensorDataset(torch.randn(30, 16), torch.arange(30) % 3),
    "files": lambda: ConcatDataset([Subset(folder("p"), range(9)), Subset(folder("p"), range(9, 30))]),
    "opaque": Opaque,
    "list": lambda: list(KINDS["tensors"]()),
    "counted from the end": lambda: Subset(KINDS["tensors"]() + KINDS["tensors"](), range(-30, 0)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_samples_on_both_sides_of_plain_loaders_are_counted(kind):
    dataset = KINDS[kind]()
    train = DataLoader(dataset, 8, sampler=SubsetRandomSampler(range(22)))
    with pytest.warns(UserWarning, match="trained on 4 of these 7 samples"):
        module = fit(train, DataLoader(Subset(dataset, range(18, 25)), 8))
    with pytest.warns(UserWarning, match="trained or validated on 25 of these 30"):
        run("test", module, dataset)
    assert "25 of these 30" in str(run("audit", module, dataset))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*not held out")
        run("test", module, Subset(dataset, range(25, 30)))


def test_a_source_leaves_out_what_a_plain_loader_trained_on():
    dataset = folder("p")
    module = fit(DataLoader(Subset(dataset, range(0, 30, 2)), 8))
    with pytest.warns(UserWarning, match="left out"):
        quiet_trainer().test(module, data := SourceDataModule(ImageFolder("p"), test_fraction=0.5), verbose=False)
    assert len(data.test_set) and all(int(name[-5]) % 2 for name in data.test_set.sample_names())


def test_stored_hashes_do_not_change(tmp_path):
    (tmp_path / "small").write_bytes(b"abc"), (tmp_path / "large").write_bytes(bytes(range(256)) * 300)
    found = [
        value_fingerprints(torch.tensor([[0.5, -0.0, 3.0]]).__getitem__, torch.arange(1)).keys,
        value_fingerprints(torch.tensor([[1, 2, 255]], dtype=torch.uint8).__getitem__, torch.arange(1)).keys,
        file_fingerprints([tmp_path / "small", tmp_path / "large"]).keys,
        text_hashes(["é"]),
    ]
    assert np.concatenate(found).tolist() == [
        13362456594021652009,
        13920125831395242408,
        6455300059550759896,
        14225576629531151184,
        3394012004367669963,
    ]


def test_an_audit_says_when_a_model_without_names_meets_numbers_sorted_as_text():
    dataset = folder("p", ["1", "2", "10"])
    module = fit(DataLoader(dataset, 8))
    assert "sorted as text (1, 10, 2" in str(run("audit", module.model, dataset))
    assert "sorted as text" not in str(run("audit", module, dataset))
