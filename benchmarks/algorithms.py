"""Work that needs another algorithm: measured on CPUs, and at its real size simulated for H100s."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardprop as sp
from benchmarks.measure import Table, paired, seconds, traffic, with_mean
from benchmarks.workloads.decoders import Decoder, dropless
from shardprop.hardware.arithmetic import ATTENTION_SLOWDOWN

_DECODERS = {
    "Mixtral 8x7B, 64 x 4,096 tokens, 64 GPUs": (Decoder(64, 4096, 32000, experts=8), 64),
    "Llama 3 8B, 262,144 tokens, 32 GPUs": (Decoder(1, 2**18, 128256), 32),
    "Llama 3 8B, 262,144 tokens, 128 GPUs": (Decoder(1, 2**18, 128256), 128),
}


def on_h100s() -> Iterator[Table]:
    """Needs `jax[cuda13]`, but no GPU."""
    rows = [{"case": name} | _simulated(*each) for name, each in _DECODERS.items()]
    yield Table("Dropless experts and one long sequence, with simulated times", rows)


def _simulated(decoder: Decoder, devices: int) -> dict[str, Any]:
    mesh, hardware = sp.offline_mesh("h100", gpus=devices), sp.Hardware.preset("h100")
    fn, args = decoder.training()
    step = sp.jit(fn, mesh=mesh, in_shardings=sp.AUTO, donate_argnums=0, memory_limit="60GiB")
    start = time.process_time()
    step.plan(*args)
    planning = time.process_time() - start
    ours, plan = sp.audit(step.lower(*args).compile()), step.plan(*args)
    products, attention = decoder.flops()
    floor = hardware.compute_seconds((products + ATTENTION_SLOWDOWN * attention) / devices, 0)
    return {
        "floor ms": floor * 1e3,
        "step ms": ours.seconds * 1e3,
        "step / floor": ours.seconds / floor,
        "waiting ms": ours.exposed_seconds * 1e3,
        "predicted ms": plan.seconds * 1e3,
        "peak GiB": ours.peak_bytes / 2**30,
        "planning s": planning,
    }


def _random(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _recurrence(a: Any, b: Any) -> Any:
    def then(early: Any, late: Any) -> Any:
        return early[0] * late[0], early[1] * late[0] + late[1]

    return lax.associative_scan(then, (jnp.tanh(a), b))[1]


def _experts(x: Any, router: Any, gate: Any, up: Any, down: Any) -> Any:
    return dropless({"router": router, "gate": gate, "up": up, "down": down}, x)


def _gradient(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: jax.grad(lambda args: (fn(*args) ** 2).mean())(args)


def _cases(scale: int) -> dict[str, tuple[Callable[..., Any], list[np.ndarray]]]:
    size = 256 * int(scale**0.5)
    positive = (np.eye(size) + np.full((size, size), 0.5)).astype(np.float32)
    experts = [_random(256 * scale, 128), _random(128, 16), *[_random(16, 128, 128) / 11] * 3]
    return {
        "experts, trained": (_gradient(_experts), experts),
        "recurrence, trained": (_gradient(_recurrence), [_random(1024 * scale, 32)] * 2),
        "sort": (jnp.sort, [_random(2**14 * scale)]),
        "fft": (jnp.fft.fft, [_random(2**15 * scale).astype(np.complex64)]),
        "qr": (lambda a: jnp.linalg.qr(a)[0], [_random(1024 * scale, 48)]),
        "cholesky": (jnp.linalg.cholesky, [positive]),
        "triangular solve": (
            partial(jax.scipy.linalg.solve_triangular, lower=True),
            [positive, _random(size, 8)],
        ),
    }


def on_cpus() -> Iterator[Table]:
    mesh = sp.cpu_mesh(x=8)
    split = NamedSharding(mesh, P("x"))
    options = {"in_shardings": split, "out_shardings": split}
    for title, scale in ("small", 1), ("large", 64):
        rows = []
        for name, (fn, host) in _cases(scale).items():
            args = jax.device_put(host, split)
            programs = {"ours": sp.jit(fn, mesh=mesh, **options), "jax.jit": jax.jit(fn, **options)}
            ours, stock = (each.lower(*args).compile() for each in programs.values())
            times = paired({k: partial(seconds, partial(f, *args)) for k, f in programs.items()}, 5)
            rows.append({
                "case": name,
                "jax.jit's time": times["jax.jit"],
                "jax.jit's traffic": traffic(stock) / traffic(ours),
                "jax.jit's peak": sp.audit(stock).peak_bytes / sp.audit(ours).peak_bytes,
            })  # fmt: skip
        columns = "jax.jit's time", "jax.jit's traffic", "jax.jit's peak"
        yield Table(f"Along the sharded dimension, {title}", with_mean(rows, *columns), columns[0])
