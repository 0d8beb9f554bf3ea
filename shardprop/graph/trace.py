"""Tracing the user's function. Source lines are looked for only below this file's frames."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.sharding import AbstractMesh

from shardprop import compat


def trace(fn: Callable[..., Any], args: Sequence[Any], mesh: AbstractMesh) -> tuple[Any, Any]:
    """A closed jaxpr and its results' pytree. Bare `PartitionSpec`s inside refer to `mesh`."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.make_jaxpr(fn, return_shape=True)(*args)


def equations(jaxpr: Any, times: int = 1) -> Iterator[tuple[Any, int]]:
    """A jaxpr's equations at any depth, each with how often its scans repeat it."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield eqn, times
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner, times * eqn.params.get("length", 1))
