"""Measure shardprop beside JAX: `python -m benchmarks [--only steps,calls]`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import rich
from absl import app, flags
from matplotlib.figure import Figure
from rich.markdown import Markdown

import shardprop as sp
from benchmarks import algorithms, fitting, gloo, h100, interfaces, meshes, planning, stages, steps
from benchmarks.measure import Table

SECTIONS = {
    "steps": steps.in_process,
    "gloo": gloo.across_processes,
    "stages": gloo.with_stages,
    "predictions": steps.predictions,
    "uneven": steps.uneven,
    "fitting": fitting.on_cpus,
    "algorithms": algorithms.on_cpus,
    "first": planning.first_results,
    "planning": planning.large_models,
    "meshes": meshes.flat_meshes,
    "calls": interfaces.calls,
    "reshard": interfaces.reshards,
    "tools": interfaces.tools,
    "h100": h100.clusters,
    "plain": fitting.on_h100s,
    "pipelined": stages.on_h100s,
    "decoders": algorithms.on_h100s,
}
ONLY = flags.DEFINE_list("only", list(SECTIONS)[:-4], f"Sections, out of {', '.join(SECTIONS)}.")
OUT = flags.DEFINE_string("out", "build/bench", "The folder for results.md and results.png.")
flags.register_validator(
    "only", lambda names: set(names) <= set(SECTIONS), f"choose from {list(SECTIONS)}"
)


def markdown(table: Table) -> str:
    def cell(value: Any) -> str:
        return (
            ""
            if value is None
            else value
            if isinstance(value, str)
            else f"{value:.{2 if value < 100 else 0}f}"
        )

    columns = list(
        dict.fromkeys(key for row in table.rows for key, value in row.items() if value is not None)
    )
    lines = [
        columns,
        ["---"] + ["--:"] * (len(columns) - 1),
        *([cell(row.get(c)) for c in columns] for row in table.rows),
    ]
    return f"### {table.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(tables: Sequence[Table], path: Path) -> None:
    bars = [{row["case"]: row[t.plotted] for row in t.rows if row.get(t.plotted)} for t in tables]
    heights = [len(each) + 3 for each in bars]
    figure = Figure((9, 0.19 * sum(heights)), layout="constrained")
    axes = figure.subplots(len(tables), sharex=True, height_ratios=heights, squeeze=False)[:, 0]
    for axis, table, ratios in zip(axes, tables, bars):
        colours = ["#2f6fde" if ratio >= 1 else "#c2410c" for ratio in ratios.values()]
        drawn = axis.barh(
            list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours
        )
        axis.bar_label(drawn, [f"{ratio:.2f}" for ratio in ratios.values()], fontsize=7, padding=2)
        axis.set(xscale="log", ylim=(len(ratios) - 0.4, -0.6))
        axis.set_title(
            f"{table.title.partition(':')[0]}: {table.plotted} over shardprop's",
            fontsize=9,
            loc="left",
        )
        axis.tick_params(labelsize=7)
    figure.savefig(path, dpi=110)


def main(_: list[str]) -> None:
    sp.cpu_mesh(x=8)
    folder, tables = Path(OUT.value), []
    folder.mkdir(parents=True, exist_ok=True)
    for section in ONLY.value:
        for table in SECTIONS[section]():
            tables.append(table)
            rich.print(Markdown(markdown(table)))
            (folder / "results.md").write_text("\n".join(map(markdown, tables)))
    if plotted := [table for table in tables if table.plotted]:
        plot(plotted, folder / "results.png")


if __name__ == "__main__":
    app.run(main)
