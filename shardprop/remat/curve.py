"""Time against memory: the fastest way to cross the gaps that keeps at most so many bytes.

At a price for each byte, what to keep is a minimum cut, as in PyTorch's partitioner. In an MLP:

    price       kept                    recomputed
    none        x, x @ w                gelu, which is faster to compute than to store
    higher      x                       x @ w too

Like layers all change at the same price. Between two prices, some layers take each choice.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from shardprop.ir.graph import Op, Role, Value
from shardprop.passes.scans import ports_of
from shardprop.remat.gaps import Gap, ScanGap
from shardprop.remat.mincut import NO, YES, Network

# A kept value is written and read again. One time in two, a copy goes in or out of its stack.
_PASSES = 2.5
_DEAREST = 1000  # times the price at which it would pay to recompute everything, and keep nothing
_LEAST_TRIPS = 2  # XLA inlines a shorter loop, and then merges its work with the original

_Ops = frozenset[int]  # places in a gap's operations


class Costs(NamedTuple):
    """On one device.

    Attributes:
        bytes: of a value, as it would be kept.
        seconds: of running an operation again, each time that its block runs.
        byte_seconds: of reading or writing a byte.
    """

    bytes: Callable[[Value], float]
    seconds: Callable[[Op], float]
    byte_seconds: float


class Recompute(NamedTuple):
    """What is done about one gap. Plan files hold these.

    Attributes:
        gap, ops: its number, and the places of the operations that are recomputed.
        last_trips, last_ops: so many of a scan's last trips recompute these operations instead.
        group: if not 0, a scan keeps only its carries, before each group of so many trips. The
            whole group runs again, just before it is needed.
    """

    gap: int
    ops: tuple[int, ...]
    last_trips: int = 0
    last_ops: tuple[int, ...] = ()
    group: int = 0


class Choice(NamedTuple):
    """The bytes that wait in all gaps, and the seconds spent on keeping and recomputing."""

    steps: tuple[Recompute, ...]
    kept: float
    seconds: float


class Curve:
    def __init__(self, gaps: Sequence[Gap], costs: Costs) -> None:
        self.gaps = gaps
        self.costs = Costs(cache(costs.bytes), cache(costs.seconds), costs.byte_seconds)
        self._price_of = cache(self._price)
        self._solved = cache(self._solve)

    @cached_property
    def plain(self) -> Choice:
        """Nothing is recomputed."""
        return self._choice([frozenset()] * len(self.gaps))

    @cached_property
    def fastest(self) -> Choice:
        return self._choice(self._solved(0.0))

    @cached_property
    def _leanest(self) -> Sequence[_Ops]:
        seconds = self.costs.seconds
        everything = self._choice(
            [
                frozenset(i for i, op in enumerate(x.ops) if seconds(op) < math.inf)
                for x in self.gaps
            ]
        )
        return self._solved(_DEAREST * everything.seconds / max(self.plain.kept, 1))

    @property
    def price(self) -> float:
        """The seconds for each byte that is saved, from the fastest choice to a lean one."""
        high, low = self.fastest, self._choice(self._leanest)
        return (low.seconds - high.seconds) / max(high.kept - low.kept, 1)

    def priced(self, steps: Sequence[Recompute]) -> Choice:
        """Of steps that treat all trips alike."""
        ops = {step.gap: frozenset(step.ops) for step in steps}
        return self._choice([ops.get(index, frozenset()) for index in range(len(self.gaps))])

    def within(self, kept: float, least_gain: float, may_group: bool) -> Choice:
        """The fastest that keeps no more, or else the leanest. A scan is cut in two only to gain
        so many seconds."""
        rich, lean = self._solved(0.0), self._leanest
        high, low = self.fastest, self._choice(lean)
        if high.kept <= kept:
            return high
        if low.kept > kept:
            return self._in_groups(rich, lean, kept) if may_group else low
        while True:  # at the price at which two choices tie, any better one lies between them
            found = self._solved(max(low.seconds - high.seconds, 0) / (high.kept - low.kept))
            middle = self._choice(found)
            if not low.kept < middle.kept < high.kept:
                return self._mixed(rich, lean, kept, least_gain)
            if middle.kept <= kept:
                lean, low = found, middle
            else:
                rich, high = found, middle

    def _solve(self, price: float) -> Sequence[_Ops]:
        """A value that is needed is kept, unless its maker runs again, which needs its operands."""
        network, costs = Network(), self.costs
        keeping_all = 0.0
        for number, gap in enumerate(self.gaps):
            operands = [value for op in gap.ops for value in op.inputs]
            for value in dict.fromkeys([*gap.wanted, *operands]):
                if value.producer and value not in gap.free:
                    maker = (number, gap.makers[value]) if value in gap.makers else NO
                    network.imply((number, value), maker, self._keeping(gap, value, price))
            for value in gap.wanted:
                network.imply(YES, (number, value))
                keeping_all += self._keeping(gap, value, price)
            for index, op in enumerate(gap.ops):
                network.imply((number, index), NO, costs.seconds(op) * op.outputs[0].trips)
                for value in op.inputs:
                    network.imply((number, index), (number, value))
        found = network.cheapest(keeping_all)
        return [
            frozenset(index for index in range(len(gap.ops)) if (number, index) in found)
            for number, gap in enumerate(self.gaps)
        ]

    def _keeping(self, gap: Gap, value: Value, price: float) -> float:
        traffic = _PASSES * self.costs.byte_seconds * value.trips
        return self.costs.bytes(value) * (price * gap.copies + traffic)

    def _price(self, number: int, chosen: _Ops) -> tuple[float, float]:
        """The bytes and the seconds of one gap."""
        gap, costs = self.gaps[number], self.costs
        ops = [gap.ops[index] for index in chosen]
        needed = {*gap.wanted, *(value for op in ops for value in op.inputs)}
        kept = [
            value
            for value in needed
            if value.producer and value not in gap.free and gap.makers.get(value) not in chosen
        ]
        seconds = [costs.seconds(op) * op.outputs[0].trips for op in ops]
        seconds += [self._keeping(gap, value, 0) for value in kept]
        return gap.copies * math.fsum(map(costs.bytes, kept)), math.fsum(seconds)

    def _choice(self, chosen: Sequence[_Ops]) -> Choice:
        prices = [self._price_of(number, ops) for number, ops in enumerate(chosen)]
        steps = [Recompute(number, tuple(sorted(ops))) for number, ops in enumerate(chosen) if ops]
        return Choice(tuple(steps), *(math.fsum(each[i] for each in prices) for i in (0, 1)))

    def _mixed(
        self, rich: Sequence[_Ops], lean: Sequence[_Ops], kept: float, least_gain: float
    ) -> Choice:
        """From the lean choice toward the rich one, as far as there is room. The last layers go
        first, because their values are the first to be freed."""
        chosen, room = list(lean), kept - self._choice(lean).kept
        numbers = range(len(self.gaps) - 1, -1, -1)
        for number in numbers:
            for change in _changes(self.gaps[number], rich[number] ^ lean[number]):
                more, saved = self._difference(number, chosen[number], chosen[number] ^ change)
                if more <= room and saved > 0:
                    chosen[number] ^= change
                    room -= more
        choice = self._choice(chosen)
        for number in numbers:
            more, saved = self._difference(number, chosen[number], rich[number])
            copies = self.gaps[number].copies
            trips = min(int(room / more * copies), copies - _LEAST_TRIPS) if more > 0 else 0
            if trips >= _LEAST_TRIPS and saved * trips / copies > least_gain:
                first, last = (tuple(sorted(each[number])) for each in (chosen, rich))
                return _with_step(
                    choice,
                    Recompute(number, first, trips, last),
                    more * trips / copies,
                    -saved * trips / copies,
                )
        return choice

    def _difference(self, number: int, old: _Ops, new: _Ops) -> tuple[float, float]:
        """The bytes that a change takes, and the seconds that it saves."""
        before, after = self._price_of(number, old), self._price_of(number, new)
        return after[0] - before[0], before[1] - after[1]

    def _in_groups(self, rich: Sequence[_Ops], lean: Sequence[_Ops], kept: float) -> Choice:
        """Even the carries are too many. In groups of `g`, `n` trips keep `n / g` carries and one
        group's values, for the time of one more forward scan."""
        choice = self._choice(lean)
        for number, gap in enumerate(self.gaps):
            if choice.kept <= kept or not isinstance(gap, ScanGap) or not gap.repeats_whole:
                continue
            carries = ports_of(gap.forward, Role.CARRY)
            carried = sum(self.costs.bytes(each.outputs[0]) for each in carries)
            forward = self.costs.seconds(gap.forward) * gap.forward.outputs[0].trips
            before, found = self._price_of(number, lean[number]), choice
            for ops in rich[number], lean[number]:
                held, seconds = self._price_of(number, ops)
                group = _group_size(gap.copies, carried, held / gap.copies)
                held = gap.copies // group * carried + group * held / gap.copies
                if found.kept > kept and group >= _LEAST_TRIPS and held < before[0]:
                    step = Recompute(number, tuple(sorted(ops)), group=group)
                    found = _with_step(
                        choice, step, held - before[0], seconds + forward - before[1]
                    )
            choice = found
        return choice


def _with_step(choice: Choice, step: Recompute, kept: float, seconds: float) -> Choice:
    """In place of any other for its gap, at a change of so many bytes and seconds."""
    steps = sorted([step, *(each for each in choice.steps if each.gap != step.gap)])
    return Choice(tuple(steps), choice.kept + kept, choice.seconds + seconds)


def _group_size(trips: int, carried: float, each_trip: float) -> int:
    """Near the best, and if it can be, a divisor: a remainder needs scans of its own."""
    most = trips // _LEAST_TRIPS
    best = max(min(round(math.sqrt(trips * carried / max(each_trip, 1))), most), 1)
    near = range(max(best // 2, _LEAST_TRIPS), min(2 * best, most) + 1)
    divisors = [size for size in near if trips % size == 0]
    return min(divisors, key=lambda size: abs(math.log(size / best)), default=best)


def _changes(gap: Gap, differing: _Ops) -> Iterator[_Ops]:
    """The parts of a difference that do not feed one another, such as an MLP's two inputs."""
    near: dict[int, list[int]] = {index: [] for index in sorted(differing)}
    for index in near:
        for value in gap.ops[index].inputs:
            if (maker := gap.makers.get(value, -1)) in near:
                near[index].append(maker)
                near[maker].append(index)
    while near:
        members = [next(iter(near))]
        for member in members:
            members += near.pop(member, ())
        yield frozenset(members)
