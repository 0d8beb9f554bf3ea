"""Factorisations and solves. Each is independent along its batch dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from shardprop.ir.graph import Op
from shardprop.rules import tall, triangular
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.tall import ROWS
from shardprop.rules.triangular import Cholesky
from shardprop.rules.vocabulary import Factor, Label, Place, Rule, label

# However small a matrix is, a routine takes as long on it as moving so many bytes would. Measured
# on 2 x 2 matrices on one core (260 ns and 70 ns), for the `cpu` preset's quarter of a core a
# device.
_LEAST_TO_FACTORISE = 10_000
_LEAST_TO_SOLVE = 2_800


# Routines work on panels of about so many columns, and the rest is matrix products. A guess, as is
# the number of columns whose products take as long as one pass over the matrix.
_PANEL = 64
_COLUMNS_A_PASS = 512
_LIGHTER = 8  # a guess: so many times less is a triangular panel's work than a reflected one's


def _effort(op: Op, passes: float, least_bytes: int) -> float:
    matrices = math.prod(op.outputs[0].shape[: len(op.inputs[0].shape) - 2])
    return max(passes, least_bytes * matrices / sum(v.bytes for v in op.tensors))


def _passes(columns: int) -> float:
    return min(columns, _PANEL + columns / _COLUMNS_A_PASS)


def _all_bytes(shard: Shard) -> int:
    return sum(map(shard.bytes, range(len(shard.shapes))))


def _or_by_rows(whole: Rule, rows: Factor | None, **algorithm: Callable[..., Any]) -> Rule:
    """A rule with one more factor. Where that is sharded, the `algorithm`'s fields apply."""
    if rows is None:
        return whole
    usual: dict[str, Callable[..., Any]] = {
        "local": Shard.bind,
        "sends": lambda shard: [],
        "flops": lambda shard: 0,
        "scratch": lambda shard: 0,
        "traffic": lambda shard: whole.effort * _all_bytes(shard),
    }

    def either(name: str, shard: Shard, *operands: Any) -> Any:
        return (algorithm if shard.axes(ROWS) else usual)[name](shard, *operands)

    fields: dict[str, Any] = {name: partial(either, name) for name in algorithm}
    return replace(whole, factors={**whole.factors, ROWS: rows}, **fields)


def _batch(op: Op, core_rank: int) -> dict[Label, Factor]:
    batch = range(len(op.inputs[0].shape) - core_rank)
    # Iterative routines may be slow to give up on arbitrary padding.
    zeros = Factor(fill=tuple((i, 0) for i in range(len(op.inputs))))
    return label([batch] * len(op.tensors), dict.fromkeys(batch, zeros))


@rule("""
    cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr schur
    symmetric_product tridiagonal
""")
def _factorisation(op: Op) -> Rule:
    """Batch dimensions."""
    effort = _effort(op, _passes(min(op.inputs[0].shape[-2:])), _LEAST_TO_FACTORISE)
    return Rule(_batch(op, 2), effort=effort)


@rule("qr svd")
def _tall(op: Op) -> Rule:
    """Batch dimensions, and the rows of a tall matrix by TSQR, unless `full_matrices`. For `svd`,
    only with no vectors, or in `lstsq` and `pinv`."""
    whole = _factorisation(op)
    return _or_by_rows(
        whole,
        tall.rows_factor(op),
        local=tall.decompose,
        sends=tall.sends,
        scratch=lambda shard: 2 * (shard.bytes(0) + tall.stack_bytes(shard)),
        traffic=lambda shard: whole.effort * (_all_bytes(shard) + 2 * tall.stack_bytes(shard)),
    )


@rule("cholesky")
def _cholesky(op: Op) -> Rule:
    """Batch dimensions, and the rows, a panel at a time."""
    size = op.inputs[0].shape[-1]
    passes = min(size, _PANEL) / _LIGHTER + size / _COLUMNS_A_PASS
    whole = Rule(_batch(op, 2), effort=_effort(op, max(passes, 2), _LEAST_TO_FACTORISE))
    return _or_by_rows(
        whole,
        triangular.cholesky_factor(op),
        local=lambda shard, a: Cholesky(shard).factor(a),
        sends=lambda shard: Cholesky(shard).sends(),
        flops=lambda shard: Cholesky(shard).flops(),
        scratch=lambda shard: 4 * shard.bytes(0),
        traffic=lambda shard: whole.effort * (_all_bytes(shard) + Cholesky(shard).block_bytes()),
    )


@rule("lu_pivots_to_permutation")
def _pivots(op: Op) -> Rule:
    """Batch dimensions."""
    return Rule(_batch(op, 1))


def _sides(op: Op, core_rank: int) -> dict[Label, Factor]:
    last = len(op.inputs)
    sides = len(op.outputs[0].shape) - (1 if op.params.get("left_side", True) else 2)
    return _batch(op, core_rank) | {"sides": Factor((Place(last - 1, sides), Place(last, sides)))}


@rule("tridiagonal_solve")
def _tridiagonal_solve(op: Op) -> Rule:
    """Batch dimensions, and the right-hand sides."""
    return Rule(_sides(op, 1), effort=4)


@rule("triangular_solve")
def _triangular_solve(op: Op) -> Rule:
    """Batch dimensions, the right-hand sides, and the equations, on each device in turn."""
    size, (*_, rows, columns) = op.inputs[0].shape[-1], op.inputs[1].shape
    sides = columns if op.params["left_side"] else rows
    effort = _effort(op, max(_passes(min(size, sides) // _LIGHTER), 2), _LEAST_TO_SOLVE)

    def traffic(shard: Shard) -> float:
        """Each turn waits for one device's diagonal block, and passes over all its sides."""
        return effort * (shard.bytes(0) + 2 * shard.bytes(1)) + 4 * shard.count(ROWS) * shard.bytes(
            1
        )

    return _or_by_rows(
        Rule(_sides(op, 2), effort=effort),
        triangular.solve_factor(op),
        local=triangular.substitute,
        sends=triangular.solve_sends,
        flops=triangular.solve_flops,
        scratch=lambda shard: 2 * shard.bytes(1),
        traffic=traffic,
    )
