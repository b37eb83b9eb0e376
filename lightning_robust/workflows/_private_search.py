"""Hyperparameter search whose privacy cost is counted (Papernot and Steinke, 2022)."""

import copy
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.seed import isolate_rng
from torch import nn

from lightning_robust._checks import one_of
from lightning_robust._files import locked_folder, replacing, require_ours, write_json
from lightning_robust.checkpoint import DATA_SETTINGS_KEY
from lightning_robust.config import Spec
from lightning_robust.config._arguments import NotPlainError, describe
from lightning_robust.methods import DPSGD
from lightning_robust.privacy._randomness import Randomness
from lightning_robust.privacy._renyi import Phase, renyi_curve, renyi_to_epsilon
from lightning_robust.privacy._search import Distribution, RunCount
from lightning_robust.privacy._statement import STATEMENT_FILE
from lightning_robust.protocols import source_backed
from lightning_robust.workflows._trial import DEFAULT_EPOCHS, Trial, quiet, quiet_trainer

FORMAT_VERSION = 1
_MOST_CANDIDATES = 1000
# Each of these would show how many runs there were, or what the losing ones did.
_SILENT = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@dataclass(frozen=True, kw_only=True)
class SearchResult:
    """All that a private search may release.

    Attributes:
        module: The best run, whose `epsilon` and statement cover the whole search. None if no run was drawn.
        candidate: The arguments it was given.
        score: Its validation score.
        epsilon: The total ε of the search.
        delta: The δ of that ε.
    """

    module: DPSGD | None
    candidate: dict[str, Any] | None
    score: float
    epsilon: float
    delta: float


def private_search(
    method: Any,
    data: Any,
    candidates: Sequence[Mapping[str, Any]] | Mapping[str, Sequence[Any]],
    *,
    trainer: Mapping[str, Any] | None = None,
    mean_runs: float = 10.0,
    distribution: Distribution = "logarithmic",
    monitor: str = "val/balanced_accuracy",
    mode: Literal["max", "min"] = "max",
    output_dir: str | Path | None = None,
) -> SearchResult:
    """Train a secret, random number of randomly drawn candidates, and release only the best.

    Runs are scored on the validation data without noise, so that data must be public. Each call spends the total
    ε anew, also one that is interrupted or draws no run.

    Args:
        method: A callable that makes a fresh :class:`DPSGD` from keyword arguments, or its description in YAML's form.
        data: A DataModule, or its description.
        candidates: Arguments for `method`: a list of dicts, or a dict of lists whose every combination is one.
        trainer: Options of Lightning's Trainer. Callbacks see every run, and must release nothing.
        mean_runs: The expected number of runs.
        distribution: Of the number of runs. ``logarithmic`` costs least and varies most; ``poisson`` can draw none.
        monitor: The logged key that ranks the runs.
        mode: Whether its largest or smallest value wins.
        output_dir: A folder for ``best.ckpt``, ``search.json`` and the privacy statement.
    """
    count, sign = RunCount(mean_runs, distribution), 1 if one_of("mode", mode, ("max", "min")) == "max" else -1
    choices, data = _expand(candidates), Spec.read(data, "data")
    with quiet(), isolate_rng(), _unused_folder(output_dir) as folder:
        runs = _Runs(Spec.read(method, "model"), data.build(LightningDataModule), trainer or {})
        # Every candidate is checked first: a refusal later on would tell what had been drawn.
        plans, deltas = zip(*(runs.plan(choice, monitor) for choice in choices), strict=True)
        if len(set(deltas)) > 1:
            raise ValueError("The candidates differ in `target_delta`. Give all of them one δ.")
        if (backed := source_backed(runs.data)) and backed.holds_out_validation():
            warnings.warn(
                "The search ranks its runs on a split of the training data. The winner and its score reveal those "
                "records, and ε does not cover them. If they are private, give the source a public validation set.",
                stacklevel=2,
            )
        curve, best, randomness = count.curve(plans), None, Randomness()
        with warnings.catch_warnings(action="ignore"):
            for _ in range(count.draw(randomness)):
                index = int(randomness.words(1)) % len(choices)
                # Under the caller's seed, the initial weights would tell which run of the series this was.
                randomness.seed_everything(torch.device("cpu"))
                trained, score = runs.train(choices[index], plans[index], monitor)
                rank = -math.inf if math.isnan(score) else sign * score
                if best is None or rank > best[0]:
                    best = rank, trained, choices[index], score
        _, module, candidate, score = best or (None, None, None, math.nan)
        if module is not None:
            module.ledger.charge_search(curve)
        epsilon = renyi_to_epsilon(curve, deltas[0]) if module is None else module.epsilon
        result = SearchResult(module=module, candidate=candidate, score=score, epsilon=epsilon, delta=deltas[0])
        if folder is not None:
            _save(
                result, folder, data.source, {"mean_runs": mean_runs, "distribution": distribution, "monitor": monitor}
            )
    return result


@contextmanager
def _unused_folder(output_dir: str | Path | None) -> Iterator[Path | None]:
    if output_dir is None:
        yield None
        return
    with locked_folder(output_dir, "search.json") as folder:
        if (folder / "search.json").exists():
            raise FileExistsError(
                f"{folder} holds a search already, in search.json, and another would spend ε again. Choose a new "
                "`output_dir`."
            )
        for name in ("best.ckpt", STATEMENT_FILE):
            require_ours(folder / name, writer="this search")
        yield folder


class _Runs:
    def __init__(self, method: Spec, data: LightningDataModule, options: Mapping[str, Any]) -> None:
        if shown := [name for name in _SILENT if options.get(name)]:
            raise ValueError(f"The Trainer's `{shown[0]}` would show the losing runs and their number. Leave it out.")
        length = {} if {"max_epochs", "max_steps"} & set(options) else {"max_epochs": DEFAULT_EPOCHS}
        self.options = {**length, **options, **_SILENT}
        self.method, self.data = method, data

    def plan(self, candidate: Mapping[str, Any], monitor: str) -> tuple[Phase, float]:
        """The steps that `candidate` will take at most, and its δ."""
        module = self._build(candidate)
        if module.insecure_seed is not None or module.ledger.steps:
            raise ValueError("A search needs independent runs. Make a fresh module each time, without `insecure_seed`.")
        scores = self._validate(module)
        self.data.setup("fit")
        plan = module.plan(quiet_trainer(self.options), self.data.train_dataloader())
        # An optimizer or a schedule checks its arguments only when it is made.
        module.configure_optimizers()
        if not plan.steps:
            raise ValueError("A candidate would take no step. Raise its budget or the length of training.")
        if not plan.noise_multiplier or math.isinf(plan.steps):
            raise ValueError("A candidate has no noise or no end, so its ε is infinite. Give it noise and a length.")
        if monitor not in scores:
            logged = ", ".join(scores) or "nothing"
            raise ValueError(f"`monitor` is {monitor!r}, but validation logs {logged}. Name a key that it logs.")
        return Phase(plan.sample_rate, plan.noise_multiplier, int(plan.steps)), plan.delta

    def train(self, candidate: Mapping[str, Any], plan: Phase, monitor: str) -> tuple[DPSGD, float]:
        module = self._build(candidate)
        Trial(module, self.data, self.options, seed=None).fit()
        if (renyi_curve(module.ledger.phases) > renyi_curve([plan])).any():
            raise ValueError("A run spent more than was planned. `method` must build the same run every time.")
        is_finite = all(weight.isfinite().all() for weight in module.model.parameters())
        return module, self._validate(module)[monitor] if is_finite else math.nan

    def _build(self, candidate: Mapping[str, Any]) -> DPSGD:
        spec = self.method.updated(candidate)
        if isinstance(spec.source, nn.Module):
            raise TypeError("`method` is a module already. Pass a callable that makes a fresh DPSGD for each run.")
        # A network or a clipping rule among the arguments would carry one run's training into the next.
        return copy.deepcopy(spec.build(DPSGD))

    def _validate(self, module: DPSGD) -> dict[str, float]:
        return Trial(module, self.data, self.options, seed=None).evaluate("val")


def _expand(candidates: Any) -> list[dict[str, Any]]:
    if isinstance(candidates, Mapping) and all(isinstance(values, list | tuple) for values in candidates.values()):
        combinations = itertools.islice(itertools.product(*candidates.values()), _MOST_CANDIDATES + 1)
        candidates = [dict(zip(candidates, values, strict=True)) for values in combinations]
    if (
        not isinstance(candidates, Sequence)
        or not candidates
        or not all(isinstance(one, Mapping) for one in candidates)
    ):
        raise ValueError("`candidates` must be a list of dicts of arguments, or a dict with a list for each argument.")
    if len(candidates) > _MOST_CANDIDATES:
        raise ValueError(f"There are more than {_MOST_CANDIDATES} candidates, and each is checked first. Give fewer.")
    return [dict(candidate) for candidate in candidates]


def _save(result: SearchResult, folder: Path, data: Any, settings: Mapping[str, Any]) -> None:
    if result.module is not None:
        with replacing(folder / "best.ckpt") as draft:
            result.module.trainer.save_checkpoint(draft, weights_only=True)
            if isinstance(data, Mapping):
                # With these, the command line needs only the checkpoint. They must load without pickle.
                with suppress(NotPlainError):
                    torch.save(torch.load(draft, weights_only=True) | {DATA_SETTINGS_KEY: describe(data)}, draft)
        write_json(folder / STATEMENT_FILE, result.module.privacy_statement())
    try:
        candidate = describe(result.candidate)
    except NotPlainError:
        candidate = repr(result.candidate)
    figures = {"epsilon": result.epsilon, "delta": result.delta, "score": result.score, "candidate": candidate}
    write_json(folder / "search.json", {"format_version": FORMAT_VERSION, **figures, **settings})
