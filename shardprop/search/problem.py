"""The solver's objective: a table of seconds for each node, and one for each value between two.

    x @ w: [m: a] 4 us          reshard   to [m: a]   to [n: a]         tanh: [m: a] 1 us
           [k: a] 4 us          [m: a]        0          12 us                [n: a] 1 us
                                [k: a]      14 us        14 us

Their sum follows `evaluate`'s time, as far as pairs of nodes can tell it, and can be minimised
exactly. What it finds is only a proposal.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from shardprop.ir.graph import Op, Use
from shardprop.resharding.resharder import Resharder
from shardprop.search.candidates import Candidates, CostTables, Neighbourhood
from shardprop.search.eliminate import Eliminator, Scope
from shardprop.search.penalty import BytePrices
from shardprop.search.shardable import Shardable
from shardprop.sharding.layout import Sizes
from shardprop.strategies.strategy import Strategy

State = list[Strategy]  # by variable


class Variable(NamedTuple):
    """One node, or the like nodes of repeated layers, which then share a strategy."""

    shardable: Shardable
    unsharded: Strategy
    propagated: Strategy
    trips: float  # of all its nodes


class Edge(NamedTuple):
    """A value that goes from one variable's tensor to another's."""

    source: int
    result: int
    target: int
    operand: int


@dataclass(eq=False)
class Problem:
    """Attributes:
    weights: how often a reshard along each edge would run.
    hidden: how many of those could run beside kernels. Each is charged `hidden_share` of its time.
    edge_into: the edge by which each operand arrives.
    unmaskable: the edges along which only a partial sum may become a partial sum.
    """

    variables: Sequence[Variable]
    variable_of: Mapping[Op, int]
    weights: Mapping[Edge, float]
    hidden: Mapping[Edge, float]
    edge_into: Mapping[Use, Edge]
    unmaskable: Set[Edge]
    costs: CostTables
    hidden_share: float = 1.0
    _result_prices: dict[tuple[int, int], float] = field(default_factory=dict)
    _edge_prices: dict[Edge, float] = field(default_factory=dict)
    _solver_work: int = 0

    def __post_init__(self) -> None:
        self._spent_before = self.costs.spent  # on other problems

    @property
    def spent(self) -> float:
        """The work of all solves so far. It is counted, in units of about a microsecond."""
        return self.costs.spent - self._spent_before + self._solver_work / 500

    @property
    def unsharded(self) -> State:
        return [each.unsharded for each in self.variables]

    @property
    def propagated(self) -> State:
        return [each.propagated for each in self.variables]

    def strategies(self, state: State) -> dict[Op, Strategy]:
        return {op: state[variable] for op, variable in self.variable_of.items()}

    def on(self, sizes: Sizes) -> Problem:
        """The same problem on a finer mesh, with no prices on memory."""
        coarser = self.costs
        costs = CostTables(Resharder(coarser.resharder.cluster.on(sizes)), coarser.thin)
        costs.assume(coarser.shares)
        finer = cache(lambda space: space.on(sizes))
        variables = []
        for each in self.variables:
            space = finer(each.unsharded.space)
            variables.append(
                each._replace(unsharded=space.unsharded, propagated=space.like(each.propagated))
            )
        links = self.weights, self.hidden, self.edge_into, self.unmaskable
        problem = Problem(variables, self.variable_of, *links, costs, self.hidden_share)
        problem.scopes, problem._eliminator = self.scopes, self._eliminator
        return problem

    def like(self, coarser: State) -> State:
        """The state that is the same as one on a coarser mesh."""
        return [each.unsharded.space.like(old) for each, old in zip(self.variables, coarser)]

    def charge(self, *all_prices: BytePrices) -> None:
        """Put these prices on memory, in place of any others."""
        self._result_prices = defaultdict(float)
        self._edge_prices = defaultdict(float)
        for prices in all_prices:
            for use, price in prices.items():
                if use.index >= len(use.op.inputs):
                    self._result_prices[self.variable_of[use.op], use.index] += price
                elif use in self.edge_into:
                    self._edge_prices[self.edge_into[use]] += price

    def around(self, state: State, neighbourhood: Neighbourhood) -> list[Candidates]:
        around, only = self.costs.around, self.costs.of
        return [
            around(strategy, each.shardable, neighbourhood) if each.shardable else only(strategy)
            for strategy, each in zip(state, self.variables)
        ]

    def among(self, states: Sequence[State]) -> list[Candidates]:
        """Each variable may take its strategy from any of these states."""
        return [self.costs.of(*dict.fromkeys(strategies)) for strategies in zip(*states)]

    def entries(self, neighbourhood: Neighbourhood) -> int:
        """Roughly the table entries that a solve would fill, without making its candidates. NumPy
        fills those of elimination, about a hundred times as fast as Python does the others."""
        sizes = [(len(each.shardable) + 1) ** len(neighbourhood.axes) for each in self.variables]
        pairs = sum(sizes[edge.source] * sizes[edge.target] for edge in self.weights)
        return pairs + sum(self._eliminator.work(sizes)) // 100

    def solve(self, candidates: Sequence[Candidates]) -> tuple[State, float]:
        """The cheapest state that these candidates allow, and its cost."""
        tables = self.tables(candidates)
        current = [each.current for each in candidates]
        sizes = [len(each.strategies) for each in candidates]
        picks, core = self._eliminator.solve(tables, sizes, current)
        self._solver_work += core.work
        cost = _total(tables, self.scopes, picks)
        if not core.proven or cost == math.inf:
            before = _total(tables, self.scopes, current)
            if before <= cost:
                picks, cost = current, before
        return [each.strategies[pick] for each, pick in zip(candidates, picks)], cost

    def cost(self, state: State) -> float:
        return math.fsum(table.item() for table in self.tables(self.among([state])))

    def savings(self, state: State, other: State) -> list[dict[int, Strategy]]:
        """The independent changes from one state toward another that save time, best first. Each
        is a connected set of the variables on which the two differ."""
        near: dict[int, list[int]] = {v: [] for v in range(len(state)) if state[v] is not other[v]}
        gains = dict.fromkeys(near, 0.0)
        for table, scope in zip(self.tables(self.among([state, other])), self.scopes):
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

    @cached_property
    def scopes(self) -> list[Scope]:
        """The variables of each table: each variable alone, and then each edge's. An end that has
        no choice is left out, so that it does not bind its neighbours together."""
        scopes: list[Scope] = [(variable,) for variable in range(len(self.variables))]
        for edge in self.weights:
            ends = dict.fromkeys([edge.source, edge.target])
            free = tuple(end for end in ends if self.variables[end].shardable)
            scopes.append(free or (edge.source,))
        return scopes

    def tables(self, candidates: Sequence[Candidates]) -> list[np.ndarray]:
        """The cost table of each scope."""
        tables = [
            each.seconds if variable.trips == 1 else each.seconds * variable.trips
            for each, variable in zip(candidates, self.variables)
        ]
        for (index, tensor), price in self._result_prices.items():
            tables[index] = tables[index] + price * candidates[index].columns[tensor].bytes
        costs, prices = self.costs, self._edge_prices
        for (edge, weight), scope in zip(self.weights.items(), self.scopes[len(tables) :]):
            source, result, target, operand = edge
            made = candidates[source].columns[result]
            wanted = candidates[target].columns[operand]
            seconds = costs.table(made, wanted)
            table = seconds if weight == 1 else seconds * weight
            if hidden := self.hidden.get(edge):
                bucketed = costs.table(made, wanted, bucketed=True)
                copies = np.minimum(costs.copies(made, wanted), bucketed)
                felt = copies + (bucketed - copies) * self.hidden_share
                table = seconds * (weight - hidden) + felt * hidden
            if edge in prices:
                table = np.where(seconds > 0, table + prices[edge] * wanted.bytes, table)
            if edge in self.unmaskable:
                table = table + costs.masks(made, wanted)
            if source == target:
                table = table.diagonal()
            elif len(scope) == 1:
                table = table[:, 0] if scope[0] == source else table[0]
            tables.append(table)
        return tables

    @cached_property
    def _eliminator(self) -> Eliminator:
        return Eliminator.of(self.scopes, [len(each.shardable) + 1 for each in self.variables])


def _total(tables: Sequence[np.ndarray], scopes: Sequence[Scope], picks: Sequence[int]) -> float:
    entries = [
        table[picks[scope[0]]] if len(scope) == 1 else table[picks[scope[0]], picks[scope[1]]]
        for table, scope in zip(tables, scopes)
    ]
    return math.fsum(entries)
