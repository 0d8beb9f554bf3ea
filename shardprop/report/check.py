"""Bounds on a plan, for tests that run without the cluster."""

from __future__ import annotations

from collections.abc import Iterable

from shardprop.errors import ShardingError
from shardprop.plan.data import Collective, Held, PlanData
from shardprop.report.groups import collective_groups, described_repeat
from shardprop.units import parse_bytes, show_bytes

_COLLECTIVES = "all_gather", "all_reduce", "reduce_scatter", "all_to_all", "permute"
_OTHERS = "unruled", "repeated", "gathered"
_MOST_NAMED = 5

Bound = int | str | None


def _collectives(found: Iterable[Collective]) -> list[str]:
    largest = sorted(collective_groups(found), key=lambda c: -c.wire_bytes * c.trips)
    return [
        f"{c.kind} of {show_bytes(c.wire_bytes)} x {c.trips} at {c.source}: {c.reason}"
        for c in largest
    ]


def _values(found: Iterable[Held]) -> list[str]:
    return [
        f"{show_bytes(t.bytes)} in {f'{t.name} {t.type}'.strip()} at {source}"
        for t, source in found
    ]


def _forbidden(plan: PlanData, name: str) -> list[str]:
    if (kind := name.replace("-", "_")) in _COLLECTIVES:
        return _collectives(each for each in plan.collectives if each.kind == kind)
    if kind not in _OTHERS:
        raise ShardingError(
            f"forbid: {name!r} is not a kind of collective. Use any of {[*_COLLECTIVES, *_OTHERS]}."
        )
    if kind == "unruled":
        return list(plan.unruled)
    if plan.details.repeats is None:
        raise ShardingError(
            f"forbid: this plan's file is too old to say what is {kind}. Plan again, and save that."
        )
    found = [each for each in plan.details.repeats if kind == "repeated" or each.gathered_bytes]
    return [f"{each.source}: {described_repeat(each)}" for each in found]


def check(
    plan: PlanData, wire: Bound, peak: Bound, replicated: Bound, forbid: Iterable[str] | str
) -> None:
    faults: dict[str, list[str]] = {}
    if wire is not None and plan.wire_bytes > parse_bytes(wire, "max_wire_bytes"):
        faults[f"It sends {show_bytes(plan.wire_bytes)}, over max_wire_bytes={wire!r}"] = (
            _collectives(plan.collectives)
        )
    if peak is not None and plan.peak_bytes > parse_bytes(peak, "max_peak_bytes"):
        faults[f"Its peak is {show_bytes(plan.peak_bytes)}, over max_peak_bytes={peak!r}"] = (
            _values(plan.details.at_peak)
        )
    if replicated is not None:
        most = parse_bytes(replicated, "max_replicated_bytes")
        if large := _values(held for held in plan.details.replicated if held.tensor.bytes > most):
            faults[f"It replicates values over max_replicated_bytes={replicated!r}"] = large
    for name in [forbid] if isinstance(forbid, str) else forbid:
        if offenders := _forbidden(plan, name):
            faults[f"It has what {name.replace('-', '_')!r} forbids"] = offenders
    if faults:
        lines = [f"The plan for {plan.function} fails its check."]
        for fault, offenders in faults.items():
            lines += [f"{fault}:", *(f"  {each}" for each in offenders[:_MOST_NAMED])]
            if len(offenders) > _MOST_NAMED:
                lines.append(f"  and {len(offenders) - _MOST_NAMED} more")
        raise ShardingError("\n".join(lines))
