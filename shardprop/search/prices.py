"""Prices on memory, which make the solver avoid the moments that are over a limit.

The solver cannot see a peak, which depends on every node at once. So each moment over the limit
gets a price for a byte held then, and each tensor pays for the moments that it lives through. This
is a Lagrangian relaxation. If moments 5 and 9 cost 1 and 3, a value held from 4 to 6 pays 1 a byte,
and one held from 4 to 10 pays 4.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from shardprop.cost.memory import Memory
from shardprop.ir.graph import Graph, Op, Use, Value
from shardprop.resharding.resharder import Resharder
from shardprop.sharding.layout import Layout
from shardprop.strategies.decisions import Decisions, source_of


class MemoryPrices(NamedTuple):
    """Seconds for each byte held: by a tensor, and across the node at each position."""

    of_tensors: dict[Use, float]
    at_nodes: dict[int, float]

    def scaled(self, factor: float) -> MemoryPrices:
        return MemoryPrices(
            {use: price * factor for use, price in self.of_tensors.items()},
            {node: price * factor for node, price in self.at_nodes.items()},
        )


FREE = MemoryPrices({}, {})


def raised(
    prices: MemoryPrices, graph: Graph, memory: Memory, limit: float, rise: float
) -> MemoryPrices:
    """Share out `rise` among the moments over the limit, the highest getting most."""
    excess = np.maximum(memory.profile - limit, 0) ** 2
    shares = rise * excess / excess.sum()
    totals = np.concatenate([[0], shares.cumsum()]).tolist()
    of_tensors = defaultdict(float, prices.of_tensors)
    at_nodes = defaultdict(float, prices.at_nodes)

    def charge(payer: Use, first: int, last: int) -> None:
        if (share := totals[last + 1] - totals[first]) > 0:
            of_tensors[payer] += share

    for buffer in memory.buffers:
        if buffer.contents.owner and not buffer.contents.resharded:
            charge(buffer.contents.owner, buffer.first, buffer.last)
    # An operand is charged whether or not it is resharded now, or the next solve would only trade
    # one reshard for another.
    for value, uses in graph.uses.items():
        spans = {use: memory.spans[use] for use in uses if use in memory.spans}
        for use, span in spans.items():
            charge(use, *span)
        if spans and (holder := graph.holders.get(value)):
            firsts, lasts = zip(*spans.values())
            charge(Use(holder, 0), min(firsts), max(lasts))
    for op, share in zip(memory.ops, shares.tolist()):
        if share and op in graph.position:
            at_nodes[graph.position[op]] += share
    return MemoryPrices(of_tensors, at_nodes)


def repeated_reshards(
    prices: MemoryPrices, graph: Graph, decisions: Decisions, resharder: Resharder
) -> frozenset[Use]:
    """The operands that cost less to reshard again than to hold since their last reader."""
    if not prices.at_nodes:
        return frozenset()
    priced = sorted(prices.at_nodes)
    totals = list(itertools.accumulate((prices.at_nodes[at] for at in priced), initial=0.0))

    def total_until(op: Op) -> float:
        return totals[bisect.bisect(priced, graph.position[op])]

    def is_worth_repeating(use: Use, earlier: Op) -> bool:
        value = use.value
        source = source_of(graph, value)
        if source is None or decisions.bytes(use) <= decisions.bytes(source):
            return False
        layouts = decisions.layout(source), decisions.layout(use)
        again = resharder.seconds(value.shape, value.itemsize, *layouts) * value.trips
        return (total_until(use.op) - total_until(earlier)) * decisions.bytes(use) > again

    repeated = []
    latest_reader: dict[tuple[Value, Layout], Op] = {}
    for block in graph.body.blocks():
        for op in block.ops:
            if len(op.inputs) == 1 and op.inputs[0] not in graph.holders:
                continue
            reads = {use: (use.value, decisions.layout(use)) for use in op.operands()}
            # A repeat is fenced with another operand, so it needs one.
            if sum(1 for value in op.inputs if value.producer) > 1:
                repeated += [
                    use
                    for use, read in reads.items()
                    if read in latest_reader and is_worth_repeating(use, latest_reader[read])
                ]
            latest_reader |= {read: use.op for use, read in reads.items()}
    return frozenset(repeated)
