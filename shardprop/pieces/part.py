"""Finds the operations that one loop over pieces can hold."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from shardprop.hardware.backend import Backend
from shardprop.ir.constants import is_zero
from shardprop.ir.graph import Block, Graph, Op, Use, Value
from shardprop.ir.order import ancestors, descendants
from shardprop.pieces.axis import Axis, Chosen
from shardprop.sharding.layout import Layout
from shardprop.strategies.strategy import Strategy
from shardprop.sums.count import Count, Sum

_FARTHEST = 500  # operations from its seed, of a loop round large values: a bound on planning time


class Loop(NamedTuple):
    """A loop over pieces, by the operation from which it is found. Plan files hold these.

    Attributes:
        op: that operation's place among all of the graph's.
        factor, runs: what is cut in `count` pieces, as a strategy's claim says it.
        reach: it takes in the values near by that are less than so many times smaller than that
            operation's result. With 0 it takes in all that it can: it is the loop over the batch.
    """

    op: int
    factor: str
    runs: int
    count: int  # type: ignore[assignment]
    reach: int


@dataclass(eq=False)
class Part:
    """Attributes:
    ops: those of the `block` that go into the loop, in order.
    chosen: the strategies of those, and of the ports and operations inside them. One that has
        none runs whole on each trip.
    producers: those of them that only make operands for the others.
    after: those that stood among them, and must now follow the loop.
    couplings: those that were wanted in the loop, but need all pieces at once.
    sums: what is known of the partial sums that pass through further operations.
    """

    graph: Graph
    block: Block
    axis: Axis
    chosen: Chosen
    ops: list[Op] = field(default_factory=list)
    producers: set[Op] = field(default_factory=set)
    after: list[Op] = field(default_factory=list)
    couplings: list[Op] = field(default_factory=list)
    sums: dict[Value, Sum] = field(default_factory=dict)

    def layout(self, use: Use | None, value: Value) -> Layout:
        strategy = use and self.chosen.get(use.op)
        return (
            strategy.layouts[use.index] if use and strategy else Layout.replicated(len(value.shape))
        )

    @cached_property
    def inside(self) -> set[Op]:
        """At any depth."""
        return {each for op in self.ops for each in op.walk()}

    def operands(self) -> Iterator[Use]:
        """Those that come from outside the loop."""
        for op in self.ops:
            for use in op.operands():
                if not use.value.producer or use.value.producer.op not in self.inside:
                    yield use

    def results(self) -> Iterator[Value]:
        """Those that are read outside the loop."""
        for value in (value for op in self.ops for value in op.outputs):
            if any(use.op not in self.inside for use in self.graph.uses.get(value, ())):
                yield value


class Finder:
    """For one graph."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self.backend = graph, backend
        self.axis = cache(Axis)  # by its number of pieces
        # Each operation's block and its place there. A port has its region's.
        self.places = {
            each: (block, place)
            for block in graph.body.blocks()
            for place, op in enumerate(block.ops)
            for each in op.ports or [op]
        }

    def place(self, op: Op) -> int:
        """Of an operation or a region in its block."""
        return self.places[op.ports[0] if op.ports else op][1]

    def block_of(self, op: Op) -> Block:
        return self.places[op.ports[0] if op.ports else op][0]

    def flops(self, op: Op) -> float:
        """Of one run, whole."""
        return self.axis(2).space(op).unsharded.effort.flops

    def part(self, loop: Loop) -> Part | None:
        """None if the loop's own operation cannot be cut so."""
        op, axis = self.graph.ops[loop.op], self.axis(loop.count)
        strategy = self._seed_strategy(loop)
        if strategy is None:
            return None
        if loop.reach:
            return self._near(op, strategy, axis, loop.reach)
        return self._batch(self.spread(loop), axis)

    def _seed_strategy(self, loop: Loop) -> Strategy | None:
        op, axis = self.graph.ops[loop.op], self.axis(loop.count)
        if op in self.graph.barred:  # it is in the user's `shard_map`
            return None
        return axis.strategy(op, axis.space(op).names.index(loop.factor), loop.runs)

    def spread(self, loop: Loop) -> Chosen:
        """The strategies of all that has the loop's dimension."""
        seed, strategy = self.graph.ops[loop.op], self._seed_strategy(loop)
        chosen = {seed: strategy} if strategy else {}
        self.axis(loop.count).spread(self.graph, chosen, chosen, lambda use: use.op in self.places)
        return chosen

    def holding(self, core: Collection[Op], span: Sequence[Op], axis: Axis, chosen: Chosen) -> Part:
        """The part with these operations, and with those of the span that follow from them."""
        part = Part(self.graph, self.block_of(span[0]), axis, dict(chosen))
        self._fill(part, core, span)
        return part

    def _batch(self, chosen: Chosen, axis: Axis) -> Part:
        """All that has this dimension and is heavy must be in the loop, and what else can be."""
        block = self._common_block(chosen)
        members = [op for op in block.ops if is_cut(op, chosen)]
        heavy = [op for op in members if op.ports or chosen[op].effort.flops]
        part = self.holding(set(heavy or members), block.ops, axis, chosen)
        self.take_producers(part)
        return part

    def _near(self, seed: Op, strategy: Strategy, axis: Axis, reach: int) -> Part:
        """The loop holds the large values around the seed, and all that lies between them."""
        least, chosen = seed.outputs[0].size / reach, {seed: strategy}

        def is_large_and_near(use: Use) -> bool:
            if use.op.role or use.value.size <= least:
                return False
            return abs(self.place(use.op) - self.place(seed)) <= _FARTHEST

        axis.spread(self.graph, chosen, [seed], is_large_and_near)
        core, (block, _) = set(chosen), self.places[seed]
        places = [self.place(op) for op in core]
        span = block.ops[min(places) : max(places) + 1]
        between = ancestors(span, core) & descendants(span, core)
        within = {each for op in between for each in op.walk()}
        axis.spread(self.graph, chosen, list(chosen), lambda use: use.op in within)
        part = self.holding(core, span, axis, chosen)
        self.take_producers(part, _expands)
        return part

    def _common_block(self, chosen: Chosen) -> Block:
        """The outermost that has any of these operations."""
        blocks = {self.places[op][0] for op in chosen}
        return next(block for block in self.graph.body.blocks() if block in blocks)

    def _fill(self, part: Part, core: Collection[Op], span: Sequence[Op]) -> None:
        """Sort the operations that follow from the core into those in the loop and those after."""
        wanted, unsafe = ancestors(span, core), self._pass_sums(part, span)
        inside, later, effects_wait = set[Value](), set[Value](), False
        for op in span:
            waits = not later.isdisjoint(op.inputs) or (op.has_effects and effects_wait)
            if not waits and op not in core and inside.isdisjoint(op.inputs):
                continue
            if not waits and (is_cut(op, part.chosen) or op in wanted):
                if (coupling := _coupling(part, op, inside, unsafe)) is None:
                    part.ops.append(op)
                    inside.update(op.outputs)
                    continue
                if op in wanted:
                    part.couplings.append(coupling)
            elif op in core and not part.couplings:  # it waits for an effect to keep its turn
                part.couplings.append(next(each for each in part.after if each.has_effects))
            part.after.append(op)
            later.update(op.outputs)
            effects_wait |= op.has_effects
        end = self.place(part.ops[-1]) if part.ops else -1
        part.after = [op for op in part.after if self.place(op) < end]

    def _pass_sums(self, part: Part, span: Sequence[Op]) -> set[Op]:
        """Inside a region, a partial sum cannot wait for the loop's end, so it passes through the
        linear operations that read it, as a layer's gradient does into its stack. Returns those
        through which it may not pass after all."""
        chosen, nested = part.chosen, {each for op in span if op.ports for each in op.walk()}
        feeds = {use for op in span for use in op.feeds}
        pending = [op for op, strategy in chosen.items() if strategy.summing and op in nested]
        for op in pending:  # it grows
            for value in op.outputs:
                layout = part.layout(value.producer, value)
                for use in self.graph.uses.get(value, ()) if layout.partial else ():
                    if use.op in chosen or use.op not in nested or use in feeds:
                        continue
                    if found := part.axis.matching(use, layout):
                        chosen[use.op] = found
                        pending.append(use.op)
        factors = {op: chosen[op].summing for op in pending}
        if not factors:
            return set()
        count = Count(self.graph, factors, self.backend, final=False).run()
        part.sums = count.sums
        return {op for op in factors if not count.safe.get(op)}

    def take_producers(self, part: Part, is_wanted: Callable[[Strategy], bool] = bool) -> None:
        """Add the operations whose results only the loop reads, and only in pieces."""
        graph = self.graph
        pending = list(part.operands())
        for use in pending:  # it grows
            value, layout = use.value, part.layout(use, use.value)
            maker = value.producer
            if not maker or maker.op.role or maker.op in part.inside or not layout.cut_axes:
                continue
            readers = graph.uses[value]
            if len(maker.op.outputs) > 1 or not all(
                each.op in part.inside and part.layout(each, value) == layout for each in readers
            ):
                continue
            strategy = part.axis.matching(maker, layout)
            if strategy and is_wanted(strategy):
                part.chosen[maker.op] = strategy
                part.inside.add(maker.op)
                part.producers.add(maker.op)
                pending += maker.op.operands()
        part.ops = sorted([*part.ops, *part.producers], key=self.place)


def is_cut(op: Op, chosen: Chosen) -> bool:
    """Of an operation or a region."""
    return any(each in chosen for each in op.ports or [op])


def _expands(strategy: Strategy) -> bool:
    """Whether the pieces of its operands are no larger than those of its result."""
    *operands, result = zip(strategy.bytes, strategy.layouts)
    return sum(size for size, layout in operands if layout.cut_axes) <= result[0]


def _summing(part: Part, value: Value) -> Op:
    """The operation that sums over the pieces, of whose result this partial sum is made."""
    while True:
        assert value.producer
        op = value.producer.op
        terms = [x for x in op.inputs if part.layout(x.producer, x).partial]
        if op.role or not terms:
            return op
        value = terms[0]


def _coupling(part: Part, op: Op, inside: Collection[Value], unsafe: Collection[Op]) -> Op | None:
    """What keeps an operation or a region out of the loop, which makes the `inside` values."""
    if op.has_effects or op.name == "manual":
        return op
    fed = set(op.operands())
    for each in op.walk():
        if each in unsafe or (each.outside and each not in part.chosen):
            return each
        for index, value in enumerate(each.inputs):
            use = Use(each, index)
            is_whole = use in fed and value not in inside
            made, wanted = (
                part.layout(None if is_whole else value.producer, value),
                part.layout(use, value),
            )
            if made.partial and value.producer and (use in fed or made != wanted):
                return _summing(part, value)  # the total is needed
            if made != wanted and (made.cut_axes or (wanted.partial and not is_zero(value))):
                return each
    return None
