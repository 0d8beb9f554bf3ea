"""Descent to a cheap state: one exact solve after another, each placing some axes anew."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from shardprop.search.candidates import Neighbourhood
from shardprop.search.problem import Problem, State
from shardprop.sharding.layout import Axes

# These bound planning time, and were set on the workloads in `benchmarks/`.
_MOST_JOINT_WORK = 60_000  # table entries; below it, all axes are solved at once, which is exact
_MOST_PROBE_WORK = 20_000
_MOST_PASSES = 4
_GAIN = 1e-4  # a smaller relative gain is not worth another pass
# The work that one descent may begin solves with, as `Problem.spent` counts it. The first is about
# three seconds; the second keeps the largest models of `benchmarks/` well inside it.
_MOST_WORK = 3e6
_MOST_WORK_EACH = 3000  # more, for each variable


@dataclass
class Descent:
    problem: Problem
    axes: Axes
    tick: Callable[[], None]  # called before each solve

    @cached_property
    def exact(self) -> bool:
        """Whether one solve can place all axes."""
        return (
            len(self.axes) == 1
            or self.problem.entries(Neighbourhood(self.axes)) <= _MOST_JOINT_WORK
        )

    @property
    def singles(self) -> list[Neighbourhood]:
        return [Neighbourhood((axis,)) for axis in self.axes]

    @property
    def pairs(self) -> list[Neighbourhood]:
        return [Neighbourhood(pair, together=True) for pair in itertools.combinations(self.axes, 2)]

    @property
    def budget(self) -> float:
        return _MOST_WORK + _MOST_WORK_EACH * len(self.problem.variables)

    @property
    def is_tight(self) -> bool:
        """After `sketch`: whether `from_sketch`, which is worth about ten, may use up the
        budget."""
        return not self.exact and 10 * self.problem.spent > self.budget

    def sketch(self) -> State:
        """One sweep, which places every axis whatever the budget. An exact solve needs none."""
        if self.exact:
            return self.problem.propagated
        return self._sweep(self.problem.propagated, self.singles)

    def from_sketch(self, sketch: State) -> State:
        """Sweeps stop in local optima, so they start from several places and then combine. Half
        of the budget is for that."""
        if self.exact:
            return self.from_states([sketch])
        problem, singles, starts = self.problem, self.singles, [sketch]
        for first in range(len(singles)):
            if problem.spent > self.budget / 2:
                break
            starts.append(self._sweep(problem.unsharded, singles[first:] + singles[:first]))
        return self.from_states(starts, spent=problem.spent)

    def from_states(
        self, states: Sequence[State], passes: int = _MOST_PASSES, spent: float = 0
    ) -> State:
        """At least as cheap as the first of them. `spent` of the budget is gone already."""
        if self.exact:
            return self._sweep(states[0], [Neighbourhood(self.axes)])
        until = self.problem.spent + self.budget - spent
        state, cost = self.problem.solve(self.problem.among(states))
        neighbourhoods = self.pairs + self.singles
        idle = 0
        for neighbourhood in neighbourhoods * passes:
            if idle == len(neighbourhoods) or self.problem.spent > until:
                break
            self.tick()
            found, cheaper = self.problem.solve(self.problem.around(state, neighbourhood))
            idle = 1 if cheaper < cost * (1 - _GAIN) else idle + 1
            if cheaper < cost:
                state, cost = found, cheaper
        return state

    def refine(self, states: Sequence[State], passes: int) -> State:
        """After `from_sketch`, once the tables are corrected. It has what is left of that
        budget."""
        return self.from_states(states, passes, spent=self.problem.spent)

    def mend(self, state: State) -> State:
        """A state that is good already, but for a few nodes."""
        return self._sweep(
            state, [Neighbourhood(self.axes)] if self.exact else self.pairs + self.singles
        )

    def probe(self, state: State, axes: Axes) -> tuple[State, float]:
        """Place just these axes anew, together if that is quick, and give the cost. The minor one
        goes first, as it can leave a dimension while the others stay."""
        neighbourhoods = [Neighbourhood(axes)]
        if self.problem.entries(*neighbourhoods) > _MOST_PROBE_WORK:
            neighbourhoods = [Neighbourhood((axis,)) for axis in reversed(axes)]
        state = self._sweep(state, neighbourhoods)
        return state, self.problem.cost(state)

    def _sweep(self, state: State, neighbourhoods: Sequence[Neighbourhood]) -> State:
        for neighbourhood in neighbourhoods:
            self.tick()
            state, _ = self.problem.solve(self.problem.around(state, neighbourhood))
        return state
