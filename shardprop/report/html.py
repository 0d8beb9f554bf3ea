"""The plan as one self-contained page. Users' text reaches it as JSON, and is shown as text."""

from __future__ import annotations

import html
import linecache
import os
from collections import defaultdict
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from shardprop.plan.data import PlanData, Tensor
from shardprop.plan.file import as_json, write_atomically
from shardprop.report import groups
from shardprop.sharding.layout import Sizes
from shardprop.units import show_bytes, show_seconds

_CONTEXT = 2  # lines shown around each one that has operations
_MOST_HELD = 8
_MOST_CELLS = 4096  # of a pipeline's drawing


def to_html(plan: PlanData, path: str | os.PathLike[str] | None) -> str:
    def asset(suffix: str) -> str:
        return resources.files(__package__).joinpath(f"page.{suffix}").read_text("utf-8")

    # Escaped, so that any file name can be written, and nothing in it can end its element.
    data = as_json(_data(plan), ensure_ascii=True).replace("<", "\\u003c")
    page = asset("html").replace("/*style*/", asset("css")).replace("/*script*/", asset("js"))
    page = page.replace("/*data*/", data)
    if path is not None:
        write_atomically(Path(path).resolve(), page)
    return page


def notebook_view(plan: PlanData) -> str:
    page = html.escape(to_html(plan, None))
    style = "width:100%;height:720px;border:0"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _tensor(name: str, tensor: Tensor, mesh: Sizes) -> dict[str, Any]:
    layout = tensor.layout.expanded(mesh)
    return {
        "name": name,
        "type": tensor.type,
        "size": show_bytes(tensor.bytes),
        "shape": tensor.shape,
        "dims": layout.dims,
        "partial": layout.partial,
    }


def _pipeline(plan: PlanData) -> dict[str, Any] | None:
    """The first stack's ticks. Each has, for each stage, its micro-batch and chunk, or None."""
    pipeline, stacks = plan.details.rewrites.pipeline, plan.details.stacks
    if not pipeline:
        return None
    trains = any(each.reverse != stacks[0].reverse for each in stacks)
    order = [(tick, backward) for tick, backward in pipeline.order() if trains or not backward]
    ticks = []
    for tick, backward in order[: _MOST_CELLS // pipeline.stages]:
        turn = pipeline.turn(tick, np.arange(pipeline.stages), backward != stacks[0].reverse)
        cells = zip(turn.is_busy, turn.microbatch, turn.chunk)
        ticks.append({"backward": backward, "stages": [x if busy else None for busy, *x in cells]})
    return {"ticks": ticks, "all": len(order), "chunks": pipeline.chunks}


def _data(plan: PlanData) -> dict[str, Any]:
    details, short_source = plan.details, groups.shortener(plan)
    collectives = [
        {
            "exposed": [c.exposed * c.trips, show_seconds(c.exposed * c.trips)],
            "time": [c.seconds * c.trips, show_seconds(c.seconds * c.trips)],
            "kind": [c.kind] * 2,
            "axes": [", ".join(c.axes)] * 2,
            "each": [c.wire_bytes, show_bytes(c.wire_bytes)],
            "trips": [c.trips, str(c.trips)],
            "sent": [c.wire_bytes * c.trips, show_bytes(c.wire_bytes * c.trips)],
            "line": [short_source(c.source)] * 2,
            "why": [c.reason] * 2,
        }
        for c in groups.collective_groups(plan.collectives)
    ]
    ends = groups.tensor_groups(plan.arguments) + groups.tensor_groups(plan.results)
    held = [
        _tensor(t.name or short_source(source), t, plan.fine_mesh) for t, source in details.at_peak
    ]
    rest = plan.peak_bytes - sum(each.tensor.bytes for each in details.at_peak[:_MOST_HELD])
    spans = [
        each._asdict() | {"source": short_source(each.source), "time": show_seconds(each.seconds)}
        for each in details.timeline
    ]
    return {
        "timeline": spans,
        "pipeline": _pipeline(plan),
        "heading": groups.heading(plan),
        "totals": groups.totals(plan),
        "warnings": groups.warnings(plan),
        "mesh": list(plan.fine_mesh.items()),
        "memory": {
            "profile": list(details.memory),
            "peak": [plan.peak_bytes, show_bytes(plan.peak_bytes)],
            "limit": plan.memory_limit and [plan.memory_limit, show_bytes(plan.memory_limit)],
            "held": held[:_MOST_HELD],
            "rest": show_bytes(rest) if rest > 0 else "",
        },
        "tensors": [_tensor(g.name, g.tensor, plan.fine_mesh) for g in ends if g.tensor.shape]
        + held,
        "collectives": collectives,
        "files": _files(plan),
    }


def _files(plan: PlanData) -> list[dict[str, Any]]:
    """The user's lines, each with its largest result, its share of the step, its collectives,
    what it does to save memory, and what it repeats."""
    largest: dict[str, Tensor] = {}
    seconds: dict[str, float] = defaultdict(float)
    sent: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for op in plan.details.operations:
        seconds[op.source] += op.seconds
        for tensor in op.results if not op.name.startswith("port:") else ():
            if op.source not in largest or tensor.bytes > largest[op.source].bytes:
                largest[op.source] = tensor
    for each in plan.collectives:
        seconds[each.source] += each.exposed * each.trips
        sent[each.source][each.kind] += each.wire_bytes * each.trips
    saved: dict[str, list[str]] = defaultdict(list)
    for saving in plan.details.savings:
        saved[saving.source].append(groups.described(saving))
    for repeat in plan.details.repeats or ():
        saved[repeat.source].append(groups.described_repeat(repeat))
    numbers: dict[str, set[int]] = defaultdict(set)
    for file, _, line in (source.rpartition(":") for source in seconds if source):
        numbers[file].update(range(max(int(line) - _CONTEXT, 1), int(line) + _CONTEXT + 1))

    def row(file: str, number: int) -> dict[str, Any]:
        source = f"{file}:{number}"
        spent = seconds.get(source, 0)
        return {
            "number": number,
            # A loaded plan may name any file, and a page is for sharing: show only Python source.
            "text": linecache.getline(file, number).rstrip() if file.endswith((".py", ">")) else "",
            "type": largest[source].type if source in largest else "",
            "time": show_seconds(spent) if spent >= 5e-7 else "",
            "share": spent / (plan.seconds or 1),
            "sent": [f"{kind} {show_bytes(size)}" for kind, size in sent.get(source, {}).items()]
            + saved.get(source, []),
        }

    return [
        {"name": file, "lines": [row(file, n) for n in sorted(lines)]}
        for file, lines in numbers.items()
    ]
