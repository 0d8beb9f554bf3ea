"""How long planning takes. Each figure comes from a new process, so that no cache is warm."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

import shardprop as sp
from benchmarks import steps
from benchmarks.measure import Table, seconds
from benchmarks.workloads import models, scale
from benchmarks.workloads.case import CASES, Case

_TWO, _THREE = {"data": 8, "model": 8}, {"data": 4, "seq": 2, "model": 8}
_LLAMAS = {  # sizes, mesh, scanned, memory limit with the state left to the planner
    "8B scanned": (scale.LLAMA_8B, _TWO, True, None),
    "70B scanned": (scale.LLAMA_70B, {"data": 32, "model": 8}, True, None),
    "70B scanned, AUTO in 60 GiB": (scale.LLAMA_70B, {"data": 32, "model": 8}, True, "60GiB"),
    "8B unrolled": (scale.LLAMA_8B, _TWO, False, None),
    "8B unrolled, AUTO in 20 GiB": (scale.LLAMA_8B, _TWO, False, "20GiB"),
    "8B unrolled, three axes": (scale.LLAMA_8B, _THREE, False, None),
    "320 layers unrolled": (scale.LLAMA_8B | {"layers": 320}, _TWO, False, None),
}


def _alone(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def _llama(name: str) -> Case:
    sizes, mesh, scan, _ = _LLAMAS[name]
    batch = mesh["data"] * mesh["model"] * mesh.get("seq", 1)
    return models.llama(
        **sizes, vocab=128256, batch=batch, seq=4096, mesh=mesh, scan=scan, dtype=jnp.bfloat16
    )


def _trace_seconds() -> float:
    case = _llama("8B unrolled")
    return seconds(lambda: jax.make_jaxpr(case.fn)(*case.args))


def _plan(name: str) -> tuple[float, float]:
    case, limit = _llama(name), _LLAMAS[name][3]
    mesh = AbstractMesh(tuple(case.mesh.values()), tuple(case.mesh))
    pins = (sp.AUTO, case.in_specs[1]) if limit else case.in_specs
    step = sp.jit(
        case.fn, mesh=mesh, hardware="h100", in_shardings=pins, memory_limit=limit, donate_argnums=0
    )
    taken = seconds(lambda: step.plan(*case.args))
    # Linux's own figure, because `getrusage` would report the parent's if that is higher.
    return taken, int(
        Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    ) / 1024


def large_models() -> Iterator[Table]:
    unit, rows = _alone(_trace_seconds), []
    for name in _LLAMAS:
        taken, memory = _alone(_plan, name)
        rows.append(
            {"case": name, "seconds": taken, "over make_jaxpr": taken / unit, "process MiB": memory}
        )
    yield Table(f"Tracing and planning, beside make_jaxpr of the unrolled 8B ({unit:.2f} s)", rows)


def _first_result(name: str, planned: bool) -> float:
    sp.cpu_mesh(x=8)
    case = CASES[name]()
    options = case.jit_options(case.device_mesh())
    args = jax.block_until_ready(jax.device_put(case.sample(), options["in_shardings"]))
    return seconds(lambda: (sp.jit if planned else jax.jit)(case.fn, **options)(*args))


def first_results() -> Iterator[Table]:
    rows = []
    for name in steps.names("models"):
        ours, stock = (_alone(_first_result, name, planned) for planned in (True, False))
        rows.append(
            {
                "case": name,
                "sp.jit s": ours,
                "jax.jit s": stock,
                "1.5 x jax.jit + 1": 1.5 * stock + 1,
            }
        )
    yield Table("Time to the first result, planning included", rows)
