"""The time of a program on one device, which runs kernels on one stream and collectives on another.

A collective queues from its `Start`, and stops the kernels at its `Wait` if it has not ended:

    kernels        | x @ w | dy @ v |.......| x @ u |
    collectives    |  all_gather u          |
                                    ^ wait: the rest is *exposed*

On a back end that does not overlap, each `Wait` follows its `Start`, so all is exposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from shardprop.cost.traffic import Traffic
from shardprop.hardware.cluster import Cluster, Send
from shardprop.hardware.streams import Streams
from shardprop.schedule.program import (
    Cast,
    Compute,
    Cond,
    Halos,
    Instruction,
    JoinChunks,
    Patch,
    Program,
    ReadLayer,
    Reshard,
    Scan,
    ShardedValue,
    Start,
    TakeChunk,
    Wait,
    While,
    WriteLayer,
)


@dataclass(slots=True)
class Launch:
    """One collective, for a reshard, an operation's rule or a loop's test.

    Attributes:
        seconds: of one trip, without the latency if it is `shared` with another launch.
        trips, expected_trips: as a plan reports them, and as plans are compared.
        exposed: the part of one trip for which the kernels wait.
    """

    instruction: Instruction
    send: Send
    seconds: float
    trips: int
    expected_trips: float
    shared: bool
    exposed: float = 0


class Span(NamedTuple):
    """An instruction's time on its stream, from the start of its block. A region has its `body`."""

    instruction: Instruction
    start: float
    seconds: float
    send: Send | None = None
    body: Timeline | None = None
    trips: int = 1


@dataclass
class Timeline:
    """Some trip counts are known only when the program runs. Reports give what XLA's own counts
    can be held against: such a loop once, and the dearest branch. `expected_seconds`, by which
    plans are compared, takes `expected_trips` of each."""

    launches: list[Launch] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    flops: float = 0
    seconds: float = 0
    expected_seconds: float = 0

    @property
    def wire_bytes(self) -> float:
        return sum(each.send.wire_bytes * each.trips for each in self.launches)

    @property
    def compute_seconds(self) -> float:
        return self.seconds - sum(each.exposed * each.trips for each in self.launches)


def timeline_of(program: Program, cluster: Cluster, fused: set[ShardedValue]) -> Timeline:
    """`fused` are the values that are never stored."""
    return _Simulation(cluster, fused).run(program)


class _Simulation:
    """Of one block."""

    def __init__(self, cluster: Cluster, fused: set[ShardedValue]) -> None:
        self.cluster, self.fused = cluster, fused
        self.timeline, self.streams, self.traffic = (
            Timeline(),
            Streams(),
            Traffic(fused, cluster.backend),
        )
        self._in_flight: dict[Start, tuple[float, list[Launch]]] = {}
        self._posted: tuple[float, list[Launch]] = 0.0, []
        self._permuted: dict[ShardedValue, tuple[float, list[Launch]]] = {}  # still on their way
        self._halos: set[object] = set()  # sent so far. XLA sends identical ones once.

    def run(self, program: Program) -> Timeline:
        for each in program.instructions:
            self._receive(each.inputs)
            if isinstance(each, Compute):
                self._compute(each)
            elif isinstance(each, Reshard):
                self._copy(each)
            elif isinstance(each, Cast | ReadLayer | WriteLayer | TakeChunk | JoinChunks):
                self._kernel(each, self.cluster.hardware.compute_seconds(0, self.traffic.of(each)))
            elif isinstance(each, Patch):
                self._patch(each)
            elif isinstance(each, Start):
                self._start(each)
            elif isinstance(each, Wait):
                self._wait(*self._in_flight.pop(each.start))
            elif each.bodies:
                self._region(each)
        self._receive(list(self._permuted))
        self.timeline.seconds = self.streams.now
        self.timeline.expected_seconds += self.streams.now
        return self.timeline

    def _kernel(self, instruction: Instruction, seconds: float) -> None:
        if seconds:
            start = self.streams.now
            self.timeline.spans.append(Span(instruction, start, self.streams.compute(seconds)))

    def _copy(self, reshard: Reshard) -> None:
        (result,) = reshard.outputs
        self._kernel(
            reshard, reshard.step.copy_seconds(result.bytes, self.cluster, result.value.shape)
        )

    def _send(self, instruction: Instruction, send: Send, seconds: float, shared: bool) -> Launch:
        launch = Launch(
            instruction, send._replace(times=1), seconds, send.times, send.times, shared
        )
        whole = seconds * send.times
        self.timeline.launches.append(launch)
        self.timeline.spans.append(Span(instruction, self.streams.send(whole) - whole, whole, send))
        return launch

    def _send_and_wait(self, instruction: Instruction, send: Send) -> None:
        launch = self._send(instruction, send, self.cluster.seconds(send._replace(times=1)), False)
        self._wait(self.streams.links_free, [launch])

    def _start(self, start: Start) -> None:
        for reshard in start.reshards:
            self._copy(reshard)
        launches = [
            self._send(reshard, send, seconds, start.merged or reshard is not start.reshards[0])
            for reshard, send, seconds in start.launches(self.cluster)
        ]
        self._in_flight[start] = self.streams.links_free, launches

    def _wait(self, end: float, launches: list[Launch]) -> None:
        """Those that share a launch share the blame."""
        if stall := self.streams.wait(end):
            whole = sum(each.seconds * each.trips for each in launches)
            for each in launches:
                each.exposed += stall * each.seconds / whole if whole else stall / len(launches)

    def _await_halos(self) -> None:
        self._wait(*self._posted)

    def _receive(self, values: Sequence[ShardedValue]) -> None:
        for x in values if self._permuted else ():
            if x in self._permuted:
                self._wait(*self._permuted.pop(x))

    def _drain(self) -> None:
        self._receive(list(self._permuted))
        for end, launches in self._in_flight.values():
            self._wait(end, launches)

    def _compute(self, compute: Compute) -> None:
        if compute.op.name == "ppermute" and self.cluster.backend.overlaps:
            # Only its reader waits for it.
            sends = [self._send(compute, x, self.cluster.seconds(x), False) for x in compute.sends]
            self._permuted[compute.outputs[0]] = self.streams.links_free, sends
            return
        effort, hardware = compute.strategy.effort, self.cluster.hardware
        flops = effort.flops * compute.share
        weighted = flops and flops * hardware.slowdown(effort.passes)
        for send in compute.sends:
            if send.identity:
                operands, *rest = send.identity
                key = *(compute.inputs[index] for index in operands), *rest
                if key in self._halos:
                    continue
                self._halos.add(key)
            if (
                compute.inputs and compute.inputs[0].bits
            ):  # the rule counted in the value's own type
                growth = compute.inputs[0].itemsize / compute.inputs[0].value.itemsize
                send = send._replace(wire_bytes=send.wire_bytes * growth)
            self._await_halos()  # XLA sends one at a time, so only the last is hidden
            self._drain()
            launch = self._send(compute, send, self.cluster.seconds(send._replace(times=1)), False)
            self._posted = self.streams.links_free, [launch]
            if compute.halos is not Halos.POSTED:
                self._await_halos()
        if effort.staged:
            self._kernel(compute, hardware.compute_seconds(0, effort.staged))
        self._kernel(compute, hardware.compute_seconds(weighted, self.traffic.of(compute)))
        self.timeline.flops += flops

    def _patch(self, patch: Patch) -> None:
        self._await_halos()
        hardware, moved = self.cluster.hardware, self.traffic.of(patch)
        self._kernel(patch, hardware.kernel_latency + hardware.compute_seconds(0, moved))

    def _region(self, region: Instruction) -> None:
        inner = [_Simulation(self.cluster, self.fused) for _ in region.bodies]
        if isinstance(region, While) and region.lockstep:
            agreement = Send.ring("all_reduce", region.lockstep, 1, self.cluster.sizes)
            inner[0]._send_and_wait(region, agreement)
        if isinstance(region, Scan):  # about half of the layers are copied, and not made in place
            copied = sum(x.bytes for x in region.layers_written)
            inner[0]._kernel(region, self.cluster.hardware.compute_seconds(0, copied))
        bodies = [each.run(body) for each, body in zip(inner, region.bodies)]
        dearest = max(bodies, key=lambda body: (body.wire_bytes, body.flops))
        for body, block in zip(bodies, region.op.blocks):
            if isinstance(region, Scan):
                self._add_body(region, body, region.length, region.length)
            elif isinstance(region, Cond):
                self._add_body(region, body, int(body is dearest), block.expected_trips)
            else:
                trips = 1 if block.trips is None else block.trips
                self._add_body(region, body, trips, block.expected_trips)

    def _add_body(self, region: Instruction, body: Timeline, trips: int, expected: float) -> None:
        timeline = self.timeline
        if body.launches:
            self._drain()
        timeline.launches += [
            replace(each, trips=each.trips * trips, expected_trips=each.expected_trips * expected)
            for each in body.launches
        ]
        timeline.spans.append(
            Span(region, self.streams.now, body.seconds * trips, None, body, trips)
        )
        timeline.flops += body.flops * trips
        timeline.expected_seconds += body.expected_seconds * expected - body.seconds * trips
        self.streams.now += body.seconds * trips
