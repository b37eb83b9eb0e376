"""Weak slices: sets of samples, found without group labels, on which the model is worse than their classes explain."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._labels import hard_labels
from lightning_robust.batch import Batch
from lightning_robust.evaluation import Predictor, Probe
from lightning_robust.evaluation._scores import Table, as_figure, extreme_figure, mean_figure, paired
from lightning_robust.evaluation.slices import Outcomes, Samples, Slice, SliceResult, held_out_part
from lightning_robust.evaluation.slices._confirm import confirm_located
from lightning_robust.evaluation.slices._score import LEAST_SIZE
from lightning_robust.evaluation.slices._search import search
from lightning_robust.evaluation.slices._slice import Rule, select
from lightning_robust.protocols import DecodesInputs, WrapsData
from lightning_robust.tasks._base import Columns
from lightning_robust.workflows.audit._wording import quoted
from lightning_robust.workflows.audit.checks._base import Check, Finding, Headline, Skip, gap_text, hits

if TYPE_CHECKING:
    from lightning_robust.workflows.audit._measure import Evaluator, Measurement

# The search holds its samples in memory: at most 64 MB of them, with wider features averaged down.
_MOST_SAMPLES, _MOST_VALUES, _MOST_FEATURES = 30_000, 2**24, 2048
_LEAST_SAMPLES = 100
_MOST_FINDINGS = 3


class Sliced(NamedTuple):
    """One model on the samples that had no part in the search.

    Attributes:
        members: Which of them belong to which slice, ``(N, S)``.
        examples: The names of a few mistakes in each slice.
        network: Identifies the features that decide membership, unless a table's columns do.
        searched: How many other samples the search used; 0 for slices that were given.
    """

    table: Table
    members: np.ndarray
    results: list[SliceResult]
    examples: list[list[str]]
    network: str | None
    searched: int


class Slices(Check):
    """Searches for weak slices, or measures those that are given.

    Args:
        frozen: An earlier report's `slices`, or `Slice` objects. The latter take their features from the baseline if
            there is one, since it is the earlier model.
    """

    name = "slices"
    headlines: ClassVar = {"worst_slice_accuracy": Headline("Worst slice")}
    template = '{% include "sections/slices.html" %}'
    opt_in = "Pass `slices=True` (`--slices`) to search for weak spots that no group label marks."

    def __init__(self, frozen: Sequence[Slice | Mapping[str, Any]] | None = None) -> None:
        is_listed = isinstance(frozen, Sequence) and all(
            isinstance(one, Slice) or (isinstance(one, Mapping) and "definition" in one) for one in frozen
        )
        if frozen is not None and not is_listed:
            raise TypeError("`slices` must be True, False or the `slices` of an earlier report.")
        stored = [one for one in frozen or () if isinstance(one, Mapping)]
        self._networks = {one["network"] for one in stored if one.get("network")}
        slices = [one if isinstance(one, Slice) else Slice.from_dict(one["definition"]) for one in frozen or ()]
        self.frozen = None if frozen is None else slices

    def measure(self, evaluator: "Evaluator") -> list[Sliced]:
        if self.frozen is None and evaluator.data.size < _LEAST_SAMPLES:
            raise Skip(f"Searching for slices and confirming them takes at least {_LEAST_SAMPLES} samples.")
        probe, width = self._probe(evaluator)
        limit, searched, seed = evaluator.settings.clean_limit, 0, evaluator.settings.seed
        if self.frozen is None:
            limit = min(limit or _MOST_SAMPLES, _MOST_SAMPLES, _MOST_VALUES // width)
        tables = evaluator.run("Slices", probe, limit)
        if self.frozen is None:
            tables[0] = own = dict(tables[0])
            samples, outcomes = probe.samples(own.pop("samples")), _outcomes(own)
            held_out = held_out_part(outcomes, seed)
            slices, searched = search(select(samples, ~held_out), outcomes[~held_out], seed), int((~held_out).sum())
            tables = [{name: column[held_out] for name, column in table.items()} for table in tables]
            samples, labels = select(samples, held_out), tables[0]["target"]
            slices = [one for one in slices if one.members(samples, labels).sum() >= LEAST_SIZE]
            places = [one.locate(samples, labels) for one in slices]
        else:
            slices, places = self.frozen, [tables[0][f"place_{index}"] for index in range(len(self.frozen))]
        members = np.zeros((len(tables[0]["target"]), len(slices)), bool)
        for index, (one, place) in enumerate(zip(slices, places, strict=True)):
            members[:, index] = one.in_class(place[:, 0] > 0, tables[0]["target"])
        network = None if probe.decoder else _fingerprint(probe.owner)
        sliced, names = [], evaluator.data.view.names if evaluator.data.view.is_indexed else None
        for table in tables:
            results = confirm_located(slices, places, _outcomes(table))
            examples = [[_sample_name(names, at) for at in table["position"][one.examples]] for one in results]
            sliced.append(Sliced(table, members, results, examples, network, searched))
        return sliced

    def section(self, measurement: "Measurement", results: list[Sliced]) -> dict[str, Any]:
        own, views = results[0], paired([one.table for one in results], hits)
        rows = [
            {
                "name": _name(result.slice, own.results[: index + 1]),
                "class": None if (label := result.slice.label) is None else _class_name(measurement, label),
                "accuracy": mean_figure(views, own.members[:, index]),
                "others": as_figure([result.outside]),
                "p_value": result.p_value,
                "confirmed": result.confirmed,
                "ambiguous": result.ambiguous,
                "examples": own.examples[index],
                "definition": result.slice.to_dict(),
                "network": own.network,
            }
            for index, result in enumerate(own.results)
        ]
        samples, strata = np.nonzero(own.members)
        # Slices overlap, so a sample counts once for each that it is in.
        worst = extreme_figure([view[samples] for view in views], strata, len(rows)) if rows else mean_figure(views)
        return {
            "worst_slice_accuracy": worst,
            "by": "columns" if own.network is None else "features",
            "searched": own.searched,
            "measured": len(own.members),
            "rows": rows,
        }

    def findings(self, measurement: "Measurement", results: list[Sliced]) -> Iterator[Finding]:
        rows = self.section(measurement, results[:1])["rows"]
        confirmed = [index for index, row in enumerate(rows) if row["confirmed"]]
        confirmed.sort(key=lambda index: (rows[index]["ambiguous"], rows[index]["accuracy"]["value"]))
        for index in confirmed[:_MOST_FINDINGS]:
            row, one = rows[index], (result := results[0].results[index]).slice
            scope = "samples" if row["class"] is None else f"samples of class {quoted(row['class'])}"
            who = f"{scope} with {one}" if isinstance(one, Rule) else f"{scope} that resemble {row['examples'][0]}"
            others = "Others of the same class" + "es" * (row["class"] is None)
            evidence = {"In this slice": result.inside, others: result.outside}
            detail = "It was confirmed on samples that had no part in finding it." * bool(results[0].searched)
            if not isinstance(one, Rule):
                detail += f" To see what they share, look at {', '.join(row['examples'][:5])}."
            if row["ambiguous"]:
                detail += (
                    " These are no more than ambiguous samples near the boundary, which a repair will hardly lift."
                )
            title = f"{who[0].upper()}{who[1:]} are {gap_text(evidence)} behind the rest"
            values = {"slice": index, "class": one.label, "ambiguous": row["ambiguous"], "who": who}
            yield Finding("slice", self.name, title, detail.strip(), evidence, values)

    def notes(self, measurement: "Measurement", results: list[Sliced]) -> Iterator[str]:
        yield from (f"{reason}." for reason in self.unmeasured(measurement, results).values() if reason)

    def unmeasured(self, measurement: "Measurement", results: list[Sliced]) -> dict[str, str | None]:
        empty = int((~results[0].members.any(0)).sum())
        return {"worst_slice_accuracy": f"{empty} of the given slices have no samples here" if empty else None}

    def _probe(self, evaluator: "Evaluator") -> tuple["_SliceProbe", int]:
        """The probe, and how many values it reads of each sample."""
        data = evaluator.data.datamodule
        source = getattr(data.wrapped_datamodule() if isinstance(data, WrapsData) else data, "source", None)
        owner = evaluator.subjects[-1 if self.frozen else 0]
        if self._networks:
            matching = [one for one in evaluator.subjects if {_fingerprint(one)} == self._networks]
            if not matching:
                raise ValueError(
                    "These slices are regions of another network's features. Pass that network as `baseline`, or "
                    "search again with slices=True."
                )
            owner = matching[0]
        with evaluator.leaving_no_trace():
            inputs = next(evaluator.data.batches())[0].inputs
            wants_columns = all(isinstance(one, Rule) for one in self.frozen or ())
            is_table = wants_columns and isinstance(source, DecodesInputs) and source.decode(inputs)
            probe = _SliceProbe(owner, source if is_table else None, self.frozen)
            return probe, probe.read(inputs)[1].shape[1]


@dataclass
class _SliceProbe(Probe):
    """Each model's answers. The first also gets the ``samples`` to search, or each one's place in `frozen` slices."""

    owner: Predictor
    decoder: DecodesInputs | None
    frozen: Sequence[Slice] | None

    def read(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The owner's outputs, and the values that slices are made of."""
        if self.decoder is not None:
            return self.owner(inputs), inputs.float()
        returned, seen = self.owner.with_features(inputs)
        if not seen:
            raise Skip("Slices need a table, or a network that ends in an nn.Linear layer whose input can be read.")
        features = seen[0].reshape(len(seen[0]), -1).float()
        return self.owner.task.read_outputs(returned), F.adaptive_avg_pool1d(
            features.cpu(), min(features.shape[1], _MOST_FEATURES)
        )

    def samples(self, values: np.ndarray) -> Samples:
        return values if self.decoder is None else self.decoder.decode(torch.from_numpy(values))

    def measure_each(self, predictors: Sequence[Predictor], batch: Batch, positions: Tensor) -> list[Columns]:
        known, values = self.read(batch.inputs)
        columns = []
        for predictor in predictors:
            task, outputs = predictor.task, known if predictor is self.owner else predictor(batch.inputs)
            confidence = task.predict(outputs).max(1).values
            columns.append({"preds": task.scores(outputs, batch.target)["preds"], "confidence": confidence})
        if self.frozen is None:
            columns[0]["samples"] = values
        else:
            samples, labels = self.samples(values.cpu().numpy()), hard_labels(batch.target).cpu().numpy()
            for index, one in enumerate(self.frozen):
                columns[0][f"place_{index}"] = torch.from_numpy(one.locate(samples, labels))
        return columns


def _outcomes(table: Table) -> Outcomes:
    return Outcomes(table["target"], table["preds"], table["confidence"], table.get("unit"), table.get("weight"))


def _sample_name(names: Sequence[str] | None, position: int) -> str:
    name = str(position) if names is None else names[position]
    return f"sample {name}" if name.isdigit() else name


def _name(one: Slice, so_far: Sequence[SliceResult]) -> str:
    return str(one) if isinstance(one, Rule) else f"Look-alikes {len(so_far)}"


def _class_name(measurement: "Measurement", label: int) -> str:
    names = measurement.population.class_names
    return names[label] if label < len(names) else str(label)


def _fingerprint(predictor: Predictor) -> str:
    """Of the weights before the head, so a model whose head alone was refitted keeps its slices."""
    head, digest = predictor.head, hashlib.sha256()
    own = {id(weight) for weight in head.parameters()} if head is not None else set()
    for weight in predictor.network.parameters():
        if id(weight) not in own:
            digest.update(weight.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
