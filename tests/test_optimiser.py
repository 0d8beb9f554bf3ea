"""The optimiser finds the optimum, the same one every time, and the known strategies."""

import dataclasses
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AbstractMesh
from scipy import optimize, sparse

import shardprop as sp
from benchmarks.workloads import models
from shardprop import planner
from shardprop.search import descent, eliminate, formulate
from shardprop.search.candidates import Neighbourhood
from tests.helpers import kinds, not_when_brief, python, searches, struct


def integer_optimum(tables, scopes):
    """The least total, from a programme with one binary for every entry of every table."""
    starts = np.cumsum([0] + [table.size for table in tables])
    columns = [start + np.arange(t.size).reshape(t.shape) for start, t in zip(starts, tables)]
    own, rows, totals = {}, [], []
    for scope, entries in zip(scopes, columns):
        for side, variable in enumerate(scope):
            shares = np.moveaxis(entries, side, 0).reshape(entries.shape[side], -1)
            if variable not in own:
                own[variable] = shares
                rows.append(dict.fromkeys(shares.ravel(), 1))
                totals.append(1)
            else:
                rows += [
                    dict.fromkeys(a, 1) | dict.fromkeys(b, -1)
                    for a, b in zip(shares, own[variable])
                ]
                totals += [0] * len(shares)
    entries = [(value, i, j) for i, row in enumerate(rows) for j, value in row.items()]
    values, *places = zip(*entries)
    matrix = sparse.csr_array((values, places), (len(rows), starts[-1]))
    costs = np.concatenate([table.ravel() for table in tables])
    possible = np.isfinite(costs)
    costs = np.where(possible, costs, 0)
    scale = np.median(costs[costs > 0])
    constraint = optimize.LinearConstraint(matrix, totals, totals)
    return (
        scale
        * optimize.milp(
            costs / scale,
            constraints=constraint,
            integrality=1,
            bounds=optimize.Bounds(0, possible),
        ).fun
    )


def mlp_gradient(w1, w2, x):
    return jax.grad(lambda w: (jnp.tanh(x @ w[0]) @ w[1]).sum())((w1, w2))


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT) @ v


SMALL_GRAPHS = {
    "chain": (
        lambda a, b, c: a @ b @ c,
        [(512, 64), (64, 2048), (2048, 32)],
        (P("x", "y"), P("y"), P(None, "x")),
    ),
    "gradient": (
        mlp_gradient,
        [(256, 1024), (1024, 256), (128, 256)],
        (P("y", "x"), P("x"), P("y")),
    ),
    "attention": (
        attention,
        [(2, 512, 64)] * 3,
        (P(None, "x"), P("y", None, "x"), P(None, ("x", "y"))),
    ),
    "turns": (
        lambda a, b: jnp.sort(a, 0).T + jnp.cumsum(b, 1),
        [(512, 512)] * 2,
        (P("x", "y"), P("y", "x")),
    ),
}


@pytest.mark.parametrize("name", SMALL_GRAPHS)
@pytest.mark.parametrize("sweeping", [False, True])
def test_within_a_percent_of_the_optimum_over_all_axes(name, sweeping):
    fn, shapes, pins = SMALL_GRAPHS[name]
    with (
        searches() as made,
        mock.patch.object(descent, "_MOST_JOINT_WORK", 0 if sweeping else descent._MOST_JOINT_WORK),
    ):
        mesh = AbstractMesh((4, 2), ("x", "y"))
        sp.jit(fn, mesh=mesh, in_shardings=pins, memory_limit="1GiB").plan(
            *(struct(*s) for s in shapes)
        )
    costs, state = made[0].problem, made[0].fastest.state
    everything = costs.around(costs.unsharded, Neighbourhood(("x", "y")))
    best = integer_optimum(costs.tables(everything), costs.scopes)
    assert best * 0.999 <= costs.cost(state) <= best * 1.01


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("most_entries", [1, 1 << 19])
def test_elimination_and_highs_both_match_brute_force(seed, most_entries):
    rng, sizes = np.random.default_rng(seed), [3, 2, 3, 1, 3, 2, 3]
    pairs = [pair for pair in itertools.permutations(range(7), 2) if rng.random() < 0.45]
    scopes = [(variable,) for variable in range(7)] + pairs
    tables = [rng.random([sizes[variable] for variable in scope]) for scope in scopes]

    def total(values):
        return sum(table[tuple(values[v] for v in scope)] for table, scope in zip(tables, scopes))

    with mock.patch.object(eliminate, "_MOST_ENTRIES", most_entries):
        found, _ = eliminate.Eliminator.of(scopes, sizes).solve(tables, sizes, [0] * 7)
    assert total(found) == pytest.approx(
        min(map(total, itertools.product(*map(range, sizes)))), rel=1e-3
    )


@not_when_brief
def test_the_plan_does_not_depend_on_the_hash_seed(tmp_path):
    code = """
        import sys
        import shardprop as sp
        from benchmarks.workloads import models

        case = models.llama_fsdp_tp()
        mesh = sp.cpu_mesh(**case.mesh)
        step = sp.jit(case.fn, **case.jit_options(mesh), memory_limit="11MiB")
        step.plan(*case.args).save(sys.argv[1])
    """
    for seed in "12":
        python(code, str(tmp_path / seed), PYTHONHASHSEED=seed)
    assert (tmp_path / "1").read_text() == (tmp_path / "2").read_text()


def llama(mesh, batch, seq=4096, layers=4, scan=True, **options):
    sizes = {"width": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 32768}
    case = models.llama(
        layers, **sizes, batch=batch, seq=seq, mesh=mesh, scan=scan, dtype=jnp.bfloat16
    )
    abstract = AbstractMesh(tuple(mesh.values()), tuple(mesh))
    return sp.jit(case.fn, mesh=abstract, hardware="h100", donate_argnums=0, **options).plan(
        *case.args
    )


def product_layouts(plan, shape):
    """Of the results of that shape of matrix products, the dimensions that each axis cuts."""
    products = (op.results[0] for op in plan.details.operations if op.name == "dot_general")
    return [
        {cut.axis: d for d, cuts in enumerate(t.layout.dims) for cut in cuts}
        for t in products
        if t.shape == shape
    ]


def test_fully_sharded_data_parallelism_emerges():
    plan = llama({"data": 8}, batch=32)
    assert product_layouts(plan, (32, 4096, 14336))[0] == {"data": 0}
    assert {"all_gather", "reduce_scatter"} <= set(kinds(plan))
    assert all(tensor.layout.cut_axes for tensor in plan.arguments if np.prod(tensor.shape) > 1e8)


def test_tensor_parallelism_emerges_for_a_small_batch():
    assert product_layouts(llama({"model": 8}, batch=1, seq=512), (1, 512, 14336))[0] == {
        "model": 2
    }


def test_sequence_parallelism_emerges_for_one_long_sequence():
    assert product_layouts(
        llama({"x": 8}, batch=1, seq=65536, memory_limit="1TiB"), (1, 65536, 14336)
    )[0] == {"x": 1}


@not_when_brief
def test_the_chatty_axis_goes_on_the_fast_links():
    plan = llama({"nodes": 4, "gpus": 8}, batch=4, seq=2048)

    def sent(axis):
        """A ring over both axes crosses on every GPU's card at once, so it is not slow."""
        return sum(
            each.wire_bytes * each.trips for each in plan.collectives if each.axes == (axis,)
        )

    assert sent("nodes") < 0.1 * plan.wire_bytes < sent("gpus")


def test_expert_parallelism_emerges():
    def fn(p, x):
        return jax.grad(lambda p: models.moe_layer(p, x, capacity=160)[0].sum())(p)

    experts = {"up": struct(8, 2048, 8192), "down": struct(8, 8192, 2048)}
    args = {"router": struct(2048, 8), "experts": experts}, struct(16, 512, 2048)
    plan = sp.jit(
        fn, mesh=AbstractMesh((8,), ("x",)), hardware="h100", in_shardings=(sp.AUTO, P("x"))
    ).plan(*args)
    assert plan.in_shardings[0]["experts"]["up"].spec == P("x") and "all_to_all" in kinds(plan)


@pytest.mark.parametrize("scan", [True, False])
def test_spare_memory_is_spent_only_under_an_explicit_limit(scan):
    """The sequences are too short to hide the gathers."""
    stored = sp.by_path({"layers/.*(w.|gate|up|down)$": P(None, "data")})
    options = {"layers": 8, "scan": scan, "in_shardings": stored}
    with mock.patch("shardprop.planner.refined", lambda found, limit: found):  # on one mesh
        lean, rich = (
            llama({"data": 64}, 64, 256, memory_limit=limit, **options) for limit in (None, "60GiB")
        )
    assert rich.wire_bytes < 0.8 * lean.wire_bytes and rich.seconds < 0.95 * lean.seconds
    assert rich.peak_bytes > lean.peak_bytes + 2**28


@not_when_brief
def test_grouping_layers_loses_nothing():
    plans = []
    for threshold in 0, 10**9:
        with mock.patch.object(formulate, "_GROUPED_FROM", threshold):
            plans.append(llama({"data": 4, "model": 2}, batch=2, layers=6, scan=False))
    assert plans[0].seconds <= 1.01 * plans[1].seconds


def test_links_follow_the_devices_places():
    def seconds(axis, hardware="h100"):
        options = {"in_shardings": P(axis), "out_shardings": P(), "hardware": hardware}
        return (
            sp.jit(lambda x: x, mesh=AbstractMesh((8, 8), ("a", "b")), **options)
            .plan(struct(2**28))
            .seconds
        )

    assert seconds("a") == pytest.approx((450 * 0.78) / (50 * 0.9) * seconds("b"), rel=0.02)
    one_node = dataclasses.replace(sp.Hardware.preset("h100"), devices_per_node=64)
    assert seconds("a", one_node) == seconds("b")


@not_when_brief
def test_best_mesh_ranks_shapes():
    shapes = struct(4096, 16384), struct(16384, 4096), struct(8192, 4096)
    options = {"hardware": "h100", "in_shardings": (P(None, "model"), P("model"), P("data"))}
    ranked = sp.best_mesh(mlp_gradient, *shapes, devices=16, **options)
    assert sorted(sizes["model"] for sizes, _ in ranked) == [1, 2, 4, 8, 16]
    times = [plan.seconds for _, plan in ranked]
    assert times == sorted(times) and times[0] < times[-1]
    assert all(plan.mesh == sizes for sizes, plan in ranked)
    options |= {"remat": False, "microbatches": 1}
    assert (
        len(sp.best_mesh(mlp_gradient, *shapes, devices=16, memory_limit="700MiB", **options)) < 5
    )
    with pytest.raises(sp.MemoryLimitError, match="No mesh of 16 devices fits"):
        sp.best_mesh(mlp_gradient, *shapes, devices=16, memory_limit="1MiB", **options)


def test_a_graph_too_large_is_refused():
    with (
        mock.patch.object(planner, "MOST_NODES", 5),
        pytest.raises(sp.ShardingError, match="at most 5.*lax.scan"),
    ):
        sp.jit(attention).plan(*[struct(4, 4)] * 3)
