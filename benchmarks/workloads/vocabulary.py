"""A GPT whose vocabulary does not divide, and the same one padded and masked by hand."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import shardprop as sp
from benchmarks.workloads import models
from benchmarks.workloads.case import Case


def gpt(vocab: int, width: int, batch: int, seq: int, padded_to: int | None = None) -> Case:
    tx = optax.adamw(1e-3)

    def loss_fn(params: Any, data: Any) -> Array:
        x = params["embed"][data["inputs"]] + params["pos_embed"]
        for p in params["layers"]:
            x += models.gpt_attention(p, x, heads=4)
            x += models.dense(
                p["down"], jax.nn.gelu(models.dense(p["up"], models.layer_norm(p["ln2"], x)))
            )
        logits = models.layer_norm(params["ln"], x) @ params["embed"].T
        if padded_to:
            logits = jnp.where(jnp.arange(padded_to) < vocab, logits, -jnp.inf)
        return models.cross_entropy(logits, data["targets"])

    def make_args() -> tuple[Any, Any]:
        params = models.gpt_params(1, width, padded_to or vocab, seq)
        return models.new_state(params, tx), models.text_batch((batch, seq), vocab)

    step = models.train_step(loss_fn, tx)
    return models.train_case(step, make_args, {"x": 8}, {"/embed$": P("x")}, P("x"), vocab)


def store(state: Any, specs: Any, mesh: Mesh) -> Any:
    """The state with its sharded leaves as `DistTensor`s. Shapes alone give ones with no data."""

    def one(leaf: Any, spec: P) -> Any:
        data = None if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
        return (
            sp.DistTensor(data, sp.TensorSpec(leaf.shape, mesh, spec, dtype=leaf.dtype))
            if spec
            else leaf
        )

    return jax.tree.map(one, state, specs)
