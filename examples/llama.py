"""A Llama 3 train step at its real size, in plain JAX, to plan from its shapes alone."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

Tree = Any
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
HEAD, KV_HEADS, VOCABULARY = 128, 8, 128256


class Size(NamedTuple):
    layers: int
    width: int
    ffn: int


SIZES = {"8b": Size(32, 4096, 14336), "70b": Size(80, 8192, 28672)}


def state_shapes(size: Size) -> Tree:
    layers, width, ffn = size
    layer = {
        **dict.fromkeys(("attention_scale", "mlp_scale"), (width,)),
        **dict.fromkeys(("wq", "wo"), (width, width)),
        **dict.fromkeys(("wk", "wv"), (width, KV_HEADS * HEAD)),
        **dict.fromkeys(("gate", "up"), (width, ffn)),
        "down": (ffn, width),
    }

    def init() -> Tree:
        params = {"embed": jnp.zeros((VOCABULARY, width)), "head": jnp.zeros((width, VOCABULARY))}
        params["layers"] = {name: jnp.zeros((layers, *shape)) for name, shape in layer.items()}
        return {"params": params, "opt": OPTIMIZER.init(params)}

    return jax.eval_shape(init)


def normalise(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype)


def rotate(x: Array) -> Array:
    angles = jnp.arange(x.shape[1])[:, None, None] * 5e5 ** (-2 * jnp.arange(HEAD // 2) / HEAD)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


@jax.checkpoint
def block(x: Array, p: Tree) -> tuple[Array, None]:
    p = jax.tree.map(lambda w: w.astype(x.dtype), p)
    h = normalise(x) * p["attention_scale"]
    q, k, v = ((h @ p[name]).reshape(*x.shape[:2], -1, HEAD) for name in ("wq", "wk", "wv"))
    mixed = jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
    x += mixed.reshape(x.shape) @ p["wo"]
    h = normalise(x) * p["mlp_scale"]
    gated = jax.nn.silu(h @ p["gate"]) * (h @ p["up"])
    return x + gated @ p["down"], None


def loss_fn(params: Tree, tokens: Array) -> Array:
    x = params["embed"].astype(jnp.bfloat16)[tokens[:, :-1]]
    x, _ = lax.scan(block, x, params["layers"])
    logits = (normalise(x) @ params["head"].astype(x.dtype)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train_step(state: Tree, tokens: Array) -> tuple[Tree, Array]:
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], tokens)
    updates, opt = OPTIMIZER.update(grads, state["opt"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss
