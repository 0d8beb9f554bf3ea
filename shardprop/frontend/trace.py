"""Tracing the user's function. Source lines are looked for only below this file's frames."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.sharding import AbstractMesh

from shardprop import compat
from shardprop.sharding.mesh import NO_MESH


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    mesh: AbstractMesh,
    axes: Sequence[tuple[str, int]] = (),
) -> tuple[Any, Any]:
    """A closed jaxpr and its results' pytree. Bare `PartitionSpec`s inside refer to `mesh`. The
    function may also name `axes`."""
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.make_jaxpr(fn, axis_env=axes or None, return_shape=True)(*args)


def without_mesh_types(combiner: Any) -> Any:
    """The function of scalars that a scatter or a reduction holds, with no mesh in its types.
    Explicit and Manual ones are at odds with the manual region in which it will run."""
    jaxpr, _ = compat.open_jaxpr(combiner)
    scalars = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in jaxpr.invars]
    closed, _ = trace(partial(_evaluate, combiner), scalars, NO_MESH)
    return closed if isinstance(combiner, compat.ClosedJaxpr) else compat.open_jaxpr(closed)[0]


def _evaluate(closed: Any, *operands: Any) -> list[Any]:
    """Unlike JAX's own interpreter, this does not go back to the mesh of the first trace."""
    jaxpr, consts = compat.open_jaxpr(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands]))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, compat.Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        primitive, inputs = eqn.primitive, read(eqn.invars)
        if primitive.name in ("reshard", "pvary"):
            results = inputs
        elif primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            results = _evaluate(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], *inputs)
        else:
            results = compat.bind(primitive, inputs, eqn.params)
            results = results if primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results))
    return read(jaxpr.outvars)
