"""The strategies of operations over the axis of time, and how one spreads to its neighbours."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from shardprop.hardware.backend import CPU
from shardprop.ir.graph import Graph, Op, Role, Use, Value
from shardprop.rules.elementwise import aligned
from shardprop.rules.registry import ATTENTION, is_built_in, rule_for
from shardprop.rules.vocabulary import Rule, Terms, linear
from shardprop.sharding.layout import Layout, Sizes, is_plain
from shardprop.strategies.strategy import Claim, Strategy, StrategySpace, strategy_space
from shardprop.strategies.table import signature

AXIS = "piece"
# A piece's operations are planned like any others later, so they must stay as they were written.
_BACKEND = replace(CPU, prefers_matrices=False, alters_narrow_floats=False)

Chosen = dict[Op, Strategy]


class Axis:
    """Time, in `count` pieces."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.sizes = Sizes({AXIS: count})
        self._shared: dict[object, StrategySpace] = {}
        self._spaces: dict[Op, StrategySpace] = {}

    def space(self, op: Op) -> StrategySpace:
        if op not in self._spaces:
            key = signature(op)
            if key not in self._shared:
                bare = replace(op, pins=(), outside=False)  # those speak of devices
                self._shared[key] = strategy_space(bare, _rule(op), self.sizes, _BACKEND, ())
            self._spaces[op] = self._shared[key]
        return self._spaces[op]

    def strategy(self, op: Op, factor: int, runs: int) -> Strategy | None:
        """None if a piece would need anything of another."""
        found = self.space(op).get((Claim(factor, runs, AXIS),))
        if found is None:
            return None
        (claimed,) = found.factors
        # To add up what each piece has only read would turn -0.0 into 0.0.
        reads = claimed.places and claimed.partial and claimed.terms is Terms.MOVED
        if claimed.exchanges or reads or found.effort.sends:
            return None
        results = zip(op.outputs, found.layouts[len(op.inputs) :])
        if not all(layout.axes or not value.size for value, layout in results):
            return None  # each piece would compute all of it
        if op.role is Role.PREDICATE and not found.layouts[0].divides(
            op.inputs[0].shape, self.sizes
        ):
            return None  # a loop might never end for its padding
        return found

    def matching(self, use: Use, layout: Layout) -> Strategy | None:
        """The operation's strategy that has this tensor in this layout."""
        for factor, runs in _claims(self.space(use.op), use.index, layout):
            found = self.strategy(use.op, factor, runs)
            if found and found.layouts[use.index] == layout:
                return found
        return None

    def spread(
        self, graph: Graph, chosen: Chosen, start: Iterable[Op], enters: Callable[[Use], bool]
    ) -> None:
        """Give a strategy to all that shares a cut value with these operations, and so on, as far
        as it `enters`."""
        pending = list(start)
        for op in pending:  # it grows
            for value, layout in zip(op.tensors, chosen[op].layouts):
                for use in ends_of(graph, value) if layout.cut_axes else ():
                    if (
                        use.op not in chosen
                        and enters(use)
                        and (found := self.matching(use, layout))
                    ):
                        chosen[use.op] = found
                        pending.append(use.op)


def ends_of(graph: Graph, value: Value) -> list[Use]:
    """Its producer and its readers. A constant binds nothing together, and has none."""
    return [value.producer, *graph.uses.get(value, ())] if value.producer else []


def _claims(space: StrategySpace, tensor: int, layout: Layout) -> Iterator[tuple[int, int]]:
    """The factors, each with its runs, that might give a tensor this layout."""
    for dim, cuts in enumerate(layout.dims):
        for factor, outer in space.at(tensor, dim) if cuts else ():
            if cuts[0].runs % outer == 0:
                yield factor, cuts[0].runs // outer
    for index, each in enumerate(space.factors) if layout.partial else ():
        if tensor in each.partial and not each.places:
            yield index, 1


def _rule(op: Op) -> Rule | None:
    """None if the operation must run whole."""
    if op.name == "constraint":  # it holds for each piece
        in_order = all(map(is_plain, op.pins[0].layout.dims)) and not op.pins[0].layout.partial
        return Rule(aligned(op) | linear(op, [0])) if in_order else None
    if op.has_effects or op.pins or op.role is Role.BOUNDARY:
        return None
    if op.outside or (op.name in ATTENTION and op.params["dropout_rate"]):
        return None
    if any(value.offloaded for value in op.tensors):
        return None
    found = rule_for(op)
    # A user's local form may use collectives.
    return found if found and (is_built_in(op) or not found.local) else None
