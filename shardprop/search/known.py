"""One plan's strategies, as a first guess for other graphs rewritten from the same one."""

from __future__ import annotations

from collections.abc import Mapping

from shardprop.ir.graph import Graph, Op, kin
from shardprop.sharding.layout import axes_of
from shardprop.strategies.propagate import Allowed, propagate
from shardprop.strategies.strategy import Claim, Strategy, in_order
from shardprop.strategies.table import StrategyTable


class Known:
    def __init__(self, graph: Graph, strategies: Mapping[Op, Strategy]) -> None:
        self._graph = graph  # which keeps the origins alive
        self._arguments = [strategies[port] for port in graph.arguments]
        self._strategies = {kin(op): strategies[op] for op in reversed(graph.ops) if not op.role}

    def strategy(self, op: Op) -> Strategy | None:
        """That of its kin, whose shapes may differ."""
        return None if op.role else self._strategies.get(kin(op))

    def shards(self, op: Op, tensor: int, dim: int) -> int:
        """How many devices share a dimension."""
        found = self.strategy(op)
        return found.space.sizes.count(axes_of(found.layouts[tensor].dims[dim])) if found else 1

    def carried(self, graph: Graph, table: StrategyTable, allowed: Allowed) -> dict[Op, Strategy]:
        """A strategy for every node. Ports and new operations get theirs by propagation."""
        olds = {op: self.strategy(op) for op in graph.ops} | dict(
            zip(graph.arguments, self._arguments)
        )
        found = {op: new for op, old in olds.items() if old and (new := _like(old, table, op))}
        layouts = {
            value: layout._replace(partial=())
            for op, strategy in found.items()
            for value, layout in zip(op.outputs, strategy.layouts[len(op.inputs) :])
        }
        return propagate(graph, table, layouts, allowed, by_size=True) | found


def _like(old: Strategy, table: StrategyTable, op: Op) -> Strategy | None:
    space, labels = table[op], old.space.labels
    if space is old.space:
        return old
    if any(labels[claim.factor] not in space.labels for claim in old.claims):
        return None
    claims = [
        Claim(space.labels.index(labels[factor]), runs, axis) for factor, runs, axis in old.claims
    ]
    return space.get(in_order(tuple(claims)))
