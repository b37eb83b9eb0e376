"""Starting a cosine head from the classes' mean features, as LIFT does (Shi et al., 2024)."""

import warnings
from collections.abc import Sized
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.nn import functional as F

from lightning_robust._distributed import rank, sum_over_ranks, world_size
from lightning_robust._labels import hard_labels
from lightning_robust._lightning import loader_source, through_transfer_hooks
from lightning_robust._passes import evaluation_mode
from lightning_robust._sharding import gathered, sharded_like, whole
from lightning_robust.evaluation import LoaderView
from lightning_robust.models._head import find_heads, recording_inputs
from lightning_robust.protocols import is_private
from lightning_robust.tasks import Multiclass


def check_class_means(module: Any) -> None:
    if is_private(module):
        raise ValueError(
            "`cosine_head` starts from the class means of the training data, which no privacy budget would cover. "
            "Leave it out. `models.use_cosine_head` gives your own network such a head and reads no data."
        )
    if not isinstance(module.task, Multiclass):
        raise ValueError(f"`cosine_head` needs the multiclass task, not {type(module.task).__name__}. Leave it out.")


class StartFromClassMeans(Callback):
    """Runs once a checkpoint is restored and the network is on its device, and before the method's own hook."""

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.has_class_means:
            return
        heads: list[Any] = find_heads(pl_module.model, pl_module.head)
        with torch.no_grad(), isolate_rng(pl_module.device.type == "cuda"), evaluation_mode(pl_module.model):
            with gathered(pl_module.model):
                totals = _sums_of_unit_features(pl_module, heads)
            for head, sums in zip(heads, totals, strict=True):
                is_seen = sums.any(1, keepdim=True)
                means = F.normalize(torch.where(is_seen, sums, whole(head.weight).float()), dim=1)
                head.weight.copy_(sharded_like(means, head.weight))
                if unseen := int((~is_seen).sum()):
                    warnings.warn(
                        f"{unseen} classes have no training samples, or only zero features, so the cosine head keeps "
                        "its initial directions for them.",
                        stacklevel=1,
                    )
        pl_module.has_class_means.fill_(True)
        # A method may keep a copy of the initial weights.
        pl_module.prepare()


def _sums_of_unit_features(module: Any, heads: list[Any]) -> list[Tensor]:
    totals = [torch.zeros(head.weight.shape, device=module.device) for head in heads]
    with ExitStack() as stack:
        recorded = [stack.enter_context(recording_inputs(head)) for head in heads]
        for raw in _own_share(module.trainer):
            batch = module.unpack_batch(through_transfer_hooks(module, raw))
            with module.trainer.precision_plugin.forward_context():
                logits = module.task.outputs(module.model, batch.inputs)
            module.task.check_targets(logits, batch.target)
            for total, seen in zip(totals, recorded, strict=True):
                if len(seen) != 1 or seen[0].shape[:-1].numel() != len(logits):
                    raise ValueError(
                        "`cosine_head` needs a head that is called once, with one vector of features per sample. "
                        "Name the network's last layer with `head=`."
                    )
                features = F.normalize(seen.pop().flatten(1).float(), dim=1)
                total.index_add_(0, hard_labels(batch.target).long(), features)
    return [sum_over_ranks(total) for total in totals]


def _own_share(trainer: Any) -> Any:
    """This rank's training samples, each once, and without augmentation where the DataModule offers that."""
    source = loader_source(trainer, "fit")
    loader = source.dataloader()
    if not isinstance(getattr(loader, "dataset", loader), Sized):
        raise ValueError(
            "`cosine_head` reads the training data once before training, and this stream may never end. Give the "
            "dataset a length, or pass a network through `models.use_cosine_head`, which reads no data."
        )
    plain = getattr(source.instance, "plain_train_dataloader", lambda: loader)()
    return LoaderView(plain).shard(rank(), world_size()).dataloader(getattr(loader, "batch_size", None))
