"""The cost of a graph's strategies, as tables on variables, and the solves that lower it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardprop.ir.graph import Graph, Op, Use
from shardprop.resharding.resharder import Resharder
from shardprop.search.candidates import Candidates, CostTables, Neighbourhood
from shardprop.search.eliminate import Eliminator
from shardprop.search.layers import group_alike
from shardprop.search.shardable import offers, small_constants
from shardprop.strategies.table import Strategy, StrategyTable
from shardprop.sums.count import is_maskable
from shardprop.sums.permit import refused_factors

_GROUPED_FROM = 2500  # nodes; a smaller graph is quick to solve as it is
_LIKENESS = 1e-5  # the weight of a move that would be nice to avoid, but is never made

State = list[Strategy]  # by variable
# Seconds for each byte: of a result as it is made, or of an operand if it has to be moved.
Prices = Iterable[tuple[Use, float]]


class Edge(NamedTuple):
    """A value that goes from one variable's tensor to another's."""

    source: int
    result: int
    target: int
    operand: int


class Problem:
    def __init__(
        self,
        graph: Graph,
        table: StrategyTable,
        resharder: Resharder,
        propagated: Mapping[Op, Strategy],
    ) -> None:
        settled = small_constants(graph, table)
        refused = refused_factors(graph, table, resharder.cluster.backend, settled)
        offered = offers(graph, table, propagated, refused, settled)
        links = [link for link in _links(graph) if _matters(link, offered, table)]
        groups: Sequence[int] = range(len(graph.nodes))
        if len(graph.nodes) >= _GROUPED_FROM:
            number = {op: index for index, op in enumerate(graph.nodes)}
            kinds = [(table.of[op], offered[op], _role(op)) for op in graph.nodes]
            groups = group_alike(
                kinds, [(number[a.op], a.index, number[b.op], b.index) for a, b, _ in links]
            )
        self.variable = dict(zip(graph.nodes, groups))
        typical = dict(zip(groups, graph.nodes))  # one node of each variable
        ops = [typical[variable] for variable in range(len(typical))]
        self.offers = [offered[op] for op in ops]
        self.unsharded: State = [table.of[op].unsharded for op in ops]
        self.propagated: State = [
            propagated[op] if offered[op] else table.of[op].unsharded for op in ops
        ]
        self.trips = [0.0] * len(ops)
        for op in graph.nodes:
            self.trips[self.variable[op]] += op.trips
        self.weights: dict[Edge, float] = defaultdict(float)
        self._edge_into: dict[Use, Edge] = {}
        self._unmaskable: set[Edge] = set()  # where only a partial sum may give a partial sum
        for source, target, weight in links:
            edge = Edge(
                self.variable[source.op], source.index, self.variable[target.op], target.index
            )
            self.weights[edge] += weight
            if target.index < len(target.op.inputs):
                self._edge_into[target] = edge
                takes_sums = any(
                    target.index in table.of[target.op].factors[factor].partial
                    for factor, _ in offered[target.op]
                )
                if takes_sums and not is_maskable(graph, target):
                    self._unmaskable.add(edge)
        self.menus = CostTables(resharder, _thin_sizes(graph, resharder))
        scopes: list[tuple[int, ...]] = [(variable,) for variable in range(len(ops))]
        scopes += [tuple(dict.fromkeys(self._scope(edge))) for edge in self.weights]
        self._eliminator = Eliminator(scopes, [len(offer) + 1 for offer in self.offers])
        self._on_results: dict[tuple[int, int], float] = {}
        self._on_edges: dict[Edge, float] = {}

    def _scope(self, edge: Edge) -> tuple[int, ...]:
        """The ends that have a strategy. A node with none must not tie its neighbours together."""
        ends = edge.source, edge.target
        return tuple(end for end in ends if self.offers[end]) or ends[:1]

    def charge(self, prices: Prices) -> None:
        """Put these prices on memory, in place of any others."""
        self._on_results, self._on_edges = defaultdict(float), defaultdict(float)
        for use, price in prices:
            if use.index >= len(use.op.inputs):
                self._on_results[self.variable[use.op], use.index] += price
            elif use in self._edge_into:
                self._on_edges[self._edge_into[use]] += price

    def strategies(self, state: State) -> dict[Op, Strategy]:
        return {op: state[variable] for op, variable in self.variable.items()}

    def around(self, state: State, move: Neighbourhood) -> list[Candidates]:
        around, only = self.menus.around, self.menus.of
        return [
            around(c, offer, move) if offer else only(c) for c, offer in zip(state, self.offers)
        ]

    def among(self, states: Sequence[State]) -> list[Candidates]:
        return [self.menus.of(*dict.fromkeys(strategies)) for strategies in zip(*states)]

    def work(self, move: Neighbourhood) -> int:
        """Roughly the table entries that a move would have to fill, without making its menus."""
        sizes = [(len(offer) + 1) ** len(move.axes) for offer in self.offers]
        pairs = sum(sizes[edge.source] * sizes[edge.target] for edge in self.weights)
        return pairs + sum(self._eliminator.work(sizes)) // 100

    def solve(self, menus: Sequence[Candidates]) -> tuple[State, float]:
        """The cheapest state that takes a strategy from each menu, and its cost."""
        tables, scopes = self.tables(menus)
        values = self._eliminator.solve(tables, [len(menu.strategies) for menu in menus])
        if (cost := _total(tables, scopes, values)) == math.inf:  # HiGHS gave up, and rounded
            values = [menu.current for menu in menus]
            cost = _total(tables, scopes, values)
        return [menu.strategies[value] for menu, value in zip(menus, values)], cost

    def cost(self, state: State) -> float:
        return math.fsum(table.item() for table in self.tables(self.among([state]))[0])

    def savings(self, state: State, other: State) -> list[dict[int, Strategy]]:
        """The independent changes from one state toward another that save time, best first."""
        near: dict[int, list[int]] = {
            v: [] for v, pair in enumerate(zip(state, other)) if pair[0] is not pair[1]
        }
        tables, scopes = self.tables(self.among([state, other]))
        gains = dict.fromkeys(near, 0.0)
        for table, scope in zip(tables, scopes):
            if changed := [variable for variable in scope if variable in near]:
                gains[changed[0]] += table.flat[0] - table.flat[-1]
                near[changed[0]].append(changed[-1])
                near[changed[-1]].append(changed[0])
        found = []
        while near:
            members = [next(iter(near))]
            for member in members:
                members += near.pop(member, ())
            change = {member: other[member] for member in members}
            found.append((math.fsum(gains[member] for member in change), change))
        return [change for gain, change in sorted(found, key=lambda pair: -pair[0]) if gain > 0]

    def tables(self, menus: Sequence[Candidates]) -> tuple[list[np.ndarray], list[tuple[int, ...]]]:
        """The cost tables, and the one or two variables of each."""
        tables = [
            m.seconds if trips == 1 else m.seconds * trips for m, trips in zip(menus, self.trips)
        ]
        scopes: list[tuple[int, ...]] = [(variable,) for variable in range(len(menus))]
        for (variable, tensor), price in self._on_results.items():
            tables[variable] = tables[variable] + price * menus[variable].columns[tensor].bytes
        offers, table_for, prices = self.offers, self.menus.table, self._on_edges
        for edge, weight in self.weights.items():
            source, result, target, operand = edge
            wanted = menus[target].columns[operand]
            made = menus[source].columns[result]
            moves = table_for(made, wanted)
            table = moves if weight == 1 else moves * weight
            if edge in prices:
                table = table + (moves > 0) * (prices[edge] * wanted.bytes)
            if edge in self._unmaskable:
                table = table + self.menus.masks(made, wanted)
            if source == target or not offers[target]:
                table = table.diagonal() if source == target else table[:, 0]
                scopes.append((source,))
            elif not offers[source]:
                table = table[0]
                scopes.append((target,))
            else:
                scopes.append((source, target))
            tables.append(table)
        return tables, scopes


def _total(
    tables: Sequence[np.ndarray], scopes: Sequence[tuple[int, ...]], values: Sequence[int]
) -> float:
    return math.fsum(
        [
            t[values[s[0]]] if len(s) == 1 else t[values[s[0]], values[s[1]]]
            for t, s in zip(tables, scopes)
        ]
    )


def _links(graph: Graph) -> Iterator[tuple[Use, Use, float]]:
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


def _matters(
    link: tuple[Use, Use, float], offered: Mapping[Op, object], table: StrategyTable
) -> bool:
    """Not if the value is always replicated: every other layout is then a local slice away."""
    (op, index), _, _ = link
    layout = table.of[op].base[index]
    return bool(offered[op] or op.pins or any(layout.dims) or layout.partial)


def _role(op: Op) -> str:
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
