"""Meshes with Explicit axes, on which a value's type says how it is sharded."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from shardprop import compat
from shardprop.api.leaves import layout_of, sharding_of, type_of
from shardprop.api.pins import is_tensor
from shardprop.frontend.trace import trace
from shardprop.ir.jaxprs import distinct_equations
from shardprop.sharding.layout import Pin, Sizes
from shardprop.sharding.mesh import NO_MESH, AnyMesh, with_auto_axes


class Trace(NamedTuple):
    mesh: AbstractMesh  # that its types refer to
    closed: Any
    results: Any  # their pytree


def explicit_types(leaves: Sequence[Any], mesh: AnyMesh | None) -> tuple[object, ...]:
    """The layouts that `jax.typeof` may show the function, which its trace then depends on."""
    if mesh is None or not mesh.explicit_axes:
        return ()
    return tuple(getattr(sharding_of(leaf), "spec", None) for leaf in leaves)


def typed_spec(aval: Any) -> PartitionSpec:
    """What an abstract value's type says of its layout."""
    return aval.sharding.spec if isinstance(aval, compat.ShapedArray) else PartitionSpec()


def argument_types(
    mesh: AnyMesh, leaves: Sequence[Any], pins: Sequence[Pin | None]
) -> list[PartitionSpec | None]:
    """An argument's type shows its pin, or else its own layout."""
    specs: list[PartitionSpec | None] = []
    for leaf, pin in zip(leaves, pins):
        layout = pin.layout if pin else layout_of(leaf, mesh)
        if layout is None:
            specs.append(None)
            continue
        spec = layout.storable(np.shape(leaf), Sizes(mesh.shape)).partition_spec()
        if not is_tensor(leaf):
            own = getattr(sharding_of(leaf), "spec", spec)
            spec = spec.update(unreduced=own.unreduced, reduced=own.reduced)
        specs.append(spec)
    return specs


def trace_on(
    abstract: AbstractMesh,
    fn: Callable[..., Any],
    tree: Any,
    leaves: Sequence[Any],
    specs: Sequence[PartitionSpec | None] = (),
) -> Trace:
    structs = []
    for leaf, spec in itertools.zip_longest(leaves, specs):
        if isinstance(kind := type_of(leaf), tuple):
            sharding = None if spec is None else NamedSharding(abstract, spec)
            leaf = jax.ShapeDtypeStruct(*kind[:2], weak_type=kind[2], sharding=sharding)
        structs.append(leaf)
    return Trace(abstract, *trace(fn, tree.unflatten(structs), abstract))


def trace_for(
    mesh: AnyMesh,
    fn: Callable[..., Any],
    tree: Any,
    leaves: Sequence[Any],
    specs: Sequence[PartitionSpec | None],
) -> Trace:
    """With the types that `jax.jit` would give the function, if JAX accepts it so."""
    explicit = set(mesh.explicit_axes)
    try:
        return trace_on(mesh.abstract_mesh, fn, tree, leaves, specs if explicit else ())
    except Exception as refusal:
        # Under Explicit axes JAX wants every layout spelt out, and the planner does not. Under any,
        # it refuses a `shard_map` on another mesh, which `jax.jit` takes if none has been set.
        shown = {axis for spec in specs if spec is not None for axis in _axes(spec)}
        meshes = [with_auto_axes(mesh).abstract_mesh] if explicit else []
        if "context mesh" in str(refusal):
            meshes.append(NO_MESH)
        for abstract in meshes:
            with contextlib.suppress(Exception):
                found = trace_on(abstract, fn, tree, leaves)
                if not _may_have_read_types(found.closed, explicit & shown):
                    return found
        raise refusal


def _axes(spec: PartitionSpec) -> list[str]:
    return jax.tree.leaves(spec.partitions)


def _may_have_read_types(closed: Any, explicit: set[str]) -> bool:
    """Whether a trace without types has a `shard_map` that works across an Explicit axis, but
    splits no operand over it. Its specs may then come from `jax.typeof`, and be wrong."""
    for eqn in distinct_equations(closed):
        if eqn.primitive.name == "shard_map" and eqn.invars:
            split = {axis for spec in eqn.params["in_specs"] for axis in _axes(spec)}
            for inner in distinct_equations(eqn.params["jaxpr"]):
                used = jax.tree.leaves([inner.params.get(key) for key in ("axes", "axis_name")])
                if explicit.intersection(used) - split:
                    return True
    return False


def with_explicit_types(
    run: Callable[..., Any], mesh: AnyMesh, results: Sequence[PartitionSpec]
) -> Callable[..., Any]:
    """Run with Auto axes, on values whose types carry Explicit ones."""

    def explicit(entry: Any) -> Any:
        return tuple(axis for axis in jax.tree.leaves(entry) if axis in mesh.explicit_axes) or None

    specs = [PartitionSpec(*map(explicit, spec.partitions)) for spec in results]

    def typed(*operands: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            untyped = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)
            return untyped(*operands)

    return typed
