"""Runs a program's tasks under JAX's tracer, in as few `shard_map` regions as it can."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from shardprop import compat
from shardprop.hardware.backend import Backend
from shardprop.ir.constants import is_zero
from shardprop.ir.graph import Op
from shardprop.lower import control
from shardprop.resharding.run import run_step, run_together
from shardprop.rules.shard import bind
from shardprop.schedule.build import Program, ShardedValue, Task
from shardprop.sharding.layout import Sizes
from shardprop.sharding.storage import store, stored_spec, unstore


class _Values(dict[ShardedValue, Any]):
    def __missing__(self, copy: ShardedValue) -> Any:
        return copy.value.constant


class Emitter:
    """`mesh` must have Auto axes."""

    def __init__(self, mesh: Mesh | AbstractMesh, backend: Backend) -> None:
        self.mesh, self.sizes, self.backend = mesh, Sizes(mesh.shape), backend

    def program(
        self, program: Program, arguments: Sequence[Any], avals: Sequence[Any]
    ) -> list[Any]:
        """Run a whole program, whose results have these abstract values."""
        # The user's stricter settings are for their own code, which has been traced already.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            results = self.on_arrays(program, *arguments)
        # XLA's partitioner can crash on moving an empty array, so each is made afresh.
        results = [
            jnp.zeros(x.shape, x.dtype) if not copy.value.size and copy.value.itemsize else x
            for x, copy in zip(results, program.results)
        ]
        return [_with_weak_type(x, aval) for x, aval in zip(results, avals, strict=True)]

    def on_arrays(self, program: Program, *arguments: Any) -> list[Any]:
        """Run outside any manual region, on values as `storage` holds them."""
        values = _Values(zip(program.params, arguments, strict=True))
        groups = [list(tasks) for _, tasks in itertools.groupby(program.tasks, lambda t: t.outside)]
        last_group = {c: i for i, tasks in enumerate(groups) for task in tasks for c in task.inputs}
        last_group |= dict.fromkeys(program.results, len(groups))
        for index, tasks in enumerate(groups):
            if tasks[0].outside:
                self._run(tasks, values, manual=False)
            else:
                made = [copy for task in tasks for copy in task.outputs]
                self._region(tasks, values, [c for c in made if last_group.get(c, 0) > index])
        return [values[copy] for copy in program.results]

    def on_shards(self, program: Program, *arguments: Any) -> list[Any]:
        values = _Values(zip(program.params, arguments, strict=True))
        self._run(program.tasks, values, manual=True)
        return [values[copy] for copy in program.results]

    def _region(self, tasks: Sequence[Task], values: _Values, outputs: list[ShardedValue]) -> None:
        read = dict.fromkeys(copy for task in tasks for copy in task.inputs if copy in values)
        inputs = [copy for copy in read if copy.value.size]  # JAX 0.10 cannot pass empty ones in

        def region(*blocks: Any) -> list[Any]:
            shards = _Values({copy: unstore(x, copy.layout) for copy, x in zip(inputs, blocks)})
            shards |= {c: jnp.zeros(c.value.shape, c.value.dtype) for c in read if not c.value.size}
            self._run(tasks, shards, manual=True)
            return [store(shards[copy], copy.layout) for copy in outputs]

        ins, outs = ([stored_spec(copy.layout) for copy in side] for side in (inputs, outputs))
        manual = jax.shard_map(
            region, mesh=self.mesh, in_specs=tuple(ins), out_specs=outs, check_vma=False
        )
        values.update(zip(outputs, manual(*(values[copy] for copy in inputs))))

    def _run(self, tasks: Sequence[Task], values: _Values, manual: bool) -> None:
        batches: list[list[Task]] = []
        for task in tasks:
            batches.append([*(batches.pop() if task.batched else ()), task])
        for batch in batches:
            operands = [values[copy] for task in batch for copy in task.inputs]
            with batch[0].origin.restored(), _types_of(batch[0]):
                if len(batch) > 1:
                    moves = [(task.step, task.inputs[0].value.shape) for task in batch if task.step]
                    moved = run_together(
                        moves, self.sizes, self.backend, operands, batch[0].inputs[0].read
                    )
                    results = [_cast(x, task.outputs[0]) for x, task in zip(moved, batch)]
                else:
                    if after := [values[copy] for copy in batch[0].after]:
                        operands[-1], *after = lax.optimization_barrier([operands[-1], *after])
                        values.update(zip(batch[0].after, after))
                    results = self.task(batch[0], operands, manual)
            results = results if isinstance(results, list | tuple) else [results]
            values.update(zip([c for task in batch for c in task.outputs], results, strict=True))

    def task(self, task: Task, operands: list[Any], manual: bool) -> Any:
        if task.step:
            (source,), (target,), value = task.inputs, task.outputs, task.inputs[0].value
            if task.step.kind == "mask" and is_zero(value):
                return jnp.zeros(target.layout.local_shape(value.shape, self.sizes), target.dtype)
            x = _array(operands[0], value.dtype)
            return _cast(
                run_step(task.step, value.shape, self.sizes, self.backend, x, source.read), target
            )
        if task.cast:
            return _cast(_array(operands[0], task.inputs[0].dtype), task.outputs[0])
        if task.fence or task.op.name == "barrier":
            return lax.optimization_barrier(operands)
        if not task.strategy:
            inside = self.on_shards if manual else self.on_arrays
            bodies = [partial(inside, body) for body in task.bodies]
            return control.REGIONS[task.op.name](
                task, bodies, operands, self.sizes if manual else None
            )
        if not manual:
            run = task.strategy.space.rule.outside or bind
            results = run(task.op, *map(self._pinned, operands, task.inputs))
            results = results if task.op.primitive.multiple_results else [results]
            return list(map(self._pinned, results, task.outputs))
        return _on_shard(task, operands)

    def _pinned(self, x: Any, copy: ShardedValue) -> Any:
        if not copy.value.shape or not copy.value.itemsize:
            return x
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, stored_spec(copy.layout)))


def _with_weak_type(x: Any, aval: Any) -> Any:
    weak = getattr(aval, "weak_type", False)
    if getattr(jax.typeof(x), "weak_type", False) == weak:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=weak, sharding=None)


def _array(x: Any, dtype: Any) -> Any:
    return x if isinstance(x, jax.Array) else jnp.asarray(x, dtype)


def _cast(x: Any, copy: ShardedValue) -> Any:
    return x if x.dtype == copy.dtype else lax.convert_element_type(x, copy.dtype)


def _types_of(task: Task) -> contextlib.AbstractContextManager[Any]:
    """Terms may wait in 64 bits in a program that has no such types."""
    wide = not task.bodies and any(copy.bits == 64 for copy in task.inputs + task.outputs)
    return compat.allow_64_bits() if wide else contextlib.nullcontext()


def _retyped(op: Op, dtype: Any) -> Op:
    """The same operation, with results in a wider type."""
    typed = "new_dtype", "preferred_element_type"
    params = op.params | {key: dtype for key in typed if key in op.params}
    if "out_dtype" in params:
        params["out_dtype"] = None  # that of its operands
    if "update_jaxpr" in params:  # a scatter holds the function that it applies to two scalars
        scalar, combine = compat.ShapedArray((), dtype), op.name.removeprefix("scatter-")
        closed = jax.make_jaxpr(getattr(lax, combine))(scalar, scalar)
        params["update_jaxpr"] = compat.open_jaxpr(closed)[0]
    return dataclasses.replace(op, params=params)


def _on_shard(task: Task, operands: list[Any]) -> Any:
    assert task.strategy
    space, op = task.strategy.space, task.op
    if task.outputs and task.outputs[0].bits:
        op = _retyped(op, task.outputs[0].dtype)
    local = space.rule.local
    if not local and not any(space.factors[c.factor].fill for c in task.strategy.claims):
        return bind(op, *operands)
    shard = task.strategy.shard(op)
    operands = [_array(x, copy.value.dtype) for x, copy in zip(operands, task.inputs)]
    for index in dict.fromkeys(claim.factor for claim in task.strategy.claims):
        factor = space.factors[index]
        for (operand, value), (tensor, dim, _) in itertools.product(factor.fill, factor.places):
            if tensor == operand:
                operands[operand] = shard.fill(operands[operand], operand, dim, value)
    return local(shard, *operands) if local else shard.bind(*operands)
