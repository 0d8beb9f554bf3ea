"""Writes down an evaluation as the plain data of a `Plan`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from shardprop.cost.evaluate import Evaluation
from shardprop.cost.memory import Buffer
from shardprop.economy.rewrites import Rewrites
from shardprop.ir.digest import digest
from shardprop.ir.graph import Graph, Op, Use, Value
from shardprop.plan.data import Collective, Details, Held, Operation, Stack, Tensor
from shardprop.plan.explain import Explainer
from shardprop.plan.repeats import repeats
from shardprop.plan.savings import recomputed_flops, savings
from shardprop.plan.spans import drawn_spans, kernel_seconds
from shardprop.schedule.program import Instruction, Reshard, ShardedValue
from shardprop.sharding.layout import Layout
from shardprop.units import short_dtype, show_bytes
from shardprop.version import VERSION

_PROFILE_POINTS = 200
_MOST_LISTED = 20


def versions() -> dict[str, str]:
    return {"shardprop": VERSION, "jax": jax.__version__}


def _left_replicated(x: ShardedValue) -> bool:
    """Whether it is passed or computed so. A gathered value shows as a collective instead."""
    if not x.owner or x.resharded or not x.value.shape:
        return False
    return x.layout == Layout.replicated(len(x.value.shape))


class Recorder:
    """`graph` is the one that was `written`, after the `rewrites`."""

    def __init__(
        self,
        written: Graph,
        rewrites: Rewrites,
        graph: Graph,
        evaluation: Evaluation,
        explainer: Explainer,
    ) -> None:
        self.written = written
        self.rewrites = rewrites
        self.graph = graph
        self.evaluation = evaluation
        self.cluster = evaluation.cluster
        self.explainer = explainer

    def figures(self) -> dict[str, Any]:
        """The fields of a `Plan` that follow from the evaluation alone."""
        timeline, cluster = self.evaluation.timeline, self.cluster
        collectives = []
        for launch in timeline.launches:
            if not launch.trips:  # it is in a cheaper branch, or in a loop that never runs
                continue
            kind, axes, size = launch.send.kind, launch.send.axes, launch.send.wire_bytes
            source, reason = self.explainer.explain(launch.instruction, axes)
            collectives.append(
                Collective(
                    kind,
                    cluster.sizes.merged(axes),
                    size,
                    launch.trips,
                    source,
                    reason,
                    launch.seconds,
                    launch.exposed,
                )
            )
        unruled = {
            op.name
            for op, strategy in self.evaluation.decisions.strategies.items()
            if not strategy.space.ruled
        }
        return {
            "mesh": cluster.sizes.whole,
            "fine_mesh": cluster.sizes,
            "hardware": cluster.hardware,
            "collectives": collectives,
            "flops": timeline.flops,
            "recomputed_flops": recomputed_flops(self.graph, timeline),
            "microbatches": self.rewrites.microbatches,
            "stages": self.rewrites.pipeline.stages if self.rewrites.pipeline else 1,
            "peak_bytes": self.evaluation.memory.peak,
            "compute_seconds": timeline.compute_seconds,
            "unruled": sorted(unruled),
            "versions": versions(),
            "describe": self.details,
        }

    def tensor(self, name: str, value: Value, layout: Layout) -> Tensor:
        size = int(np.prod(layout.local_shape(value.shape, self.cluster.sizes), dtype=object))
        layout = layout.merged(self.cluster.sizes)
        return Tensor(name, value.shape, short_dtype(value.dtype), layout, size * value.itemsize)

    def details(self) -> Details:
        memory, decisions = self.evaluation.memory, self.evaluation.decisions
        timeline = self.evaluation.timeline
        seconds = kernel_seconds(timeline)
        operations = [self._operation(op, seconds.get(op, 0.0)) for op in self.graph.nodes]
        unroll = [decisions.unroll.get(scan, scan.params["unroll"]) for scan in self.graph.scans]
        left = [buffer for buffer in memory.buffers if _left_replicated(buffer.contents)]
        left = left if self.cluster.sizes.sharding_axes else []
        replicated = self._held(sorted(left, key=lambda buffer: -buffer.bytes))
        stretches = np.array_split(memory.profile, min(_PROFILE_POINTS, len(memory.profile)))
        profile = [int(each.max()) for each in stretches]
        return Details(
            digest(self.written),
            operations,
            unroll,
            replicated,
            self._held(memory.at_peak()),
            profile,
            drawn_spans(timeline, self._source),
            decisions.prefetch,
            decisions.interior_first,
            self.rewrites,
            savings(self.graph, timeline, self._result),
            [
                *dict.fromkeys(
                    Stack(x.origin.source(), *x.params["stack"]) for x in self.graph.staged
                )
            ],
            repeats(self.graph, self.evaluation),
        )

    def _result(self, op: Op) -> tuple[int, str]:
        layout = self.evaluation.decisions.layout(Use(op, len(op.inputs)))
        tensor = self.tensor("", op.outputs[0], layout)
        return tensor.bytes, tensor.type

    def _source(self, collective: Instruction) -> str:
        axes = collective.step.axes if isinstance(collective, Reshard) else ()
        return self.explainer.explain(collective, axes)[0]

    def _operation(self, op: Op, seconds: float) -> Operation:
        strategy, count = self.evaluation.decisions.strategies[op], len(op.inputs)
        tensors = [
            self.tensor(v.name, v, layout) for v, layout in zip(op.tensors, strategy.layouts)
        ]
        name = f"port:{op.role}" if op.role else op.name
        operands = tuple(tensor.type for tensor in tensors[:count])
        names, repeated = strategy.space.names, self.evaluation.decisions.repeated
        chunked = self.evaluation.decisions.chunked
        return Operation(
            name,
            op.origin.source(),
            operands,
            tuple(tensors[count:]),
            seconds,
            tuple((names[factor], runs, axis) for factor, runs, axis in strategy.claims),
            tuple(index for index in range(count) if Use(op, index) in repeated),
            tuple(index for index in range(len(tensors)) if Use(op, index) in chunked),
        )

    def _held(self, buffers: Sequence[Buffer]) -> list[Held]:
        held = []
        for buffer in buffers[:_MOST_LISTED]:
            value = buffer.contents.value
            name = self.explainer.name(value)
            if name and buffer.contents.resharded:
                name = f"resharded copy of {name}"
            tensor = self.tensor(name, value, buffer.contents.layout)
            held.append(Held(tensor, self.explainer.source(value)))
        return held

    def memory_advice(self) -> str:
        held = self._held(self.evaluation.memory.at_peak()[:5])
        lines = [f"  {show_bytes(t.bytes):>10}  {t.name} {t.type}  {source}" for t, source in held]
        return "\n".join([
            "The largest values at the peak are:",
            *lines,
            "Raise memory_limit, donate the state, leave pinned arguments to sp.AUTO, allow "
            "remat and microbatches, use a smaller batch, or add devices.",
        ])  # fmt: skip
