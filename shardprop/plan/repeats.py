"""The lines whose work several devices repeat, because no layout or algorithm spread it."""

from __future__ import annotations

import math
from collections import defaultdict

from shardprop.cost.evaluate import Evaluation
from shardprop.ir.graph import Graph, Op, Value
from shardprop.plan.data import Repeat
from shardprop.plan.explain import noun
from shardprop.plan.spans import kernel_seconds
from shardprop.schedule.program import Reshard
from shardprop.strategies.strategy import Strategy

_LEAST_SHARE = 0.01  # of the step. Nor is a line named that loses less than one launch would cost.


def _copies(strategy: Strategy) -> int:
    """How many devices compute the same."""
    claimed = {claim.axis for claim in strategy.claims}
    return strategy.space.sizes.count([x for x in strategy.space.axes if x not in claimed])


def repeats(graph: Graph, evaluation: Evaluation) -> list[Repeat]:
    """The most time that is lost comes first."""
    seconds, gathered = kernel_seconds(evaluation.timeline), _gathered(evaluation)
    copies = {op: _copies(evaluation.decisions.strategies[op]) for op in graph.ops}
    by_line: dict[str, dict[Op, float]] = defaultdict(dict)
    for op in graph.ops:
        if copies[op] > 1:
            # A gather costs the same before a cheap operation as after it, so it may lie upstream.
            most = max((gathered[value] for value in op.inputs), default=0)
            gathered.update({value: max(gathered[value], most) for value in op.outputs})
            if seconds.get(op):
                by_line[op.origin.source()][op] = seconds[op] * (1 - 1 / copies[op])
    least = max(_LEAST_SHARE * evaluation.timeline.seconds, evaluation.cluster.hardware.latency)
    found = []
    for source, lost in by_line.items():
        if (total := math.fsum(lost.values())) >= least:
            worst = max(lost, key=lost.__getitem__)
            size = max((gathered[value] for value in worst.inputs), default=0)
            found.append(Repeat(source, noun(worst), copies[worst], total, size))
    return sorted(found, key=lambda each: -each.seconds)


def _gathered(evaluation: Evaluation) -> dict[Value, int]:
    """The bytes of each value that a device has once it has gathered it."""
    found: dict[Value, int] = defaultdict(int)
    for launch in evaluation.timeline.launches:
        if isinstance(launch.instruction, Reshard) and launch.send.kind == "all_gather":
            (result,) = launch.instruction.outputs
            value = result.owner.value if result.owner else result.value
            found[value] = max(found[value], result.bytes)
    return found
