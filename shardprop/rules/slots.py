"""The buffers of a pipeline's stage. The leading dimensions number the slots, and are never cut."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from shardprop.ir.graph import Op
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Rule, Work, label, linear


def _corner(buffer: Array, indices: Sequence[Any]) -> list[Any]:
    return [*indices, *[jnp.int32(0)] * (buffer.ndim - len(indices))]


def _slot(buffer: Array, indices: Sequence[Any]) -> Array:
    """With its leading dimensions of one."""
    sizes = (1,) * len(indices) + buffer.shape[len(indices) :]
    return lax.dynamic_slice(buffer, _corner(buffer, indices), sizes, allow_negative_indices=False)


@rule("read_slot")
def _read_slot(op: Op) -> Rule:
    """Every dimension of the slot. Partial sums pass through."""
    count, dims = len(op.inputs) - 1, range(len(op.outputs[0].shape))

    def local(shard: Shard, buffer: Array, *indices: Array) -> Array:
        return lax.reshape(_slot(buffer, indices), buffer.shape[count:])

    factors = label([[*[None] * count, *dims], *[()] * count, dims])
    return Rule(factors | linear(op, [0]), local, work=Work.FUSED)


@rule("write_slot")
def _write_slot(op: Op) -> Rule:
    """Every dimension of the slot. Partial sums pass through."""
    count, dims, adds = len(op.inputs) - 3, range(len(op.inputs[1].shape)), op.params["adds"]

    def local(shard: Shard, buffer: Array, x: Array, wanted: Array, *indices: Array) -> Array:
        old = _slot(buffer, indices)
        new = lax.reshape(x, old.shape)
        if adds:
            new = old + new.astype(old.dtype)
        # What is not wanted may hold anything, so it is selected away, and never multiplied by 0.
        new = lax.select(wanted, new, old)
        return lax.dynamic_update_slice(
            buffer, new, _corner(buffer, indices), allow_negative_indices=False
        )

    def traffic(shard: Shard) -> float:
        return shard.bytes(1) * (1 + 2 * op.inputs[0].itemsize / op.inputs[1].itemsize)

    whole = [*[None] * count, *dims]
    factors = label([whole, dims, *[()] * (count + 1), whole])
    # To the count of terms, a total over micro-batches is the one sum that the function wrote.
    return Rule(factors | linear(op, [0, 1]), local, work=Work.IN_PLACE, traffic=traffic)
