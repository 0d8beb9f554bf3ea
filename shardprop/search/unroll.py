"""Which scans run two trips as one.

A stencil's step reads its neighbours' state, so it cannot update that state in place, and XLA
copies it on every trip. Two steps in one body write to each other's buffers instead.
"""

from __future__ import annotations

from shardprop.ir.graph import Block, Graph, Op, Role, Use
from shardprop.strategies.decisions import Decisions

# A guess: beside a longer step, the copy is too small to be worth compiling the step twice.
_MOST_OPERATIONS = 128


def unrolled_scans(graph: Graph, decisions: Decisions) -> dict[Op, int]:
    return {
        scan: 2
        for scan in graph.scans
        if scan.params["unroll"] == 1 and _is_short_stencil(scan.blocks[0], decisions)
    }


def _is_short_stencil(body: Block, decisions: Decisions) -> bool:
    if sum(len(block.ops) for block in body.blocks()) > _MOST_OPERATIONS:
        return False
    halos = [op for op in body.ops if op.name == "join" and decisions.strategies[op].effort.sends]
    return any(_reads_a_carry(use, decisions) for op in halos for use in op.operands())


def _reads_a_carry(use: Use, decisions: Decisions) -> bool:
    """In place: one that is resharded first has been copied anyway."""
    maker = use.value.producer
    if maker is None or maker.op.role is not Role.CARRY:
        return False
    return decisions.layout(maker) == decisions.layout(use)
