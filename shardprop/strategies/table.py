"""From an operation's rule and a mesh to the layouts in which it can run."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from shardprop.hardware.backend import Backend
from shardprop.hardware.cluster import Send
from shardprop.ir.constants import scalar_bits, scale_of
from shardprop.ir.graph import Op, Role
from shardprop.rules.registry import rule_for
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Label, Rule, Work
from shardprop.sharding.layout import Axes, Cut, Cuts, Layout, Sizes


class Claim(NamedTuple):
    """A mesh axis given to the `factor`th factor, which it cuts in `runs` runs."""

    factor: int
    runs: int
    axis: str


Claims = tuple[Claim, ...]  # by factor and runs, then major axis first


def in_order(claims: Claims) -> Claims:
    return tuple(sorted(claims, key=lambda claim: claim[:2]))


# Memory traffic, as shares of the operands' and of the results' bytes. Views and fused operations
# rarely touch memory, but a replicated one must never look free.
_TRAFFIC = {
    Work.VIEW: (0.0, 0.02),
    Work.FUSED: (0.0, 0.4),
    Work.REDUCE: (1.0, 1.0),
    Work.IN_PLACE: (1.0, 0.02),
    Work.KERNEL: (1.0, 1.0),
}


class Effort(NamedTuple):
    """What one run of an operation takes."""

    flops: float
    memory_traffic: float
    sends: list[Send]


class Strategy:
    """One way to run an operation: its claims, and the layouts that follow for its tensors."""

    def __init__(self, space: StrategySpace, claims: Claims, layouts: tuple[Layout, ...]) -> None:
        self.space, self.claims, self.layouts = space, claims, layouts

    def shard(self, op: Op) -> Shard:
        assigned: dict[Label, Axes] = {}
        for factor, _, axis in self.claims:
            label = self.space.labels[factor]
            assigned[label] = (*assigned.get(label, ()), axis)
        return Shard(op, self.layouts, assigned, self.space.sizes, self.space.backend)

    @cached_property
    def typical(self) -> Shard:
        """The shard of any operation with this strategy, for what depends only on shapes."""
        return self.shard(self.space.op)

    @cached_property
    def summing(self) -> list[Factor]:
        """The sharded factors that make results partial."""
        claimed = dict.fromkeys(claim.factor for claim in self.claims)
        return [self.space.factors[index] for index in claimed if self.space.factors[index].partial]

    @cached_property
    def bytes(self) -> list[int]:
        return [self.typical.bytes(tensor) for tensor in range(len(self.layouts))]

    @cached_property
    def effort(self) -> Effort:
        rule, shard, count = self.space.rule, self.typical, len(self.space.op.inputs)
        reads, writes = _TRAFFIC[rule.work]
        first = rule.work is Work.IN_PLACE  # that operand is hardly read
        traffic = reads * sum(self.bytes[first:count]) + writes * sum(self.bytes[count:])
        flops = rule.flops(shard) if rule.flops else 0
        return Effort(flops, traffic * rule.effort, rule.sends(shard) if rule.sends else [])


class StrategySpace:
    """The space of every operation with the same primitive, parameters and types as `op`."""

    def __init__(self, op: Op, sizes: Sizes, backend: Backend) -> None:
        self.backend = backend
        found = rule_for(op)
        self.op, self.sizes, self.rule, self.ruled = op, sizes, found or Rule(), found is not None
        self.shapes = [value.shape for value in op.tensors]
        self.base = [Layout.replicated(len(shape)) for shape in self.shapes]
        factors = dict(self.rule.factors)
        for tensor, pin in enumerate(op.tensor_pins):
            self.base[tensor] = pin.layout.effective(self.shapes[tensor], sizes)
            for label, factor in list(factors.items()):
                if any(p.tensor == tensor and p.dim not in pin.open for p in factor.places):
                    del factors[label]
        self.labels, self.factors = list(factors), list(factors.values())
        pinned = {axis for layout in self.base for axis in layout.cut_axes + layout.partial}
        self.axes = [axis for axis, size in sizes.items() if size > 1 and axis not in pinned]
        # What leaves the manual regions is an ordinary JAX array.
        self._storable = op.outside or op.role is Role.BOUNDARY
        self._made: dict[Claims, Strategy | None] = {}
        self.unsharded = self._made[()] = Strategy(self, (), tuple(self.base))

    def get(self, claims: Claims) -> Strategy | None:
        """The strategy with these claims, or None if the operation cannot run that way."""
        if claims not in self._made:
            layouts = self._layouts(claims) if self._fits(claims) else None
            self._made[claims] = None if layouts is None else Strategy(self, claims, layouts)
        return self._made[claims]

    def holding(self, layout: Layout) -> Strategy | None:
        """A port's strategy with this layout."""
        claims = [
            Claim(factor, 1, cut.axis)
            for dim, cuts in enumerate(layout.dims)
            for factor, _ in self.at(0, dim)
            for cut in cuts
        ]
        found = self.get(in_order(tuple(claims)))
        return found if found and found.layouts[0] == layout else None

    def at(self, tensor: int, dim: int) -> Iterator[tuple[int, int]]:
        """The factors in a dimension, each with the runs of its place there."""
        for index, factor in enumerate(self.factors):
            for place in factor.places:
                if place[:2] == (tensor, dim):
                    yield index, place.runs

    def _fits(self, claims: Claims) -> bool:
        parts: dict[int, int] = {}
        for index, runs, axis in claims:
            factor = self.factors[index]
            if axis not in self.axes or (runs > 1 and (factor.ordered or factor.exchanges)):
                return False
            parts[index] = parts.get(index, 1) * self.sizes[axis]
            if factor.divides % (runs * self.sizes[axis]) or factor.divides % parts[index]:
                return False
        return all((fits := self.factors[i].fits) is None or fits(n) for i, n in parts.items())

    def _layouts(self, claims: Claims) -> tuple[Layout, ...] | None:
        placed: dict[tuple[int, int], list[Claim]] = {}
        partial = [list(layout.partial) for layout in self.base]
        for index, runs, axis in claims:
            factor = self.factors[index]
            for tensor, dim, outer in factor.places:
                placed.setdefault((tensor, dim), []).append(Claim(index, runs * outer, axis))
            for tensor in factor.partial:
                partial[tensor].append(axis)
        dims = [list(layout.dims) for layout in self.base]
        for (tensor, dim), here in placed.items():
            if (cuts := self._cuts(self.shapes[tensor][dim], here)) is None:
                return None
            dims[tensor][dim] = cuts
        return tuple([Layout(tuple(d), tuple(sorted(p))) for d, p in zip(dims, partial)])

    def _cuts(self, size: int, claims: list[Claim]) -> Cuts | None:
        """A dimension's cuts, from claims whose runs count over the whole dimension."""
        factors = {claim.factor for claim in claims}
        if len(factors) > 1 and any(self.factors[index].exchanges for index in factors):
            return None
        cuts, parts, before, latest = [], 1, 1, 1
        for _, runs, axis in sorted(claims, key=lambda claim: claim.runs):
            if runs != latest:  # a finer cut must lie within the shares of the coarser ones
                if runs % (latest * parts // before):
                    return None
                before, latest = parts, runs
            cuts.append(Cut(axis, runs // before))
            parts *= self.sizes[axis]
        even = size % (latest * parts // before) == 0
        if (not even and (latest > 1 or self._storable)) or (self._storable and cuts[-1].runs > 1):
            return None
        return tuple(cuts)


class StrategyTable:
    """Each operation's `StrategySpace`, made once for all that are alike."""

    def __init__(self, ops: list[Op], sizes: Sizes, backend: Backend) -> None:
        self.sizes = sizes
        made: dict[object, StrategySpace] = {}
        self.of: dict[Op, StrategySpace] = {}
        for op in ops:
            key = _signature(op)
            if (space := made.get(key)) is None:
                space = made[key] = StrategySpace(op, sizes, backend)
            self.of[op] = space


def _signature(op: Op) -> tuple[object, ...]:
    """Everything that a rule may look at."""
    types = [(value.shape, value.dtype) for value in op.tensors]
    facts: object = op.origin.eqn and op.origin.eqn.ctx
    if op.name in ("mul", "div"):
        facts = tuple(scale_of(value, op.name == "div") for value in op.inputs)
    elif op.name == "reduce_window":
        facts = scalar_bits(op.inputs[-1])
    return op.name, op.role, *op.params.items(), len(op.inputs), *types, *op.pins, op.outside, facts
