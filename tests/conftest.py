import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Most of the tests' time is LLVM's. XLA's own passes, which decide what is sent, all still run.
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


LONG = {"test_workloads", "test_large_model_paths", "test_optimiser", "test_ops", "test_examples"}


def pytest_collection_modifyitems(items):
    """With HALF=0 or HALF=1, run every other test of the long files: two runs share them."""
    if half := os.environ.get("HALF"):
        others = set([item for item in items if item.path.stem in LONG][1 - int(half) :: 2])
        items[:] = [item for item in items if item not in others]


@pytest.fixture(autouse=True)
def forget_plans():
    """Tests share functions, and would otherwise find each other's plans."""
    from shardprop import cache

    cache._shared.clear()
