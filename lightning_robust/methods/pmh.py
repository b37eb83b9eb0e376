"""PMH, the matching principle (arXiv 2605.22800)."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from typing import Any, Literal, Unpack

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from lightning_robust import nuisance
from lightning_robust._checks import one_of, whole_number
from lightning_robust._distributed import broadcast_from_first_rank, rank, world_size
from lightning_robust._lightning import loader_source, through_transfer_hooks
from lightning_robust._passes import evaluation_mode
from lightning_robust._sharding import gathered
from lightning_robust.batch import Batch, map_inputs
from lightning_robust.checkpoint import RECORD_KEY, read_record
from lightning_robust.evaluation import LoaderView
from lightning_robust.methods._random_streams import seed_batch, seed_epoch
from lightning_robust.methods._side_data import extra_loader, has_transfer_hooks
from lightning_robust.methods._warm_up import warn_if_still_warming_up
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.models._activations import recording_outputs
from lightning_robust.models._text import encode_inputs
from lightning_robust.nuisance import Covariance, Estimator
from lightning_robust.penalties._base import Penalty
from lightning_robust.penalties._features import channels_last, mean_over_positions
from lightning_robust.penalties._matching import MatchingPenalty, changed_at, continuous_inputs
from lightning_robust.tasks import Multiclass, Task

CONTROLS = ("augmentation", "isotropic", "wrong", "signal", "content")


class PMH(RobustModule):
    """Descend the loss plus λ·E Tr(JᵀJ Σ), which keeps the features still along a nuisance of covariance Σ.

    The term is a :class:`~lightning_robust.penalties.MatchingPenalty`, whose options these are.

    Args:
        model: A network or the name of one.
        covariance: Σ, or an estimator to run on the training data before the first step. Isotropic by default.
            A covariance restored from a checkpoint wins. Several layers of `inject_at` take a list, or an estimator
            that is run on each.
        weight: λ. At 0 this is :class:`ERM`.
        refresh_every: Estimate again every so many epochs; 0 for never. By default every epoch if the estimate
            depends on the network (attack directions, or `inject_at`), else never.
        water_filling: Spend the trace of Σ by :func:`~lightning_robust.nuisance.water_fill`.
        control: Train a control in place of the matched arm. ``isotropic``, ``wrong``, ``signal`` and ``content``
            move the trace of Σ elsewhere; ``augmentation`` adds draws from Σ to the inputs and has no penalty.
        cap: The most the penalty may be, as a share of the task loss. None for no cap.
        warmup: The share of training that passes without the penalty.
        ramp: The share of training, after that, over which the penalty rises to its full strength.
        probes: Draws from Σ per sample, one pass each, or ``all`` for a whole basis.
        step: h, the length of the finite difference.
        exact: Take derivatives in place of finite differences.
        layers: Names of layers whose outputs to keep still, in place of the head's input.
        normalize: Scale the features to unit length first.
        inject_at: The name of a layer whose output the nuisance is added to, and Σ is estimated on. Token
            inputs need one, such as their embedding layer. A list gives each layer a Σ of its own.
        broadcast: How a Σ that describes one position is spread over a sequence.
        dense: ``channels_first`` or ``channels_last``, to treat feature maps and sequences position by position.
    """

    _is_estimated: Tensor

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        covariance: list[Covariance] | Covariance | Estimator | None = None,
        weight: float = 0.3,
        refresh_every: int | None = None,
        water_filling: bool = False,
        control: Literal["augmentation", "isotropic", "wrong", "signal", "content"] | None = None,
        cap: float | None = 0.3,
        warmup: float = 0.1,
        ramp: float = 0.2,
        probes: int | Literal["all"] = 1,
        step: float = 1.0,
        exact: bool = False,
        layers: Sequence[str] = (),
        normalize: bool = False,
        inject_at: str | list[str] | None = None,
        broadcast: Literal["independent", "shared"] | None = None,
        dense: Literal["channels_first", "channels_last"] | None = None,
        **kwargs: Unpack[MethodOptions],
    ) -> None:
        super().__init__(model, **kwargs)
        self._estimator = covariance if isinstance(covariance, Estimator) else None
        self.matching = MatchingPenalty(
            None if isinstance(covariance, Estimator) else deepcopy(covariance),
            weight,
            cap=cap,
            warmup=warmup,
            ramp=ramp,
            probes=probes,
            step=step,
            exact=exact,
            layers=layers,
            normalize=normalize,
            inject_at=inject_at,
            broadcast=broadcast,
            dense=dense,
        )
        follows_network = isinstance(covariance, nuisance.AttackEstimator) or inject_at is not None
        self._may_refresh, self._lost_estimator = refresh_every != 0, False
        refresh_every = int(follows_network) if refresh_every is None else refresh_every
        self.refresh_every = whole_number("refresh_every", refresh_every, at_least=0)
        self.water_filling = water_filling
        self.control = None if control is None else one_of("control", control, CONTROLS)
        self.register_buffer("_is_estimated", torch.tensor(False))
        self._refuse_missing_classes()

    @property
    def covariance(self) -> Any:
        """The Σ in use: once training has started, the estimate, after any water-filling or control.

        If `inject_at` is a list, so is this.
        """
        return self.matching.covariance

    def own_penalties(self) -> Sequence[Penalty]:
        return () if self.control == "augmentation" else (self.matching,)

    def training_loss(self, batch: Batch) -> Tensor:
        return self._augmented_loss(batch) if self.control == "augmentation" else self.objective(self.model, batch)

    def on_fit_start(self) -> None:
        if self._lost_estimator:
            raise ValueError(
                "This run estimates Σ again on a schedule, and a checkpoint cannot hold its estimator. Pass it again, "
                "as load_from_checkpoint(path, covariance=...), or keep the stored Σ with `refresh_every=0`."
            )
        # By now any checkpoint is restored and the network is on its device.
        self.matching.prepare(self.model, self.facts, head=self.head)
        if not self._is_estimated:
            self._settle_covariance()
            self._is_estimated.fill_(True)
            self.matching.prepare(self.model, self.facts, head=self.head)

    def on_train_epoch_start(self) -> None:
        epoch = self.current_epoch
        if self._estimator is not None and self.refresh_every and epoch and epoch % self.refresh_every == 0:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", nuisance.EigengapWarning)
                self._settle_covariance()
        super().on_train_epoch_start()

    def on_train_end(self) -> None:
        if self.matching.weight and self.control != "augmentation":
            warn_if_still_warming_up(self, self.matching.warmup)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        was_refreshed = read_record(checkpoint).get("refreshes_covariance", False)
        self._lost_estimator = was_refreshed and self._may_refresh and self._estimator is None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        refreshes = self._estimator is not None and self.refresh_every > 0
        checkpoint[RECORD_KEY]["refreshes_covariance"] = refreshes or self._lost_estimator
        # Σ is in the state dict, so loading needs neither the object nor the file that it came from.
        checkpoint[RECORD_KEY]["objects"].pop("covariance", None)
        if self._estimator is None:
            checkpoint.get("hyper_parameters", {}).pop("covariance", None)

    def _refuse_missing_classes(self) -> None:
        estimator, task = self._estimator, type(self.task)
        aligns_classes = estimator is not None and _reads_labels(estimator)
        needs_logits = isinstance(estimator, nuisance.AttackEstimator) and not issubclass(task, Multiclass)
        if needs_logits or (task.classes is Task.classes and (aligns_classes or self.control == "signal")):
            name = type(estimator).__name__ if aligns_classes or needs_logits else "control='signal'"
            raise ValueError(
                f"{name} needs the classes of the multiclass task, and the task is {task.__name__}. Estimate Σ with "
                "PairEstimator or AugmentationEstimator, and control with 'wrong', 'isotropic' or 'content'."
            )

    def _augmented_loss(self, batch: Batch) -> Tensor:
        def augment(index: int, values: Tensor) -> Tensor:
            return values + next(self.matching._site(index, values, batch.inputs).draws(1))

        layers = self.matching._entries
        changes = [partial(augment, index) for index in range(len(layers))]
        with changed_at(self.model, batch.inputs, layers, changes) as inputs:
            return self.objective(self.model, batch._replace(inputs=inputs))

    def _settle_covariance(self) -> None:
        # The same draws whatever came before, and none taken from training's streams: resuming is exact,
        # and the controls see the same estimate as the matched arm.
        reads_data = self._estimator is not None or self.control == "signal"
        whole_weights = gathered(self.model) if reads_data else nullcontext()
        with isolate_rng(include_cuda=self.device.type == "cuda"), evaluation_mode(self.model), whole_weights:
            seed_epoch(self._run_seed, self.current_epoch, self.global_rank)
            seed_batch(self._run_seed, self.current_epoch, -1, self.global_rank, self.device)
            matched = [
                given if self._estimator is None else self._estimate(self._estimator, layer)
                for layer, given in zip(self.matching._entries, self.matching._covariances, strict=True)
            ]
            found = [self._for_this_arm(covariance, index) for index, covariance in enumerate(matched)]
        is_list = isinstance(self.matching.inject_at, list)
        self.matching.covariance = (nn.ModuleList(found) if is_list else found[0]).to(self.device)
        broadcast_from_first_rank(self.matching.covariance.buffers())

    def _for_this_arm(self, covariance: Covariance, index: int) -> Covariance:
        layer = self.matching._entries[index]
        per_position = self.matching.broadcast is not None or None not in (layer, self.matching.dense)
        # Water-filling spends a penalty's budget; augmentation draws from the nuisance itself.
        if self.water_filling and self.matching.weight > 0 and self.control != "augmentation":
            covariance = nuisance.water_fill(covariance, self.matching.weight)
        if self.control == "isotropic":
            size, covariance = covariance.dimension, nuisance.isotropic_control(covariance)
            if per_position and size is not None:
                # Without its size, it would not say which axes make up a position.
                return nuisance.DiagonalCovariance(covariance.variances.expand(size))
        elif self.control == "wrong":
            return nuisance.wrong_control(covariance, seed=self._run_seed + index)
        elif self.control in ("signal", "content"):
            control = nuisance.signal_control if self.control == "signal" else nuisance.content_control
            encode = partial(self._encode, layer=layer, per_sample=self.control == "signal")
            return control(covariance, self._training_data(), encode=encode, per_position=per_position)
        return covariance

    def _estimate(self, estimator: Estimator, layer: str | None) -> Covariance:
        name, shifted = type(estimator).__name__, None
        if estimator.reads == "pairs":
            data = _own_share(extra_loader(self.trainer, "paired_dataloader", name), self._run_seed)
            if has_transfer_hooks(self):
                warnings.warn(
                    "Pairs do not pass through the batch transfer hooks. Make sure that `paired_dataloader()` yields "
                    "inputs on the scale on which the network gets them.",
                    stacklevel=2,
                )
        else:
            # Crops and flips of one domain alone would pass for a shift, and one that differs by class.
            data = self._training_data(plain=_reads_labels(estimator))
        if estimator.reads == "domains":
            shifted = self._unpacked(extra_loader(self.trainer, "shifted_dataloader", name))
        encode = partial(
            self._encode,
            layer=layer,
            pooled=not isinstance(estimator, nuisance.SequenceEstimator),
            # A rewrite's positions do not line up with the answer's.
            per_sample=_reads_labels(estimator) or isinstance(estimator, nuisance.StyleEstimator),
        )
        return estimator.estimate(data, shifted, model=self.model, encode=encode)

    def _training_data(self, *, plain: bool = False) -> "_Unpacked":
        loader = loader_source(self.trainer, "fit").dataloader()
        make_plain = getattr(getattr(self.trainer, "datamodule", None), "plain_train_dataloader", None)
        if plain and callable(make_plain):
            return self._unpacked(make_plain(), batch_size=getattr(loader, "batch_size", None))
        return self._unpacked(loader)

    def _unpacked(self, loader: Any, *, batch_size: int | None = None) -> "_Unpacked":
        return _Unpacked(self, _own_share(loader, self._run_seed + self.current_epoch, batch_size=batch_size))

    def _encode(self, inputs: Any, *, layer: str | None, pooled: bool = True, per_sample: bool = True) -> Tensor:
        """Where the nuisance enters. Padded sequences differ in length, so each is `pooled` to its mean position.

        In the dense form, each real position is a row, unless there must be one row `per_sample`.
        """
        inputs = map_inputs(lambda values: values.to(self.device), encode_inputs(self.model, inputs))
        if layer is None:
            values = continuous_inputs(self.model, inputs)
        else:
            with recording_outputs(self.model, [layer]) as outputs:
                self.task.outputs(
                    self.model, map_inputs(lambda x: x.to(self.dtype) if x.is_floating_point() else x, inputs)
                )
            values = outputs[layer]
        if layer is None or self.matching.dense is None:
            return mean_over_positions(values, inputs) if pooled else values
        values, is_real = channels_last(values, inputs, self.matching.dense)
        if not pooled:
            return values.flatten(1, -2)
        if not per_sample:
            return values[is_real[..., 0]]
        totals = values.masked_fill(~is_real, 0).reshape(len(values), -1, values.shape[-1]).sum(1)
        return totals / is_real.flatten(1).sum(1, keepdim=True).clamp(min=1)


def _reads_labels(estimator: Estimator) -> bool:
    return estimator.reads == "domains" or isinstance(estimator, nuisance.ContentResidualEstimator)


def _own_share(loader: Any, seed: int, *, batch_size: int | None = None) -> Any:
    return LoaderView(loader).shuffled(seed).shard(rank(), world_size()).dataloader(batch_size)


class _Unpacked:
    """A loader's batches as a training step would get them, readable more than once."""

    def __init__(self, module: PMH, loader: Any) -> None:
        self._module, self._loader = module, loader

    def __iter__(self) -> Iterator[Batch]:
        module, is_hooked = self._module, has_transfer_hooks(self._module)
        for batch in self._loader:
            yield module.unpack_batch(through_transfer_hooks(module, batch) if is_hooked else batch)
