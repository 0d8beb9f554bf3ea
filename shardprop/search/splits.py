"""Where it might pay to split an axis. Trying a split takes time, so each needs a reason.

reason                                      example on 64 devices, 8 to a node
a node or a row of a torus ends there       8 x 8: gather across nodes once, within them often
a dimension cannot fill the axis            16 x 4, for 4 heads
much is sent, and blocks are not square     8 x 8: a product sends a quarter as much
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardprop.cost.evaluate import Evaluation
from shardprop.hardware.cluster import Cluster
from shardprop.hardware.streams import CONTENTION
from shardprop.ir.graph import Graph
from shardprop.sharding.layout import Sizes
from shardprop.sharding.mesh import MOST_AXES
from shardprop.sharding.subaxis import SubAxis
from shardprop.strategies.strategy import Strategy, StrategySpace

_WORTH_A_TRY = 0.03  # of the step, if the split saved all that it could
# These bound planning time. In `benchmarks/`, a fourth axis gains only where work is repeated, and
# then much of it.
_USUAL_AXES = 3
_MUCH_REPEATED = 0.2  # of the step
_MOST_SMALL_SIZES = 2


class _Loss(NamedTuple):
    """Time that a split might save, and the sizes of the dimensions at which it is lost."""

    seconds: float
    dims: set[int]


def finer_meshes(graph: Graph, evaluation: Evaluation, fits: bool) -> list[Sizes]:
    """Each splits one axis of the evaluation's mesh in two. The likeliest come first. If the plan
    `fits` in memory, only time is a reason."""
    cluster, step = evaluation.cluster, evaluation.seconds
    sizes, least = cluster.sizes, _WORTH_A_TRY * step if fits else -1
    repeated = list(repeated_work(evaluation))
    much = _total(repeated) > _MUCH_REPEATED * step
    if len(sizes.sharding_axes) >= (MOST_AXES if much else _USUAL_AXES):
        return []
    found: dict[Sizes | None, None] = {}
    stages = {axis for region in graph.staged for axis in region.params["barred"]}
    for axis in (axis for axis in sizes.sharding_axes if axis not in stages):
        size, sent = sizes[axis], list(_sending(graph, evaluation, axis))
        minors = list(_link_changes(cluster, axis)) if _total(sent) > least else []
        for small in _small_sizes(repeated + sent, size, least):
            minors += [small, size // small]
        if _total(repeated + sent) * (1 - 2 / math.sqrt(size)) > least:
            minors += [_squarest(size), size // _squarest(size)]
        if _order_is_free(evaluation, axis):
            minors = [max(minor, size // minor) for minor in minors]
        part = sizes.part(axis)
        for minor in minors:
            if 1 < minor < size:
                name = SubAxis(part.whole, minor, part.stride).name(sizes[part.whole])
                found[sizes.split([name])] = None
    return list(filter(None, found))


def _total(losses: Sequence[_Loss]) -> float:
    return math.fsum(each.seconds for each in losses)


def _factor_sizes(space: StrategySpace) -> set[int]:
    places = [(factor, factor.places[0]) for factor in space.factors if factor.places]
    return {factor.divides or space.shapes[tensor][dim] for factor, (tensor, dim, _) in places}


def repeated_work(evaluation: Evaluation) -> Iterator[_Loss]:
    """What several devices compute alike, or compute on padding."""
    hardware, sizes = evaluation.cluster.hardware, evaluation.cluster.sizes

    def seconds(strategy: Strategy) -> float:
        start = hardware.product_latency if strategy.effort.flops else 0
        return strategy.seconds(hardware) - start

    trips: dict[Strategy, float] = defaultdict(float)
    for op, strategy in evaluation.decisions.strategies.items():
        trips[strategy] += op.trips
    for strategy, count in trips.items():
        space = strategy.space
        if dims := _factor_sizes(space):
            ideal = seconds(space.unsharded) / sizes.count(space.axes)
            yield _Loss(count * max(0, seconds(strategy) - ideal), dims)


def _sending(graph: Graph, evaluation: Evaluation, axis: str) -> Iterator[_Loss]:
    """What the collectives over an axis add to the step, beyond what any launch costs."""
    latency, strategies = evaluation.cluster.hardware.latency, evaluation.decisions.strategies
    for each in evaluation.timeline.launches:
        if axis in each.send.axes and each.seconds:
            felt = each.exposed + CONTENTION * (each.seconds - each.exposed)
            fixed = 0 if each.shared else min(1, latency * each.send.times / each.seconds)
            dims: set[int] = set()
            for x in each.instruction.inputs:
                uses = [x.value.producer, *graph.uses.get(x.value, ())]
                for op in {use.op for use in uses if use}:
                    dims |= _factor_sizes(strategies[op].space)
            yield _Loss(felt * (1 - fixed) * each.expected_trips, dims)


def _link_changes(cluster: Cluster, axis: str) -> Iterator[int]:
    """How many devices along the axis share the first one's node, and each row of its torus."""
    sizes, topology = cluster.sizes, cluster.topology
    stride = sizes.count(list(sizes)[list(sizes).index(axis) + 1 :])
    along = np.arange(sizes[axis]) * stride
    for coordinate in topology.nodes[along], *topology.places[along].T:
        run = int(np.argmax(coordinate != coordinate[0]))
        if run > 1 and sizes[axis] % run == 0:
            yield run


def _small_sizes(losses: Sequence[_Loss], size: int, least: float) -> list[int]:
    """The parts of an axis of this size that could cut a dimension which the whole cannot cut
    evenly, where more than `least` is lost. The most comes first."""
    lost: dict[int, float] = defaultdict(float)
    for seconds, dims in losses:
        for part in {math.gcd(size, dim) for dim in dims} - {1, size}:
            lost[part] += seconds
    parts = [part for part in lost if lost[part] > least]
    return sorted(parts, key=lambda part: (-lost[part], part))[:_MOST_SMALL_SIZES]


def _squarest(size: int) -> int:
    return next(minor for minor in range(math.isqrt(size), 0, -1) if size % minor == 0)


def _order_is_free(evaluation: Evaluation, axis: str) -> bool:
    """Whether 2 x 4 is as good as 4 x 2: all links are alike, and no pin names the axis."""
    topology = evaluation.cluster.topology
    if topology.nodes.any() or topology.places.size:
        return False
    spaces = {strategy.space for strategy in evaluation.decisions.strategies.values()}
    return not any(axis in layout.axes for space in spaces for layout in space.base)
