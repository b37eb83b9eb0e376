"""`AugmentedTraining` changes its share of the samples, and nothing else."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import ERM, AugmentedTraining
from lightning_robust.corruptions import RandomCorruption
from lightning_robust.methods.augmented_training import partly_transformed
from lightning_robust.models._text import find_tokenizer
from tests.support import blobs, flat_weights, loader, network, quiet_trainer


def test_at_a_share_of_one_it_is_erm_on_transformed_data():
    inputs, target, _ = blobs().tensors
    module, plain = AugmentedTraining(network(), transform=lambda x: x.flip(2), share=1.0), ERM(network())
    quiet_trainer(max_epochs=2).fit(module, DataLoader(TensorDataset(inputs, target), 16))
    quiet_trainer(max_epochs=2).fit(plain, DataLoader(TensorDataset(inputs.flip(2), target), 16))
    torch.testing.assert_close(flat_weights(module.model), flat_weights(plain.model))


@pytest.mark.parametrize("batch_size", [1, 50])
def test_the_share_holds_for_any_batch_size_and_spares_the_data_and_validation(batch_size):
    inputs, seen = torch.zeros(200, 2), {True: [], False: []}
    model = nn.Linear(2, 2)
    module = AugmentedTraining(model, transform=lambda x: x.add_(1), share=0.25)
    model.register_forward_pre_hook(lambda layer, given: seen[layer.training].append(given[0][:, 0]))
    batches = list(zip(inputs.split(batch_size), (torch.arange(200) % 2).split(batch_size), strict=True))
    quiet_trainer(max_epochs=1).fit(module, *[DataLoader(batches, None)] * 2)
    assert float(torch.cat(seen[True]).mean()) == pytest.approx(0.25, abs=0.1)
    assert not inputs.any() and not torch.cat(seen[False]).any()


def test_raw_texts_are_corrupted_before_they_become_tokens(tmp_path):
    pytest.importorskip("transformers")
    from tests.hugging_face import tiny

    texts, seen = ["alpha beta gamma", "delta epsilon"], []
    transform = RandomCorruption("letter_case", 5)
    module = AugmentedTraining(tiny.saved("bert", tmp_path / "model"), pretrained=True, transform=transform, share=1.0)
    module.build({"num_classes": 2, "input_shape": ()})
    find_tokenizer(module.model).register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    quiet_trainer(max_steps=1).fit(module, DataLoader(list(zip(texts, (0, 1), strict=True)), 2))
    assert list(seen[-1]) != texts and [text.lower() for text in seen[-1]] == texts


@pytest.mark.parametrize(
    ("transform", "message"), [(lambda x: x[..., :2], "keep their shape"), (lambda x: None, "a NoneType")]
)
def test_a_transform_that_changes_the_shape_is_named(transform, message):
    with pytest.raises(ValueError, match=message):
        quiet_trainer(max_steps=1).fit(AugmentedTraining(network(), transform=transform, share=1.0), loader())


@pytest.mark.parametrize("transform", ["fog", RandomCorruption, [RandomCorruption("fog")]])
def test_what_is_no_transform_is_refused(transform):
    with pytest.raises(TypeError, match="Pass an object such as"):
        AugmentedTraining(transform=transform)


def test_behind_a_normalising_loader_the_transform_sees_pixels():
    pixels, target = torch.rand(32, 1, 4, 4), torch.arange(32) % 3
    module = AugmentedTraining(network(), transform=torch.square, share=1.0, mean=0.5, std=0.2)
    quiet_trainer(max_epochs=2).fit(module, DataLoader(TensorDataset((pixels - 0.5) / 0.2, target), 16))
    quiet_trainer(max_epochs=2).fit(
        plain := ERM(network()), DataLoader(TensorDataset((pixels**2 - 0.5) / 0.2, target), 16)
    )
    torch.testing.assert_close(flat_weights(module.model), flat_weights(plain.model))


def test_fractions_are_not_cast_to_bytes():
    with pytest.raises(TypeError, match="keep their type"):
        partly_transformed(torch.full((2, 4), 200, dtype=torch.uint8), lambda x: x / 255, 1.0)


def test_corruptions_that_move_pixels_off_their_mask_are_named():
    with pytest.warns(UserWarning, match="Under zoom_blur an image's pixels move"):
        AugmentedTraining(task="segmentation", transform=RandomCorruption(["fog", "zoom_blur"]))


def test_the_texts_of_a_batch_get_typos_of_their_own():
    assert len(set(RandomCorruption("typos", 5)(["Where might another parcel arrive?"] * 20))) > 10
