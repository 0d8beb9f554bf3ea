"""Dropless experts, written for one device with a sort and `ragged_dot`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import shardprop as sp
from shardprop.testing import assert_matches
from tests.helpers import (
    SHARDS_EAGERLY,
    algorithms_used,
    counting,
    draw,
    kinds,
    not_when_brief,
    struct,
)

USED = ("no global sort",)
TOKENS, WIDTH, EXPERTS = 50, 6, 8


def weights(*layers, dtype="float32"):
    shapes = {"router": (WIDTH, EXPERTS), "up": (EXPERTS, WIDTH, 10), "down": (EXPERTS, 10, WIDTH)}
    return {name: (draw(*layers, *shape) / 2).astype(dtype) for name, shape in shapes.items()}


def mlp(w, rows, sizes):
    return lax.ragged_dot(jnp.tanh(lax.ragged_dot(rows, w["up"], sizes)), w["down"], sizes)


def routed(w, x, picked):
    order, sizes = jnp.argsort(picked.ravel()), jnp.bincount(picked.ravel(), length=len(w["up"]))
    out = mlp(w, x[order // picked.shape[1]], sizes)[jnp.argsort(order)]
    return out.reshape(*picked.shape, -1)


def layer(w, x, chosen=2):
    gates, picked = lax.top_k(jax.nn.softmax(x @ w["router"]), chosen)
    return (routed(w, x, picked) * gates[..., None]).sum(1)


def trained(fn):
    return jax.value_and_grad(lambda w, x, *rest: jnp.sin(fn(w, x, *rest)).sum(), (0, 1))


@pytest.mark.parametrize(("devices", "tokens"), [(8, 256), (6, 101)])
def test_no_routing_drops_a_token(devices, tokens, cpu_mesh):
    fn, w, x = trained(routed), weights(), draw(tokens, WIDTH)
    split = {"router": P(), "up": P("x"), "down": P("x")}, P("x"), P("x")
    options = {"in_shardings": split} if devices == 8 else {}
    planned = sp.jit(fn, mesh=cpu_mesh(x=devices), hardware=SHARDS_EAGERLY, **options)
    random = draw(tokens, 2, dtype="int32", low=0, high=EXPERTS)
    even, to_one = (
        np.arange(2 * tokens, dtype="i4").reshape(-1, 2) % EXPERTS,
        np.full_like(random, 3),
    )
    # `bincount` gives a negative key to the first expert, and too large a key to none.
    for picked in random, even, to_one, np.sort(random, 0), 2 * random - 3, to_one + EXPERTS:
        assert_matches(planned(w, x, picked), jax.jit(fn)(w, x, picked))
    assert planned.plan(w, x, random).details.rewrites.algorithms == USED


def scatters_back(w, x):
    """The gates are applied while the rows are sorted, and each expert has a bias."""
    gates, picked = lax.top_k(x @ w["router"], 2)
    order = jnp.argsort(picked.ravel())
    tokens, experts = jnp.repeat(jnp.arange(len(x)), 2)[order], picked.ravel()[order]
    sizes = jax.nn.one_hot(picked, EXPERTS, dtype="i4").sum((0, 1))
    out = mlp(w, x[tokens], sizes) + w["up"][:, :, 0][experts]
    return x.at[tokens].add(out * gates.ravel()[order][:, None])


def sorts_keys_and_values(w, x):
    """One expert for each token, gated weights in one array, and an inverse made by a scatter."""
    experts, order = lax.sort_key_val(jnp.argmax(x @ w["router"], 1), jnp.arange(len(x)))
    sizes = jax.ops.segment_sum(jnp.ones_like(experts), experts, EXPERTS)
    gate, up = jnp.split(lax.ragged_dot(jnp.take(x, order, 0), w["up"], sizes), 2, 1)
    hidden = jnp.where(gate > 0, gate, jnp.zeros_like(gate)) * up
    out = lax.ragged_dot(
        hidden / jnp.linalg.norm(up, axis=1, keepdims=True), w["down"][:, :5], sizes
    )
    return out[jnp.zeros_like(order).at[order].set(jnp.arange(len(x)))]


def tiles_and_sets(w, x):
    picked = lax.top_k(x @ w["router"], 2)[1].T.ravel()
    order = jnp.argsort(picked)
    out = mlp(w, x[order % len(x)], (picked[:, None] == jnp.arange(EXPERTS)).sum(0))
    return jnp.empty_like(out).at[order].set(out, unique_indices=True)


def test_under_strict_promotion():
    args = weights(), draw(TOKENS, WIDTH), draw(TOKENS, 2, dtype="int32", low=0, high=EXPERTS)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert algorithms_used(routed, *args, devices=2) == USED


def sorted_rows(w, x):
    picked = jnp.argmax(x @ w["router"], 1)
    order = jnp.argsort(picked)
    return order, x[order], jnp.bincount(picked, length=EXPERTS)


def adds_up_at_once(w, x):
    """The inverse is a sort too, and all that follows could be taken for its rows."""
    order, rows, sizes = sorted_rows(w, x)
    return mlp(w, rows, sizes)[jnp.argsort(order)]


@pytest.mark.parametrize(
    "fn", [adds_up_at_once, scatters_back, sorts_keys_and_values, tiles_and_sets]
)
def test_other_ways_to_write_it(fn):
    assert algorithms_used(trained(fn), weights(), draw(TOKENS, WIDTH), devices=6) == USED


def test_rows_with_keys_and_lookups_of_their_own():
    def fn(w, x):
        order, rows, sizes = sorted_rows(w, x)
        keys = jax.random.split(jax.random.key(0), len(x))[order]
        out = mlp(w, rows, sizes) * jax.vmap(lambda key: jax.random.uniform(key, (WIDTH,)))(keys)
        best = jnp.take_along_axis(out, out.argmax(1, keepdims=True), 1)
        return (out[:, ::2] - best)[jnp.argsort(order)]

    assert algorithms_used(fn, weights(), draw(TOKENS, WIDTH), devices=4) == USED


@pytest.mark.parametrize("wrap", [lambda f: f, pytest.param(jax.checkpoint, marks=not_when_brief)])
def test_in_scanned_layers(wrap):
    def model(w, x):
        return lax.scan(lambda x, w: (x + wrap(layer)(w, x), None), x, w)[0]

    assert algorithms_used(trained(model), weights(2), draw(TOKENS, WIDTH), devices=8) == USED


@not_when_brief
def test_many_rounds_add_up_in_32_bits():
    def gradient(w, x, picked):
        return jax.grad(lambda w: routed(w, x, picked).astype("f4").sum())(w)["down"]

    w = {name: jnp.ones((64, 2, 2), "bfloat16") for name in ("up", "down")}
    args = w, jnp.ones((2**14, 2), "bfloat16"), np.zeros((2**14, 1), "i4")
    assert algorithms_used(gradient, *args, devices=2, tolerance=2**-7) == USED


DEPENDS_ON_THE_ORDER = {
    "it is returned": lambda w, order, rows, sizes: mlp(w, rows, sizes),
    "a running sum": lambda w, order, rows, sizes: mlp(w, rows.cumsum(0), sizes)[
        jnp.argsort(order)
    ],
    "the place counts": lambda w, order, rows, sizes: (
        mlp(w, rows, sizes) * jnp.arange(len(rows))[:, None]
    )[jnp.argsort(order)],
    "a capacity": lambda w, order, rows, sizes: mlp(w, rows, sizes.clip(0, 5))[jnp.argsort(order)],
    "other sizes": lambda w, order, rows, sizes: mlp(w, rows, sizes[::-1])[jnp.argsort(order)],
    "sorted twice": lambda w, order, rows, sizes: mlp(w, rows, sizes)[order],
    "the last one wins": lambda w, order, rows, sizes: rows.at[order // 2].set(mlp(w, rows, sizes)),
}


@pytest.mark.parametrize("name", DEPENDS_ON_THE_ORDER)
def test_a_sort_whose_order_matters_stays(name):
    def fn(w, x):
        return DEPENDS_ON_THE_ORDER[name](w, *sorted_rows(w, x))

    assert algorithms_used(fn, weights(), draw(TOKENS, WIDTH), devices=2) == ()


def test_sizes_that_wrap_negative_keys_round_are_not_their_counts():
    def fn(w, x, picked):
        order = jnp.argsort(picked)
        return mlp(w, x[order], jnp.zeros(EXPERTS, "i4").at[picked].add(1))[jnp.argsort(order)]

    args = weights(), draw(TOKENS, WIDTH), draw(TOKENS, dtype="int32")
    assert algorithms_used(fn, *args, devices=2) == ()


def test_a_sort_that_is_only_undone_is_dropped(cpu_mesh):
    def fn(keys, x):
        order = jnp.argsort(keys)
        return (jnp.tanh(x[order]) * keys[order][:, None])[jnp.argsort(order)]

    args, options = (draw(64), draw(64, 4)), {"in_shardings": P("x"), "out_shardings": P("x")}
    plan = sp.jit(fn, mesh=cpu_mesh(x=8), **options).plan(*args)
    assert not plan.collectives
    assert algorithms_used(fn, *args, devices=8) == USED


def large(experts, tokens, hardware, devices):
    bf16 = partial(struct, dtype="bfloat16")
    w = {"router": bf16(4096, experts), "up": bf16(experts, 4096, 2048)}
    w["down"] = bf16(experts, 2048, 4096)
    split = {"router": P(), "up": P("x"), "down": P("x")}, P("x")
    mesh = AbstractMesh((devices,), ("x",), (AxisType.Auto,))
    planned = sp.jit(layer, mesh=mesh, hardware=hardware, in_shardings=split, out_shardings=P("x"))
    return planned.plan(w, bf16(tokens, 4096))


def test_tokens_go_to_many_experts_and_few_experts_come_to_tokens():
    many = large(256, 64 * 4096, "h100", 64)
    routed_bytes = 4096 * 2 * 4096 * 2
    assert "all_to_all" in kinds(many) and many.wire_bytes < 2 * 2 * routed_bytes
    many.check(forbid=["repeated", "all_gather"])
    assert large(8, 8 * 2**18, "h100", 8).wire_bytes < 2 * 8 * 4096 * 2048 * 2


def test_a_few_tokens_keep_the_tpus_own_kernel():
    assert large(64, 8, "tpu-v5p", 8).details.rewrites.algorithms == ()


def test_the_report_and_the_file(tmp_path, cpu_mesh):
    args, options = (
        (weights(), draw(256, WIDTH)),
        {"mesh": cpu_mesh(x=8), "hardware": SHARDS_EAGERLY},
    )
    plan = sp.jit(layer, **options).plan(*args)
    assert "rewritten no global sort" in str(plan)
    plan.save(tmp_path / "plan.json")
    replayed = sp.jit(layer, plan=tmp_path / "plan.json", **options)
    with counting("") as counts:
        assert_matches(replayed(*args), jax.jit(layer)(*args))
    assert not counts["plans"] and not replayed.plan(*args).diff(plan)
