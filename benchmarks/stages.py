"""Training steps with and without a pipeline, measured on CPUs and simulated for H100s."""

from __future__ import annotations

import dataclasses
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax

import shardprop as sp
from benchmarks.measure import Table, seconds
from benchmarks.workloads import hungry, scale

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


def on_h100s() -> Iterator[Table]:
    """Needs `jax[cuda13]`, but no GPU."""
    rows = [
        {"case": "64 GPUs, 200 Gb/s a node"} | _llama_70b(64, slowdown=16),
        {"case": "256 GPUs, 3.2 Tb/s a node"} | _llama_70b(256, slowdown=1),
    ]
    yield Table("Plain Llama 70B with a batch of 64, with simulated times", rows)


def _llama_70b(devices: int, slowdown: int) -> dict[str, Any]:
    preset = sp.Hardware.preset("h100")
    hardware = dataclasses.replace(preset, network_bandwidth=preset.network_bandwidth / slowdown)
    axes = {"data": devices // 8, "model": 8}
    sizes = {**scale.LLAMA_70B, "batch": 64, "seq": 4096, "mesh": axes}
    textbook, mesh = scale.llama(**sizes), sp.offline_mesh("h100", **axes)
    by_hand = jax.jit(textbook.by_hand(mesh), **textbook.jit_options(mesh))
    peer = sp.audit(by_hand.lower(*textbook.args).compile(), hardware)
    plain = scale.llama(**sizes, checkpoint=False)
    options = {"in_shardings": sp.AUTO, "donate_argnums": 0, "memory_limit": "60GiB"}
    step = sp.jit(
        plain.fn, mesh=sp.offline_mesh("h100", gpus=devices), hardware=hardware, **options
    )
    start = time.process_time()
    step.plan(*plain.args)
    planning = time.process_time() - start
    ours, plan = sp.audit(step.lower(*plain.args).compile(), hardware), step.plan(*plain.args)
    return {
        "textbook's step time": peer.seconds / ours.seconds,
        "step ms": ours.seconds * 1e3,
        "predicted ms": plan.seconds * 1e3,
        "peak GiB": ours.peak_bytes / 2**30,
        "planning s": planning,
        "stages": str(plan.stages),
        "micro-batches": str(plan.microbatches),
    }
