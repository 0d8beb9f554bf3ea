"""Fourier transforms. Along a sharded dimension they take Cooley and Tukey's four steps.

With `n` devices, the signal is a matrix with a shard in each row:

1. Transform its columns, of `n` points each, between two transposes.
2. Turn element `j` of row `k` by `k * j / length` of a circle.
3. Transform each row. Device `k` now has the frequencies `k`, `k + n`, `k + 2n` and so on.
4. Collect those hands.

The inverse takes the same steps backwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.hardware.cluster import Send
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.dealing import Dealer
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Rule, label

_INVERSES = lax.FftType.IFFT, lax.FftType.IRFFT
_LONGEST = 2**31 - 2**20  # with its padding, a frequency must fit in 32 bits
_COPIES = 6  # the passes that the three exchanges add, with their transposes and the turn


@rule("fft")
def _fft(op: Op) -> Rule:
    """Every dimension: the transformed one in three exchanges, if the devices divide its length.
    Several transformed dimensions take turns."""
    dims, (length,) = range(len(op.inputs[0].shape)), op.params["fft_lengths"]
    last, is_inverse = dims[-1], op.params["fft_type"] in _INVERSES
    signal, spectrum = (1, 0) if is_inverse else (0, 1)

    def local(shard: Shard, x: Array) -> Array:
        if axes := shard.axes(last):
            return (_inverse if is_inverse else _forward)(Dealer(shard, axes), x)
        if length == 1:  # a single point is its own transform
            dtype = op.outputs[0].dtype
            return x.astype(dtype) if jnp.issubdtype(dtype, np.complexfloating) else x.real
        return _on_rows(shard.bind, x)

    def sends(shard: Shard) -> list[Send]:
        if not (axes := shard.axes(last)):
            return []
        send, rows = Dealer(shard, axes).send, math.prod(shard.shapes[0][:-1])
        ends = [(signal, signal), (signal, spectrum), (spectrum, spectrum)]
        return [send(shard.shapes[t][-1], rows * op.tensors[u].itemsize) for t, u in ends]

    def complex_bytes(shard: Shard) -> int:
        return math.prod(shard.shapes[signal]) * op.tensors[spectrum].itemsize

    def traffic(shard: Shard) -> float:
        passes = 1 + math.log2(length) / 4
        if shard.axes(last):
            return 2 * complex_bytes(shard) * (passes + _COPIES)
        return (shard.bytes(0) + shard.bytes(1)) * passes

    def scratch(shard: Shard) -> int:
        return 2 * complex_bytes(shard) if shard.axes(last) else 0

    along = Factor(divides=length, exchanges=True, fits=lambda parts: parts**2 <= length)
    factors = label([dims, dims], {last: along if length <= _LONGEST else None})
    return Rule(factors, local, sends, traffic=traffic, scratch=scratch)


def _on_rows(transform: Callable[[Array], Array], x: Array) -> Array:
    # JAX 0.10 can give a dimension of size 1 a memory order that its CPU FFT then refuses.
    rows = [size for size in x.shape[:-1] if size > 1]
    return transform(x.reshape(*rows, -1)).reshape(*x.shape[:-1], -1)


def _forward(dealer: Dealer, x: Array) -> Array:
    columns = _to_columns(dealer, x)
    rows = _to_rows(dealer, _on_rows(jnp.fft.fft, columns), x.shape[-1])
    hand = _on_rows(jnp.fft.fft, rows * _turns(dealer, rows, -1))
    return dealer.collect(hand, x.ndim - 1, dealer.shard.shapes[1][-1])


def _inverse(dealer: Dealer, x: Array) -> Array:
    shard, dim = dealer.shard, x.ndim - 1
    is_real, length = shard.params["fft_type"] == lax.FftType.IRFFT, shard.shapes[1][-1]
    hand = dealer.deal(x, dim)
    if is_real:
        # The missing frequencies mirror the others, so the real part is that of twice those.
        hand, whole = arrays.pad(hand, dim, 0, length - x.shape[-1]), length * dealer.players
        frequency = lax.axis_index(dealer.axes) + dealer.players * lax.iota(np.int32, length)
        mirror = whole - frequency
        own_mirror = (frequency == 0) | (frequency == mirror)
        hand = arrays.keep(frequency <= mirror, jnp.where(own_mirror, hand.real, 2 * hand), 0)
    rows = _on_rows(jnp.fft.ifft, hand)
    columns = _on_rows(jnp.fft.ifft, _to_columns(dealer, rows * _turns(dealer, rows, 1)))
    return _to_rows(dealer, columns.real if is_real else columns, length)


def _to_columns(dealer: Dealer, x: Array) -> Array:
    """Some whole columns, each along the last dimension."""
    width = dealer.cards(x.shape[-1])
    x = arrays.pad(x, x.ndim - 1, 0, dealer.players * width - x.shape[-1])
    parts = jnp.moveaxis(x.reshape(*x.shape[:-1], dealer.players, width), -2, 0)
    return jnp.moveaxis(dealer.transpose(parts), 0, -1)


def _to_rows(dealer: Dealer, columns: Array, length: int) -> Array:
    parts = jnp.moveaxis(dealer.transpose(jnp.moveaxis(columns, -1, 0)), 0, -2)
    return lax.collapse(parts, parts.ndim - 2)[..., :length]


def _turns(dealer: Dealer, rows: Array, sign: int) -> Any:
    length, real = rows.shape[-1], jnp.finfo(rows.dtype).dtype
    steps = lax.axis_index(dealer.axes) * lax.iota(np.int32, length)
    angles = steps.astype(real) * np.array(sign * 2 * np.pi / (length * dealer.players), real)
    return lax.complex(jnp.cos(angles), jnp.sin(angles))
