"""Folds a plan's long lists into the few rows that a reader needs."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from shardprop.pipeline.timetable import Pipeline
from shardprop.plan.data import Collective, Held, PlanData, Repeat, Saving, Tensor
from shardprop.units import show_bytes, show_flops, show_seconds

_LARGE_SHARE = 0.02  # of the peak
_LARGE_BYTES = 1 << 16
_MOST_LINES = 3


class TensorGroup(NamedTuple):
    name: str
    tensor: Tensor  # the first
    members: int

    @property
    def bytes(self) -> int:
        return self.tensor.bytes * self.members


def _unnumbered(text: str) -> str:
    """`layers/3/w` and `Dense_3/kernel` without the layer's number."""
    return re.sub(r"(?<=[/_])\d+(?=/)", "*", text)


def _common_name(paths: Sequence[str]) -> str:
    """One name for paths that end alike, such as a parameter and its optimizer state."""
    parts = [path.split("/") for path in dict.fromkeys(map(_unnumbered, paths))]
    if len(parts) == 1:
        return paths[0] if len(paths) == 1 else "/".join(parts[0])
    shortest = min(parts, key=len)
    head = next((i for i, names in enumerate(zip(*parts)) if len(set(names)) > 1), len(shortest))
    ends = enumerate(zip(*(each[: head - 1 if head else None : -1] for each in parts)))
    tail = next((i for i, names in ends if len(set(names)) > 1), len(shortest) - head)
    name = "/".join([*shortest[:head], "**", *shortest[len(shortest) - tail :]])
    return re.sub(r"(\*/)+\*\*", "**", name)


def tensor_groups(tensors: Iterable[Tensor]) -> list[TensorGroup]:
    """Tensors of one type and layout whose paths end alike, largest first."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        root, *rest = _unnumbered(tensor.name).split("/")
        last = rest[-1:]
        if len(rest) > 2 and rest[-1] in ("w", "b", "kernel", "bias", "weight", "scale"):
            last = rest[-2:]
        groups.setdefault((root, *last, tensor.type), []).append(tensor)
    found = [
        TensorGroup(_common_name([t.name for t in each]), each[0], len(each))
        for each in groups.values()
    ]
    return sorted(found, key=lambda group: -group.bytes)


def collective_groups(collectives: Iterable[Collective]) -> list[Collective]:
    """Those of repeated layers as one, with their trips added up. The most exposed come first."""
    groups: dict[object, list[Collective]] = {}
    for each in collectives:
        key = each.kind, each.axes, each.wire_bytes, each.source, _unnumbered(each.reason)
        groups.setdefault(key, []).append(each)
    found = []
    for first, *others in groups.values():
        trips = first.trips + sum(each.trips for each in others)
        seconds = math.fsum(each.seconds * each.trips for each in (first, *others)) / trips
        exposed = math.fsum(each.exposed * each.trips for each in (first, *others)) / trips
        reason = (
            first.reason
            if all(c.reason == first.reason for c in others)
            else _unnumbered(first.reason)
        )
        found.append(first._replace(trips=trips, seconds=seconds, exposed=exposed, reason=reason))
    return sorted(found, key=lambda each: (-each.exposed * each.trips, -each.seconds * each.trips))


def large_replicated(plan: PlanData) -> list[Held]:
    least = max(_LARGE_SHARE * plan.peak_bytes, _LARGE_BYTES)
    return [held for held in plan.details.replicated if held.tensor.bytes >= least]


def heading(plan: PlanData) -> str:
    axes = []
    for axis, size in plan.mesh.items():
        parts = plan.fine_mesh.expanded([axis])
        axes.append(f"{axis}={size}" + (f" split into {' and '.join(parts)}" if parts[1:] else ""))
    mesh = ", ".join(axes)
    devices = math.prod(plan.mesh.values())
    return f"Plan for {plan.function} on {devices} devices ({mesh}; {plan.hardware.name})"


def warnings(plan: PlanData) -> list[str]:
    found = []
    if plan.hardware.guessed:
        found.append(
            f"The hardware is a guess. {plan.hardware.guessed} Pass hardware=, such as "
            "sp.Hardware.measure(mesh)."
        )
    if plan.unruled:
        found.append(
            f"No rule, so replicated: {', '.join(plan.unruled)}. See sp.register_rule and sp.local."
        )
    return found


def totals(plan: PlanData) -> dict[str, str]:
    """Modelled, for one device and one call."""
    time = show_seconds(plan.seconds)
    if plan.flops:
        time += f", at {plan.flops / plan.hardware.flops / plan.seconds:.0%} of the peak flops"
    exposed = f"{show_seconds(plan.exposed_seconds)} of {show_seconds(plan.communication_seconds)}"
    limit = f" of {show_bytes(plan.memory_limit)}" if plan.memory_limit is not None else ""
    launches = sum(each.trips for each in plan.collectives)
    found = {
        "time": time,
        "exposed": f"{exposed} of communication{_exposed_lines(plan)}",
        "sent": f"{show_bytes(plan.wire_bytes)} in {launches} collectives",
        "peak": show_bytes(plan.peak_bytes) + limit,
        "products": show_flops(plan.flops),
    }
    if algorithms := plan.details.rewrites.algorithms:
        found["rewritten"] = "; ".join(algorithms)
    if pipeline := plan.details.rewrites.pipeline:
        found["pipeline"] = _pipeline(plan, pipeline)
    if plan.details.savings:
        found["saving"] = _savings(plan)
    return found


def _pipeline(plan: PlanData, pipeline: Pipeline) -> str:
    short, stacks = shortener(plan), plan.details.stacks
    places = dict.fromkeys(f"the {each.layers} layers at {short(each.source)}" for each in stacks)
    found = [
        f"{pipeline.stages} stages over {' and '.join(pipeline.axes)}, for {' and '.join(places)}",
        f"{pipeline.microbatches} micro-batches"
        if pipeline.microbatches > 1
        else "no micro-batches",
    ]
    if pipeline.alive < pipeline.microbatches:
        found[-1] += f", {pipeline.alive} alive at once"
    if pipeline.chunks > 1:
        found.append(f"interleaved {pipeline.chunks} times")
    if pipeline.lag > 1:
        found.append("sends overlap")
    return "; ".join([*found, f"bubble {pipeline.bubble:.0%}"])


def _savings(plan: PlanData) -> str:
    kinds = [each.kind for each in plan.details.savings]
    again = math.fsum(each.seconds for each in plan.details.savings if each.kind == "recomputed")
    found = [f"{plan.microbatches} micro-batches"] if "microbatches" in kinds else []
    if count := kinds.count("pieces"):
        found.append("1 part in pieces" if count == 1 else f"{count} parts in pieces")
    if plan.recomputed_flops:
        share = plan.recomputed_flops / plan.flops
        found.append(f"{share:.0%} of the products recomputed, in {show_seconds(again)}")
    elif "recomputed" in kinds:
        found.append(f"cheap values recomputed, in {show_seconds(again)}")
    return "; ".join(found)


def described(saving: Saving) -> str:
    if saving.kind == "recomputed":
        what = "the matrix product" if saving.what == "dot_general" else saving.what
        return f"recomputes {what}" + (f", {saving.times} times" if saving.times > 1 else "")
    pieces = "micro-batches" if saving.kind == "microbatches" else "pieces"
    return f"runs in {saving.times} {pieces} of {saving.what}"


def described_repeat(repeat: Repeat) -> str:
    gathered = f", on {show_bytes(repeat.gathered_bytes)} gathered" if repeat.gathered_bytes else ""
    return f"{repeat.copies} devices each compute the same {repeat.what}{gathered}"


def _exposed_lines(plan: PlanData) -> str:
    by_line: dict[str, float] = defaultdict(float)
    for each in plan.collectives:
        if each.source and each.exposed:
            by_line[each.source] += each.exposed * each.trips
    worst, short = sorted(by_line, key=lambda line: -by_line[line])[:_MOST_LINES], shortener(plan)
    listed = ", ".join(f"{show_seconds(by_line[line])} at {short(line)}" for line in worst)
    return listed and f": {listed}"


def shortener(plan: PlanData) -> Callable[[str], str]:
    """Gives a source line with its file's name, and as many folders as tell two of a name apart."""
    sources = {each.source for each in plan.collectives}
    sources |= {each.source for each in plan.details.operations}
    files = {_parts(source.rpartition(":")[0]) for source in sources}

    @cache
    def short(source: str) -> str:
        file, colon, line = source.rpartition(":")
        parts, count = _parts(file), 1
        while any(other != parts and other[-count:] == parts[-count:] for other in files):
            count += 1
        return "/".join(parts[-count:]) + colon + line

    return short


def _parts(file: str) -> tuple[str, ...]:
    return tuple(file.replace("\\", "/").split("/"))
