"""A small byte-level GPT in plain JAX, and text to train it on. Nothing here mentions sharding."""

import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

Tree = Any
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))


class Config(NamedTuple):
    layers: int = 2
    width: int = 128
    heads: int = 4
    length: int = 64
    vocabulary: int = 256


def init(config: Config) -> Tree:
    keys, width = iter(jax.random.split(jax.random.key(0), 2 + 4 * config.layers)), config.width

    def weight(rows: int, columns: int) -> Array:
        return 0.02 * jax.random.normal(next(keys), (rows, columns))

    def layer() -> Tree:
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        return {name: weight(m * width, n * width) for name, (m, n) in sizes.items()}

    params = {
        "embed": weight(config.vocabulary, width),
        "position": weight(config.length, width),
        "layers": [layer() for _ in range(config.layers)],
    }
    return {"params": params, "opt": OPTIMIZER.init(params)}


def attention(p: Tree, x: Array, heads: int) -> Array:
    qkv = jax.nn.standardize(x) @ p["qkv"]
    q, k, v = (part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(qkv, 3, -1))
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    return mixed.reshape(x.shape) @ p["out"]


def mlp(p: Tree, x: Array) -> Array:
    hidden = jax.nn.gelu(jax.nn.standardize(x) @ p["up"])
    return hidden @ p["down"]


def loss_fn(params: Tree, tokens: Array, config: Config) -> Array:
    x = params["embed"][tokens[:, :-1]] + params["position"]
    for p in params["layers"]:
        x += attention(p, x, config.heads)
        x += mlp(p, x)
    logits = jax.nn.standardize(x) @ params["embed"].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def train_step(state: Tree, tokens: Array, config: Config) -> tuple[Tree, Array]:
    loss, grads = jax.value_and_grad(loss_fn)(state["params"], tokens, config)
    updates, opt = OPTIMIZER.update(grads, state["opt"], state["params"])
    return {"params": optax.apply_updates(state["params"], updates), "opt": opt}, loss


def read_text() -> np.ndarray:
    """The bytes of some of Python's own library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:60]
    return np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)


def read_rows(text: np.ndarray, step: int, rows: range, config: Config) -> np.ndarray:
    """Some rows of a step's batch. Each depends only on the step and on its own number."""
    size = config.length + 1
    starts = (np.random.default_rng([step, row]).integers(len(text) - size) for row in rows)
    return np.stack([text[start : start + size] for start in starts]).astype(np.int32)
