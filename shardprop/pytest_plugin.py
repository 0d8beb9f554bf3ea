"""A fixture for meshes of forced CPU devices. In conftest.py, write:

pytest_plugins = ["shardprop.pytest_plugin"]
"""

from __future__ import annotations

from collections.abc import Callable

import pytest
from jax.sharding import Mesh

from shardprop.sharding import mesh


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("shardprop_devices", "how many CPU devices to force", default="8")


def pytest_configure(config: pytest.Config) -> None:
    """Before any test module is imported, and so before JAX starts."""
    mesh.force_cpu_devices(int(config.getini("shardprop_devices")))


@pytest.fixture(scope="session")
def cpu_mesh() -> Callable[..., Mesh]:
    """Makes meshes of any size up to `shardprop_devices`, as in `cpu_mesh(data=2, model=4)`."""
    return mesh.cpu_mesh
