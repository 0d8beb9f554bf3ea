"""Hoists the narrowing cast of a weight out of the scans and checkpoints that read it.

Mixed-precision code casts each layer's weight where it uses it, once in each pass:

    scan(lambda x, w: x @ bf16(w), ws)          narrow = bf16(ws)
    ...                                    ->   scan(lambda x, w: x @ w, narrow)
    scan(lambda g, w: g @ bf16(w).T, ws)        scan(lambda g, w: g @ w.T, narrow)

Both passes now read one value, which the planner can gather once for both. Where it does not, the
schedule sinks the cast back inside, so that `narrow` is never stored.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from shardprop.ir.graph import Block, Graph, Op, Role, Value
from shardprop.passes.edit import edit_blocks

# The ports by which a layer's weight reaches a pass over the model.
WEIGHT_PORTS = Role.BARRIER, Role.SCANNED


def is_narrowing_cast(op: Op) -> bool:
    if op.name != "convert_element_type":
        return False
    old, new = op.tensors
    floats = jnp.issubdtype(old.dtype, np.floating) and jnp.issubdtype(new.dtype, np.floating)
    return floats and new.itemsize < old.itemsize


def is_weight(value: Value, or_stacked: bool = False) -> bool:
    """Whether a value is an argument, or a cast or a layer of one. `or_stacked`, so is a stack that
    the planner made of such."""
    while not value.name and value.producer:
        op = value.producer.op
        stacks = or_stacked and op.name == "stack_layers"
        if op.role not in WEIGHT_PORTS and not is_narrowing_cast(op) and not stacks:
            return False
        value = op.inputs[0]
    return bool(value.name)


def hoist_casts(graph: Graph) -> Graph:
    """Inner blocks go first, so a cast leaves a checkpoint, and then the scan around that."""
    if not any(is_narrowing_cast(op) for op in graph.body.walk()):
        return graph
    return edit_blocks(graph, _hoist_into)


def _hoist_into(block: Block) -> None:
    # What passes a barrier is read later in this block. What a scan slices is read in its body.
    after_barriers = _sole_casts(block)
    casts: dict[tuple[Value, Any], Value] = {}  # those that the block has made so far
    hoisted: set[Op] = set()
    ops: list[Op] = []
    for op in block.ops:
        if op in hoisted:
            continue
        if is_narrowing_cast(op):
            casts[op.inputs[0], op.outputs[0].dtype] = op.outputs[0]
        behind = _sole_casts(op.blocks[0]) if op.name == "scan" else after_barriers
        for index, (port, _) in enumerate(op.feeds):
            if port.role not in WEIGHT_PORTS:
                continue
            weight, cast = port.inputs[0], behind.get(port.outputs[0])
            if cast is None or not is_weight(weight):
                continue
            (inside,) = cast.outputs
            if (weight, inside.dtype) not in casts:
                outside = casts[weight, inside.dtype] = inside.like(weight.shape)
                ops.append(cast.with_tensors([weight], [outside]).adopt_outputs())
            _reconnect(op, index, casts[weight, inside.dtype], inside)
            hoisted.add(cast)
        for body in op.blocks:
            body.ops = [each for each in body.ops if each not in hoisted]
        ops.append(op)
    block.ops = ops


def _sole_casts(block: Block) -> dict[Value, Op]:
    """The values that nothing reads but one narrowing cast, and that cast."""
    return {
        value: ops[0]
        for value, ops in block.readers().items()
        if len(ops) == 1 and is_narrowing_cast(ops[0])
    }


def _reconnect(region: Op, index: int, outside: Value, inside: Value) -> None:
    """Make a region take `outside` as its `index`th operand, and hand it on as `inside`."""
    port = region.feeds[index].op
    region.inputs[index] = port.inputs[0] = outside
    arrivals = region.blocks[0].params if region.blocks else region.outputs
    arrivals[index] = port.outputs[0] = inside
    port.adopt_outputs()
