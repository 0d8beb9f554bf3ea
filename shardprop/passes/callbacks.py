"""Marks the results of callbacks that only other callbacks read.

A callback runs on one device, which then hands its results to the others. Those that only go to the
next callback, on the same device, need not be sent.
"""

from __future__ import annotations

from shardprop.ir.graph import Block, Graph
from shardprop.passes.edit import edit_blocks
from shardprop.rules.effects import RETURNING


def keep_callback_results(graph: Graph) -> Graph:
    if not any(op.name in RETURNING for op in graph.body.walk()):
        return graph
    return edit_blocks(graph, _mark)


def _mark(block: Block) -> None:
    needed = {value for op in block.ops if op.name not in RETURNING for value in op.inputs}
    needed.update(use.value for use in block.results)
    for op in block.ops:
        if op.name in RETURNING:
            unsent = tuple(index for index, value in enumerate(op.outputs) if value not in needed)
            op.params = op.params | {"unsent": unsent}
