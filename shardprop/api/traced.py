"""A function traced for one signature, and what its arguments and results ask of the planner."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from shardprop import compat
from shardprop.api.explicit import trace_on
from shardprop.api.leaves import layout_of, sharding_of, type_of
from shardprop.api.options import Options
from shardprop.api.pins import ByPath, is_tensor, leaf_paths, pin_of, spread
from shardprop.api.signature import Form, Signature
from shardprop.api.state import match_state
from shardprop.errors import ShardingError
from shardprop.frontend.build import ArgumentSpec, Boundary
from shardprop.ir.fingerprint import Fingerprint
from shardprop.ir.graph import Value
from shardprop.planner import Request
from shardprop.sharding.layout import Layout, Pin, Sizes
from shardprop.sharding.mesh import AnyMesh


def _offloaded_to(sharding: Any) -> str | None:
    kind = getattr(sharding, "memory_kind", None)
    return None if kind == "device" else kind


@dataclass(frozen=True, eq=False)
class Traced:
    """Lists have an item for each leaf of the dynamic arguments, or of the results.

    Attributes:
        entries, out_entries: what `in_shardings` and `out_shardings` say.
        donations, donated: the indices of the donated arguments, and of their leaves.
        traced_on: the abstract mesh that the jaxpr's types refer to.
    """

    name: str
    options: Options
    form: Form
    mesh: AnyMesh
    in_tree: Any
    types: list[Any]
    paths: list[str]
    entries: list[Any]
    pins: list[Pin | None]
    donations: tuple[int, ...]
    donated: list[int]
    traced_on: Any
    closed: Any
    out_tree: Any
    out_entries: list[Any]
    results: list[ArgumentSpec]

    def computes_like(self, other: Traced) -> bool:
        fingerprint = Fingerprint(layouts=False, callbacks=True)
        same_tree = self.out_tree == other.out_tree
        return same_tree and fingerprint.of(self.closed) == fingerprint.of(other.closed)

    def inherited(self, leaves: Sequence[Any]) -> list[Layout | None]:
        """The layouts that arguments keep, because nothing else is asked of them."""
        keeps = (
            entry is None or (is_tensor(leaf) and not pin)
            for entry, pin, leaf in zip(self.entries, self.pins, leaves)
        )
        return [layout_of(leaf, self.mesh) if kept else None for kept, leaf in zip(keeps, leaves)]

    def memories(self, leaves: Sequence[Any]) -> list[str | None]:
        """The kind of memory that each argument is offloaded to, if it is."""
        return [
            _offloaded_to(
                sharding_of(leaf) if entry is None and layout_of(leaf, self.mesh) else entry
            )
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


def trace_call(
    fn: Callable[..., Any],
    signature: Signature,
    options: Options,
    form: Form,
    args: Sequence[Any],
    mesh: AnyMesh,
) -> Traced:
    """`args` are the call's dynamic arguments."""
    name = getattr(fn, "__name__", None) or getattr(getattr(fn, "func", fn), "__name__", "function")
    names = signature.names(form)
    in_tree: Any
    leaves, in_tree = jax.tree.flatten(tuple(args), is_tensor)
    types = [type_of(leaf) for leaf in leaves]
    paths = [path for root, arg in zip(names, args) for path in leaf_paths(arg, root)]
    if isinstance(options.in_shardings, ByPath):
        entries = options.in_shardings.spread("", paths)
    else:
        entries = _spread_over_arguments(options.in_shardings, name, form, args, names)
    pins = [
        pin_of(entry, kind[0], mesh, f"in_shardings for {path}")
        if isinstance(kind, tuple)
        else None
        for entry, kind, path in zip(entries, types, paths)
    ]
    donations = signature.donations(form)
    owners = [index for index, arg in enumerate(in_tree.children()) for _ in range(arg.num_leaves)]

    @functools.wraps(fn, updated=())
    def call(*dynamic: Any) -> Any:
        positional, named = form.restore(dynamic)
        return fn(*positional, **named)

    traced_on, closed, results = trace_on(mesh, call, in_tree, leaves, pins)
    out_entries = spread(options.out_shardings, results, "result", "out_shardings")
    outs = zip(out_entries, closed.out_avals, leaf_paths(results, "result"), strict=True)
    return Traced(
        name=name,
        options=options,
        form=form,
        mesh=mesh,
        in_tree=in_tree,
        types=types,
        paths=paths,
        entries=entries,
        pins=pins,
        donations=donations,
        donated=[leaf for leaf, owner in enumerate(owners) if owner in donations],
        traced_on=traced_on,
        closed=closed,
        out_tree=jax.tree.structure(results),
        out_entries=out_entries,
        results=[_result_spec(entry, aval, path, mesh) for entry, aval, path in outs],
    )


def _spread_over_arguments(
    prefix: Any, function: str, form: Form, args: Sequence[Any], names: Sequence[str]
) -> list[Any]:
    count = len(args) - len(form.keywords)
    if type(prefix) not in (tuple, list):
        prefix = [prefix] * count
    if len(prefix) != count:
        raise ShardingError(
            f"in_shardings has {len(prefix)} entries, but {function} got {count} positional "
            f"arguments that are not static: {', '.join(names[:count])}. Give one entry for each."
        )
    entries = []
    for entry, arg, name in itertools.zip_longest(prefix, args, names):
        entries += spread(entry, arg, name, "in_shardings")
    return entries


def _result_spec(entry: Any, aval: Any, path: str, mesh: AnyMesh) -> ArgumentSpec:
    pin = pin_of(entry, getattr(aval, "shape", ()), mesh, f"out_shardings for {path}")
    if pin is None:
        return ArgumentSpec(path)
    stored = pin.layout.storable(aval.shape, Sizes(mesh.shape))
    return ArgumentSpec(path, pin, distributed=stored != pin.layout)
