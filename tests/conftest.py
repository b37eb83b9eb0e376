import logging
import os
from pathlib import Path

# Test processes run side by side, so each keeps to one thread.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["LIGHTNING_ROBUST_OFFLINE"] = "1"
os.environ["MPLBACKEND"] = "agg"

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=20,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)
UNPATCHED = {
    (loader_class, name): vars(loader_class).get(name)
    for loader_class in (torch.utils.data.DataLoader, torch.utils.data.BatchSampler)
    for name in ("__init__", "__setattr__", "__delattr__")
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the first case of each test that is not slow")


# Before pytest applies `-m`, which must see the marks.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    slow = tuple(line for line in Path(__file__).with_name("slow.txt").read_text().splitlines() if line)
    for item in items:
        if item.nodeid.startswith(slow):
            item.add_marker(pytest.mark.slow)
    if config.getoption("--quick"):
        first = {}
        for item in items:
            if not item.get_closest_marker("slow"):
                first.setdefault(item.nodeid.partition("[")[0], item)
        kept = set(first.values())
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = first.values()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test starts seeded, in an empty folder, and leaves the environment as it was."""
    environment = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.WARNING)
    torch.manual_seed(0)
    yield
    os.environ.clear()
    os.environ.update(environment)
    # Lightning patches these classes around a dataloader hook, and leaves them patched if the hook raises.
    for (loader_class, name), original in UNPATCHED.items():
        if original is not None:
            setattr(loader_class, name, original)
        elif name in vars(loader_class):
            delattr(loader_class, name)


@pytest.fixture
def downloads(monkeypatch):
    """The timm networks whose published weights were asked for. Seeded random weights stand in for them."""
    import timm

    asked, create = [], timm.create_model

    def create_offline(model_name, pretrained=False, **options):
        with torch.random.fork_rng(devices=[]):
            if pretrained:
                asked.append(model_name)
                torch.manual_seed(0)
            return create(model_name, **options)

    monkeypatch.setattr(timm, "create_model", create_offline)
    return asked
