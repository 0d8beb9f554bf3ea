"""One long sequence: attention past its KV heads, and decoding against a sharded cache."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import shardprop as sp
from tests import fake_cudnn
from tests.helpers import SHARDS_EAGERLY, algorithms_used, draw, kinds, not_when_brief, run, struct

cudnn = partial(jax.nn.dot_product_attention, implementation="cudnn")
bf16 = partial(struct, dtype="bfloat16")


@pytest.fixture(autouse=True)
def hopper():
    with fake_cudnn.hopper():
        yield


def h100s(count):
    return {"mesh": AbstractMesh((count,), ("x",), (AxisType.Auto,)), "hardware": "h100"}


def qkv(batch, queries, keys, heads, kv_heads, dtype="float16"):
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [draw(batch, *each, 8, dtype=dtype, seed=i) for i, each in enumerate(shapes)]


def with_gradients(attend):
    def fn(*operands):
        result, pull_back = jax.vjp(attend, *operands)
        return result, pull_back(operands[0])

    return fn


def test_the_stand_in_kernels_compute_attention():
    args = qkv(2, 6, 6, 4, 2)
    got, want = (
        jax.jit(with_gradients(partial(attend, is_causal=True)))(*args)
        for attend in (
            cudnn,
            lambda *xs, **options: jax.nn.dot_product_attention(
                *(x.astype("f4") for x in xs), **options
            ).astype("f2"),
        )
    )
    sp.testing.assert_matches(got, want, 1e-2)


def padded(q, k, v):
    lengths = {"query_seq_lengths": np.int32([2, 1]), "key_value_seq_lengths": np.int32([21, 3])}
    return cudnn(q, k, v, **lengths)


KERNELS = {
    "causal": (
        with_gradients(partial(cudnn, is_causal=True)),
        qkv(1, 24, 24, 4, 2),
        {"x": 2, "y": 2},
    ),
    "causal on six": (
        with_gradients(partial(cudnn, is_causal=True)),
        qkv(1, 24, 24, 6, 1),
        {"x": 6},
    ),
    "causal on eight": (partial(cudnn, is_causal=True), qkv(1, 32, 32, 1, 1), {"x": 8}),
    "a shared bias": (
        with_gradients(cudnn),
        [*qkv(2, 4, 8, 4, 2), draw(1, 4, 4, 8, dtype="float16")],
        {"x": 2},
    ),
    "lengths": (padded, qkv(2, 2, 24, 2, 2), {"x": 6}),
}


@pytest.mark.parametrize("name", KERNELS)
def test_the_kernels_rule(name, cpu_mesh):
    fn, args, axes = KERNELS[name]
    assert sp.testing.check_rule(fn, *args, mesh=cpu_mesh(**axes), tolerance=1e-2) > 1


@pytest.mark.parametrize("devices", [32, 128])
@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_no_device_repeats_anothers_attention(implementation, devices):
    attend = partial(jax.nn.dot_product_attention, is_causal=True, implementation=implementation)
    length, split = 2**15, P(None, "x")
    args = bf16(1, length, 32, 128), bf16(1, length, 8, 128), bf16(1, length, 8, 128)
    planned = sp.jit(
        with_gradients(attend), in_shardings=split, out_shardings=split, **h100s(devices)
    )
    plan = planned.plan(*args)
    products = 7 / 2 if implementation == "cudnn" else 6
    assert plan.flops == pytest.approx(2 * products * length**2 * 32 * 128 / devices)
    plan.check(forbid="gathered")


def test_a_window_keeps_its_positions_together_and_says_so():
    windowed = partial(cudnn, is_causal=True, local_window_size=(4095, 0))
    plan = sp.jit(windowed, **h100s(8)).plan(*[bf16(1, 2**16, 2, 128)] * 3)
    assert "4 devices each compute the same attention" in str(plan)


def test_a_kernel_is_spread_by_the_groups_and_positions_that_it_names(cpu_mesh):
    @sp.local("s, s k g _, _ k _, _ k _ -> s k g _")
    def attend(positions, q, k, v):
        scores = jnp.einsum("skgh,tkh->kgst", q, k)
        weights = jax.nn.softmax(scores, where=jnp.arange(len(k)) <= positions[:, None])
        return jnp.einsum("kgst,tkh->skgh", weights, v)

    fn = with_gradients(lambda q, k, v: attend(jnp.arange(len(q)), q, k, v))
    args = draw(48, 1, 2, 8), draw(48, 1, 8), draw(48, 1, 8, seed=1)
    whole = sp.jit(fn, mesh=cpu_mesh(x=1)).plan(*args).flops
    assert run(fn, *args, mesh=cpu_mesh(x=8), hardware=SHARDS_EAGERLY).flops == whole / 8


@pytest.mark.parametrize("implementation", ["cudnn", "xla"])
def test_decoding_leaves_the_cache_where_it_is(implementation):
    def decode(q, k, v, lengths):
        lengths = {"query_seq_lengths": jnp.ones_like(lengths), "key_value_seq_lengths": lengths}
        return jax.nn.dot_product_attention(q, k, v, **lengths, implementation=implementation)

    cache, split = bf16(4, 2**17, 8, 128), P(None, "x")
    planned = sp.jit(decode, in_shardings=(P(), split, split, P()), **h100s(16))
    plan = planned.plan(bf16(4, 1, 32, 128), cache, cache, struct(4, dtype="int32"))
    assert plan.wire_bytes < 2**18


def paged(q, keys, values, table):
    k, v = (pool[table].reshape(len(q), -1, *pool.shape[2:]) for pool in (keys, values))
    return jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=7 + 11 * jnp.arange(len(q)))


def paged_by_hand(q, keys, values, table):
    """With heads before pages, and a lookup that fills."""
    k, v = (jnp.take(x.transpose(2, 0, 1, 3), table, 1, fill_value=1) for x in (keys, values))
    weights = jax.nn.softmax(jnp.einsum("bkh,kbpth->bkpt", q[:, 0, :2], k), (-2, -1))
    return jnp.einsum("bkpt,kbpth->bkh", weights, v)


@pytest.mark.parametrize(("fn", "devices", "batch"), [(paged, 8, 3), (paged_by_hand, 6, 1)])
def test_pages_that_are_not_read_may_hold_anything(fn, devices, batch):
    table = 1 + 2 * draw(batch, 10, dtype="int32", low=0, high=14)  # some of them twice
    table[0, :2] = -2, 40
    pools = [draw(29, 4, 2, 8, seed=seed) for seed in (0, 1)]
    for pool in pools:
        pool[:-1:2] = np.nan
    used = algorithms_used(fn, draw(batch, 1, 4, 8), *pools, table, devices=devices)
    assert used == ("pages stay with their owners",)


def test_a_large_pool_is_not_moved():
    pool, options = bf16(2**18, 16, 8, 128), {"in_shardings": (P(), P("x"), P("x"), P())}
    args = bf16(8, 1, 32, 128), pool, pool, struct(8, 2048, dtype="int32")
    plan = sp.jit(paged, **options, **h100s(16)).plan(*args)
    assert set(kinds(plan)) == {"all_reduce"} and plan.wire_bytes < 2**19


@not_when_brief
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_pipeline_adds_up_the_gradient_of_a_shared_bias(microbatches, cpu_mesh):
    def loss(biases, x):
        return (
            lax.scan(lambda x, bias: (cudnn(x, x, x, bias), None), x, biases)[0].astype("f4").sum()
        )

    args = draw(2, 1, 2, 4, 4, dtype="float16"), draw(4, 4, 2, 8, dtype="float16")
    options = {"mesh": cpu_mesh(x=4), "hardware": SHARDS_EAGERLY, "microbatches": microbatches}
    assert run(jax.grad(loss), *args, tolerance=1e-2, stages=2, **options).stages == 2
