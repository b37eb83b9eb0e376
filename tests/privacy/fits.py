"""Short private fits."""

from functools import partial

import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import DPSGD
from tests.privacy.oracles import Watch
from tests.support import blobs, network, quiet_trainer

sgd = partial(torch.optim.SGD, lr=0.1)


def numbered(size=64, batch_size=8, **options):
    """Batches whose third column says which records they hold."""
    return DataLoader(TensorDataset(*blobs(size).tensors[:2], torch.arange(size)), batch_size, **options)


def private(model=None, **options):
    budget = {} if "target_epsilon" in options else {"noise_multiplier": 1.0}
    return DPSGD(network() if model is None else model, **{"optimizer": sgd, **budget, **options})


def fit(module, data=None, *, ckpt_path=None, callbacks=(), **options):
    """Returns what was seen, with the trainer as its attribute."""
    watch = Watch()
    watch.trainer = quiet_trainer(callbacks=[watch, *callbacks], **options)
    watch.trainer.fit(module, numbered() if data is None else data, ckpt_path=ckpt_path)
    return watch


def drawn(watch):
    return [batch[2].tolist() for batch in watch.batches]
