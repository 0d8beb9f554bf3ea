"""An operation of the graph as a JAX function, so that it can be traced again at another size."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from shardprop.hardware.backend import CPU
from shardprop.ir.graph import Op
from shardprop.rules.registry import rule_for
from shardprop.rules.shard import bind
from shardprop.sharding.layout import Sizes
from shardprop.strategies.strategy import strategy_space

# The parameter in which a primitive repeats a shape, and whether that is its operand's or result's.
_SIZED = {
    "broadcast_in_dim": ("shape", -1),
    "reshape": ("new_sizes", -1),
    "slice": ("limit_indices", 0),
    "dynamic_slice": ("slice_sizes", 0),
    "gather": ("slice_sizes", 0),
}


def as_function(op: Op) -> Callable[..., list[Any]]:
    def apply(*operands: Any) -> list[Any]:
        with op.origin.restored():
            if op.primitive:
                results = bind(op, *operands)
            else:  # one of the planner's own, which only its rule can run
                space = strategy_space(op, rule_for(op), Sizes(), CPU, ())
                results = space.unsharded.apply(op, operands)
        return list(results) if isinstance(results, list | tuple) else [results]

    return apply


def with_rows(op: Op, dims: Mapping[int, int], rows: int) -> Callable[..., list[Any]]:
    """For operands that have so many rows, along these `dims` of its tensors."""

    def resized(tensor: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(rows if dim == dims.get(tensor) else size for dim, size in enumerate(shape))

    tensors = [value.like(resized(index, value.shape)) for index, value in enumerate(op.tensors)]
    new = op.with_tensors(tensors[: len(op.inputs)], tensors[len(op.inputs) :])
    if op.name in _SIZED:
        key, tensor = _SIZED[op.name]
        tensor %= len(tensors)
        dim, sizes = dims.get(tensor), op.params[key]
        if (
            dim is not None and sizes[dim] == op.tensors[tensor].shape[dim]
        ):  # not a batch of lookups
            new.params = op.params | {key: resized(tensor, sizes)}
    return as_function(new)
