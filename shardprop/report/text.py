"""The plan on one screen, and the annotated program."""

from __future__ import annotations

import io
import shutil
from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from shardprop.plan.data import PlanData
from shardprop.report import groups
from shardprop.units import show_bytes, show_flops, show_seconds

_MOST_ARGUMENTS, _MOST_COLLECTIVES, _MOST_REPLICATED = 10, 8, 3
_MOST_SAVINGS, _MOST_REPEATS = 6, 4
_WIDTHS = 100, 160


def _table(
    title: str, columns: str, rows: Iterable[Sequence[str]], more: str = ""
) -> list[RenderableType]:
    """A column named with `>` is aligned right, and with `~` may wrap. Cells are never markup."""
    specs = [
        Column(
            name.strip(">~"),
            justify="right" if ">" in name else "left",
            no_wrap="~" not in name,
            overflow="fold",
        )
        for name in columns.split()
    ]
    table = Table(*specs, box=None, header_style="dim", padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(Text, row))
    if not table.rows:
        return []
    parts: list[RenderableType] = [Text(f"\n{title}", "bold"), table]
    return [*parts, Text(f"  {more}", "dim")] if more else parts


def summary(plan: PlanData) -> Group:
    short_source = groups.shortener(plan)
    parts: list[RenderableType] = [
        Text(groups.heading(plan), "bold"),
        Text("Modelled, for one device and one call:", "dim"),
    ]
    parts += [Text(f"  {name:9} {figure}") for name, figure in groups.totals(plan).items()]

    tensors = groups.tensor_groups(plan.arguments)
    rest = tensors[_MOST_ARGUMENTS:]
    leaves, size = sum(g.members for g in rest), sum(g.bytes for g in rest)
    parts += _table(
        "Arguments",
        "path~ >leaves type~ spec~ >size",
        (
            (
                g.name,
                str(g.members),
                f"{g.tensor.dtype}{list(g.tensor.shape)}".replace(" ", ""),
                _spec(g),
                show_bytes(g.bytes),
            )
            for g in tensors[:_MOST_ARGUMENTS]
        ),
        f"and {leaves} more leaves, {show_bytes(size)}" if rest else "",
    )

    collectives = groups.collective_groups(plan.collectives)
    others = collectives[_MOST_COLLECTIVES:]
    trips, seconds = sum(c.trips for c in others), sum(c.seconds * c.trips for c in others)
    parts += _table(
        "Dearest collectives",
        ">exposed >time kind >each >trips line why~",
        (
            (
                show_seconds(c.exposed * c.trips),
                show_seconds(c.seconds * c.trips),
                c.kind,
                show_bytes(c.wire_bytes),
                str(c.trips),
                short_source(c.source),
                c.reason,
            )
            for c in collectives[:_MOST_COLLECTIVES]
        ),
        f"and {trips} more, {show_seconds(seconds)}" if others else "",
    )

    savings, further = plan.details.savings[:_MOST_SAVINGS], plan.details.savings[_MOST_SAVINGS:]
    parts += _table(
        "To save memory",
        ">time >flops line what~",
        (
            (
                show_seconds(s.seconds),
                show_flops(s.flops),
                short_source(s.source),
                groups.described(s),
            )
            for s in savings
        ),
        f"and {len(further)} more lines, {show_seconds(sum(s.seconds for s in further))}"
        if further
        else "",
    )

    repeats = plan.details.repeats or []
    parts += _table(
        "Work that is not spread",
        ">lost line what~",
        (
            (show_seconds(each.seconds), short_source(each.source), groups.described_repeat(each))
            for each in repeats[:_MOST_REPEATS]
        ),
        f"and {len(repeats) - _MOST_REPEATS} more lines" if repeats[_MOST_REPEATS:] else "",
    )

    replicated = groups.large_replicated(plan)[:_MOST_REPLICATED]
    rows = (
        (show_bytes(t.bytes), f"{t.name} {t.type}".strip(), short_source(source))
        for t, source in replicated
    )
    parts += _table("Large values left replicated", ">size value~ line", rows)
    parts += [Text(f"\n{warning}", "yellow") for warning in groups.warnings(plan)]
    return Group(*parts)


def _spec(group: groups.TensorGroup) -> str:
    layout = group.tensor.layout
    return str(layout.partition_spec()) + "".join(f" +{axis}" for axis in layout.partial)


def summary_text(plan: PlanData) -> str:
    width = min(max(shutil.get_terminal_size((140, 50)).columns, _WIDTHS[0]), _WIDTHS[1])
    file = io.StringIO()
    Console(file=file, width=width, color_system=None, force_jupyter=False).print(summary(plan))
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def program_text(plan: PlanData) -> str:
    lines, short_source = [], groups.shortener(plan)
    for op in plan.details.operations:
        results = ", ".join(f"{tensor.name} {tensor.type}".strip() for tensor in op.results)
        call = f"{results or '()'} = {op.name}({', '.join(op.operands)})"
        lines.append(f"{call}  # {short_source(op.source)}" if op.source else call)
    return "\n".join(lines)
