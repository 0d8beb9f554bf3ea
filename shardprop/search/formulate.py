"""From a graph to the variables and edges of a `Problem`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set

from shardprop.ir.graph import Graph, Op, Use
from shardprop.resharding.resharder import Resharder
from shardprop.search.candidates import CostTables
from shardprop.search.layers import group_alike
from shardprop.search.problem import Edge, Problem, Variable
from shardprop.search.shardable import Shardable, shardable_factors, small_constants
from shardprop.strategies.strategy import Strategy
from shardprop.strategies.table import StrategyTable
from shardprop.sums.count import is_maskable
from shardprop.sums.permit import refused_factors

# Nodes. A smaller graph is solved as it is in about a second, so it need not risk grouping layers.
_GROUPED_FROM = 2500
# The weight of a reshard that would be nice to avoid, but is never made. It only breaks ties.
_LIKENESS = 1e-5
# A reshard costs the same anywhere along a chain of elementwise operations. This breaks the tie in
# favour of the place beside a product, where it can run in chunks.
_BESIDE_PRODUCT = 0.999

_Link = tuple[Use, Use, float]  # a tensor, the tensor that is resharded from it, and how often


def formulate(
    graph: Graph,
    table: StrategyTable,
    resharder: Resharder,
    propagated: Mapping[Op, Strategy],
    hidden: Set[Use],
    costs: CostTables | None = None,
) -> Problem:
    """`costs` are those of an earlier problem on the same mesh."""
    settled = small_constants(graph, table)
    refused = refused_factors(graph, table, resharder.cluster.backend, settled)
    shardable = shardable_factors(graph, table, propagated, refused, settled)
    links = [link for link in _links(graph) if _matters(link, shardable, table)]
    variable_of = dict(zip(graph.nodes, _groups(graph, table, shardable, links)))

    members: dict[int, list[Op]] = defaultdict(list)
    for op, variable in variable_of.items():
        members[variable].append(op)
    variables = []
    for ops in members.values():
        op, unsharded = ops[-1], table[ops[-1]].unsharded
        start = (
            propagated[op] if _is_open(propagated[op], shardable[op], refused[op]) else unsharded
        )
        variables.append(Variable(shardable[op], unsharded, start, sum([o.trips for o in ops])))

    weights: dict[Edge, float] = defaultdict(float)
    hidden_weights: dict[Edge, float] = defaultdict(float)
    edge_into: dict[Use, Edge] = {}
    unmaskable: set[Edge] = set()
    overlaps = resharder.cluster.backend.overlaps
    for source, target, weight in links:
        edge = Edge(variable_of[source.op], _index(source), variable_of[target.op], _index(target))
        if overlaps and "dot_general" in (source.op.name, target.op.name):
            weight *= _BESIDE_PRODUCT
        weights[edge] += weight
        if target in hidden:
            hidden_weights[edge] += weight
        if target.index < len(target.op.inputs):
            edge_into[target] = edge
            factors = table[target.op].factors
            takes_sums = any(target.index in factors[i].partial for i, _ in shardable[target.op])
            if takes_sums and not is_maskable(graph, target):
                unmaskable.add(edge)
    costs = costs or CostTables(resharder, _thin_sizes(graph, resharder))
    return Problem(variables, variable_of, weights, hidden_weights, edge_into, unmaskable, costs)


def _is_open(strategy: Strategy, shardable: Shardable, refused: Sequence[int]) -> bool:
    """A strategy that was carried over from another graph may put a sum off, which this forbids."""
    return bool(shardable) and not any(claim.factor in refused for claim in strategy.claims)


def _groups(
    graph: Graph, table: StrategyTable, shardable: Mapping[Op, Shardable], links: Sequence[_Link]
) -> Sequence[int]:
    """Each node's variable. They are numbered in the order in which they first appear."""
    if len(graph.nodes) < _GROUPED_FROM:
        return range(len(graph.nodes))
    position = graph.position
    kinds = [(table[op], shardable[op], _unnumbered_path(op)) for op in graph.nodes]
    edges = [(position[a.op], _index(a), position[b.op], _index(b)) for a, b, _ in links]
    return group_alike(kinds, edges)


def _index(use: Use) -> int:
    """A stack's layers all have one layout, so the first stands for each."""
    is_operand = use.index < len(use.op.inputs)
    if use.op.name == ("stack_layers" if is_operand else "unstack_layers"):
        return 0 if is_operand else 1
    return use.index


def _links(graph: Graph) -> Iterator[_Link]:
    """A value goes from its producer to its holder, if it has one, and then to each reader."""
    for value, uses in graph.uses.items():
        if (source := value.producer) is None:
            continue
        if holder := graph.holders.get(value):
            yield source, Use(holder, 0), value.trips
            source = Use(holder, 1)
        for before, use in zip([None, *uses], uses):
            if not (before and before.op is use.op and use.op.name in ("mul", "add")):  # as x * x
                yield source, use, value.trips
    for argument, result in graph.alike:
        yield Use(result, 0), Use(argument, len(argument.inputs)), _LIKENESS


def _matters(link: _Link, shardable: Mapping[Op, object], table: StrategyTable) -> bool:
    """Not if the value is always replicated: every other layout is then a local slice away."""
    (op, index), _, _ = link
    layout = table[op].base[index]
    return bool(shardable[op] or op.pins or any(layout.dims) or layout.partial)


def _unnumbered_path(op: Op) -> str:
    """An argument's path without its layer's number."""
    return re.sub(r"\d+", "", op.outputs[0].name) if op.outputs and op.outputs[0].name else ""


def _thin_sizes(graph: Graph, resharder: Resharder) -> set[int]:
    """The sizes that the user has spread over more devices than they can fill."""
    return {
        size
        for op in graph.nodes
        for pin, value in zip(op.pins, op.tensors)
        for size, cuts in zip(value.shape, pin.layout.dims)
        if size < resharder.sizes.count(cut.axis for cut in cuts)
    }
