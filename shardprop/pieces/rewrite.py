"""Makes the graph in which some parts run in pieces. Each becomes a scan.

an operand that is      cut: scanned        whole: a constant
a result that is        cut: stacked        a partial sum: added to a carry
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax import lax

from shardprop import compat
from shardprop.hardware.backend import Backend
from shardprop.ir.graph import Block, Graph, Op, Use, Value, is_float
from shardprop.ir.origin import Origin
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import Copier
from shardprop.passes.scans import PortMaker, close_scan, new_scan
from shardprop.passes.scope import Scope, integers
from shardprop.pieces.part import Finder, Loop
from shardprop.pieces.piece import Pieces
from shardprop.pieces.stacks import Stacking
from shardprop.sums.widths import are_few


def in_pieces(graph: Graph, loops: Sequence[Loop], backend: Backend) -> Graph:
    """The loops' parts must not overlap."""
    if not loops:
        return graph
    copy = Copier().graph(graph)
    finder, traces = Finder(copy, backend), dict[object, Any]()
    made: dict[Block, dict[Op, list[Op]]] = {}  # what takes the place of some of its operations
    for loop, part in [(loop, finder.part(loop)) for loop in loops]:
        assert part
        kind = "pieces" if loop.reach else "microbatches"
        maker = LoopMaker(Pieces(part, backend, traces), copy.ops[loop.op].origin, kind)
        maker.add_part()
        ops = maker.finish(list(part.results()))
        replacements = made.setdefault(part.block, {})
        replacements |= {op: [] for op in part.ops + part.after}
        replacements[part.ops[-1]] = ops + part.after
    for block, replacements in made.items():
        block.ops = [new for op in block.ops for new in replacements.get(op, [op])]
    return drop_dead_code(copy)


class LoopMaker:
    """Makes the scan over a part's pieces, with what prepares its operands and finishes its
    results. `trip` gives the number of the piece, and `kind` is what reports call those."""

    def __init__(self, pieces: Pieces, origin: Origin, kind: str) -> None:
        self.pieces, self.part, self.count = pieces, pieces.part, pieces.part.axis.count
        self.scan = new_scan(origin, self.count, pieces=kind)
        self.ports = PortMaker(self.scan)
        self.trip = partial(self.ports.layer, integers(range(self.count)))
        self.body = Scope(origin, self.scan.blocks[0].ops, self.trip)
        self.before, self.after = Scope(origin), Scope(origin)

    def add_part(self) -> None:
        """An operand that has a piece already is made in the loop, and does not enter it."""
        entered: dict[object, Value] = {}
        given: dict[Use, Value] = {}
        for use in self.part.operands():
            value, layout = use.value, self.part.layout(use, use.value)
            if value in self.pieces.of:
                continue
            if layout.cut_axes and (value, layout) not in entered:
                stack = self.before.call(Stacking.of(layout, self.count).stacked, value)
                entered[value, layout] = self.ports.layer(stack)
            if layout.cut_axes:
                given[use] = entered[value, layout]
            elif value.producer and not layout.partial:
                given[use] = self.ports.constant(value)
        for op in self.part.ops:
            self.pieces.add(op, self.body, given)

    def finish(self, results: Sequence[Value]) -> list[Op]:
        """All the operations, which give these values to their readers outside the loop."""
        names = Scope(self.scan.origin)
        for value in results:
            names.define(value, self._result(value))
        close_scan(self.scan)
        return [*self.before.ops, self.scan, *self.after.ops, *names.ops]

    def _result(self, value: Value) -> Value:
        assert value.producer
        before, body, after, ports = self.before, self.body, self.after, self.ports
        piece, layout = self.pieces.of[value], self.part.layout(value.producer, value)
        before.origin = body.origin = after.origin = value.producer.op.origin
        body.recomputed = False
        if layout.cut_axes:
            stacking = Stacking.of(layout, self.count)
            return after.call(
                partial(stacking.whole, value.shape[stacking.dim]), ports.stack(piece)
            )
        if not layout.partial:  # it is the same on each trip
            return after.call(lambda stack: stack[0], ports.stack(piece))
        piece = body.cast(piece, self.pieces.total_type(value, piece))
        total = ports.carry(before.zeros(piece))
        if is_float(piece) and not are_few(value, self.count):
            # As plain additions, so many terms could wait on their devices only in a wider type.
            always = Value(compat.ShapedArray((), np.bool_), np.True_)
            total.inputs[1] = body.add_to_slot(total.outputs[0], piece, always)
            return self.pieces.rounded(after, total.outputs[1], value)
        total.inputs[1] = body.call(lax.add, total.outputs[0], piece)
        return after.cast(total.outputs[1], value.dtype)
