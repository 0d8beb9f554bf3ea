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


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """Reports fit the terminal, whose width is not the tests' to depend on."""
    monkeypatch.setenv("COLUMNS", "140")


@pytest.fixture(autouse=True)
def forget_plans():
    """Tests share functions, and would otherwise find each other's plans."""
    from shardprop.api import cache

    cache._shared.clear()
