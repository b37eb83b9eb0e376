"""PMH, the matching principle (arXiv 2605.22800)."""

import warnings
from collections.abc import Iterator, Sequence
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
from lightning_robust.batch import Batch, map_inputs
from lightning_robust.checkpoint import RECORD_KEY, read_record
from lightning_robust.evaluation import LoaderView
from lightning_robust.methods._random_streams import seed_batch, seed_epoch
from lightning_robust.methods._side_data import extra_loader, has_transfer_hooks
from lightning_robust.methods._warm_up import warn_if_still_warming_up
from lightning_robust.methods.base import MethodOptions, RobustModule
from lightning_robust.models._activations import changing_output, recording_outputs
from lightning_robust.models._text import encode_inputs
from lightning_robust.nuisance import Covariance, Estimator
from lightning_robust.nuisance._probes import Probes
from lightning_robust.penalties._base import Penalty
from lightning_robust.penalties._features import mean_over_positions, real_positions
from lightning_robust.penalties._matching import MatchingPenalty, continuous_inputs, with_nuisance
from lightning_robust.tasks import Multiclass, Task

CONTROLS = ("augmentation", "isotropic", "wrong", "signal")


class PMH(RobustModule):
    """Descend the loss plus λ·E Tr(JᵀJ Σ), which keeps the features still along a nuisance of covariance Σ.

    The term is a :class:`~lightning_robust.penalties.MatchingPenalty`, whose options these are.

    Args:
        model: A network or the name of one.
        covariance: Σ, or an estimator to run on the training data before the first step. Isotropic by default.
            A covariance restored from a checkpoint wins.
        weight: λ. At 0 this is :class:`ERM`.
        refresh_every: Estimate again every so many epochs; 0 for never. By default every epoch if the estimate
            depends on the network (attack directions, or `inject_at`), else never.
        water_filling: Spend the trace of Σ by :func:`~lightning_robust.nuisance.water_fill`.
        control: Train a control in place of the matched arm. ``isotropic``, ``wrong`` and ``signal`` move the trace
            of Σ elsewhere; ``augmentation`` adds draws from Σ to the inputs and has no penalty.
        cap: The most the penalty may be, as a share of the task loss. None for no cap.
        warmup: The share of training that passes without the penalty.
        ramp: The share of training, after that, over which the penalty rises to its full strength.
        probes: Draws from Σ per sample, one pass each, or ``all`` for a whole basis.
        step: h, the length of the finite difference.
        exact: Take derivatives in place of finite differences.
        layers: Names of layers whose outputs to keep still, in place of the head's input.
        normalize: Scale the features to unit length first.
        inject_at: The name of a layer whose output the nuisance is added to, and Σ is estimated on. Token
            inputs need one, such as their embedding layer.
        broadcast: How a Σ that describes one position is spread over a sequence.
    """

    _is_estimated: Tensor

    def __init__(
        self,
        model: str | nn.Module = "auto",
        *,
        covariance: Covariance | Estimator | None = None,
        weight: float = 0.3,
        refresh_every: int | None = None,
        water_filling: bool = False,
        control: Literal["augmentation", "isotropic", "wrong", "signal"] | None = None,
        cap: float | None = 0.3,
        warmup: float = 0.1,
        ramp: float = 0.2,
        probes: int | Literal["all"] = 1,
        step: float = 1.0,
        exact: bool = False,
        layers: Sequence[str] = (),
        normalize: bool = False,
        inject_at: str | None = None,
        broadcast: Literal["independent", "shared"] | None = None,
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
    def covariance(self) -> Covariance:
        """The Σ in use: once training has started, the estimate, after any water-filling or control."""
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
        aligns_classes = estimator is not None and estimator.reads == "domains"
        needs_logits = isinstance(estimator, nuisance.AttackEstimator) and not issubclass(task, Multiclass)
        if needs_logits or (task.classes is Task.classes and (aligns_classes or self.control == "signal")):
            name = type(estimator).__name__ if aligns_classes or needs_logits else "control='signal'"
            raise ValueError(
                f"{name} needs the classes of the multiclass task, and the task is {task.__name__}. Estimate Σ with "
                "PairEstimator or AugmentationEstimator, and control with 'wrong' or 'isotropic'."
            )

    def _augmented_loss(self, batch: Batch) -> Tensor:
        def augment(values: Tensor) -> Tensor:
            (draw,) = Probes(self.covariance, values.shape, self.matching.broadcast).draws(1)
            is_real = real_positions(values, batch.inputs)
            return values + (draw.to(values) if is_real is None else draw.to(values) * is_real)

        if self.matching.inject_at is None:
            return self.objective(self.model, batch._replace(inputs=with_nuisance(self.model, batch.inputs, augment)))
        with changing_output(self.model, self.matching.inject_at, augment):
            return self.objective(self.model, batch)

    def _settle_covariance(self) -> None:
        # The same draws whatever came before, and none taken from training's streams: resuming is exact,
        # and the controls see the same estimate as the matched arm.
        with isolate_rng(include_cuda=self.device.type == "cuda"), evaluation_mode(self.model):
            seed_epoch(self._run_seed, self.current_epoch, self.global_rank)
            seed_batch(self._run_seed, self.current_epoch, -1, self.global_rank, self.device)
            covariance = self.covariance if self._estimator is None else self._estimate(self._estimator)
            per_position = self.matching.broadcast is not None
            # Water-filling spends a penalty's budget; augmentation draws from the nuisance itself.
            if self.water_filling and self.matching.weight > 0 and self.control != "augmentation":
                covariance = nuisance.water_fill(covariance, self.matching.weight)
            if self.control == "isotropic":
                size, covariance = covariance.dimension, nuisance.isotropic_control(covariance)
                if per_position and size is not None:
                    # Without its size, it would not say which axes make up a position.
                    covariance = nuisance.DiagonalCovariance(covariance.variances.expand(size))
            elif self.control == "wrong":
                covariance = nuisance.wrong_control(covariance, seed=self._run_seed)
            elif self.control == "signal":
                data = self._training_data()
                covariance = nuisance.signal_control(covariance, data, encode=self._encode, per_position=per_position)
        self.matching.covariance = covariance.to(self.device)
        broadcast_from_first_rank(covariance.buffers())

    def _estimate(self, estimator: Estimator) -> Covariance:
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
            data = self._training_data(plain=estimator.reads == "domains")
        if estimator.reads == "domains":
            shifted = self._unpacked(extra_loader(self.trainer, "shifted_dataloader", name))
        encode = partial(self._encode, pooled=not isinstance(estimator, nuisance.SequenceEstimator))
        return estimator.estimate(data, shifted, model=self.model, encode=encode)

    def _training_data(self, *, plain: bool = False) -> "_Unpacked":
        loader = loader_source(self.trainer, "fit").dataloader()
        make_plain = getattr(getattr(self.trainer, "datamodule", None), "plain_train_dataloader", None)
        if plain and callable(make_plain):
            return self._unpacked(make_plain(), batch_size=getattr(loader, "batch_size", None))
        return self._unpacked(loader)

    def _unpacked(self, loader: Any, *, batch_size: int | None = None) -> "_Unpacked":
        return _Unpacked(self, _own_share(loader, self._run_seed + self.current_epoch, batch_size=batch_size))

    def _encode(self, inputs: Any, *, pooled: bool = True) -> Tensor:
        """Where the nuisance enters. Padded sequences differ in length, so each is `pooled` to its mean position."""
        inputs = map_inputs(lambda values: values.to(self.device), encode_inputs(self.model, inputs))
        if (layer := self.matching.inject_at) is None:
            values = continuous_inputs(self.model, inputs)
        else:
            with recording_outputs(self.model, [layer]) as outputs:
                self.task.outputs(
                    self.model, map_inputs(lambda x: x.to(self.dtype) if x.is_floating_point() else x, inputs)
                )
            values = outputs[layer]
        return mean_over_positions(values, inputs) if pooled else values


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
