"""Puts prices on memory, and adjusts them until the cheapest plan fits."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from shardprop.cost.memory import Memory
from shardprop.ir.graph import Graph, Op, Use
from shardprop.resharding.resharder import Resharder
from shardprop.schedule.build import Program, ShardedValue, schedule
from shardprop.schedule.combining import order
from shardprop.search.descent import Descent
from shardprop.search.penalty import standing_prices
from shardprop.search.problem import Problem, State
from shardprop.strategies.propagate import propagate
from shardprop.strategies.table import Strategy, StrategyTable
from shardprop.sums.count import is_maskable, partial_operands

_SPARE = 1.2  # without an explicit limit: the peak allowed, over that of the propagated plan
_SPARE_BYTES = 1 << 16
_FIRST_PRICE = 0.02  # the whole peak then costs this share of the step
_GROWTH = 4.0
_MOST_RISES = 9
_MOST_SOFT_RISES = 4
_HALVINGS = 3
_MOST_FILLS = 10


class Outcome(NamedTuple):
    state: State
    chosen: dict[Op, Strategy]
    repeated: list[Use]  # uses that move their operand again, to hold no copy meanwhile
    program: Program
    memory: Memory


class Prices(NamedTuple):
    """Seconds for each byte held: by a tensor, and across each node in program order."""

    of_tensors: dict[Use, float]
    at_nodes: dict[int, float]

    def scaled(self, factor: float) -> Prices:
        return Prices(
            {use: price * factor for use, price in self.of_tensors.items()},
            {node: price * factor for node, price in self.at_nodes.items()},
        )


_FREE = Prices({}, {})


def _reduces_at_once(graph: Graph, op: Op, strategy: Strategy) -> bool:
    """Whether the operation may start a partial sum, but takes none."""
    return all(
        factor.places and all(is_maskable(graph, use) for use in partial_operands(op, factor))
        for factor in strategy.summing
    )


class Optimiser:
    """Unless asked to `spend` spare memory, it tries to stay near the peak of the plan that
    propagation gives, which is much like `jax.jit`'s."""

    def __init__(
        self,
        graph: Graph,
        table: StrategyTable,
        resharder: Resharder,
        donated: Collection[int],
        spend: bool,
        tick: Callable[[], None],
    ) -> None:
        self.graph, self.resharder, self.donated, self.spend = graph, resharder, donated, spend
        self.propagated = propagate(graph, table, {}, partial(_reduces_at_once, graph))
        self.problem = Problem(graph, table, resharder, self.propagated)
        axes = tuple(axis for axis, size in resharder.sizes.items() if size > 1)
        self.descent = Descent(self.problem, axes, tick)
        self.position = {op: index for index, op in enumerate(graph.nodes)}
        self.thrift = standing_prices(graph, resharder.cluster, self.position, spend)
        self._charge(_FREE)
        self.fastest = self._evaluate(self.descent.from_scratch(), _FREE)

    def run(self, limit: float | None) -> Outcome:
        """The cheapest outcome under `limit`, or else the leanest that was found."""
        outcome, prices = self.fastest, _FREE
        if not self.spend and outcome.memory.peak > _SPARE_BYTES:
            program = schedule(self.graph, self.propagated, self.resharder, lambda *_: False)
            usual = _SPARE * Memory(program, self.donated, self.resharder.sizes).peak + _SPARE_BYTES
            leaner, asked = self._fit(outcome, _FREE, usual, _MOST_SOFT_RISES)
            if leaner.memory.peak <= usual:
                outcome, prices = leaner, asked
        return outcome if limit is None else self._fit(outcome, prices, limit, _MOST_RISES)[0]

    def _charge(self, prices: Prices) -> None:
        self.problem.charge([*self.thrift.items(), *prices.of_tensors.items()])

    def least_limit(self, leanest: Outcome) -> float:
        """A limit that `run` does meet, as near the leanest outcome as was found."""
        limit = leanest.memory.peak * 1.01
        while (peak := self.run(limit).memory.peak) > limit:
            limit = max(peak, limit * 1.05)
        return limit

    def _fit(
        self, outcome: Outcome, prices: Prices, limit: float, rises: int
    ) -> tuple[Outcome, Prices]:
        if outcome.memory.peak <= limit:
            return outcome, prices
        fastest = leanest = outcome
        self._charge(_FREE)
        step = _FIRST_PRICE * self.problem.cost(outcome.state) / outcome.memory.peak
        for _ in range(rises):
            over = outcome
            prices = self._raised(prices, outcome.memory, limit, step)
            self._charge(prices)
            state = self.descent.from_states([outcome.state, fastest.state], passes=1)
            outcome = self._evaluate(state, prices)
            leanest = min(leanest, outcome, key=lambda each: each.memory.peak)
            if outcome.memory.peak <= limit:
                return self._relax(outcome, over, prices, limit), prices
            step *= _GROWTH
        return leanest, prices

    def _relax(self, fitting: Outcome, over: Outcome, prices: Prices, limit: float) -> Outcome:
        """The last rise may have overshot: look for lower prices that still fit."""
        low, high = 1 / _GROWTH**2, 1.0
        for _ in range(_HALVINGS):
            middle = (low * high) ** 0.5
            self._charge(lower := prices.scaled(middle))
            state, _ = self.problem.solve(self.problem.among([fitting.state, over.state]))
            outcome = self._evaluate(state, lower)
            if outcome.memory.peak <= limit:
                fitting, high = outcome, middle
            else:
                over, low = outcome, middle
        return self._fill(fitting, over, prices.scaled(high), limit)

    def _fill(self, fitting: Outcome, over: Outcome, prices: Prices, limit: float) -> Outcome:
        """At one price, all savings of equal worth are taken or none. Take as many as fit."""
        self._charge(_FREE)
        for richer in self.fastest, over:
            for change in self.problem.savings(fitting.state, richer.state)[:_MOST_FILLS]:
                state = [
                    change.get(number, strategy) for number, strategy in enumerate(fitting.state)
                ]
                if (outcome := self._evaluate(state, prices)).memory.peak <= limit:
                    fitting = outcome
        if (
            fitting.repeated
            and (outcome := self._evaluate(fitting.state, _FREE)).memory.peak <= limit
        ):
            return outcome
        return fitting

    def _evaluate(self, state: State, prices: Prices) -> Outcome:
        chosen, repeated = self.problem.strategies(state), []
        places = sorted(prices.at_nodes)
        totals = np.cumsum([0.0] + [prices.at_nodes[place] for place in places])

        def repeats(use: Use, copy: ShardedValue, seconds: float) -> bool:
            if copy.read_by is None or not places:
                return False
            since, now = (bisect.bisect(places, self.position[op]) for op in (copy.read_by, use.op))
            if again := (totals[now] - totals[since]) * copy.bytes > seconds:
                repeated.append(use)
            return bool(again)

        program = schedule(self.graph, chosen, self.resharder, repeats)
        order(program, self.resharder.cluster)
        return Outcome(
            state, chosen, repeated, program, Memory(program, self.donated, self.resharder.sizes)
        )

    def _raised(self, prices: Prices, memory: Memory, limit: float, step: float) -> Prices:
        """Share out `step` among the moments over the limit, and charge what is held at them."""
        excess = np.maximum(memory.profile - limit, 0) ** 2
        shares = step * excess / excess.sum()
        totals = np.concatenate([[0], shares.cumsum()]).tolist()
        of_tensors, at_nodes = (
            defaultdict(float, prices.of_tensors),
            defaultdict(float, prices.at_nodes),
        )

        def charge(payer: Use, first: int, last: int) -> None:
            if (share := totals[last + 1] - totals[first]) > 0:
                of_tensors[payer] += share

        for buffer in memory.buffers:
            if (owner := buffer.copy.owner) and not buffer.copy.moved:
                charge(owner, buffer.first, buffer.last)
        # Moved copies are charged whether or not there is one now, or the next solve would only
        # trade one for another.
        for value, uses in self.graph.uses.items():
            spans = [memory.spans[use] for use in uses if use in memory.spans]
            for use in uses:
                charge(use, *memory.spans.get(use, (0, -1)))
            if spans and (holder := self.graph.holders.get(value)):
                charge(Use(holder, 0), min(spans)[0], max(last for _, last in spans))
        for op, share in zip(memory.ops, shares.tolist()):
            if share and op in self.position:
                at_nodes[self.position[op]] += share
        return Prices(of_tensors, at_nodes)
