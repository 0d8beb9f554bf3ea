import collections
import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Most of the tests' time is LLVM's. XLA's own passes, which decide what is sent, all still run.
# `test_optimised.py` runs without this.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis
import pytest

pytest_plugins = ["shardprop.pytest_plugin"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """A brief run takes every sixth case of each test. Rules differ most between versions of JAX,
    so all of theirs stay."""
    from tests.helpers import BRIEF

    if config.option.keyword:  # what is asked for by name runs whole
        return
    kept, left_out, counts = [], [], collections.Counter()
    for item in items:
        is_sampled = (
            BRIEF and item.originalname != "test_rule" and not item.get_closest_marker("skipif")
        )
        (left_out if is_sampled and counts[item.function] % 6 else kept).append(item)
        counts[item.function] += is_sampled
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """Reports fit the terminal, whose width is not the tests' to depend on."""
    monkeypatch.setenv("COLUMNS", "140")


@pytest.fixture(autouse=True)
def forget_plans():
    """Tests share functions, and would otherwise find each other's plans."""
    from shardprop.api import cache

    cache._shared.clear()
