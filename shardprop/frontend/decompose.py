"""Rewrites of single primitives into simpler ones."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import lax

from shardprop.frontend.builder import Builder, Rewrite
from shardprop.ir.graph import Value
from shardprop.rules.collectives import SUMS, named_axes


def _fft(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    """One dimension at a time, so that mesh axes can move out of the way in between."""
    kind, lengths = eqn.params["fft_type"], eqn.params["fft_lengths"]
    if len(lengths) == 1 or not inputs[0].size:
        return None
    inverse = kind in (lax.FftType.IFFT, lax.FftType.IRFFT)

    def transform(x: Any) -> Any:
        dims = range(-len(lengths), 0)
        for dim in dims if inverse else reversed(dims):
            along = kind if dim == -1 else lax.FftType.IFFT if inverse else lax.FftType.FFT
            x = jnp.moveaxis(lax.fft(jnp.moveaxis(x, dim, -1), along, (lengths[dim],)), -1, dim)
        return x

    return builder.call(transform, *inputs)


def _reshape(builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value] | None:
    order, shape = eqn.params["dimensions"], eqn.params["new_sizes"]
    if order is None:
        maker = inputs[0].producer and inputs[0].producer.op
        # `jnp.repeat(x, 1)` and `jnp.pad` add dimensions of size 1 and drop them again.
        if maker and maker.name == "broadcast_in_dim" and maker.inputs[0].shape == tuple(shape):
            dims = list(maker.params["broadcast_dimensions"])
            return maker.inputs[:1] if dims == sorted(dims) else None
        return None
    return builder.call(lambda x: lax.reshape(lax.transpose(x, order), shape), *inputs)


def _over_mapped_axes(reduce: Any, builder: Builder, eqn: Any, inputs: list[Value]) -> list[Value]:
    """A collective over the axis of a `vmap` is a reduction over a dimension."""
    named = named_axes(eqn.params)
    if dims := [axis for axis in eqn.params["axes"] if axis not in named]:
        inputs = builder.call(lambda *xs: [reduce(x, dims) for x in xs], *inputs)
    return builder.keep(eqn, inputs, axes=named) if named else inputs


REWRITES: dict[str, Rewrite] = {
    "fft": _fft,
    "reshape": _reshape,
    **dict.fromkeys(SUMS, partial(_over_mapped_axes, lax.reduce_sum)),
    "pmax": partial(_over_mapped_axes, lax.reduce_max),
    "pmin": partial(_over_mapped_axes, lax.reduce_min),
}
