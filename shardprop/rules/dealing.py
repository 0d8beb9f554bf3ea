"""Deals a sharded dimension out like cards, and collects it again. Each takes one all-to-all.

    shards    0 1 2 | 3 4 5 | 6 7 8
    hands     0 3 6 | 1 4 7 | 2 5 8

A hand has a little of every shard, which is what several algorithms along a dimension need.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.hardware.cluster import Send
from shardprop.resharding import arrays
from shardprop.rules.shard import Shard
from shardprop.sharding.layout import Axes


@dataclass(frozen=True)
class Dealer:
    """Among the devices along `axes`. Shards and hands may have any length. A hand's elements past
    the end of the last shard hold anything."""

    shard: Shard
    axes: Axes

    @property
    def players(self) -> int:
        return self.shard.sizes.count(self.axes)

    def cards(self, length: int) -> int:
        """The most that a shard of this length gives to one hand."""
        return math.ceil(length / self.players)

    def send(self, length: int, element_bytes: float) -> Send:
        """Of dealing, collecting or transposing shards of this length."""
        size = self.players * self.cards(length) * element_bytes
        return self.shard.send("all_to_all", self.axes, size)

    def transpose(self, x: Array) -> Array:
        """Row `i` of device `j` becomes row `j` of device `i`."""
        exchange = partial(lax.all_to_all, axis_name=self.axes, split_axis=0, concat_axis=0)
        return arrays.on_bits(self.shard.backend, exchange, x)

    def deal(self, x: Array, dim: int) -> Array:
        x = jnp.moveaxis(x, dim, 0)
        players, (length, *rest) = self.players, x.shape
        cards, me = self.cards(length), lax.axis_index(self.axes)
        rounds = arrays.resize(x, [cards * players]).reshape(cards, players, *rest)
        if length % players:  # the shard's first card is not the first player's
            rounds = jnp.roll(rounds, me * length % players, 1)
        hand = self.transpose(rounds.swapaxes(0, 1)).reshape(players * cards, *rest)
        if length % players:  # some shards gave one card fewer
            dealer, offset = jnp.divmod(me + players * lax.iota(np.int32, length), length)
            hand = _rows(hand, dealer * cards + offset // players)
        return jnp.moveaxis(hand, 0, dim)

    def collect(self, hand: Array, dim: int, length: int) -> Array:
        """Into shards of this length."""
        hand = jnp.moveaxis(hand, dim, 0)
        players, rest = self.players, hand.shape[1:]
        cards, me = self.cards(length), lax.axis_index(self.axes)
        if length % players:
            firsts = (length * lax.iota(np.int32, players) - me + players - 1) // players
            hand = _rows(hand, (firsts[:, None] + lax.iota(np.int32, cards)).ravel())
        hand = arrays.resize(hand, [players * cards]).reshape(players, cards, *rest)
        rounds = self.transpose(hand).swapaxes(0, 1)
        if length % players:
            rounds = jnp.roll(rounds, -(me * length % players), 1)
        return jnp.moveaxis(rounds.reshape(cards * players, *rest)[:length], 0, dim)


def _rows(x: Array, indices: Array) -> Array:
    return x[jnp.minimum(indices, len(x) - 1)]
