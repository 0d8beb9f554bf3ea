"""Sums across devices: put off only where the error stays that of one device."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh

import shardprop as sp
from shardprop.testing import assert_matches
from tests.hard_programs import assert_as_accurate
from tests.helpers import SHARDS_EAGERLY, collectives_in_loops, draw, kinds, run, struct


@pytest.fixture
def jit(cpu_mesh):
    return lambda fn, pins, **options: sp.jit(fn, mesh=cpu_mesh(x=8), in_shardings=pins, **options)


def charges(*shape, dtype="f4", offset=1000):
    """Each device's part of a row is large, but the row's sum is small, and exact in any order."""
    small = np.random.default_rng(0).integers(-8, 9, size=(*shape, 8)) / 64
    return (small + np.repeat([offset, -offset], 4)).astype(dtype)


def scan_total(term, rows, first=0.0):
    first = jnp.zeros_like(term(rows[0])) + first if first else jnp.zeros_like(term(rows[0]))
    return lax.scan(lambda total, row: (total + term(row), None), first, rows)[0]


def row_sum(row):
    return row.sum(-1)


def while_total(rows):
    def going(state):
        return rows[state[0] % len(rows), 0] * 0 + state[0] < len(rows)  # which hides the count

    return lax.while_loop(going, lambda s: (s[0] + 1, s[1] + rows[s[0]].sum()), (0, 0.0))[1]


def nested_total(rows):
    def level(total, part):
        if part.ndim == 1:
            return total + part.sum(), None
        return lax.scan(level, total, part)[0], None

    return level(0.0, rows.reshape(50, 10, 10, 10, 8))[0]


def total_in_a_branch(rows):
    def trip(total, row):
        return lax.cond(row[0] > 0, lambda: total + row.sum(), lambda: total), None

    return lax.scan(trip, 0.0, rows)[0]


def total_around_a_callback(rows):
    def trip(total, row):
        lax.cond(row[0] < 0, lambda: jax.debug.callback(lambda: None), lambda: None)
        return total + row.sum(), None

    return lax.scan(trip, 0.0, rows[:5000])[0]


TOTALS = {
    "scan": partial(scan_total, row_sum),
    "scan of means": partial(scan_total, jnp.mean),
    "scan from a value": partial(scan_total, row_sum, first=-3.5),
    "while": while_total,
    "nested": nested_total,
    "branch": total_in_a_branch,
    "callback": total_around_a_callback,
    "sum of sums": lambda rows: rows.sum(1).sum(),
    "sum of a stack": lambda rows: lax.map(row_sum, rows).sum(),
    "running": lambda rows: jnp.cumsum(rows.sum(1)),
    "binned": lambda rows: jax.ops.segment_sum(rows.sum(1), jnp.arange(len(rows)) % 3, 3),
    "unrolled": lambda rows: sum(row.sum() for row in rows[:300]),
    "complex": lambda rows: scan_total(row_sum, rows * (1 + 2j)),
}


@pytest.mark.parametrize("name", TOTALS)
def test_sums_that_cancel_between_devices_do_not_drift(jit, name):
    fn, rows = TOTALS[name], charges(50_000)
    got = jit(fn, P(None, "x"))(rows)
    with jax.enable_x64(True):
        want = np.asarray(jax.jit(fn)(rows.astype("f8")))
    assert_matches(got, want.astype(got.dtype), bitwise=True)


@pytest.mark.parametrize("name", [name for name in TOTALS if name != "callback"])  # needs devices
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_wide_terms_lower_for_accelerators(name, platform):
    hardware = dataclasses.replace(SHARDS_EAGERLY, platform=platform, latency=1e-3)
    options = {"mesh": AbstractMesh((8,), ("x",)), "in_shardings": P(None, "x")}
    text = sp.jit(TOTALS[name], hardware=hardware, **options).lower(struct(50_000, 8)).as_text()
    assert platform == "cuda" or "f64" not in text


def test_wide_terms_under_outer_transformations(jit):
    planned, rows = jit(TOTALS["scan"], P(None, "x")), charges(5000)
    outer = (
        jax.jit(planned)(rows),
        jax.value_and_grad(planned)(rows)[0],
        jax.vmap(planned)(rows[None]),
    )
    assert [each.item() for each in outer] == [rows.sum(dtype="f8")] * 3


@pytest.mark.parametrize("trips", [40, 600])
def test_large_totals_do_not_drift_either(jit, trips):
    rows = charges(trips, 4096, offset=30_000)
    planned = jit(TOTALS["scan"], P(None, None, "x"))
    assert_matches(planned(rows), TOTALS["scan"](rows), bitwise=True)
    assert not collectives_in_loops(planned.plan(rows))


@pytest.mark.parametrize(
    ("dtype", "steps"), [("bfloat16", 100), ("bfloat16", 2000), ("float16", 2000), ("f4", 100_000)]
)
def test_a_running_total_of_residuals_does_not_drift(jit, dtype, steps):
    def residuals(xs, w):
        return scan_total(lambda x: x @ w - 16, xs)

    args = (1 + 0.1 * draw(steps, 16)).astype(jnp.dtype(dtype)), np.ones(16, jnp.dtype(dtype))
    got = jit(residuals, (P(None, "x"), P("x")))(*args)
    assert float(got) == pytest.approx(
        float(jax.jit(residuals)(*args)), abs=0.01 if steps > 2000 else 4
    )
    assert_as_accurate(got, residuals, args)


def test_without_a_wider_type_only_short_loops_put_a_sum_off(jit):
    with jax.enable_x64(True):
        planned, rows = jit(TOTALS["scan"], P(None, "x")), charges(20_000, dtype="f8", offset=2**42)
        assert_matches(planned(rows), TOTALS["scan"](rows), bitwise=True)
        assert not collectives_in_loops(planned.plan(rows[:8]))


@pytest.mark.parametrize("moves", [False, True])
def test_a_body_at_rest_stays_at_rest(jit, moves):
    def height(pressure):
        def step(state, _):
            p, speed, height = state
            speed += 0.01 * (p.sum() - (jnp.flip(p).sum() if moves else 4096 * 1000.0))
            return (jnp.roll(p, 1), speed, height + 0.01 * speed), None

        return lax.scan(step, (pressure, 0.0, 0.0), length=10_000)[0][2]

    pressure = np.repeat([1500, 500], 2048).astype("f4") if moves else np.full(4096, 1000, "f4")
    assert jit(height, P("x"))(pressure) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(("depth", "reductions"), [(4, 1), (14, 2**13)])
def test_a_sum_is_put_off_through_a_few_nested_loops(jit, depth, reductions):
    def level(depth, total, x):
        if not depth:
            return total + x.sum()
        return lax.fori_loop(0, 2, lambda i, total: level(depth - 1, total, x * i), total)

    plan = jit(lambda x: level(depth, 0.0, x), P("x")).plan(struct(2**16))
    assert [each.trips for each in plan.collectives] == [reductions]


def test_a_carry_that_grows_is_never_partial(jit):
    def unstable(x):
        return lax.fori_loop(0, 100, lambda i, c: c + jnp.roll(c, 1) + (x * i).sum(1), jnp.zeros(3))

    x = np.tile(np.array([3, -1, -1, -1, 5, -7, 1, 1], "f4"), (3, 1))
    assert_matches(jit(unstable, P(None, "x"))(x), np.zeros(3, "f4"), bitwise=True)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: (a.sum() - 9e6) + b.sum(),
        lambda a, b: (a.sum() - jnp.flip(a).sum()) + b.sum(),
        lambda a, b: (a - a.mean()).sum() * 0.1,
        lambda a, b: 1 / -(a - a.mean()).sum(),
        lambda a, b: ((a - a.mean()) * 2.0**104).sum() * 1024,
    ],
)
def test_brackets_are_not_opened(jit, fn):
    args = np.arange(1, 9, dtype="f4") * 250_000, np.full(8, 2**-10, "f4")
    assert_matches(
        jit(fn, P("x"), hardware=SHARDS_EAGERLY)(*args), jax.jit(fn)(*args), bitwise=True
    )


def test_a_large_difference_does_not_swallow_what_follows(jit):
    def fn(a, b):
        return (a.sum(1) - jnp.flip(a, 1).sum(1)) + b.sum(1)

    args = charges(8192, offset=30_000), np.full((8192, 8), 2**-20, "f4")
    assert_matches(jit(fn, P(None, "x"))(*args), jax.jit(fn)(*args), bitwise=True)


def convolve(x, y):
    return lax.conv(x[None, :, None], y[None, :, None], (1,), "VALID")


@pytest.mark.parametrize("fn", [jnp.dot, convolve])
def test_a_float16_product_does_not_overflow_in_its_terms(jit, fn):
    args = np.repeat([200, -200], 4096).astype("f2"), np.ones(8192, "f2")
    planned = jit(fn, P("x"), hardware=SHARDS_EAGERLY)
    assert planned(*args) == 0 and kinds(planned.plan(*args)) == ["all_reduce"]


def accumulate(w, batches, first=None):
    def gradient(x):
        return jax.grad(lambda w: (jnp.tanh(x @ w.astype(x.dtype)) ** 2).sum())(w)

    first = jnp.zeros_like(w) if first is None else first
    return lax.scan(lambda g, x: (g + gradient(x) / len(batches), None), first, batches)[0]


@pytest.mark.parametrize(
    ("weights", "activations", "trips", "sent_as"),
    [
        ("float32", "float32", 16, "float32"),
        ("float32", "float32", 200, "float64"),
        ("float32", "bfloat16", 16, "float32"),
        ("float32", "float16", 16, "float32"),
        ("bfloat16", "bfloat16", 4, "bfloat16"),
        ("bfloat16", "bfloat16", 200, "float32"),
    ],
)
def test_gradient_accumulation_reduces_once(cpu_mesh, weights, activations, trips, sent_as):
    pins = {"in_shardings": (P(), P(None, "x")), "out_shardings": P()}
    args = draw(128, 128, dtype=weights), draw(trips, 512, 128, dtype=activations)
    planned = sp.jit(accumulate, mesh=cpu_mesh(x=8), **pins)
    assert_as_accurate(planned(*args), accumulate, args)
    plan, compiled = planned.plan(*args), sp.audit(planned.lower(*args).compile())
    assert not collectives_in_loops(plan) and plan.wire_bytes == compiled.wire_bytes

    # CPUs widen bfloat16 anyway, so what is sent shows on GPUs.
    args = struct(4096, 4096, dtype=weights), struct(trips, 2**16, 4096, dtype=activations)
    planned = sp.jit(accumulate, mesh=AbstractMesh((8,), ("x",)), hardware="h100", **pins)
    assert planned.plan(*args).wire_bytes <= 2 * 7 / 8 * 4096**2 * jnp.dtype(sent_as).itemsize
    assert ("f64" in planned.lower(*args).as_text()) == (sent_as == "float64")


@pytest.mark.parametrize("start", ["argument", "constrained zeros"])
def test_accumulation_from_any_first_value_reduces_once(cpu_mesh, start):
    mesh = cpu_mesh(x=8)

    def fn(w, batches):
        zeros = lax.with_sharding_constraint(jnp.zeros_like(w), jax.NamedSharding(mesh, P("x")))
        return accumulate(w, batches, w if start == "argument" else zeros)

    plan = run(
        fn, draw(128, 128) / 8, draw(8, 512, 128), mesh=mesh, in_shardings=(P(), P(None, "x"))
    )
    assert not collectives_in_loops(plan)


def test_wide_terms_count_toward_the_peak(jit):
    planned = jit(accumulate, (P(), P(None, "x")), out_shardings=P(), memory_limit="1GiB")
    few, many = (planned.plan(struct(512, 512), struct(n, 4096, 512)) for n in (16, 17))
    assert many.peak_bytes - few.peak_bytes >= (512 + 512) * 512 * 4  # a batch, and the low halves


def test_terms_that_the_user_takes_still_add_up(cpu_mesh):
    mesh, rows = cpu_mesh(x=8), charges(50_000)
    terms = sp.TensorSpec((), mesh, partial="x")
    got = sp.jit(TOTALS["scan"], mesh=mesh, in_shardings=P(None, "x"), out_shardings=terms)(rows)
    assert got.full() == TOTALS["scan"](rows)
