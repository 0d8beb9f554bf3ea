"""Benchmarks on 2 and on 4 processes, which talk over gloo on loopback."""

from __future__ import annotations

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from absl import app, flags

import shardprop as sp
from benchmarks import stages, steps
from benchmarks.measure import Table


def across_processes() -> Iterator[Table]:
    for count in 2, 4:
        yield _launched("models", count, 8 // count)


def with_stages() -> Iterator[Table]:
    yield _launched("stages", 4, 1)


def _launched(table: str, processes: int, devices: int) -> Table:
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "table.json")
        given = {"table": table, "processes": processes, "devices": devices, "result": result}
        command = ["-m", __name__, *(f"--{name}={value}" for name, value in given.items())]
        if sp.testing.launch_loopback_cluster(command, processes):
            raise RuntimeError(f"The benchmark on {processes} processes failed.")
        return Table(*json.loads(result.read_text()))


def _worker(_: list[str]) -> None:
    given = flags.FLAGS
    sp.testing.join_loopback_cluster(
        given.port, given.processes, given["process-id"].value, given.devices
    )
    where = f"{given.processes} processes over gloo"
    table = (
        stages.table(where) if given.table == "stages" else steps.table("models", where, rounds=3)
    )
    if jax.process_index() == 0:
        Path(given.result).write_text(json.dumps(table))


if __name__ == "__main__":
    for name in "processes", "devices", "port", "process-id":
        flags.DEFINE_integer(name, None, "Set by the launcher.")
    flags.DEFINE_string("result", None, "Where the first process writes its table.")
    flags.DEFINE_enum("table", None, ["models", "stages"], "What to measure.")
    app.run(_worker)
