"""Decoders that no layout alone can spread, at their real size and written for one device: one with
dropless experts, and one for a single very long sequence. Both use cuDNN's attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from benchmarks.workloads import models
from benchmarks.workloads.models import Tree


@dataclass(frozen=True)
class Decoder:
    """With `experts`, each token goes to two of them."""

    batch: int
    seq: int
    vocab: int
    experts: int = 0
    layers: int = 32
    width: int = 4096
    heads: int = 32
    kv_heads: int = 8
    ffn: int = 14336

    def training(self) -> tuple[Callable[..., Any], tuple[Tree, Tree]]:
        """A step with Adam, and the shapes of its arguments."""
        tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

        def arguments() -> tuple[Tree, Tree]:
            text = models.text_batch((self.batch, self.seq), self.vocab)
            return models.new_state(self._params(), tx), text

        return models.train_step(self._loss, tx), jax.eval_shape(arguments)

    def flops(self) -> tuple[float, float]:
        """What a step cannot do without: in products, and in attention under its causal mask."""
        tokens, kv_width = self.batch * self.seq, self.width * self.kv_heads // self.heads
        layer = 2 * self.width + 2 * kv_width + 3 * self.ffn * (2 if self.experts else 1)
        products = 6 * tokens * self.width * (self.layers * layer + self.vocab)
        return products, 7 * self.layers * tokens * self.seq * self.width

    def _params(self) -> Tree:
        kv_width = self.width * self.kv_heads // self.heads
        params = models.llama_params(self.layers, self.width, kv_width, self.ffn, self.vocab, True)
        if self.experts:
            layers = params["layers"]
            layers["router"] = jnp.zeros((self.layers, self.width, self.experts))
            for name in "gate", "up", "down":
                layers[name] = jnp.repeat(layers[name][:, None], self.experts, 1)
        return params

    def _loss(self, params: Tree, text: Tree) -> Array:
        params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
        x, _ = lax.scan(self._layer, params["embed"][text["inputs"]], params["layers"])
        logits = models.rms_norm(x, params["scale"]) @ params["head"]
        return models.cross_entropy(logits.astype(jnp.float32), text["targets"])

    def _layer(self, x: Array, p: Tree) -> tuple[Array, None]:
        qkv = models.llama_qkv(p, x, jnp.arange(self.seq)[None], self.width // self.heads)
        mixed = jax.nn.dot_product_attention(*qkv, is_causal=True, implementation="cudnn")
        x += mixed.reshape(x.shape) @ p["wo"]
        h = models.rms_norm(x, p["mlp_scale"])
        if self.experts:
            return x + dropless(p, h.reshape(-1, self.width)).reshape(x.shape), None
        return x + (jax.nn.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"], None


def dropless(p: Tree, x: Array, chosen: int = 2) -> Array:
    scores, picked = lax.top_k(x @ p["router"], chosen)
    order, sizes = jnp.argsort(picked.ravel()), jnp.bincount(picked.ravel(), length=len(p["up"]))
    rows = x[order // chosen]
    hidden = jax.nn.silu(lax.ragged_dot(rows, p["gate"], sizes)) * lax.ragged_dot(
        rows, p["up"], sizes
    )
    out = lax.ragged_dot(hidden, p["down"], sizes)[jnp.argsort(order)]
    return (out.reshape(len(x), chosen, -1) * jax.nn.softmax(scores)[..., None]).sum(1)
