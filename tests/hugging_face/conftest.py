import functools

import pytest


@pytest.fixture(scope="session")
def named(tmp_path_factory):
    """The name of a tiny saved model of the given kind."""
    from tests.hugging_face.tiny import saved

    return functools.cache(lambda kind: saved(kind, tmp_path_factory.mktemp(kind)))
