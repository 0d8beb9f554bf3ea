"""Whole programs: right on every device, as predicted, and no worse than `jax.jit`'s."""

import jax
import pytest

import shardprop as sp
from benchmarks import steps
from benchmarks.measure import traffic
from benchmarks.workloads.case import CASES
from tests.helpers import BRIEF


@pytest.mark.parametrize("name", [name for suite in steps.SUITES for name in steps.names(suite)])
def test_workload(name):
    case = CASES[name]()
    mesh, host = case.device_mesh(), case.sample()
    options = case.jit_options(mesh)
    planned = sp.jit(case.fn, **options)
    plan, compiled = planned.plan(*case.args), planned.lower(*case.args).compile()
    sp.testing.assert_matches(planned(*host), jax.jit(case.fn)(*host), tolerance=1e-3)
    ours = sp.audit(compiled)
    assert not plan.unruled
    assert plan.wire_bytes == pytest.approx(ours.wire_bytes, rel=0.05, abs=4096)

    if BRIEF:
        return
    peers = [(1.25, jax.jit(case.by_hand(mesh), **options))] if case.by_hand else []
    if name not in steps.JIT_CANNOT_COMPILE:
        peers.append((1.1, jax.jit(case.fn, **options)))
    assert peers
    for slack, peer in peers:
        theirs = peer.lower(*case.args).compile()
        assert traffic(compiled) <= slack * traffic(theirs)
        assert ours.flops <= 1.05 * sp.audit(theirs).flops
    assert name != "heat_stencil" or ours.wire_bytes < 2**20
