"""MCAT's class manifolds: one conditional generator of unit features, and the distance from it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_robust._buffers import resize_buffers_on_load
from lightning_robust._distributed import broadcast_from_first_rank, gather_objects

Weights = Mapping[str, Tensor]

_NAMES = ("means", "class_biases", "code_weights", "output_weights", "encoder_hidden", "encoder_output")
_BATCH_SIZE = 256
_LEARNING_RATE = 1e-2
_MEMORY_SIZE, _FEWEST_PER_CLASS = 32_768, 8


class ClassManifolds(nn.Module):
    """G_y(z) = m_y + tanh(z·A + b_y)·B for codes z in [−1, 1]ᶜ, where m_y is class y's mean unit feature.

    It is fitted as the decoder of an autoencoder: regressing features on independent noise could only learn m_y.
    The weights are buffers, so that neither the optimizer nor DDP expects a gradient for them.
    """

    means: Tensor
    is_known: Tensor

    def __init__(self, latent_size: int, hidden_size: int) -> None:
        super().__init__()
        self.latent_size, self.hidden_size = latent_size, hidden_size
        for name in _NAMES:
            self.register_buffer(name, torch.zeros(0))
        self.register_buffer("is_known", torch.zeros(0, dtype=torch.bool))
        resize_buffers_on_load(self)

    @property
    def is_fitted(self) -> bool:
        return len(self.means) > 0

    def fit(self, features: Tensor, labels: Tensor, num_classes: int, steps: int) -> None:
        """Fit afresh, drawing classes equally often. Uses torch's random stream. All ranks must call this."""
        units = _units(features)
        counts = labels.bincount(minlength=num_classes)
        sums = units.new_zeros(num_classes, units.shape[1]).index_add_(0, labels, units)
        means = sums / counts.clamp(min=1)[:, None]
        # Fitting residuals of a fixed length makes one learning rate suit any network.
        spread = (units - means[labels]).square().sum(1).mean().sqrt().clamp(min=1e-6)
        residuals = (units - means[labels]) / spread
        weights = {name: values.to(units.device).requires_grad_() for name, values in self._start(*means.shape).items()}
        optimizer = torch.optim.Adam(weights.values(), _LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        draws = torch.multinomial(1 / counts[labels], steps * _BATCH_SIZE, replacement=True)
        # Adam moves every entry alike, so wide features would otherwise make the output weights overshoot.
        output_scale = units.shape[1] ** -0.5
        with torch.enable_grad():
            for rows in draws.view(steps, _BATCH_SIZE):
                hidden = _hidden(weights, _encode(weights, residuals[rows], labels[rows]), labels[rows])
                optimizer.zero_grad()
                errors = hidden @ (output_scale * weights["output_weights"]) - residuals[rows]
                errors.square().sum(1).mean().backward()
                optimizer.step()
                schedule.step()
        fitted = {name: values.detach() for name, values in weights.items()}
        fitted["encoder_hidden"] = fitted["encoder_hidden"] / spread
        fitted["output_weights"] = fitted["output_weights"] * output_scale * spread
        for name, values in {**fitted, "means": means, "is_known": counts > 0}.items():
            setattr(self, name, values.to(self.get_buffer(name).dtype))
        broadcast_from_first_rank(self.buffers())

    def distance(
        self, features: Tensor, labels: Tensor, steps: int, codes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """d(u) = min_z ‖û − G_y(z)‖² for each row, and the codes that reach it. 0 for a class that was not fitted.

        The search starts from `codes`, else from the encoder's. At the minimum the gradient through z vanishes, so
        the search runs on detached features and only the final distance is differentiable.
        """
        with torch.autocast(features.device.type, enabled=False):
            weights = {name: self.get_buffer(name).float() for name in _NAMES}
            residuals = _units(features) - weights["means"][labels]
            with torch.no_grad():
                start = _encode(weights, residuals, labels) if codes is None else codes
                codes = _search(weights, residuals, labels, start, steps)
            errors = _hidden(weights, codes, labels) @ weights["output_weights"] - residuals
            return errors.square().sum(1) * self.is_known[labels], codes

    def _start(self, num_classes: int, width: int) -> dict[str, Tensor]:
        latent, hidden = self.latent_size, self.hidden_size
        return {
            "class_biases": 0.5 * torch.randn(num_classes, hidden),
            "code_weights": torch.randn(latent, hidden) / latent**0.5,
            "output_weights": torch.zeros(hidden, width),
            "encoder_hidden": torch.randn(width, hidden),
            "encoder_output": 0.5 * torch.randn(hidden, latent) / hidden**0.5,
        }


class FeatureMemory:
    """The newest features of each class, up to a fixed number, so that memory does not grow with the data."""

    def __init__(self) -> None:
        self._parts: list[tuple[Tensor, Tensor]] = []
        self._added = 0
        self.num_classes = 0

    def add(self, features: Tensor, labels: Tensor, num_classes: int) -> None:
        self._parts.append((features.detach().float(), labels))
        self._added += len(labels)
        self.num_classes = num_classes
        if self._added > _MEMORY_SIZE:
            self._parts, self._added = [self._newest()], 0

    def gather(self) -> tuple[Tensor, Tensor]:
        """Every rank's finite features and their labels, on this rank's device. All ranks must call this."""
        features, labels = self._newest()
        all_features, all_labels = zip(*gather_objects((features.cpu(), labels.cpu())), strict=True)
        features, labels = torch.cat(all_features).to(features.device), torch.cat(all_labels).to(labels.device)
        is_finite = features.isfinite().all(1)
        return features[is_finite], labels[is_finite]

    def _newest(self) -> tuple[Tensor, Tensor]:
        features, labels = (torch.cat(column) for column in zip(*self._parts, strict=True))
        in_order, order = labels.sort(stable=True)
        newer = torch.searchsorted(in_order, in_order, right=True) - torch.arange(len(order), device=order.device)
        kept = order[newer <= max(_FEWEST_PER_CLASS, _MEMORY_SIZE // self.num_classes)]
        return features[kept], labels[kept]


def _units(features: Tensor) -> Tensor:
    return F.normalize(features.flatten(1).float(), dim=1, eps=1e-6)


def _encode(weights: Weights, residuals: Tensor, labels: Tensor) -> Tensor:
    hidden = torch.addmm(weights["class_biases"][labels], residuals, weights["encoder_hidden"]).tanh()
    return (hidden @ weights["encoder_output"]).tanh()


def _hidden(weights: Weights, codes: Tensor, labels: Tensor) -> Tensor:
    return torch.addmm(weights["class_biases"][labels], codes, weights["code_weights"]).tanh()


def _search(weights: Weights, residuals: Tensor, labels: Tensor, codes: Tensor, steps: int) -> Tensor:
    """Gradient descent on each row's own distance. Returns the best codes it passed."""
    inner, outer = weights["code_weights"], weights["output_weights"]
    best, lowest = codes, residuals.new_full((len(codes), 1), torch.inf)
    for step in range(steps + 1):
        hidden = _hidden(weights, codes, labels)
        errors = torch.addmm(residuals, hidden, outer, beta=-1)
        distances = errors.square().sum(1, keepdim=True)
        best, lowest = torch.where(distances < lowest, codes, best), torch.minimum(distances, lowest)
        if step < steps:
            slopes = 1 - hidden.square()
            gradient = (errors @ outer.T * slopes) @ inner.T
            # The step that is best for the linearised generator, so that there is no rate to tune.
            change = (gradient @ inner * slopes) @ outer
            length = gradient.square().sum(1, keepdim=True) / change.square().sum(1, keepdim=True).clamp(min=1e-30)
            codes = (codes - length * gradient).clamp(-1, 1)
    return best
