"""From an array to the stack of its pieces, and back. These run under a trace.

A cut in `runs` takes a part of each run, so that a piece has some of every device's rows:

    rows        0 1 2 3 | 4 5 6 7       on two devices
    1 run       0 1 2 3,  4 5 6 7       a piece lies on one device, and must first be spread
    4 runs      0 2 | 4 6,  1 3 | 5 7
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from shardprop.sharding.layout import Layout


class Stacking(NamedTuple):
    dim: int
    runs: int
    count: int  # type: ignore[assignment]

    @staticmethod
    def of(layout: Layout, count: int) -> Stacking:
        ((dim, runs),) = [(dim, cuts[0].runs) for dim, cuts in enumerate(layout.dims) if cuts]
        return Stacking(dim, runs, count)

    def stacked(self, x: Any) -> Any:
        dim, runs, count = self
        if padding := -x.shape[dim] % count:  # it may hold anything
            x = lax.concatenate([x, *[lax.slice_in_dim(x, 0, 1, axis=dim)] * padding], dim)
        before, length, after = x.shape[:dim], x.shape[dim] // count, x.shape[dim + 1 :]
        apart = jnp.moveaxis(
            lax.reshape(x, (*before, runs, count, length // runs, *after)), dim + 1, 0
        )
        return lax.reshape(apart, (count, *before, length, *after))

    def whole(self, size: int, stack: Any) -> Any:
        """`size` is that of the dimension, without padding."""
        dim, runs, count = self
        before, length, after = (
            stack.shape[1 : dim + 1],
            stack.shape[dim + 1],
            stack.shape[dim + 2 :],
        )
        apart = lax.reshape(stack, (count, *before, runs, length // runs, *after))
        joined = lax.reshape(jnp.moveaxis(apart, 0, dim + 1), (*before, count * length, *after))
        return lax.slice_in_dim(joined, 0, size, axis=dim)

    def piece(self, x: Any, index: Any) -> Any:
        return lax.dynamic_index_in_dim(
            self.stacked(x), index, keepdims=False, allow_negative_indices=False
        )
