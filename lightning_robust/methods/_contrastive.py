"""The contrastive branch of ConCutMix, which it takes from balanced contrastive learning (Zhu et al., 2022)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def projector(in_features: int, hidden: int, out_features: int) -> nn.Module:
    # It only ever runs in training, so it needs no running statistics, which ranks would have to share.
    norm = nn.BatchNorm1d(hidden, track_running_stats=False)
    return nn.Sequential(nn.Linear(in_features, hidden), norm, nn.ReLU(), nn.Linear(hidden, out_features))


def balanced_contrastive_loss(embeddings: Tensor, labels: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
    """Draw each embedding to the others of its class and to its prototype, against the *mean* of every class.

    The prototypes put every class in every batch, and the means keep large classes from repelling the hardest.
    """
    with torch.autocast(embeddings.device.type, enabled=False):
        keys = F.normalize(torch.cat([embeddings, prototypes]).float(), dim=1)
        similarities = keys[: len(labels)] @ keys.T / temperature
    key_labels = torch.cat([labels, torch.arange(len(prototypes), device=labels.device)])
    class_sizes = keys.new_ones(len(prototypes)).index_add_(0, labels, keys.new_ones(len(labels)))
    is_itself = torch.eye(*similarities.shape, dtype=torch.bool, device=labels.device)
    positives = ((labels[:, None] == key_labels) & ~is_itself).float()
    averaged = (similarities - (class_sizes[key_labels] - positives).log()).masked_fill(is_itself, -torch.inf)
    return (averaged.logsumexp(1) - (positives * similarities).sum(1) / positives.sum(1)).mean()


def random_view(images: Tensor) -> Tensor:
    """Each image with its own crop of at least 60% a side, contrast and brightness; one in five turns grey."""

    def uniform(low: float, high: float, *shape: int) -> Tensor:
        return images.new_empty(len(images), *shape).uniform_(low, high)

    sides = uniform(0.6, 1.0, 2)
    crops = torch.cat([sides.diag_embed(), ((1 - sides) * uniform(-1, 1, 2))[..., None]], 2)
    with torch.autocast(images.device.type, enabled=False):
        grid = F.affine_grid(crops, list(images.shape), align_corners=False)
        views = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    mean = views.mean((1, 2, 3), keepdim=True)
    views = torch.lerp(mean, views, uniform(0.6, 1.4, 1, 1, 1)) * uniform(0.6, 1.4, 1, 1, 1)
    views = torch.where(uniform(0, 1, 1, 1, 1) < 0.2, views.mean(1, keepdim=True), views)
    # The batch's own range, because a user's images may be normalised already.
    return views.clamp(*images.aminmax())
