import sys

import pytest
from runs import tiny


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A tiny run, whose test task differs from its training task. Tests only read it."""
    return tiny(tmp_path_factory.mktemp("trained"), seed=3, eval_env_kwargs={"speed": 0.5}, lr=0.02)


@pytest.fixture(autouse=True)
def keep_the_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
