"""Pooling, strided slices, interior padding and reversal: windows that slide along dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from shardprop import compat
from shardprop.hardware.cluster import Send
from shardprop.ir.constants import scalar_bits
from shardprop.ir.graph import Op
from shardprop.resharding import arrays
from shardprop.rules.halos import Halos, Reach
from shardprop.rules.reductions import identity
from shardprop.rules.registry import rule
from shardprop.rules.shard import Shard
from shardprop.rules.vocabulary import Factor, Label, Rule, Work, label, linear

_MONOIDS = {"add": "sum", "mul": "prod", "max": "max", "min": "min", "and": "and", "or": "or"}


class Window(NamedTuple):
    """How results along one dimension slide over the operand, dilated and padded."""

    size: int = 1
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1

    def reach(self, dim: int, count: int) -> Reach:
        return Reach.of_windows(dim, count, self.size, self.stride, self.padding[0], self.dilation)

    def trait(self, results: int) -> Factor:
        if self == Window():
            return Factor()
        return Factor(exchanges=True, fits=lambda n: self.reach(0, -(-results // n)).is_uniform)


def _factors(op: Op, windows: Sequence[Window]) -> dict[Label, Factor]:
    dims = [range(len(value.shape)) for value in op.tensors]
    return label(dims, {d: w.trait(op.outputs[0].shape[d]) for d, w in enumerate(windows)})


def _reaches(windows: Sequence[Window], shard: Shard) -> list[Reach]:
    sharded = [(d, w) for d, w in enumerate(windows) if shard.axes(d) and w != Window()]
    return [window.reach(dim, shard.shapes[-1][dim]) for dim, window in sharded]


def _sends(reaches: Callable[[Shard], list[Reach]], shard: Shard) -> list[Send]:
    operands = [i for i, value in enumerate(shard.op.inputs) if value.shape]
    return [send for i in operands for send in Halos(shard, i, reaches(shard)).sends()]


def _padding(windows: Sequence[Window], reaches: Sequence[Reach]) -> tuple[tuple[int, int], ...]:
    local = {reach.dim: reach.padding for reach in reaches}
    return tuple(local.get(dim, window.padding) for dim, window in enumerate(windows))


def _pooling_windows(params: dict[str, Any]) -> list[Window]:
    ones = (1,) * len(params["padding"])
    spreads = zip(params["window_dimensions"], params.get("window_dilation", ones))
    sizes = [(size - 1) * spread + 1 for size, spread in spreads]
    padding = map(tuple, params["padding"])
    return list(
        map(Window, sizes, params["window_strides"], padding, params.get("base_dilation", ones))
    )


def _never_selected(op: Op) -> Any:
    return identity("max" if op.params["select_prim"] is lax.ge_p else "min", op.inputs[1].dtype)


def _starts_neutral(op: Op) -> bool:
    """Whether a general pooling is one known operation, from the value that changes nothing."""
    jaxpr, _ = compat.open_jaxpr(op.params["jaxpr"])
    if len(op.outputs) > 1 or len(jaxpr.eqns) != 1:
        return False
    (eqn,), first = jaxpr.eqns, op.inputs[-1]
    operation = _MONOIDS.get(eqn.primitive.name)
    direct = {*map(id, eqn.invars)} == {*map(id, jaxpr.invars)} and eqn.outvars == jaxpr.outvars
    if not operation or not direct:
        return False
    return scalar_bits(first) == np.asarray(identity(operation, first.dtype)).tobytes()


@rule("reduce_window reduce_window_sum reduce_window_max reduce_window_min select_and_gather_add")
def _pool(op: Op) -> Rule:
    """Every dimension, with a halo along a pooled one. A padded one stays unsharded unless the
    initial value is known to be neutral."""
    windows = _pooling_windows(op.params)
    reaches = partial(_reaches, windows)

    def local(shard: Shard, *operands: Array) -> Any:
        fills: Sequence[Any] = operands[len(op.outputs) :]
        if op.name == "select_and_gather_add":
            fills = 0, _never_selected(op)
        elif op.name != "reduce_window":
            fills = [identity(op.name.removeprefix("reduce_window_"), operands[0].dtype)]
        wide = [Halos(shard, i, reaches(shard)).fetch(operands[i], f) for i, f in enumerate(fills)]
        return shard.bind(*wide, *operands[len(wide) :], padding=_padding(windows, reaches(shard)))

    factors = _factors(op, windows)
    if op.name == "reduce_window" and not _starts_neutral(op):
        # A shard's padding is made of initial values, which a back end may count or skip.
        gaps = [d for d, w in enumerate(windows) if max(w.padding) > 0 or w.dilation > 1]
        factors = {dim: factor for dim, factor in factors.items() if dim not in gaps}
    effort = math.sqrt(math.prod(op.params["window_dimensions"]))
    return Rule(factors, local, partial(_sends, reaches), effort=effort)


@rule("select_and_scatter_add")
def _unpool(op: Op) -> Rule:
    """Every dimension, with a halo along a pooled one."""
    windows, shape = _pooling_windows(op.params), op.outputs[0].shape

    def trait(window: Window, size: int) -> Factor:
        strides = lambda parts: -(-size // parts) % window.stride == 0  # noqa: E731
        return Factor() if window == Window() else Factor(exchanges=True, fits=strides)

    def halos(shard: Shard) -> tuple[Halos, Halos]:
        """Every window that touches the shard: its gradient, and all that it covers."""
        sources, covered = [], []
        for dim, window in enumerate(windows):
            if shard.axes(dim) and window != Window():
                (size, stride, (low, _), _), block = window, shard.shapes[-1][dim]
                first = min((low - size) // stride + 1, low // stride)
                count = -(-(block + low) // stride) - first
                sources.append(Reach(dim, first, block // stride, count))
                length = max((count - 1) * stride + size, block + low - first * stride)
                covered.append(Reach(dim, first * stride - low, block, length))
        return Halos(shard, 0, sources), Halos(shard, 1, covered)

    def local(shard: Shard, source: Array, x: Array) -> Array:
        sources, covered = halos(shard)
        wide = sources.fetch(source, 0), covered.fetch(x, _never_selected(op))
        result = shard.bind(*wide, padding=_padding(windows, covered.reaches))
        for reach in covered.reaches:
            result = arrays.take(result, -reach.first, reach.step, reach.dim)
        return result

    def sends(shard: Shard) -> list[Send]:
        return [send for each in halos(shard) for send in each.sends()]

    traits: dict[Label, Factor | None] = dict(enumerate(map(trait, windows, shape)))
    return Rule(label([range(len(shape))] * 3, traits), local, sends, effort=4)


@rule("slice")
def _strided_slice(op: Op) -> Rule:
    """Every dimension, with a halo along a sliced one. Partial sums pass through."""
    starts, limits, strides = (op.params[k] for k in ("start_indices", "limit_indices", "strides"))
    bounds = zip(starts, limits, strides, op.inputs[0].shape)
    windows = [Window(1, stride, (-start, limit - size)) for start, limit, stride, size in bounds]
    reaches = partial(_reaches, windows)

    def local(shard: Shard, x: Array) -> Array:
        x = Halos(shard, 0, reaches(shard)).fetch(x)
        lows, highs = zip(*_padding(windows, reaches(shard)))
        return lax.slice(x, [-n for n in lows], [n + m for n, m in zip(x.shape, highs)], strides)

    factors = _factors(op, windows) | linear(op, [0])
    return Rule(factors, local, partial(_sends, reaches), work=Work.FUSED)


@rule("pad")
def _interior_pad(op: Op) -> Rule:
    """Every dimension, with a halo along a padded one. Partial sums pass through."""
    windows = [Window(1, 1, (low, high), gap + 1) for low, high, gap in op.params["padding_config"]]
    reaches = partial(_reaches, windows)

    def local(shard: Shard, x: Array, fill: Array) -> Array:
        ends = zip(_padding(windows, reaches(shard)), windows)
        config = tuple((*padding, window.dilation - 1) for padding, window in ends)
        return shard.bind(
            Halos(shard, 0, reaches(shard)).fetch(x, fill), fill, padding_config=config
        )

    factors = _factors(op, windows) | linear(op, [0, 1])
    return Rule(factors, local, partial(_sends, reaches), work=Work.FUSED)


@rule("rev")
def _reverse(op: Op) -> Rule:
    """Every dimension: along a reversed one, shards change places. Partial sums pass through."""
    shape, dims = op.inputs[0].shape, list(op.params["dimensions"])

    def reaches(shard: Shard) -> list[Reach]:
        block = shard.shapes[0]
        return [Reach(d, shape[d] - block[d], -block[d], block[d]) for d in dims if shard.axes(d)]

    def local(shard: Shard, x: Array) -> Array:
        return shard.bind(Halos(shard, 0, reaches(shard)).fetch(x))

    factors = label([range(len(shape))] * 2, dict.fromkeys(dims, Factor(exchanges=True)))
    return Rule(factors | linear(op, [0]), local, partial(_sends, reaches), work=Work.FUSED)
