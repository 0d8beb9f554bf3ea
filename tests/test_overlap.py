"""Rotated scans, buckets, chunks and early halos give one device's results, and hide what they
should."""

import dataclasses
import os
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh

import shardprop as sp
from shardprop.schedule.program import Patch, Scan, Start, TakeChunk, Wall
from shardprop.testing import assert_matches
from tests.helpers import SLOW_GPU, always_overlapping, draw, python, run, solved, struct

WEIGHTS = P(None, "x")


def layer(h, w):
    return jnp.tanh(h @ w["up"]) @ w["down"] + h, h.sum(1)


def weights(*stack):
    return {"up": draw(*stack, 32, 64) / 8, "down": draw(*stack, 64, 32) / 8}


def gradient(body=layer, **options):
    def loss(ws, x):
        h, sums = lax.scan(body, x, ws, **options)
        return (h**2).mean() + (sums * jnp.arange(len(sums))[:, None]).mean()

    return jax.value_and_grad(loss)


def count(kind, planned):
    return sum(isinstance(each, kind) for each in planned.evaluation.program.walk())


def fsdp(mesh, stored=WEIGHTS):
    pins = {"in_shardings": (stored, P("x")), "out_shardings": (P(), stored)}
    return {"mesh": mesh, "hardware": SLOW_GPU, **pins}


@pytest.mark.parametrize("length", [0, 1, 2, 3, 6, 7])
@pytest.mark.parametrize("reverse", [False, True])
def test_scans_of_any_length_in_either_direction(length, reverse, cpu_mesh):
    def fn(ws, x):
        return gradient(reverse=reverse)(ws, x) if length else (lax.scan(layer, x, ws)[0].sum(), ws)

    args, options = (weights(length), draw(512, 32)), fsdp(cpu_mesh(x=4))
    step = sp.jit(fn, **options)
    assert_matches(step(*args), jax.jit(fn)(*args))
    plan = step.plan(*args)
    if length > 3:  # with no loop left, XLA's CPU back end may merge the two passes' gathers
        assert plan.wire_bytes == sp.audit(step.lower(*args).compile()).wire_bytes
    assert bool(count(Wall, solved(fn, *args, **options))) == (length > 1)
    # Each layer is gathered for each pass and scattered once, and nothing is sent in vain.
    assert plan.wire_bytes <= 3 * length * 2 * 32 * 64 * 4 * 3 / 4 + 64


@pytest.mark.parametrize("body", [jax.checkpoint(layer), jax.checkpoint(layer, prevent_cse=False)])
@pytest.mark.parametrize("unroll", [1, 3, True])
def test_checkpoints_and_unrolling(body, unroll, cpu_mesh):
    run(gradient(body, unroll=unroll), weights(15), draw(512, 32), **fsdp(cpu_mesh(x=4)))


def test_nested_scans(cpu_mesh):
    def block(h, w):
        inner = {name: x[1:] for name, x in w.items()}
        h, _ = layer(h, {name: x[0] for name, x in w.items()})
        return lax.scan(layer, h, inner)[0], h.sum(1)

    args, options = (weights(5, 7), draw(512, 32)), fsdp(cpu_mesh(x=4), P(None, None, "x"))
    fn = gradient(block)
    run(fn, jax.tree.map(lambda w: w / 4, args[0]), args[1], **options)
    scans = [
        x for x in solved(fn, *args, **options).evaluation.program.walk() if isinstance(x, Scan)
    ]
    assert any(isinstance(x, Scan) for scan in scans for x in scan.body.walk())


def test_keys_counters_swapped_carries_uneven_sizes_and_effects(cpu_mesh):
    def fn(seen, ws, x):
        def step(carry, scanned):
            (a, b, number), (w, key) = carry, scanned
            jax.debug.callback(lambda number: seen.append(int(number)), number)
            new = jnp.tanh(a @ w) * jax.random.bernoulli(key, 0.9, a.shape)
            return (b, new, number + 1), (key, new.T @ a, 1.5)

        return lax.scan(step, (x, x + 1, 0), (ws, jax.random.split(jax.random.key(0), len(ws))))

    ours, theirs, args = [], [], (draw(7, 32, 32) / 6, draw(510, 32))
    options = {"mesh": cpu_mesh(x=4), "hardware": SLOW_GPU, "in_shardings": (WEIGHTS, sp.AUTO)}
    got = sp.jit(lambda *xs: fn(ours, *xs), **options)(*args)
    assert_matches(got, jax.jit(lambda *xs: fn(theirs, *xs))(*args))
    jax.effects_barrier()
    assert sorted(ours) == sorted(theirs) == list(range(7))
    assert count(Wall, solved(lambda *xs: fn([], *xs), *args, **options))


def unrolled(ws, x):
    def loss(ws):
        h = x
        for w in ws:
            h, _ = jax.checkpoint(layer)(h, w)
        return (h**2).mean()

    return jax.value_and_grad(loss)(ws)


def test_unrolled_layers_share_buckets_that_start_ahead(cpu_mesh):
    slow_start = dataclasses.replace(SLOW_GPU, latency=2e-5)
    args = [weights() for _ in range(6)], draw(2048, 32)
    options = fsdp(cpu_mesh(x=4), P("x")) | {"hardware": slow_start}
    plan = run(unrolled, *args, **options)
    starts = [
        x
        for x in solved(unrolled, *args, **options).evaluation.program.walk()
        if isinstance(x, Start)
    ]
    assert {x.reshards[0].step.kind for x in starts if len(x.reshards) > 1} >= {
        "all_gather",
        "reduce_scatter",
    }
    assert plan.exposed_seconds < 0.25 * plan.communication_seconds


def tensor_parallel(x, up, down):
    return jnp.tanh(jnp.sin(x) @ up) @ down


@pytest.mark.parametrize("shape", [(1, 256), (8, 64), (3, 96)])
@pytest.mark.parametrize("result", [P(None, "x"), P()])
def test_tensor_parallelism_runs_in_chunks(shape, result, cpu_mesh):
    args = draw(*shape, 64), draw(64, 2048) / 8, draw(2048, 64) / 32
    pins = {"in_shardings": (P(None, "x"), P(None, "x"), P("x")), "out_shardings": result}
    options = {"mesh": cpu_mesh(x=4), "hardware": SLOW_GPU, **pins}
    plan = run(tensor_parallel, *args, **options)
    assert count(TakeChunk, solved(tensor_parallel, *args, **options)) == 8
    assert plan.exposed_seconds < 0.3 * plan.communication_seconds
    assert all("test_overlap.py" in each.source for each in plan.collectives)


def test_experts_exchange_their_tokens_in_chunks(cpu_mesh):
    def experts(x, w):
        return jnp.einsum("ebcd,edf->ebcf", jnp.sin(x), w)

    args = draw(4, 8, 16, 256), draw(4, 256, 256)
    pins = {"in_shardings": (P(None, "x"), P("x")), "out_shardings": P("x")}
    options = {"mesh": cpu_mesh(x=4), "hardware": SLOW_GPU, **pins}
    assert [each.kind for each in run(experts, *args, **options).collectives] == ["all_to_all"] * 4


def heat(u):
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return u.at[1:-1, 1:-1].set(0.25 * around)


def wide(u):
    return jnp.sin(sum(jnp.roll(u, shift, 0) for shift in (-2, 1, 2)) - u)


def two_fields(u):
    shifted = jnp.pad(u, ((1, 0), (0, 0)), constant_values=7)[:-1]
    return jnp.cos(shifted - u) + (shifted * u).sum()


@pytest.mark.parametrize("step", [heat, wide, two_fields])
@pytest.mark.parametrize("mesh", [{"x": 4, "y": 1}, {"x": 2, "y": 2}])
def test_stencils_compute_their_interior_first(step, mesh, cpu_mesh):
    def fn(u):
        return lax.fori_loop(0, 3, lambda _, u: step(u), u)

    hardware = dataclasses.replace(SLOW_GPU, memory_bandwidth=1e9, halo_latency=3e-5)
    pins = {"in_shardings": P("x", "y"), "out_shardings": P("x", "y")}
    options = {"mesh": cpu_mesh(**mesh), "hardware": hardware, **pins}
    with always_overlapping():
        run(fn, draw(256, 128) / 64, tolerance=1e-3, **options)
        assert count(Patch, solved(fn, draw(256, 128), **options))


def test_that_is_chosen_only_where_a_halo_is_slow():
    def patches(network):
        hardware = dataclasses.replace(sp.Hardware.preset("h100"), network_bandwidth=network)
        options = {"in_shardings": P("x"), "out_shardings": P("x"), "hardware": hardware}
        return count(
            Patch,
            solved(heat, struct(1 << 16, 1 << 15), mesh=AbstractMesh((32,), ("x",)), **options),
        )

    assert patches(1e9) and not patches(50e9)


def test_a_saved_plan_overlaps_the_same(cpu_mesh, tmp_path):
    cases = [
        (gradient(), (weights(6), draw(512, 32)), fsdp(cpu_mesh(x=4))),
        (
            tensor_parallel,
            (draw(256, 64), draw(64, 2048), draw(2048, 64)),
            {
                "mesh": cpu_mesh(x=4),
                "hardware": SLOW_GPU,
                "in_shardings": (P("x"), WEIGHTS, P("x")),
            },
        ),
    ]
    for fn, args, options in cases:
        step = sp.jit(fn, **options)
        step.plan(*args).save(tmp_path / "plan.json")
        again = sp.jit(fn, **options, plan=tmp_path / "plan.json")
        assert again.lower(*args).as_text() == step.lower(*args).as_text()
        loaded = sp.Plan.load(tmp_path / "plan.json")
        assert loaded.diff(step.plan(*args)) == ""
        assert (
            loaded.exposed_seconds
            == step.plan(*args).exposed_seconds
            < loaded.communication_seconds
        )


def test_cpus_overlap_nothing(cpu_mesh):
    options = fsdp(cpu_mesh(x=4)) | {"hardware": dataclasses.replace(SLOW_GPU, platform="cpu")}
    args = weights(6), draw(512, 32)
    plan = sp.jit(gradient(), **options).plan(*args)
    assert plan.exposed_seconds == pytest.approx(plan.communication_seconds)
    assert not count(Wall, solved(gradient(), *args, **options)) and not plan.compiler_options


LARGE = (
    jax.tree.map(lambda w: struct(16, 128 * w.shape[0], 128 * w.shape[1]), weights()),
    struct(1 << 16, 4096),
)


def large(**options):
    options = fsdp(AbstractMesh((16,), ("x",))) | {"hardware": "h100"} | options
    return sp.jit(gradient(jax.checkpoint(layer)), **options).plan(*LARGE)


def test_buffers_in_flight_count_and_are_given_up_to_fit():
    roomy = large()
    assert roomy.exposed_seconds < 0.1 * roomy.communication_seconds
    with mock.patch("shardprop.planner._MOST_BUCKET", 0):
        plain = large()
    assert roomy.peak_bytes > plain.peak_bytes + 4096 * 8192 * 4 and roomy.seconds < plain.seconds
    tight = large(memory_limit=int(plain.peak_bytes / 0.94))
    assert tight.peak_bytes < roomy.peak_bytes


def test_the_users_options_win():
    name = "xla_gpu_all_gather_combine_threshold_bytes"
    assert large().compiler_options[name] == 2 * 4096 * 8192 * 4
    with mock.patch.dict(os.environ, XLA_FLAGS=f"--{name}=1"):
        assert name not in large().compiler_options


def test_over_gloo():
    code = """
        from shardprop.testing import launch_loopback_cluster

        raise SystemExit(launch_loopback_cluster(["-m", "tests.overlapping_worker"], 2))
    """
    assert python(code).count("matches") == 2


def test_a_gradient_is_scattered_in_its_loop_through_a_constraint():
    def constrained(h, w):
        return layer(h, lax.with_sharding_constraint(w, P()))

    options = fsdp(AbstractMesh((8,), ("x",))) | {"hardware": "h100"}
    plan = sp.jit(gradient(constrained), **options).plan(*LARGE)
    assert {x.kind for x in plan.collectives if x.wire_bytes > 1e6} == {
        "all_gather",
        "reduce_scatter",
    }
    assert plan.exposed_seconds < 0.2 * plan.communication_seconds


def test_the_product_that_a_gather_is_tied_to_is_read_after_their_barrier():
    """XLA would otherwise drop it from the barrier."""
    args = [weights() for _ in range(6)], draw(2048, 32)
    step = sp.jit(unrolled, **fsdp(AbstractMesh((4,), ("x",)), P("x")))
    (region,) = (e for e in step.trace(*args).jaxpr.eqns if e.primitive.name == "shard_map")
    eqns = region.params["jaxpr"].eqns
    read = {id(var) for eqn in eqns for var in eqn.invars}
    products = {id(eqn.outvars[0]) for eqn in eqns if eqn.primitive.name == "dot_general"}
    tied = [
        [id(after) in read for x, after in zip(eqn.invars, eqn.outvars) if id(x) in products]
        for eqn in eqns
        if eqn.primitive.name == "optimization_barrier"
    ]
    held = [any(each) for each in tied if each]
    assert len(held) > 5 and held.count(False) <= 1  # a collective may itself need the readers


def layers_on_32_gpus(beside=lambda h: None):
    """The backward pass of each can do nothing until it has gathered its gradient."""

    def loss(ws, h):
        def layer(h, w):
            wide = jnp.tanh(lax.with_sharding_constraint(h @ w[0], P("data", None, "model")))
            return lax.with_sharding_constraint(wide @ w[1].T, P("data", "model")), beside(h)

        h, others = lax.scan(layer, h, ws)
        return h.astype("float32").sum(), others

    mesh = jax.sharding.AbstractMesh((4, 8), ("model", "data"), (jax.sharding.AxisType.Auto,) * 2)
    pins = P(None, "data", "model"), P("data", "model")
    ws, h = struct(16, 4096, 32768, dtype="bfloat16"), struct(8, 8192, 4096, dtype="bfloat16")
    options = {"in_shardings": pins, "out_shardings": (pins[0], None), "hardware": "h100"}
    return sp.jit(jax.grad(loss, has_aux=True), mesh=mesh, **options).plan([ws, ws], h)


def test_a_gather_that_the_first_kernel_waits_for_goes_before_the_prefetches():
    of_weights = [c for c in layers_on_32_gpus().collectives if c.axes == ("data",)]
    exposed = sum(c.exposed * c.trips for c in of_weights)
    assert exposed < 0.2 * sum(c.seconds * c.trips for c in of_weights)


def test_an_empty_stack_does_not_keep_a_scan_from_being_rotated():
    assert layers_on_32_gpus(lambda h: h[:0]).seconds == layers_on_32_gpus().seconds
