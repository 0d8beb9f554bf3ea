"""A memory limit holds in what XLA compiles, not only in the model."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh

import shardprop as sp
from shardprop.api import executable
from shardprop.strategies.strategy import Strategy
from tests.helpers import counting, draw, not_when_brief, struct

LAYERS, BATCH = [draw(6, 256, 256, seed=seed) / 16 for seed in range(3)], draw(2048, 256)


def gradient(layers, x):
    def loss(layers):
        @jax.checkpoint
        def block(h, ws):
            return h + jnp.tanh(jnp.tanh(h @ ws[0]) @ ws[1]) @ ws[2], None

        return (lax.scan(block, x, layers)[0] ** 2).mean()

    return jax.grad(loss)(layers)


def limited(mesh, limit):
    return sp.jit(gradient, mesh=mesh, in_shardings=(P(None, "x"), P("x")), memory_limit=limit)


@not_when_brief
def test_lower_limits_fit_and_send_more_down_to_a_refusal(cpu_mesh):
    mesh, want, sent = cpu_mesh(x=8), jax.jit(gradient)(LAYERS, BATCH), []
    with pytest.raises(sp.MemoryLimitError, match="largest values at the peak.*\n.*f32"):
        for megabytes in 16, 11, 9, 7.5, 6, 5, 4, 3, 2:
            step = limited(mesh, int(megabytes * 2**20))
            sp.testing.assert_matches(step(LAYERS, BATCH), want)
            compiled = sp.audit(step.lower(LAYERS, BATCH).compile())
            assert compiled.peak_bytes <= megabytes * 2**20
            sent.append(compiled.wire_bytes)
    assert sent == sorted(sent) and len(set(sent)) >= 3


def test_the_refusal_names_a_limit_that_works():
    mesh = AbstractMesh((8,), ("x",))
    with pytest.raises(sp.MemoryLimitError, match="layers/0") as caught:
        limited(mesh, "100KiB").plan(LAYERS, BATCH[:8])
    least = int(re.search(r"found to work is (\d+) bytes", str(caught.value))[1])
    assert 0.8 * least < limited(mesh, least).plan(LAYERS, BATCH[:8]).peak_bytes <= least


def test_the_first_call_plans_the_interior_again_if_xla_needs_more(cpu_mesh):
    step, true_peak = limited(cpu_mesh(x=8), "16MiB"), executable.peak_bytes
    before = step.plan(LAYERS, BATCH)
    with (
        mock.patch.object(executable, "peak_bytes", lambda c: true_peak(c) + 8 * 2**20),
        counting("gradient") as counts,
    ):
        sp.testing.assert_matches(
            step(LAYERS, BATCH), jax.jit(lambda *args: gradient(*args))(LAYERS, BATCH)
        )
    after = step.plan(LAYERS, BATCH)
    assert after.peak_bytes < before.peak_bytes and after.wire_bytes > before.wire_bytes
    assert (after.in_shardings, after.out_shardings) == (before.in_shardings, before.out_shardings)
    assert counts["compilations"] == counts["plans"] + 1


def test_a_program_over_the_limit_never_runs(cpu_mesh):
    ran, x = [], jax.device_put(BATCH, jax.NamedSharding(cpu_mesh(x=8), P("x")))
    step = sp.jit(
        lambda x: jax.debug.callback(lambda: ran.append(1)) or x + 1,
        memory_limit="1MiB",
        donate_argnums=0,
    )
    with mock.patch.object(executable, "peak_bytes", lambda _: 2**21):
        for _ in range(2):
            with pytest.raises(sp.MemoryLimitError, match="compiles to a peak of 2.00 MiB"):
                step(x)
    assert not ran and not x.is_deleted()


@pytest.mark.parametrize(
    ("hardware", "limit"), [("cpu", None), ("h100", 60 * 10**9), ("tpu-v5e", 16 * 2**30)]
)
def test_default_limits(hardware, limit):
    planned = sp.jit(jnp.exp, mesh=AbstractMesh((4,), ("x",)), hardware=hardware)
    assert planned.plan(struct(8)).memory_limit == limit


def test_donation_and_rematerialisation_lower_the_modelled_peak():
    def peak(fn, *shapes, **options):
        return sp.jit(fn, mesh=AbstractMesh((1,), ("x",)), **options).plan(*shapes).peak_bytes

    assert (peak(jnp.exp, struct(1024)), peak(jnp.exp, struct(1024), donate_argnums=0)) == (
        8192,
        4096,
    )
    with mock.patch.object(jax, "checkpoint", lambda fn: fn):
        stored = peak(lambda *args: gradient(*args), LAYERS, BATCH)
    assert peak(gradient, LAYERS, BATCH) < 0.7 * stored


def test_a_short_reduction_is_fused():
    def forces(x):
        apart = x[:, None] - x[None]
        return (apart / ((apart * apart).sum(-1, keepdims=True) + 0.1) ** 1.5).sum(1)

    mesh = jax.sharding.AbstractMesh((8,), ("x",))
    plan = sp.jit(forces, mesh=mesh, hardware="cpu", in_shardings=P("x")).plan(struct(4096, 3))
    assert plan.peak_bytes < 1 << 20


def test_a_ragged_product_counts_the_copies_that_xla_makes(cpu_mesh):
    args = struct(8192, 256), struct(8, 256, 256), struct(8, dtype="int32")
    planned = sp.jit(jax.lax.ragged_dot, mesh=cpu_mesh(x=1))
    compiled = sp.audit(planned.lower(*args).compile())
    assert planned.plan(*args).peak_bytes == pytest.approx(compiled.peak_bytes, rel=0.15)


def test_the_compiler_has_the_last_word_on_a_refusal(cpu_mesh):
    """The model is made to count a buffer that XLA has not."""
    x = np.ones((64, 64), "f4")

    def planned(mesh, limit):
        return sp.jit(lambda x: jnp.sort(x, 1), mesh=mesh, in_shardings=P("x"), memory_limit=limit)

    with mock.patch.object(Strategy, "scratch", property(lambda self: 1 << 30)):
        sp.testing.assert_matches(planned(cpu_mesh(x=8), "1MiB")(x), x)
        with pytest.raises(sp.MemoryLimitError, match="No plan"):
            planned(cpu_mesh(x=8), "3KiB")(x)
        with pytest.raises(sp.MemoryLimitError, match="No plan"):
            planned(cpu_mesh(x=8).abstract_mesh, "1MiB").plan(x)


TPU_ERRORS = [
    "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
    "Used 22.5G of 15.75G hbm. Exceeded hbm capacity by 6.75G.\n\nTotal hbm usage >= 22.75G",
    "RESOURCE_EXHAUSTED: Allocation (size=24000000000) would exceed memory (size=17179869184)",
    "RESOURCE_EXHAUSTED: Out of memory",
]


def refusing(message, times):
    """A compiler that raises its first so many times."""
    compile, left = jax.stages.Lowered.compile, iter(range(times))

    def attempt(lowered, *args, **options):
        if next(left, None) is not None:
            raise jax.errors.JaxRuntimeError(message)
        return compile(lowered, *args, **options)

    return mock.patch.object(jax.stages.Lowered, "compile", attempt)


@pytest.mark.parametrize("message", TPU_ERRORS)
def test_a_compiler_that_runs_out_of_memory_gets_a_tighter_plan(message, cpu_mesh):
    step = limited(cpu_mesh(x=8), "16MiB")
    before, want = step.plan(LAYERS, BATCH), jax.jit(gradient)(LAYERS, BATCH)
    with refusing(message, times=1):
        sp.testing.assert_matches(step(LAYERS, BATCH), want)
    assert step.plan(LAYERS, BATCH).peak_bytes < before.peak_bytes / 1.15


def test_a_compiler_that_always_does_is_quoted(cpu_mesh):
    with refusing(TPU_ERRORS[0], times=99), pytest.raises(sp.MemoryLimitError, match="22.5G of"):
        limited(cpu_mesh(x=8), "16MiB")(LAYERS, BATCH)


@pytest.mark.parametrize(
    "message", ["INTERNAL: a bug", "RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem."]
)
def test_its_other_errors_pass(message, cpu_mesh):
    with refusing(message, times=1), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        limited(cpu_mesh(x=8), "16MiB")(LAYERS, BATCH)


def test_without_the_compilers_figure_the_model_decides(cpu_mesh):
    step, want = limited(cpu_mesh(x=8), "16MiB"), jax.jit(gradient)(LAYERS, BATCH)
    with mock.patch.object(jax.stages.Compiled, "memory_analysis", lambda _: None):
        sp.testing.assert_matches(step(LAYERS, BATCH), want)
        found = sp.audit(step.lower(LAYERS, BATCH).compile())
        with pytest.raises(sp.MemoryLimitError, match="No plan"):
            limited(cpu_mesh(x=8), "2MiB")(LAYERS, BATCH)
    assert found.peak_bytes is None and "peak unknown" in str(found) and found.wire_bytes
