"""Rewrites that keep a stencil's arithmetic in its grid's own frame.

`u[2:] + u[:-2]` is smaller than `u`, so its shards would not line up with `u`'s, and every term
and the write back would each need a halo. Computed as a slice of `roll(u, -1) + roll(u, 1)`, only
the two neighbours do. The wrapped edge is computed and then cut off. Any operation that
its rule shows to be elementwise can take part.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from shardprop.frontend.builder import Builder
from shardprop.frontend.slices import roll, static_slice
from shardprop.ir.graph import Op, Value
from shardprop.rules.registry import is_elementwise
from shardprop.sharding.layout import Shape

# Of the grid, along each dimension. A guess: in two dimensions, a smaller slice would nearly double
# the arithmetic by being computed in the grid's frame.
_LEAST_SHARE = 0.75
_MOST_DEPTH = 48  # of the expression, which is rebuilt by recursion


class _Windows(NamedTuple):
    """A value that is arithmetic, so deep, on slices at these corners of grids of one shape."""

    grid: Shape
    corners: frozenset[Shape]
    depth: int = 0


def _sliced(value: Value) -> tuple[Value, Shape]:
    """The grid that a value is a slice of, which may be itself, and the slice's corner."""
    corner, shape = [0] * len(value.shape), value.shape
    while value.producer and (op := value.producer.op).name == "join":
        portions, dim = (
            op.params["portions"][value.producer.index - len(op.inputs)],
            op.params["dim"],
        )
        if (
            len(portions) > 1
            or shape[dim] < _LEAST_SHARE * op.inputs[portions[0].operand].shape[dim]
        ):
            break
        value = op.inputs[portions[0].operand]
        corner[dim] += portions[0].start
    return value, tuple(corner)


def _windows(builder: Builder, value: Value) -> _Windows | None:
    grid, corner = _sliced(value)
    if grid is value:
        return builder.facts.get(value)
    return _Windows(grid.shape, frozenset([corner]))


def is_uniform(value: Value) -> bool:
    """Whether it is a scalar or a broadcast of one, and so fits any frame."""
    if not value.shape:
        return True
    maker = value.producer.op if value.producer else None
    return bool(maker and maker.name == "broadcast_in_dim" and not maker.inputs[0].shape)


def _windows_of_result(builder: Builder, op: Op) -> _Windows | None:
    parts = []
    for operand in op.inputs:
        if not is_uniform(operand):
            part = _windows(builder, operand)
            if part is None:
                return None
            parts.append(part)
    if len({part.grid for part in parts}) != 1 or not is_elementwise(op):
        return None
    if op.origin.scan_level():  # no stencil, and it must stay as `algorithms` knows it
        return None
    corners = frozenset().union(*(part.corners for part in parts))
    depth = 1 + max(part.depth for part in parts)
    return _Windows(parts[0].grid, corners, depth) if depth <= _MOST_DEPTH else None


def _framed(
    builder: Builder, value: Value, grid: Shape, corner: Shape, made: dict[Value, Value]
) -> Value:
    """A whole grid that holds `value` at `corner`."""
    if value.shape and value not in made:
        assert value.producer
        op = value.producer.op
        if op.name == "join":
            source, own = _sliced(value)
            made[value] = roll(builder, source, [at - start for at, start in zip(corner, own)])
        elif is_uniform(value):
            (made[value],) = builder.call(lambda x: lax.broadcast(x, grid), op.inputs[0])
        else:
            inputs = [_framed(builder, operand, grid, corner, made) for operand in op.inputs]
            (made[value],) = builder.add(op.with_tensors(inputs, [value.like(grid)]))
    return made.get(value, value)


def reframe(builder: Builder, result: Value) -> Value:
    """An equation's result, as a slice of a grid if it combines different slices of such grids."""
    if not result.producer or not result.shape or (builder.manual and not builder.free_axes):
        return result
    found = _windows_of_result(builder, result.producer.op)
    if found is None:
        return result
    builder.facts[result] = found
    if len(found.corners) < 2:
        return result
    centre = tuple((whole - size) // 2 for whole, size in zip(found.grid, result.shape))
    framed = _framed(builder, result, found.grid, centre, {})
    return static_slice(builder, framed, centre, result.shape)


def write_back(builder: Builder, x: Value, update: Value, corner: Sequence[int]) -> Value | None:
    """`x` with a stencil's result at `corner`, as a selection. None if `update` is not one."""
    found = _windows(builder, update)
    if not found or found.grid != x.shape or tuple(corner) not in found.corners:
        return None

    def select(x: Any, new: Any) -> Any:
        for dim, (start, size) in enumerate(zip(corner, update.shape)):
            if size != x.shape[dim]:
                at = lax.broadcasted_iota(np.int32, x.shape, dim)
                new = lax.select((at >= start) & (at < start + size), new, x)
        return new

    return builder.call(select, x, _framed(builder, update, x.shape, tuple(corner), {}))[0]
