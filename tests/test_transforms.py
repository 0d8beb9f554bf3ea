"""`sp.jit` under outer transformations, and nested."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import checkify

import shardprop as sp
from shardprop.testing import assert_matches
from tests.helpers import SHARDS_EAGERLY, counting, draw

X, W = draw(16, 8), draw(8, 8)


@pytest.fixture
def planned(cpu_mesh):
    mesh = cpu_mesh(data=2, model=4)
    return lambda fn, **options: sp.jit(fn, mesh=mesh, hardware=SHARDS_EAGERLY, **options)


def test_a_result_that_no_mapped_argument_reaches_stays_unmapped(planned):
    def fn(x, w):
        return x @ w, w.sum()

    mapped = [jax.vmap(each, (0, None), (0, None)) for each in (planned(fn), fn)]
    assert_matches(*(each(X, W) for each in mapped))


def loss(w, x):
    hidden, _ = lax.scan(jax.checkpoint(lambda h, _: (jnp.tanh(h @ w), None)), x, length=2)
    return jax.nn.logsumexp(hidden, 1).mean() + hidden.max()


@jax.custom_vjp
def steep(x):
    return 2 * x


steep.defvjp(lambda x: (2 * x, None), lambda _, g: (7 * g,))

TRANSFORMS = {
    "grad": lambda f: jax.value_and_grad(f, (0, 1)),
    "jit": jax.jit,
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w + 1, x * 2)),
    "second order": lambda f: jax.grad(lambda w, x: jax.grad(f)(w, x).sum()),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 1))(w, jnp.stack([x, -x, 2 * x], 1)),
    "hessian": lambda f: lambda w, x: jax.hessian(lambda row: f(w + row, x))(w[0]),
    "vmap of grad": lambda f: lambda w, x: jax.vmap(jax.grad(f), (0, None))(jnp.stack([w, -w]), x),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "scan": lambda f: jax.grad(
        lambda w, x: lax.scan(lambda c, _: (c + f(w * c, x), c), 1.0, length=2)[0]
    ),
    "eval_shape": lambda f: lambda w, x: jnp.zeros_like(jax.eval_shape(f, w, x)),
}


@pytest.mark.parametrize("name", ["grad", "jit of grad", "jvp", "vmap"])
@pytest.mark.parametrize("typed", [False, True])
def test_outer_transformation_on_explicit_axes(name, typed):
    """The axes are equally long, so that taking one for the other would pass every shape check."""
    mesh = jax.make_mesh((2, 2), ("x", "y"), (jax.sharding.AxisType.Explicit,) * 2)

    def fn(w, x, **layout):
        return jnp.sin(jnp.dot(jnp.cos(x), w, **layout))

    layout = {"out_sharding": P("y")} if typed else {}
    pins = {"in_shardings": (P("x"), P("y", "x")), "out_shardings": P("x")}
    planned = sp.jit(partial(fn, **layout), mesh=mesh, hardware=SHARDS_EAGERLY, **pins)
    want = TRANSFORMS[name](lambda *xs: (fn(*xs) ** 2).sum())(W, X)
    with jax.set_mesh(mesh):
        got = TRANSFORMS[name](lambda *xs: (planned(*xs) ** 2).sum())(W, X)
    assert_matches(got, want)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_outer_transformation(planned, name):
    inner = planned(loss, in_shardings=(P(None, "model"), P("data")))
    assert_matches(TRANSFORMS[name](inner)(W, X), TRANSFORMS[name](jax.jit(loss))(W, X))


def test_an_outer_gradient_is_planned_once_and_stays_sharded(planned):
    gradient = jax.grad(planned(loss, in_shardings=(P(None, "model"), P("data"))))
    gradient(W, X)
    with counting("") as counts:
        assert gradient(W, X).sharding.spec == P(None, "model")
    assert counts["plans"] == 0
    compiled = sp.audit(jax.jit(gradient).lower(W, X).compile())
    assert compiled.flops <= sp.audit(jax.jit(jax.grad(loss)).lower(W, X).compile()).flops / 6


@pytest.mark.parametrize(("fn", "slope"), [(steep, 7), (jax.nn.relu, 0), (jax.nn.softplus, 0.5)])
def test_custom_derivatives_are_honoured(planned, fn, slope):
    zeros, total = jnp.zeros(16), lambda x: fn(x).sum()
    for gradient in (
        jax.grad(planned(total)),
        planned(jax.grad(total)),
        planned(jax.grad(planned(total))),
    ):
        assert_matches(gradient(zeros), jnp.full(16, slope, "float32"))


def test_closed_over_tracers_and_integer_results(planned):
    def outer(w, jit):
        total, places = jit(lambda x: ((x @ w).sum(), (x @ w).argmax(1)))(X)
        return total, places

    gradient = jax.grad(outer, has_aux=True)
    for w in W, 2 * W:
        assert_matches(gradient(w, planned), gradient(w, jax.jit))


def test_nesting_obeys_the_inner_pins(planned):
    inner = planned(jnp.tanh, out_shardings=P(None, "model"))
    outer = planned(lambda x: inner(x) + 1, in_shardings=P("data"))
    assert_matches(outer(X), np.tanh(X) + 1)
    assert "constraint(f32[16,8@model])" in outer.plan(X).program()


def test_a_collective_over_a_mapped_axis(planned):
    centre = lambda row: row - lax.pmean(row, "rows")  # noqa: E731
    assert_matches(jax.vmap(planned(centre), axis_name="rows")(X), X - X.mean(0))
    assert_matches(planned(jax.vmap(centre, axis_name="rows"))(X), X - X.mean(0))


def test_inside_shard_map(planned, cpu_mesh):
    manual = jax.shard_map(
        planned(jnp.tanh), mesh=cpu_mesh(data=2, model=4), in_specs=P("data"), out_specs=P("data")
    )
    assert_matches(manual(X), np.tanh(X))


def test_outer_checkify(planned):
    def guarded(x):
        checkify.check(x.min() > 0, "not positive")
        return x

    assert "not positive" in checkify.checkify(planned(guarded))(X)[0].get()
    assert "nan" in checkify.checkify(planned(jnp.log), checkify.float_checks)(X)[0].get()


def test_effects_under_an_outer_gradient(planned):
    seen = []

    def noisy(x):
        jax.debug.callback(seen.append, x.sum())
        return (x * x).sum()

    assert_matches(jax.grad(planned(noisy))(X), 2 * X)
    jax.effects_barrier()
    assert len(seen) == 1


def test_refs_under_an_outer_jit(planned):
    def bump(ref, x):
        ref[...] += x

    def outer(x):
        ref = jax.new_ref(x)
        planned(bump)(ref, x)
        return ref[...]

    assert_matches(jax.jit(outer)(X), 2 * X)
