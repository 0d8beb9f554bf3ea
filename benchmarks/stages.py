"""Training steps with and without a pipeline, measured beside the plan's prediction."""

from __future__ import annotations

import statistics
from typing import Any

import jax

import shardprop as sp
from benchmarks.measure import Table, seconds
from benchmarks.workloads import hungry

_ROUNDS = 7
_SIZES = {"layers": 8, "width": 256, "rows": 16}
_MODELS = {
    "dense, 16 tokens a row": {"length": 16},
    "dense, 128 tokens a row": {"length": 128},
    "experts, 16 tokens a row": {"length": 16, "expert_count": 4},
    "dense, unrolled, 16 tokens a row": {"length": 16, "scanned": False},
}


def table(where: str) -> Table:
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    options = {"mesh": mesh, "hardware": sp.Hardware.measure(mesh), "in_shardings": sp.AUTO}
    rows = [row for name in _MODELS for row in _rows(name, options)]
    return Table(f"Pipelines: {where}", rows)


def _rows(name: str, options: dict[str, Any]) -> list[dict[str, Any]]:
    fn, (state, text) = hungry.training(*hungry.language_model(**_SIZES, **_MODELS[name]))
    steps = {count: sp.jit(fn, stages=count, **options) for count in (1, 2, 4)}
    plans = {count: step.plan(state, text) for count, step in steps.items()}
    chosen = sp.jit(fn, **options).plan(state, text).stages
    states = {count: step(state, text)[0] for count, step in steps.items()}
    samples: dict[int, list[float]] = {count: [] for count in steps}
    for _ in range(_ROUNDS + 1):
        for count, step in steps.items():
            samples[count].append(seconds(lambda: step(states[count], text)))  # noqa: B023
    medians = {count: statistics.median(each[1:]) for count, each in samples.items()}
    return [
        {
            "case": name,
            "stages": f"{count}, chosen" if count == chosen else str(count),
            "micro-batches": str(plan.microbatches),
            "predicted ms": plan.seconds * 1e3,
            "measured ms": medians[count] * 1e3,
            "predicted gain": plans[1].seconds / plan.seconds,
            "measured gain": medians[1] / medians[count],
        }
        for count, plan in plans.items()
    ]
