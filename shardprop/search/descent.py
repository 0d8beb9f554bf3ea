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
_MOST_PASSES = 4
_GAIN = 1e-4  # a smaller relative gain is not worth another pass


@dataclass
class Descent:
    problem: Problem
    axes: Axes
    tick: Callable[[], None]  # called before each solve

    @cached_property
    def exact(self) -> bool:
        """Whether one solve can place all axes."""
        return (
            len(self.axes) == 1 or self.problem.work(Neighbourhood(self.axes)) <= _MOST_JOINT_WORK
        )

    @property
    def singles(self) -> list[Neighbourhood]:
        return [Neighbourhood((axis,)) for axis in self.axes]

    @property
    def pairs(self) -> list[Neighbourhood]:
        return [Neighbourhood(pair, together=True) for pair in itertools.combinations(self.axes, 2)]

    def from_scratch(self) -> State:
        """Sweeps stop in local optima, so they start from several places and then combine."""
        problem = self.problem
        if self.exact:
            return self.from_states([problem.propagated])
        starts = [self._sweep(problem.propagated, self.singles)]
        for first in range(len(self.axes)):
            starts.append(
                self._sweep(problem.unsharded, self.singles[first:] + self.singles[:first])
            )
        return self.from_states(starts)

    def from_states(self, states: Sequence[State], passes: int = _MOST_PASSES) -> State:
        if self.exact:
            return self._sweep(states[0], [Neighbourhood(self.axes)])
        state, cost = self.problem.solve(self.problem.among(states))
        neighbourhoods = self.pairs + self.singles
        idle = 0
        for neighbourhood in neighbourhoods * passes:
            self.tick()
            found, cheaper = self.problem.solve(self.problem.around(state, neighbourhood))
            idle = 1 if cheaper < cost * (1 - _GAIN) else idle + 1
            if cheaper < cost:
                state, cost = found, cheaper
            if idle == len(neighbourhoods):
                break
        return state

    def _sweep(self, state: State, neighbourhoods: Sequence[Neighbourhood]) -> State:
        for neighbourhood in neighbourhoods:
            self.tick()
            state, _ = self.problem.solve(self.problem.around(state, neighbourhood))
        return state
