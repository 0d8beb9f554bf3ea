"""Random programs against one device. Set PROGRAMS=2000 for a long run, and SEED for another."""

import contextlib
import dataclasses
import math
import os
import random
import re
from unittest import mock

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, Mesh

import shardprop as sp
from shardprop.schedule import deadlines
from shardprop.sums import widths
from tests import programs
from tests.hard_programs import Adding, Moving, assert_as_accurate
from tests.helpers import SHARDS_EAGERLY, SLOW_GPU, always_overlapping, python
from tests.layered_programs import Layered, Staged
from tests.programs import Program
from tests.rewritten import rewriting_at_random
from tests.staged_programs import random_timetables

PROGRAMS, SEED = int(os.environ.get("PROGRAMS", 36)), int(os.environ.get("SEED", 0))
SHARES = 2  # so that two workers can take part
KINDS = Program, Moving, Adding


def check(program, path, hardware=SHARDS_EAGERLY, **options):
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
    if hypothesis.currently_in_test_context():
        hypothesis.note(f"{program}\n{types}, {ins or given} -> {outs}")
    options |= {"mesh": mesh, "in_shardings": ins, "out_shardings": outs, "hardware": hardware}
    planned = sp.jit(program.function(constrain=True), **options)
    plan = planned.plan(*given)
    assert not plan.unruled, str(plan)
    if rng.random() < 0.15:
        plan.save(path)
        assert str(sp.Plan.load(path)) == str(plan)
        planned = sp.jit(program.function(constrain=True), **options, plan=sp.Plan.load(path))
    got = planned(*given)
    if isinstance(program, Adding):
        assert_as_accurate(got, plain, args)
    else:
        judge(program, got, want, lambda: eagerly(plain, args))
    return plan


def eagerly(fn, args):
    return fn(*map(jax.numpy.asarray, args))


def judge(program, got, want, unfused):
    how = {"bitwise": True} if isinstance(program, Moving) else {"tolerance": 1e-3}
    try:
        sp.testing.assert_matches(got, want, **how)
    except AssertionError:
        # JAX 0.10 fuses some overlapping updates wrongly even on one device. Unfused is slow.
        sp.testing.assert_matches(got, unfused(), **how)


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("kind", KINDS)
def test_random_programs(kind, share, tmp_path):
    @hypothesis.seed(SEED * SHARES + share)
    @hypothesis.settings(max_examples=-(-PROGRAMS // (SHARES * len(KINDS))))
    @hypothesis.given(st.randoms(use_true_random=True))
    def one(rng):
        # Half of them are planned as if their values were large.
        with mock.patch.object(widths, "_SMALL", rng.choice([0, widths._SMALL])):
            check(kind(rng), tmp_path / "plan.json")

    one()


@pytest.mark.parametrize("kind", [*KINDS, Layered])
def test_random_programs_with_overlap(kind, tmp_path):
    @hypothesis.seed(SEED)
    @hypothesis.settings(max_examples=-(-PROGRAMS // 12))
    @hypothesis.given(st.randoms(use_true_random=True))
    def one(rng):
        # The latency decides which collectives share a launch.
        rates = {"flops": 1e7, "memory_bandwidth": 1e7, "latency": rng.choice([1e-9, 1e-7, 1e-6])}
        with always_overlapping(), mock.patch.object(deadlines, "_IN_FLIGHT", rng.choice([1, 1e9])):
            check(kind(rng), tmp_path / "plan.json", dataclasses.replace(SLOW_GPU, **rates))

    one()


@pytest.mark.parametrize("kind", [*KINDS, Layered])
def test_random_programs_recomputed_and_in_pieces(kind, tmp_path):
    seed, count = SEED, -(-PROGRAMS // 12)
    with rewriting_at_random(random.Random(seed)) as made:
        for number in range(count):
            program = kind(random.Random(f"{seed} {number}"))
            with noting(f"{number}: {program}"):
                check(
                    program, tmp_path / "plan.json", program.rng.choice([SHARDS_EAGERLY, SLOW_GPU])
                )
    assert made["batch"] + made["parts"] >= count // 2
    assert kind is not Layered or made["recompute"] >= count // 5


def test_random_programs_in_stages(tmp_path):
    for number in range(-(-PROGRAMS // 15)):
        program = Staged(rng := random.Random(f"stages {SEED} {number}"))
        devices, layers = math.prod(program.mesh.values()), program.args[1][1].shape[0]
        stages = rng.choice([n for n in range(2, layers + 1) if not devices % n] or [1])
        hardware, overlap = rng.choice(
            [(SHARDS_EAGERLY, contextlib.nullcontext()), (SLOW_GPU, always_overlapping())]
        )
        with noting(f"{number}, {stages} stages: {program}"), random_timetables(rng), overlap:
            assert check(program, tmp_path / "plan.json", hardware, stages=stages).stages == stages


def test_random_programs_under_tight_limits():
    """Where no plan fits, the limit rises to a little over what the error names."""
    seed, count = SEED, -(-PROGRAMS // 20)
    rewritten = 0
    for number in range(count):
        program = Layered(random.Random(f"tight {seed} {number}"))
        (_, rows), *weights = program.args
        args = [np.concatenate([rows * (1 + i / 32) for i in range(32)]), *(x for _, x in weights)]
        fn, mesh = program.function(constrain=False), sp.cpu_mesh(**program.mesh)
        with noting(f"{number}: {program}"):
            plain = sp.jit(fn, mesh=mesh, remat=False, microbatches=1).plan(*args)
            limit = int(plain.peak_bytes * program.rng.uniform(0.4, 0.8))
            while True:
                try:
                    got = (planned := sp.jit(fn, mesh=mesh, memory_limit=limit))(*args)
                    break
                except sp.MemoryLimitError as refusal:
                    limit = int(1.1 * int(re.search(r"(\d+) bytes", str(refusal))[1]))
                    assert limit < 3 * plain.peak_bytes
            sp.testing.assert_matches(got, jax.jit(fn)(*args), 1e-3)
            assert sp.audit(planned.lower(*args).compile()).peak_bytes <= limit
        rewritten += any(planned.plan(*args).details.rewrites)
    assert rewritten >= count // 3


@contextlib.contextmanager
def noting(text):
    try:
        yield
    except Exception as failure:
        failure.add_note(text)
        raise


def check_inside_shard_map(program):
    """Each of two blocks runs the program on arguments of its own."""
    plain = program.function(constrain=False)
    if math.prod(program.mesh.values()) > 4:
        program.mesh = {"x": 2, "y": 2}
    mesh = sp.cpu_mesh(block=2, **program.mesh)
    blocks = [[x for _, x in program.args], [np.flip(x) for _, x in program.args]]
    args = jax.tree.map(lambda *xs: np.stack(xs), *blocks)
    want = jax.tree.map(lambda *xs: np.stack(xs), *(jax.jit(plain)(*each) for each in blocks))

    def body(*xs):
        return jax.tree.map(lambda y: y[None], plain(*(x[0] for x in xs)))

    def layout(x):
        return jax.P("block", *program.spec(x.ndim - 1))

    specs = {"in_specs": jax.P("block"), "out_specs": jax.P("block"), "check_vma": False}
    fn = jax.shard_map(body, mesh=mesh, axis_names={"block"}, **specs)
    pins = {"in_shardings": tuple(map(layout, args)), "out_shardings": jax.tree.map(layout, want)}
    hypothesis.note(f"{program}\n{pins}")
    planned = sp.jit(fn, mesh=mesh, hardware=SHARDS_EAGERLY, **pins)
    assert not planned.plan(*args).unruled
    judge(
        program,
        planned(*args),
        want,
        lambda: jax.tree.map(lambda *xs: np.stack(xs), *(eagerly(plain, b) for b in blocks)),
    )


def check_under_explicit_axes(program):
    """Where `jax.jit` accepts the program, the results must have its types."""
    rng, plain = program.rng, program.function(constrain=False)
    types = [rng.choice([AxisType.Explicit] * 3 + [AxisType.Auto]) for _ in program.mesh]
    mesh = sp.cpu_mesh(**program.mesh).update(axis_types=(AxisType.Explicit, *types[1:]))
    args = [x for _, x in program.args]
    want = jax.jit(plain)(*args)

    def place(x):
        entries = zip(x.shape, program.spec(x.ndim))
        even = [
            e if e and n % math.prod(mesh.shape[a] for a in jax.tree.leaves(e)) == 0 else None
            for n, e in entries
        ]
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*even)))

    placed = [*map(place, args)]
    hypothesis.note(f"{program}\n{mesh}, {[x.sharding.spec for x in placed]}")
    with jax.set_mesh(mesh):
        got = sp.jit(plain, hardware=SHARDS_EAGERLY)(*placed)
        try:
            stock = jax.make_jaxpr(plain)(*placed).out_avals
        except Exception:  # it wants a layout spelt out
            stock = None
    if stock:
        assert [jax.typeof(x).sharding.spec for x in jax.tree.leaves(got)] == [
            a.sharding.spec for a in stock
        ]
    judge(program, got, want, lambda: eagerly(plain, args))


@pytest.mark.parametrize("setting", [check_inside_shard_map, check_under_explicit_axes])
@pytest.mark.parametrize("kind", [Program, Moving])
def test_random_programs_in_other_settings(kind, setting):
    @hypothesis.seed(SEED)
    @hypothesis.settings(max_examples=-(-PROGRAMS // 9))
    @hypothesis.given(st.randoms(use_true_random=True))
    def one(rng):
        setting(kind(rng))

    one()


def check_on_flat_meshes(devices, count, seed, path):
    """Dimensions are too small to fill the mesh, so that the planner often splits it. Gives the
    number of plans in which it did."""
    split = 0
    with mock.patch.multiple(programs, MESHES=[(devices,)], SIZES=[1, 2, 2, 3, 3, 4, 4, 6]):
        for number in range(count):
            program = KINDS[number % len(KINDS)](random.Random(f"{devices} {seed} {number}"))
            with noting(f"{number}: {program}"):
                split += len(check(program, path).fine_mesh) > 1
    return split


@pytest.mark.parametrize("devices", [6, 8, 12])
def test_random_programs_on_flat_meshes(devices, tmp_path):
    count, seed = PROGRAMS // 6, SEED
    code = f"""
        import shardprop as sp
        sp.cpu_mesh(x={devices})
        from tests.test_random_programs import check_on_flat_meshes
        print(check_on_flat_meshes({devices}, {count}, {seed}, {str(tmp_path / "plan.json")!r}))
    """
    # Without LLVM's optimisations, JAX 0.10 flushes some bfloat16 subnormals that it only moves.
    assert int(python(code, timeout=10 * count, XLA_FLAGS="")) >= count // 5
