"""Planning's work is bounded by counts, on graphs that would otherwise take minutes."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import shardprop as sp
from shardprop.search import descent, programme, refine
from shardprop.testing import assert_matches
from tests.helpers import SHARDS_EAGERLY, draw, not_when_brief, searches, solved, struct
from tests.test_accepts import cluster


def dense_loss(weights, x):
    seen = [x]
    for layer in weights:
        seen.append(jnp.tanh(sum(h @ w for h, w in zip(seen, layer))))
    return seen[-1].mean()


def residual_loss(weights, h):
    for up, down in weights:
        h += jax.nn.gelu(h @ up) @ down
    return (h**2).mean()


def step(loss, w, x):
    return jax.tree.map(jnp.subtract, w, jax.grad(loss)(w, x))


def circuit(state, gate):
    for layer in range(8):
        for q in range(layer % 2, state.ndim - 1, 2):
            state = jnp.tensordot(gate, state, ((2, 3), (q, q + 1)))
            state = jnp.moveaxis(state, (0, 1), (q, q + 1))
    return state


TRAINING = {"in_shardings": (sp.AUTO, P("a")), "donate_argnums": 0}
HARD = {
    "dense connections": (
        functools.partial(step, dense_loss),
        ([[struct(4096, 4096)] * (n + 1) for n in range(16)], struct(8192, 4096)),
        {"mesh": cluster(4, 8), **TRAINING},
    ),
    "six axes": (
        functools.partial(step, residual_loss),
        ([(struct(4096, 16384), struct(16384, 4096))] * 2, struct(8192, 16, 4096)),
        {"mesh": cluster(*[4] * 6), **TRAINING},
    ),
    "32 dimensions": (
        circuit,
        (struct(*[2] * 32), struct(2, 2, 2, 2)),
        {"mesh": cluster(*[2] * 6), "in_shardings": (P(*"abcdef"), P())},
    ),
}


@pytest.mark.parametrize("name", HARD)
def test_the_search_keeps_to_its_budget_and_still_shards(name):
    fn, args, options = HARD[name]
    with searches() as made, mock.patch.object(refine, "_probe", wraps=refine._probe) as probe:
        plan = sp.jit(fn, hardware="h100", **options).plan(*args)
    assert made[0].problem.spent < 3 * descent._MOST_WORK
    assert not probe.called or made[0].problem.spent <= made[0].descent.budget
    alone = sp.jit(fn, mesh=cluster(1), hardware="h100", memory_limit="1000TB").plan(*args)
    assert plan.flops <= 1.1 * alone.flops / options["mesh"].size


@pytest.mark.parametrize("limit", [{"_MOST_WORK": 10**5}, {"_MOST_COLUMNS": 0}])
def test_a_solve_that_is_cut_short_gives_the_right_numbers(limit, cpu_mesh):
    args = [[draw(8, 8, seed=n) / 4] * (n + 1) for n in range(8)], draw(16, 8)
    fn, solve = functools.partial(step, dense_loss), programme.solve_programme
    found = []
    with (
        mock.patch.multiple(programme, **limit),
        mock.patch(
            "shardprop.search.eliminate.solve_programme",
            lambda *a: found.append(solve(*a)) or found[-1],
        ),
    ):
        got = sp.jit(fn, mesh=cpu_mesh(a=2, b=4), hardware=SHARDS_EAGERLY, **TRAINING)(*args)
    assert not all(each.proven for each in found)
    assert_matches(got, fn(*args))


def test_folding_keeps_no_grids():
    def simulate(k):
        u = jnp.outer(jnp.arange(1024), jnp.arange(1024))
        for _ in range(10):
            u = 3 * (u + jnp.roll(u, 1, 0))
        return u * k

    graph = solved(simulate, struct(dtype="int32"), mesh=cluster(8), hardware="h100").graph
    assert sum(v.folded.nbytes for v in graph.uses if isinstance(v.folded, np.ndarray)) < 1 << 20


def test_too_many_operations_through_inner_jits_are_refused_before_any_is_read():
    fn = jnp.sin
    for _ in range(26):
        fn = jax.jit(lambda x, fn=fn: fn(fn(x)))
    with pytest.raises(sp.ShardingError, match="67,108,864 operations"):
        sp.jit(fn, mesh=cluster(8), hardware="h100").plan(struct(8))


def test_a_short_array_joined_to_a_long_one_takes_few_rounds():
    join = sp.jit(jnp.concatenate, mesh=cluster(512), hardware="h100", in_shardings=P("a"))
    assert len(join.plan([struct(2**24, 128), struct(4096, 128)]).collectives) <= 6


@pytest.mark.parametrize("sizes", [(50, 3), (2, 41), (3, 64, 2)])
def test_it_is_right_in_every_layout(sizes, cpu_mesh):
    parts = [draw(size, 2) for size in sizes]
    assert sp.testing.check_rule(jnp.concatenate, parts, mesh=cpu_mesh(x=4)) > 3


@not_when_brief
def test_where_the_links_cannot_keep_up_little_is_taken_to_be_hidden():
    """Densely connected layers leave no budget to correct a wrong price."""
    fn, args, options = HARD["dense connections"]
    plan = sp.jit(fn, hardware="h100", **options).plan(*args)
    with mock.patch("shardprop.search.hiding.is_saturated", lambda _: False):
        misled = sp.jit(lambda *xs: fn(*xs), hardware="h100", **options).plan(*args)
    assert plan.seconds < 0.7 * misled.seconds
