"""Sorts. Along a sharded dimension they are Leighton's columnsort, whose traffic is the same for
any keys. With `n` devices:

1. Sort each shard, deal the elements out, and sort each hand.
2. Collect the hands. Any key parts each hand at the same place, give or take `n` cards. So each
   element is now within `n * n` places of its own.
3. Sort each shard with so many elements of each neighbour's, and keep the middle.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.dealing import Dealer
from shardprop.rules.reductions import all_but, identity
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Rule, label

# Each element carries its first place as a last key. That makes the sort stable, and the order
# total, so that neighbours agree on it.
_PLACE = np.dtype(np.int32)
_LONGEST = 2**31 - 2**20  # with its padding, a place must fit in that type


def _passes(length: int) -> float:
    return 2 + math.log2(length)


def _scratch(shard: Shard) -> int:
    tensors = range(len(shard.shapes))
    return sum(map(shard.bytes, tensors)) if shard.backend.sorts_out_of_place else 0


@rule("approx_top_k")
def _approx_top_k(op: Op) -> Rule:
    """Every dimension but the searched one."""
    shape = op.inputs[0].shape
    dim = op.params["reduction_dimension"] % len(shape)
    return Rule(label(all_but(op, dim)), effort=_passes(shape[dim]), scratch=_scratch)


@rule("sort")
def _sort(op: Op) -> Rule:
    """Every dimension: along the sorted one by columnsort, if each of `n` shards has `n * n`
    elements."""
    shape, keys = op.inputs[0].shape, op.inputs[: op.params["num_keys"]]
    dim = op.params["dimension"] % len(shape)
    widths = [*(value.itemsize for value in op.inputs), _PLACE.itemsize]

    def local(shard: Shard, *operands: Array) -> Any:
        return _columnsort(shard, dim, operands) if shard.axes(dim) else shard.bind(*operands)

    def sends(shard: Shard) -> list[Send]:
        if not (axes := shard.axes(dim)):
            return []
        dealer, length, found = Dealer(shard, axes), shard.shapes[0][dim], []
        for width in widths:
            across = width * math.prod(shard.shapes[0]) / length
            halo = Send("permute", axes, dealer.players**2 * across)
            found += [dealer.send(length, across), halo] * 2
        return found

    def with_places(shard: Shard) -> int:
        return sum(widths) * math.prod(shard.shapes[0])

    def traffic(shard: Shard) -> float:
        whole = sum(map(shard.bytes, range(len(op.tensors))))
        moved = 3 * 2 * with_places(shard) if shard.axes(dim) else whole
        return moved * _passes(shard.shapes[0][dim])

    def scratch(shard: Shard) -> int:
        return 3 * with_places(shard) if shard.axes(dim) else _scratch(shard)

    along = None
    if shape[dim] <= _LONGEST and not any(arrays.is_key(x.dtype) for x in op.inputs):
        along = Factor(
            fill=tuple((index, _last(key.dtype)) for index, key in enumerate(keys)),
            exchanges=True,
            fits=lambda parts: parts**2 <= math.ceil(shape[dim] / parts),
        )
    factors = label([range(len(shape))] * len(op.tensors), {dim: along})
    return Rule(factors, local, sends, traffic=traffic, scratch=scratch)


def _last(dtype: Any) -> np.ndarray:
    """A key that no other sorts after."""
    if jnp.issubdtype(dtype, np.complexfloating):
        return np.array(complex(np.nan, np.nan), dtype)
    if jnp.issubdtype(dtype, np.floating) and np.isnan(np.array(np.nan, dtype)):
        return np.array(np.nan, dtype)
    return identity("min", dtype)


def _columnsort(shard: Shard, dim: int, operands: Sequence[Array]) -> list[Array]:
    dealer, keys, shape = Dealer(shard, shard.axes(dim)), shard.params["num_keys"], shard.shapes[0]
    sort = partial(lax.sort, dimension=dim, is_stable=False, num_keys=keys + 1)
    places = arrays.along(shard.positions(0, dim).astype(_PLACE), dim, shape)
    columns = sort((*operands[:keys], places, *operands[keys:]))
    hands = sort([dealer.deal(x, dim) for x in columns])
    wide = sort([_widened(dealer, dealer.collect(x, dim, shape[dim]), dim) for x in hands])
    start = jnp.where(lax.axis_index(dealer.axes) == 0, 0, dealer.players**2)
    middle = partial(arrays.take, start=start, size=shape[dim], dim=dim)
    return [arrays.on_bits(shard.backend, middle, x) for x in (*wide[:keys], *wide[keys + 1 :])]


def _widened(dealer: Dealer, x: Array, dim: int) -> Array:
    """With the nearest elements of both neighbours. For one that is missing, they sort last."""
    players, width, me = dealer.players, dealer.players**2, lax.axis_index(dealer.axes)
    shape, sizes = (*x.shape[:dim], width, *x.shape[dim + 1 :]), dealer.shard.sizes

    def widened(x: Array, missing: Array) -> Array:
        halos = []
        for start, step in (x.shape[dim] - width, 1), (0, -1):
            pairs = [(i, i + step) for i in range(players) if 0 <= i + step < players]
            edge = arrays.permute(sizes, dealer.axes, pairs, arrays.take(x, start, width, dim))
            halos.append(lax.select((me - step >= 0) & (me - step < players), edge, missing))
        return lax.concatenate([x, *halos], dim)

    missing = jnp.full(shape, _last(x.dtype), x.dtype)
    return arrays.on_bits(dealer.shard.backend, widened, x, missing)
