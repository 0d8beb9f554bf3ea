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
from shardprop.resharding import resharder, steps
from shardprop.schedule import deadlines
from shardprop.search import formulate
from tests.helpers import SLOW_GPU, not_when_brief


def llama(scan):
    sizes = {"width": 256, "heads": 4, "kv_heads": 2, "ffn": 512, "vocab": 512}
    mesh = {"data": 4, "model": 2}
    return models.llama(3, **sizes, batch=16, seq=64, mesh=mesh, scan=scan, dtype=jnp.float16)


@pytest.mark.parametrize("scan", [True, False])
@not_when_brief
def test_shared_gathers_grouped_layers_and_fences_keep_the_numbers(scan):
    case, plans = llama(scan), []
    options, host = case.jit_options(case.device_mesh()), case.sample()
    want = jax.jit(case.fn)(*host)
    slow_links = dataclasses.replace(SLOW_GPU, link_bandwidth=1e7)  # so that gathers are exposed
    with (
        mock.patch.multiple(steps, _LARGE_LAYER=1, LARGE_STACK=1),
        mock.patch.object(resharder, "LARGE_STACK", 1),
        mock.patch.object(formulate, "_GROUPED_FROM", 0),
        mock.patch.object(deadlines, "_IN_FLIGHT", 1),
    ):
        for limit in None, "1GiB":
            step = sp.jit(case.fn, **options, hardware=slow_links, memory_limit=limit, stages=1)
            sp.testing.assert_matches(step(*host), want, tolerance=2e-2)
            plans.append(step.plan(*host))
    assert plans[1].wire_bytes < 0.95 * plans[0].wire_bytes


@mock.patch.object(planner, "_MOST_BUCKET", 0)
def test_gradients_of_unrolled_layers_are_summed_as_the_backward_pass_goes():
    """The barriers must be in what XLA gets, with results that are read, or it drops them.
    With prefetching, its own barriers take over."""
    sizes = {"width": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 512}
    case = models.llama(4, **sizes, batch=8, seq=4096, mesh={"data": 8}, scan=False)
    options = {"in_shardings": case.in_specs, "hardware": "h100", "donate_argnums": 0}
    step = sp.jit(case.fn, mesh=jax.sharding.AbstractMesh((8,), ("data",)), **options)
    (region,) = (e for e in step.trace(*case.args).jaxpr.eqns if e.primitive.name == "shard_map")
    eqns = region.params["jaxpr"].eqns
    read = {id(var) for eqn in eqns for var in eqn.invars}
    sums = {id(eqn.outvars[0]) for eqn in eqns if eqn.primitive.name == "reduce_scatter"}
    awaited = [
        before
        for eqn in eqns
        if eqn.primitive.name == "optimization_barrier"
        for before, after in zip(eqn.invars, eqn.outvars)
        if id(before) in sums and id(after) in read
    ]
    assert len(awaited) >= 3 * 7  # the matrices of all layers but the last


@pytest.mark.parametrize("terminal", [True, False])
def test_long_planning_shows_progress_only_on_a_terminal(terminal, monkeypatch):
    screen, case = io.StringIO(), llama(scan=True)
    screen.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    with mock.patch.object(planner, "_QUIET_SECONDS", -1), contextlib.redirect_stderr(screen):
        sp.jit(case.fn, **case.jit_options(case.device_mesh())).plan(*case.args)
    assert ("Planning step" in screen.getvalue()) == terminal
