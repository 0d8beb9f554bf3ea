"""Moves the narrowing cast of a weight out of the scans and checkpoints that read it.

The forward and the backward pass then read one value, which the planner can gather once for
both. Where it does not, the schedule puts the cast back inside, so that nothing more is stored.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict

import jax.numpy as jnp
import numpy as np

from shardprop.ir.graph import Block, Op, Value

ROLES = "barrier", "scanned"


def narrows(op: Op) -> bool:
    if op.name != "convert_element_type":
        return False
    old, new = op.tensors
    return new.itemsize < old.itemsize and all(
        jnp.issubdtype(v.dtype, np.floating) for v in (old, new)
    )


def is_weight(value: Value) -> bool:
    """Whether a value is an argument, or a cast or a layer of one."""
    while not value.name and value.producer:
        op = value.producer.op
        if op.params.get("role") not in ROLES and not narrows(op):
            break
        value = op.inputs[0]
    return bool(value.name)


def _only_casts(block: Block) -> dict[Value, Op]:
    """The values that nothing reads but one narrowing cast."""
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in block.ops:
        for value in op.inputs:
            readers[value].append(op)
    for use in block.results:
        readers[use.value].append(use.op)
    return {value: ops[0] for value, ops in readers.items() if len(ops) == 1 and narrows(ops[0])}


def hoist_casts(block: Block) -> None:
    for op in block.ops:
        for inner in op.blocks:
            hoist_casts(inner)
    casts, made, ops, moved = _only_casts(block), dict[object, Value](), [], set()
    for op in block.ops:
        if narrows(op):
            made[op.inputs[0], op.outputs[0].dtype] = op.outputs[0]
        inside = _only_casts(op.blocks[0]) if op.name == "scan" else casts
        for index, (port, _) in enumerate(op.feeds):
            cast, source = port.outputs and inside.get(port.outputs[0]), port.inputs[0]
            if not cast or port.params["role"] not in ROLES or not is_weight(source):
                continue
            (result,) = cast.outputs
            if (source, result.dtype) not in made:
                whole = made[source, result.dtype] = result.like(source.shape)
                ops.append(
                    dataclasses.replace(cast, inputs=[source], outputs=[whole]).adopt_outputs()
                )
            op.inputs[index] = port.inputs[0] = made[source, result.dtype]
            port.outputs[0] = (op.blocks[0].params if op.blocks else op.outputs)[index] = result
            port.adopt_outputs()
            moved.add(cast)
        for inner in op.blocks:
            inner.ops = [each for each in inner.ops if each not in moved]
        ops += [] if op in moved else [op]
    block.ops = ops
