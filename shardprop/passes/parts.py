"""Keeps apart the arrays that are joined only to be worked on at once, as by `ravel_pytree`.

    flat = concatenate([a.ravel(), b.ravel()])
    norm = sqrt(flat @ flat)                        ->      norm = sqrt(vdot(a, a) + vdot(b, b))
    a2, b2 = unravel(flat / norm)                           a2, b2 = a / norm, b / norm

The shards of `flat` would line up with those of neither part, so nearly all of it would be sent,
there and back. If anything reads a joined value that cannot take it in parts, all stays as written.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from shardprop.frontend.builder import Builder
from shardprop.frontend.stencils import is_uniform
from shardprop.ir.graph import Block, Graph, Op, Value, is_float
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import define, edit_blocks, new_builder
from shardprop.rules.registry import is_elementwise
from shardprop.sharding.layout import Shape

# Both are guesses. A smaller value is sent in less than a launch, and the second bounds the
# operations that one group can turn into.
_LEAST_ELEMENTS = 1 << 12
_MOST_OPERATIONS = 20_000

_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "dot_general": lax.reduce_sum,
    "reduce_sum": lax.reduce_sum,
    "reduce_max": lax.reduce_max,
    "reduce_min": lax.reduce_min,
    "reduce_and": lax.reduce_and,
    "reduce_or": lax.reduce_or,
}


class _Seams(NamedTuple):
    """A joined value has parts of these lengths along `dim`."""

    dim: int
    lengths: tuple[int, ...]

    @property
    def ranges(self) -> list[tuple[int, int]]:
        return list(zip(itertools.accumulate(self.lengths, initial=0), self.lengths))


def keep_parts_apart(graph: Graph) -> Graph:
    """The graph must have no dead code, which would count as readers."""
    if not any(_partable(block) for block in graph.body.blocks()):
        return graph
    return drop_dead_code(edit_blocks(graph, _part))


def _seams_of_join(op: Op) -> _Seams | None:
    """Of a concatenation of whole arrays."""
    if op.name != "join" or len(op.outputs) > 1 or op.outputs[0].size < _LEAST_ELEMENTS:
        return None
    dim, (portions,) = op.params["dim"], op.params["portions"]
    whole = all(i is not None and op.inputs[i].shape[dim] == n for i, _, n in portions)
    return _Seams(dim, tuple(portion.length for portion in portions)) if whole else None


def _partable(block: Block) -> dict[Op, _Seams]:
    """The operations that make or read joined values, in the groups where all can do so in
    parts."""
    joins = {op: seams for op in block.ops if (seams := _seams_of_join(op))}
    readers: dict[Value, list[Op]] = defaultdict(list)
    for op in block.ops if joins else ():
        for value in op.inputs:
            readers[value].append(op)
    leaving = {use.value for use in block.results}
    found: dict[Op, _Seams] = {}
    seen: set[Op] = set()
    for first, seams in joins.items():
        if first in seen:
            continue
        group, members, holds = [first], {first}, True
        for op in group:  # it grows, along the joined values
            joined = _joined_values(op, seams)
            holds &= joined is not None
            for value in joined or ():
                maker = value.producer and value.producer.op
                holds &= value not in leaving and not any(each in joins for each in readers[value])
                holds &= maker is not None and value in (_joined_values(maker, seams) or ())
                for near in filter(None, [maker, *readers[value]]):
                    if near not in members:
                        members.add(near)
                        group.append(near)
        seen |= members
        if holds and len(group) * len(seams.lengths) <= _MOST_OPERATIONS:
            found |= dict.fromkeys(group, seams)
    return found


def _joined_values(op: Op, seams: _Seams) -> list[Value] | None:
    """The tensors that an operation would have in parts. None if it cannot run so."""
    if own := _seams_of_join(op):
        return op.outputs if own == seams else None
    if _ends(op, seams):
        return op.inputs
    if op.role or op.ports or not is_elementwise(op) or all(map(is_uniform, op.inputs)):
        return None
    return [value for value in op.tensors if not is_uniform(value)]


def _ends(op: Op, seams: _Seams) -> bool:
    """Whether it cuts a joined value at its seams, or reduces it across them."""
    if op.name == "join":
        ranges = [[portion[1:] for portion in portions] for portions in op.params["portions"]]
        at_seams = all(len(each) == 1 and each[0] in seams.ranges for each in ranges)
        return op.params["dim"] == seams.dim and len(op.inputs) == 1 and at_seams
    if op.name not in _REDUCTIONS:
        return False
    result = op.outputs[0]
    if is_float(result) and result.itemsize < 4:  # each part's sum would be rounded
        return False
    if op.name == "dot_general":
        vectors = all(len(value.shape) == 1 for value in op.inputs)
        return vectors and not result.shape and result.dtype != bool
    return seams.dim in op.params["axes"]


def _part(block: Block) -> None:
    partable = _partable(block)
    builder = new_builder()
    parts: dict[Value, Sequence[Value]] = {}
    unflattened: dict[Value, Value] = {}  # each part that is cut out again, in its own shape
    for op in block.ops:
        builder.origin = op.origin
        if (seams := partable.get(op)) is None:
            if op.name == "reshape":
                op.inputs = [unflattened.get(value, value) for value in op.inputs]
            builder.block.ops.append(op)
        elif _seams_of_join(op):
            (portions,) = op.params["portions"]
            parts[op.outputs[0]] = [_before_flattening(op.inputs[i]) for i, _, _ in portions]
        elif op.name == "join":
            for result, (portion,) in zip(op.outputs, op.params["portions"]):
                unflattened[result] = parts[op.inputs[0]][seams.ranges.index(portion[1:])]
                define(builder, result, unflattened[result])
        else:
            each_part = [_operands(builder, op, parts, i) for i in range(len(seams.lengths))]
            if op.name in _REDUCTIONS:
                define(builder, op.outputs[0], _reduced(builder, op, each_part))
            else:
                parts[op.outputs[0]] = [_applied(builder, op, each) for each in each_part]
    block.ops = builder.block.ops


def _before_flattening(part: Value) -> Value:
    maker = part.producer and part.producer.op
    flattened = maker and maker.name == "reshape" and len(part.shape) == 1
    return maker.inputs[0] if maker and flattened and maker.inputs[0].shape else part


def _operands(
    builder: Builder, op: Op, parts: dict[Value, Sequence[Value]], index: int
) -> list[Value]:
    """For one part, all in the shape of the first."""
    shape = next(parts[value][index].shape for value in op.inputs if value in parts)
    operands = []
    for value in op.inputs:
        if value in parts:
            operands.append(_reshaped(builder, parts[value][index], shape))
        elif value.producer and value.shape:  # a broadcast scalar
            operands += builder.call(partial(lax.broadcast, sizes=shape), *value.producer.op.inputs)
        else:
            operands.append(value)
    return operands


def _reshaped(builder: Builder, x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else builder.call(lambda x: x.reshape(shape), x)[0]


def _applied(builder: Builder, op: Op, operands: list[Value]) -> Value:
    shape = next(value.shape for value in operands if value.shape)
    return builder.add(op.with_tensors(operands, [op.outputs[0].like(shape)]))[0]


def _reduced(builder: Builder, op: Op, each_part: Sequence[list[Value]]) -> Value:
    totals = []
    for operands in each_part:
        total = op.with_tensors(operands, [op.outputs[0].like()])
        every = tuple(range(len(operands[0].shape)))
        if op.name == "dot_general":
            total.params = op.params | {"dimension_numbers": ((every, every), ((), ()))}
        elif not op.outputs[0].shape:
            total.params = op.params | {"axes": every}
        totals += builder.add(total)
    return builder.call(lambda *xs: _REDUCTIONS[op.name](jnp.stack(xs), (0,)), *totals)[0]
