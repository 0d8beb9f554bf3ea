"""Gives each reader of an *expansion* its own, which it then makes in the layout that it wants.

An expansion is a large value that a few cheap operations make from constants and small
arrays of indices: a broadcast, a mask, a one-hot matrix.

    hot = iota == labels          a = iota == labels
    f(hot)                   ->   f(a)
    g(hot)                        b = iota == labels
                                  g(b)

If `f` shards rows and `g` columns, one shared value would be resharded, or stay replicated. If they
agree, XLA merges the two again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from shardprop.ir.graph import Block, Graph, Op, Use, Value, is_float
from shardprop.passes.edit import edit_blocks
from shardprop.rules.registry import rule_for
from shardprop.rules.vocabulary import Work

# All are guesses. The operands that are not expansions themselves must be so many times smaller,
# for each twin to read next to nothing. A smaller value than the second is not worth resharding
# anyway, and the third bounds how much the graph grows.
_GROWTH = 16
_LEAST_ELEMENTS = 1 << 16
_MOST_OPERATIONS = 8
_MOST_EFFORT = 4  # that of a scatter


def unshare_expansions(graph: Graph) -> Graph:
    return edit_blocks(graph, _unshare)


def _unshare(block: Block) -> None:
    makers = _expansions(block)
    readers = Counter(value for op in block.ops for value in op.inputs if value in makers)
    readers.update(use.value for use in block.results if use.value in makers)
    ops: list[Op] = []

    def twin(value: Value) -> Value:
        """The recursion is as deep as an expansion has operations."""
        if value not in makers:
            return value
        copy = makers[value].with_tensors([*map(twin, makers[value].inputs)], [value.like()])
        makers[copy.outputs[0]] = copy
        ops.append(copy.adopt_outputs())
        return copy.outputs[0]

    def serve(use: Use) -> Value:
        """The last reader keeps the original."""
        if readers[use.value] > 1:
            readers[use.value] -= 1
            use.op.inputs[use.index] = twin(use.value)
        return use.value

    for op in block.ops:
        if not readers.keys().isdisjoint(op.inputs):
            op.inputs = [serve(use) for use in op.operands()]
        ops.append(op)
    for use in block.results:
        serve(use)
    block.ops = ops


def _expansions(block: Block) -> dict[Value, Op]:
    makers: dict[Value, Op] = {}
    lengths: dict[Value, int] = {}  # the operations that a twin would take
    data = {value for value in block.params if is_float(value)}  # floats that are not constant
    for op in block.ops:
        if op.ports or not data.isdisjoint(op.inputs):
            data.update(filter(is_float, op.outputs))
        if len(op.outputs) == 1 and not op.ports and _expands(op, lengths, data):
            length = 1 + sum(lengths.get(value, 0) for value in op.inputs)
            if length <= _MOST_OPERATIONS:
                makers[op.outputs[0]], lengths[op.outputs[0]] = op, length
    return makers


def _expands(op: Op, expansions: Mapping[Value, int], data: set[Value]) -> bool:
    size = op.outputs[0].size
    if op.name == "iota" or (op.name == "broadcast_in_dim" and size > op.inputs[0].size):
        return True
    if size < _LEAST_ELEMENTS or op.outside or op.has_effects or op.pins:
        return False
    if not data.isdisjoint(op.inputs):  # such as a table's gradient, whose twins would add up
        return False
    if not all(value in expansions or _GROWTH * value.size <= size for value in op.inputs):
        return False
    found = rule_for(op)
    cheap = Work.VIEW, Work.FUSED, Work.IN_PLACE
    return bool(
        found and found.work in cheap and found.effort <= _MOST_EFFORT and op.name != "gather"
    )
