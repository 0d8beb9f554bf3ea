"""The collectives and the work in a scheduled program."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from shardprop.hardware.backend import is_narrow_float
from shardprop.hardware.cluster import Cluster, Send
from shardprop.schedule.build import Program, Task, lockstep_axes


class Launch(NamedTuple):
    task: Task
    send: Send
    trips: int

    def seconds(self, cluster: Cluster) -> float:
        latency, _ = cluster.rates(self.send.kind, self.send.axes)
        return cluster.seconds(self.send) - latency * self.task.batched


@dataclass
class Tally:
    """Totals for one device. A loop of unknown length counts once, a branch at its dearest."""

    launches: list[Launch] = field(default_factory=list)
    flops: float = 0
    compute_seconds: float = 0

    @property
    def wire_bytes(self) -> float:
        return math.fsum(each.send.wire_bytes * each.trips for each in self.launches)

    def add(self, other: Tally, trips: int) -> None:
        self.launches += [
            each._replace(trips=each.trips * trips) for each in other.launches if trips
        ]
        self.flops += other.flops * trips
        self.compute_seconds += other.compute_seconds * trips


def tally(program: Program, cluster: Cluster) -> Tally:
    total, seen = Tally(), set()
    for task in program.tasks:
        sends = []
        if task.step:
            copy, itemsize = task.inputs[0], task.inputs[0].itemsize
            on_cpu = cluster.backend.reduces_narrow_floats_wide
            if on_cpu and task.step.adds and not copy.read and is_narrow_float(copy.dtype):
                itemsize *= 2
            sends = task.step.sends(copy.value.shape, itemsize, cluster.sizes)
        elif task.strategy:
            flops, traffic, sends = task.strategy.effort
            if sends and task.inputs and task.inputs[0].bits:  # halos of widened terms
                growth = task.inputs[0].itemsize / task.inputs[0].value.itemsize
                sends = [send._replace(wire_bytes=send.wire_bytes * growth) for send in sends]
            total.flops += flops
            total.compute_seconds += cluster.hardware.compute_seconds(flops, traffic)
        elif task.bodies:
            _add_region(total, task, cluster)
        for send in sends:
            if send.identity:  # XLA runs identical collectives once
                key = *(task.inputs[index] for index in send.identity[0]), send.identity[1:]
                if key in seen:
                    continue
                seen.add(key)
            total.launches.append(Launch(task, send._replace(times=1), send.times))
    return total


def _add_region(total: Tally, task: Task, cluster: Cluster) -> None:
    bodies = [tally(body, cluster) for body in task.bodies]
    if task.op.name == "cond":
        total.add(max(bodies, key=lambda body: (body.wire_bytes, body.flops)), 1)
        return
    if task.op.name == "while" and (axes := lockstep_axes(task)):
        bodies[0].launches.append(Launch(task, Send.ring("all_reduce", axes, 1, cluster.sizes), 1))
    for body, block in zip(bodies, task.op.blocks):
        total.add(body, 1 if block.trips is None else block.trips)
