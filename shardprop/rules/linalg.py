"""Factorisations, solves and Fourier transforms, each independent along its batch dimensions."""

from __future__ import annotations

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from shardprop.ir.graph import Op
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Label, Place, Rule, label

# However small a matrix is, a routine takes as long on it as moving so many bytes would. Measured
# on 2 x 2 matrices on one core (260 ns and 70 ns), for the `cpu` preset's quarter of a core a
# device.
_LEAST_TO_FACTORISE = 10_000
_LEAST_TO_SOLVE = 2_800


def _effort(op: Op, passes: float, least_bytes: int) -> float:
    matrices = math.prod(op.outputs[0].shape[: len(op.inputs[0].shape) - 2])
    return max(passes, least_bytes * matrices / sum(v.bytes for v in op.tensors))


def _batch(op: Op, core_rank: int) -> dict[Label, Factor]:
    batch = range(len(op.inputs[0].shape) - core_rank)
    # Iterative routines may be slow to give up on arbitrary padding.
    zeros = Factor(fill=tuple((i, 0) for i in range(len(op.inputs))))
    return label([batch] * len(op.tensors), dict.fromkeys(batch, zeros))


@rule("""
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur
    svd symmetric_product tridiagonal
""")
def _factorisation(op: Op) -> Rule:
    """Batch dimensions."""
    effort = _effort(op, min(op.inputs[0].shape[-2:]), _LEAST_TO_FACTORISE)
    return Rule(_batch(op, 2), effort=effort)


@rule("lu_pivots_to_permutation")
def _pivots(op: Op) -> Rule:
    """Batch dimensions."""
    return Rule(_batch(op, 1))


@rule("triangular_solve tridiagonal_solve")
def _solve(op: Op) -> Rule:
    """Batch dimensions, and the right-hand sides."""
    last, triangular = len(op.inputs), op.name == "triangular_solve"
    sides = len(op.outputs[0].shape) - (1 if op.params.get("left_side", True) else 2)
    factors = _batch(op, 2 if triangular else 1)
    factors["sides"] = Factor((Place(last - 1, sides), Place(last, sides)))
    passes = max(op.inputs[0].shape[-1] / 8, 2)
    return Rule(factors, effort=_effort(op, passes, _LEAST_TO_SOLVE) if triangular else 4)


@rule("fft")
def _fft(op: Op) -> Rule:
    """Every dimension but the one being transformed, which takes turns with the others."""
    batch, (length,) = range(len(op.inputs[0].shape) - 1), op.params["fft_lengths"]

    def local(shard: Shard, x: Array) -> Array:
        # JAX 0.10 can give a dimension of size 1 a memory order that its CPU FFT then refuses.
        if length == 1:  # a single point is its own transform
            dtype = op.outputs[0].dtype
            return x.astype(dtype) if jnp.issubdtype(dtype, np.complexfloating) else x.real
        rows = [size for size in x.shape[:-1] if size > 1]
        return shard.bind(x.reshape(*rows, -1)).reshape(shard.shapes[1])

    return Rule(label([batch, batch]), local, effort=1 + math.log2(length) / 4)
