"""Training under Lightning's `ModelParallelStrategy`, with FSDP2 over all ranks."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from lightning.pytorch import LightningModule, Trainer, callbacks
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_robust._distributed import gather_objects
from lightning_robust._lightning import shard_over_all_ranks, syncs_batch_norm
from lightning_robust._sharding import Shards, gathered, is_sharded, reshard, sharded_like, whole
from lightning_robust.callbacks._evaluation import EvaluationCallback
from lightning_robust.models._head import find_heads, find_layer
from lightning_robust.penalties import MatchingPenalty, SimplexGeometryPenalty

_log = logging.getLogger("lightning.pytorch.lightning_robust")

#: The methods whose sharded steps are tested against whole ones.
SHARDED_METHODS = ("ERM", "CAR", "GroupDRO", "PMH", "DPO", "SAM", "FairSAM", "GroupSAM")
_EDIT_WEIGHTS = (
    callbacks.BaseFinetuning,
    callbacks.BatchSizeFinder,
    callbacks.LearningRateFinder,
    callbacks.ModelPruning,
    callbacks.StochasticWeightAveraging,
    callbacks.WeightAveraging,
)


def support_sharding(trainer: Trainer, module: Any) -> None:
    """If the trainer's strategy is Lightning's own `ModelParallelStrategy`, have it serve `module`, or refuse."""
    if type(trainer.strategy) is not ModelParallelStrategy:
        return
    method = next(base for base in type(module).__mro__ if base.__module__.startswith("lightning_robust."))
    if method.__name__ not in SHARDED_METHODS:
        raise ValueError(
            f"{type(module).__name__} does not support ModelParallelStrategy: its steps need whole weights and "
            f"gradients on every rank. Use strategy='ddp', or one of {', '.join(SHARDED_METHODS)}."
        )
    for name in ("training_step", "training_loss", "configure_model"):
        if getattr(type(module), name) is not getattr(method, name):
            raise refusal(f"a subclass's own `{name}`")
    shard_over_all_ranks(trainer.strategy)
    trainer.strategy.__class__ = ShardedStrategy


def refusal(what: str) -> ValueError:
    return ValueError(f"Under ModelParallelStrategy, {what} is not supported. Leave it out, or use strategy='ddp'.")


class ShardedStrategy(ModelParallelStrategy):
    """Lightning's strategy, with the network sharded only during a run, and checkpoints like any other.

    Lightning would restore into the sharded module, after `on_fit_start` and ahead of `on_load_checkpoint`. But a
    method takes its layers, its buffers' sizes and its split from the checkpoint, so it is restored first. And a folder
    of shards can be neither replaced atomically nor opened without unpickling, so one whole file is written.
    """

    restore_checkpoint_after_setup = False
    lightning_restore_optimizer = True
    load_checkpoint = Strategy.load_checkpoint
    load_model_state_dict = Strategy.load_model_state_dict
    save_checkpoint = Strategy.save_checkpoint
    _shards: Sequence[Shards] = ()

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        # The next run's module may be any other.
        self.__class__ = ModelParallelStrategy  # type: ignore[assignment]

    def setup(self, trainer: Any) -> None:
        module: Any = self.lightning_module
        self._evaluation = ExitStack()
        if (unsupported := next(_unsupported(trainer, module), None)) is not None:
            raise refusal(unsupported)
        trainer.accelerator.setup(trainer)
        self.model = self.precision_plugin.convert_module(module)
        # Ranks predict unequal shares, and could not gather blocks in step.
        if trainer.state.fn != "predict":
            mesh, read = self.device_mesh["data_parallel"], _read_by_penalties(module)
            networks = module.model, getattr(module, "reference", None)
            self._shards = [Shards(own, mesh, self.root_device, read) for own in networks if own is not None]
            # FSDP writes into the buffers that it gathers weights in.
            trainer.validate_loop.inference_mode = trainer.test_loop.inference_mode = False
        self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            if self.is_global_zero and trainer.checkpoint_callbacks:
                _log.info("Checkpoints are single whole files, whatever `save_distributed_checkpoint` says.")
        self.setup_precision_plugin()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().optimizer_step(*args, **kwargs)
        # A hook's pass just before the step would leave the old weights gathered for the next one.
        reshard(self.model)  # type: ignore[arg-type]
        return result

    def on_validation_start(self) -> None:
        trainer: Any = self.lightning_module and self.lightning_module.trainer
        if trainer.testing:
            batches = trainer.num_test_batches
        else:
            batches = trainer.num_sanity_val_batches if trainer.sanity_checking else trainer.num_val_batches
        is_even = all(other == batches for other in gather_objects(batches)) and math.inf not in batches
        # These callbacks make more passes on one rank than on another.
        if not is_even or any(isinstance(callback, EvaluationCallback) for callback in trainer.callbacks):
            self._evaluation.enter_context(gathered(trainer.lightning_module))

    def on_validation_end(self) -> None:
        self._evaluation.close()
        reshard(self.model)  # type: ignore[arg-type]

    on_test_start, on_test_end = on_validation_start, on_validation_end

    def teardown(self) -> None:
        module: Any = self.lightning_module
        # After an error, the other ranks may never answer.
        if not module.trainer.interrupted:
            for shards in self._shards:
                shards.join()
            module.cpu()
        self._shards = ()
        super().teardown()

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self._on_first_rank(Strategy.lightning_module_state_dict(self))

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        stored = getattr(optimizer, "optimizer", optimizer).state_dict()
        return {**stored, "state": {key: self._on_first_rank(dict(own)) for key, own in stored["state"].items()}}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, stored in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = {
                index: {name: _own_share(value, weights[index]) for name, value in own.items()}
                for index, own in stored["state"].items()
            }
            optimizer.load_state_dict({**stored, "state": state})

    def _on_first_rank(self, state: dict[str, Any]) -> dict[str, Any]:
        """`state` with whole tensors on the host. The other ranks help to gather each, and keep none."""
        for name, value in list(state.items()):
            if (joined := whole(value)) is not value:
                state[name] = joined.cpu() if self.is_global_zero else None
        return state


def _own_share(value: Any, weight: Tensor) -> Any:
    return sharded_like(value, weight) if isinstance(value, Tensor) and value.shape == weight.shape else value


def _read_by_penalties(module: Any) -> list[nn.Module]:
    penalties = [*module.own_penalties(), *module.penalties]
    layers = [find_layer(module.model, name) for penalty in penalties for name in getattr(penalty, "layers", ())]
    with suppress(ValueError):  # Most methods need no head.
        layers += find_heads(module.model, module.head)
    return layers


def _unsupported(trainer: Any, module: Any) -> Iterator[str]:
    if is_sharded(module):
        yield "a network that is sharded already, by hand or by a run that failed,"
    if syncs_batch_norm(trainer):
        yield "`sync_batchnorm`"
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        yield "fp16 with a gradient scaler"
    yield from (type(callback).__name__ for callback in trainer.callbacks if isinstance(callback, _EDIT_WEIGHTS))
    for penalty in (*module.own_penalties(), *module.penalties):
        if isinstance(penalty, SimplexGeometryPenalty):
            yield "SimplexGeometryPenalty"
        elif isinstance(penalty, MatchingPenalty) and penalty.exact:
            yield "matching with `exact=True`"
    if getattr(module, "sharpness", None) == "second_order":
        yield "sharpness='second_order'"
    inside = set(module.model.parameters())
    for name, weight in module.named_parameters():
        if weight.requires_grad and weight not in inside:
            yield f"a trained weight outside the network (`{name}`)"
    for layer in module.model.modules():
        if hasattr(layer, "_orig_mod"):
            yield "`torch.compile`"
        # Ranks that skip different blocks would gather each other's weights into the wrong ones.
        settings = {**getattr(getattr(layer, "config", None), "__dict__", {}), **vars(layer)}
        if trainer.state.fn == "fit" and any(name.endswith("layerdrop") and rate for name, rate in settings.items()):
            yield "LayerDrop"
