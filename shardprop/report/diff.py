"""What differs between two plans. Source lines do not count."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from shardprop.errors import ShardingError
from shardprop.plan.data import Operation, PlanData, Tensor
from shardprop.report.groups import shortener
from shardprop.units import show_bytes, show_flops, show_seconds

_FIGURES = {
    "wire_bytes": show_bytes,
    "peak_bytes": show_bytes,
    "flops": show_flops,
    "seconds": show_seconds,
}


def diff(old: PlanData, new: PlanData) -> str:
    if not isinstance(new, PlanData):
        raise ShardingError(f"diff takes a Plan, not {new!r}. Open a file with sp.Plan.load.")
    return "\n".join(_lines(old, new))


def _lines(old: PlanData, new: PlanData) -> Iterator[str]:
    if old.fine_mesh != new.fine_mesh:
        yield f"mesh: {old.fine_mesh} -> {new.fine_mesh}"
    if old.hardware != new.hardware:
        yield f"hardware: {old.hardware.name} -> {new.hardware.name}"
    for name, show in _FIGURES.items():
        if (before := getattr(old, name)) != (after := getattr(new, name)):
            yield f"{name}: {show(before)} -> {show(after)}" + (
                f" ({after / before - 1:+.1%})" if before else ""
            )
    yield from _tensors([*old.arguments, *old.results], [*new.arguments, *new.results])
    yield from _collectives("-", old, new)
    yield from _collectives("+", new, old)
    if old.details.graph != new.details.graph:
        yield "the function computes something else"
        return
    if old.microbatches != new.microbatches:
        yield f"microbatches: {old.microbatches} -> {new.microbatches}"
    if old.stages != new.stages:
        yield f"stages: {old.stages} -> {new.stages}"
    ours, theirs = old.details.rewrites, new.details.rewrites
    if ours.pipeline != theirs.pipeline and old.stages == new.stages:
        yield "the pipeline has another timetable"
    if ours.algorithms != theirs.algorithms:
        yield f"algorithms: {list(ours.algorithms)} -> {list(theirs.algorithms)}"
    if (ours.recompute, ours.batch, ours.parts) != (theirs.recompute, theirs.batch, theirs.parts):
        yield "other values are recomputed, or other parts run in pieces"
    if ours != theirs:  # the operations then do not pair up
        return
    if _overlap(old) != _overlap(new):
        yield "collectives overlap with kernels in another way"
    pairs = zip(old.details.interior, new.details.interior)
    if changed := [a for a, b in pairs if _layouts(a) != _layouts(b)]:
        yield f"{len(changed)} operations run in other layouts"


def _overlap(plan: PlanData) -> object:
    details = plan.details
    return details.prefetch, details.interior_first, [op.chunked for op in details.interior]


def _layouts(op: Operation) -> object:
    return op.operands, [tensor.layout for tensor in op.results], op.repeated


def _tensors(old: Sequence[Tensor], new: Sequence[Tensor]) -> Iterator[str]:
    before, after = ({tensor.name: tensor.type for tensor in side} for side in (old, new))
    for name in before | after:
        if before.get(name) != after.get(name):
            yield f"{name}: {before.get(name, 'absent')} -> {after.get(name, 'absent')}"


def _collectives(sign: str, plan: PlanData, other: PlanData) -> Iterator[str]:
    """Those of `plan` that `other` has no match for."""
    matches = Counter(each[:4] for each in other.collectives)
    short_source = shortener(plan)
    for each in plan.collectives:
        matches[each[:4]] -= 1
        if matches[each[:4]] < 0:
            size = f"{show_bytes(each.wire_bytes)} x {each.trips}"
            what = f"{each.kind} over {', '.join(each.axes)}, {size}"
            yield f"{sign} {what} at {short_source(each.source)}: {each.reason}"
