"""Runs one operation of the graph on a device's shards."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from shardprop import compat
from shardprop.ir.graph import Op
from shardprop.rules.shard import bind
from shardprop.schedule.program import Compute


def as_array(x: Any, dtype: Any) -> Any:
    return x if isinstance(x, jax.Array) else jnp.asarray(x, dtype)


def run_on_shards(compute: Compute, operands: list[Any]) -> Any:
    strategy, op = compute.strategy, compute.op
    if compute.outputs and compute.outputs[0].bits:
        op = _retyped(op, compute.outputs[0].dtype)
    local = strategy.space.rule.local
    if not local and not any(factor.fill for factor in strategy.factors):
        return bind(op, *operands)
    shard = strategy.shard(op)
    operands = [as_array(x, each.value.dtype) for x, each in zip(operands, compute.inputs)]
    for factor in strategy.factors:
        for (operand, value), (tensor, dim, _) in itertools.product(factor.fill, factor.places):
            if tensor == operand:
                operands[operand] = shard.fill(operands[operand], operand, dim, value)
    return local(shard, *operands) if local else shard.bind(*operands)


def _retyped(op: Op, dtype: Any) -> Op:
    """The same operation, with results in a wider type."""
    typed = "new_dtype", "preferred_element_type"
    params = op.params | {key: dtype for key in typed if key in op.params}
    if "out_dtype" in params:
        params["out_dtype"] = None  # that of its operands
    if "update_jaxpr" in params:  # a scatter holds the function that it applies to two scalars
        scalar, combine = compat.ShapedArray((), dtype), op.name.removeprefix("scatter-")
        closed = jax.make_jaxpr(getattr(lax, combine))(scalar, scalar)
        params["update_jaxpr"] = compat.open_jaxpr(closed)[0]
    return dataclasses.replace(op, params=params)
