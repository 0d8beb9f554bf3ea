"""Rewrites of slices, splits, pads and concatenations into one operation, `join`.

Each result of a join is ranges of its operands laid end to end along one dimension. Joins of
joins are merged, so a roll is one operation, which needs only its neighbour's edge.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from shardprop.frontend.builder import Builder, Rewrite
from shardprop.ir.constants import is_zero
from shardprop.ir.graph import Op, Portion, Value

_Range = tuple[Value | None, int, int]  # with no value, `length` fill values
# Ranges that one range may turn into. A bound on growth: a chain of rolls would else add one each.
_MOST_MERGED = 4


def join(
    builder: Builder, dim: int, results: Sequence[Sequence[_Range]], fill: Value | None = None
) -> list[Value]:
    results = [_merged(ranges, dim) for ranges in results]
    operands = list(dict.fromkeys(v for ranges in results for v, _, _ in ranges if v is not None))
    first = operands[0]
    if results == [[(first, 0, first.shape[dim])]]:
        return [first]
    number: dict[Value | None, int] = {value: i for i, value in enumerate(operands)}
    portions = tuple(
        tuple(Portion(number.get(v), s, n) for v, s, n in ranges) for ranges in results
    )
    lengths = [sum(portion.length for portion in each) for each in portions]
    outputs = [first.like((*first.shape[:dim], n, *first.shape[dim + 1 :])) for n in lengths]
    filled = any(portion.operand is None for each in portions for portion in each)
    inputs = [*operands, fill] if fill and filled else operands
    return builder.emit("join", inputs, outputs, dim=dim, portions=portions)


def _merged(ranges: Sequence[_Range], dim: int) -> list[_Range]:
    merged: list[_Range] = []
    for value, start, length in itertools.chain(*(_sources(each, dim) for each in ranges)):
        if merged and merged[-1][0] is value and sum(merged[-1][1:]) == start:
            merged[-1] = value, merged[-1][1], merged[-1][2] + length
        elif length:
            merged.append((value, start, length))
    return merged


def _sources(wanted: _Range, dim: int) -> list[_Range]:
    """A range in terms of the operands of the join that made its value, if one did."""
    value, start, length = wanted
    if not (value and is_join(value, dim)):
        return [wanted]
    found = _within(ranges_of(value), start, length)
    return found if len(found) <= _MOST_MERGED and all(v for v, _, _ in found) else [wanted]


def _maker(value: Value) -> Op | None:
    """The join that made a value, if one did."""
    return value.producer.op if value.producer and value.producer.op.name == "join" else None


def is_join(value: Value, dim: int) -> bool:
    return bool((op := _maker(value)) and op.params["dim"] == dim)


def ranges_of(joined: Value) -> list[_Range]:
    assert joined.producer
    op, index = joined.producer
    portions = op.params["portions"][index - len(op.inputs)]
    return [(None if i is None else op.inputs[i], start, length) for i, start, length in portions]


def _within(ranges: Sequence[_Range], start: int, length: int) -> list[_Range]:
    found: list[_Range] = []
    for value, first, count in ranges:
        low, high = max(start, 0), min(start + length, count)
        if low < high:
            found.append((value, first + low if value else 0, high - low))
        start -= count
    return found


def _is_grown(value: Value, dim: int, depth: int = 0) -> bool:
    """Whether a value was padded or concatenated along `dim`, before any joins along others."""
    if depth == len(value.shape) or not _maker(value):
        return False
    if is_join(value, dim):
        return len(ranges_of(value)) > 1
    return any(v and _is_grown(v, dim, depth + 1) for v, _, _ in ranges_of(value))


def _cut(builder: Builder, x: Value, dim: int, start: int, size: int) -> Value:
    """A slice of a padded array is taken from the array itself, whose shards it lines up with."""
    if (op := _maker(x)) and _is_grown(x, dim):
        along, ranges = op.params["dim"], ranges_of(x)
        if along == dim:
            ranges = _within(ranges, start, size)
        if len(ranges) <= _MOST_MERGED and any(v for v, _, _ in ranges):
            if along != dim:
                ranges = [(v and _cut(builder, v, dim, start, size), s, n) for v, s, n in ranges]
            return join(builder, along, [ranges], op.inputs[-1])[0]
    return join(builder, dim, [[(x, start, size)]])[0]


def static_slice(builder: Builder, x: Value, starts: Sequence[int], sizes: Sequence[int]) -> Value:
    for dim, (start, size) in enumerate(zip(starts, sizes)):
        if size != x.shape[dim]:
            x = _cut(builder, x, dim, int(start), int(size))
    return x


def roll(builder: Builder, x: Value, shifts: Sequence[int]) -> Value:
    for dim, (shift, size) in enumerate(zip(shifts, x.shape)):
        if shift := shift % size:
            (x,) = join(builder, dim, [[(x, size - shift, shift), (x, 0, size - shift)]])
    return x


def _slice(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"]
    if strides and max(strides) > 1:
        return None
    return [static_slice(builder, inputs[0], starts, eqn.outvars[0].aval.shape)]


def _split(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    (x,), dim, sizes = inputs, eqn.params["axis"], [int(n) for n in eqn.params["sizes"]]
    starts = itertools.accumulate(sizes, initial=0)
    parts = iter(join(builder, dim, [[(x, start, n)] for start, n in zip(starts, sizes) if n]))
    avals = (var.aval for var in eqn.outvars)
    return [
        next(parts) if a.size else builder.call(partial(jnp.zeros, a.shape, a.dtype))[0]
        for a in avals
    ]


def _concatenate(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    dim, first = eqn.params["dimension"], inputs[0]
    if len(inputs) > 1 and all(value is first for value in inputs):
        return _repeat(
            builder, first, [len(inputs) if d == dim else 1 for d in range(len(first.shape))]
        )
    return join(builder, dim, [[(value, 0, value.shape[dim]) for value in inputs]])


def _repeat(builder: Builder, x: Value, times: Sequence[int]) -> list[Value]:
    """Copies are a broadcast, which any device can make its own share of."""
    shape, dims = [], []
    for count, size in zip(times, x.shape):
        shape += [count, size] if count > 1 else [size]
        dims.append(len(shape) - 1)
    tiled = [count * size for count, size in zip(times, x.shape)]
    return builder.call(lambda x: lax.reshape(lax.broadcast_in_dim(x, shape, dims), tiled), x)


def _pad(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    (x, fill), widths = inputs, eqn.params["padding_config"]
    kept = [size + min(low, 0) + min(high, 0) for size, (low, high, _) in zip(x.shape, widths)]
    if any(interior for _, _, interior in widths) or min(kept, default=1) <= 0:
        return None
    for dim, (low, high, _) in enumerate(widths):
        before, middle, after = max(int(low), 0), max(-int(low), 0), max(int(high), 0)
        ranges = [(None, 0, before), (x, middle, int(kept[dim])), (None, 0, after)]
        (x,) = join(builder, dim, [ranges], fill)
    return [x]


def _add_pads(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    """The gradient of slices is a sum of pads. If those do not overlap, it is one join, so that a
    roll's gradient is a roll:

        [a a 0] + [0 0 b]  ->  [a a b]
    """
    makers = [op for value in inputs if (op := _maker(value))]
    if len(makers) < 2 or makers[0].params["dim"] != makers[1].params["dim"]:
        return None
    placed = []
    for value, pad in zip(inputs, makers):
        if all(source for source, _, _ in ranges_of(value)) or not is_zero(pad.inputs[-1]):
            return None
        offsets = itertools.accumulate((length for _, _, length in ranges_of(value)), initial=0)
        placed += [(at, each) for at, each in zip(offsets, ranges_of(value)) if each[0]]
    placed.sort(key=lambda pair: pair[0])
    ends = [at + length for at, (_, _, length) in placed]
    if ends[:-1] != [at for at, _ in placed[1:]]:  # they overlap, or leave a gap
        return None
    dim = makers[0].params["dim"]
    before, after = (None, 0, placed[0][0]), (None, 0, inputs[0].shape[dim] - ends[-1])
    return join(
        builder, dim, [[before, *(each for _, each in placed), after]], makers[0].inputs[-1]
    )


def _reverse(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    """Reflecting a border of width 1 changes nothing, and would hide it from other joins."""
    return inputs if all(inputs[0].shape[d] == 1 for d in eqn.params["dimensions"]) else None


def _unless_empty(rewrite: Rewrite) -> Rewrite:
    def guarded(builder: Builder, eqn: Any, inputs: list[Value]) -> Sequence[Value] | None:
        return rewrite(builder, eqn, inputs) if any(v.aval.size for v in eqn.outvars) else None

    return guarded


REWRITES: dict[str, Rewrite] = {
    "slice": _unless_empty(_slice),
    "split": _unless_empty(_split),
    "concatenate": _unless_empty(_concatenate),
    "add_any": _add_pads,
    "rev": _reverse,
    "pad": _unless_empty(_pad),
    "tile": _unless_empty(
        lambda builder, eqn, inputs: _repeat(builder, inputs[0], eqn.params["reps"])
    ),
}
