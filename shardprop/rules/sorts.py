"""Sorts. Along a sharded dimension they are Leighton's columnsort, whose traffic is the same for
any keys. With `n` devices:

1. Sort each shard, deal the elements out, and sort each hand.
2. Collect the hands. Any key parts each hand at the same place, give or take `n` cards. So each
   element is now within `n * n` places of its own.
3. Sort each shard with so many elements of each neighbour's, and keep the middle.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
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


def carries_places(op: Op) -> bool:
    """Whether the operand after a sort's keys counts their places, as that of an `argsort` does."""
    maker = next((x.producer for x in op.inputs[op.params["num_keys"] :]), None)
    if not maker or maker.op.name != "iota":
        return False
    return maker.op.params["dimension"] == op.params["dimension"] and maker.value.dtype.kind in "iu"


@rule("sort")
def _sort(op: Op) -> Rule:
    """Every dimension: along the sorted one by columnsort, if each of `n` shards has `n * n`
    elements."""
    shape, keys = op.inputs[0].shape, op.inputs[: op.params["num_keys"]]
    dim = op.params["dimension"] % len(shape)
    others = op.inputs[len(keys) + carries_places(op) :]
    dtypes = [_PLACE, *(value.dtype for value in (*keys, *others))]

    def local(shard: Shard, *operands: Array) -> Any:
        return _columnsort(shard, dim, operands) if shard.axes(dim) else shard.bind(*operands)

    def sends(shard: Shard) -> list[Send]:
        if not (axes := shard.axes(dim)):
            return []
        dealer, length, found = Dealer(shard, axes), shard.shapes[0][dim], []
        for word, count in Counter(map(_word, dtypes)).items():
            across = count * word.itemsize * math.prod(shard.shapes[0]) / length
            halo = Send("permute", axes, dealer.players**2 * across)
            found += [dealer.send(length, across), halo] * 2
        return found

    def with_places(shard: Shard) -> int:
        return sum(dtype.itemsize for dtype in dtypes) * math.prod(shard.shapes[0])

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

    def sort(columns: Sequence[Array]) -> Sequence[Array]:
        return lax.sort(columns, dim, is_stable=False, num_keys=keys + 1)

    places = arrays.along(shard.positions(0, dim).astype(_PLACE), dim, shape)
    has_places = carries_places(shard.op)
    columns = sort([*operands[:keys], places, *operands[keys + has_places :]])
    hands = sort(_together(partial(dealer.deal, dim=dim), columns))
    columns = _together(partial(dealer.collect, dim=dim, length=shape[dim]), hands)
    halos = [_halos(dealer, columns, dim, step) for step in (1, -1)]
    join = partial(arrays.on_bits, shard.backend, lambda *parts: lax.concatenate(parts, dim))
    wide = sort([*map(join, columns, *halos)])
    start = jnp.where(lax.axis_index(dealer.axes) == 0, 0, dealer.players**2)
    found = _together(partial(arrays.take, start=start, size=shape[dim], dim=dim), wide)
    order = [found[keys].astype(operands[keys].dtype)] if has_places else []
    return [*found[:keys], *order, *found[keys + 1 :]]


def _halos(dealer: Dealer, columns: Sequence[Array], dim: int, step: int) -> list[Array]:
    """The nearest elements of the device so many before. If there is none, they sort last."""
    players, width, shard = dealer.players, dealer.players**2, dealer.shard
    start = columns[0].shape[dim] - width if step > 0 else 0
    pairs = [(i, i + step) for i in range(players) if 0 <= i + step < players]

    def send(x: Array) -> Array:
        return arrays.permute(shard.sizes, dealer.axes, pairs, arrays.take(x, start, width, dim))

    sender = lax.axis_index(dealer.axes) - step
    if_real = partial(lax.select, (sender >= 0) & (sender < players))
    return [
        arrays.on_bits(shard.backend, if_real, halo, jnp.full_like(halo, _last(halo.dtype)))
        for halo in _together(send, columns)
    ]


def _word(dtype: Any) -> np.dtype:
    """The type in which an array travels, so that those of one width can share a collective."""
    if jnp.issubdtype(dtype, np.complexfloating) or dtype == np.bool_:
        return dtype
    return np.dtype(jnp.dtype(f"uint{jax.dtypes.itemsize_bits(dtype)}"))


def _together(move: Callable[[Array], Array], operands: Sequence[Array]) -> list[Array]:
    """Apply a function that only moves data. The arrays pass through it with one more dimension."""
    moved: dict[int, Array] = {}
    for word in dict.fromkeys(_word(x.dtype) for x in operands):
        alike = {index: x for index, x in enumerate(operands) if _word(x.dtype) == word}
        stacked = move(jnp.stack([x.view(word) for x in alike.values()], -1))
        moved |= {
            i: x.view(operands[i].dtype) for i, x in zip(alike, jnp.unstack(stacked, axis=-1))
        }
    return [moved[index] for index in range(len(operands))]
