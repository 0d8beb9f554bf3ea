import collections
import contextlib
import dataclasses
import math
import os
import subprocess
import sys
import textwrap
import zlib
from importlib import metadata
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import shardprop as sp
from shardprop import planner
from shardprop.algorithms.catalogue import ALGORITHMS, with_algorithms
from shardprop.economy.algorithms import Choice
from shardprop.schedule import chunks, interior, rotation
from shardprop.search import exposed, fit
from shardprop.testing import assert_matches

ROOT = Path(__file__).parents[1]

# Tests use small arrays, which real costs would rightly leave replicated.
SHARDS_EAGERLY = dataclasses.replace(
    sp.Hardware.preset("cpu"), flops=1e7, memory_bandwidth=1e7, latency=1e-9
)

# An accelerator on which small arrays take as long, beside their collectives, as real ones do.
SLOW_GPU = dataclasses.replace(
    sp.Hardware.preset("h100"),
    flops=1e10,
    link_bandwidth=1e8,
    network_bandwidth=1e8,
    **dict.fromkeys(("latency", "hop_latency", "network_latency", "product_latency"), 1e-9),
)

# CI says that it has installed the compiler, so that these tests cannot be skipped unnoticed.
HAS_CUDA = any("cuda" in each.name for each in metadata.entry_points(group="jax_plugins"))
needs_cuda = pytest.mark.skipif(
    not HAS_CUDA and not os.environ.get("SHARDPROP_TEST_CUDA"), reason="needs jax[cuda13]"
)


# Set for a second run, on another version of JAX.
BRIEF = bool(os.environ.get("SHARDPROP_TEST_BRIEF"))
not_when_brief = pytest.mark.skipif(BRIEF, reason="it is slow, and tests nothing particular to JAX")


def draw(*shape, dtype="float32", seed=0, low=-4, high=5):
    """Seeded values: normal floats, or integers in a range."""
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if not jnp.issubdtype(dtype, np.inexact):
        return np.asarray(rng.integers(low, high, shape)).astype(dtype)
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if "complex" in dtype else 0)
    return np.asarray(values).astype(jnp.dtype(dtype))


def struct(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def run(fn, *args, tolerance=None, **options):
    """Check `sp.jit(fn)` against one device, and its predicted traffic against XLA's."""
    planned = sp.jit(fn, **options)
    plan, compiled = planned.plan(*args), sp.audit(planned.lower(*args).compile())
    want = jax.jit(fn)(*args)
    assert_matches(planned(*args), want, tolerance)
    assert not plan.unruled
    assert abs(plan.wire_bytes - compiled.wire_bytes) <= 0.05 * compiled.wire_bytes + 64
    return plan


@contextlib.contextmanager
def always_overlapping():
    """Each rewrite for overlap is made wherever it can be, whether it pays or not."""
    with (
        mock.patch.multiple(fit, _INTERIOR_GAIN=-1e9, _LEAST_GAIN=-1e9),
        mock.patch.multiple(exposed, _LEAST=-1, _MOSTLY=-1),
        mock.patch.object(rotation, "_LEAST_GAIN", 0),
        mock.patch.object(chunks, "_LATENCIES", 0),
        mock.patch.object(interior, "_MOST_EDGE", 1),
    ):
        yield


@contextlib.contextmanager
def every_algorithm():
    """Each is used wherever it applies, whether it pays or not."""

    def forced(graph, cluster, economy_of, limit):
        graph, names = with_algorithms(graph, ALGORITHMS, math.prod(cluster.sizes.values()))
        economy = economy_of(graph)
        return Choice(names, economy, economy.run(limit))

    with mock.patch.object(planner, "best_choice", forced):
        yield


def algorithms_used(fn, *args, devices, tolerance=None, **options):
    """Check `sp.jit(fn)` with every algorithm against one device, and return their names."""
    planned = sp.jit(fn, mesh=sp.cpu_mesh(x=devices), hardware=SHARDS_EAGERLY, **options)
    with every_algorithm():
        assert_matches(planned(*args), jax.jit(fn)(*args), tolerance)
        return planned.plan(*args).details.rewrites.algorithms


def collectives_in_loops(plan):
    return [each for each in plan.collectives if each.trips > 1]


def kinds(plan):
    return sorted(each.kind for each in plan.collectives)


@contextlib.contextmanager
def searches():
    """Collects each search that is made."""
    made, search = [], planner.Search
    with mock.patch.object(planner, "Search", lambda *args: made.append(search(*args)) or made[-1]):
        yield made


def solved(fn, *args, **options):
    """The planner's own result, with its graph and its program."""
    made, plan = [], planner.plan
    with mock.patch.object(planner, "plan", lambda *args: made.append(plan(*args)) or made[-1]):
        sp.jit(lambda *xs: fn(*xs), **options).plan(*args)
    return made[0]


@contextlib.contextmanager
def counting(name):
    """Counts solver runs, and XLA's compilations of functions whose name holds `name`."""
    counts, search = collections.Counter(plans=0, compilations=0), planner.Search

    def solve(*args):
        counts["plans"] += 1
        return search(*args)

    def listen(event, seconds, fun_name="", **_):
        counts["compilations"] += event.endswith("backend_compile_duration") and name in fun_name

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with mock.patch.object(planner, "Search", solve):
            yield counts
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def python(code, *args, timeout=300, **env):
    """Run Python in a process of its own, from the repository's root, and return its output."""
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if "\n" in code else [code]), *args]
    env = os.environ | {"PYTHONPATH": str(ROOT)} | env
    done = subprocess.run(
        command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout
