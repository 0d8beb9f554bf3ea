"""What a plan recomputes and what it runs in pieces, by source line."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from shardprop.cost.timeline import Span, Timeline
from shardprop.ir.graph import Graph, Op, kin
from shardprop.plan.data import Saving
from shardprop.schedule.program import Compute


def _kernels(timeline: Timeline, trips: int = 1) -> Iterator[tuple[Span, int]]:
    """Each with how often it runs."""
    for span in timeline.spans:
        if span.body:
            yield from _kernels(span.body, trips * span.trips)
        elif not span.send:
            yield span, trips


def _flops(span: Span) -> float:
    each = span.instruction
    return each.share * each.strategy.effort.flops if isinstance(each, Compute) else 0


def _repeats(graph: Graph) -> set[Op]:
    """A twin whose original is no longer needed has only moved."""
    if not any(op.recomputed for op in graph.ops):
        return set()
    originals = {kin(op) for op in graph.ops if not op.recomputed}
    return {op for op in graph.ops if op.recomputed and not op.role and kin(op) in originals}


def _runs(timeline: Timeline, ops: set[Op]) -> dict[Op, tuple[float, float]]:
    """The flops and the seconds of each of these operations, over all trips."""
    found: dict[Op, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    previous = None
    for span, trips in _kernels(timeline) if ops else ():
        if (op := span.instruction.op) in ops:
            flops = (
                0 if span.instruction is previous else _flops(span)
            )  # one kernel may stage another
            found[op] = found[op][0] + trips * flops, found[op][1] + trips * span.seconds
        previous = span.instruction
    return found


def recomputed_flops(graph: Graph, timeline: Timeline) -> float:
    return math.fsum(flops for flops, _ in _runs(timeline, _repeats(graph)).values())


def savings(
    graph: Graph, timeline: Timeline, shown: Callable[[Op], tuple[int, str]]
) -> list[Saving]:
    """`shown` gives the bytes and the type of an operation's result."""
    repeats = _repeats(graph)
    runs, by_line = _runs(timeline, repeats), defaultdict[str, list[Op]](list)
    for op in graph.ops:
        if op in repeats:
            by_line[op.origin.source()].append(op)
    found = []
    for source, ops in by_line.items():
        dearest = max(ops, key=lambda op: runs[op])
        times = round(sum(op.trips for op in ops if op.name == dearest.name))
        totals = (math.fsum(runs[op][i] for op in ops) for i in (0, 1))
        found.append(Saving("recomputed", source, dearest.name, times, *totals))
    for scan in graph.scans:
        if (kind := scan.params.get("pieces")) and kind != "rounds":
            inside = [op for op in scan.walk() if not op.role]
            runs = _runs(timeline, set(inside))
            totals = (math.fsum(each[i] for each in runs.values()) for i in (0, 1))
            found_from = [op for op in inside if op.origin is scan.origin]
            _, what = max(map(shown, found_from or inside), default=(0, ""))
            found.append(Saving(kind, scan.origin.source(), what, scan.params["length"], *totals))
    return sorted(found, key=lambda each: -each.seconds)
