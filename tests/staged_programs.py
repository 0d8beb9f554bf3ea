"""Stacks of layers that use every kind of port, and a way to force a pipeline's timetable."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import shardprop as sp
from benchmarks.workloads import hungry
from shardprop.economy.staging import Staging
from tests.helpers import draw

ROWS, WIDTH = 16, 8


@contextlib.contextmanager
def timetable(**changes):
    """The planner's pipeline, but with these chunks, lag or rounds."""

    def in_room(staging, pipeline, counts, room):
        found = pipeline._replace(**{"chunks": 1, "lag": 1, "rounds": 1} | changes)
        assert found.rounds in staging._rounds(found)
        return found, staging._richest

    with mock.patch.object(Staging, "_in_room", in_room):
        yield


@contextlib.contextmanager
def random_timetables(rng):
    """And each recomputes as much as a random room asks."""
    planned = Staging._in_room

    def in_room(staging, pipeline, counts, room):
        size = staging._stacks.batch.size
        count = rng.choice([count for count in range(1, 17) if not size % count])
        found = pipeline._replace(
            microbatches=count, chunks=rng.choice([1, 1, 2, 3]), lag=rng.choice([1, 1, 2])
        )
        found = found._replace(chunks=1) if count % found.group else found
        rounds = [rng.choice(staging._rounds(found))]
        return planned(staging, found, rounds, rng.choice([0, room]))

    with mock.patch.object(Staging, "_in_room", in_room):
        yield


def weights(layers, seed=0):
    return {"w": draw(layers, WIDTH, WIDTH, seed=seed) / 3, "b": draw(layers, WIDTH, seed=seed)}


def apply(layer, carry, stack, scanned):
    if scanned:
        return lax.scan(layer, carry, stack)
    found = []
    for index in range(len(jax.tree.leaves(stack)[0])):
        carry, side = layer(carry, jax.tree.map(lambda x: x[index], stack))  # noqa: B023
        found.append(side)
    return carry, jax.tree.map(lambda *xs: jnp.stack(xs), *found)


def every_port(layers, scanned=True):
    """A key and a sum in the carry, a mask and a weight that all layers read, and side results. A
    row of zeros, such as the bubble may compute on, gives NaNs."""

    def loss(params, x, mask, key):
        def layer(carry, p):
            h, total, key = carry
            key, mine = jax.random.split(key)
            z = jnp.tanh(h / jnp.linalg.norm(h, axis=1, keepdims=True) @ p["w"] + p["b"])
            z = z * mask * jax.random.bernoulli(mine, 0.8, z.shape)
            return (h + z @ params["shared"], total + z.sum(), key), (z.max(1), (z > 0).sum(0))

        (h, total, key), sides = apply(layer, (x, 0.0, key), params["layers"], scanned)
        return ((h @ params["shared"]) ** 2).mean(), (h, total, key, sides)

    params = {"layers": weights(layers), "shared": draw(WIDTH, WIDTH) / 3}
    args = params, draw(ROWS, WIDTH), draw(ROWS, 1, seed=1), jax.random.key(0)
    return jax.value_and_grad(loss, (0, 1, 2), has_aux=True), args


def balanced(scanned):
    """Each layer adds a product of two means over the batch, as a layer of experts does."""

    def loss(params, x):
        def layer(carry, p):
            h, total = carry
            gates = jax.nn.softmax(h @ p["w"] + p["b"])
            load = jax.nn.one_hot(gates.argmax(1), WIDTH).mean(0)
            return (h + gates, total + load @ gates.mean(0)), load

        (h, total), loads = apply(layer, (x, 0.0), params, scanned)
        return (h**2).mean() + total, loads

    return jax.value_and_grad(loss, has_aux=True), (weights(4), draw(ROWS, WIDTH))


def balanced_experts(scanned):
    """The slots of experts are a dimension of the heaviest product, and of no argument."""

    def loss(params, x):
        def layer(carry, p):
            h, total = carry
            h += hungry.experts(hungry.norm(h), p)
            return (h, total + h.mean((0, 1)) @ (h > 0).mean((0, 1))), None

        (h, total), _ = apply(layer, (x, 0.0), params, scanned)
        return (h**2).mean() + total

    shapes = {"router": (4, WIDTH, 2), "up": (4, 2, WIDTH, 64), "down": (4, 2, 64, WIDTH)}
    return jax.value_and_grad(loss), (hungry.weights(shapes), draw(4, 6, WIDTH))


def contrastive():
    """The loss couples the rows, and the second stack has rows of its own."""

    def loss(params, x, y):
        a, b = (lax.scan(_dense, each, params)[0] for each in (x, y))
        return -jnp.diag(jax.nn.log_softmax(a @ b.T)).mean()

    return jax.value_and_grad(loss), (weights(4), draw(ROWS, WIDTH), draw(ROWS, WIDTH, seed=1))


def decoding(scanned):
    """Forward alone. Each row writes to each layer's cache at its own position."""

    def step(params, cache, x, positions):
        def layer(h, pair):
            p, cache = pair
            cache = jax.vmap(lambda c, at, k: c.at[at].set(k))(cache, positions, h @ p["w"])
            seen = jnp.arange(cache.shape[1]) <= positions[:, None]
            scores = jax.nn.softmax(jnp.einsum("bd,btd->bt", h, cache), where=seen)
            return h + jnp.einsum("bt,btd->bd", scores, cache), cache

        return apply(layer, x, (params, cache), scanned)

    positions = draw(ROWS, dtype="int32", low=0, high=5)
    return step, (weights(5), draw(5, ROWS, 5, WIDTH), draw(ROWS, WIDTH), positions)


def _dense(h, p):
    return jnp.tanh(h @ p["w"] + p["b"]), None


def encoder_decoder(scanned):
    def loss(params, x, y):
        memory, _ = apply(_dense, x, params[0], scanned)
        h, _ = apply(lambda h, p: _dense(h * memory, p), y, params[1], scanned)
        return (h**2).mean()

    args = (weights(4), weights(6, seed=1)), draw(ROWS, WIDTH), draw(ROWS, WIDTH, seed=1)
    return jax.value_and_grad(loss), args


def alternating():
    """Stages take different branches in the same tick."""

    def loss(params, x):
        def layer(h, pair):
            p, number = pair
            rolled = lambda h: jnp.roll(_dense(h, p)[0], 1, 1)  # noqa: E731
            return lax.cond(number % 3 == 0, rolled, lambda h: _dense(h, p)[0], h), None

        return (lax.scan(layer, x, (params, jnp.arange(4)))[0] ** 2).mean()

    return jax.value_and_grad(loss), (weights(4), draw(ROWS, WIDTH))


def accumulating():
    """The function's own micro-batches and checkpoints."""

    def gradients(params, batches):
        def add(total, x):
            loss = lambda p: (lax.scan(jax.checkpoint(_dense), x, p)[0] ** 2).mean()  # noqa: E731
            return jax.tree.map(jnp.add, total, jax.grad(loss)(params)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, params), batches)[0]

    return gradients, (weights(4), draw(3, ROWS, WIDTH))


def indexed():
    def forward(params, x):
        return lax.fori_loop(0, 4, lambda i, h: jnp.tanh(h @ params["w"][i]), x)

    return forward, (weights(4), draw(ROWS, WIDTH))


def with_other_ends():
    """One Python loop, whose first layer has another shape, and whose last has no activation."""

    def loss(layers, x):
        for index, w in enumerate(layers):
            x = x @ w if index == len(layers) - 1 else jnp.tanh(x @ w)
        return (x**2).mean()

    layers = [draw(3, WIDTH), *weights(6)["w"]]
    return jax.value_and_grad(loss), (layers, draw(ROWS, 3))


def line_by_line():
    def loss(w, x):
        x = jnp.tanh(x @ w[0])
        x = jnp.tanh(x @ w[1])
        x = jnp.tanh(x @ w[2])
        x = jnp.tanh(x @ w[3])
        return (x**2).mean()

    return jax.value_and_grad(loss), (list(weights(4)["w"]), draw(ROWS, WIDTH))


def train(mesh, stages, **model):
    """Ten steps with dropout, each held to one device's loss, and the last to its parameters."""
    fn, (state, text) = hungry.training(*hungry.language_model(rows=8, length=8, words=64, **model))
    step, alone, wanted = sp.jit(fn, mesh=mesh, stages=stages), jax.jit(fn), state
    assert step.plan(state, text).stages == stages
    losses = []
    for _ in range(10):
        (state, loss), (wanted, its_loss) = step(state, text), alone(wanted, text)
        sp.testing.assert_matches(loss, its_loss)
        losses.append(its_loss)
    sp.testing.assert_matches(state, wanted, tolerance=1e-3)
    assert np.all(np.diff(losses) != 0) and losses[-1] < losses[0]
