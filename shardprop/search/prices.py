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
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardprop.cost.memory import Memory
from shardprop.ir.graph import Graph, Op, Use, Value
from shardprop.resharding.resharder import Resharder
from shardprop.sharding.layout import Layout
from shardprop.strategies.decisions import Decisions


class MemoryPrices(NamedTuple):
    """Seconds for each byte held: by a tensor, and across the node at each position."""

    of_tensors: dict[Use, float]
    at_nodes: dict[int, float]

    def scaled(self, factor: float) -> MemoryPrices:
        return MemoryPrices(
            {use: price * factor for use, price in self.of_tensors.items()},
            {node: price * factor for node, price in self.at_nodes.items()},
        )

    def and_throughout(self, price: float, graph: Graph) -> MemoryPrices:
        """With `price` more, spread evenly across the nodes."""
        if not price:
            return self
        count = len(graph.nodes)
        at_nodes = {node: self.at_nodes.get(node, 0) + price / count for node in range(count)}
        return self._replace(at_nodes=at_nodes)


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
    read_during: dict[Value, tuple[int, int]] = {}  # for values with a holder
    for op, (first, last) in memory.spans.items():
        for use in graph.operands.get(op, ()):
            charge(use, first, last)
            if (value := use.op.inputs[use.index]) in graph.holders:
                read_during[value] = read_during.get(value, (first, last))[0], last
    for value, span in read_during.items():
        charge(Use(graph.holders[value], 0), *span)
    for node, share in zip(memory.ops, shares.tolist()):
        if share and node in graph.position:
            at_nodes[graph.position[node]] += share
    return MemoryPrices(of_tensors, at_nodes)


def repeated_reshards(
    prices: MemoryPrices,
    graph: Graph,
    decisions: Decisions,
    resharder: Resharder,
    shares: Mapping[Use, float],
) -> frozenset[Use]:
    """The operands that cost less to reshard again than to hold since their last reader. Those that
    would be hidden cost only their `shares`."""
    if not prices.at_nodes:
        return frozenset()
    priced = sorted(prices.at_nodes)
    totals = list(itertools.accumulate((prices.at_nodes[at] for at in priced), initial=0.0))

    def total_until(op: Op) -> float:
        return totals[bisect.bisect(priced, graph.position[op])]

    repeated = []
    for value, holder in graph.holders.items():
        kept = Use(holder, 0)
        readers: dict[Layout, list[Op]] = defaultdict(list)  # so far, in each layout
        for use in graph.uses[value]:
            if decisions.bytes(use) <= decisions.bytes(kept) or not _is_operand(graph, use):
                continue
            layout = decisions.layout(use)
            earlier = next((op for op in reversed(readers[layout]) if op is not use.op), None)
            readers[layout].append(use.op)
            if earlier and _can_be_fenced(graph, use):
                holding = (total_until(use.op) - total_until(earlier)) * decisions.bytes(use)
                again = resharder.seconds(
                    value.shape, value.itemsize, decisions.layout(kept), layout
                )
                if holding > again * value.trips * shares.get(use, 1):
                    repeated.append(use)
    return frozenset(repeated)


def _is_operand(graph: Graph, use: Use) -> bool:
    """Of an operation or a region, and not a block's result."""
    return use in graph.operands.get(graph.regions.get(use.op, use.op), ())


def _can_be_fenced(graph: Graph, use: Use) -> bool:
    """A repeat waits for another of its reader's operands, so there must be one."""
    reader = graph.regions.get(use.op, use.op)
    return len([value for value in reader.inputs if value.producer]) > 1
