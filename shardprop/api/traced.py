"""A function traced for one signature, and what its arguments and results ask of the planner."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from shardprop import compat
from shardprop.api.options import Options
from shardprop.api.pins import ByPath, is_tensor, leaf_paths, pin_of, spread
from shardprop.api.signature import Form, Signature
from shardprop.api.state import match_state
from shardprop.errors import ShardingError
from shardprop.frontend.build import ArgumentSpec, Boundary
from shardprop.frontend.trace import trace
from shardprop.ir.fingerprint import Fingerprint
from shardprop.ir.graph import Value
from shardprop.ir.jaxprs import equations
from shardprop.planner import Request
from shardprop.sharding.layout import Layout, Pin, Sizes
from shardprop.sharding.mesh import AnyMesh, layout_on, same_devices, with_auto_axes


def type_of(leaf: Any) -> Any:
    """What a trace depends on: (shape, dtype, weak type), or the abstract value of a Ref."""
    if is_tensor(leaf):
        return leaf.shape, leaf.dtype, False
    aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    if not isinstance(aval, (jax.ShapeDtypeStruct, compat.ShapedArray)):
        return aval
    return aval.shape, jax.dtypes.canonicalize_dtype(aval.dtype, True), aval.weak_type


def sharding_of(leaf: Any) -> Any:
    if is_tensor(leaf):
        return NamedSharding(leaf.spec.mesh, leaf.spec.layout.partition_spec())
    if isinstance(leaf, compat.Tracer):
        return getattr(leaf.aval, "sharding", None)
    return getattr(leaf, "sharding", None)


def explicit_types(leaves: Sequence[Any], mesh: AnyMesh) -> tuple[object, ...]:
    """The layouts that `jax.typeof` may show the function, which its trace then depends on."""
    if not mesh.explicit_axes:
        return ()
    return tuple(getattr(sharding_of(leaf), "spec", None) for leaf in leaves)


def _offloaded_to(sharding: Any) -> str | None:
    kind = getattr(sharding, "memory_kind", None)
    return None if kind == "device" else kind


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


class Traced:
    def __init__(
        self,
        fn: Callable[..., Any],
        signature: Signature,
        options: Options,
        form: Form,
        args: Sequence[Any],
        mesh: AnyMesh,
    ) -> None:
        self.options, self.form, self.mesh = options, form, mesh
        self.name = getattr(fn, "__name__", None) or getattr(
            getattr(fn, "func", fn), "__name__", "function"
        )
        names = signature.names(form)
        self.in_tree: Any
        leaves, self.in_tree = jax.tree.flatten(tuple(args), is_tensor)
        self.types = [type_of(leaf) for leaf in leaves]
        self.paths = [path for name, arg in zip(names, args) for path in leaf_paths(arg, name)]
        self.entries = self._spread_over_arguments(args, names)
        self.pins = [
            pin_of(entry, kind[0], mesh, f"in_shardings for {path}")
            if isinstance(kind, tuple)
            else None
            for entry, kind, path in zip(self.entries, self.types, self.paths)
        ]
        self.donations = signature.donations(form)
        counts = [child.num_leaves for child in self.in_tree.children()]
        owners = itertools.chain(*([i] * count for i, count in enumerate(counts)))
        self.donated = [leaf for leaf, owner in enumerate(owners) if owner in self.donations]

        @functools.wraps(fn, updated=())
        def call(*dynamic: Any) -> Any:
            positional, named = form.restore(dynamic)
            return fn(*positional, **named)

        self.traced_on, (self.closed, results) = self._trace(call, leaves)
        self.out_tree: Any = jax.tree.structure(results)
        self.out_entries = spread(options.out_shardings, results, "result", "out_shardings")
        self.results = []
        for entry, aval, path in zip(
            self.out_entries, self.closed.out_avals, leaf_paths(results, "result"), strict=True
        ):
            pin = pin_of(entry, getattr(aval, "shape", ()), mesh, f"out_shardings for {path}")
            stored = pin and pin.layout.storable(aval.shape, Sizes(mesh.shape))
            self.results.append(
                ArgumentSpec(path, pin, distributed=bool(pin and stored != pin.layout))
            )

    def _spread_over_arguments(self, args: Sequence[Any], names: Sequence[str]) -> list[Any]:
        prefix, count = self.options.in_shardings, len(args) - len(self.form.keywords)
        if isinstance(prefix, ByPath):
            return prefix.spread("", self.paths)
        if type(prefix) not in (tuple, list):
            prefix = [prefix] * count
        if len(prefix) != count:
            raise ShardingError(
                f"in_shardings has {len(prefix)} entries, but {self.name} got {count} positional "
                f"arguments that are not static: {', '.join(names[:count])}. Give one entry for "
                "each."
            )
        entries = itertools.zip_longest(prefix, args, names)
        return [
            each
            for entry, arg, name in entries
            for each in spread(entry, arg, name, "in_shardings")
        ]

    def _trace(self, call: Callable[..., Any], leaves: Sequence[Any]) -> tuple[Any, Any]:
        """The abstract mesh that the function traces on, and its trace."""

        def structs(shardings: Sequence[Any]) -> Any:
            return self.in_tree.unflatten(
                jax.ShapeDtypeStruct(*kind[:2], weak_type=kind[2], sharding=sharding)
                if isinstance(kind, tuple)
                else leaf
                for leaf, kind, sharding in zip(leaves, self.types, shardings)
            )

        abstract, auto = self.mesh.abstract_mesh, with_auto_axes(self.mesh).abstract_mesh
        explicit = set(self.mesh.explicit_axes)

        def without_types() -> tuple[Any, Any]:
            return auto, trace(call, structs([None] * len(leaves)), auto)

        if not explicit:
            return without_types()
        sizes = Sizes(self.mesh.shape)
        layouts = [
            (found := pin.layout if pin else self.layout_of(leaf))
            and found.storable(kind[0], sizes)
            for pin, leaf, kind in zip(self.pins, leaves, self.types)
        ]

        def with_types() -> tuple[Any, Any]:
            typed = [each and NamedSharding(abstract, each.partition_spec()) for each in layouts]
            return abstract, trace(call, structs(typed), abstract)

        if all(layout is None or explicit.isdisjoint(layout.cut_axes) for layout in layouts):
            # The types would show nothing, but `jax.sharding.reshard` and the like may need them.
            with contextlib.suppress(Exception):
                return without_types()
            return with_types()
        try:
            return with_types()
        except Exception as refusal:  # JAX wants every layout spelt out, and the planner does not
            with contextlib.suppress(Exception):
                mesh, (closed, results) = without_types()
                if not _may_have_read_types(closed, explicit):
                    return mesh, (closed, results)
            raise refusal

    def computes_like(self, other: Traced) -> bool:
        fingerprint = Fingerprint(layouts=False, callbacks=True)
        same_tree = self.out_tree == other.out_tree
        return same_tree and fingerprint.of(self.closed) == fingerprint.of(other.closed)

    def layout_of(self, leaf: Any) -> Layout | None:
        """The layout that a leaf already has on the mesh."""
        if is_tensor(leaf):
            return leaf.spec.layout if same_devices(leaf.spec.mesh, self.mesh) else None
        return (
            None
            if isinstance(leaf, jax.Ref)
            else layout_on(sharding_of(leaf), np.shape(leaf), self.mesh)
        )

    def inherited(self, leaves: Sequence[Any]) -> list[Layout | None]:
        """The layouts that arguments keep, because nothing else is asked of them."""
        keeps = (
            entry is None or (is_tensor(leaf) and not pin)
            for entry, pin, leaf in zip(self.entries, self.pins, leaves)
        )
        return [self.layout_of(leaf) if kept else None for kept, leaf in zip(keeps, leaves)]

    def memories(self, leaves: Sequence[Any]) -> list[str | None]:
        """The kind of memory that each argument is offloaded to, if it is."""
        return [
            _offloaded_to(sharding_of(leaf) if entry is None and self.layout_of(leaf) else entry)
            for entry, leaf in zip(self.entries, leaves)
        ]

    def result_memories(self) -> list[str | None]:
        return [
            getattr(entry, "memory_kind", "pinned_host" if Value(aval).offloaded else None)
            for entry, aval in zip(self.out_entries, self.closed.out_avals)
        ]

    def request(self, leaves: Sequence[Any]) -> Request:
        pins = [
            pin or (layout and Pin(layout))
            for pin, layout in zip(self.pins, self.inherited(leaves))
        ]
        arguments = list(map(ArgumentSpec, self.paths, pins, map(is_tensor, leaves)))
        in_types, out_types = (
            [(a.shape, a.dtype) if isinstance(a, compat.ShapedArray) else object() for a in avals]
            for avals in (self.closed.in_avals, self.closed.out_avals)
        )
        matched, alike = match_state(
            self.in_tree, in_types, self.out_tree, out_types, set(self.donated)
        )
        state = {
            result: argument for result, argument in matched.items() if not self.results[result].pin
        }
        results = [
            spec._replace(distributed=arguments[state[i]].distributed) if i in state else spec
            for i, spec in enumerate(self.results)
        ]
        alike |= {result: argument for result, argument in matched.items() if result not in state}
        options, mesh = self.options, self.mesh
        return Request(
            self.name,
            self.closed,
            mesh,
            options.hardware_for(mesh),
            Boundary(arguments, results, state, alike),
            self.donated,
            limit=options.limit_for(mesh),
            spend=options.memory_limit is not None,
            saved=options.plan,
        )
