import pytest
import torch
from torch.testing import assert_close

from tests.contract.cases import METHODS, build
from tests.support import loader, network, quiet_trainer, run_on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", METHODS)]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
def test_learns_on_a_gpu(name, precision):
    if precision == "bf16-mixed" and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bf16")
    module = build(name, network(), learning_rate=0.03)
    trainer = quiet_trainer(accelerator="cuda", devices=1, precision=precision, max_epochs=8)
    if name == "DPSGD" and precision == "16-mixed":
        with pytest.raises(ValueError, match="bf16"):
            trainer.fit(module, loader())
        return
    trainer.fit(module, loader(), loader(24))
    assert trainer.test(module, loader(seed=1), verbose=False)[0]["test/balanced_accuracy"] > 0.9


def train_with_nccl(name):
    module = build(name, network(batch_norm=name != "DPSGD"))
    trainer = quiet_trainer(accelerator="cuda", devices=2, strategy="ddp", sync_batchnorm=True, max_epochs=4)
    trainer.fit(module, loader(), loader(15, 4))
    return module.state_dict()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_with_synchronised_batch_norm(name):
    assert_close(*run_on_ranks(train_with_nccl, name), rtol=0, atol=0, equal_nan=True, check_device=False)
