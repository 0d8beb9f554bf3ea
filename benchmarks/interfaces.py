"""Everything else that users call, each on a small and on a large input."""

from __future__ import annotations

import gc
import itertools
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardprop as sp
from benchmarks.measure import Table, paired, seconds
from benchmarks.workloads import models, scale

_MOVES = {
    "gather": (P("x", "y"), P()),
    "slice": (P(), P("x", "y")),
    "exchange": (P(("x", "y")), P(None, ("x", "y"))),
    "swap axes": (P("x", "y"), P("y", "x")),
    "reorder axes": (P(("x", "y")), P(("y", "x"))),
    "other axis": (P("x"), P("y")),
}


def _repeated(action: Callable[[], Any], times: int) -> Callable[[], float]:
    return lambda: sum(seconds(action) for _ in range(times))


def calls() -> Iterator[Table]:
    rows = []
    for devices, leaves in (1, 2), (8, 2), (1, 500), (8, 500):
        sharding = NamedSharding(sp.cpu_mesh(x=devices), P("x"))
        tree = jax.device_put([np.ones((8, 4), "f4")] * leaves, sharding)

        def fn(tree: list[Any]) -> list[Any]:
            return [x + 1 for x in tree]

        ours, stock = partial(sp.jit(fn), tree), partial(jax.jit(fn), tree)
        times = 2000 // leaves + 10
        ratio = paired({"jit": _repeated(stock, times), "ours": _repeated(ours, times)}, 15)["ours"]
        row = {"case": f"{leaves} leaves, {devices} devices", "time over jax.jit's": ratio}
        rows.append(
            row | ({"KiB kept by 10,000 calls": _growth(ours) / 1024} if leaves == 2 else {})
        )
    yield Table("A warm call", rows)


def _growth(action: Callable[[], Any]) -> int:
    tracemalloc.start()
    _repeated(action, 10_000)()
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept


def reshards() -> Iterator[Table]:
    mesh, rows = sp.cpu_mesh(x=4, y=2), []
    for (size, times), name in itertools.product([(64, 30), (2048, 2)], _MOVES):
        source, target = (sp.TensorSpec((size, size), mesh, spec) for spec in _MOVES[name])
        before, after = (NamedSharding(mesh, spec) for spec in _MOVES[name])
        make = jax.jit(partial(jnp.ones, (size, size)), out_shardings=before)
        identity = jax.jit(lambda x: x, out_shardings=after)
        moves = {
            "ours": partial(sp.reshard, spec=target),
            "device_put": partial(jax.device_put, device=after),
            "jit": identity,
        }
        ratios = paired(
            {key: partial(_on_new, move, make, times) for key, move in moves.items()}, 15
        )
        rows.append({
            "case": f"{name}, {size}x{size}",
            "time of device_put": ratios["device_put"],
            "time of jit": ratios["jit"],
            "our KiB": sum(step.wire_bytes for step in sp.reshard_steps(source, target)) / 1024,
            "jit's KiB": sp.audit(identity.lower(make()).compile()).wire_bytes / 1024,
        })  # fmt: skip
    yield Table("sp.reshard on a 4x2 mesh: others' time over shardprop's", rows)


def _on_new(move: Callable[[Any], Any], make: Callable[[], Any], times: int) -> float:
    """Each on a new array, because `device_put` keeps a copy of the old one on the host."""
    return sum(seconds(partial(move, jax.block_until_ready(make()))) for _ in range(times))


def tools() -> Iterator[Table]:
    mesh, rows = {"data": 8, "model": 8}, []
    abstract = AbstractMesh(tuple(mesh.values()), tuple(mesh))
    for name, layers in ("1 layer", 1), ("32 layers unrolled", 32):
        sizes = scale.LLAMA_8B | {"layers": layers}
        case = models.llama(
            **sizes, vocab=128256, batch=64, seq=4096, mesh=mesh, scan=False, dtype=jnp.bfloat16
        )
        unit = seconds(lambda case=case: jax.make_jaxpr(case.fn)(*case.args))
        planner = partial(
            sp.jit, case.fn, mesh=abstract, hardware="h100", in_shardings=case.in_specs
        )
        plan = planner().plan(*case.args)
        pins = jax.tree.broadcast(case.in_specs, case.args)
        specs = jax.tree.map(
            lambda x, pin: sp.TensorSpec(x.shape, abstract, pin, dtype=x.dtype), case.args, pins
        )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plan.json")
            actions = {
                "infer_forward": partial(sp.infer_forward, case.fn, *specs),
                "str": plan.__str__,
                "to_html": plan.to_html,
                "save": partial(plan.save, path),
                "load": partial(sp.Plan.load, path),
                "replay": partial(
                    lambda make, args, path: make(plan=path).plan(*args), planner, case.args, path
                ),
            }
            rows.append(
                {"case": name, "make_jaxpr s": unit}
                | {k: seconds(a) / unit for k, a in actions.items()}
            )
    yield Table("Other tools on a Llama 8B step, as multiples of make_jaxpr's time", rows)
