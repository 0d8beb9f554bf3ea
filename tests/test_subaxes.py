"""The planner splits a mesh's axes itself, and what users asked for keeps its meaning."""

import dataclasses
import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax import NamedSharding, P, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh, AxisType

import shardprop as sp
from benchmarks.workloads import models, scale
from shardprop.sharding.layout import Cut, Layout, Sizes, positions
from shardprop.testing import assert_matches
from tests.helpers import SHARDS_EAGERLY, counting, draw, not_when_brief, python, run, struct

FINE = {"x_2by4": 2, "x_4by1": 4}
W, BATCH = draw(2, 4, 3), draw(2, 4, 3, seed=1)


def flat(count):
    return AbstractMesh((count,), ("x",), (AxisType.Auto,))


def step(w, batch):
    """No dimension can fill 8 devices, but two together can."""
    return w - jnp.tanh(w * batch)


def stepper(mesh, fn=step, **options):
    return sp.jit(fn, mesh=mesh, hardware=SHARDS_EAGERLY, **options)


def shard_shape(x):
    return x.addressable_shards[0].data.shape


@pytest.mark.parametrize("parts", [["x_2by1"], ["x_3by1"], ["x_2by1", "x_3by2"], ["x_2by3"]])
@pytest.mark.parametrize(("size", "runs"), [(24, 1), (48, 2), (17, 1)])
def test_a_split_axis_puts_each_element_on_the_same_device(parts, size, runs):
    whole, layout = Sizes(y=2, x=12), Layout(((Cut("x", runs),),))
    fine = whole.split(parts)
    (cuts,) = layout.expanded(fine).dims
    assert fine.whole == whole and len(cuts) > 1 and Layout((cuts,)).merged(fine) == layout
    local = np.arange(-(-size // 12))
    for device in range(24):
        want = positions(
            local, size, layout.dims[0], whole, whole.coordinates(tuple(whole), device)
        )
        got = positions(local, size, cuts, fine, fine.coordinates(tuple(fine), device))
        assert got.tolist() == want.tolist()


def test_splits_that_do_not_nest_have_no_mesh():
    assert Sizes(x=6).split(["x_2by1"]) == {"x_3by2": 3, "x_2by1": 2}
    assert Sizes(x=6).split(["x_2by1", "x_3by1"]) is None
    assert Sizes(x=6).split(["x_4by1"]) is None and Sizes(x=6).split(["x_2by6"]) is None


def test_small_dimensions_share_an_axis(cpu_mesh):
    mesh = cpu_mesh(x=8)
    planned = stepper(mesh)
    plan, got = planned.plan(W, BATCH), planned(W, BATCH)
    assert plan.mesh == {"x": 8} and sorted(plan.fine_mesh.values()) == [2, 4]
    assert "x=8 split into" in str(plan) and shard_shape(got) == (1, 1, 3)
    assert list(got.sharding.mesh.devices.flat) == list(mesh.devices.flat)
    assert_matches(got, step(W, BATCH))


def test_an_axis_stays_whole_unless_splitting_gains(cpu_mesh):
    mesh = cpu_mesh(x=8)
    planned = stepper(mesh)
    assert planned.plan(draw(8, 4), draw(8, 4)).fine_mesh == {"x": 8}
    assert planned(draw(8, 4), draw(8, 4)).sharding.mesh == mesh


def test_results_that_the_users_mesh_can_express_are_on_it(cpu_mesh):
    mesh = cpu_mesh(x=8)

    def fn(w, batch, rows):
        return step(w, batch), jnp.sin(rows), step(w, batch).sum()

    got = stepper(mesh, fn)(W, BATCH, draw(8, 3))
    assert [x.sharding.mesh == mesh for x in got] == [False, True, True]
    assert_matches(got, fn(W, BATCH, draw(8, 3)))


def with_a_callback(w, batch):
    scale = jax.pure_callback(np.abs, struct(), batch[0, 0, 0])
    return step(w, batch) * scale


@pytest.mark.parametrize("fn", [step, with_a_callback])
@pytest.mark.parametrize("names_mesh", [True, False])
def test_state_on_a_finer_mesh_compiles_once(fn, names_mesh, cpu_mesh):
    def training(state, batch):
        return fn(state[0], batch), jnp.sin(state[1])

    mesh, state = cpu_mesh(x=8), (W, draw(8, 3))
    planned, want = stepper(mesh if names_mesh else None, training, donate_argnums=0), state
    rows = jax.device_put(state[1], NamedSharding(mesh, P("x")))
    state = W, rows
    with counting("training") as counts:
        for _ in range(4):
            state = planned(state, BATCH)
    for _ in range(4):
        want = training(want, BATCH)
    assert counts == {"plans": 1, "compilations": 1}
    assert shard_shape(state[0]) == (1, 1, 3) and state[1].sharding == NamedSharding(mesh, P("x"))
    assert_matches(state, want)


def test_other_code_takes_state_from_a_finer_mesh(cpu_mesh, tmp_path):
    mesh, want = cpu_mesh(x=8), step(W, BATCH)
    w, whole = stepper(mesh)(W, BATCH), NamedSharding(mesh, P())
    assert w.sharding.mesh != mesh
    assert_matches(jax.device_put(w, whole), want)
    assert_matches(w + jax.device_put(W, whole), want + W)
    assert_matches(jax.jit(step, out_shardings=whole)(w, BATCH), step(want, BATCH))
    assert_matches(sp.reshard(w, sp.TensorSpec(w.shape, mesh, P(None, "x"))), want)
    with jax.set_mesh(mesh):
        assert_matches(jax.jit(jnp.sin)(w), jnp.sin(want))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", {"w": w})
        checkpointer.wait_until_finished()
        like = {"w": jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding)}
        restored = checkpointer.restore(tmp_path / "state", like)["w"]
    assert restored.sharding == w.sharding
    assert_matches(restored, want)


@pytest.mark.parametrize(
    "how", ["inherited", "pinned", "bare", "constrained", "its mesh", "closed"]
)
def test_another_function_keeps_the_layout_of_such_state(how, cpu_mesh):
    mesh = cpu_mesh(x=8)
    w = stepper(mesh)(W, BATCH)
    options = {
        "pinned": {"in_shardings": w.sharding, "out_shardings": w.sharding},
        "bare": {"mesh": mesh, "in_shardings": w.sharding.spec},
        "its mesh": {"mesh": w.sharding.mesh},
    }.get(how, {})

    def fn(x):
        x = lax.with_sharding_constraint(x, w.sharding) if how == "constrained" else x
        return jnp.sin(x * w if how == "closed" else x * x)

    planned = sp.jit(fn, hardware=SHARDS_EAGERLY, **options)
    assert planned.plan(w).mesh == {"x": 8} and not planned.plan(w).collectives
    assert planned(w).sharding == w.sharding
    assert_matches(planned(w), jnp.sin(step(W, BATCH) ** 2))


def on_six(mesh):
    """Two arrays whose meshes split the axis in ways that do not nest."""
    specs = P("x_2by3", "x_3by1"), P("x_3by2", "x_2by1")
    return [sp.jit(lambda x: x, mesh=mesh, out_shardings=spec)(draw(6, 6)) for spec in specs]


def test_arguments_on_splits_that_do_not_nest_are_moved(cpu_mesh):
    a, b = on_six(cpu_mesh(x=6))
    planned = sp.jit(lambda a, b: a @ b)
    with counting("") as counts:
        got = [planned(a, b) for _ in range(3)][-1]
        planned.plan(a, b)
    assert counts["plans"] == 1
    assert_matches(got, draw(6, 6) @ draw(6, 6))
    with pytest.raises(sp.ShardingError, match="do not fit together"):
        sp.jit(lambda a, b: a @ b, in_shardings=(a.sharding, b.sharding))(a, b)


@pytest.mark.parametrize(
    ("spec", "message"),
    [(P("x_3by1"), "the mesh lacks"), (P("x", "x_2by1"), "twice"), (P("y_2by1"), "the mesh lacks")],
)
def test_a_pin_on_a_sub_axis_is_checked(spec, message, cpu_mesh):
    with pytest.raises(sp.ShardingError, match=message):
        sp.jit(jnp.sin, mesh=cpu_mesh(x=8), in_shardings=spec).plan(draw(8, 8))


def test_axes_that_only_look_like_sub_axes_are_refused(cpu_mesh):
    with pytest.raises(sp.ShardingError, match="named like sub-axes"):
        sp.jit(jnp.sin, mesh=cpu_mesh(x_2by4=2))


def test_code_that_holds_the_mesh_keeps_its_axes_whole(cpu_mesh):
    mesh = cpu_mesh(x=8)
    double = custom_partitioning(lambda x: 2 * x)

    def partition(mesh, operands, result):
        assert mesh.shape == {"x": 8}
        return mesh, lambda x: 2 * x, result.sharding, (operands[0].sharding,)

    double.def_partition(partition=partition, sharding_rule="... -> ...")
    w, planned = stepper(mesh)(W, BATCH), stepper(mesh, lambda w: double(jnp.tanh(w)))
    assert planned.plan(w).fine_mesh == {"x": 8}
    assert_matches(planned(w), 2 * jnp.tanh(step(W, BATCH)))
    with pytest.raises(sp.ShardingError, match="custom_partitioning at .* needs"):
        stepper(mesh, double, in_shardings=w.sharding)(w)


def attention(x, wq, wk, wv, wo):
    q, k, v = ((x @ w).reshape(len(x), -1, 64) for w in (wq, wk, wv))
    return jax.nn.dot_product_attention(q, k, v).reshape(len(x), -1) @ wo


HEADS = draw(128, 1024), *(draw(1024, n, seed=i) / 32 for i, n in enumerate([1024, 128, 128, 1024]))
TENSOR_PARALLEL = (P(), P(None, "x"), P(None, "x"), P(None, "x"), P("x"))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_few_key_heads_are_gathered_only_among_their_own_devices(kind, cpu_mesh):
    mesh = cpu_mesh(x=8).update(axis_types=(kind,))
    options = {"mesh": mesh, "in_shardings": TENSOR_PARALLEL, "out_shardings": P()}
    plan = run(attention, *HEADS, tolerance=1e-4, **options)
    assert plan.fine_mesh == FINE
    assert {(x.kind, x.axes) for x in plan.collectives} == {
        ("all_gather", ("x_4by1",)),
        ("all_reduce", ("x",)),
    }


def test_under_explicit_axes_only_the_interior_is_split(cpu_mesh):
    mesh = cpu_mesh(x=8).update(axis_types=(AxisType.Explicit,))

    def fn(x):
        return lax.fori_loop(0, 50, lambda _, w: step(w, w), x.reshape(2, 4, 3)).ravel()

    planned = stepper(mesh, fn, in_shardings=sp.AUTO)
    assert len(planned.plan(W.ravel()).fine_mesh) == 2 and planned(W.ravel()).sharding.mesh == mesh
    assert_matches(planned(W.ravel()), jax.jit(fn)(W.ravel()), 1e-4)


def test_under_an_outer_transformation(cpu_mesh):
    pins = {"in_shardings": TENSOR_PARALLEL, "out_shardings": P("x")}
    planned = sp.jit(attention, mesh=cpu_mesh(x=8), **pins)
    sent = sp.audit(jax.jit(planned).lower(*HEADS).compile()).wire_bytes
    assert sent == planned.plan(*HEADS).wire_bytes
    got, want = (jax.grad(lambda *xs, f=f: f(*xs).sum(), 2)(*HEADS) for f in (planned, attention))
    assert_matches(got, want, 1e-4)


COLLECTIVES = {
    "psum": partial(lax.psum, axis_name="x"),
    "pmax": partial(lax.pmax, axis_name="x"),
    "groups": partial(lax.psum, axis_name="x", axis_index_groups=[[0, 3, 5, 6], [1, 2, 4, 7]]),
    "ppermute": partial(lax.ppermute, axis_name="x", perm=[(i, (i + 3) % 8) for i in range(8)]),
    "all_gather": partial(lax.all_gather, axis_name="x", tiled=True),
    "psum_scatter": partial(lax.psum_scatter, axis_name="x", tiled=True),
    "all_to_all": lambda x: lax.all_to_all(x, "x", 0, 1, tiled=True),
    "axis_index": lambda x: x * lax.axis_index("x"),
}


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_shard_map_over_a_split_axis_means_what_it_did(name, cpu_mesh):
    mesh, x = cpu_mesh(x=8), draw(64, 2)
    specs = {"in_specs": P("x"), "out_specs": P("x"), "check_vma": False}
    manual = jax.shard_map(COLLECTIVES[name], mesh=mesh, **specs)
    planned = stepper(mesh, manual, in_shardings=P("x_4by1", "x_2by4"))
    assert planned.plan(x).fine_mesh == FINE
    assert_matches(planned(x), np.asarray(manual(x)))


def test_a_saved_plan_keeps_its_split(cpu_mesh, tmp_path):
    mesh = cpu_mesh(x=8)
    plan = stepper(mesh).plan(W, BATCH)
    plan.save(tmp_path / "plan.json")
    loaded = sp.Plan.load(tmp_path / "plan.json")
    assert str(loaded) == str(plan) and loaded.fine_mesh == plan.fine_mesh and loaded.to_html()
    assert loaded.out_shardings.spec == plan.out_shardings.spec
    with counting("") as counts:
        got = stepper(mesh, plan=loaded)(W, BATCH)
    assert counts["plans"] == 0 and got.sharding == plan.out_shardings
    assert_matches(got, step(W, BATCH))


def test_explicit_axes_refuse_a_boundary_on_sub_axes(cpu_mesh):
    plan = stepper(cpu_mesh(x=8)).plan(W, BATCH)
    explicit = cpu_mesh(x=8).update(axis_types=(AxisType.Explicit,))
    with pytest.raises(sp.ShardingError, match="stale: it has arguments or results on sub-axes"):
        stepper(explicit, plan=plan, in_shardings=sp.AUTO)(W, BATCH)
    with pytest.raises(sp.ShardingError, match="no Explicit type can say"):
        stepper(explicit, in_shardings=P("x_2by4"))(W, BATCH)


def test_an_array_of_many_short_dimensions_is_not_replicated(cpu_mesh):
    def fn(state):
        return jnp.sin(state.reshape((2,) * 12).cumsum(11)).ravel()

    pins = {"in_shardings": P("x"), "out_shardings": P("x")}
    plan = run(fn, draw(4096), mesh=cpu_mesh(x=8), hardware=SHARDS_EAGERLY, **pins)
    assert list(plan.fine_mesh.values()) == [2, 2, 2] and not plan.collectives


@not_when_brief
def test_an_axis_is_split_where_nodes_end():
    """Over a slow network, weights are sharded within a node and only the batch across nodes."""
    slow = dataclasses.replace(sp.Hardware.preset("h100"), network_bandwidth=3e9)
    case = scale.llama_8b_fsdp_64()
    options = {"hardware": slow, "in_shardings": sp.AUTO, "donate_argnums": 0}
    plan = sp.jit(case.fn, mesh=flat(64), **options).plan(*case.args)
    by_hand = AbstractMesh((8, 8), ("nodes", "cards"), (AxisType.Auto,) * 2)
    assert "x_8by8" in plan.fine_mesh
    assert plan.seconds <= 1.03 * sp.jit(case.fn, mesh=by_hand, **options).plan(*case.args).seconds


def test_experts_and_rows_together_are_scattered_without_a_copy():
    def gradient(w, x):
        return jax.grad(lambda w: jnp.tanh(jnp.einsum("ebd,edf->ebf", x, w)).sum())(w)

    args = struct(8, 4096, 4096), struct(8, 65536, 4096)

    def seconds(spec):
        pins = {"in_shardings": (spec, P(None, "x")), "out_shardings": spec}
        plan = sp.jit(gradient, mesh=flat(64), hardware="h100", **pins).plan(*args)
        return plan.compute_seconds

    assert seconds(P("x_8by8", "x_8by1")) < seconds(P(None, "x"))


def test_a_flat_mesh_is_as_good_as_one_of_two_axes():
    case = models.decode_kv_cache()
    options = {"hardware": "cpu", "in_shardings": sp.AUTO, "donate_argnums": case.donate_argnums}

    def seconds(mesh):
        return sp.jit(case.fn, mesh=mesh, **options).plan(*case.args).seconds

    assert seconds(flat(8)) <= 1.03 * seconds(AbstractMesh((2, 4), "ab", (AxisType.Auto,) * 2))


def test_best_mesh_traces_once_and_gives_the_planners_split():
    traces = itertools.count()

    def counted(w, batch):
        next(traces)
        return step(w, batch)

    ((sizes, plan),) = sp.best_mesh(counted, W, BATCH, devices=8, hardware=SHARDS_EAGERLY)
    assert next(traces) == 1 and sorted(sizes.values()) == [2, 4]
    assert plan.mesh == plan.fine_mesh == sizes and list(sizes) == ["data", "model"]


def test_best_mesh_leaves_out_shapes_that_tie():
    def constrained(x):
        return jnp.sin(lax.with_sharding_constraint(x, P(("data", "model"))))

    ranked = sp.best_mesh(constrained, struct(1024, 1024), devices=16, hardware="h100")
    assert [sizes for sizes, _ in ranked] == [{"data": 16, "model": 1}]


def test_over_gloo():
    code = """
        from shardprop.testing import launch_loopback_cluster
        raise SystemExit(launch_loopback_cluster(["-m", "tests.splitting_worker"], 2))
    """
    assert python(code).count("matches") == 2
