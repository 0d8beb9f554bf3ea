"""Loops and branches around bodies that are already functions of arrays or of shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from shardprop.hardware.backend import CPU
from shardprop.rules.reductions import extreme_over
from shardprop.rules.shard import Shard
from shardprop.schedule.build import Program, Task, lockstep_axes
from shardprop.sharding.layout import Sizes

Body = Callable[..., list[Any]]

_MOST_UNROLLED = 128  # tasks; in a longer step the copy is not worth compiling twice


def _scan(
    task: Task, bodies: Sequence[Body], operands: list[Any], manual: Sizes | None
) -> list[Any]:
    params = task.op.params
    fixed, carried = params["consts"], params["carries"]

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = bodies[0](*operands[:fixed], *carry, *slices)
        return results[:carried], results[carried:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    if params["unroll"] == 1 and _is_stencil(task.bodies[0], slice(fixed, fixed + carried)):
        options["unroll"] = 2  # the steps write to each other's buffers, where one would copy
    carry, stacks = lax.scan(
        step, operands[fixed : fixed + carried], operands[fixed + carried :], **options
    )
    return carry + stacks


def _is_stencil(body: Program, carries: slice) -> bool:
    """Whether a short loop reads its neighbours' state, which it then cannot update in place."""
    state = set(body.params[carries])
    return sum(1 for _ in body.walk()) <= _MOST_UNROLLED and any(
        task.op.name == "join" and task.strategy and task.strategy.effort.sends
        for task in body.tasks
        if not state.isdisjoint(task.inputs)
    )


def _while(
    task: Task, bodies: Sequence[Body], operands: list[Any], manual: Sizes | None
) -> list[Any]:
    consts, first = operands[: task.op.params["consts"]], operands[task.op.params["consts"] :]
    (copy,), (use,) = task.bodies[0].results, task.op.blocks[0].results

    def test(carry: list[Any]) -> Any:
        (going,) = bodies[0](*consts, *carry)
        if not copy.value.shape:
            return going
        if manual is None:
            return going[tuple(map(slice, copy.value.shape))].any()
        shard = Shard(use.op, [copy.layout], {}, manual, CPU)
        for dim in range(going.ndim):
            going = shard.fill(going, 0, dim, False)
        axes = lockstep_axes(task)
        return extreme_over("max", jnp.any(going), axes) if axes else jnp.any(going)

    return lax.while_loop(test, lambda carry: bodies[1](*consts, *carry), first)


def _cond(
    task: Task, bodies: Sequence[Body], operands: list[Any], manual: Sizes | None
) -> list[Any]:
    return lax.switch(operands[0], bodies, *operands[1:])


# Each takes the mesh's sizes if it runs inside a manual region.
REGIONS = {"scan": _scan, "while": _while, "cond": _cond}
