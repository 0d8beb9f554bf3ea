"""Timing that holds while the machine's speed drifts, and the tables that results go in."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

import shardprop as sp

LAUNCH_BYTES = 32 * 1024  # what starting a collective is counted as


class Table(NamedTuple):
    """`plotted` names a column of ratios in which more than 1 is in shardprop's favour."""

    title: str
    rows: list[dict[str, Any]]
    plotted: str = ""


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(action())
    return time.perf_counter() - start


def paired(timers: Mapping[str, Callable[[], float]], rounds: int = 7) -> dict[str, float]:
    """The median of each timer's ratio to the first one's, over rounds that run them in turn."""
    samples = [[timer() for timer in timers.values()] for _ in range(rounds + 1)][1:]
    return {
        name: statistics.median(each[i] / each[0] for each in samples)
        for i, name in enumerate(timers)
    }


def traffic(compiled: Any) -> float:
    cost = sp.audit(compiled)
    return cost.wire_bytes + LAUNCH_BYTES * (cost.launches + 1)


def with_mean(rows: list[dict[str, Any]], *columns: str) -> list[dict[str, Any]]:
    """Add the geometric means, with each ratio capped at 10. One case can carry a mean of few even
    so, which the mean without each column's best case shows."""
    every, without_best = {"case": "mean"}, {"case": "mean without the best"}
    for column in columns:
        ratios = sorted(min(row[column], 10) for row in rows if row.get(column))
        if len(ratios) > 1:
            every[column] = statistics.geometric_mean(ratios)
            without_best[column] = statistics.geometric_mean(ratios[:-1])
    return [*rows, every, without_best]
