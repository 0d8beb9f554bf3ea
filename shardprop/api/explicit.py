"""Meshes with Explicit axes, on which a value's type says how it is sharded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from shardprop.api.leaves import layout_of, sharding_of, type_of
from shardprop.frontend.trace import trace
from shardprop.ir.jaxprs import equations
from shardprop.sharding.layout import Pin, Sizes
from shardprop.sharding.mesh import AnyMesh, with_auto_axes


def explicit_types(leaves: Sequence[Any], mesh: AnyMesh) -> tuple[object, ...]:
    """The layouts that `jax.typeof` may show the function, which its trace then depends on."""
    if not mesh.explicit_axes:
        return ()
    return tuple(getattr(sharding_of(leaf), "spec", None) for leaf in leaves)


def trace_on(
    mesh: AnyMesh,
    fn: Callable[..., Any],
    tree: Any,
    leaves: Sequence[Any],
    pins: Sequence[Pin | None],
) -> tuple[AbstractMesh, Any, Any]:
    """The abstract mesh that a function traces on, its closed jaxpr and its results' pytree."""
    types = [type_of(leaf) for leaf in leaves]
    explicit = set(mesh.explicit_axes)

    def attempt(abstract: AbstractMesh, shardings: Sequence[Any]) -> tuple[AbstractMesh, Any, Any]:
        structs = [
            jax.ShapeDtypeStruct(*kind[:2], weak_type=kind[2], sharding=sharding)
            if isinstance(kind, tuple)
            else leaf
            for leaf, kind, sharding in zip(leaves, types, shardings)
        ]
        return abstract, *trace(fn, tree.unflatten(structs), abstract)

    def without_types() -> tuple[AbstractMesh, Any, Any]:
        return attempt(with_auto_axes(mesh).abstract_mesh, [None] * len(leaves))

    if not explicit:
        return without_types()
    given = [pin.layout if pin else layout_of(leaf, mesh) for pin, leaf in zip(pins, leaves)]
    layouts = [
        each and each.storable(kind[0], Sizes(mesh.shape)) for each, kind in zip(given, types)
    ]

    def with_types() -> tuple[AbstractMesh, Any, Any]:
        abstract = mesh.abstract_mesh
        typed = [each and NamedSharding(abstract, each.partition_spec()) for each in layouts]
        return attempt(abstract, typed)

    if all(layout is None or explicit.isdisjoint(layout.cut_axes) for layout in layouts):
        # The types would show nothing, but `jax.sharding.reshard` and the like may need them.
        with contextlib.suppress(Exception):
            return without_types()
        return with_types()
    try:
        return with_types()
    except Exception as refusal:  # JAX wants every layout spelt out, and the planner does not
        with contextlib.suppress(Exception):
            abstract, closed, results = without_types()
            if not _may_have_read_types(closed, explicit):
                return abstract, closed, results
        raise refusal


def _may_have_read_types(closed: Any, explicit: set[str]) -> bool:
    """Whether a trace without types has a `shard_map` that works across an Explicit axis, but
    splits no operand over it. Its specs may then come from `jax.typeof`, and be wrong."""
    for eqn, _ in equations(closed):
        if eqn.primitive.name == "shard_map" and eqn.invars:
            split = {axis for spec in eqn.params["in_specs"] for axis in jax.tree.leaves([*spec])}
            for inner, _ in equations(eqn.params["jaxpr"]):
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

    specs = [PartitionSpec(*map(explicit, spec)) for spec in results]

    def typed(*operands: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            untyped = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)
            return untyped(*operands)

    return typed
