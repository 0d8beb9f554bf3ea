"""Drops what nothing reads. JAX has done so for the jaxpr, but rewrites leave more."""

from __future__ import annotations

from shardprop.ir.graph import Block, Graph, Op, Value
from shardprop.passes.edit import edit_blocks


def drop_dead_code(graph: Graph) -> Graph:
    return edit_blocks(graph, _drop_dead_ops)


def _drop_dead_ops(block: Block) -> None:
    live = {use.value for use in block.results}
    kept = []
    for op in reversed(block.ops):
        if op.has_effects or not live.isdisjoint(op.outputs):
            if op.name == "join":
                _drop_dead_results(op, live)
            live.update(op.inputs)
            kept.append(op)
    block.ops = kept[::-1]


def _drop_dead_results(join: Op, live: set[Value]) -> None:
    """A part of a split that nothing reads would still need its halo."""
    pieces = dict(zip(join.outputs, join.params["pieces"]))
    join.outputs = [value for value in join.outputs if value in live]
    join.params = join.params | {"pieces": tuple(pieces[value] for value in join.outputs)}
    join.adopt_outputs()
