"""What only large models on accelerators set off, made to happen on a small one that can run."""

import contextlib
import dataclasses
import io
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import shardprop as sp
from benchmarks.workloads import models
from shardprop import planner
from shardprop.optimise import problem
from shardprop.routes import route

SLOW_GPU = dataclasses.replace(
    sp.Hardware.preset("h100"), flops=1e10, link_bandwidth=1e8, latency=1e-9
)


def llama(scan):
    sizes = {"width": 256, "heads": 4, "kv_heads": 2, "ffn": 512, "vocab": 512}
    mesh = {"data": 4, "model": 2}
    return models.llama(3, **sizes, batch=16, seq=64, mesh=mesh, scan=scan, dtype=jnp.float16)


@pytest.mark.parametrize("scan", [True, False])
def test_shared_gathers_tied_layers_and_fences_keep_the_numbers(scan):
    case, plans = llama(scan), []
    options, host = case.jit_options(case.device_mesh()), case.sample()
    want = jax.jit(case.fn)(*host)
    with (
        mock.patch.multiple(route, _LARGE_LAYER=1, _LARGE_STACK=1),
        mock.patch.object(problem, "_TIED_FROM", 0),
    ):
        for limit in None, "1GiB":
            step = sp.jit(case.fn, **options, hardware=SLOW_GPU, memory_limit=limit)
            sp.testing.assert_matches(step(*host), want, tolerance=2e-2)
            plans.append(step.plan(*host))
    assert plans[1].wire_bytes < 0.9 * plans[0].wire_bytes


@pytest.mark.parametrize("terminal", [True, False])
def test_long_planning_shows_progress_only_on_a_terminal(terminal, monkeypatch):
    screen, case = io.StringIO(), llama(scan=True)
    screen.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    with mock.patch.object(planner, "_QUIET_SECONDS", -1), contextlib.redirect_stderr(screen):
        sp.jit(case.fn, **case.jit_options(case.device_mesh())).plan(*case.args)
    assert ("Planning step" in screen.getvalue()) == terminal
