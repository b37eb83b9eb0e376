"""Several layers, the dense form, masks, and the estimate from residuals, against closed forms."""

from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_robust import ERM, PMH, RobustModule, nuisance
from lightning_robust.cli import main
from lightning_robust.nuisance import ContentResidualEstimator, LowRankCovariance
from lightning_robust.penalties import MatchingPenalty
from lightning_robust.reports import controls
from tests.support import quiet_trainer
from tests.tasks.problems import CONTINUOUS, NAMES, problem

pytestmark = pytest.mark.filterwarnings("ignore::lightning_robust.nuisance.EigengapWarning", "ignore:The model was")
whole = partial(MatchingPenalty, weight=1.0, probes="all", cap=None, warmup=0, ramp=0)


def matrix(covariance):
    return covariance.factor @ covariance.factor.T


@pytest.mark.parametrize("exact", [False, True])
def test_each_layer_adds_the_trace_of_its_own_covariance(exact):
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 5), nn.Linear(5, 2))
    first, second = torch.randn(4, 2), torch.randn(5, 3)
    options = {"covariance": [LowRankCovariance(first), LowRankCovariance(second)], "inject_at": ["0", "1"]}
    expected = (model[2].weight @ model[1].weight @ first).square().sum() + (model[2].weight @ second).square().sum()
    found = whole(**options, exact=exact)(model, torch.randn(2, 3))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(value, [model[1].weight, model[2].weight]) for value in (found, expected)))
    assert_close(whole(**options, exact=exact, probes=1)(model, torch.randn(20000, 3)), expected, rtol=0.05, atol=0)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_the_dense_form_is_the_mean_over_real_pixels_of_each_pixels_drift(layout):
    layer, factor, images = nn.Conv2d(3, 4, 1), torch.randn(3, 2), torch.randn(2, 3, 2, 3)
    mask = torch.ones(2, 4, 6)
    mask[1, :, 2:] = 0
    model = nn.Sequential(nn.Identity(), layer if layout == "channels_first" else (linear := nn.Linear(3, 4)))
    if layout == "channels_last":
        linear.load_state_dict({"weight": layer.weight[..., 0, 0], "bias": layer.bias})

    def drift(pixel):
        jacobian = torch.func.jacrev(lambda own: F.normalize(layer(own[:, None, None]).flatten(), dim=0))(pixel)
        return (jacobian @ factor).square().sum()

    real = [images[0].flatten(1).T, images[1, :, :, 0].T]
    expected = torch.stack([torch.stack([*map(drift, pixels)]).mean() for pixels in real]).mean()
    penalty = whole(LowRankCovariance(factor), inject_at="0", dense=layout, normalize=True, exact=True)
    inputs = images if layout == "channels_first" else images.movedim(1, -1)
    assert_close(penalty(model, inputs, mask=mask), expected)


def test_a_mask_leaves_out_padded_atoms_and_pixels():
    penalty, mask = whole(nuisance.IsotropicCovariance(1.0)), torch.tensor([[1, 1, 1], [1, 0, 0]])
    assert_close(penalty(lambda atoms: atoms.sum(1), torch.randn(2, 3, 2), mask=mask), torch.tensor((6 + 2) / 2))
    assert_close(
        penalty(lambda images: images.sum((2, 3)), torch.randn(2, 2, 1, 3), mask=mask[:, None]), torch.tensor(4.0)
    )


def test_a_dense_penalty_leaves_out_pixels_without_a_label():
    case, factor = problem("segmentation"), torch.randn(5, 1)
    penalty = whole(LowRankCovariance(factor), inject_at="0", dense="channels_first", exact=True)
    module = ERM(case.network, task="segmentation", penalties=[penalty])
    batch = module.unpack_batch(next(iter(case.loader(3))))
    added = module.objective(case.network, batch) - module.task_loss(module(batch.inputs), batch)
    slopes = 1 - case.network[:2](batch.inputs).square()
    drifts = (slopes * factor.view(5, 1, 1)).square().sum(1)
    # The second image has no label at all.
    assert_close(added, sum(drifts[row][batch.target[row] != 255].mean() for row in (0, 2)) / 3)


def brighter(images):
    return images + 0.3 * images.roll(1, 1)


@pytest.mark.parametrize("control", [None, "augmentation", "isotropic", "wrong", "content"])
def test_pmh_estimates_the_channels_of_each_layer_and_reloads_them(control):
    case = problem("segmentation")
    images, layers = torch.stack([sample[0] for sample in case.samples]), ["0", "1"]
    with torch.no_grad():
        rows = [(case.network[:end](brighter(images)) - case.network[:end](images)) for end in (1, 2)]
        rows = [own.movedim(1, -1).flatten(0, 2) for own in rows]
    estimator = nuisance.AugmentationEstimator([brighter], rank=5 if control is None else 3)
    options = {"inject_at": layers, "dense": "channels_first", "warmup": 0, "ramp": 0, "control": control}
    module = PMH(case.network, task="segmentation", covariance=estimator, refresh_every=0, **options)
    (trainer := quiet_trainer(max_steps=2)).fit(module, case.loader())
    trainer.save_checkpoint("a.ckpt")
    loaded = RobustModule.load_from_checkpoint("a.ckpt", model=problem("segmentation").network)
    for own, covariance in zip(rows, loaded.covariance, strict=True):
        moment = own.T @ own / len(own)
        assert covariance.dimension == 5
        if control is None:
            assert_close(matrix(covariance), moment, atol=1e-6, rtol=1e-3)
        else:
            assert covariance.trace() == pytest.approx(torch.linalg.eigvalsh(moment)[-3:].sum().item(), rel=1e-3)


def test_a_file_for_each_layer_comes_from_a_config_and_is_not_needed_again():
    files = []
    for name, size in (("first.npz", 8), ("second.npz", 4)):
        LowRankCovariance(torch.ones(size, 1)).save(name)
        files.append({"class_path": "CovarianceFile", "init_args": {"path": name}})
    arguments = {"model": "mlp", "model_options": {"hidden": [8, 4]}, "covariance": files, "warmup": 0}
    linear = PMH("mlp", model_options={"hidden": [8, 4]}).build({"input_shape": (1, 8, 8), "num_classes": 10}).model
    arguments["inject_at"] = [name for name, layer in linear.named_modules() if isinstance(layer, nn.Linear)][:2]
    config = {"model": {"class_path": "PMH", "init_args": arguments}, "data": {"class_path": "SourceDataModule"}}
    Path("a.yaml").write_text(yaml.safe_dump(config | {"trainer": {"max_steps": 2, "accelerator": "cpu"}}))
    assert main(["fit", "-c", "a.yaml"]) == 0
    Path("first.npz").unlink()
    loaded = RobustModule.load_from_checkpoint(next(Path().rglob("*.ckpt")))
    assert [own.trace() for own in loaded.covariance] == [8, 4]


def test_many_rows_give_the_same_moment():
    rows = torch.randn(5000, 6) * torch.arange(1, 7)
    found = nuisance.PairEstimator(rank=6).estimate([(0 * rows, rows)])
    assert_close(matrix(found), rows.T @ rows / 5000, atol=1e-3, rtol=1e-3)


def test_residuals_give_the_covariance_within_contents():
    labels = torch.tensor([0, 1, 0, 1, 7, 0, 1, 0, 1])
    rows = torch.randn(9, 3) + 50 * torch.randn(8, 3)[labels]
    batches = list(zip(rows.split(2), labels.split(2), strict=True))
    expected = (rows[labels == 0].T.cov() + rows[labels == 1].T.cov()) / 2
    assert_close(matrix(ContentResidualEstimator(rank=3).estimate(batches)), expected, atol=1e-3, rtol=1e-3)
    module = PMH(nn.Linear(3, 8), covariance=ContentResidualEstimator(rank=3))
    quiet_trainer(max_steps=1).fit(module, DataLoader(list(zip(rows, labels, strict=True)), 4))
    assert_close(matrix(module.covariance), expected, atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="No label has two"):
        ContentResidualEstimator().estimate([(rows, torch.arange(9))])


def test_the_content_control_spends_the_trace_where_samples_differ():
    samples = torch.randn(400, 4) * torch.tensor([0, 5, 0.1, 0]) + 9
    control = nuisance.content_control(LowRankCovariance(2 * torch.eye(4)[:, :1]), samples.split(50))
    assert_close(matrix(control), torch.diag(torch.tensor([0, 4.0, 0, 0])), atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariance": [None, None], "inject_at": "0"}, "one covariance for each"),
        ({"inject_at": ["0", "0"]}, "List each layer once"),
        ({"inject_at": ["0", "2"], "layers": ["1"]}, "'1' runs before"),
        (
            {"covariance": LowRankCovariance(torch.ones(3, 1)), "inject_at": "0", "dense": "channels_first"},
            "4 channels",
        ),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        whole(**options)(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Tanh(), nn.Conv2d(4, 2, 1)), torch.randn(2, 3, 3, 3))


class Twice(LightningDataModule):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def train_dataloader(self):
        return problem(self.name).loader()

    def test_dataloader(self):
        return {"clean": problem(self.name).loader(23), "shifted": problem(self.name).loader(23)}


def matched(name, **arguments):
    where = {"inject_at": None if name in CONTINUOUS else "embedding", "broadcast": "shared"}
    covariance = LowRankCovariance(torch.ones(72 if name in CONTINUOUS else 4, 1))
    return PMH(problem(name).network, task=name, **{"covariance": covariance, "warmup": 0, **where, **arguments})


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_controls_judge_every_task_by_a_figure_of_its_own(name):
    options = {"trainer": {"max_steps": 2, "accelerator": "cpu"}, "seeds": 1, "progress": False}
    report = controls(partial(matched, name), partial(Twice, name), **options)
    figure = {"regression": "mae", "segmentation": "mean_iou", "causal_lm": "perplexity"}.get(name, "accuracy")
    assert report.metric == f"shifted_{figure}" and not report.comparison.failures
    assert report.comparison.methods[-1] == ("signal-W" if name == "binary" else "content")
    assert all(prediction.difference.mean == prediction.difference.mean for prediction in report.predictions)
    assert len({run["scores"]["shifted_loss"] for run in report.comparison.runs}) == 6
