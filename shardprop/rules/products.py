"""Matrix products and convolutions."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.halos import Halos, Reach
from shardprop.rules.matrices import as_matrices, features_last
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Label, Place, Rule, label, summed
from shardprop.rules.windows import Window


def _dot_labels(op: Op, numbers: Any) -> list[list[Any]]:
    """Batch dimensions are ("b", i), contracted ones ("k", i), and free ones (operand, dim)."""
    dims = []
    for side in 0, 1:
        named = {d: (kind, i) for kind, n in zip("kb", numbers) for i, d in enumerate(n[side])}
        dims.append([named.get(d, (side, d)) for d in range(len(op.inputs[side].shape))])
    free = [name for name in dims[0] + dims[1] if name[0] in (0, 1)]
    return [*dims, [("b", i) for i in range(len(numbers[1][0]))] + free]


@rule("dot_general")
def _dot(op: Op) -> Rule:
    """Every dimension: a contracted one leaves a partial sum."""
    numbers = op.params["dimension_numbers"]
    contracted = numbers[0][0]

    def flops(shard: Shard) -> float:
        return 2 * math.prod(shard.shapes[2]) * math.prod(shard.shapes[0][d] for d in contracted)

    traits: dict[Label, Factor | None] = {
        ("k", i): summed(op, [0, 1]) for i in range(len(contracted))
    }
    return Rule(
        label(_dot_labels(op, numbers), traits), as_matrices, flops=flops if contracted else None
    )


@rule("ragged_dot_general")
def _ragged_dot(op: Op) -> Rule:
    """Every dimension: rows keep their groups, and sharded groups each take their own rows."""
    numbers = op.params["ragged_dot_dimension_numbers"]
    (ragged,), contracted = numbers.lhs_ragged_dimensions, numbers.dot_dimension_numbers[0][0]
    lhs, rhs, out = _dot_labels(op, numbers.dot_dimension_numbers)
    rows, groups = lhs[ragged], op.inputs[2].shape[-1]
    traits: dict[Label, Factor | None] = {
        ("k", i): summed(op, [0, 1]) for i in range(len(contracted))
    }
    if numbers.rhs_group_dimensions:
        group = rhs[numbers.rhs_group_dimensions[0]]
        out.remove(group)
        traits |= {rows: Factor(ordered=True), group: summed(op, divides=groups, ordered=True)}
    elif ragged in contracted:
        out.insert(0, group := "group")
        traits |= {
            rows: summed(op, [0, 1], ordered=True),
            group: Factor(divides=groups, ordered=True),
        }
    else:
        traits[rows], group = None, None
    if len(op.inputs[2].shape) > 1 or op.params["group_offset"] is not None:
        traits |= dict.fromkeys([*lhs, group])

    def local(shard: Shard, x: Array, y: Array, sizes: Array) -> Array:
        if not shard.axes(rows, group):
            return shard.bind(x, y, sizes)
        ends = jnp.cumulative_sum(sizes, include_initial=True) - shard.start(0, ragged)
        ends = jnp.clip(ends, 0, x.shape[ragged]).astype(sizes.dtype)
        if not shard.axes(group):
            return shard.bind(x, y, jnp.diff(ends))
        count = groups // shard.count(group)
        ends = arrays.take(ends, lax.axis_index(shard.axes(group)) * count, count + 1, 0)
        x = jnp.roll(x, -ends[0], ragged)  # the product starts its first group at row 0
        if rows in rhs:
            return shard.bind(x, jnp.roll(y, -ends[0], rhs.index(rows)), jnp.diff(ends))
        dim = out.index(rows)
        result = jnp.roll(shard.bind(x, y, jnp.diff(ends)), ends[0], dim)
        at = lax.broadcasted_iota(ends.dtype, result.shape, dim)
        return arrays.keep((at >= ends[0]) & (at < ends[-1]), result, 0)

    def flops(shard: Shard) -> float:
        """Without a kernel, XLA multiplies every row with every group. With one, each row meets
        its own, and sharded groups are taken to have their even share of the rows."""
        extents = dict(zip(lhs + rhs + out, shard.shapes[0] + shard.shapes[1] + shard.shapes[3]))
        dense = 2 * math.prod(extents.values())
        return dense if shard.backend.expands_ragged_dots or group is None else dense / groups

    def scratch(shard: Shard) -> int:
        masked = shard.bytes(0) + (shard.bytes(1) if rows in rhs else 0)
        return groups // shard.count(group) * masked if shard.backend.expands_ragged_dots else 0

    return Rule(label([lhs, rhs, (), out], traits), local, flops=flops, scratch=scratch)


@rule("conv_general_dilated")
def _convolution(op: Op) -> Rule:
    """Batch, features and groups; space with a halo, or as a partial sum over the kernel."""
    params = op.params
    lhs, rhs, out = params["dimension_numbers"]
    kernel, result = op.inputs[1].shape, op.outputs[0].shape
    grouping = "batch_group_count" if params["batch_group_count"] > 1 else "feature_group_count"
    batch, features = Place(0, lhs[0]), Place(0, lhs[1])
    outputs = Place(1, rhs[0]), Place(2, out[1])
    factors: dict[Label, Factor] = {}
    if params["batch_group_count"] == 1:
        factors["batch"] = Factor((batch, Place(2, out[0])))
    if params["feature_group_count"] == 1 and (trait := summed(op, [0, 1])):
        factors["in"] = trait._replace(places=(features, Place(1, rhs[1])))
    if params[grouping] > 1:
        grouped = batch if params["batch_group_count"] > 1 else features
        factors["group"] = Factor((grouped, *outputs), divides=params[grouping], ordered=True)
    else:
        factors["out"] = Factor(outputs)
    spreads = params["rhs_dilation"]
    sizes = [(kernel[d] - 1) * spread + 1 for d, spread in zip(rhs[2:], spreads)]
    padding = map(tuple, params["padding"])
    windows = list(map(Window, sizes, params["window_strides"], padding, params["lhs_dilation"]))

    def kernel_reach(i: int, parts: int) -> Reach:
        """A weight gradient's kernel is an image, and each shard slides its own part."""
        window, taps = windows[i], kernel[rhs[2 + i]] // parts
        length = (result[out[2 + i]] - 1) * window.stride + (taps - 1) * spreads[i] + 1
        return Reach(lhs[2 + i], -window.padding[0], taps * spreads[i], length, window.dilation)

    for i, (window, x, k, y) in enumerate(zip(windows, lhs[2:], rhs[2:], out[2:])):
        if kernel[k] <= result[y]:
            factors[i] = window.trait(result[y])._replace(places=(Place(0, x), Place(2, y)))
        elif trait := summed(op, divides=kernel[k], exchanges=True):
            fits = lambda parts, i=i: kernel_reach(i, parts).is_uniform  # noqa: E731
            factors[i] = trait._replace(places=(Place(0, x), Place(1, k)), fits=fits)

    def halos(shard: Shard) -> Halos:
        reaches = [
            kernel_reach(i, shard.count(i))
            if factors[i].partial
            else window.reach(lhs[2 + i], shard.shapes[2][out[2 + i]])
            for i, window in enumerate(windows)
            if shard.axes(i) and factors[i].exchanges
        ]
        return Halos(shard, 0, reaches)

    def local(shard: Shard, x: Array, y: Array) -> Array:
        wide = halos(shard)
        ends = {reach.dim: reach.padding for reach in wide.reaches}
        padding = tuple(ends.get(d, window.padding) for d, window in zip(lhs[2:], windows))
        groups = {grouping: params[grouping] // shard.count("group")}
        return features_last(shard, wide.fetch(x, 0), y, padding=padding, **groups)

    def flops(shard: Shard) -> float:
        return 2 * math.prod(shard.shapes[2]) * math.prod(shard.shapes[1]) / shard.shapes[1][rhs[0]]

    return Rule(factors, local, lambda shard: halos(shard).sends(), flops, convolves=True)
