"""From an operation's rule and a mesh to the ways in which it can run.

A rule names an operation's *factors*. A *strategy* gives mesh axes to some of them, and every
tensor's layout follows. For `x[m, k] @ w[k, n]` on the axes `a` and `b`:

    claims                  x             w             result
    m: a                    [m@a, k]      [k, n]        [m@a, n]        data parallel
    m: a, n: b              [m@a, k]      [k, n@b]      [m@a, n@b]      and tensor parallel
    k: a                    [m, k@a]      [k@a, n]      [m, n]{+a}      a partial sum
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from shardprop.hardware.arithmetic import Passes, passes_of
from shardprop.hardware.backend import Backend
from shardprop.hardware.cluster import Send
from shardprop.hardware.rates import Hardware
from shardprop.ir.graph import Op, Role
from shardprop.resharding.arrays import as_array
from shardprop.rules.shard import Shard, bind
from shardprop.rules.vocabulary import Factor, Label, Rule, Work
from shardprop.sharding.layout import Axes, Cut, Cuts, Layout, Shape, Sizes
from shardprop.sharding.subaxis import sub_axis


class Claim(NamedTuple):
    """A mesh axis given to the `factor`th factor, which it cuts in `runs` runs."""

    factor: int
    runs: int
    axis: str


Claims = tuple[Claim, ...]  # by factor and runs, then major axis first


def in_order(claims: Claims) -> Claims:
    return tuple(sorted(claims, key=lambda claim: claim[:2]))


# Memory traffic, as shares of the operands' and of the results' bytes. A kernel reads and writes
# each once. The two fractions are guesses: that a fused chain stores two results in five, and just
# enough for a view that a replicated one never looks free.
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
    passes: Passes  # how those flops are computed
    memory_traffic: float
    sends: list[Send]
    staged: float = 0  # the bytes that kernels of their own move, before or between its products

    def seconds(self, hardware: Hardware) -> float:
        """On the device itself, without its sends."""
        flops = self.flops * hardware.slowdown(self.passes)
        staging = hardware.compute_seconds(0, self.staged) if self.staged else 0
        return staging + hardware.compute_seconds(flops, self.memory_traffic)


@dataclass(eq=False)
class Strategy:
    """One way to run an operation. Each exists once, so identity is equality."""

    space: StrategySpace
    claims: Claims
    layouts: tuple[Layout, ...]  # of each operand, then of each result
    _seconds: float | None = None

    def shard(self, op: Op) -> Shard:
        """One device's view of an operation that runs this way."""
        assigned: dict[Label, Axes] = {}
        for factor, _, axis in self.claims:
            label = self.space.labels[factor]
            assigned[label] = (*assigned.get(label, ()), axis)
        return Shard(op, self.layouts, assigned, self.space.sizes, self.space.backend)

    @property
    def is_plain(self) -> bool:
        """Whether `apply` is the primitive itself, on smaller operands."""
        return not self.space.rule.local and not any(factor.fill for factor in self.factors)

    def apply(self, op: Op, operands: Sequence[Any]) -> Any:
        """Under a trace, compute one device's results from its shards of the operands."""
        if self.is_plain:
            return bind(op, *operands)
        shard, local = self.shard(op), self.space.rule.local
        # One whose terms are held in a wider type is an array already.
        arrays = [as_array(x, value.dtype) for x, value in zip(operands, op.inputs)]
        for factor in self.factors:
            for (operand, fill), (tensor, dim, _) in itertools.product(factor.fill, factor.places):
                if tensor == operand:
                    arrays[operand] = shard.fill(arrays[operand], operand, dim, fill)
        return local(shard, *arrays) if local else shard.bind(*arrays)

    @cached_property
    def factors(self) -> list[Factor]:
        """Those that are sharded."""
        claimed = dict.fromkeys(claim.factor for claim in self.claims)
        return [self.space.factors[index] for index in claimed]

    @cached_property
    def summing(self) -> list[Factor]:
        """The sharded factors that make results partial."""
        return [factor for factor in self.factors if factor.partial]

    @cached_property
    def bytes(self) -> list[int]:
        """Of each tensor's shard."""
        return [self._typical.bytes(tensor) for tensor in range(len(self.layouts))]

    @cached_property
    def effort(self) -> Effort:
        rule, count = self.space.rule, len(self.space.op.inputs)
        operands, results = self.bytes[:count], self.bytes[count:]
        if rule.work is Work.IN_PLACE:  # the operand that it overwrites is hardly read
            operands = operands[1:]
        reads, writes = _TRAFFIC[rule.work]
        traffic = (reads * sum(operands) + writes * sum(results)) * rule.effort
        traffic = rule.traffic(self._typical) if rule.traffic else traffic
        flops = rule.flops(self._typical) if rule.flops else 0
        sends = rule.sends(self._typical) if rule.sends else []
        if not flops:
            return Effort(0, Passes(), traffic, sends)
        staged = rule.staged(self._typical) if rule.staged else self.scratch
        return Effort(flops, self.space.passes, traffic, sends, staged)

    def seconds(self, hardware: Hardware) -> float:
        """Of its `effort`. A strategy serves one plan, and so one hardware."""
        if self._seconds is None:
            self._seconds = self.effort.seconds(hardware)
        return self._seconds

    @cached_property
    def scratch(self) -> int:
        return self.space.rule.scratch(self._typical) if self.space.rule.scratch else 0

    @cached_property
    def _typical(self) -> Shard:
        """The shard of any operation with this strategy, for what depends only on shapes."""
        return self.shard(self.space.op)


@dataclass(eq=False)
class StrategySpace:
    """The strategies of every operation that is like `op`. Each is made when it is first asked for.

    Attributes:
        ruled: whether the primitive has a rule, or needs none. Without one, `rule` shards nothing.
        labels, factors: the rule's, less those that a pin has settled.
        base: each tensor's layout before any claim: its pin's, or else replicated.
        axes: those that may be claimed, which no pin uses or bars.
        whole: whether the sub-axes that are claimed must make up whole axes.
    """

    op: Op
    sizes: Sizes
    backend: Backend
    rule: Rule
    ruled: bool
    labels: Sequence[Label]
    factors: Sequence[Factor]
    shapes: Sequence[Shape]
    base: tuple[Layout, ...]
    axes: Sequence[str]
    whole: bool
    _made: dict[Claims, Strategy | None] = field(default_factory=dict)
    _known_cuts: dict[tuple[int, Claims], Cuts | None] = field(default_factory=dict)

    @cached_property
    def unsharded(self) -> Strategy:
        """The strategy with no claims, which every operation has."""
        return Strategy(self, (), self.base)

    @cached_property
    def passes(self) -> Passes:
        """Of its products, which are taken to be of its first two operands."""
        dtypes = [x.dtype for x in self.op.inputs[:2] if isinstance(x.dtype, np.dtype)]
        if not dtypes:
            return Passes()
        found = passes_of(dtypes, self.op.params.get("precision"), self.backend)
        return found._replace(times=found.times * self.rule.slowdown, convolves=self.rule.convolves)

    def get(self, claims: Claims) -> Strategy | None:
        """The strategy with these claims, or None if the operation cannot run that way."""
        if not claims:
            return self.unsharded
        if claims not in self._made:
            layouts = self._layouts(claims) if self._factors_allow(claims) else None
            if layouts and self.whole and not self._keeps_axes_whole(layouts[0]):
                layouts = None
            self._made[claims] = None if layouts is None else Strategy(self, claims, layouts)
        return self._made[claims]

    def on(self, sizes: Sizes) -> StrategySpace:
        """The same operation's strategies on a finer mesh."""
        base = tuple(layout.expanded(sizes) for layout in self.base)
        axes = sizes.expanded(self.axes)
        return replace(self, sizes=sizes, base=base, axes=axes, _made={}, _known_cuts={})

    def like(self, coarser: Strategy) -> Strategy:
        """The strategy that is the same as one on a coarser mesh."""
        claims = [
            Claim(factor, runs, part)
            for factor, runs, axis in coarser.claims
            for part in self.sizes.expanded([axis])
        ]
        found = self.get(tuple(claims))
        assert found
        return found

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

    def at(self, tensor: int, dim: int) -> list[tuple[int, int]]:
        """The factors in a dimension, each with the runs of its place there, fewest first."""
        return self._by_dim.get((tensor, dim), [])

    @cached_property
    def _by_dim(self) -> dict[tuple[int, int], list[tuple[int, int]]]:
        found: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for index, factor in enumerate(self.factors):
            for tensor, dim, runs in factor.places:
                found.setdefault((tensor, dim), []).append((index, runs))
        return {place: sorted(each, key=lambda pair: pair[1]) for place, each in found.items()}

    @cached_property
    def names(self) -> list[str]:
        """Each factor's label as text, for plan files: `k.0` for `("k", 0)`. If the labels have
        no such text, or share one, their positions serve."""
        names = [_name(label) for label in self.labels]
        if "" in names or len(set(names)) < len(names):
            return [f"#{index}" for index in range(len(names))]
        return names

    def _keeps_axes_whole(self, layout: Layout) -> bool:
        named = set(layout.merged(self.sizes).axes) - set(self.base[0].merged(self.sizes).axes)
        return not any(map(sub_axis, named))

    def _factors_allow(self, claims: Claims) -> bool:
        """Whether each factor can be cut into as many shards as its claims make."""
        shards: dict[int, int] = {}
        for index, runs, axis in claims:
            factor = self.factors[index]
            if axis not in self.axes:
                return False
            if runs > 1 and (factor.ordered or factor.exchanges):  # its shard must be one range
                return False
            shards[index] = shards.get(index, 1) * self.sizes[axis]
            if factor.divides % (runs * self.sizes[axis]) or factor.divides % shards[index]:
                return False
        for index, count in shards.items():
            fits = self.factors[index].fits
            if fits and not fits(count):
                return False
        return True

    def _layouts(self, claims: Claims) -> tuple[Layout, ...] | None:
        """Carry each claim to all the dimensions that its factor lies in."""
        in_dims: dict[tuple[int, int], list[Claim]] = {}
        partial = [list(layout.partial) for layout in self.base]
        for index, runs, axis in claims:
            factor = self.factors[index]
            for tensor, dim, outer_runs in factor.places:
                in_dims.setdefault((tensor, dim), []).append(Claim(index, runs * outer_runs, axis))
            for tensor in factor.partial:
                partial[tensor].append(axis)
        dims = [list(layout.dims) for layout in self.base]
        for (tensor, dim), here in in_dims.items():
            key = self.shapes[tensor][dim], tuple(here)
            if key not in self._known_cuts:
                self._known_cuts[key] = self._cuts(*key)
            cuts = self._known_cuts[key]
            if cuts is None:
                return None
            dims[tensor][dim] += cuts
        return tuple([Layout(tuple(d), tuple(sorted(p))) for d, p in zip(dims, partial)])

    def _cuts(self, size: int, claims: Claims) -> Cuts | None:
        """A dimension's cuts, or None if no layout says what its claims ask.

        A claim's runs count over the whole dimension, but a cut's count within the shard that
        coarser cuts have left. Say that [4, 6] is flattened to [24], with `a` = 2 on the rows and
        `b` = 2 on the columns. Then `a` claims 1 run, and `b` claims 4, one for each row. As `a`
        leaves a device two rows, the cuts are `@a@b/2`.
        """
        factors = {claim.factor for claim in claims}
        if len(factors) > 1 and any(self.factors[index].exchanges for index in factors):
            return None  # a halo needs neighbouring elements on neighbouring devices
        cuts = []
        shards = 1  # that the cuts so far make
        blocks = 1  # of the dimension, each of which lies on one device
        by_runs = sorted(claims, key=lambda claim: claim.runs)
        for runs, level in itertools.groupby(by_runs, lambda claim: claim.runs):
            if runs % blocks:  # a run would straddle two devices
                return None
            axes = [claim.axis for claim in level]
            cuts += [Cut(axis, runs // shards) for axis in axes]
            count = self.sizes.count(axes)
            shards *= count
            blocks = runs * count
        # What leaves the manual regions is an ordinary JAX array: even, and cut in one run.
        ordinary = self.op.outside or self.op.role is Role.BOUNDARY
        if ordinary and (size % blocks or cuts[-1].runs > 1):
            return None
        if size % blocks and by_runs[-1].runs > 1:  # only a dimension's end can be padded
            return None
        return tuple(cuts)


def strategy_space(
    op: Op, rule: Rule | None, sizes: Sizes, backend: Backend, barred: Axes, whole: bool = False
) -> StrategySpace:
    shapes = [value.shape for value in op.tensors]
    base = [Layout.replicated(len(shape)) for shape in shapes]
    factors: Mapping[Label, Factor] = rule.factors if rule else {}
    for tensor, pin in enumerate(op.tensor_pins):
        base[tensor] = pin.layout.expanded(sizes).effective(shapes[tensor], sizes)
        factors = {
            label: factor
            for label, factor in factors.items()
            if all(place.dim in pin.open for place in factor.places if place.tensor == tensor)
        }
    pinned = {axis for layout in base for axis in layout.axes}
    pinned.update(sizes.expanded(barred), *(sizes.expanded(pin.barred) for pin in op.pins))
    axes = [axis for axis in sizes.sharding_axes if axis not in pinned]
    return StrategySpace(
        op,
        sizes,
        backend,
        rule=rule or Rule(),
        ruled=rule is not None or (bool(barred) and not axes),
        labels=list(factors),
        factors=list(factors.values()),
        shapes=shapes,
        base=tuple(base),
        axes=axes,
        whole=whole,
    )


def _name(label: Label) -> str:
    if isinstance(label, tuple):
        return ".".join(map(_name, label))
    return str(label) if isinstance(label, str | Integral) else ""
