"""A method inside the user's own LightningModule, which Lightning's automatic loop goes on training."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from lightning_robust.methods._own_step import loss_in
from lightning_robust.methods._replay import replayable
from lightning_robust.methods._trainer_support import check_whole_weights, overrides_training_step
from lightning_robust.sharpness import perturb

# What to use in a module of your own, for methods that need more than its loss. A subclass inherits its parent's.
_PIECES = {
    "AdversarialTraining": "attacks.PGD",
    "CAR": "penalties.ConfusionSpectralPenalty",
    "CORAL": "penalties.CoralPenalty",
    "DPSGD": "privacy.PrivateStep",
    "FairReg": "penalties.GroupGapPenalty",
    "FairSAM": "losses.fair_sample_weights",
    "GroupSAM": "sharpness.perturb",
    "IRMv1": "penalties.InvariancePenalty",
    "PMH": "penalties.MatchingPenalty",
}


def refusal(method: type) -> TypeError:
    name = method.__name__
    piece = next((_PIECES[base.__name__] for base in method.__mro__ if base.__name__ in _PIECES), None)
    standalone = f", or use `lightning_robust.{piece}` in your own `training_step`" if piece else ""
    return TypeError(
        f"{name} needs more than the loss that a `training_step` returns, so it cannot wrap a module; only SAM and "
        f"ERM can. Pass your network as `{name}(network)`{standalone}."
    )


def unwrapped(module: Any) -> Any:
    """`module` with its own step back, if it is one that can be wrapped."""
    name = type(module).__name__
    if not overrides_training_step(module):
        raise TypeError(
            f"`wrap` takes a LightningModule with a `training_step` of your own, and got {name}. For a bare network, "
            "call the method itself, as in `SAM(network)`. Apply `torch.compile` after `wrap`."
        )
    if not module.automatic_optimization:
        raise TypeError(
            f"{name} takes its optimizer's steps itself, so `wrap` has no loss to work from. Return the loss under "
            "automatic optimization, or call `lightning_robust.sharpness.perturb` in your step."
        )
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        raise TypeError(f"The `training_step` of {name} draws its own batches, so it cannot be repeated. Take `batch`.")
    if not isinstance(vars(module).get("training_step"), SharpnessAwareStep | None):
        raise TypeError(f"The `training_step` of this {name} has been replaced on the object. Call `wrap` before that.")
    vars(module).pop("training_step", None)
    return module


class SharpnessAwareStep:
    """Stands in for a module's `training_step`. An object, unlike a closure, follows the module into a copy."""

    def __init__(self, module: Any, rho: float, perturb_every: int) -> None:
        self.module, self.rho, self.perturb_every = module, rho, perturb_every

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Lightning reads from this which arguments the step takes."""
        return inspect.unwrap(type(self.module).training_step)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile(module) cannot trace the replay. The module's `forward` stays compiled.
        return torch.compiler.disable(self._run)(*args, **kwargs)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        step, trainer = type(module).training_step.__get__(module), module.trainer
        # A `validation_step` may borrow the training step.
        if not trainer.training or trainer.global_step % self.perturb_every:
            return step(*args, **kwargs)
        check_whole_weights(trainer, "SAM.wrap")
        if not module.automatic_optimization:
            raise TypeError(f"{type(module).__name__} has turned automatic optimization off, which `wrap` needs.")
        replay = replayable(module, *args, **kwargs)
        output = step(*args, **kwargs)
        if (loss := loss_in(output)) is None:
            return output
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        stepped = {weight for group in trainer.optimizers[0].param_groups for weight in group["params"]}
        # A weight that the optimizer never moves, such as a teacher's, is no part of the ball.
        others = [weight for weight in module.parameters() if weight.requires_grad and weight not in stepped]
        try:
            for weight in others:
                weight.requires_grad_(False)
            perturbed = perturb(module, loss if scaler is None else scaler.scale(loss), self.rho)
        finally:
            for weight in others:
                weight.requires_grad_(True)
        descended = perturbed.run(lambda: loss_in(replay(step)))
        if not isinstance(descended, Tensor):
            raise FloatingPointError(
                f"The `training_step` of {type(module).__name__} returned a loss, but none at the perturbed weights. "
                "Lower `rho`, if it skips batches whose loss is too large."
            )
        # Hooks and callbacks see the loss at the module's own weights; its gradient is the perturbed one.
        loss = loss.detach() + (descended - descended.detach())
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss
