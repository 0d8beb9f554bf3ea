"""Training with the usual libraries, unmodified."""

from functools import partial
from unittest import mock

import diffrax
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import lineax
import optax
import orbax.checkpoint as ocp
import pytest
from jax import P
from jax.experimental import sparse

import shardprop as sp
from examples import gpt
from shardprop.rules.registry import RULES
from shardprop.testing import assert_matches
from tests.helpers import SHARDS_EAGERLY, counting, draw, not_when_brief, python

X, Y, TX = draw(16, 8), draw(16, 4), optax.sgd(0.1, momentum=0.9)


def train(mesh, loss, params):
    def step(params, opt, x, key):
        value, grads = jax.value_and_grad(loss)(params, x, key)
        updates, opt = TX.update(grads, opt, params)
        return optax.apply_updates(params, updates), opt, value

    def three_steps(step):
        state = params, TX.init(params)
        for number in range(3):
            *state, value = step(*state, X, jax.random.key(number))
        return state, value

    assert_matches(
        three_steps(sp.jit(step, mesh=mesh, hardware=SHARDS_EAGERLY)), three_steps(jax.jit(step))
    )


def test_linen(cpu_mesh):
    model = nn.Sequential(
        [nn.Dense(32), nn.LayerNorm(), nn.Dropout(0.2, deterministic=False), nn.Dense(4)]
    )
    params = model.init(jax.random.key(0), X)
    train(
        cpu_mesh(a=2, b=4),
        lambda p, x, key: ((model.apply(p, x, rngs=key) - Y) ** 2).mean(),
        params,
    )


def test_nnx(cpu_mesh):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    graph, params = nnx.split(
        nnx.Sequential(nnx.Linear(8, 32, rngs=rngs), nnx.gelu, nnx.Linear(32, 4, rngs=rngs))
    )
    train(cpu_mesh(a=2, b=4), lambda p, x, _: ((nnx.merge(graph, p)(x) - Y) ** 2).mean(), params)


def test_equinox(cpu_mesh):
    params, rest = eqx.partition(eqx.nn.MLP(8, 4, 32, 2, key=jax.random.key(0)), eqx.is_array)
    train(
        cpu_mesh(a=2, b=4),
        lambda p, x, _: ((jax.vmap(eqx.combine(p, rest))(x) - Y) ** 2).mean(),
        params,
    )


def neural_ode_gradient(w, starts):
    def end(y, w):
        term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(y @ w))
        control = {"stepsize_controller": diffrax.PIDController(1e-3, 1e-4), "max_steps": 16}
        return diffrax.diffeqsolve(term, diffrax.Bosh3(), 0, 1, 0.1, y, **control, throw=False).ys

    return jax.grad(lambda w: jax.vmap(end, (0, None))(starts, w).sum())(w)


def least_squares(w, rows):
    return jax.vmap(
        lambda row: (
            lineax.linear_solve(
                lineax.MatrixLinearOperator(w + 4 * jnp.eye(8)), row, lineax.QR(), throw=False
            ).value
        )
    )(rows)


def sparse_product(w, rows):
    return sparse.BCOO((rows[:, 0], draw(16, 2, dtype="int32", low=0)), shape=(8, 8)) @ w


@pytest.mark.parametrize("fn", [neural_ode_gradient, least_squares, sparse_product])
def test_libraries_with_primitives_of_their_own_stay_sharded(cpu_mesh, fn):
    args, pins = (draw(8, 8) / 4, X), (P(), P("x"))
    planned = sp.jit(fn, mesh=cpu_mesh(x=4), in_shardings=pins, hardware=SHARDS_EAGERLY)
    assert_matches(planned(*args), jax.jit(fn)(*args))
    assert not planned.plan(*args).unruled


def test_a_rule_for_a_librarys_primitive_is_preferred(cpu_mesh):
    def sent():
        return sp.jit(eqx.internal.unvmap_max, mesh=cpu_mesh(x=8), in_shardings=P("x")).plan(counts)

    counts = draw(4096, dtype="int32")
    assert sent().wire_bytes < 64
    with mock.patch.dict(RULES):
        sp.register_rule("unvmap_max", lambda op: sp.Rule())
        assert sent().wire_bytes > counts.nbytes / 2


CONFIG = gpt.Config(layers=1, width=64, length=32)
INIT, STEP = partial(gpt.init, CONFIG), partial(gpt.train_step, config=CONFIG)


def test_twenty_steps_have_the_losses_of_one_device_with_one_plan_and_one_compilation(cpu_mesh):
    text, stock, want = gpt.read_text(), jax.jit(lambda *args: STEP(*args)), jax.jit(INIT)()
    step, state = sp.jit(STEP, mesh=cpu_mesh(data=2, model=4), donate_argnums=0), jax.jit(INIT)()
    with counting("train_step") as counts:
        for number in range(20):
            batch = gpt.read_rows(text, number, range(32), CONFIG)
            (state, loss), (want, expected) = step(state, batch), stock(want, batch)
            assert_matches(loss, expected)
    assert counts == {"plans": 1, "compilations": 1}
    assert step.plan(state, batch).collectives and loss < 4


def test_state_is_initialised_straight_into_its_layout(cpu_mesh):
    def init():
        return jax.random.normal(jax.random.key(0), (1024, 1024))

    planned = sp.jit(init, mesh=cpu_mesh(a=2, b=4), out_shardings=P("b", "a"))
    compiled = sp.audit(planned.lower().compile())
    assert compiled.peak_bytes < 2**21 and not compiled.collectives
    assert_matches(planned(), init())


def test_a_checkpoint_restores_under_another_meshs_plan(cpu_mesh, tmp_path):
    batch, shapes = gpt.read_rows(gpt.read_text(), 0, range(12), CONFIG), jax.eval_shape(INIT)
    first, second = (
        sp.jit(STEP, mesh=m, hardware=SHARDS_EAGERLY) for m in (cpu_mesh(a=2, b=4), cpu_mesh(c=4))
    )
    state, _ = first(INIT(), batch)
    wanted = jax.tree.map(
        lambda x, s: x.update(sharding=s), shapes, second.plan(shapes, batch).in_shardings[0]
    )
    with ocp.StandardCheckpointer() as checkpoints:
        checkpoints.save(tmp_path / "state", state)
        checkpoints.wait_until_finished()
        restored = checkpoints.restore(tmp_path / "state", wanted)
    assert_matches(restored, state, tolerance=0)
    assert_matches(second(restored, batch)[1], first(state, batch)[1])


def test_the_persistent_compilation_cache(tmp_path):
    code = """
        import jax, numpy as np, shardprop as sp

        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        sp.jit(lambda x: x.T @ x, mesh=sp.cpu_mesh(x=4), in_shardings=jax.P("x"))(np.ones((64, 8)))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert ["cache_hits" in python(code, **cache) for _ in range(2)] == [False, True]


def test_many_queued_steps_do_not_deadlock():
    code = """
        import os
        del os.environ["PJRT_NPROC"]
        import jax, numpy as np, shardprop as sp

        rows = jax.NamedSharding(sp.cpu_mesh(x=8), jax.P("x"))
        step = sp.jit(lambda x: x - x.mean(), in_shardings=rows, out_shardings=rows)
        x = step(np.ones((512, 512), "f4"))
        for _ in range(1000):
            x = step(x)
        print(jax.block_until_ready(x).sum())
    """
    assert python(code, timeout=120) == "0.0\n"


@not_when_brief
def test_an_ensemble_of_stiff_equations_solves_its_systems_sharded(cpu_mesh):
    import diffrax

    def solve(rate):
        term = diffrax.ODETerm(
            lambda t, y, _: jnp.stack([y[1], rate * (1 - y[0] ** 2) * y[1] - y[0]])
        )
        return diffrax.diffeqsolve(
            term,
            diffrax.Kvaerno3(),
            *(0.0, 1.0, 0.01, jnp.array([2.0, 0.0])),
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 1, 16)),
            stepsize_controller=diffrax.PIDController(rtol=1e-4, atol=1e-6),
        ).ys

    members = jax.NamedSharding(cpu_mesh(x=8), jax.P("x"))
    rates = jax.device_put(jnp.linspace(1, 20, 512), members)
    planned = sp.jit(jax.vmap(solve), out_shardings=members)
    plan = planned.plan(rates)
    solves = [op for op in plan.details.operations if op.name in ("lu", "triangular_solve")]
    assert solves and all(op.results[0].layout.cut_axes for op in solves)
    reasons = [each.reason for each in plan.collectives]
    assert not any("your own" in each for each in reasons) and any(
        "equinox's" in each for each in reasons
    )
    assert_matches(planned(rates), jax.jit(jax.vmap(solve))(jnp.linspace(1, 20, 512)), 1e-3)
    theirs = sp.audit(jax.jit(jax.vmap(solve), out_shardings=members).lower(rates).compile())
    assert sp.audit(planned.lower(rates).compile()).wire_bytes <= theirs.wire_bytes
