"""Small operations on one device's shard, for use inside `shard_map`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.hardware.backend import Backend, is_narrow_float
from shardprop.sharding.layout import Axes, Sizes


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def on_bits(backend: Backend, fn: Callable[..., Any], *operands: Array) -> Any:
    """Apply a function that only moves data. Keys pass through it with one more dimension."""
    dtype = operands[0].dtype
    if is_key(dtype):
        moved = fn(*map(jax.random.key_data, operands))
        return jax.random.wrap_key_data(moved, impl=jax.random.key_impl(operands[0]))
    if backend.alters_narrow_floats and is_narrow_float(dtype):
        words = f"uint{jnp.finfo(dtype).bits}"
        moved = fn(*(lax.bitcast_convert_type(x, words) for x in operands))
        return lax.bitcast_convert_type(moved, dtype)
    return fn(*operands)


def on_words(add_up: Callable[[Array], Array], x: Array) -> Array:
    """Add up floats as integers, which is exact where all terms but one have no bit set. Adding
    them as floats would turn -0.0 and subnormals into 0.0. There may be one more dimension."""
    return from_words(add_up(to_words(x)), x.dtype)


def word_type(dtype: Any) -> Any:
    """The integers in which a float, or each part of a complex one, is added up."""
    size = jnp.finfo(dtype).dtype.itemsize
    return np.dtype("uint8" if size == 2 else f"uint{8 * size}")  # NCCL has no uint16


def to_words(x: Array) -> Array:
    """An element that takes two words has them along a new last dimension."""
    if jnp.issubdtype(x.dtype, np.complexfloating):
        x = jnp.stack([x.real, x.imag], -1)
    return lax.bitcast_convert_type(x, word_type(x.dtype))


def from_words(words: Array, dtype: Any) -> Array:
    x = lax.bitcast_convert_type(words, jnp.finfo(dtype).dtype)
    return lax.complex(x[..., 0], x[..., 1]) if jnp.issubdtype(dtype, np.complexfloating) else x


def permute(sizes: Sizes, axes: Axes, pairs: Iterable[tuple[int, int]], x: Array) -> Array:
    """From each sender to its receiver, both numbered along `axes` in the order given. `ppermute`
    itself numbers devices in the mesh's order, whatever the order of the names."""
    ordered = sizes.ordered(axes)

    def renumbered(number: int) -> int:
        return sizes.index(ordered, sizes.coordinates(axes, number))

    return lax.ppermute(x, ordered, sorted((renumbered(a), renumbered(b)) for a, b in pairs))


def pad(x: Array, dim: int, before: int, after: int) -> Array:
    """Add zeros along one dimension; a negative amount trims it."""
    if before <= 0 and after <= 0:
        return (
            lax.slice_in_dim(x, -before, x.shape[dim] + after, axis=dim) if before or after else x
        )
    widths = [(before, after, 0) if d == dim else (0, 0, 0) for d in range(x.ndim)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def resize(x: Array, shape: Sequence[int]) -> Array:
    """Pad or trim the end of each leading dimension."""
    for dim, size in enumerate(shape):
        x = pad(x, dim, 0, size - x.shape[dim])
    return x


def along(vector: Array, dim: int, shape: Sequence[int]) -> Array:
    return lax.broadcast_in_dim(vector, tuple(shape), (dim,))


def keep(mask: Array, x: Array, other: Any) -> Array:
    """`x` where `mask` holds, else `other`. Never a product: zero times infinity is NaN."""
    return lax.select(jnp.broadcast_to(mask, x.shape), x, jnp.full(x.shape, other, x.dtype))


def take(x: Array, start: Any, size: int, dim: int) -> Array:
    if isinstance(start, int):
        return pad(x, dim, -start, start + size - x.shape[dim])
    return lax.dynamic_slice_in_dim(x, start, size, dim, allow_negative_indices=False)


def put(x: Array, update: Array, starts: dict[int, Any]) -> Array:
    corner = [jnp.asarray(starts.get(dim, 0), np.int32) for dim in range(x.ndim)]
    return lax.dynamic_update_slice(x, update, corner, allow_negative_indices=False)


def as_array(x: Any, dtype: Any) -> Any:
    return x if isinstance(x, Array) else jnp.asarray(x, dtype)
