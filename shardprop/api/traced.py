"""A function traced for one signature, and what its arguments and results ask of the planner."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from shardprop import compat
from shardprop.api.explicit import Trace, argument_types, trace_for, trace_on, typed_spec
from shardprop.api.leaves import layout_of, sharding_of, type_of
from shardprop.api.options import Options
from shardprop.api.pins import AUTO, ByPath, is_tensor, leaf_paths, pin_of, spread
from shardprop.api.signature import Form, Signature
from shardprop.api.state import match_state
from shardprop.errors import ShardingError
from shardprop.frontend.build import ArgumentSpec, Boundary
from shardprop.ir.fingerprint import Fingerprint
from shardprop.ir.graph import Value
from shardprop.ir.jaxprs import mesh_named_in
from shardprop.planner import Request
from shardprop.sharding.layout import Layout, Pin, Sizes
from shardprop.sharding.mesh import NO_MESH, AnyMesh, check_mesh, default_mesh, whole_mesh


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
        matched, alike: from results to the arguments that they replace, or merely look like.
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
    matched: dict[int, int]
    alike: dict[int, int]

    def computes_like(self, other: Traced) -> bool:
        """Whether this trace's plans will do for the other's calls too."""
        if self.out_tree != other.out_tree:
            return False
        if any(new.pin and new != old for old, new in zip(self.results, other.results)):
            return False
        fingerprint = Fingerprint(layouts=False, callbacks=True)
        return fingerprint.of(self.closed) == fingerprint.of(other.closed)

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
        arguments = []
        for leaf, path, pin, kept in zip(leaves, self.paths, self.pins, self.inherited(leaves)):
            spec = ArgumentSpec(
                path, pin or (kept and Pin(kept)), is_tensor(leaf), inherited=not pin
            )
            own = getattr(sharding_of(leaf), "spec", PartitionSpec())
            arguments.append(spec if is_tensor(leaf) else _marked(spec, own, self.mesh))
        state = {r: a for r, a in self.matched.items() if not self.results[r].pin}
        alike = self.alike | {r: a for r, a in self.matched.items() if r not in state}
        results = list(self.results)
        for result, argument in state.items():
            results[result] = arguments[argument]._replace(path=results[result].path, pin=None)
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
            obey=options.constraints == "obey",
            allowed=options.allowed,
            saved=options.plan,
            finer=not mesh.explicit_axes and not any(s.distributed for s in arguments + results),
        )


def _taking_dynamic(fn: Callable[..., Any], form: Form) -> Callable[..., Any]:
    @functools.wraps(fn, updated=())
    def call(*dynamic: Any) -> Any:
        positional, named = form.restore(dynamic)
        return fn(*positional, **named)

    return call


def trace_without_mesh(fn: Callable[..., Any], form: Form, args: Sequence[Any]) -> Trace | None:
    """None if that fails. The function may need a mesh, as a bare spec does."""
    leaves, in_tree = jax.tree.flatten(tuple(args), is_tensor)
    with contextlib.suppress(Exception):
        return trace_on(NO_MESH, _taking_dynamic(fn, form), in_tree, leaves)
    return None


def trace_call(
    fn: Callable[..., Any],
    signature: Signature,
    options: Options,
    form: Form,
    args: Sequence[Any],
    mesh: AnyMesh | None,
    trace: Trace | None = None,
) -> Traced:
    """`args` are the call's dynamic arguments. With no `mesh`, the function may name its own. An
    earlier `trace` without a mesh serves any."""
    name = getattr(fn, "__name__", None) or getattr(getattr(fn, "func", fn), "__name__", "function")
    names = signature.names(form)
    in_tree: Any
    leaves, in_tree = jax.tree.flatten(tuple(args), is_tensor)
    paths = [path for root, arg in zip(names, args) for path in leaf_paths(arg, root)]
    if isinstance(options.in_shardings, ByPath):
        entries = options.in_shardings.spread("", paths)
    else:
        entries = _spread_over_arguments(options.in_shardings, name, form, args, names)
    donations = signature.donations(form)
    owners = [index for index, arg in enumerate(in_tree.children()) for _ in range(arg.num_leaves)]
    donated = [leaf for leaf, owner in enumerate(owners) if owner in donations]

    if mesh is None:
        trace = trace_without_mesh(fn, form, args)
        mesh = whole_mesh(check_mesh(_own_mesh(trace.closed) if trace else default_mesh()))
    types = [type_of(leaf) for leaf in leaves]
    pins = [
        pin_of(entry, kind[0], mesh, f"in_shardings for {path}")
        if isinstance(kind, tuple)
        else None
        for entry, kind, path in zip(entries, types, paths)
    ]
    if trace is None or mesh.explicit_axes:
        specs = argument_types(mesh, leaves, pins) if mesh.explicit_axes else []
        trace = trace_for(mesh, _taking_dynamic(fn, form), in_tree, leaves, specs)
    closed, out_tree = trace.closed, jax.tree.structure(trace.results)

    matched, alike = match_state(
        in_tree, _looks(closed.in_avals), out_tree, _looks(closed.out_avals), set(donated)
    )
    out_entries = spread(options.out_shardings, trace.results, "result", "out_shardings")
    # The types of results follow from those of the arguments, so they bind only if those do.
    types_bind = bool(trace.mesh.explicit_axes) and not any(entry is AUTO for entry in entries)
    results = []
    for index, path in enumerate(leaf_paths(trace.results, "result")):
        entry, aval = out_entries[index], closed.out_avals[index]
        if entry is None and types_bind and isinstance(aval, compat.ShapedArray):
            state = closed.in_avals[matched[index]] if index in matched else None
            results.append(_typed_result(aval, state, path, mesh))
        else:
            results.append(_pinned_result(entry, aval, path, mesh))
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
        donated=donated,
        traced_on=trace.mesh,
        closed=closed,
        out_tree=out_tree,
        out_entries=out_entries,
        results=results,
        matched=matched,
        alike=alike,
    )


def _own_mesh(closed: Any) -> AnyMesh:
    """For a function whose call names none."""
    return mesh_named_in(closed) or default_mesh(one_device=compat.needs_one_device(closed))


def _looks(avals: Sequence[Any]) -> list[Hashable]:
    return [(a.shape, a.dtype) if isinstance(a, compat.ShapedArray) else object() for a in avals]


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


def _pinned_result(entry: Any, aval: Any, path: str, mesh: AnyMesh) -> ArgumentSpec:
    pin = pin_of(entry, getattr(aval, "shape", ()), mesh, f"out_shardings for {path}")
    if pin is None:
        return ArgumentSpec(path)
    spec = ArgumentSpec(path, pin)
    if isinstance(entry, PartitionSpec | NamedSharding) and pin.layout.divides(
        aval.shape, Sizes(mesh.shape)
    ):
        spec = _marked(spec, entry.spec if isinstance(entry, NamedSharding) else entry, mesh)
    return spec._replace(
        distributed=spec.stored_layout(aval.shape, Sizes(mesh.shape)) != pin.layout
    )


def _typed_result(aval: Any, state: Any, path: str, mesh: AnyMesh) -> ArgumentSpec:
    """A result that its Explicit type pins. `state` is the argument that it replaces, if any."""
    sizes = Sizes(mesh.shape)

    def says(aval: Any) -> tuple[Layout, frozenset[str]]:
        spec = typed_spec(aval)
        return Pin.parse(spec, aval.shape, sizes, path).layout, spec.reduced

    if state is not None and says(state) == says(aval):
        return ArgumentSpec(path)  # it goes where that argument is, or where the planner puts it
    pin = Pin.typed(says(aval)[0], mesh.explicit_axes, mesh.axis_names)
    return _marked(ArgumentSpec(path, pin), typed_spec(aval), mesh)


def _marked(spec: ArgumentSpec, given: PartitionSpec, mesh: AnyMesh) -> ArgumentSpec:
    """With the axes that only an Explicit type can be unreduced or reduced over."""
    if not spec.pin or not given.unreduced | given.reduced <= set(mesh.explicit_axes):
        return spec
    unreduced = spec.pin.layout.partial if given.unreduced else ()
    return spec._replace(unreduced=unreduced, reduced=tuple(sorted(given.reduced)))
