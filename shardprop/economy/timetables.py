"""The pipelines that are worth a search, by a rough estimate of their time.

A search takes a second or so, and there are thousands of ways to choose the stages, micro-batches,
chunks and lag. The estimate only ranks those. It knows nothing of layouts, and takes a stage to
split its rows as far as they go, and the products beyond that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from shardprop.hardware.cluster import Cluster
from shardprop.hardware.streams import CONTENTION
from shardprop.ir.graph import Op, Role
from shardprop.passes.casts import is_weight
from shardprop.passes.scans import ports_of
from shardprop.pieces.choose import described
from shardprop.pipeline.stacks import NoPipeline, Stacks
from shardprop.pipeline.timetable import Pipeline
from shardprop.sharding.layout import Axes, Sizes
from shardprop.sharding.mesh import MOST_AXES
from shardprop.sharding.subaxis import SubAxis

_MOST_CHUNKS = 16
_MOST_UNROLLED = 4  # layers in a chunk whose sends lag: a bound on planning and compiling time
# Guesses, after a transformer's layer: the passes over a weight or its gradient for each
# micro-batch, and the collectives on the carry that tensor parallelism leaves exposed.
_WEIGHT_PASSES = 3
_COLLECTIVES = 3


class _Work(NamedTuple):
    """Of one scan and the whole batch. Seconds and bytes are those of all devices together.

    Attributes:
        kernels: of one layer.
        carried, returned: the carries, and those of them whose last values are read.
        weights: with their gradients.
        in_place: whether the weights are arguments that can lie on their stages.
    """

    layers: int
    times: float
    seconds: float
    kernels: int
    carried: int
    returned: int
    weights: int
    in_place: bool


@dataclass
class Timetables:
    """`cluster` has the mesh that the graph's pins need. Unless it `may_split`, that is final."""

    stacks: Stacks
    cluster: Cluster
    may_split: bool

    def likeliest(
        self, stages: int | None, microbatches: int | None
    ) -> list[tuple[float, Pipeline]]:
        """The best for each number of stages and of micro-batches, with the seconds of its stacks.
        The fastest come first. Raises if so many `stages` are not possible."""
        found = []
        for count in [stages] if stages else _divisors(self._devices)[1:]:
            try:
                axes = self._axes(count)
            except NoPipeline:
                if stages:
                    raise
                continue
            cluster = self._on(axes)
            for pieces in [microbatches] if microbatches else _divisors(self.stacks.batch.size)[1:]:
                variants = self._variants(Pipeline(axes, count, pieces))
                found.append(min((self._seconds(each, cluster), each) for each in variants))
        return sorted(found)

    @property
    def even_seconds(self) -> float:
        """Of the stacks, if all devices shared their kernels evenly."""
        return math.fsum(each.times * each.seconds for each in self._works) / self._devices

    @property
    def _devices(self) -> int:
        return math.prod(self.cluster.sizes.values())

    @cached_property
    def _works(self) -> list[_Work]:
        return [*map(self._work, self.stacks.scans)]

    def _work(self, scan: Op) -> _Work:
        on_batch, axis, hardware = (
            self.stacks.on_batch,
            self.stacks.finder.axis(2),
            self.cluster.hardware,
        )
        alone = {op: axis.space(op).unsharded for op in scan.walk() if not op.role}
        times = scan.outputs[0].trips
        seconds = math.fsum(op.trips * each.seconds(hardware) for op, each in alone.items())
        carries = [port for port in ports_of(scan, Role.CARRY) if port in on_batch]
        weights = [port.inputs[0] for port in ports_of(scan, Role.SCANNED) if port not in on_batch]
        totals = [port.outputs[0] for port in ports_of(scan, Role.STACKED) if port not in on_batch]
        largest = max(weights, key=lambda value: value.bytes, default=None)
        return _Work(
            scan.params["length"],
            times,
            seconds / times,
            sum(bool(each.effort.flops) for each in alone.values()),
            sum(port.inputs[0].bytes for port in carries),
            sum(
                port.inputs[0].bytes
                for port in carries
                if port.outputs[1] in self.stacks.finder.graph.uses
            ),
            sum(value.bytes for value in weights + totals),
            largest is None or is_weight(largest),
        )

    def _variants(self, plain: Pipeline) -> Iterator[Pipeline]:
        layers = min(each.layers for each in self._works)
        for chunks in range(1, min(layers // plain.stages or 1, _MOST_CHUNKS) + 1):
            for lag in (1, 2) if self.cluster.backend.overlaps else (1,):
                found = plain._replace(chunks=chunks, lag=lag)
                each = max(found.layers_in_chunk(work.layers) for work in self._works)
                if not found.microbatches % found.group and (lag == 1 or each <= _MOST_UNROLLED):
                    yield found

    def _by_rows(self, pipeline: Pipeline) -> int:
        """How many ways a stage can split a micro-batch's rows."""
        rows = self.stacks.batch.size // pipeline.microbatches
        return math.gcd(self._devices // pipeline.stages, rows)

    def mesh(self, pipeline: Pipeline) -> Sizes:
        """The one that the estimate takes: a stage's rows lie on major axes, and its products on
        the others."""
        on_stages = replace(self, cluster=self._on(pipeline.axes))
        sizes = on_stages.cluster.sizes
        others = [axis for axis in sizes.sharding_axes if axis not in pipeline.axes]
        return sizes.split(on_stages._major_parts(self._by_rows(pipeline), others)) or sizes

    def _seconds(self, pipeline: Pipeline, cluster: Cluster) -> float:
        hardware, count = cluster.hardware, pipeline.microbatches
        members = self._devices // pipeline.stages
        by_rows = self._by_rows(pipeline)
        by_products = members // by_rows
        between = cluster.rates("permute", pipeline.axes)
        near = cluster.rates_among("all_gather", range(by_products))
        far = cluster.rates_among("all_gather", range(0, members, by_products))
        total = 0.0
        for work in self._works:
            weights, carried = work.weights / work.layers / members, work.carried / count / members
            layer = work.seconds / work.layers / count / members
            layer += work.kernels * hardware.product_latency
            layer += hardware.compute_seconds(0, _WEIGHT_PASSES * weights * by_rows)
            if by_products > 1:
                layer += _COLLECTIVES * (
                    near.latency + carried * (by_products - 1) / near.bandwidth
                )
            each = pipeline.layers_in_chunk(work.layers)
            send = between.latency + carried / between.bandwidth
            # A stage's own collectives queue behind a send, so only its first kernel hides that.
            beside = (each * layer if members == 1 else layer / work.kernels) * (pipeline.lag > 1)
            seconds = pipeline.ticks * (each * layer - beside + _beside(beside, send, cluster))
            # Weights are gathered once, gradients reduced once, and the last results spread.
            seconds += each * pipeline.chunks * weights * (by_rows - 1) / far.bandwidth
            seconds += work.returned / members / between.bandwidth
            if not work.in_place or each * pipeline.stages != work.layers:
                seconds += work.weights / self._devices / between.bandwidth / 2
            total += work.times * seconds
        return total

    def _on(self, axes: Axes) -> Cluster:
        sizes = self.cluster.sizes.split(axes)
        assert sizes
        return self.cluster.on(sizes)

    def _axes(self, stages: int) -> Axes:
        sizes = self.cluster.sizes
        for scan in self.stacks.scans:
            # The user counts a layer that runs outside the stack too. Its stage is all padding.
            if stages > (layers := scan.params["length"] + scan.params.get("left_out", 0)):
                raise NoPipeline(
                    f"the stack at {scan.origin.source()} has only {layers} layers. Give fewer "
                    "stages."
                )
        pinned = {
            axis: op
            for each in self.stacks.scans
            for op in each.walk()
            for pin in op.pins
            for axis in sizes.expanded(pin.layout.axes)
        }
        free = [axis for axis in sizes.sharding_axes if axis not in pinned]
        found = [axes for i in range(len(free)) if (axes := self._major_parts(stages, free[i:]))]
        if found:
            return min(found, key=self._unfitness)
        if pinned and self._major_parts(stages, sizes.sharding_axes):
            raise NoPipeline(
                f"the {described(next(iter(pinned.values())))} shards a layer over the axes that "
                'the stages would need. Leave them one, or pass constraints="ignore".'
            )
        whole = " of whole axes" * (not self.may_split)
        raise NoPipeline(
            f"the mesh {sizes.whole} has no part{whole} with {stages} devices. Give a number that "
            "divides it."
        )

    def _unfitness(self, axes: Axes) -> tuple[float, ...]:
        """Best are those along which the user has pinned the layers, and then those that leave a
        stage the fastest links, and that other pins do not use."""
        cluster, layers = self._on(axes), {each.layers for each in self._works}
        along, across = 0, 0
        for port in self.stacks.finder.graph.arguments:
            for pin, value in zip(port.pins, port.outputs):
                for dim, cuts in enumerate(pin.layout.expanded(cluster.sizes).dims):
                    if any(cut.axis in axes for cut in cuts):
                        is_stack = not dim and value.shape[0] in layers and len(value.shape) > 2
                        along, across = along + is_stack, across + (not is_stack)
        return -along, -_within(cluster, axes), across, len(cluster.sizes), len(axes)

    def _major_parts(self, stages: int, axes: Sequence[str]) -> Axes:
        """As much of each axis in turn as divides the stages. Empty if that is not all of them."""
        sizes, found = self.cluster.sizes, []
        for axis in axes:
            size, part = math.gcd(stages, sizes[axis]), sizes.part(axis)
            if size > 1 and (self.may_split or size == part.size):
                found.append(SubAxis(part.whole, size, part.span // size).name(sizes[part.whole]))
                stages //= size
        finer = sizes.split(found)
        return (
            tuple(found) if stages == 1 and finer and len(finer.sharding_axes) <= MOST_AXES else ()
        )


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if not number % each]
    return sorted({*small, *(number // each for each in small)})


def _within(cluster: Cluster, axes: Axes) -> float:
    """The bandwidth of a gather on one stage."""
    others = tuple(axis for axis in cluster.sizes.sharding_axes if axis not in axes)
    return cluster.rates("all_gather", others).bandwidth if others else math.inf


def _beside(computing: float, sending: float, cluster: Cluster) -> float:
    if not cluster.backend.overlaps:
        return computing + sending
    return max(computing + CONTENTION * min(sending, computing), sending)
