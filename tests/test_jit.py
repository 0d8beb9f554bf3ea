"""`sp.jit` as a drop-in for `jax.jit`: arguments, state, caching and errors."""

import collections
import dataclasses
import functools
import gc
import pickle
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

import shardprop as sp
from shardprop.testing import assert_matches
from tests.helpers import SHARDS_EAGERLY, counting, draw, kinds, run, struct

X, W = draw(16, 8), draw(8, 8)


@pytest.fixture
def mesh(cpu_mesh):
    return cpu_mesh(data=2, model=4)


def on(mesh, x, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def layer(x, w):
    return jnp.tanh(x @ w)


def sgd(state, x):
    loss, grads = jax.value_and_grad(lambda p: (layer(x, p["w"]) * p["b"]).sum())(state)
    return jax.tree.map(lambda p, g: p - 0.01 * g, state, grads), loss


@sp.jit
def bare(x):
    """Documented."""
    return x * 2


def test_bare_decorator_uses_all_devices():
    assert_matches(bare(X), X * 2)
    assert bare.plan(X).mesh == {"devices": 8}
    assert (bare.__name__, bare.__doc__) == ("bare", "Documented.")
    assert pickle.loads(pickle.dumps(bare)) is bare


def test_pins_are_obeyed(mesh):
    ins, out = (P("data"), NamedSharding(mesh, P(None, "model"))), P("model", "data")
    plan = run(layer, X, W, in_shardings=ins, out_shardings=out)
    assert [s.spec for s in plan.in_shardings] == [P("data"), P(None, "model")]
    assert sp.jit(layer, mesh=mesh, out_shardings=out)(X, W).sharding.spec == out


def test_unconstrained_dimensions_are_the_planners(mesh):
    options = {"mesh": mesh, "hardware": SHARDS_EAGERLY}
    plan = run(jnp.exp, X, in_shardings=P("data", P.UNCONSTRAINED), **options)
    assert plan.in_shardings[0].spec == P("data", "model")


def test_by_path(mesh):
    state = {"w": W, "b": W[0]}
    plan = run(sgd, state, X, mesh=mesh, in_shardings=(sp.by_path({"^w$": P("model")}), P("data")))
    assert plan.in_shardings[0]["w"].spec == plan.out_shardings[0]["w"].spec == P("model")
    with pytest.raises(sp.ShardingError, match="'kernel' matches no leaf of state.*state/w"):
        sp.jit(sgd, mesh=mesh, in_shardings=(sp.by_path({"kernel": P()}), None)).plan(state, X)


def test_an_argument_on_the_mesh_stays_so_unless_auto(mesh):
    x, options = on(mesh, X, None, "model"), {"hardware": SHARDS_EAGERLY}
    planned = sp.jit(layer, **options)
    for spec in P(None, "model"), P("data"), P(None, "model"):
        for _ in range(3):
            assert_matches(planned(on(mesh, X, *spec), W), layer(X, W))
        assert planned.plan(on(mesh, X, *spec), W).in_shardings[0].spec == spec
    free = sp.jit(jnp.sort, in_shardings=sp.AUTO, **options)
    assert not free.plan(x).collectives
    assert_matches(free(x), np.sort(X))


@pytest.mark.parametrize("donate", [(), 0])
def test_a_loop_plans_and_compiles_once(mesh, donate):
    step = sp.jit(
        sgd, mesh=mesh, hardware=SHARDS_EAGERLY, donate_argnums=donate, memory_limit="1MiB"
    )
    state = want = {"w": W, "b": jnp.asarray(W[0])}
    wants = [want := jax.jit(sgd)(want, X)[0] for _ in range(5)]
    with counting("sgd") as counts:
        for _ in range(5):
            state, _ = step(state, X)
    assert counts == {"plans": 1, "compilations": 1}
    assert_matches(state, wants[-1])


def test_wrapping_again_reuses_the_plan_until_caches_are_cleared(mesh):
    def fn(x):
        return x.sum(0)

    with counting("") as counts:
        for _ in range(3):
            sp.jit(fn, mesh=mesh, in_shardings=[P("data")])(X)
        assert counts["plans"] == 1
        jax.clear_caches()
        sp.jit(fn, mesh=mesh, in_shardings=[P("data")])(X)
        assert counts["plans"] == 2
    alive = weakref.ref(fn)
    del fn
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_only_state_is_tied(mesh):
    def swap(a, pair):
        return a.T, pair[::-1]

    ins = P("data"), (P("model"), P(None, "data"))
    outs = sp.jit(swap, mesh=mesh, in_shardings=ins).plan(W, (X, X)).out_shardings
    assert jax.tree.map(lambda s: s.spec, outs) == (P(None, "data"), ins[1])
    donated = sp.jit(swap, mesh=mesh, in_shardings=ins, donate_argnums=0).plan(W, (X, X))
    assert donated.out_shardings[0].spec == P("data")


def test_donation(mesh):
    x = on(mesh, X, "data")
    assert_matches(sp.jit(lambda *, x: x + 1, donate_argnames="x")(x=x), X + 1)
    assert x.is_deleted()


@pytest.mark.parametrize("options", [{"memory_limit": 10}, {"out_shardings": P("nowhere")}])
def test_a_failed_call_leaves_donated_arguments_intact(mesh, options):
    x = on(mesh, X, "data")
    with pytest.raises(sp.ShardingError):
        sp.jit(jnp.sin, donate_argnums=0, **options)(x)
    assert_matches(x, X)


def test_keyword_and_static_arguments(mesh):
    def fn(x, power, *, shift=0.0, name="sum"):
        return getattr(jnp, name)(x**power + shift, 0)

    statics = {"static_argnums": 1, "static_argnames": ("power", "name")}
    planned, stock = (
        sp.jit(fn, mesh=mesh, in_shardings=P("data"), **statics),
        jax.jit(fn, **statics),
    )
    calls = [
        ((X, 2), {}),
        ((X, 3), {"shift": W[0]}),
        ((X,), {"power": 2, "name": "max"}),
        ((X, 2), {}),
    ]
    for args, kwargs in calls * 3:
        assert_matches(planned(*args, **kwargs), stock(*args, **kwargs))
    assert_matches(
        planned.lower(X, 3, shift=W[0]).compile()(X, shift=W[0]), stock(X, 3, shift=W[0])
    )
    with pytest.raises(ValueError, match="Non-hashable"):
        planned(X, [2])


def test_static_values_of_other_types_are_told_apart(mesh):
    planned = sp.jit(lambda x, k: x * k, mesh=mesh, static_argnames="k")
    assert [planned(np.arange(8), k).dtype for k in (1, 1, 1.0, 1)] == [
        "int32",
        "int32",
        "float32",
        "int32",
    ]


def test_scalars_weak_types_and_odd_pytrees(mesh):
    Pair = collections.namedtuple("Pair", "a b")

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        value: object
        label: str = dataclasses.field(metadata={"static": True})

    def fn(scale, count, pair, box, nothing):
        return (
            scale * 2,
            count + 1,
            Pair(pair.b, None),
            Box(box.value.astype("bfloat16") * scale, box.label),
            nothing,
            7,
        )

    planned = sp.jit(fn, mesh=mesh)
    for label in "aaab":
        args = (
            1.5,
            3,
            Pair(X[:0], {"k": True}),
            Box(X.astype("float64"), label),
            {"e": (), "n": None},
        )
        got, want = planned(*args), jax.jit(fn)(*args)
        assert_matches(got, want)
        assert [x.weak_type for x in jax.tree.leaves(got)] == [
            x.weak_type for x in jax.tree.leaves(want)
        ]
    assert sp.jit(lambda: None)() is None


def test_arguments_from_anywhere(mesh, cpu_mesh):
    planned = sp.jit(layer, mesh=mesh, in_shardings=(P("data"), P()))
    backwards = Mesh(mesh.devices[::-1], mesh.axis_names)
    places = [
        X,
        jnp.asarray(X),
        jax.device_put(X, jax.devices()[3]),
        on(mesh, X, None, "model"),
        on(cpu_mesh(z=2), X, "z"),
        on(backwards, X, "data"),
    ]
    for x in places:
        for _ in range(3):
            assert_matches(planned(x, W), layer(X, W))


def test_changing_shapes_and_settings(mesh):
    planned = sp.jit(lambda x: x.sum(0) * jnp.arange(8.0), mesh=mesh)
    for rows in 16, 16, 16, 4, 16, 4:
        assert_matches(planned(X[:rows]), X[:rows].sum(0) * np.arange(8, dtype="f4"))
    with jax.enable_x64():
        assert planned(X[:4]).dtype == "float64"
        bits = lambda k: jax.random.bits(k, (16, 4), "uint64")  # noqa: E731
        run(bits, jax.random.key(0), mesh=mesh, out_shardings=P("data", "model"))
    assert planned(X[:4]).dtype == "float32"


def test_closed_over_arrays(mesh):
    for w in W, jnp.asarray(W), on(mesh, W, "model"):
        planned = sp.jit(
            lambda x, w=w: jax.lax.map(lambda row: row @ w, x),
            mesh=mesh,
            in_shardings=P(None, "data"),
        )
        assert_matches(planned(X), X @ W)


@pytest.mark.parametrize(
    "make", [jax.random.key, jax.random.PRNGKey, functools.partial(jax.random.key, impl="rbg")]
)
@pytest.mark.parametrize("partitionable", [True, False])
def test_random_bits_are_those_of_one_device(mesh, make, partitionable):
    def fn(key):
        with jax.threefry_partitionable(partitionable):
            return jax.random.split(key, 8), jax.random.bits(key, (16, 8))

    run(fn, make(1), mesh=mesh, out_shardings=(P("model"), P("data", "model")))


@pytest.mark.parametrize(
    "types", [(AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto), (AxisType.Auto,) * 2]
)
@pytest.mark.parametrize("ambient", [False, True])
def test_axis_types_and_set_mesh(types, ambient):
    mesh = jax.make_mesh((2, 4), ("data", "model"), types)
    x, planned = on(mesh, X, "data"), sp.jit(lambda a: (a.T @ a, jnp.zeros_like(a) + a))
    with jax.set_mesh(mesh if ambient else None):
        got = [planned(x) for _ in range(3)][-1]
        assert not ambient or planned.plan(struct(16, 8)).mesh == {"data": 2, "model": 4}
    assert_matches(got, (X.T @ X, X))
    assert got[0].sharding.mesh == mesh
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda a: planned(a)[0].sum())(x)
    assert_matches(gradient, jax.grad(lambda a: (a.T @ a).sum())(X))


def test_code_written_for_explicit_axes():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2)

    def fn(a):
        return jax.sharding.reshard(jnp.dot(a.T, a, out_sharding=P("model")), P(None, "data"))

    got = sp.jit(fn)(on(mesh, X, "data"))
    assert_matches(got, X.T @ X)
    assert got.sharding.spec == P(None, "data")


def total_by_type(x):
    """Right only for an `x` that is split over both axes."""
    spec, axes = jax.typeof(x).sharding.spec, ("data", "model")
    return jax.shard_map(lambda s: jax.lax.psum(s.sum(), axes), in_specs=spec, out_specs=P())(x)


def test_the_function_sees_explicit_types():
    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit,) * 2)
    planned, ones = sp.jit(total_by_type), np.ones((64, 8), "f4")
    with jax.set_mesh(mesh):
        split = jax.device_put(ones, P("data", "model"))
        for x in [jax.device_put(ones, P()), split] * 2:
            assert planned(x) == jax.jit(total_by_type)(x)
            assert jax.jit(lambda x: planned(x))(x) == jax.jit(total_by_type)(x)
        assert sp.jit(total_by_type, in_shardings=P("data", "model"))(ones) == 512
        # JAX refuses the product, and without the types the sum would count every element 8 times.
        with pytest.raises(Exception, match="out_sharding"):
            sp.jit(lambda x: total_by_type(x) + (x.T @ x).sum())(split)


def test_functions_of_scalars_under_explicit_and_auto_axes():
    def fn(x, rows, split):
        pooled = jax.lax.reduce_window(x, 1.0, jax.lax.mul, (1, 2), (1, 1), "SAME")
        scattered = x.at[rows].max(1.0), x.at[rows].add(1.0), x.at[rows].apply(jnp.sin)
        return jax.lax.reduce(x, 0.0, jnp.hypot, (1,)), pooled, scattered, 2 * split

    mesh = jax.make_mesh((2, 4), ("data", "model"), (AxisType.Explicit, AxisType.Auto))
    run(fn, X, np.array([3, 1]), X, mesh=mesh, in_shardings=(P(), P(), P("data")))


def test_an_empty_result_in_another_layout(cpu_mesh):
    pins = {"in_shardings": P("y"), "out_shardings": [P(None, None, ("y", "x")), P(("x", "y"))]}
    got = sp.jit(lambda x: [x, x.T], mesh=cpu_mesh(x=2, y=2), **pins)(draw(2, 7, 0))
    assert [x.shape for x in got] == [(2, 7, 0), (0, 7, 2)]


def test_state_that_comes_back_with_explicit_types_keeps_its_plan():
    def advance(w, x):
        return w - jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)

    mesh = jax.make_mesh((8,), ("data",), (AxisType.Explicit,))
    planned, w = sp.jit(advance, mesh=mesh, hardware=SHARDS_EAGERLY, donate_argnums=0), draw(8, 64)
    with counting("advance") as counts:
        got = planned(planned(planned(w, X), X), X)
    assert counts == {"plans": 1, "compilations": 1} and not got.is_fully_replicated
    assert_matches(got, advance(advance(advance(w, X), X), X))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats_are_sent_as_predicted(mesh, dtype):
    def fn(x):
        return (
            x.T @ x,
            jnp.sort(x, 0),
            jnp.roll(x, 7, 0),
            jax.lax.scan(lambda c, y: (c + y, c), x[0], x[:0]),
        )

    run(fn, draw(64, 32, dtype=dtype), mesh=mesh, in_shardings=P("model"), hardware=SHARDS_EAGERLY)


def test_samplers_that_loop(mesh):
    def fn(key, x):
        return jax.random.poisson(key, abs(x)), jax.random.binomial(key, 9, jax.nn.sigmoid(x))

    planned = sp.jit(fn, mesh=mesh, in_shardings=(None, P("data")), hardware=SHARDS_EAGERLY)
    assert_matches(planned(jax.random.key(0), X), jax.jit(fn)(jax.random.key(0), X))


def test_meshes_with_axes_of_one_device(cpu_mesh):
    assert not run(layer, X, W, mesh=cpu_mesh(x=1), in_shardings=P("x")).collectives
    plan = run(layer, X, W, mesh=cpu_mesh(x=1, y=2), in_shardings=P("x", "y"))
    assert plan.in_shardings[0].spec == P("x", "y")


def test_methods(mesh):
    class Model:
        @sp.jit(mesh=mesh, static_argnums=0)
        def apply(self, x):
            return layer(x, W)

    assert_matches(Model().apply(X), layer(X, W))
    assert Model().apply.plan(X).function == "apply"


def test_stages(mesh):
    planned = sp.jit(
        layer,
        mesh=mesh,
        out_shardings=P("data"),
        compiler_options={"xla_embed_ir_in_executable": True},
    )
    shapes = struct(16, 8), struct(8, 8)
    assert planned.eval_shape(*shapes) == jax.ShapeDtypeStruct(
        (16, 8), "float32", sharding=NamedSharding(mesh, P("data"))
    )
    assert "shard_map" in str(planned.trace(*shapes).jaxpr)
    assert isinstance(planned.lower(*shapes), jax.stages.Lowered)
    assert_matches(planned.lower(*shapes).compile()(X, W), layer(X, W))
    with pytest.raises(Exception, match="no_such_option"):
        sp.jit(layer, compiler_options={"no_such_option": 1})(X, W)


@pytest.mark.parametrize("hardware", ["h100", "tpu-v5e"])
def test_an_abstract_mesh_plans_and_lowers_but_does_not_run(hardware):
    planned = sp.jit(
        layer, mesh=AbstractMesh((32, 8), ("a", "b")), hardware=hardware, in_shardings=P("a", "b")
    )
    shapes = struct(4096, 4096), struct(4096, 4096)
    assert "mhlo.num_partitions = 256" in planned.lower(*shapes).as_text()
    assert kinds(planned.plan(*shapes))
    with pytest.raises(sp.ShardingError, match="AbstractMesh, which cannot run"):
        planned(draw(32, 32), draw(32, 32))


def test_threads_share_one_plan(mesh):
    planned, start, results = sp.jit(sgd, mesh=mesh), threading.Barrier(4), []

    def first_call():
        start.wait()
        results.append(planned.plan({"w": W, "b": W[0]}, X))
        results.append(jax.block_until_ready(scale(X)))

    scale = sp.jit(lambda x: x * 2, mesh=mesh, in_shardings=P("data"))
    with counting("") as counts:
        threads = [threading.Thread(target=first_call) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    assert counts["plans"] == 2 and len(results) == 8
    assert len({id(each) for each in results if isinstance(each, sp.Plan)}) == 1


def test_an_error_at_run_time_is_not_retried(mesh):
    calls = []

    def fail_third(x):
        calls.append(1)
        if len(calls) == 3:
            raise ValueError("third")
        return x

    planned = sp.jit(
        lambda x: jax.pure_callback(fail_third, x, x), mesh=Mesh(mesh.devices.flat[:1], ("x",))
    )
    with pytest.raises(Exception, match="third"):
        for _ in range(3):
            jax.block_until_ready(planned(X))
    assert len(calls) == 3


def test_disable_jit():
    with jax.disable_jit():
        assert sp.jit(lambda x: 1 if x > 0 else 2)(np.float32(3)) == 1


@pytest.mark.parametrize(
    ("pins", "message"),
    [
        ({"w": P("rows"), "b": P()}, r"state/w.*'rows', which the mesh lacks.*\['data', 'model'\]"),
        ({"w": P("data", "data"), "b": P()}, "state/w.*'data' twice"),
        (P("data", "model"), r"state/b.*2 entries, but the shape \[8\]"),
        ({"w": P()}, "in_shardings does not fit state"),
        ({"w": (P(), P()), "b": P()}, "in_shardings does not fit state/w"),
        ({"w": "data", "b": P()}, "state/w: 'data' is not a layout"),
    ],
)
def test_bad_pins_name_the_argument(mesh, pins, message):
    with pytest.raises(sp.ShardingError, match=message):
        sp.jit(sgd, mesh=mesh, in_shardings=(pins, None))({"w": W, "b": W[0]}, X)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_shardings": (P(),)}, "1 entries, but layer got 2 .*x, w"),
        ({"out_shardings": (P(), P())}, "out_shardings does not fit result"),
        ({"memory_limit": "lots"}, "'lots' is not a size"),
        ({"hardware": "h900"}, "'h900' is not a preset.*h100"),
        ({"mesh": {"data": 8}}, "is not a mesh"),
        ({"mesh": AbstractMesh((2,) * 7, tuple("abcdefg"))}, "at most 6"),
        ({"plan": 3}, "is not a plan"),
    ],
)
def test_bad_options(mesh, options, message):
    with pytest.raises(sp.ShardingError, match=message):
        sp.jit(layer, **{"mesh": mesh} | options)(X, W)


def test_other_bad_input(mesh, cpu_mesh):
    with pytest.raises(TypeError, match="w/name is not an array.*static_argnames"):
        sp.jit(layer, mesh=mesh)(X, {"name": "text"})
    with pytest.raises(sp.ShardingError, match="for x.*another mesh"):
        sp.jit(layer, mesh=mesh, in_shardings=NamedSharding(cpu_mesh(z=2), P()))(X, W)
    with pytest.raises(sp.ShardingError, match=r"needs 64 CPU devices.*JAX_NUM_CPU_DEVICES=64"):
        sp.cpu_mesh(data=64)
