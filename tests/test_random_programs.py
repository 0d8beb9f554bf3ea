"""Random programs against one device. Set PROGRAMS=2000 for a long run, and SEED for another."""

import os

import hypothesis
import jax
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh

import shardprop as sp
from tests.helpers import SHARDS_EAGERLY
from tests.programs import Program

SHARES = 2  # so that two workers can take part


def check(program, path):
    rng, args = program.rng, [data for _, data in program.args]
    want = jax.jit(program.function(constrain=False))(*args)
    types = tuple(rng.choice([AxisType.Auto] * 4 + [AxisType.Explicit]) for _ in program.mesh)
    mesh = Mesh(sp.cpu_mesh(**program.mesh).devices, tuple(program.mesh), axis_types=types)

    def layout(x):
        return program.spec(x.ndim) if rng.random() < 0.8 else sp.AUTO

    def tensor_spec(x):
        spec = program.spec(x.ndim)
        free = [axis for axis in program.mesh if axis not in jax.tree.leaves(tuple(spec))]
        partial = rng.sample(free, rng.randint(0, len(free))) if x.dtype != bool else ()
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
    try:
        sp.testing.assert_matches(got, want, tolerance=1e-3)
    except AssertionError:
        # JAX 0.10 fuses some overlapping updates wrongly even on one device. Unfused is slow.
        unfused = program.function(constrain=False)(*map(jax.numpy.asarray, args))
        sp.testing.assert_matches(got, unfused, tolerance=1e-3)


@pytest.mark.parametrize("share", range(SHARES))
def test_random_programs(share, tmp_path):
    @hypothesis.seed(int(os.environ.get("SEED", 0)) * SHARES + share)
    @hypothesis.settings(max_examples=int(os.environ.get("PROGRAMS", 120)) // SHARES)
    @hypothesis.given(st.randoms(use_true_random=True))
    def one(rng):
        check(Program(rng), tmp_path / "plan.json")

    one()
