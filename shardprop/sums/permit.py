"""Before the search: the factors with partial operands that a plan may use."""

from __future__ import annotations

from collections.abc import Collection

from shardprop.hardware.backend import Backend
from shardprop.ir.constants import is_zero
from shardprop.ir.graph import Graph, Op, Role, is_float
from shardprop.rules.vocabulary import Factor, Terms
from shardprop.strategies.strategy import StrategySpace
from shardprop.strategies.table import StrategyTable
from shardprop.sums.count import Count, Factors, leading_to, partial_operands, pinned_partial
from shardprop.sums.widths import is_small


def refused_factors(
    graph: Graph, table: StrategyTable, backend: Backend, replicated: Collection[Op]
) -> dict[Op, tuple[int, ...]]:
    """The indices of the factors that each node must not shard, because they need a partial
    operand that cannot be one, or would put a sum off unsafely. `replicated` nodes shard none."""
    kinds = dict.fromkeys(table.values())
    summing = {space: [f for f in space.factors if f.partial] for space in kinds}
    holders = set(graph.holders.values())
    factors = {
        op: found
        for op in graph.nodes
        if (found := summing[table[op]]) and op not in replicated and op not in holders
    }
    count = Count(graph, _worthwhile(graph, factors), backend, final=False).run()
    for value, holder in graph.holders.items():
        if value in count.sums:
            count.safe[holder] = summing[table[holder]]
    return {op: _others(table[op], count.safe.get(op, ())) for op in graph.nodes}


def _others(space: StrategySpace, safe: Collection[Factor]) -> tuple[int, ...]:
    return tuple([i for i, f in enumerate(space.factors) if f.partial and f not in safe])


def _worthwhile(graph: Graph, factors: Factors) -> Factors:
    """Without the factors that would round the terms of floats to no purpose.

    Adding terms saves bytes if they are large. Small reductions share a launch anyway, so adding
    those saves something only if a loop would repeat them. Scaling saves nothing by itself.
    """
    adding = [op for op in factors if any(f.terms is Terms.ADDED for f in factors[op])]
    large = [op.outputs[0] for op in adding if not all(map(is_small, op.inputs))]
    repeated = [op.outputs[0] for op in factors if op.role in (Role.CARRY, Role.STACKED)]
    taken, _ = pinned_partial(graph)
    saving = leading_to([*large, *repeated, *taken], factors)
    additions = [op.outputs[0] for op in adding if op.outputs[0] in saving]
    useful = leading_to([*additions, *taken], factors)

    def is_worthwhile(op: Op, factor: Factor) -> bool:
        if factor.terms is Terms.MOVED or not is_float(op.outputs[0]):
            return True
        if factor.places and all(is_zero(use.value) for use in partial_operands(op, factor)):
            return True  # it only starts a sum
        return factor.terms is not Terms.OTHER and op.outputs[0] in useful

    return {op: [f for f in each if is_worthwhile(op, f)] for op, each in factors.items()}
