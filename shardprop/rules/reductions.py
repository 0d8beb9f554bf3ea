"""Reductions, cumulative operations and selections along a dimension."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop import compat
from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import (
    Factor,
    Label,
    Rule,
    Terms,
    Work,
    label,
    linear,
    results,
    summed,
)
from shardprop.sharding.layout import Axes


def identity(operation: str, dtype: Any) -> Any:
    """The value that changes nothing under "sum", "prod", "max", "min", "and" and the like."""
    if operation in ("max", "min", "logsumexp"):
        low = operation != "min"
        if jnp.issubdtype(dtype, np.integer):
            return np.array(jnp.iinfo(dtype).min if low else jnp.iinfo(dtype).max, dtype)
        if jnp.issubdtype(dtype, np.complexfloating):
            return np.array(complex(*[-np.inf if low else np.inf] * 2), dtype)
        if dtype == np.bool_:
            return np.array(not low)
        if np.isinf(np.array(np.inf, dtype)):
            return np.array(-np.inf if low else np.inf, dtype)
        return np.array(jnp.finfo(dtype).min if low else jnp.finfo(dtype).max, dtype)
    if operation == "and":
        return ~np.zeros((), dtype)
    return np.array(operation == "prod").astype(dtype)


def _reduced_dims(op: Op, dims: Any, trait: Factor | None) -> dict[Label, Factor]:
    every = range(len(op.inputs[0].shape))
    kept = [d for d in every if d not in dims]
    arrays_in = [every if value.shape else () for value in op.inputs]
    return label([*arrays_in, *[kept] * len(op.outputs)], dict.fromkeys(dims, trait))


def _exchanging(operation: str, op: Op, **traits: Any) -> Factor:
    return Factor(fill=((0, identity(operation, op.inputs[0].dtype)),), exchanges=True, **traits)


@rule("reduce_sum")
def _sum(op: Op) -> Rule:
    """Every dimension: a summed one leaves a partial sum. Partial sums pass through."""
    factors = _reduced_dims(op, op.params["axes"], summed(op, [0]))
    passes = linear(op, [0], Terms.ADDED, op.inputs[0].size // op.outputs[0].size)
    return Rule(factors | passes, work=Work.REDUCE)


@rule("reduce_max reduce_min reduce_prod reduce_and reduce_or reduce_xor")
def _reduce(op: Op) -> Rule:
    """Every dimension: along a reduced one, the shards' results are combined."""
    dims, operation, dtype = op.params["axes"], op.name.removeprefix("reduce_"), op.inputs[0].dtype
    extreme = (
        {"or": "max", "and": "min"}.get(operation, operation) if dtype == np.bool_ else operation
    )
    ranks = extreme in ("max", "min") and has_extreme_over(dtype)

    def local(shard: Shard, x: Array) -> Array:
        mine, axes = shard.bind(x), shard.sizes.ordered(shard.axes(*dims))
        if not axes:
            return mine
        if ranks:
            return extreme_over(extreme, mine, axes)
        every = arrays.on_bits(shard.backend, lambda x: lax.all_gather(x, axes), mine)
        return shard.bind(every, axes=(0,))

    def sends(shard: Shard) -> list[Send]:
        axes = shard.sizes.ordered(shard.axes(*dims))
        kind = "all_reduce" if ranks else "all_gather"
        return [shard.send(kind, axes, shard.bytes(1))] if axes else []

    return Rule(_reduced_dims(op, dims, _exchanging(operation, op)), local, sends, work=Work.REDUCE)


def _is_ieee(dtype: Any) -> bool:
    """Floats of 8 bits or fewer each have their own NaNs, or none, and some have no sign."""
    return jnp.issubdtype(dtype, np.floating) and dtype.itemsize > 1


def has_extreme_over(dtype: Any) -> bool:
    return _is_ieee(dtype) or not jnp.issubdtype(dtype, np.inexact)


def extreme_over(operation: str, x: Array, axes: Axes) -> Array:
    """The "max" or "min" over devices. Collectives may drop a NaN, so floats go as integers."""
    combine = lax.pmax if operation == "max" else lax.pmin
    if x.dtype == np.bool_:
        return combine(x.astype(np.uint8), axes).astype(bool)
    if not jnp.issubdtype(x.dtype, np.floating):
        return combine(x, axes)
    integer = jnp.iinfo(f"int{8 * x.dtype.itemsize}")

    def mirror(bits: Array) -> Array:  # negative floats are ordered the other way round
        return lax.select(bits < 0, bits ^ np.array(integer.max, integer.dtype), bits)

    # NaNs now lie at both ends, by their sign. Wrapping round takes them all to the winning end.
    nans = (1 << jnp.finfo(x.dtype).nmant) - 1
    turn = np.array(-nans if operation == "max" else nans, integer.dtype)
    ordered = mirror(lax.bitcast_convert_type(x, integer.dtype)) + turn
    return lax.bitcast_convert_type(mirror(combine(ordered, axes) - turn), x.dtype)


@rule("reduce")
def _custom_reduce(op: Op) -> Rule:
    """Every dimension: along a reduced one, the shards' results are combined."""
    dims, count = op.params["dimensions"], len(op.outputs)

    def of_real(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        pairs = zip(compat.jaxpr_as_fun(op.params["jaxpr"])(*a[1:], *b[1:]), a[1:], b[1:])
        return a[0] | b[0], *(lax.select(b[0], lax.select(a[0], z, y), x) for z, x, y in pairs)

    def local(shard: Shard, *operands: Array) -> Any:
        if not (axes := shard.axes(*dims)):
            return shard.bind(*operands)
        # The initial values need not be neutral, so they are flagged, and count only at the end.
        real, firsts = jnp.ones(operands[0].shape, bool), operands[count:]
        with op.origin.eqn.ctx.manager:
            scalars = [jax.ShapeDtypeStruct((), x.dtype) for x in (real, *firsts)]
            jaxpr = jax.make_jaxpr(of_real)(scalars, scalars)
        _, *mine = shard.bind(real, *operands[:count], np.False_, *firsts, jaxpr=jaxpr)
        every = (arrays.on_bits(shard.backend, lambda x: lax.all_gather(x, axes), x) for x in mine)
        return shard.bind(*every, *firsts, dimensions=(0,))

    def sends(shard: Shard) -> list[Send]:
        axes = shard.axes(*dims)
        return [shard.send("all_gather", axes, shard.bytes(t)) for t in results(op) if axes]

    sizes = op.inputs[0].shape
    factors = _reduced_dims(op, dims, Factor(exchanges=True, ordered=True))
    factors |= {dim: factors[dim]._replace(divides=sizes[dim]) for dim in dims}
    return Rule(factors, local, sends, work=Work.REDUCE)


def _packs(op: Op) -> bool:
    """Whether values and their indices are of one width, and so can share a collective."""
    return op.inputs[0].itemsize == op.outputs[-1].itemsize and op.inputs[0].dtype != np.bool_


def _gather_best(shard: Shard, values: Array, places: Array, dim: int) -> tuple[Array, Array]:
    """Every shard's candidates along `dim`, in order, with their global indices."""
    places += jnp.asarray(shard.start(0, dim), places.dtype)
    if not _packs(shard.op):
        gather = partial(lax.all_gather, axis_name=shard.axes(dim), axis=dim, tiled=True)
        return arrays.on_bits(shard.backend, gather, values), gather(places)
    both = jnp.stack([lax.bitcast_convert_type(values, places.dtype), places])
    bits, places = lax.all_gather(both, shard.axes(dim), axis=dim + 1, tiled=True)
    return lax.bitcast_convert_type(bits, values.dtype), places


def _candidate_sends(dim: int) -> Callable[[Shard], list[Send]]:
    def sends(shard: Shard) -> list[Send]:
        op, count = shard.op, math.prod(shard.shapes[-1])
        widths = [op.inputs[0].itemsize, op.outputs[-1].itemsize]
        parts = [sum(widths)] if _packs(op) else widths
        return [
            shard.send("all_gather", shard.axes(dim), count * n) for n in parts if shard.axes(dim)
        ]

    return sends


@rule("argmax argmin")
def _argmax(op: Op) -> Rule:
    """Every dimension: along the reduced one, each shard offers its best."""
    (dim,), operation = op.params["axes"], op.name.removeprefix("arg")

    def local(shard: Shard, x: Array) -> Array:
        if not shard.axes(dim):
            return shard.bind(x)
        places = lax.expand_dims(shard.bind(x), [dim])
        values, places = _gather_best(shard, jnp.take_along_axis(x, places, dim), places, dim)
        winner = lax.expand_dims(shard.bind(values), [dim])
        return jnp.take_along_axis(places, winner, dim).squeeze(dim)

    factors = _reduced_dims(op, [dim], _exchanging(operation, op))
    return Rule(factors, local, _candidate_sends(dim), work=Work.REDUCE, effort=2)


def all_but(op: Op, dim: int) -> list[list[int | None]]:
    """Each tensor's labels, if one dimension stays unsharded."""
    return [[None if d == dim else d for d in range(len(v.shape))] for v in op.tensors]


@rule("top_k")
def _top_k(op: Op) -> Rule:
    """Every dimension: along the searched one, each shard offers its best `k`."""
    shape, k = op.inputs[0].shape, op.params["k"]
    dim = op.params["axis"] % len(shape)

    def local(shard: Shard, x: Array) -> Any:
        if not shard.axes(dim):
            return shard.bind(x)
        values, places = shard.bind(x)
        values, places = _gather_best(shard, values, places, dim)
        best, winners = shard.bind(values)
        return best, jnp.take_along_axis(places, winners, dim)

    # Padding ties with the least real value, which only a stable search puts first.
    dtype, pads = op.inputs[0].dtype, op.params.get("is_stable", True)
    least = identity("max", dtype)
    if _is_ieee(dtype):  # in top_k's order, negative NaNs lie below minus infinity
        least = np.array(-1, f"int{8 * dtype.itemsize}").view(dtype)
    elif jnp.issubdtype(dtype, np.floating):
        pads = False
    trait = Factor(
        fill=((0, least),),
        divides=0 if pads else shape[dim],
        exchanges=True,
        fits=lambda parts: k <= shape[dim] // parts,
    )
    dims: list[Any] = [range(len(shape)), *all_but(op, dim)[1:]]
    return Rule(label(dims, {dim: trait}), local, _candidate_sends(dim), effort=4)


_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "logsumexp": jnp.logaddexp,
}


@rule("cumsum cumprod cummax cummin cumlogsumexp")
def _cumulative(op: Op) -> Rule:
    """Every dimension: along the scanned one, the shards exchange their totals."""
    dim, reverse, operation = op.params["axis"], op.params["reverse"], op.name.removeprefix("cum")

    def local(shard: Shard, x: Array) -> Array:
        mine, axes = shard.bind(x), shard.axes(dim)
        if not axes:
            return mine
        total = arrays.take(mine, 0 if reverse else x.shape[dim] - 1, 1, dim)
        running = shard.bind(lax.all_gather(total, axes, axis=dim, tiled=True))
        previous = lax.axis_index(axes) + (1 if reverse else -1)
        carried = jnp.broadcast_to(arrays.take(running, previous, 1, dim), mine.shape)
        first = (previous < 0) | (previous >= shard.count(dim))
        return lax.select(first, mine, _COMBINE[operation](carried, mine))

    def sends(shard: Shard) -> list[Send]:
        size = shard.bytes(0) / shard.shapes[0][dim]
        return [shard.send("all_gather", shard.axes(dim), size)] if shard.axes(dim) else []

    every = range(len(op.inputs[0].shape))
    factors = label([every, every], {dim: _exchanging(operation, op)})
    if operation == "sum":
        factors |= linear(op, [0], Terms.ADDED, op.inputs[0].shape[dim])
    return Rule(factors, local, sends, effort=2)
