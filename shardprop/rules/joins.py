"""Slices, splits, pads, rolls and concatenations, and reads and writes of one window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op, Portion
from shardprop.resharding import arrays
from shardprop.resharding.exchange import Exchange, fetch
from shardprop.resharding.run_exchange import exchange_window, run_exchange, tiles
from shardprop.rules.halos import Halos, Reach, exchange_sends
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Label, Place, Rule, Work, label, linear, read
from shardprop.sharding.layout import Range

# Both are guesses, which bound the strategies that the search must weigh.
_MOST_RUNS = 8  # enough for a fused QKV whose queries are up to six times its keys
_SMALL = 8  # a window this many times shorter than its operand is not worth sharding


@rule("join")
def _join(op: Op) -> Rule:
    """Every dimension. Along the joined one: with a halo, for which short operands may be
    replicated; in runs if the parts are equal; or as a partial sum if the slice is short. Partial
    sums pass through."""
    dim, results = op.params["dim"], op.params["portions"]
    lengths = {t: value.shape[dim] for t, value in enumerate(op.tensors) if value.shape}
    dims = [range(len(value.shape)) for value in op.tensors]
    factors = label(dims, {dim: Factor(exchanges=True)})
    unit = math.gcd(*lengths.values(), *(n for each in results for p in each for n in p[1:]))
    if max(lengths.values()) <= _MOST_RUNS * unit and unit > 1:
        places = tuple(Place(tensor, dim, size // unit) for tensor, size in lengths.items())
        factors["runs"] = Factor(places, divides=unit, ordered=True)
    # A short operand's shards would all go to a few devices, one round after another.
    longest = max(lengths.values())
    long = [t for t, size in lengths.items() if t >= len(op.inputs) or size * _SMALL > longest]
    if len(op.outputs) < len(long) < len(lengths):
        factors["long"] = Factor(tuple(Place(tensor, dim) for tensor in long), exchanges=True)
    one_slice = len(op.tensors) == 2 and len(results[0]) == 1
    short = one_slice and lengths[1] <= max(1, lengths[0] // _SMALL)
    if short and (trait := read(op, exchanges=True)):
        factors["read"] = trait._replace(places=(Place(0, dim),))
    return Rule(
        factors | linear(op, range(len(op.inputs))),
        _local_join,
        _join_sends,
        work=Work.FUSED,
        edges=_join_edges,
        in_window=_join_in_window,
    )


def _exchanges(shard: Shard) -> list[Exchange]:
    dim, operands = shard.params["dim"], len(shard.op.inputs)
    axes, count = shard.axes(dim, "long"), shard.count(dim, "long")
    tensors = zip(shard.shapes[:operands], shard.layouts)
    blocks = tuple(shape[dim] if layout.dims[dim] else 0 for shape, layout in tensors if shape)
    return [
        fetch(axes, dim, blocks, portions, tuple(range(0, n * count, n)), n)
        for portions, n in zip(shard.params["portions"], (s[dim] for s in shard.shapes[operands:]))
    ]


def _join_sends(shard: Shard) -> list[Send]:
    if not shard.axes(shard.params["dim"], "long"):
        return []
    shape, itemsize = shard.shapes[0], shard.op.inputs[0].itemsize
    operands = [i for i, value in enumerate(shard.op.inputs) if value.shape]
    return [
        s for each in _exchanges(shard) for s in exchange_sends(each, shape, itemsize, operands)
    ]


def _join_edges(shard: Shard) -> list[list[Range]]:
    tiled = [tiles(exchange) for exchange in _exchanges(shard)]
    dim = shard.params["dim"]
    edges = [[Range(dim, t.start, t.length) for t in each if not t.round.local] for each in tiled]
    return edges if all(tiled) else []


def _join_in_window(shard: Shard, window: Range, halos: bool, *operands: Array) -> list[Array]:
    sources = [x for x in operands if jnp.ndim(x)]
    run = partial(
        exchange_window, sizes=shard.sizes, backend=shard.backend, window=window, halos=halos
    )
    parts = [run(exchange, sources) for exchange in _exchanges(shard)]
    return _with_fill(shard, parts, operands[-1], window)


def _with_fill(shard: Shard, parts: list[Array], fill: Array, window: Range | None) -> list[Array]:
    """With the padding that the join itself asks for."""
    dim, filled = shard.params["dim"], []
    for index, (portions, result) in enumerate(zip(shard.params["portions"], parts)):
        offset = 0
        for operand, _, length in portions:
            if operand is None:
                at = shard.positions(len(shard.op.inputs) + index, dim)
                if window and window.dim == dim:
                    at = arrays.take(at, window.start, window.length, 0)
                real = arrays.along((at < offset) | (at >= offset + length), dim, result.shape)
                result = lax.select(real, result, lax.broadcast(fill, result.shape))
            offset += length
        filled.append(result)
    return filled


def _local_join(shard: Shard, *operands: Array) -> list[Array]:
    dim, results = shard.params["dim"], shard.params["portions"]
    if shard.axes("read"):
        _, start, length = results[0][0]
        return [_read(shard, operands[0], {dim: start}, {dim: length})]
    if not shard.axes(dim, "long"):
        parts = shard.count("runs")
        scaled = ([Portion(i, s // parts, n // parts) for i, s, n in each] for each in results)
        return [_lay_out(portions, dim, operands) for portions in scaled]
    sources = [x for x in operands if jnp.ndim(x)]
    joined = [
        run_exchange(each, shard.sizes, shard.backend, *sources) for each in _exchanges(shard)
    ]
    return _with_fill(shard, joined, operands[-1], None)


def _lay_out(portions: Sequence[Portion], dim: int, operands: Sequence[Array]) -> Array:
    parts = [arrays.take(operands[i], start, n, dim) for i, start, n in portions if i is not None]
    result = lax.concatenate(parts, dim)
    before, after = (
        end.length if end.operand is None else 0 for end in (portions[0], portions[-1])
    )
    if not before and not after:
        return result
    widths = [(before, after, 0) if d == dim else (0, 0, 0) for d in range(result.ndim)]
    return lax.pad(result, operands[-1], widths)


def _clamped(shard: Shard, starts: Sequence[Array], window: Sequence[int]) -> dict[int, Array]:
    """Clamped against the whole operand: a shard's own bounds would move the window. XLA's
    own clamping is never relied on, because JAX 0.10 loses it when it merges two slices."""
    found = {}
    for dim, (start, size, whole) in enumerate(zip(starts, window, shard.op.inputs[0].shape)):
        if size != whole:
            most = min(whole - size, np.iinfo(jnp.result_type(start)).max)
            found[dim] = jnp.clip(start, 0, most).astype(np.int32)
    return found


def _shifted(x: Array, offset: Any, length: int, dim: int) -> tuple[Array, Array]:
    """`x[offset : offset + length]` at any offset, and which of its places lie within `x`."""
    at, margin = offset + lax.iota(np.int32, length), length - 1
    window = arrays.take(arrays.pad(x, dim, margin, margin), offset + margin, length, dim)
    return window, (at >= 0) & (at < x.shape[dim])


def _read(shard: Shard, x: Array, starts: dict[int, Any], lengths: Any) -> Array:
    """The shard's part of a window, among zeros."""
    for dim, start in starts.items():
        if shard.layouts[0].dims[dim]:
            x, mine = _shifted(x, start - shard.start(0, dim), lengths[dim], dim)
            x = arrays.keep(arrays.along(mine, dim, x.shape), x, 0)
        else:
            x = arrays.take(x, start, lengths[dim], dim)
    return x


@rule("dynamic_slice")
def _dynamic_slice(op: Op) -> Rule:
    """Every dimension: a sliced one leaves a partial sum. Partial sums pass through."""
    shape, window = op.inputs[0].shape, op.params["slice_sizes"]
    cut = [d for d, size in enumerate(shape) if window[d] != size]
    dims = [
        range(len(shape)),
        *[()] * len(shape),
        [None if d in cut else d for d in range(len(shape))],
    ]

    def local(shard: Shard, x: Array, *starts: Array) -> Array:
        return _read(shard, x, _clamped(shard, starts, window), window)

    factors = label(dims, dict.fromkeys(cut, read(op, exchanges=True)))
    return Rule(factors | linear(op, [0]), local, work=Work.FUSED)


@rule("update")
def _update(op: Op) -> Rule:
    """Every dimension: each shard writes its part of the window, which at a constant place can
    be sharded too, with a halo. Partial sums pass through."""
    shape, window, known = op.inputs[0].shape, op.inputs[1].shape, op.params["starts"]
    every, last = range(len(shape)), len(op.inputs)
    cut = [d for d in every if window[d] != shape[d]]
    dims = [every, [None if d in cut else d for d in every], *[()] * len(shape), every]
    factors: dict[Label, Factor] = label(dims, dict.fromkeys(cut, Factor(exchanges=True)))
    for dim in cut:
        if known[dim] is not None and window[dim] * _SMALL > shape[dim]:
            places = Place(0, dim), Place(1, dim), Place(last, dim)
            factors = {("halo", dim): Factor(places, exchanges=True), **factors}

    def halos(shard: Shard) -> Halos:
        block = shard.shapes[0]
        sharded = [d for d in cut if shard.axes(("halo", d))]
        return Halos(shard, 1, [Reach(d, -known[d], block[d], block[d]) for d in sharded])

    def local(shard: Shard, x: Array, update: Array, *starts: Array) -> Array:
        corner, update = _clamped(shard, starts, window), halos(shard).fetch(update)
        masks = {}
        for dim in cut:
            offset = corner[dim] - shard.start(0, dim)
            if shard.axes(("halo", dim)):
                at = lax.iota(np.int32, x.shape[dim]) - offset
                masks[dim] = (at >= 0) & (at < window[dim])
                del corner[dim]
            elif shard.axes(dim):
                length = min(window[dim], x.shape[dim])
                corner[dim] = jnp.clip(offset, 0, x.shape[dim] - length)
                update, masks[dim] = _shifted(update, corner[dim] - offset, length, dim)
        old = x
        for dim, start in corner.items() if masks else ():
            old = arrays.take(old, start, update.shape[dim], dim)
        for dim, mask in masks.items():
            update = lax.select(arrays.along(mask, dim, update.shape), update, old)
        return arrays.put(x, update, corner)

    def on_bits(shard: Shard, x: Array, update: Array, *starts: Array) -> Array:
        return arrays.on_bits(
            shard.backend, lambda x, update: local(shard, x, update, *starts), x, update
        )

    sends = lambda shard: halos(shard).sends()  # noqa: E731
    return Rule(factors | linear(op, [0, 1]), on_bits, sends, work=Work.IN_PLACE)
