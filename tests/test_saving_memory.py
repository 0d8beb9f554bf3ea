"""Plain code fits: values are recomputed, and parts run in pieces."""

import dataclasses
import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

import shardprop as sp
from benchmarks.workloads import hungry
from shardprop.report.audit import peak_bytes
from shardprop.testing import assert_matches
from tests.helpers import SLOW_GPU, collectives_in_loops, draw, not_when_brief, struct

AS_WRITTEN = {"remat": False, "microbatches": 1}
MESH = sp.cpu_mesh(x=8)


def line_of(fn, text):
    lines, start = inspect.getsourcelines(fn)
    (offset,) = [index for index, line in enumerate(lines) if text in line]
    return f"{inspect.getsourcefile(fn)}:{start + offset}"


def in_share(share, fn, args, **options):
    """The function under so much of its modelled peak as written."""
    plain = sp.jit(fn, mesh=MESH, **AS_WRITTEN).plan(*args)
    return sp.jit(fn, mesh=MESH, memory_limit=int(share * plain.peak_bytes), **options)


def checked(planned, fn, args):
    assert_matches(planned(*args), jax.jit(fn)(*args))
    return planned.plan(*args)


def kinds_saved(plan):
    return {each.kind for each in plan.details.savings}


@pytest.mark.parametrize(
    "program",
    [
        hungry.language_model,
        functools.partial(hungry.language_model, expert_count=4),
        hungry.unet,
        hungry.simulation,
    ],
    ids=["transformer", "experts", "unet", "simulation"],
)
def test_it_runs_in_half_of_the_peak_that_xla_gives_it_as_written(program):
    fn, args = program()
    limit = peak_bytes(sp.jit(fn, mesh=MESH, **AS_WRITTEN).lower(*args).compile()) // 2
    planned = sp.jit(fn, mesh=MESH, memory_limit=limit)
    assert kinds_saved(checked(planned, fn, args))
    assert peak_bytes(planned.lower(*args).compile()) <= limit


def layers(depth=12, scanned=True, inside=lambda h: h):
    def layer(h, w):
        return h + inside(jnp.tanh(h @ w[0])) @ w[1].T, None

    def loss(ws, h):
        if scanned:
            return (lax.scan(layer, h, jnp.stack(ws))[0] ** 2).mean()
        return (functools.reduce(lambda h, w: layer(h, w)[0], ws, h) ** 2).mean()

    return jax.grad(loss), (list(draw(depth, 2, 16, 64) / 8), draw(4096, 16))


def test_unrolled_layers_are_recomputed_and_xla_keeps_to_it():
    fn, args = layers(scanned=False)
    plain = peak_bytes(sp.jit(fn, mesh=MESH, **AS_WRITTEN).lower(*args).compile())
    planned = in_share(0.55, fn, args, microbatches=1)
    plan = checked(planned, fn, args)
    assert 0 < plan.recomputed_flops < plan.flops / 3 and kinds_saved(plan) == {"recomputed"}
    assert peak_bytes(planned.lower(*args).compile()) < 0.6 * plain


def test_only_as_many_layers_recompute_as_must():
    fn, args = layers(depth=24)
    options = {
        "mesh": MESH,
        "microbatches": 1,
        "hardware": dataclasses.replace(SLOW_GPU, flops=1e6),
    }
    flops = sp.jit(fn, **options, remat=False).plan(*args).flops
    plans = [sp.jit(fn, **options, memory_limit=f"{n}MiB").plan(*args) for n in (2, 2.5, 3)]
    assert plans[0].recomputed_flops > plans[1].recomputed_flops > plans[2].recomputed_flops > 0
    for plan in plans:
        assert plan.flops == pytest.approx(flops + plan.recomputed_flops, rel=0.02)
    checked(sp.jit(fn, **options, memory_limit="3MiB"), fn, args)


@pytest.mark.parametrize("steps", [100, 97])
def test_a_long_scan_keeps_only_some_of_its_states(steps):
    fn, args = hungry.simulation(steps)
    state = args[0].nbytes // 8
    plan = checked(sp.jit(fn, mesh=MESH, memory_limit=60 * state, microbatches=1), fn, args)
    assert plan.peak_bytes < steps * state / 2


@pytest.mark.parametrize(
    "program",
    [hungry.all_pairs, functools.partial(hungry.all_pairs, 1021), hungry.long_attention],
    ids=["all pairs", "a prime number of points", "attention"],
)
def test_a_large_value_runs_in_pieces(program):
    fn, args = program()
    plan = checked(in_share(0.4, fn, args), fn, args)
    assert kinds_saved(plan) <= {"pieces", "microbatches"} and not plan.recomputed_flops


def test_a_loss_over_many_words_runs_in_pieces_where_there_is_no_batch_to_cut():
    fn, args = hungry.language_model(rows=8, layers=2, words=4096, length=256)
    plan = in_share(0.6, fn, args, remat=False).plan(*args)
    assert plan.microbatches == 1
    assert any(each.kind == "pieces" and "4096" in each.what for each in plan.details.savings)


def test_cheap_values_are_recomputed_with_no_limit():
    def loss(ws, h):
        return lax.scan(lambda h, w: (jax.nn.gelu(h @ w), None), h, ws)[0].sum()

    mesh = AbstractMesh((8,), ("x",), (AxisType.Auto,))
    args = struct(16, 1024, 1024), struct(65536, 1024)
    plain, plan = (
        sp.jit(jax.grad(loss), mesh=mesh, hardware="h100", remat=remat).plan(*args)
        for remat in (False, True)
    )
    assert plan.peak_bytes < 0.6 * plain.peak_bytes and plan.seconds < 0.95 * plain.seconds
    assert plan.flops == pytest.approx(plain.flops, rel=0.03) and not plan.recomputed_flops
    assert "cheap values recomputed" in str(plan) and "recomputed" not in str(plain)


@pytest.mark.parametrize("scanned", [True, False])
@not_when_brief
def test_more_memory_never_makes_a_step_slower(scanned):
    def loss(ws, h):
        def layer(h, w):
            return h + (jax.nn.silu(h @ w[0]) * (h @ w[1])) @ w[2].T, None

        h = (
            lax.scan(layer, h, ws)[0]
            if scanned
            else functools.reduce(lambda *x: layer(*x)[0], ws, h)
        )
        return (h.astype("float32") ** 2).mean()

    shape, mesh = (2048, 8192), AbstractMesh((8,), ("x",), (AxisType.Auto,))
    ws = (
        [struct(8, *shape, dtype="bfloat16")] * 3
        if scanned
        else [[struct(*shape, dtype="bfloat16")] * 3] * 8
    )
    plans = [
        sp.jit(jax.grad(loss), mesh=mesh, hardware="h100", memory_limit=f"{n}GiB").plan(
            ws, struct(16, 16384, 2048, dtype="bfloat16")
        )
        for n in (4, 6, 9, 14)
    ]
    assert all(plan.peak_bytes <= plan.memory_limit for plan in plans)
    assert all(b.seconds <= 1.02 * a.seconds for a, b in itertools.pairwise(plans))
    assert plans[-1].seconds < 0.95 * plans[0].seconds


@pytest.mark.parametrize("count", [2, 3, 4])
def test_forced_microbatches_reduce_their_gradients_once(count):
    fn, args = layers(depth=3, scanned=False)
    planned = sp.jit(
        fn, mesh=MESH, in_shardings=(P(), P("x")), out_shardings=P(), microbatches=count
    )
    plan = checked(planned, fn, args)
    assert plan.microbatches == count and f"{count} micro-batches" in str(plan)
    assert plan.collectives and not collectives_in_loops(plan)


def test_unrolled_layers_are_recomputed_within_their_microbatches():
    fn, args = layers(scanned=False)
    plan = in_share(0.35, fn, args, microbatches=2).plan(*args)
    (loop,) = [each for each in plan.details.savings if each.kind == "microbatches"]
    assert plan.recomputed_flops and loop.flops == plan.flops


def test_batch_norm_is_never_cut():
    def centred(h):
        return h - h.mean(0)

    fn, args = layers(depth=6, scanned=False, inside=centred)
    with pytest.raises(sp.ShardingError, match="couples the rows of the batch of 4096") as raised:
        sp.jit(fn, mesh=MESH, microbatches=2).plan(*args)
    assert line_of(centred, "mean") in str(raised.value)
    assert checked(in_share(0.7, fn, args), fn, args).microbatches == 1


def test_a_contrastive_loss_couples_its_rows():
    def loss(w, x):
        z = jnp.tanh(x @ w)
        return jax.nn.logsumexp(z @ z.T, 1).sum()

    with pytest.raises(sp.ShardingError, match="couples the rows"):
        sp.jit(jax.grad(loss), mesh=MESH, microbatches=2).plan(draw(8, 8), draw(64, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 0}, "positive integer"),
        ({"microbatches": True}, "positive integer"),
        ({"microbatches": "2"}, "positive integer"),
        ({"microbatches": 9}, "does not divide the batch of 8"),
        ({"remat": jax.checkpoint_policies.dots_saveable}, "jax.checkpoint"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sp.ShardingError, match=message):
        sp.jit(jnp.tanh, mesh=MESH, **options).plan(draw(8))


def test_a_function_of_scalars_has_no_batch():
    with pytest.raises(sp.ShardingError, match="no batch"):
        sp.jit(jnp.tanh, mesh=MESH, microbatches=2).plan(draw())


def test_each_option_forbids_its_own_rewrite_and_both_leave_only_an_error():
    fn, args = layers()
    assert kinds_saved(in_share(0.4, fn, args, remat=False).plan(*args)) == {"microbatches"}
    assert kinds_saved(in_share(0.4, fn, args, microbatches=1).plan(*args)) == {"recomputed"}
    with pytest.raises(sp.MemoryLimitError, match="allow remat and microbatches"):
        in_share(0.4, fn, args, **AS_WRITTEN).plan(*args)


def test_pieces_draw_the_bits_of_the_whole():
    def noisy(key, x):
        def step(x, key):
            return x ^ jax.random.bits(key, x.shape) ^ jnp.arange(len(x), dtype="uint32")[
                :, None
            ], None

        return lax.scan(step, x, jax.random.split(key, 3))[0]

    args = jax.random.key(1), np.zeros((48, 5), "uint32")
    for count in 2, 5:
        planned = sp.jit(noisy, mesh=MESH, in_shardings=(P(), P("x")), microbatches=count)
        assert_matches(planned(*args), jax.jit(noisy)(*args), bitwise=True)
        assert planned.plan(*args).microbatches == count


@pytest.mark.parametrize("scanned", [True, False])
def test_effects_and_callbacks_happen_once(scanned):
    calls = []

    def noted(h):
        jax.debug.callback(lambda total: calls.append("effect"), h.sum())
        first = lax.stop_gradient(h[0, 0])
        return h * jax.pure_callback(lambda x: calls.append("pure") or np.cos(x), struct(), first)

    fn, args = layers(depth=8, scanned=scanned, inside=noted)
    want = jax.block_until_ready(jax.jit(fn)(*args))
    planned = in_share(0.7, fn, args)
    jax.effects_barrier()
    calls.clear()
    assert_matches(planned(*args), want)
    jax.effects_barrier()
    assert kinds_saved(planned.plan(*args)) == {"recomputed"}
    assert sorted(calls) == ["effect"] * 8 + ["pure"] * 8


@pytest.mark.parametrize(("dtype", "count"), [("bfloat16", 512), ("float16", 2)])
def test_pieces_of_a_narrow_sum_are_added_in_a_wider_type(dtype, count):
    """In bfloat16 a total would stop at 256. In float16 each half would overflow."""
    x = np.ones((512, 2), dtype) if count > 2 else np.repeat([[250.0] * 2, [-250.0] * 2], 512, 0)
    x, ones = jnp.asarray(x, dtype), jnp.ones((len(x), 2), dtype)
    planned = sp.jit(lambda x, y: (x * y).T @ y, mesh=sp.cpu_mesh(x=1), microbatches=count)
    np.testing.assert_array_equal(planned(x, ones), np.full((2, 2), 512 if count > 2 else 0))


def test_a_total_that_a_loop_carries_does_not_drift_in_pieces():
    def total(rows):
        return lax.scan(lambda so_far, row: (so_far + row.sum(), None), 0.0, rows)[0]

    rows = np.tile(np.float32([1000.25] * 4 + [-1000] * 4), (20_000, 1))
    planned = sp.jit(total, mesh=sp.cpu_mesh(x=1), microbatches=8)
    assert planned(rows) == 20_000 and planned.plan(rows).microbatches == 8


def test_kernels_constraints_and_checkpoints_run_in_microbatches():
    running = sp.local("b _ -> b _")(lambda h: jnp.cumsum(h, 1) / 8)

    def inside(h):
        return jax.checkpoint(jnp.sin)(lax.with_sharding_constraint(running(h), P("x")))

    fn, args = layers(depth=2, inside=inside)
    planned = sp.jit(fn, mesh=MESH, microbatches=4)
    assert_matches(
        planned(*args), jax.jit(layers(2, inside=lambda h: jnp.sin(running(h)))[0])(*args)
    )
    assert planned.plan(*args).microbatches == 4


def test_a_shard_map_is_recomputed_but_never_cut():
    def averaged(h):
        mean = functools.partial(lax.pmean, axis_name="x")
        return jax.shard_map(lambda h: h - mean(h), mesh=MESH, in_specs=P("x"), out_specs=P("x"))(h)

    fn, args = layers(inside=averaged)
    assert kinds_saved(checked(in_share(0.4, fn, args), fn, args)) == {"recomputed"}


def test_under_an_outer_gradient_the_options_hold():
    def fn(w, x):
        return jnp.tanh(x @ w).sum()

    args = draw(8, 8), draw(64, 8)
    gradient = jax.jit(jax.grad(sp.jit(fn, mesh=MESH, microbatches=4)))
    assert_matches(gradient(*args), jax.grad(fn)(*args))
    assert "stablehlo.while" in gradient.lower(*args).as_text()


def test_the_report_names_the_lines_and_a_file_holds_the_decisions(tmp_path):
    fn, args = layers()
    plan = in_share(0.25, fn, args, microbatches=2).plan(*args)
    line = line_of(layers, "jnp.tanh").rpartition("/")[2]
    rows = str(plan).partition("To save memory")[2].splitlines()
    assert any(line in row and "recomputes the matrix product" in row for row in rows)
    assert any("runs in 2 micro-batches of" in row for row in rows)
    assert "recomputes the matrix product" in plan.to_html()

    plan.save(path := tmp_path / "plan.json")
    assert str(sp.Plan.load(path)) == str(plan)
    replayed = checked(sp.jit(fn, mesh=MESH, plan=path, memory_limit=plan.memory_limit), fn, args)
    assert not plan.diff(replayed) and replayed.recomputed_flops == plan.recomputed_flops
    assert "microbatches: 2 -> 1" in plan.diff(sp.jit(fn, mesh=MESH).plan(*args))
    for options, message in ({"remat": False}, "recomputes"), ({"microbatches": 4}, "has 2 micro"):
        with pytest.raises(sp.ShardingError, match=f"stale: it {message}"):
            sp.jit(fn, mesh=MESH, plan=path, **options).plan(*args)
    with pytest.raises(sp.ShardingError, match="stale: it has no exp"):
        sp.jit(layers(inside=jnp.exp)[0], mesh=MESH, plan=path).plan(*args)
