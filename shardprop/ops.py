"""Paddle's `mul` and `split`, as plain JAX functions that differentiate and shard as usual."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from shardprop.errors import ShardingError


def mul(x: ArrayLike, y: ArrayLike, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Array:
    """Multiply as matrices whose rows are each operand's first `num_col_dims` dimensions."""
    x, y, p, q = jnp.asarray(x), jnp.asarray(y), x_num_col_dims, y_num_col_dims
    given = f"mul of {list(x.shape)} and {list(y.shape)} with num_col_dims {p} and {q}"
    if not (0 < p < x.ndim and 0 < q < y.ndim):
        raise ShardingError(f"{given}: each must be at least 1 and less than its operand's rank.")
    inner, rows = math.prod(x.shape[p:]), math.prod(y.shape[:q])
    if inner != rows:
        raise ShardingError(
            f"{given}: {inner} columns cannot multiply {rows} rows. They must be equal."
        )
    if x.shape[p:] == y.shape[:q]:  # no reshape, so each contracted dimension can be sharded
        return jnp.tensordot(x, y, q)
    return jnp.tensordot(lax.collapse(x, p), lax.collapse(y, 0, q), 1)


def split(x: ArrayLike, num_or_sections: int | Sequence[int], axis: int = 0) -> list[Array]:
    """Split into a number of equal parts, or into parts of given sizes, of which one may be -1."""
    x = jnp.asarray(x)
    given = f"split of {list(x.shape)} into {num_or_sections} along axis {axis}"
    if not -x.ndim <= axis < x.ndim:
        raise ShardingError(f"{given}: the axis must be from {-x.ndim} to {x.ndim - 1}.")
    size = x.shape[axis]
    if isinstance(num_or_sections, Integral | int):
        count = int(num_or_sections)
        if count <= 0 or size % count:
            raise ShardingError(f"{given}: the count must divide {size}. Or give a list of sizes.")
        sizes = [size // count] * count
    else:
        sizes = list(num_or_sections)
        if sizes.count(-1) == 1:
            sizes[sizes.index(-1)] = size - sum(sizes) - 1
        if sum(sizes) != size or min(sizes, default=-1) < 0:
            raise ShardingError(
                f"{given}: the sections must add up to {size}, with at most one -1."
            )
    return list(lax.split(x, sizes, axis % x.ndim))
