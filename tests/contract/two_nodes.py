"""Run by torchrun on each of two nodes: trains every method and saves what this node ends up with."""

import torch

from tests.contract.cases import METHODS, build
from tests.support import loader, quiet_trainer

if __name__ == "__main__":
    states = {}
    for name in METHODS:
        module, trainer = build(name, "mlp"), quiet_trainer(strategy="ddp", devices=1, num_nodes=2, max_epochs=3)
        trainer.fit(module, loader(32, 8), loader(9))
        states[name] = module.state_dict(), trainer.callback_metrics["val/accuracy"]
    torch.save(states, f"node{trainer.node_rank}.pt")
    torch.distributed.destroy_process_group()
