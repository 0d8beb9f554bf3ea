"""Runs one operation of the graph on a device's shards."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop.hardware.backend import Backend
from shardprop.resharding import arrays
from shardprop.resharding.arrays import as_array
from shardprop.schedule.program import Compute, Halos, JoinChunks, Patch, TakeChunk
from shardprop.sharding.layout import Range
from shardprop.sums.widths import retyped


def run_on_shards(compute: Compute, operands: list[Any]) -> Any:
    strategy, op = compute.strategy, compute.op
    if compute.outputs and compute.outputs[0].bits:
        op = retyped(op, compute.outputs[0].dtype)
    window = compute.window
    if window and (in_window := strategy.space.rule.in_window):
        operands = [as_array(x, each.value.dtype) for x, each in zip(operands, compute.inputs)]
        return in_window(strategy.shard(op), window, compute.halos is Halos.POSTED, *operands)
    if window:
        operands = [_in_window(x, window) for x in operands]
    return strategy.apply(op, operands)


def take_chunk(take: TakeChunk, x: Any) -> Any:
    count = take.inputs[0].value.size // take.outputs[0].value.size
    before, after = x.shape[: take.dim], x.shape[take.dim + 1 :]
    runs = lax.reshape(
        x, (*before, take.groups, count, x.shape[take.dim] // take.groups // count, *after)
    )
    chunk = lax.index_in_dim(runs, take.index, take.dim + 1, keepdims=False)
    return lax.collapse(chunk, take.dim, take.dim + 2)


def join_chunks(join: JoinChunks, *chunks: Any) -> Any:
    shape = chunks[0].shape
    runs = (*shape[: join.dim], join.groups, shape[join.dim] // join.groups, *shape[join.dim + 1 :])
    joined = lax.concatenate([lax.reshape(x, runs) for x in chunks], join.dim + 1)
    return lax.collapse(joined, join.dim, join.dim + 2)


def _in_window(x: Any, window: Range) -> Any:
    """An elementwise operation's operand, unless it is a scalar or is only that range already."""
    if not jnp.ndim(x) or x.shape[window.dim] == window.length:
        return x
    return lax.slice_in_dim(x, window.start, window.start + window.length, axis=window.dim)


def patched(patch: Patch, whole: Any, part: Any) -> Any:
    return lax.dynamic_update_slice_in_dim(whole, part, patch.window.start, patch.window.dim)


def after_last(backend: Backend, operands: list[Any]) -> list[Any]:
    """A barrier made of arithmetic: the other operands pass a test on the last, which always holds.
    XLA cannot tell, so what reads them is neither merged with earlier work nor run ahead."""
    *others, last = operands
    if arrays.is_key(last.dtype):
        return lax.optimization_barrier(operands)
    holds = (jnp.real(last[(0,) * last.ndim]).astype(np.int32) | 1) != 0
    return [*(arrays.on_bits(backend, partial(_if, holds), x) for x in others), last]


def _if(holds: Any, x: Any) -> Any:
    return lax.select(holds, x, jnp.zeros_like(x))
