import pytest

from lightning_robust.data.sources._download import OFFLINE_VARIABLE


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv(OFFLINE_VARIABLE, "1")
