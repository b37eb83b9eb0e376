"""PMH and CORAL on every task, and on padded text."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_robust import CORAL, ERM, PMH, nuisance
from lightning_robust.penalties import CoralPenalty, MatchingPenalty
from tests.support import quiet_trainer
from tests.tasks.problems import CONTINUOUS, NAMES, Tokens, pad, problem

sgd = partial(torch.optim.SGD, lr=0.1)


def after_a_step(method, case, data=None, **options):
    module = method(deepcopy(case.network), task=case.name, optimizer=sgd, **options)
    quiet_trainer(max_steps=1).fit(module, data or case.loader(23))
    return nn.utils.parameters_to_vector(module.model.parameters())


def matching(name):
    return {"warmup": 0, "ramp": 0, "inject_at": None if name in CONTINUOUS else "embedding"}


@pytest.mark.parametrize("name", NAMES)
def test_every_task_is_trained_with_the_penalty(name):
    case = problem(name)
    plain = after_a_step(ERM, case)
    assert_close(after_a_step(PMH, case, weight=0, **matching(name)), plain)
    for method, options in [
        (PMH, matching(name)),
        (PMH, matching(name) | {"control": "augmentation"}),
        (CORAL, {"match_means": True}),
    ]:
        weights = after_a_step(method, case, **options)
        assert weights.isfinite().all() and not torch.equal(weights, plain)


class Unmasked(Tokens):
    """Its features at padded positions are not zero, and they move with those at the real ones."""

    def forward(self, input_ids, attention_mask):
        return self.head(self.embedding(input_ids).cumsum(1).tanh())


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("broadcast", ["shared", "independent"])
def test_the_matching_penalty_of_a_padded_batch_is_the_mean_of_its_unpadded_samples(exact, broadcast):
    model, samples = Unmasked(7, pooled=False), problem("causal_lm").samples[:4]
    covariance = nuisance.LowRankCovariance(torch.randn(4, 1))
    penalty = MatchingPenalty(covariance, probes="all", exact=exact, inject_at="embedding", broadcast=broadcast)

    def value(samples):
        return penalty(model, {key: pad(samples)[key] for key in ("input_ids", "attention_mask")})

    assert_close(value(samples), torch.stack([value([sample]) for sample in samples]).mean())


def test_without_a_layer_the_nuisance_goes_to_the_real_positions_of_the_one_float_input():
    penalty = MatchingPenalty(nuisance.DiagonalCovariance([1.0, 4.0]), weight=1, probes="all")
    inputs = {"input_values": torch.zeros(2, 2), "attention_mask": torch.tensor([[1, 1], [1, 0]])}
    assert_close(penalty(lambda input_values, attention_mask: 3 * input_values, inputs), torch.tensor((45 + 9) / 2))


@pytest.mark.parametrize("control", [None, "augmentation"])
def test_tokens_without_a_layer_are_told_which_to_name(control):
    with pytest.raises(TypeError, match="inject_at='embedding'"):
        after_a_step(PMH, problem("causal_lm"), control=control)


@pytest.mark.filterwarnings("ignore::lightning_robust.nuisance.EigengapWarning")
@pytest.mark.parametrize("by_sequence", [False, True])
def test_estimates_on_text_leave_out_the_padding(by_sequence):
    def other_words(inputs):
        return inputs | {"input_ids": (inputs["input_ids"] + 1) % 7}

    case, table = problem("causal_lm"), problem("causal_lm").network.embedding.weight.detach()
    tokens = [sample["input_ids"] for sample in case.samples]
    if by_sequence:
        estimator, rows = nuisance.SequenceEstimator(rank=4), torch.cat([table[own].diff(dim=0) for own in tokens])
    else:
        estimator = nuisance.AugmentationEstimator([other_words], rank=4)
        rows = torch.stack([(table[(own + 1) % 7] - table[own]).mean(0) for own in tokens])
    module = PMH(case.network, task="causal_lm", covariance=estimator, broadcast="shared", **matching("causal_lm"))
    quiet_trainer(max_steps=1).fit(module, case.loader())
    factor = module.covariance.factor
    assert_close(factor @ factor.T, rows.T @ rows / len(rows), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"covariance": nuisance.DomainEstimator()}, {"covariance": nuisance.AttackEstimator()}, {"control": "signal"}],
)
def test_what_needs_classes_refuses_a_task_without_them(options):
    with pytest.raises(ValueError, match="the task is Multilabel"):
        PMH(nn.Linear(4, 3), task="multilabel", **options)


def test_coral_aligns_the_mean_features_of_real_tokens():
    case = problem("causal_lm")
    module = ERM(case.network, task="causal_lm", penalties=[CoralPenalty(match_means=True)])
    batch = module.unpack_batch(pad(case.samples))
    added = module.objective(case.network, batch) - module.task_loss(module(batch.inputs)["logits"], batch)
    features = torch.stack([case.network.embedding(own["input_ids"]).cumsum(0).tanh().mean(0) for own in case.samples])
    distances = [CoralPenalty(match_means=True)(features[a::3], features[b::3]) for a, b in ((0, 1), (0, 2), (1, 2))]
    assert_close(added, sum(distances) / 3)


@pytest.mark.parametrize("name", ["segmentation", "causal_lm", "preference"])
def test_coral_reads_a_second_domain_of_any_task(name):
    case = problem(name)

    class Domains(LightningDataModule):
        def train_dataloader(self):
            return case.loader(23)

        def shifted_dataloader(self):
            return DataLoader(case.samples[:2], 2, collate_fn=case.loader().collate_fn)

    assert not torch.equal(after_a_step(CORAL, case, Domains(), match_means=True), after_a_step(ERM, case))
