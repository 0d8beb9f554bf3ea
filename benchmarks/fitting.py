"""Plain code, with no checkpoint and no micro-batches, in less memory than it needs as written."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import shardprop as sp
from benchmarks.measure import Table, paired, seconds
from benchmarks.workloads import hungry, scale

_PROGRAMS = {
    "transformer": partial(hungry.language_model, rows=32, length=128),
    "transformer, unrolled": partial(hungry.language_model, False, rows=32, length=128),
    "experts": partial(hungry.language_model, expert_count=4, rows=32, length=128),
    "unet": hungry.unet,
    "simulation": hungry.simulation,
    "all pairs": partial(hungry.all_pairs, 4096),
    "attention": hungry.long_attention,
}


def on_cpus() -> Iterator[Table]:
    rows = [{"case": name} | _in_half(*build()) for name, build in _PROGRAMS.items()]
    yield Table("In half of the peak as written, on 8 CPU devices", rows)


def _in_half(fn: Any, args: Any) -> dict[str, Any]:
    mesh = sp.cpu_mesh(x=8)
    written = sp.jit(fn, mesh=mesh, remat=False, microbatches=1)
    first = seconds(lambda: written(*args))
    peak = sp.audit(written.lower(*args).compile()).peak_bytes
    fitted = sp.jit(fn, mesh=mesh, memory_limit=peak // 2)
    fitted_first = seconds(lambda: fitted(*args))
    steps = {"written": written, "fitted": fitted}
    times = paired({name: partial(seconds, partial(step, *args)) for name, step in steps.items()})
    return {
        "peak": sp.audit(fitted.lower(*args).compile()).peak_bytes / peak,
        "time": times["fitted"],
        "first result": fitted_first / first,
    } | _choices(fitted.plan(*args))


def _choices(plan: sp.Plan) -> dict[str, Any]:
    loops = sum(each.kind == "pieces" for each in plan.details.savings)
    return {
        "products recomputed": f"{plan.recomputed_flops / (plan.flops or 1):.0%}",
        "micro-batches": str(plan.microbatches),
        "other loops": str(loops),
    }


def on_h100s() -> Iterator[Table]:
    """Needs `jax[cuda13]`, but no GPU."""
    mesh = sp.offline_mesh("h100", data=8)
    sizes = {**scale.LLAMA_8B, "batch": 16, "seq": 4096, "mesh": {"data": 8}}
    textbook, plain = scale.llama(**sizes), scale.llama(**sizes, checkpoint=False)
    by_hand = jax.jit(textbook.by_hand(mesh), **textbook.jit_options(mesh))
    peer = sp.audit(by_hand.lower(*textbook.args).compile())
    rows = []
    for gib in 70, 48, 32, 24:
        step = sp.jit(plain.fn, mesh=mesh, donate_argnums=0, memory_limit=f"{gib}GiB")
        start = time.process_time()
        step.plan(*plain.args)
        planning = time.process_time() - start
        ours = sp.audit(step.lower(*plain.args).compile())
        figures = {
            "case": f"{gib} GiB",
            "textbook's step time": peer.seconds / ours.seconds,
            "step ms": ours.seconds * 1e3,
            "peak GiB": ours.peak_bytes / 2**30,
            "planning s": planning,
        }
        rows.append(figures | _choices(step.plan(*plain.args)))
    yield Table(
        "Plain Llama 8B on 8 H100s, with simulated times, beside a checkpoint round each layer "
        f"({peer.peak_bytes / 2**30:.1f} GiB)",
        rows,
    )
