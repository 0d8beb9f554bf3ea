"""Gives each reader of a broadcast its own, which it then makes in the layout that it wants.

    zeros = broadcast(0)          a = broadcast(0)
    f(zeros)                 ->   f(a)
    g(zeros)                      b = broadcast(0)
                                  g(b)

If `f` shards rows and `g` columns, one shared value would be resharded, or stay replicated.
"""

from __future__ import annotations

from collections import Counter

from shardprop.ir.graph import Block, Graph, Op, Use, Value
from shardprop.passes.edit import edit_blocks


def unshare_broadcasts(graph: Graph) -> Graph:
    return edit_blocks(graph, _unshare)


def _unshare(block: Block) -> None:
    broadcasts = {op.outputs[0]: op for op in block.ops if _expands(op)}
    readers = Counter(value for op in block.ops for value in op.inputs if value in broadcasts)
    readers.update(use.value for use in block.results if use.value in broadcasts)
    ops: list[Op] = []

    def serve(use: Use) -> Value:
        """The last reader keeps the original."""
        value = use.value
        if readers[value] > 1:
            readers[value] -= 1
            original = broadcasts[value]
            twin = original.with_tensors(list(original.inputs), [value.like()])
            ops.append(twin.adopt_outputs())
            use.op.inputs[use.index] = twin.outputs[0]
        return use.value

    for op in block.ops:
        if not readers.keys().isdisjoint(op.inputs):
            op.inputs = [serve(use) for use in op.operands()]
        ops.append(op)
    for use in block.results:
        serve(use)
    block.ops = ops


def _expands(op: Op) -> bool:
    grows = op.name == "broadcast_in_dim" and op.outputs[0].size > op.inputs[0].size
    return grows or op.name == "iota"
