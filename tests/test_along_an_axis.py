"""Sorts, Fourier transforms and factorisations along the very dimension that is sharded."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import shardprop as sp
from tests.helpers import ROOT, SHARDS_EAGERLY, algorithms_used, draw, kinds, run, struct


def positive(size, dtype="float32"):
    a = draw(size, size, dtype=dtype)
    return (a @ a.conj().T / size + np.eye(size)).astype(dtype)


def with_junk_above(a):
    return np.where(np.tri(len(a), dtype=bool), a, np.nan).astype(a.dtype)


cholesky = partial(lax.linalg.cholesky, symmetrize_input=False)
solve = lax.linalg.triangular_solve
thin_qr = partial(lax.linalg.qr, full_matrices=False)
ties = draw(523).round(1)
CASES = {
    "stable sort": (lambda k, v: lax.sort((k, v)), ties, np.arange(523, dtype="i4")),
    "argsort": (jnp.argsort, ties.astype("float16")),
    "sort by two keys": (partial(lax.sort, num_keys=2), (ties > 0, ties.astype("bfloat16"))),
    "sort of largest keys": (lambda k: lax.sort((k, k)), np.full(515, 127, "i1")),
    "sort in reverse order": (lax.sort, np.arange(1032, 0, -1, dtype="i4").reshape(2, -1)),
    "fft": (jnp.fft.fft, draw(120, dtype="complex64")),
    "ifft": (jnp.fft.ifft, draw(2, 576, dtype="complex64")),
    "rfft": (jnp.fft.rfft, draw(120)),
    "irfft": (jnp.fft.irfft, draw(61, dtype="complex64")),
    "qr": (thin_qr, draw(45, 5)),
    "qr of a triangle": (thin_qr, -np.triu(draw(45, 5))),
    "qr with pivots": (partial(thin_qr, pivoting=True), draw(45, 4, dtype="complex64")),
    "singular values": (partial(lax.linalg.svd, compute_uv=False), draw(45, 3)),
    "solve": (
        partial(solve, left_side=True, lower=True),
        with_junk_above(positive(21)),
        draw(21, 1),
    ),
    "solve from the right": (
        partial(solve, lower=True, transpose_a=True, conjugate_a=True),
        positive(21, "complex64"),
        draw(2, 21, dtype="complex64"),
    ),
    "solve a transpose": (
        partial(solve, left_side=True, transpose_a=True, unit_diagonal=True),
        positive(24),
        draw(24, 1),
    ),
}


@pytest.mark.parametrize("devices", [6, 8])
@pytest.mark.parametrize("name", CASES)
def test_the_rule(name, devices, cpu_mesh):
    fn, *args = CASES[name]
    assert sp.testing.check_rule(fn, *args, mesh=cpu_mesh(x=devices)) > 1


@pytest.mark.parametrize("name", ["stable sort", "irfft", "qr", "solve"])
def test_on_two_axes_in_either_order(name, cpu_mesh):
    fn, *args = CASES[name]
    assert sp.testing.check_rule(fn, *args, mesh=cpu_mesh(x=2, y=3)) > 4


def test_singular_vectors_keep_one_devices_signs(cpu_mesh):
    def both(a):
        return jnp.linalg.pinv(a), jnp.linalg.svd(a + 1, full_matrices=False)

    plan = run(both, draw(800, 24), tolerance=1e-4, mesh=cpu_mesh(x=8), hardware=SHARDS_EAGERLY)
    assert [bool(op.claims) for op in plan.details.operations if op.name == "svd"] == [True, False]


@pytest.mark.parametrize(("devices", "size", "dtype"), [(6, 301, "complex64"), (8, 320, "float32")])
def test_cholesky(devices, size, dtype, cpu_mesh):
    planned = sp.jit(cholesky, mesh=cpu_mesh(x=devices), hardware=SHARDS_EAGERLY)
    a = positive(size, dtype)
    assert kinds(planned.plan(a)).count("all_to_all") == 2
    indefinite = a - 9 * np.diag(np.arange(size) == size - 2).astype(dtype)
    for each in a, with_junk_above(a), indefinite:
        sp.testing.assert_matches(planned(each), jax.jit(cholesky)(each))


def likelihood(a, y):
    factor = jnp.linalg.cholesky(a)
    return y @ jax.scipy.linalg.cho_solve((factor, True), y) + jnp.log(jnp.diag(factor)).sum()


GRADIENTS = {
    "convolution": (
        lambda x, y: jnp.sin(jnp.fft.irfft(jnp.fft.rfft(x) * jnp.fft.rfft(y)) / 99).sum(),
        draw(4104),
        draw(4104, seed=1),
    ),
    "qr": (lambda a, b: sum(jnp.sin(x).sum() for x in jnp.linalg.qr(a * b)), draw(200, 3), draw(3)),
    "least squares": (lambda a, b: jnp.linalg.lstsq(a, b)[0].sum(), draw(203, 3), draw(203)),
    "gaussian process": (likelihood, positive(200), draw(200)),
}


@pytest.mark.parametrize(("name", "devices"), [*zip(GRADIENTS, [6, 8, 6, 6])])
def test_gradients(name, devices, cpu_mesh):
    fn, *args = GRADIENTS[name]
    options = {"mesh": cpu_mesh(x=devices), "hardware": SHARDS_EAGERLY}
    plan = run(jax.grad(fn, (0, 1)), *args, tolerance=1e-4, **options)
    assert any("works across" in each.reason for each in plan.collectives)


def test_a_sort_and_a_lookup_by_its_order_take_four_launches(cpu_mesh):
    def fn(x):
        return x[order := jnp.argsort(x)], order

    options = {"mesh": cpu_mesh(x=8), "in_shardings": P("x"), "out_shardings": P("x")}
    assert kinds(run(fn, draw(2**16), **options)) == ["all_to_all"] * 2 + ["permute"] * 2


def ranked(keys, x):
    return (jnp.sort(keys) * jnp.take_along_axis(x, jnp.argsort(keys), -1)).cumsum(-1).sum()


def test_lookups_by_an_order_are_sorts():
    args = draw(2, 230).round(1), draw(2, 230)
    used = algorithms_used(jax.grad(ranked, (0, 1)), *args, devices=6)
    assert used == ("permutations as sorts",)


LARGE = {
    "sort": (jax.grad(ranked, (0, 1)), [struct(2**30)] * 2),
    "fft": (jax.grad(lambda x: abs(jnp.fft.rfft(x)).sum()), [struct(2**30)]),
    "least squares": (jax.grad(GRADIENTS["least squares"][0]), [struct(2**24, 256), struct(2**24)]),
    "cholesky": (jax.grad(likelihood), [struct(2**16, 2**16), struct(2**16)]),
}


@pytest.mark.parametrize("name", LARGE)
def test_no_device_holds_a_whole_operand_of_a_gradient(name):
    fn, args = LARGE[name]
    options = {"mesh": AbstractMesh((64,), ("x",), (AxisType.Auto,)), "hardware": "h100"}
    limit = 4 * args[0].size // 2
    planned = sp.jit(fn, in_shardings=P("x"), out_shardings=P("x"), memory_limit=limit, **options)
    assert planned.plan(*args).peak_bytes <= limit


@pytest.mark.parametrize("fn", [jnp.sort, jnp.fft.fft])
def test_a_short_array_is_just_gathered(fn, cpu_mesh):
    plan = sp.jit(fn, mesh=cpu_mesh(x=8), hardware="h100", in_shardings=P("x")).plan(struct(1024))
    assert set(kinds(plan)) == {"all_gather"}


def test_work_that_is_not_spread_is_named_and_can_be_forbidden(tmp_path, cpu_mesh):
    def spectrum(a):
        return jnp.linalg.eigvalsh(a + 1)

    options = {"mesh": cpu_mesh(x=8), "hardware": "h100"}
    plan = sp.jit(spectrum, in_shardings=P("x"), **options).plan(struct(4096, 4096))
    named = (
        r"test_along_an_axis.py:\d+:? +8 devices each compute the same eigh, on 64.0 MiB gathered"
    )
    assert re.search(named, str(plan)) and "the same eigh" in plan.to_html()
    plan.save(tmp_path / "plan.json")
    for each, word in (plan, "repeated"), (sp.Plan.load(tmp_path / "plan.json"), "gathered"):
        with pytest.raises(sp.ShardingError, match=named):
            each.check(forbid=word)

    replicated = sp.jit(spectrum, in_shardings=P(), **options).plan(struct(4096, 4096))
    replicated.check(forbid="gathered")
    with pytest.raises(sp.ShardingError, match="the same eigh$"):
        replicated.check(forbid="repeated")
    batch = sp.jit(spectrum, in_shardings=P("x"), **options).plan(struct(8, 4096, 4096))
    batch.check(forbid=["repeated", "gathered"])


def test_an_old_file_cannot_pass_that_check_by_knowing_nothing():
    with pytest.raises(sp.ShardingError, match="too old to say what is repeated"):
        sp.Plan.load(ROOT / "tests/data/plan_v7.json").check(forbid="repeated")
