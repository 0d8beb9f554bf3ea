"""Products of shards, in the form that XLA's CPU back end runs fastest.

It reads a matrix either way round, but copies an operand that has several free or contracted
dimensions into one fixed order, inside the loop that computes it. That is most weight gradients.
Merging dimensions would confuse a partitioner, but on a shard it is free.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from shardprop.rules.shard import Shard


def as_matrices(shard: Shard, x: Array, y: Array) -> Array:
    """A `dot_general`, as a product of two matrices or of two stacks of them, where that helps."""
    (x_summed, y_summed), (x_batch, y_batch) = shard.params["dimension_numbers"]
    if not x_summed or not shard.backend.prefers_matrices:
        return shard.bind(x, y)
    batch = [x.shape[d] for d in x_batch]
    x, left, rows = _matrices(x, x_batch, x_summed)
    y, right, columns = _matrices(y, y_batch, y_summed)
    stacked = tuple(range(x.ndim - 2))
    product = shard.bind(x, y, dimension_numbers=(((left,), (right,)), (stacked, stacked)))
    return lax.reshape(product, [*batch, *rows, *columns])


def _matrices(
    x: Array, batch: Sequence[int], summed: Sequence[int]
) -> tuple[Array, int, list[int]]:
    """The operand, its contracted dimension, and the free sizes that were merged."""

    def size(dims: Sequence[int]) -> int:
        return math.prod(x.shape[d] for d in dims)

    free = [d for d in range(x.ndim) if d not in (*batch, *summed)]
    # Whichever group holds the innermost dimension stays last, so that any copy moves whole rows.
    inner = max((d for d in (*free, *summed) if x.shape[d] != 1), default=None)
    first, last = (free, summed) if inner in summed else (summed, free)
    shape = [size(first), size(last)]
    if size(batch) != 1:
        shape.insert(0, size(batch))
    merged = lax.reshape(x, shape, [*batch, *first, *last])
    contracted = len(shape) - (2 if first is summed else 1)
    return merged, contracted, [x.shape[d] for d in free]


def features_last(shard: Shard, x: Array, kernel: Array, **changes: Any) -> Array:
    """A convolution. XLA's CPU back end has a fast kernel for one order of dimensions, and puts
    them in that order by itself only outside loops."""
    if not shard.backend.prefers_matrices:
        return shard.bind(x, kernel, **changes)
    lhs, rhs, out = shard.params["dimension_numbers"]
    x = lax.transpose(x, (lhs[0], *lhs[2:], lhs[1]))
    kernel = lax.transpose(kernel, (*rhs[2:], rhs[1], rhs[0]))
    last = x.ndim - 1
    image, taps = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    numbers = lax.ConvDimensionNumbers(image, taps, image)
    result = shard.bind(x, kernel, dimension_numbers=numbers, **changes)
    return lax.transpose(result, np.argsort((out[0], *out[2:], out[1])).tolist())
