"""Other architectures, optimizers and simulations, on one to three axes and on six devices."""

from __future__ import annotations

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax import ShapeDtypeStruct as Shape
from jax.sharding import PartitionSpec as P

from benchmarks.workloads.case import Case, case
from benchmarks.workloads.models import (
    cross_entropy,
    initialise,
    new_state,
    random_floats,
    random_ints,
    text_batch,
    train_case,
    train_step,
)  # fmt: skip

Tree = Any


class ViT(nn.Module):
    @nn.compact
    def __call__(self, images: Array) -> Array:
        x = nn.Conv(128, (8, 8), 8)(images)
        x = x.reshape(len(x), -1, 128)
        token = self.param("token", nn.initializers.normal(), (1, 1, 128))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        for _ in range(2):
            x += nn.MultiHeadDotProductAttention(4, use_bias=False)(nn.LayerNorm()(x))
            x += nn.Dense(128, name=f"down{_}")(
                nn.gelu(nn.Dense(512, name=f"up{_}")(nn.LayerNorm()(x)))
            )
        return nn.Dense(10)(x[:, 0])


@case
def vit_three_axes() -> Case:
    """65 tokens an image, with data, FSDP and tensor-parallel axes."""
    model, tx = ViT(), optax.lars(0.1)

    def loss_fn(params: Tree, batch: Tree) -> Array:
        return cross_entropy(model.apply(params, batch["x"]), batch["y"])

    def make_args() -> tuple[Tree, Tree]:
        batch = {"x": random_floats((32, 64, 64, 3)), "y": random_ints((32,), 10)}
        return new_state(model.init(jax.random.key(0), batch["x"]), tx), batch

    rules = {
        r"(up\d|query|key|value)/kernel": P("fsdp", "model"),
        r"down\d/kernel": P("model", "fsdp"),
        "out/kernel": P("model", None, "fsdp"),
    }
    mesh = {"data": 2, "fsdp": 2, "model": 2}
    return train_case(train_step(loss_fn, tx), make_args, mesh, rules, P(("data", "fsdp")), 10)


class UNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        top = nn.silu(nn.GroupNorm(4)(nn.Conv(16, (3, 3))(x)))
        low = nn.silu(nn.Conv(32, (3, 3))(nn.avg_pool(top, (2, 2), (2, 2))))
        up = nn.ConvTranspose(16, (2, 2), (2, 2))(low)
        return nn.Conv(3, (3, 3))(jnp.concatenate([top, up], -1))


@case
def unet_spatial() -> Case:
    """Denoising two large images, so that most devices must split their rows."""
    model, tx = UNet(), optax.sgd(0.1, momentum=0.9)

    def loss_fn(params: Tree, images: Array) -> Array:
        noise = jax.random.normal(jax.random.key(5), images.shape)
        return jnp.mean((model.apply(params, images + noise) - noise) ** 2)

    def make_args() -> tuple[Tree, Array]:
        images = random_floats((2, 256, 128, 3))
        return new_state(model.init(jax.random.key(0), images), tx), images

    mesh = {"data": 2, "rows": 4}
    return train_case(train_step(loss_fn, tx), make_args, mesh, {}, P("data", "rows"), 2)


@case
def lstm_on_six() -> Case:
    """Fused gates, scanned over time, with Adafactor's factored moments."""
    width, vocab, tx = 256, 1000, optax.adafactor(1e-2)

    def loss_fn(params: Tree, batch: Tree) -> Array:
        def cell(state: tuple[Array, Array], x: Array) -> tuple[Tree, Array]:
            gates = jnp.concatenate([x, state[0]], -1) @ params["gates"] + params["bias"]
            i, f, g, o = jnp.split(gates, 4, -1)
            memory = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
            hidden = nn.sigmoid(o) * jnp.tanh(memory)
            return (hidden, memory), hidden

        xs = params["embed"][batch["inputs"].T]
        _, hidden = lax.scan(cell, (jnp.zeros_like(xs[0]),) * 2, xs)
        return cross_entropy(hidden @ params["head"], batch["targets"].T)

    def make_args() -> tuple[Tree, Tree]:
        shapes = {"embed": (vocab, width), "gates": (2 * width, 4 * width), "bias": (4 * width,)}
        params = initialise(shapes | {"head": (width, vocab)})
        return new_state(params, tx), text_batch((96, 24), vocab)

    rules = {"params/(gates|head)$": P(None, "model")}
    return train_case(
        train_step(loss_fn, tx), make_args, {"data": 3, "model": 2}, rules, P("data"), vocab
    )


@case
def state_space_sequence() -> Case:
    """A gated linear recurrence by associative scan, over one long sequence split by position."""
    width, tx = 64, optax.sgd(0.1, momentum=0.9)

    def loss_fn(params: Tree, x: Array) -> Array:
        decay, drive = nn.sigmoid(x @ params["decay"]), x @ params["drive"]
        _, states = lax.associative_scan(
            lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (decay, drive)
        )
        return jnp.mean((states[:-1] @ params["out"] - x[1:]) ** 2)

    def make_args() -> tuple[Tree, Array]:
        params = initialise(dict.fromkeys(("decay", "drive", "out"), (width, width)))
        return new_state(params, tx), random_floats((8192, width))

    return train_case(train_step(loss_fn, tx), make_args, {"seq": 8}, {}, P("seq"), 2)


@case
def graph_network_on_six() -> Case:
    """Message passing over edges that are spread across the devices."""
    nodes, edges, width, tx = 3000, 60000, 32, optax.sgd(0.1, momentum=0.9)

    def loss_fn(params: Tree, graph: Tree) -> Array:
        x, (senders, receivers) = graph["x"], graph["edges"].T
        for p in params["rounds"]:
            messages = jnp.tanh(jnp.concatenate([x[senders], x[receivers]], -1) @ p["edge"])
            x += jnp.tanh(jax.ops.segment_sum(messages, receivers, nodes) / 20 @ p["node"])
        return cross_entropy(x @ params["head"], graph["y"])

    def make_args() -> tuple[Tree, Tree]:
        rounds = [{"edge": (2 * width, width), "node": (width, width)}] * 2
        graph = {"x": random_floats((nodes, width)), "edges": random_ints((edges, 2), nodes)}
        params = initialise({"rounds": rounds, "head": (width, 7)})
        return new_state(params, tx), graph | {"y": random_ints((nodes,), 7)}

    return train_case(train_step(loss_fn, tx), make_args, {"x": 6}, {}, P("x"), nodes)


@case
def recommender_tables() -> Case:
    """Large embedding tables split by row, bags of ids split by example, and Adagrad."""
    rows, width, tx = 40000, 32, optax.adagrad(0.1)

    def loss_fn(params: Tree, batch: Tree) -> Array:
        bags = [
            table["embed"][batch["ids"][:, i]].mean(1) for i, table in enumerate(params["tables"])
        ]
        features = jnp.stack([*bags, jnp.tanh(batch["dense"] @ params["bottom"])], 1)
        pairs = (features @ features.mT)[:, *jnp.triu_indices(4, 1)]
        scores = jnp.tanh(pairs @ params["top"]).sum(1)
        return optax.sigmoid_binary_cross_entropy(scores, batch["y"]).mean()

    def make_args() -> tuple[Tree, Tree]:
        shapes = {"tables": [{"embed": (rows, width)}] * 3, "bottom": (13, width), "top": (6, 64)}
        batch = {"ids": random_ints((2048, 3, 4), rows), "dense": random_floats((2048, 13))}
        return new_state(initialise(shapes), tx), batch | {"y": random_ints((2048,), 2)}

    return train_case(
        train_step(loss_fn, tx), make_args, {"x": 8}, {"embed$": P("x")}, P("x"), rows
    )


@case
def poisson_three_axes() -> Case:
    """Twenty conjugate-gradient steps on a 3-D grid with zero boundaries."""

    def operator(u: Array) -> Array:
        w = jnp.pad(u, 1)
        around = w[2:, 1:-1, 1:-1] + w[:-2, 1:-1, 1:-1] + w[1:-1, 2:, 1:-1] + w[1:-1, :-2, 1:-1]
        return 7 * u - (around + w[1:-1, 1:-1, 2:] + w[1:-1, 1:-1, :-2])

    def solve(source: Array) -> Array:
        return jax.scipy.sparse.linalg.cg(operator, source, tol=0, maxiter=20)[0]

    spec, mesh = P("x", "y", "z"), {"x": 2, "y": 2, "z": 2}
    return Case(solve, (Shape((96, 96, 96), "float32"),), mesh, (spec,), spec)


@case
def n_body() -> Case:
    """Leapfrog steps with forces from the gradient of an all-pairs potential."""

    def energy(x: Array) -> Array:
        return -lax.rsqrt(((x[:, None] - x) ** 2).sum(-1) + 0.1).sum() / len(x)

    def advance(x: Array, v: Array) -> tuple[Array, Array]:
        def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            v = state[1] - 0.01 * jax.grad(energy)(state[0])
            return state[0] + 0.01 * v, v

        return lax.fori_loop(0, 4, step, (x, v))

    bodies = Shape((1024, 3), "float32")
    return Case(advance, (bodies, bodies), {"x": 4, "y": 2}, (P(("x", "y")),) * 2, P(("x", "y")))
