"""What `jax.jit` runs, `sp.jit` runs, and plans no worse."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import pallas
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

import shardprop as sp
from shardprop.testing import assert_matches
from tests.helpers import SHARDS_EAGERLY, draw, kinds, struct

ONES = np.ones(16, "f4")


@pytest.fixture
def rows(cpu_mesh):
    return {"mesh": cpu_mesh(x=8), "in_shardings": P("x"), "hardware": SHARDS_EAGERLY}


def cluster(*sizes):
    return AbstractMesh(sizes, tuple("abcdef"[: len(sizes)]), (AxisType.Auto,) * len(sizes))


def in_x64(fn):
    def switched(x):
        with jax.enable_x64(True):
            return fn(x.astype("float64")).astype("float32")

    return switched


def long_chain(u):
    return functools.reduce(lambda a, _: a * 1.0 + 1.0, range(1200), u)


def strided_keys(x):
    keys = jax.random.split(jax.random.key(0), 16)
    return jax.random.key_data(keys.at[::2].set(keys[:8]))


PROGRAMS = {
    "x64 inside": (in_x64(jnp.sum), np.ones(1001, "f4")),
    "x64 in a stencil": (in_x64(lambda u: u.at[1:-1].set(u[2:] - u[:-2]).at[::2].add(1)), ONES),
    "x64 in a loop": (
        in_x64(lambda u: lax.fori_loop(0, 3, lambda _, u: jnp.roll(u, 1) + u.sum(), u)),
        ONES,
    ),
    "strided keys": (strided_keys, ONES),
    "many constants": (
        lambda x: x * lax.select_n(jnp.arange(16), *map(jnp.full, [16] * 70, np.arange(70.0))),
        ONES,
    ),
    "a long chain before a stencil": (lambda u: long_chain(u[1:]) + u[:-1], ONES),
    "a long invariant chain": (
        lambda u: lax.scan(lambda c, _: (c + long_chain(u), None), u, length=2)[0],
        ONES,
    ),
    "a long constant chain": (
        lambda u: u * functools.reduce(lambda a, _: a + 1, range(1200), jnp.arange(16)),
        ONES,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_runs(name, rows):
    fn, x = PROGRAMS[name]
    assert_matches(sp.jit(fn, **rows)(x), jax.jit(fn)(x), bitwise=True)


@pytest.mark.parametrize("dtype", ["uint64", "int64", "uint8"])
def test_indices_of_any_type(dtype, rows):
    def add(table):
        at, numbers = (
            jnp.arange(8, dtype=dtype)[:, None] * 30,
            lax.ScatterDimensionNumbers((), (0,), (0,)),
        )
        return lax.scatter_add(table, at + table[0].astype(dtype), jnp.ones(8), numbers)

    with jax.enable_x64(True):
        assert_matches(sp.jit(add, **rows)(np.zeros(4096)), jax.jit(add)(np.zeros(4096)))


@pytest.mark.parametrize("number", [np.int64(1), np.array([1]), (np.int32(-1),)])
def test_numpy_integers_name_static_arguments(number, cpu_mesh):
    assert (
        sp.jit(lambda x, n: x * len(range(n)), mesh=cpu_mesh(x=2), static_argnums=number)(1, 2) == 2
    )


@pytest.mark.parametrize(
    "fn",
    [
        jax.vmap(lambda v: v.sum() + (jnp.zeros((0, 64)) @ v).sum()),
        lambda x: x.at[jnp.zeros(0, int)].add(jnp.ones((0, 64))),
        lambda x: x + x[:, :0].sum(1, keepdims=True),
    ],
)
def test_empty_arrays_move_nothing(fn, rows):
    planned, x = sp.jit(fn, **rows), draw(64, 64)
    assert_matches(planned(x), fn(jnp.asarray(x)))
    assert not planned.plan(x).collectives


def snapshots(u, take, loop):
    def step(i, u):
        lax.cond(take(i, u), lambda: jax.debug.callback(lambda u: None, u), lambda: None)
        return u + 0.1 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0))

    if loop == "fori":
        return lax.fori_loop(0, 200, step, u)
    return lax.scan(lambda u, i: (step(i, u), None), u, jnp.arange(200))[0]


@pytest.mark.parametrize("loop", ["fori", "scan"])
@pytest.mark.parametrize(
    "take", [lambda i, u: i % 100 == 0, lambda i, u: u[0, 0] > 9], ids=["counted", "guessed"]
)
def test_a_rare_callback_leaves_a_loop_sharded(take, loop, cpu_mesh):
    fn, u = functools.partial(snapshots, take=take, loop=loop), struct(1024, 1024)
    layout = NamedSharding(cpu_mesh(x=8), P("x"))
    jits = (jit(fn, in_shardings=layout, out_shardings=layout) for jit in (sp.jit, jax.jit))
    ours, stock = (sp.audit(each.lower(u).compile()) for each in jits)
    assert ours.peak_bytes <= 1.3 * stock.peak_bytes


@pytest.mark.parametrize(("every", "sharded"), [(100, True), (1, False)])
def test_a_branch_weighs_as_often_as_it_runs(every, sharded, cpu_mesh):
    def fn(u):
        def step(i, u):
            return jnp.sin(lax.cond(i % every == 0, lambda u: lax.linalg.lu(u)[0], lambda u: u, u))

        return lax.fori_loop(0, 200, step, u)

    plan = sp.jit(fn, mesh=cpu_mesh(x=8)).plan(struct(512, 512))
    (sine,) = (op for op in plan.details.operations if op.name == "sin")
    assert bool(sine.results[0].layout.cut_axes) == sharded


def test_one_hot_labels_are_made_in_each_readers_layout(cpu_mesh):
    def loss(pair):
        logits, labels = pair[0] @ pair[1].T, jnp.arange(len(pair[0]))[:, None]
        sides = (jax.nn.log_softmax(each) for each in (logits, logits.T))
        return -sum(jnp.take_along_axis(each, labels, 1).mean() for each in sides)

    pair = draw(1024, 16) / 4, draw(1024, 16, seed=1) / 4
    planned = sp.jit(jax.grad(loss), mesh=cpu_mesh(x=8), in_shardings=P("x"), out_shardings=P("x"))
    assert "all_to_all" not in kinds(planned.plan(pair))
    assert_matches(planned(pair), jax.grad(loss)(pair))


def test_a_tables_gradient_accumulates_where_the_table_is(cpu_mesh):
    def fn(table, ids, cotangents):
        def add(total, batch):
            return total + jax.grad(lambda t: (t[batch[0]] * batch[1]).sum())(table), None

        return lax.scan(add, jnp.zeros_like(table), (ids, cotangents))[0]

    pins = {"in_shardings": (P("x"), P(None, "x"), P(None, "x")), "out_shardings": P("x")}
    args = struct(16384, 128), struct(4, 512, dtype="int32"), struct(4, 512, 128)
    compiled = sp.jit(fn, mesh=cpu_mesh(x=8), **pins).lower(*args).compile()
    assert sp.audit(compiled).peak_bytes < 1.5 * 2**20  # the table's shard is 1 MiB


def test_without_a_limit_accumulation_stays_lean():
    mesh = cluster(64)

    @jax.checkpoint
    def layer(x, w):
        x += jax.nn.gelu(x @ w[0].astype(x.dtype)) @ w[1].astype(x.dtype)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, P("a"))), None

    def loss(w, ids):
        h, _ = lax.scan(layer, w["embed"].astype("bfloat16")[ids], w["layers"])
        return jax.nn.logsumexp((h @ w["head"].astype(h.dtype)).astype("float32"), -1).mean()

    def accumulate(w, batches):
        def add(total, ids):
            return jax.tree.map(jnp.add, total, jax.grad(loss)(w, ids)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, w), batches)[0]

    layers = struct(32, 4096, 14336), struct(32, 14336, 4096)
    w = {"layers": layers, "embed": struct(128256, 4096), "head": struct(4096, 128256)}
    specs = {"layers": (P(None, "a"), P(None, None, "a")), "embed": P(None, "a"), "head": P("a")}
    pins = {"in_shardings": (specs, P(None, "a")), "out_shardings": specs}
    plan = sp.jit(accumulate, mesh=mesh, hardware="h100", **pins).plan(
        w, struct(8, 64, 4096, dtype="int32")
    )
    assert plan.peak_bytes <= 10 * 2**30  # all the unsharded gradients would be 18 GiB


@pytest.mark.parametrize(
    "outer", [lambda f: f, jax.jit, sp.jit], ids=["alone", "jax.jit", "sp.jit"]
)
def test_constraints_can_be_ignored_but_pins_are_not(outer, rows):
    def fn(x):
        return jnp.sin(lax.with_sharding_constraint(jnp.cos(x), P()))

    def gathers(constraints, out):
        planned = outer(sp.jit(fn, **rows, out_shardings=out, constraints=constraints))
        x = jax.device_put(draw(64, 8), NamedSharding(rows["mesh"], P("x")))
        assert_matches(planned(x), jnp.sin(jnp.cos(draw(64, 8))))
        return sp.audit(planned.lower(x).compile()).wire_bytes > 0

    assert (gathers("obey", P("x")), gathers("ignore", P("x")), gathers("ignore", P())) == (
        True,
        False,
        True,
    )


def test_the_flops_of_a_kernel(rows):
    def flops(fn, *shapes):
        return sp.jit(fn, **rows).plan(*(struct(*shape) for shape in shapes)).flops

    def estimated(x):
        def kernel(x_ref, out_ref):
            out_ref[...] = x_ref[...]

        cost = pallas.CostEstimate(flops=5 * x.size, transcendentals=0, bytes_accessed=0)
        return pallas.pallas_call(kernel, struct(*x.shape), cost_estimate=cost, interpret=True)(x)

    declared = sp.local("b _ -> b _", flops=lambda x: 7 * x[0] ** 2)(jnp.sin)
    assert flops(declared, (64, 4)) == 7 * 8**2
    assert flops(jax.vmap(declared, 2), (64, 1, 1)) == 7 * 8**2
    assert flops(sp.local("b _ -> b _")(estimated), (64, 4)) == 5 * 8 * 4
    assert flops(sp.local("b _ _ -> b _ _")(lambda x: x @ x), (64, 4, 4)) == 2 * 8 * 4**3


def test_a_float64_product_is_priced_as_one():
    def flops(dtype):
        options = {
            "mesh": cluster(8),
            "hardware": "h100",
            "in_shardings": P(),
            "out_shardings": P(),
        }
        return sp.jit(jnp.dot, **options).plan(*[struct(4096, 4096, dtype=dtype)] * 2).flops

    with jax.enable_x64(True):
        assert flops("float64") == 2 * 4096**3 / 8


def test_a_saved_plan_is_refused_on_a_mesh_with_its_axes_in_another_order():
    def jit(*names, **options):
        mesh = AbstractMesh((8, 8), names, (AxisType.Auto,) * 2)
        return sp.jit(
            jnp.dot, mesh=mesh, hardware="h100", in_shardings=P("data", "model"), **options
        )

    args = [struct(4096, 4096)] * 2
    plan = jit("data", "model").plan(*args)
    with pytest.raises(sp.ShardingError, match="mesh"):
        jit("model", "data", plan=plan).plan(*args)


def test_audit_reads_any_axis_name(cpu_mesh):
    mesh = Mesh(cpu_mesh(a=2, b=4).devices, ("data-parallel", "t p"))
    x = jax.device_put(draw(64, 1024), NamedSharding(mesh, P("data-parallel", "t p")))
    summed = jax.jit(lambda x: x.sum(0), out_shardings=NamedSharding(mesh, P("t p")))
    assert sp.audit(summed.lower(x).compile()).wire_bytes == 1024


@pytest.mark.parametrize("field", dataclasses.fields(sp.Hardware), ids=lambda field: field.name)
@pytest.mark.parametrize("value", [-1, float("nan"), [1]])
def test_hardware_names_a_bad_field(field, value):
    with pytest.raises(sp.ShardingError, match=f"Hardware: {field.name} must be"):
        dataclasses.replace(sp.Hardware.preset("h100"), **{field.name: value})


@pytest.mark.parametrize(
    "option", ["mesh", "memory_limit", "hardware", "plan", "constraints", "compiler_options"]
)
@pytest.mark.parametrize("value", [[1], -3])
def test_jit_names_a_bad_option(option, value):
    with pytest.raises(sp.ShardingError, match=f"{option}="):
        sp.jit(jnp.sin, **{option: value})
