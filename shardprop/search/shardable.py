"""Which of each node's factors the search may give a mesh axis, and in how many runs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from shardprop.ir.graph import Graph, Op, Role
from shardprop.strategies.classes import Dim, dim_classes
from shardprop.strategies.strategy import Strategy, StrategySpace
from shardprop.strategies.table import StrategyTable

Shardable = tuple[tuple[int, int], ...]  # (factor, runs)

# Both bound planning time. Computing so many elements takes far less than any launch, and a class
# of dimensions has rarely more than two strides, as that of a fused QKV and of a gated MLP.
_SMALL_CONSTANT = 1 << 14
_MOST_STRIDES = 2
# Of one node. A table grows as the square of it, and no operation in `benchmarks/` has more.
_MOST_FACTORS = 12


def shardable_factors(
    graph: Graph,
    table: StrategyTable,
    propagated: Mapping[Op, Strategy],
    refused: Mapping[Op, tuple[int, ...]],
    settled: Collection[Op],
) -> dict[Op, Shardable]:
    """A node with none keeps its pinned or replicated layout."""
    strides = _strides(graph, table, propagated)
    found: dict[Op, Shardable] = {}
    plain: dict[tuple[StrategySpace, tuple[int, ...]], Shardable] = {}
    for op in graph.nodes:
        space = table[op]
        key = space, refused[op]
        if key not in plain:
            plain[key] = tuple((i, 1) for i in range(len(space.factors)) if i not in refused[op])
        factors = () if op in settled or not space.axes else plain[key]
        strided = tuple(each for each in strides.get(op, ()) if each[0] not in refused[op])
        found[op] = factors + strided if factors else ()
    if crowded := [op for op, factors in found.items() if len(factors) > _MOST_FACTORS]:
        found |= _likeliest(graph, table, {op: found[op] for op in crowded})
    return found


def _likeliest(
    graph: Graph, table: StrategyTable, crowded: Mapping[Op, Shardable]
) -> dict[Op, Shardable]:
    """Of many factors, the largest, and then those whose dimensions run through most of the graph.
    Neighbouring nodes thus keep the same ones, which need the fewest reshards."""
    classes = dim_classes(graph, table)
    members = Counter(
        classes.find((value, dim)) for value in graph.uses for dim in range(len(value.shape))
    )
    seniority = {root: index for index, root in enumerate(members)}

    def rank(op: Op, index: int) -> tuple[float, int, int]:
        factor = table[op].factors[index]
        if not factor.places:  # it only lets a partial sum through
            return -math.inf, 0, 0
        tensor, dim, _ = factor.places[0]
        root = classes.of(op, factor)[0]
        return -op.tensors[tensor].shape[dim], -members[root], seniority.get(root, 0)

    return {
        op: tuple(sorted(sorted(factors, key=lambda f: rank(op, f[0]))[:_MOST_FACTORS]))
        for op, factors in crowded.items()
    }


def small_constants(graph: Graph, table: StrategyTable) -> set[Op]:
    """Operations that make small values from constants alone: every device can, at no cost."""
    found: set[Op] = set()
    for op in graph.nodes:
        steady = op.role in (None, Role.CONSTANT, Role.KEPT, Role.BARRIER)
        if (
            steady
            and not op.pins
            and all(v.producer is None or v.producer.op in found for v in op.inputs)
            and all(value.size <= _SMALL_CONSTANT for value in op.tensors)
            and not table[op].rule.flops
        ):
            found.add(op)
    return found


def _strides(
    graph: Graph, table: StrategyTable, propagated: Mapping[Op, Strategy]
) -> dict[Op, Shardable]:
    """Cuts in several runs, for each class of dimensions that a split or a flattening cuts so."""
    seeds: dict[tuple[Dim, int], None] = {}
    for op in graph.nodes:
        space = table[op]
        if op.name in ("join", "reshape"):
            claimed = {claim.factor for claim in propagated[op].claims}
            for index, factor in enumerate(space.factors):
                if index in claimed or op.name == "join":
                    seeds |= {
                        ((op.tensors[t], d), runs): None for t, d, runs in factor.places if runs > 1
                    }
    if not seeds:
        return {}
    classes, wanted = dim_classes(graph, table), dict[Dim, dict[int, None]]()
    for dim, runs in seeds:
        wanted.setdefault(classes.find(dim), {})[runs] = None
    sizes = {value.shape[dim] for value, dim in wanted}
    found: dict[Op, Shardable] = {}
    for op in graph.nodes:
        space = table[op]
        for index, factor in enumerate(space.factors):
            if factor.places and not (factor.ordered or factor.exchanges or factor.divides):
                tensor, last, _ = factor.places[-1]
                if space.shapes[tensor][last] in sizes:
                    counts = list(wanted.get(classes.find((op.tensors[tensor], last)), ()))
                    found[op] = found.get(op, ()) + tuple(
                        (index, n) for n in counts[:_MOST_STRIDES]
                    )
    return found
