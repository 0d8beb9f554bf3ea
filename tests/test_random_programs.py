"""Random programs against one device. Set PROGRAMS=2000 for a long run, and SEED for another."""

import os

import hypothesis
import jax
import pytest
from hypothesis import strategies as st

import shardprop as sp
from tests.helpers import SHARDS_EAGERLY
from tests.programs import Program

SHARES = 2  # so that two workers can take part


def check(program):
    mesh, args = sp.cpu_mesh(**program.mesh), [data for _, data in program.args]
    want = jax.jit(program.function(constrain=False))(*args)

    def layout(x):
        return program.spec(x.ndim) if program.rng.random() < 0.8 else sp.AUTO

    ins, outs = tuple(map(layout, args)), jax.tree.map(layout, want)
    hypothesis.note(f"{program}\n{ins} -> {outs}")
    options = {"mesh": mesh, "in_shardings": ins, "out_shardings": outs, "hardware": SHARDS_EAGERLY}
    planned = sp.jit(program.function(constrain=True), **options)
    unruled = planned.plan(*args).unruled
    assert not unruled, unruled
    got = planned(*args)
    try:
        sp.testing.assert_matches(got, want, tolerance=1e-3)
    except AssertionError:
        # JAX 0.10 fuses some overlapping updates wrongly even on one device. Unfused is slow.
        unfused = program.function(constrain=False)(*map(jax.numpy.asarray, args))
        sp.testing.assert_matches(got, unfused, tolerance=1e-3)


@pytest.mark.parametrize("share", range(SHARES))
def test_random_programs(share):
    @hypothesis.seed(int(os.environ.get("SEED", 0)) * SHARES + share)
    @hypothesis.settings(max_examples=int(os.environ.get("PROGRAMS", 120)) // SHARES)
    @hypothesis.given(st.randoms(use_true_random=True))
    def one(rng):
        check(Program(rng))

    one()
