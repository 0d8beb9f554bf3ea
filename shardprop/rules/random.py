"""Random keys and bits. Each shard draws exactly the bits that one device would have there."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop import compat
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.elementwise import aligned
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Label, Rule, Work, label


def _is_threefry(dtype: Any) -> bool:
    """Other generators draw for a whole batch of keys from the first."""
    return str(dtype) == "key<fry>"


def _drawn(op: Op, by_position: bool = True, trait: Factor | None = None) -> dict[Label, Factor]:
    """The keys' dimensions, and the new ones if each element's bits depend only on its place."""
    keys, every = len(op.inputs[0].shape), range(len(op.outputs[0].shape))
    if not _is_threefry(op.inputs[0].dtype):
        return {}
    if not (by_position and compat.is_partitionable(op.origin.eqn)):
        every = range(keys)
    dims = [range(keys), *[every] * (len(op.tensors) - 1)]
    return label(dims, trait and dict.fromkeys(every, trait))


def _cuts_new_dims(shard: Shard) -> bool:
    return any(shard.layouts[-1].dims[len(shard.shapes[0]) :])


def _words(shard: Shard, keys: Array) -> tuple[Array, Array]:
    """Threefry's two words for each element: the hash of its key and its global flat index."""
    shape, whole = shard.shapes[-1], shard.op.outputs[0].shape
    high = low = jnp.zeros(shape, np.uint32)
    for dim in range(keys.ndim, len(shape)):
        index = shard.positions(len(shard.shapes) - 1, dim).astype(np.uint32)
        upper, lower = (np.uint32(n) for n in divmod(math.prod(whole[dim + 1 :]), 2**32))
        term = arrays.along(index * lower, dim, shape)
        low += term
        if math.prod(whole[keys.ndim :]) > 2**32:
            carried = index * upper + _high_word(index, int(lower))
            high += arrays.along(carried, dim, shape) + (low < term)
    data = jnp.moveaxis(jax.random.key_data(keys), -1, 0)
    first, second = (lax.broadcast_in_dim(half, shape, range(keys.ndim)) for half in data)
    return _threefry(first, second, high, low)


def _high_word(x: Array, factor: int) -> Array:
    """The upper 32 bits of a product, from 16-bit halves. JAX 0.10 cannot shard `lax.mulhi`."""
    (a, b), (c, d) = (x >> 16, x & 0xFFFF), map(np.uint32, divmod(factor, 1 << 16))
    middle = a * d + (b * d >> 16)
    return a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16)


@jax.jit
def _threefry(k0: Array, k1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), unrolled so that it fuses. On CPUs,
    JAX's own is a loop that stores five arrays of the result's size."""
    keys = k0, k1, k0 ^ k1 ^ np.uint32(0x1BD11BDA)
    x0, x1 = x0 + k0, x1 + k1
    for group in range(1, 6):
        for turn in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            x0 = lax.add(x0, x1)
            left, right = np.uint32(turn), np.uint32(32 - turn)
            x1 = x0 ^ (lax.shift_left(x1, left) | lax.shift_right_logical(x1, right))
        x0, x1 = x0 + keys[group % 3], x1 + keys[(group + 1) % 3] + np.uint32(group)
    return x0, x1


def _split_keys(shard: Shard, keys: Array) -> Array:
    return jax.random.wrap_key_data(jnp.stack(_words(shard, keys), -1), impl="threefry2x32")


@rule("random_bits raw_bits")
def _bits(op: Op) -> Rule:
    """Every dimension for threefry keys, the default; other generators run replicated."""
    dtype, streams = op.outputs[0].dtype, len(op.outputs)
    simple = streams * max(dtype.itemsize, 4) <= 8 and op.params.get("order") is None

    def local(shard: Shard, keys: Array) -> Any:
        if not _cuts_new_dims(shard):
            return shard.bind(keys)
        first, second = (
            w.astype(np.uint64 if dtype.itemsize == 8 else np.uint32) for w in _words(shard, keys)
        )
        if streams == 2:
            return first.astype(dtype), second.astype(dtype)
        return (first << 32) | second if dtype.itemsize == 8 else (first ^ second).astype(dtype)

    return Rule(_drawn(op, simple), local, work=Work.FUSED, effort=20)


@rule("random_split")
def _split(op: Op) -> Rule:
    """Every dimension for threefry keys, the default; other generators run replicated."""

    def local(shard: Shard, keys: Array) -> Array:
        return _split_keys(shard, keys) if _cuts_new_dims(shard) else shard.bind(keys)

    return Rule(_drawn(op), local, effort=10)


@rule("random_gamma")
def _gamma(op: Op) -> Rule:
    """Every dimension for threefry keys, the default; other generators run replicated."""

    def local(shard: Shard, keys: Array, shapes: Array) -> Array:
        if not _cuts_new_dims(shard):
            return shard.bind(keys, shapes)
        sample = jax.vmap(partial(compat.gamma_sample, log_space=op.params["log_space"]))
        return sample(_split_keys(shard, keys).ravel(), shapes.ravel()).reshape(shapes.shape)

    return Rule(_drawn(op, trait=Factor(fill=((1, 1),))), local, effort=100)


@rule("random_seed random_fold_in")
def _derive(op: Op) -> Rule:
    """Every dimension for threefry keys, the default; other generators run replicated."""
    return Rule(aligned(op) if _is_threefry(op.outputs[0].dtype) else {}, effort=10)


@rule("random_poisson")
def _poisson(op: Op) -> Rule:
    """Every dimension. XLA partitions its loop, whose small all-reduces the plan does not count."""
    shape = op.outputs[0].shape
    return Rule(
        label([range(len(shape)) if v.shape == shape else () for v in op.tensors]), effort=100
    )


@rule("rng_bit_generator")
def _sequential(op: Op) -> Rule:
    """Nothing: each draw depends on the whole shape, so it runs replicated."""
    return Rule(effort=20)
