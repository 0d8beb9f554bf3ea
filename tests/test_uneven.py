"""Sizes that do not divide stay sharded, and their padding is never seen."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P
from jax.sharding import AxisType, Mesh

import shardprop as sp
from benchmarks.workloads import vocabulary
from shardprop.testing import assert_matches
from tests.helpers import SHARDS_EAGERLY, counting, draw, run


def test_cross_entropy_over_an_odd_vocabulary(cpu_mesh):
    def loss(x, w, labels):
        return optax.softmax_cross_entropy_with_integer_labels(x @ w, labels).mean()

    args = draw(32, 64), draw(64, 50257), draw(32, dtype="int32", low=0, high=50257)
    options = {"mesh": cpu_mesh(x=8), "in_shardings": (P(), P(None, "x"), P())}
    plan = run(loss, *args, **options)
    compiled = sp.audit(sp.jit(loss, **options).lower(*args).compile())
    assert compiled.flops == pytest.approx(2 * 32 * 64 * 50257 / 8, rel=0.001)
    assert compiled.wire_bytes < 64 * 1024
    assert plan.in_shardings[1].spec == P()  # a plain array enters whole, and is cut inside


FUNCTIONS = {
    "mean": lambda x: x.mean(0),
    "extremes": lambda x: ((-abs(x)).max(0), abs(x).min(0), (-abs(x)).argmax(0)),
    "product": lambda x: x.prod(0),
    "softmax": lambda x: jax.nn.softmax(x, 0),
    "cumulative": lambda x: jax.lax.cumsum(x, 0, reverse=True),
    "sort": lambda x: jnp.sort(x, 0),
    "gram": lambda x: (1 / x).T @ jnp.log(abs(x)),
    "lookup": lambda x: x[jnp.array([0, -1, 3])].at[jnp.argmax(x, 1) % 3].add(1 / x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("rows", [2, 7])
def test_padding_reaches_no_result_and_no_gradient(cpu_mesh, name, rows):
    def fn(x):
        total = lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(FUNCTIONS[name](x)))  # noqa: E731
        return FUNCTIONS[name](x), jax.grad(total)(x)

    mesh, x = cpu_mesh(x=5), np.abs(draw(rows, 3)) + 0.5
    tensor = sp.DistTensor(x, sp.TensorSpec(x.shape, mesh, P("x")))
    poisoned = jax.tree.map(lambda s: jax.device_put(s.at[rows:].set(np.nan), s.sharding), tensor)
    assert_matches(sp.jit(fn, hardware=SHARDS_EAGERLY)(poisoned), fn(jnp.asarray(x)))


def test_only_a_result_asked_to_be_uneven_or_partial_is_a_tensor(cpu_mesh):
    mesh, x = cpu_mesh(x=4), draw(6, 8)
    outs = P("x"), P(None, "x"), None, sp.TensorSpec((8, 8), mesh, partial="x")
    planned = sp.jit(
        lambda x: (x, x, x + 1, x.T @ x),
        in_shardings=P("x"),
        out_shardings=outs,
        hardware=SHARDS_EAGERLY,
    )
    results = planned(x)
    assert [isinstance(each, sp.DistTensor) for each in results] == [True, False, False, True]
    assert results[0].local(3).shape == (0, 8)
    assert_matches(results, (x, x, x + 1, x.T @ x))
    assert_matches(sp.jit(jnp.tanh)(results[3]), np.tanh(x.T @ x))


def test_a_tensor_is_moved_to_its_pin_and_can_be_planned_without_data(cpu_mesh):
    mesh, x = cpu_mesh(x=4), draw(6, 7)
    spec, planned = (
        sp.TensorSpec(x.shape, mesh, P("x")),
        sp.jit(jnp.sum, mesh=mesh, in_shardings=P(None, "x")),
    )
    assert planned.plan(sp.DistTensor(None, spec)).arguments[0].type == "f32[6,7@x]"
    for _ in range(3):
        assert_matches(planned(sp.DistTensor(x, spec)), x.sum())


def test_a_gpt_trains_with_its_odd_embedding_stored_sharded():
    case = vocabulary.gpt(50257, width=16, batch=8, seq=8)
    mesh, (want, batch) = case.device_mesh(), case.sample()
    step, stock = sp.jit(case.fn, **case.jit_options(mesh)), jax.jit(case.fn)
    state = vocabulary.store(want, case.in_specs[0], mesh)
    with counting("step") as counts:
        for _ in range(4):
            (state, loss), (want, expected) = step(state, batch), stock(want, batch)
            assert_matches(loss, expected)
    assert counts == {"plans": 1, "compilations": 2}
    tensors = [
        leaf
        for leaf in jax.tree.leaves(state, lambda x: isinstance(x, sp.DistTensor))
        if isinstance(leaf, sp.DistTensor)
    ]
    assert [each.local(0).shape for each in tensors] == [(6283, 16)] * 3
    assert_matches(state, want, tolerance=2e-3)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shape", [(6, 3), (6, 0)])
def test_tensors_that_are_empty_or_sums_of_one_term(shape, axis_type, cpu_mesh):
    mesh = Mesh(cpu_mesh(x=4, y=1).devices, ("x", "y"), axis_types=(axis_type,) * 2)
    x, spec = draw(*shape), sp.TensorSpec(shape, mesh, P("x"), partial="y")
    result = sp.jit(lambda x: x @ x.T @ x, out_shardings=spec)(sp.DistTensor(x, spec))
    assert result.spec == spec
    assert_matches(result, x @ x.T @ x)
