"""Random programs against one device. Set PROGRAMS=2000 for a long run, and SEED for another."""

import os
from unittest import mock

import hypothesis
import jax
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh

import shardprop as sp
from shardprop.sums import widths
from tests.hard_programs import Adding, Moving, assert_as_accurate
from tests.helpers import SHARDS_EAGERLY
from tests.programs import Program

SHARES = 2  # so that two workers can take part
KINDS = Program, Moving, Adding


def check(program, path):
    rng, args = program.rng, [data for _, data in program.args]
    plain = program.function(constrain=False)
    want = jax.jit(plain)(*args)
    types = tuple(rng.choice([AxisType.Auto] * 4 + [AxisType.Explicit]) for _ in program.mesh)
    mesh = Mesh(sp.cpu_mesh(**program.mesh).devices, tuple(program.mesh), axis_types=types)

    def layout(x):
        return program.spec(x.ndim) if rng.random() < 0.8 else sp.AUTO

    def tensor_spec(x):
        spec = program.spec(x.ndim)
        free = [axis for axis in program.mesh if axis not in jax.tree.leaves(tuple(spec))]
        sums = x.dtype != bool and type(program) is Program  # other terms would be rounded
        partial = rng.sample(free, rng.randint(0, len(free))) if sums else ()
        return sp.TensorSpec(x.shape, mesh, spec, partial=partial, dtype=x.dtype)

    if rng.random() < 0.15:
        given = [sp.DistTensor(x, tensor_spec(x)) for x in args]
        ins, outs = None, jax.tree.map(tensor_spec, want)
    else:
        given, ins, outs = args, tuple(map(layout, args)), jax.tree.map(layout, want)
    hypothesis.note(f"{program}\n{types}, {ins or given} -> {outs}")
    options = {"mesh": mesh, "in_shardings": ins, "out_shardings": outs, "hardware": SHARDS_EAGERLY}
    planned = sp.jit(program.function(constrain=True), **options)
    plan = planned.plan(*given)
    assert not plan.unruled, str(plan)
    if rng.random() < 0.15:
        plan.save(path)
        assert str(sp.Plan.load(path)) == str(plan)
        planned = sp.jit(program.function(constrain=True), **options, plan=sp.Plan.load(path))
    got = planned(*given)
    if isinstance(program, Adding):
        return assert_as_accurate(got, plain, args)
    judge = {"bitwise": True} if isinstance(program, Moving) else {"tolerance": 1e-3}
    try:
        sp.testing.assert_matches(got, want, **judge)
    except AssertionError:
        # JAX 0.10 fuses some overlapping updates wrongly even on one device. Unfused is slow.
        sp.testing.assert_matches(got, plain(*map(jax.numpy.asarray, args)), **judge)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("kind", KINDS)
def test_random_programs(kind, share, tmp_path):
    @hypothesis.seed(int(os.environ.get("SEED", 0)) * SHARES + share)
    @hypothesis.settings(
        max_examples=-(-int(os.environ.get("PROGRAMS", 180)) // (SHARES * len(KINDS)))
    )
    @hypothesis.given(st.randoms(use_true_random=True))
    def one(rng):
        # Half of them are planned as if their values were large.
        with mock.patch.object(widths, "_SMALL", rng.choice([0, widths._SMALL])):
            check(kind(rng), tmp_path / "plan.json")

    one()
