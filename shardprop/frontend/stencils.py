"""Rewrites that keep a stencil's arithmetic in its grid's own frame.

`u[2:] + u[:-2]` is smaller than `u`, so its shards would not line up with `u`'s, and every term
and the write back would each need a halo. Computed as a slice of `roll(u, -1) + roll(u, 1)`, only
the two neighbours do. The wrapped edge is computed and then cut off.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from shardprop.frontend.builder import Builder, Rewrite
from shardprop.frontend.slices import roll, static_slice
from shardprop.ir.graph import Value
from shardprop.sharding.layout import Shape

_LEAST_SHARE = 0.75  # of the grid, along each dimension
_MOST_DEPTH = 48
_COMBINING = "add", "add_any", "sub", "mul", "div", "max", "min", "lt", "le", "gt", "ge", "select_n"
_ARITHMETIC = {*_COMBINING, "neg", "abs", "square", "integer_pow", "sqrt", "exp", "log", "tanh"}


class _Windows(NamedTuple):
    """A value that is arithmetic on slices, at these corners, of grids of one shape."""

    grid: Shape
    corners: frozenset[Shape]


def _sliced(value: Value) -> tuple[Value, Shape]:
    """The grid that a value is a slice of, which may be itself, and the slice's corner."""
    corner, shape = [0] * len(value.shape), value.shape
    while value.producer and (op := value.producer.op).name == "join":
        pieces, dim = op.params["pieces"][value.producer.index - len(op.inputs)], op.params["dim"]
        if len(pieces) > 1 or shape[dim] < _LEAST_SHARE * op.inputs[pieces[0].operand].shape[dim]:
            break
        value = op.inputs[pieces[0].operand]
        corner[dim] += pieces[0].start
    return value, tuple(corner)


def _windows(builder: Builder, value: Value, depth: int = 0) -> _Windows | None:
    if not value.producer or depth > _MOST_DEPTH:
        return None
    op, found = value.producer.op, builder.facts
    if op.name == "join":
        grid, corner = _sliced(value)
        return None if grid is value else _Windows(grid.shape, frozenset([corner]))
    if op.name in _ARITHMETIC and value not in found:
        found[value] = None
        parts: list[_Windows] = []
        for operand in op.inputs:
            if operand.shape:
                part = operand.shape == value.shape and _windows(builder, operand, depth + 1)
                if not part or (parts and part.grid != parts[0].grid):
                    return None
                parts.append(part)
        if parts:
            found[value] = _Windows(parts[0].grid, frozenset().union(*(p.corners for p in parts)))
    return found.get(value)


def _framed(builder: Builder, value: Value, corner: Shape, made: dict[Value, Value]) -> Value:
    """A whole grid that holds `value` at `corner`."""
    if value.shape and value not in made:
        assert value.producer
        op = value.producer.op
        if op.name == "join":
            grid, own = _sliced(value)
            made[value] = roll(builder, grid, [at - start for at, start in zip(corner, own)])
        else:
            inputs = [_framed(builder, operand, corner, made) for operand in op.inputs]
            output = value.like(max(operand.shape for operand in inputs))
            (made[value],) = builder.add(dataclasses.replace(op, inputs=inputs, outputs=[output]))
    return made.get(value, value)


def _combine(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    (result,) = builder.keep(eqn, inputs)
    found = _windows(builder, result)
    if not found or len(found.corners) < 2:
        return [result]
    centre = tuple((whole - size) // 2 for whole, size in zip(found.grid, result.shape))
    return [static_slice(builder, _framed(builder, result, centre, {}), centre, result.shape)]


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

    return builder.call(select, x, _framed(builder, update, tuple(corner), {}))[0]


REWRITES: dict[str, Rewrite] = dict.fromkeys(_COMBINING, _combine)
