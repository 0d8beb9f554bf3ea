"""Under Explicit axes, results have the values of one device and the types of `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AxisType, reshard

import shardprop as sp
from shardprop.testing import assert_matches
from tests.helpers import SHARDS_EAGERLY, counting, draw, kinds

X, W = draw(8, 16, dtype="int32").astype("f4"), draw(16, 8, dtype="int32").astype("f4")


@pytest.fixture(params=["explicit", "mixed"])
def mesh(request, cpu_mesh):
    last = AxisType.Explicit if request.param == "explicit" else AxisType.Auto
    mesh = cpu_mesh(a=2, b=2, c=2).update(axis_types=(AxisType.Explicit, AxisType.Explicit, last))
    with jax.set_mesh(mesh):
        yield mesh


def skip_if_mixed(mesh):
    if mesh.auto_axes:
        pytest.skip("jax.jit itself fails on unreduced and reduced types beside Auto axes")


def terms(x, w):
    return jnp.dot(x, w, out_sharding=P("a", unreduced={"b"}))


def summed_inside(x, w):
    local = lambda x, w: lax.pcast(x @ w, "b", to="unreduced")  # noqa: E731
    return jax.shard_map(local, out_specs=P("a", unreduced={"b"}))(x, w)


def loss(x, w):
    return jnp.dot(x, w, out_sharding=P("a")).sum()


# Each with what it computes, in NumPy.
CASES = {
    "inferred": (lambda x, w: (2 * x, x.T, x.sum(0), w.sum()), (2 * X, X.T, X.sum(0), W.sum())),
    "out_sharding": (lambda x, w: jnp.dot(x, w, out_sharding=P("b")), X @ W),
    "reshard": (lambda x, w: reshard(x, P(None, ("b", "a"))) + 1, X + 1),
    "replicated": (lambda x, w: reshard(x, P()), X),
    "made inside": (lambda x, w: jnp.ones((4, 4), out_sharding=P("b", "a")), np.ones((4, 4), "f4")),
    "made replicated": (lambda x, w: jnp.arange(64.0), np.arange(64, dtype="f4")),
    "lookup": (lambda x, w: x.at[jnp.array([3, 1])].get(out_sharding=P(None, "a")), X[[3, 1]]),
    "reshape": (lambda x, w: x.reshape(16, 8, out_sharding=P("b")), X.reshape(16, 8)),
    "loop": (lambda x, w: lax.fori_loop(0, 3, lambda _, x: x + 1, x), X + 3),
    "typeof": (lambda x, w: jnp.zeros_like(x) + len(set(jax.typeof(x).sharding.spec)), 0 * X + 2),
    "auto_axes": (jax.sharding.auto_axes(jnp.dot, out_sharding=P("b")), X @ W),
    "gradient": (jax.grad(loss, 1), X.T @ np.ones((8, 8), "f4")),
    "unreduced": (terms, X @ W),
    "unreduced, then added": (lambda x, w: terms(x, w) + terms(x, w), 2 * X @ W),
    "unreduced, then reduced": (lambda x, w: reshard(terms(x, w), P("a", "b")), X @ W),
    "unreduced in shard_map": (summed_inside, X @ W),
    "reduced": (lambda x, w: reshard(w, P("b", reduced={"a"})), W),
}


def placed():
    return jax.device_put(X, P("a", "b")), jax.device_put(W, P("b"))


def whole(tree):
    return jax.jit(lambda tree: jax.tree.map(lambda x: reshard(x, P()), tree))(tree)


def types(tree):
    return jax.tree.map(jax.typeof, tree)


@pytest.mark.parametrize("name", CASES)
def test_results_have_the_types_that_the_code_says(name, mesh):
    if "reduced" in name:
        skip_if_mixed(mesh)
    fn, want = CASES[name]
    planned = sp.jit(fn, hardware=SHARDS_EAGERLY)
    got, stock = planned(*placed()), jax.jit(fn)(*placed())
    assert types(got) == types(stock) == types(jax.jit(planned)(*placed()))
    assert_matches(whole(got), want)


def test_an_unreduced_array_comes_and_goes_without_being_added_up(mesh):
    skip_if_mixed(mesh)
    u = jax.jit(terms)(*placed())
    double = sp.jit(lambda u: u + u)
    assert not double.plan(u).collectives and types(double(u)) == types(u)
    assert_matches(whole(double(u)), 2 * X @ W)
    scattered = sp.jit(lambda u: reshard(u, P("a", "b")))
    assert kinds(scattered.plan(u)) == ["reduce_scatter"]
    assert_matches(scattered(u), X @ W)


def test_a_reduced_weight_has_an_unreduced_gradient(mesh):
    skip_if_mixed(mesh)
    x, w = jax.device_put(X, P("a")), reshard(jnp.asarray(W), P(reduced={"a"}))
    gradient = jax.grad(lambda w, x: (x @ w).sum())
    got = sp.jit(gradient)(w, x)
    assert jax.typeof(got).sharding.spec.unreduced == {"a"}
    assert_matches(whole(got), X.T @ np.ones((8, 8), "f4"))


def test_code_that_jax_rejects_as_ambiguous_is_planned(mesh):
    with pytest.raises(Exception, match="out_sharding"):
        jax.jit(jnp.dot)(*placed())
    assert_matches(sp.jit(jnp.dot)(*placed()), X @ W)


def test_the_interior_stays_the_planners(mesh):
    def fn(x, w):
        return jnp.dot(x, w, out_sharding=P()).sum(1)

    x, w = jax.device_put(draw(512, 16), P(("a", "b"))), jax.device_put(W, P())
    product = 512 * 8 * 4  # bytes, which its type says to gather
    assert sp.jit(fn, hardware=SHARDS_EAGERLY).plan(x, w).wire_bytes < product / 4


@pytest.mark.parametrize("entry", [None, sp.AUTO])
def test_state_from_the_host_is_the_planners_and_keeps_its_plan(entry, mesh):
    def step(w):
        return 0.5 * w, w.sum()

    planned = sp.jit(step, in_shardings=entry, donate_argnums=0, hardware=SHARDS_EAGERLY)
    with counting("step") as counts:
        w, _ = planned(draw(64, 64))
        w, _ = planned(planned(w)[0])
    assert counts["plans"] == 1 and not w.is_fully_replicated
    assert_matches(w, draw(64, 64) / 8)
