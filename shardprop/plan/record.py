"""Writes down an outcome as the plain data of a `Plan`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from shardprop.cost.memory import Buffer
from shardprop.cost.timeline import tally
from shardprop.hardware.cluster import Cluster
from shardprop.ir.digest import digest
from shardprop.ir.graph import Graph, Op, Value
from shardprop.plan.data import Collective, Details, Held, Operation, Tensor
from shardprop.plan.explain import Explainer
from shardprop.schedule.build import ShardedValue
from shardprop.search.fit import Outcome
from shardprop.sharding.layout import Layout
from shardprop.units import short_dtype, show_bytes
from shardprop.version import VERSION

_PROFILE_POINTS = 200
_MOST_LISTED = 20


def versions() -> dict[str, str]:
    return {"shardprop": VERSION, "jax": jax.__version__}


def _left_replicated(copy: ShardedValue) -> bool:
    """Whether it is passed or computed so. A gathered value shows as a collective instead."""
    made = copy.owner and not copy.moved
    return bool(made and copy.value.shape) and copy.layout == Layout.replicated(
        len(copy.value.shape)
    )


class Recorder:
    def __init__(
        self, graph: Graph, outcome: Outcome, cluster: Cluster, explainer: Explainer
    ) -> None:
        self.graph, self.outcome, self.cluster, self.explainer = graph, outcome, cluster, explainer

    def figures(self) -> dict[str, Any]:
        """The fields of a `Plan` that follow from the outcome alone."""
        total, cluster = tally(self.outcome.program, self.cluster), self.cluster
        collectives = []
        for launch in total.launches:
            task, (kind, axes, size, *_), trips = launch
            why = self.explainer.explain(task, axes)
            collectives.append(Collective(kind, axes, size, trips, *why, launch.seconds(cluster)))
        unruled = {
            op.name for op, strategy in self.outcome.chosen.items() if not strategy.space.ruled
        }
        return {
            "mesh": cluster.sizes,
            "hardware": cluster.hardware,
            "collectives": collectives,
            "flops": total.flops,
            "peak_bytes": self.outcome.memory.peak,
            "compute_seconds": total.compute_seconds,
            "unruled": sorted(unruled),
            "versions": versions(),
            "describe": self.details,
        }

    def tensor(self, name: str, value: Value, layout: Layout) -> Tensor:
        size = int(np.prod(layout.local_shape(value.shape, self.cluster.sizes), dtype=object))
        return Tensor(name, value.shape, short_dtype(value.dtype), layout, size * value.itemsize)

    def details(self) -> Details:
        memory, repeated = self.outcome.memory, dict[Op, tuple[int, ...]]()
        for op, index in self.outcome.repeated:
            repeated[op] = (*repeated.get(op, ()), index)
        operations = [self._operation(op, repeated.get(op, ())) for op in self.graph.nodes]
        several = any(size > 1 for size in self.cluster.sizes.values())
        left = [buffer for buffer in memory.buffers if several and _left_replicated(buffer.copy)]
        replicated = self._held(sorted(left, key=lambda buffer: -buffer.bytes))
        stretches = np.array_split(memory.profile, min(_PROFILE_POINTS, len(memory.profile)))
        profile = [int(each.max()) for each in stretches]
        return Details(
            digest(self.graph), operations, replicated, self._held(memory.at_peak()), profile
        )

    def _operation(self, op: Op, repeated: tuple[int, ...]) -> Operation:
        strategy, count = self.outcome.chosen[op], len(op.inputs)
        tensors = [
            self.tensor(v.name, v, layout) for v, layout in zip(op.tensors, strategy.layouts)
        ]
        flops, traffic, _ = strategy.effort
        seconds = self.cluster.hardware.compute_seconds(flops, traffic) * op.trips
        name = f"port:{op.role}" if op.role else op.name
        operands = tuple(tensor.type for tensor in tensors[:count])
        return Operation(
            name,
            op.origin.source(),
            operands,
            tuple(tensors[count:]),
            seconds,
            strategy.claims,
            repeated,
        )

    def _held(self, buffers: Sequence[Buffer]) -> list[Held]:
        copies, name, source = (
            [b.copy for b in buffers[:_MOST_LISTED]],
            self.explainer.name,
            self.explainer.source,
        )
        return [
            Held(self.tensor(name(c.value), c.value, c.layout), source(c.value)) for c in copies
        ]

    def memory_advice(self) -> str:
        held = self._held(self.outcome.memory.at_peak()[:5])
        lines = [f"  {show_bytes(t.bytes):>10}  {t.name} {t.type}  {source}" for t, source in held]
        return "\n".join([
            "The largest values at the peak are:",
            *lines,
            "Raise memory_limit, donate the state, leave pinned arguments to sp.AUTO, use "
            "jax.checkpoint or a smaller batch, or add devices.",
        ])  # fmt: skip
