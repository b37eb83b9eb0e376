"""The networks of the privacy benchmark, and Opacus' step inside a LightningModule."""

from functools import partial

import timm
import torch
from lightning.pytorch import LightningModule
from opacus.grad_sample import GradSampleModule, GradSampleModuleExpandedWeights, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_robust import DPSGD, ERM
from lightning_robust.models import build_model
from lightning_robust.privacy import replace_batch_norm

sgd = partial(torch.optim.SGD, lr=0.01)

#: For each network: how to build it, and a record's shape.
NETWORKS = {
    "MLP": (lambda: build_model("mlp", (784,), 10, hidden=[512, 256]), (784,)),
    "CNN 422k": (lambda: build_model("cnn", (1, 28, 28), 10, channels=[32, 64]), (1, 28, 28)),
    "ResNet-18": (lambda: replace_batch_norm(timm.create_model("resnet18", num_classes=10)), (3, 64, 64)),
    "ViT": (
        lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, patch_size=4, depth=4, num_classes=10),
        (3, 32, 32),
    ),
}


def one_batch(network: str, size: int) -> DataLoader:
    """A dataset of exactly one batch, so that every method sees the same size in every step."""
    shape = NETWORKS[network][1]
    return DataLoader(TensorDataset(torch.rand(size, *shape), torch.randint(10, (size,))), size)


def make(network: str, mode: str, **options: int) -> LightningModule:
    model = NETWORKS[network][0]()
    if mode == "plain":
        return ERM(model, optimizer=sgd)
    if mode == "private":
        return DPSGD(model, noise_multiplier=10.0, optimizer=sgd, **options)
    return OpacusStep(model, mode)


class OpacusStep(LightningModule):
    """`mode` is ``hooks``, ``ghost`` or ``expanded weights``."""

    def __init__(self, model: nn.Module, mode: str) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.mode = model, mode
        # Opacus' hooks fail on in-place operations, which includes timm's residual sum.
        for layer in model.modules():
            if isinstance(layer, timm.models.resnet.BasicBlock):
                layer.forward = partial(_residual_block, layer)
            if hasattr(layer, "inplace"):
                layer.inplace = False

    def configure_optimizers(self) -> None:
        return None

    def on_train_start(self) -> None:
        size = self.trainer.train_dataloader.batch_size
        settings = {"noise_multiplier": 10.0, "max_grad_norm": 1.0, "expected_batch_size": size}
        self.loss = nn.CrossEntropyLoss()
        if self.mode == "ghost":
            self.wrapped = GradSampleModuleFastGradientClipping(self.model, max_grad_norm=1.0)
            self.private_optimizer = DPOptimizerFastGradientClipping(sgd(self.model.parameters()), **settings)
            self.private_loss = DPLossFastGradientClipping(self.wrapped, self.private_optimizer, self.loss)
        else:
            self.wrapped = (GradSampleModule if self.mode == "hooks" else GradSampleModuleExpandedWeights)(self.model)
            self.private_optimizer = DPOptimizer(sgd(self.model.parameters()), **settings)
            self.private_loss = self.loss

    def training_step(self, batch: list[torch.Tensor], batch_idx: int) -> None:
        self.private_optimizer.zero_grad(set_to_none=True)
        inputs = batch[0].values() if isinstance(batch[0], dict) else batch[:1]
        self.private_loss(self.wrapped(*inputs), batch[1]).backward()
        self.private_optimizer.step()
        # Lightning's stand-in optimizer does nothing, but its step is what `max_steps` counts.
        self.optimizers().step()


def _residual_block(block: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    residual = block.bn2(block.conv2(block.act1(block.bn1(block.conv1(inputs)))))
    return block.act2(residual + (inputs if block.downsample is None else block.downsample(inputs)))
