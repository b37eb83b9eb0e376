"""The corruptions: their contract, their randomness, and their agreement with a reference."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats
from sklearn.datasets import load_sample_images
from torch.testing import assert_close
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_robust.corruptions import CORRUPTIONS, RandomCorruption, corrupt
from lightning_robust.corruptions._blur import _sweep
from lightning_robust.corruptions._digital import _random_affine
from lightning_robust.corruptions._draws import Draws
from lightning_robust.corruptions._filters import gaussian, smear
from lightning_robust.corruptions._weather import _distance_to

DETERMINISTIC = [
    *("defocus_blur", "zoom_blur", "gaussian_blur", "brightness", "contrast"),
    *("saturate", "pixelate", "jpeg_compression"),
]
RANDOM = [name for name in CORRUPTIONS if name not in DETERMINISTIC]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def photos():
    both = [Image.fromarray(photo).resize((75, 50)) for photo in load_sample_images().images]
    return torch.stack([v2.functional.pil_to_tensor(photo) for photo in both])


def reference(images, name, severity):
    peer = pytest.importorskip("imagecorruptions")
    seeded = name in ("impulse_noise", "glass_blur")
    results = [
        peer.corrupt(image, severity, name, **({"seed": index} if seeded else {}))
        for index, image in enumerate(images.permute(0, 2, 3, 1).numpy())
    ]
    return torch.from_numpy(np.stack(results)).permute(0, 3, 1, 2).float()


def test_there_are_nineteen():
    assert len(set(CORRUPTIONS)) == 19


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_ones_agree_with_the_reference(name, photos):
    for severity in range(1, 6):
        ours = corrupt(photos, name, severity, preset="imagenet")
        assert (ours - reference(photos, name, severity)).abs().mean() < 1


@pytest.mark.parametrize("name", RANDOM)
def test_random_ones_distort_like_the_reference(name, photos, monkeypatch):
    if name == "glass_blur":
        # Interpreting the reference's loop over a few small images is quicker than compiling it.
        peer = pytest.importorskip("imagecorruptions.corruptions")
        monkeypatch.setattr(peer, "_shuffle_pixels_njit_glass_blur", peer._shuffle_pixels_njit_glass_blur.py_func)
    repeats, tolerance = {"glass_blur": (1, 0.1), "spatter": (60, 0.15)}.get(
        name, (4, 0.05) if "noise" in name else (24, 0.15)
    )
    images = photos.repeat(repeats, 1, 1, 1)

    def distortion(corrupted):
        change = corrupted.float() - images
        return torch.stack([change.abs().mean(), change.square().mean().sqrt(), change.diff().abs().mean()])

    np.random.seed(0)
    for severity in (2, 5):
        ours = corrupt(images, name, severity, preset="imagenet", seed=0)
        assert_close(distortion(ours), distortion(reference(images, name, severity)), rtol=tolerance, atol=0.3)


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("shape", [(1, 4, 5), (1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 218, 178), (1, 320, 390)])
def test_keeps_shape_type_and_range_and_ignores_batching(name, shape):
    pixels = torch.randint(256, (3, *shape), dtype=torch.uint8)
    floats = pixels / 255
    whole = corrupt(floats, name, 5, seed=1, indices=[7, 2**40, 0])
    assert whole.shape == floats.shape and whole.dtype == torch.float32
    assert whole.min() >= 0 and whole.max() <= 1
    assert torch.equal(floats, pixels / 255)
    assert_close(corrupt(floats[1], name, 5, seed=1, indices=[2**40]), whole[1], rtol=0, atol=1e-6)
    rounded = corrupt(pixels[2:], name, 5, seed=1)
    assert rounded.dtype == torch.uint8 and (rounded - 255 * whole[2:]).abs().max() < 0.51


@pytest.mark.parametrize("name", CORRUPTIONS)
@pytest.mark.parametrize("preset", ["cifar", "imagenet"])
def test_every_severity_changes_a_photograph_and_keeps_flat_images_finite(name, preset, photos):
    images = torch.cat([photos[..., :32, :32] / 255, torch.zeros(1, 3, 32, 32), torch.ones(1, 3, 32, 32)])
    results = [corrupt(images, name, severity, preset=preset, seed=0) for severity in range(1, 6)]
    assert all(result.isfinite().all() for result in results)
    # Two of CIFAR-C's motion blurs differ only in taps too faint to keep.
    distinct = 5 if (preset, name) == ("cifar", "motion_blur") else 6
    assert len({result[:2].numpy().tobytes() for result in [images, *results]}) == distinct


@pytest.mark.parametrize("name", RANDOM)
def test_noise_depends_on_seed_and_index(name, photos):
    twins = photos[:1].repeat(2, 1, 1, 1)
    first, stream = corrupt(twins, name, 5, preset="imagenet", seed=0), torch.get_rng_state()
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first, corrupt(twins, name, 5, preset="imagenet", seed=1))
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_floats_layouts_and_autocast(dtype):
    images = torch.rand(2, 3, 16, 16).to(dtype)
    for name in CORRUPTIONS:
        expected = corrupt(images.float(), name, 3, seed=0).to(dtype)
        with torch.autocast("cpu"), torch.inference_mode():
            assert torch.equal(corrupt(images.to(memory_format=torch.channels_last), name, 3, seed=0), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_gpu_draws_the_same(name, photos):
    on_device = corrupt(photos.cuda(), name, 3, seed=0)
    assert on_device.is_cuda
    assert (on_device.cpu().float() - corrupt(photos, name, 3, seed=0)).abs().mean() < 0.5


def test_auto_picks_the_table_by_size():
    for side, std in ((64, 0.08), (65, 0.18)):
        noisy = corrupt(torch.full((1, 3, side, side), 0.5), "gaussian_noise", 3, seed=0)
        assert noisy.std().item() == pytest.approx(std, rel=0.03)


def test_draws_are_normal_and_independent():
    draws = Draws(0, "test", np.arange(200), CPU)
    values, later = draws.normal((500,)), draws.normal((500,))
    assert stats.kstest(values.flatten().numpy(), "norm").pvalue > 0.01
    for one, other in ((values[1:], values[:-1]), (values[:, 1:], values[:, :-1]), (values, later)):
        for power in (1, 2):
            assert abs(np.corrcoef(one.flatten() ** power, other.flatten() ** power)[0, 1]) < 0.012
    assert (torch.corrcoef(values) - torch.eye(200)).abs().max() < 0.23


@pytest.mark.parametrize(("preset", "photons"), [("cifar", 500), ("imagenet", 60)])
def test_shot_noise_is_poisson(preset, photons):
    counts = photons * corrupt(torch.full((8, 3, 64, 64), 0.2), "shot_noise", 1, preset=preset, seed=0)
    assert [counts.mean(), counts.var()] == pytest.approx([0.2 * photons] * 2, rel=0.02)


@pytest.mark.parametrize("reach", [1, 2, 4])
def test_glass_sweep_equals_the_sequential_one(reach):
    choices = Draws(0, "", np.arange(1), CPU).bits((20, 17), 20)[0] * (2 * reach) ** 2 >> 20
    expected = torch.arange(20 * 17).view(20, 17)
    for row in range(20 - reach, reach, -1):
        for column in range(17 - reach, reach, -1):
            down, across = divmod(int(choices[row, column]), 2 * reach)
            expected[row, column] = expected[row + down - reach, column + across - reach]
    assert torch.equal(_sweep(Draws(0, "", np.arange(1), CPU), 20, 17, reach, CPU)[0], expected.flatten())


@pytest.mark.parametrize("shape", [(20, 30), (40, 150), (130, 150)])
def test_filters_equal_scipys_at_the_sizes_of_each_route(shape):
    images = torch.rand(2, 3, *shape, generator=torch.Generator().manual_seed(0))
    expected = ndimage.gaussian_filter(images.numpy(), (0, 0, 1.5, 3), mode="nearest")
    assert_close(gaussian(images, (1.5, 3.0)), torch.from_numpy(expected))
    degrees, steps = [-100.0, 20.0], np.arange(9)
    for image, smeared, angle in zip(images, smear(images, torch.tensor(degrees), 4, 3), degrees, strict=True):
        kernel = np.zeros((1, 17, 17))
        down, across = (8 + np.rint(steps * part(np.radians(angle))).astype(int) for part in (np.sin, np.cos))
        np.add.at(kernel[0], (down, across), stats.norm.pdf(steps, scale=3))
        expected = ndimage.correlate(image.numpy(), kernel / kernel.sum(), mode="nearest")
        assert_close(smeared, torch.from_numpy(expected))


def test_affine_map_returns_the_moved_corners_to_their_places():
    shifts = Draws(0, "", np.arange(1), CPU).uniform((3, 2), -2, 2)[0]
    corners = torch.tensor([[6.0, 30.0], [26.0, 30.0], [6.0, 10.0]])
    sources = _random_affine(Draws(0, "", np.arange(1), CPU), torch.arange(32.0)[:, None], torch.arange(40.0), 2)
    found = [ndimage.map_coordinates(axis[0].numpy(), (corners + shifts).T.numpy(), order=1) for axis in sources]
    assert_close(torch.tensor(np.stack(found, 1)), corners)


def test_distance_transform_is_euclidean():
    marks = torch.rand(60, 45) < 0.002
    expected = torch.tensor(ndimage.distance_transform_edt(~marks.numpy())).clamp(max=20).float()
    assert_close(_distance_to(marks.float()[None, None])[0, 0], expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"name": "rain"}, ValueError, "gaussian_noise.*saturate"),
        ({"severity": 0}, ValueError, "from 1 to 5"),
        ({"severity": 6}, ValueError, "from 1 to 5"),
        ({"preset": "mnist"}, ValueError, "auto, imagenet, cifar"),
        ({"indices": [0]}, ValueError, "each of the 2 images"),
        ({"indices": [0.5, 1.5]}, ValueError, "whole number"),
        ({"images": torch.linspace(-2, 2, 64).view(1, 8, 8)}, ValueError, "normalised"),
        ({"images": torch.full((1, 8, 8), torch.nan)}, ValueError, "not pixels"),
        ({"images": torch.zeros(2, 8, 8, 3)}, ValueError, "channels first"),
        ({"images": torch.zeros(2, 10)}, ValueError, r"shape \(10,\)"),
        ({"images": torch.zeros(()).expand(1, 10**5, 10**5)}, ValueError, "8192"),
        ({"images": torch.zeros(1, 8, 8, dtype=torch.long)}, TypeError, "uint8"),
        ({"images": np.zeros((1, 8, 8))}, TypeError, "ndarray"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        corrupt(**{"images": torch.zeros(2, 1, 8, 8), "name": "fog", "severity": 1, **arguments})


def test_transform_corrupts_images_of_each_kind_alike_and_nothing_else(photos):
    def transformed(*sample):
        torch.manual_seed(3)
        return v2.Compose([RandomCorruption(["snow", "fog"], [4, 5])])(*sample)

    mask = tv_tensors.Mask(torch.ones(50, 75))
    image, same_mask, label = transformed(tv_tensors.Image(photos[0]), mask, 3)
    assert isinstance(image, tv_tensors.Image) and same_mask is mask and label == 3
    assert not torch.equal(image, photos[0])
    assert torch.equal(transformed(photos[0]), image)
    assert torch.equal(v2.functional.pil_to_tensor(transformed(v2.functional.to_pil_image(photos[0]))), image)
    assert not torch.equal(RandomCorruption("snow", 5)(photos), RandomCorruption("snow", 5)(photos))
    assert RandomCorruption(p=0)(photos) is photos
