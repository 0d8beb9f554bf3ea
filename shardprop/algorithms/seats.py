"""Seats: rows arranged as `[expert, group, seat]`, so that each expert's are one plain product.

The rows are cut into *groups*, one for each device, and only sorted within those. In each *round*,
every expert has so many seats for every group. With two seats:

    experts of a group's rows       0 1 0 0 1
    first round                     expert 0: rows 0, 2      expert 1: rows 1, 4
    second round                    expert 0: row 3

Rounds go on until every row has had a seat, so none is dropped however the rows are routed.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.resharding import arrays

# A later round has this share of the first one's seats, or if it is more, so many standard
# deviations of a random routing. So one later round serves a router that is nearly balanced, and an
# expert with twice its share takes at most eight. Both are guesses.
_LATER_SHARE = 1 / 8
_DEVIATIONS = 4
_CLIP = lax.GatherScatterMode.CLIP


@dataclass(frozen=True)
class Seating:
    rows: int
    groups: int
    experts: int

    @property
    def length(self) -> int:
        """Of a group."""
        return math.ceil(self.rows / self.groups)

    @property
    def first_seats(self) -> int:
        """All that an even routing needs."""
        return math.ceil(self.length / self.experts)

    @property
    def later_seats(self) -> int:
        first = self.first_seats
        return math.ceil(min(first, max(_LATER_SHARE * first, _DEVIATIONS * math.sqrt(first))))

    def grouped(self, x: Array) -> Array:
        if arrays.is_key(x.dtype):  # JAX cannot pad those
            words = self.grouped(jax.random.key_data(x))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(x))
        return arrays.resize(x, [self.groups * self.length]).reshape(
            self.groups, self.length, *x.shape[1:]
        )

    def ungrouped(self, x: Array) -> Array:
        return lax.collapse(x, 0, 2)[: self.rows]

    def route(self, keys: Array) -> tuple[Array, Array, Array, Array]:
        """For each group: its rows in the order of their experts, how many each expert has, and
        each row's expert and seat in the first round. Last, the most that any expert has of one."""
        experts = jnp.clip(keys, 0, min(self.experts - 1, jnp.iinfo(keys.dtype).max))
        # Rows that only pad the last groups sort after every expert's, and are not counted.
        experts = self.grouped(experts.astype(np.int32) - self.experts) + self.experts
        places = lax.broadcasted_iota(np.int32, experts.shape, 1)
        _, order = lax.sort((experts, places), num_keys=1)
        _, ranks = lax.sort((order, places), num_keys=1)
        zeros = jnp.zeros(self.experts, np.int32)
        counts = jax.vmap(lambda each: zeros.at[each].add(1, mode="drop"))(experts)
        seats = ranks - jnp.take_along_axis(_starts(counts), experts, 1, mode="clip")
        return order, counts, jnp.stack([experts, seats], -1), counts.max()

    def occupants(self, seats: int, order: Array, counts: Array, served: Array) -> Array:
        """The row in each seat, once each expert has `served` so many of each group. An empty seat
        has the number after the last."""
        turns = served + lax.iota(np.int32, seats)
        rows = _take_rows(order, _starts(counts).T[..., None] + turns)
        return jnp.where(turns < counts.T[..., None], rows, self.length)

    def dispatch(self, x: Array, occupants: Array) -> Array:
        """An empty seat gets a copy of some row."""
        return _take_rows(self.grouped(x), occupants)

    def collect_first(self, seated: Array, places: Array) -> Array:
        """Grouped rows. Those that had no seat hold anything."""
        windows = tuple(range(2, seated.ndim - 1))
        numbers = lax.GatherDimensionNumbers(windows, (0, 2), (0, 2), (1,), (0,))
        return lax.gather(seated, places, numbers, (1, 1, 1, *seated.shape[3:]), mode=_CLIP)

    def collect_later(self, grouped: Array, seated: Array, occupants: Array) -> Array:
        numbers = lax.ScatterDimensionNumbers(tuple(range(3, seated.ndim)), (1,), (1,), (0,), (1,))
        drop = lax.GatherScatterMode.FILL_OR_DROP
        return lax.scatter(grouped, occupants[..., None], seated, numbers, mode=drop)


def _starts(counts: Array) -> Array:
    return lax.cumsum(counts, 1) - counts


def _take_rows(grouped: Array, rows: Array) -> Array:
    """`rows` is `[expert, group, seat]`, and counts within each group."""
    windows = tuple(range(3, grouped.ndim + 1))
    numbers = lax.GatherDimensionNumbers(windows, (1,), (1,), (0,), (1,))
    return lax.gather(grouped, rows[..., None], numbers, (1, 1, *grouped.shape[2:]), mode=_CLIP)
