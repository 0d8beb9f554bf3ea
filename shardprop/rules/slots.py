"""The buffers of a pipeline's stage, and totals over micro-batches. A buffer's leading dimensions
number its slots, and are never cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from shardprop.ir.graph import Op
from shardprop.rules.elementwise import aligned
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


def _put(buffer: Array, slot: Array, indices: Sequence[Any]) -> Array:
    slot = lax.reshape(slot, (1,) * len(indices) + buffer.shape[len(indices) :])
    corner = _corner(buffer, indices)
    return lax.dynamic_update_slice(buffer, slot, corner, allow_negative_indices=False)


def _in_place(op: Op, local: Callable[..., Array], passes: int) -> Rule:
    """It reads its second operand, and passes so often over a slot of its first."""
    buffer, value, *scalars = op.inputs
    dims = range(len(value.shape))
    whole = [*[None] * (len(buffer.shape) - len(dims)), *dims]
    factors = label([whole, dims, *[()] * len(scalars), whole]) | linear(op, [0, 1])
    times = 1 + passes * buffer.itemsize / (value.itemsize or 1)
    return Rule(factors, local, work=Work.IN_PLACE, traffic=lambda shard: times * shard.bytes(1))


@rule("write_slot")
def _write_slot(op: Op) -> Rule:
    """Every dimension of the slot. Partial sums pass through."""
    return _in_place(op, lambda shard, buffer, x, *indices: _put(buffer, x, indices), 1)


@rule("add_to_slot")
def _add_to_slot(op: Op) -> Rule:
    """Every dimension of the slot. Partial sums pass through, and count as no more terms than they
    had: a total over micro-batches is the one sum that the function wrote."""

    def local(shard: Shard, buffer: Array, x: Array, wanted: Array, *indices: Array) -> Array:
        # What is not wanted may hold anything, so it is selected away, and never multiplied by 0.
        old = _slot(buffer, indices)
        x = lax.reshape(x, old.shape)  # XLA adds in place only if no reshape follows
        return _put(
            buffer, old + lax.select(wanted, x, jnp.zeros_like(x)).astype(old.dtype), indices
        )

    return _in_place(op, local, 2)


@rule("round_total")
def _round_total(op: Op) -> Rule:
    """Every dimension. Partial sums pass through: each device's term is rounded once, as it would
    be with no micro-batches."""

    def local(shard: Shard, total: Array) -> Array:
        return lax.convert_element_type(total, shard.params["new_dtype"])

    return Rule(aligned(op) | linear(op, [0]), local, work=Work.FUSED)


@rule("stack_layers unstack_layers")
def _between_layers_and_stack(op: Op) -> Rule:
    """Every dimension of a layer. Partial sums pass through."""
    rank = min(len(value.shape) for value in op.tensors)
    dims = [[*[None] * (len(value.shape) - rank), *range(rank)] for value in op.tensors]

    def local(shard: Shard, *operands: Array) -> Any:
        return jnp.stack(operands) if op.name == "stack_layers" else jnp.unstack(*operands)

    return Rule(label(dims) | linear(op, range(len(op.inputs))), local, work=Work.FUSED)
