"""Llama 3 train steps at their real size, to compile for H100 clusters and never to run.

`by_hand` is what production code does: the same model with its activations constrained on
both sides of every norm, and its logits too.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.workloads import models
from benchmarks.workloads.case import Case, case

LLAMA_8B = {"layers": 32, "width": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336}
LLAMA_70B = {"layers": 80, "width": 8192, "heads": 64, "kv_heads": 8, "ffn": 28672}


def llama(**sizes: Any) -> Case:
    build = partial(models.llama, vocab=128256, dtype=jnp.bfloat16, **sizes)
    norm, loss = models.rms_norm, models.cross_entropy

    def by_hand(mesh: Mesh) -> Callable[..., Any]:
        def pin(x: Array, last: str | None = None) -> Array:
            return lax.with_sharding_constraint(x, NamedSharding(mesh, P("data", None, last)))

        vocabulary = "model" if "model" in mesh.shape else None
        return patch.multiple(
            models,
            rms_norm=lambda x, scale: pin(norm(pin(x), scale)),
            cross_entropy=lambda logits, labels: loss(pin(logits, vocabulary), labels),
        )(build().fn)

    return replace(build(), by_hand=by_hand)


@case
def llama_8b_on_8() -> Case:
    return llama(**LLAMA_8B, batch=8, seq=4096, mesh={"data": 4, "model": 2})


@case
def llama_8b_on_64() -> Case:
    return llama(**LLAMA_8B, batch=64, seq=4096, mesh={"data": 8, "model": 8})


@case
def llama_8b_fsdp_64() -> Case:
    return llama(**LLAMA_8B, batch=64, seq=4096, mesh={"data": 64})


@case
def llama_70b_on_256() -> Case:
    return llama(**LLAMA_70B, batch=256, seq=4096, mesh={"data": 32, "model": 8})


@case
def llama_70b_small_batch() -> Case:
    return llama(**LLAMA_70B, batch=64, seq=4096, mesh={"data": 32, "model": 8})
