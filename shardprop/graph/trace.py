"""Tracing the user's function. Source lines are looked for only below this file's frames."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh


def trace(fn: Callable[..., Any], args: Sequence[Any], mesh: AbstractMesh) -> tuple[Any, Any]:
    """A closed jaxpr and its results' pytree. Bare `PartitionSpec`s inside refer to `mesh`."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.make_jaxpr(fn, return_shape=True)(*args)
