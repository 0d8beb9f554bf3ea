"""Operations on each element alone, and those that only hold a value."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from shardprop.ir.constants import scale_of
from shardprop.ir.graph import Op, Role
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Label, Rule, Terms, Work, label, linear


def aligned(op: Op, traits: Factor | None = None) -> dict[Label, Factor]:
    """A factor for each dimension of the result, which scalars and stretched operands lack."""
    shape = op.outputs[0].shape
    dims = [[d if n == shape[d] else None for d, n in enumerate(v.shape)] for v in op.tensors]
    return label(dims, traits and dict.fromkeys(range(len(shape)), traits))


@rule("""
    abs and atan2 atan2pi ceil clamp clz eq eq_to floor fma fmuladd ge gt integer_pow is_finite le
    le_to lt lt_to max min mulhi ne nextafter not one_minus_square or polynomial population_count
    reduce_precision rem round shift_left shift_right_arithmetic shift_right_logical sign square xor
    layout_constraint random_clone xla_metadata_value
""")
def _cheap(op: Op) -> Rule:
    """Every dimension."""
    return Rule(aligned(op), work=Work.FUSED)


@rule("""
    acos acosh acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e cbrt cos cosh cospi
    digamma erf erf_inv erfc exp exp2 exp2m1 expm1 lgamma log log1p log2 log2p1 logistic pow rsqrt
    sin sinh sinpi sqrt tan tanh tanpi threefry2x32 threefry4x32 philox2x32 philox4x32
""")
def _costly(op: Op) -> Rule:
    """Every dimension."""
    return Rule(aligned(op), work=Work.FUSED, effort=2)


@rule("igamma igamma_grad_a igammac polygamma random_gamma_grad regularized_incomplete_beta zeta")
def _iterative(op: Op) -> Rule:
    """Every dimension."""
    ones = tuple((i, 1) for i in range(len(op.inputs)))  # so that the padding converges at once
    return Rule(aligned(op, Factor(fill=ones)), effort=20)


@rule("add add_any sub neg conj real imag complex")
def _additive(op: Op) -> Rule:
    """Every dimension. Partial sums pass through."""
    terms = {"neg": Terms.SCALED, "conj": Terms.SCALED}.get(op.name, Terms.ADDED)
    if op.name in ("real", "imag", "complex"):
        terms = Terms.MOVED
    return Rule(aligned(op) | linear(op, range(len(op.inputs)), terms), work=Work.FUSED)


@rule("mul div")
def _scaling(op: Op) -> Rule:
    """Every dimension. Partial sums pass through scaling by a finite constant."""
    # A run-time factor may be infinite, and a device whose share is zero would make it NaN.
    x, y, result = op.tensors
    factors = aligned(op)
    divides = op.name == "div"
    if x.dtype == y.dtype == result.dtype and (not divides or jnp.issubdtype(x.dtype, np.inexact)):
        if scale := scale_of(y, inverted=divides):
            factors |= linear(op, [0], Terms.SCALED, scale)
        elif not divides and (scale := scale_of(x)):
            factors |= linear(op, [1], Terms.SCALED, scale)
    return Rule(factors, work=Work.FUSED)


@rule("select_n")
def _select(op: Op) -> Rule:
    """Every dimension. Partial sums pass through the cases."""
    return Rule(aligned(op) | linear(op, range(1, len(op.inputs))), work=Work.FUSED)


@rule("convert_element_type")
def _convert(op: Op) -> Rule:
    """Every dimension. Partial sums pass through a cast to a wider float."""
    old, new = (value.dtype for value in op.tensors)
    floats = jnp.issubdtype(old, np.inexact) and jnp.issubdtype(new, np.inexact)
    widens = old == new or (floats and old.itemsize < new.itemsize)
    return Rule(aligned(op) | (linear(op, [0]) if widens else {}), work=Work.FUSED)


@rule("bitcast_convert_type random_wrap random_unwrap")
def _reinterpret(op: Op) -> Rule:
    """Every dimension but the one that holds an element's words."""
    rank = min(len(value.shape) for value in op.tensors)
    return Rule(label([range(rank)] * 2), work=Work.VIEW)


def _same(shard: Shard, x: Any) -> Any:
    return x


@rule("constraint")
def _constraint(op: Op) -> Rule:
    """As the constraint says; its unconstrained dimensions are the planner's. Partial sums pass
    through."""
    sums = {} if op.pins[0].layout.partial else linear(op, [0])
    return Rule(aligned(op, Factor(ordered=True)) | sums, _same, work=Work.VIEW)


@rule("port")
def _port(op: Op) -> Rule:
    """Every dimension but the one that a scan steps along. Partial sums pass through."""
    tensors, role = op.tensors, op.role
    rank = min(len(value.shape) for value in tensors)
    dims = [[None] * (len(v.shape) - rank) + list(range(rank)) for v in tensors]
    if any(value.size == 0 or not value.itemsize for value in tensors):
        return Rule(work=Work.VIEW)
    if role is Role.PREDICATE:
        return Rule(
            label(dims, dict.fromkeys(range(rank), Factor(fill=((0, False),)))), work=Work.VIEW
        )
    if role in (Role.ENTER, Role.EXIT):  # a block must be cut evenly, to be part of the whole
        sizes = enumerate(zip(*(value.shape for value in tensors)))
        blocks = {d: Factor(divides=min(a, b), ordered=True) for d, (a, b) in sizes if a != b}
        sums = linear(op, [0]) if op.params.get("passes_sums") else {}
        return Rule(label(dims, blocks) | sums, work=Work.VIEW)
    sums = {} if role is Role.BOUNDARY else linear(op, range(len(op.inputs)))
    return Rule(label(dims) | sums, work=Work.VIEW)
