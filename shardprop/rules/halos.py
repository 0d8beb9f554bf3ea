"""Fetching the range along a sharded dimension that a shard's results depend on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Portion
from shardprop.resharding import arrays
from shardprop.resharding.exchange import Exchange, fetch
from shardprop.resharding.run_exchange import run_exchange
from shardprop.rules.shard import Shard
from shardprop.sharding.layout import Shape, axes_of


class Reach(NamedTuple):
    """Shard `i` reads `length` places from `first + i * step`, once the operand is dilated."""

    dim: int
    first: int
    step: int
    length: int
    dilation: int = 1

    @staticmethod
    def of_windows(
        dim: int, count: int, size: int, stride: int, low: int, dilation: int = 1
    ) -> Reach:
        """For a shard that computes `count` windows, the very first starting at `-low`."""
        return Reach(dim, -low, count * stride, (count - 1) * stride + size, dilation)

    @property
    def lead(self) -> int:
        """The places before the first real element."""
        return -self.first % self.dilation

    @property
    def elements(self) -> int:
        return -((self.lead - self.length) // self.dilation)

    @property
    def padding(self) -> tuple[int, int]:
        """What to pad the fetched elements with, once dilated, to make up the length."""
        return self.lead, self.length - self.lead - (self.elements - 1) * self.dilation - 1

    @property
    def is_uniform(self) -> bool:
        """Whether all shards see real elements at the same places, as one program needs."""
        return self.step % self.dilation == 0 and self.elements > 0

    def start(self, index: Any) -> Any:
        return (self.first + self.lead) // self.dilation + index * (self.step // self.dilation)


# So many rounds go at once, as halos. Each of a longer exchange's takes a whole launch. A guess.
_MOST_HALOS = 8


def exchange_sends(
    exchange: Exchange,
    shape: Sequence[int],
    itemsize: int,
    operands: Iterable[int],
    *history: Reach,
) -> list[Send]:
    """An exchange's collectives, on operands of `shape` that have been widened by `history`."""
    across = itemsize * math.prod(n for d, n in enumerate(shape) if d not in exchange.dims)
    read = tuple(operands)
    rounds = exchange.remote()
    return [
        Send(
            "permute",
            exchange.axes,
            across * math.prod(r.size),
            (read, history, exchange.identity(r)) if len(rounds) <= _MOST_HALOS else None,
        )
        for r in rounds
    ]


class Halos:
    """One operand, widened along one dimension after another so that corners arrive too."""

    def __init__(self, shard: Shard, operand: int, reaches: Sequence[Reach]) -> None:
        self.shard, self.operand, self.reaches = shard, operand, reaches
        self.whole: Shape = shard.op.inputs[operand].shape
        self.exchanges = [self._plan(reach) for reach in reaches]

    def _plan(self, reach: Reach) -> Exchange:
        shard, dim = self.shard, reach.dim
        axes = axes_of(shard.layouts[self.operand].dims[dim])
        starts = tuple(reach.start(index) for index in range(shard.sizes.count(axes)))
        blocks, portions = (shard.shapes[self.operand][dim],), (Portion(0, 0, self.whole[dim]),)
        return fetch(axes, dim, blocks, portions, starts, reach.elements)

    def sends(self) -> list[Send]:
        shape, sends = list(self.shard.shapes[self.operand]), []
        itemsize = self.shard.op.inputs[self.operand].itemsize
        for done, (reach, exchange) in enumerate(zip(self.reaches, self.exchanges)):
            sends += exchange_sends(exchange, shape, itemsize, [self.operand], *self.reaches[:done])
            shape[reach.dim] = reach.elements
        return sends

    def fetch(self, x: Array, fill: Any = None) -> Array:
        """The widened shard, with `fill` beyond the operand's ends, or anything if it is None."""
        for exchange in self.exchanges:
            x = run_exchange(exchange, self.shard.sizes, self.shard.backend, x)
        for reach, exchange in zip(self.reaches, self.exchanges):
            size, last = self.whole[reach.dim], self.shard.sizes.count(exchange.axes) - 1
            if fill is not None and (
                reach.start(0) < 0 or reach.start(last) + reach.elements > size
            ):
                at = reach.start(lax.axis_index(exchange.axes)) + lax.iota(np.int32, reach.elements)
                x = arrays.keep(arrays.along((at >= 0) & (at < size), reach.dim, x.shape), x, fill)
        return x
