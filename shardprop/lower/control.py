"""Loops and branches around bodies that are already functions of arrays or of shards."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from shardprop.resharding.arrays import as_array
from shardprop.rules.reductions import extreme_over
from shardprop.rules.shard import Shard
from shardprop.schedule.program import ReadLayer, Scan, While, WriteLayer

Body = Callable[..., list[Any]]


def run_scan(scan: Scan, body: Body, operands: list[Any]) -> list[Any]:
    start, end = scan.constant_count, scan.constant_count + scan.carry_count
    constants, first, stacks = operands[:start], operands[start:end], operands[end:]

    def step(carries: list[Any], layers: list[Any]) -> tuple[list[Any], list[Any]]:
        results = body(*constants, *carries, *layers)
        return results[: scan.carry_count], results[scan.carry_count :]

    last, stacked = lax.scan(step, first, stacks, scan.length, scan.reverse, scan.unroll)
    return last + stacked


def read_layer(read: ReadLayer, stack: Any, counter: Any) -> Any:
    index = counter + read.offset
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def write_layer(write: WriteLayer, stack: Any, layer: Any, counter: Any) -> Any:
    layer, index = as_array(layer, stack.dtype), counter + write.offset
    return lax.dynamic_update_index_in_dim(stack, layer, index, 0, allow_negative_indices=False)


def run_while(
    loop: While, test: Body, body: Body, operands: list[Any], flags: Shard | None
) -> list[Any]:
    """Inside a manual region, `flags` is this device's shard of what the test returns."""
    constants, first = operands[: loop.constant_count], operands[loop.constant_count :]
    shape = loop.test.results[0].value.shape

    def goes_on(carries: list[Any]) -> Any:
        (going,) = test(*constants, *carries)
        if not shape:
            return going
        if flags is None:
            return going[tuple(map(slice, shape))].any()
        for dim in range(going.ndim):
            going = flags.fill(going, 0, dim, False)
        if loop.lockstep:
            return extreme_over("max", jnp.any(going), loop.lockstep)
        return jnp.any(going)

    return lax.while_loop(goes_on, lambda carries: body(*constants, *carries), first)
