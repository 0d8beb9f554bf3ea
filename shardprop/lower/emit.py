"""Runs a program under JAX's tracer, in as few `shard_map` regions as it can."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from shardprop import compat
from shardprop.hardware.backend import Backend
from shardprop.ir.constants import is_zero
from shardprop.ir.graph import needs_x64
from shardprop.lower.control import read_layer, run_scan, run_while, write_layer
from shardprop.lower.operations import after_last, join_chunks, patched, run_on_shards, take_chunk
from shardprop.lower.order import made_by, read_by, to_run
from shardprop.resharding import arrays
from shardprop.resharding.arrays import as_array
from shardprop.resharding.run import run_step, run_together
from shardprop.rules.effects import RETURNING
from shardprop.rules.shard import Shard, bind
from shardprop.schedule.program import (
    Barrier,
    Cast,
    Compute,
    Cond,
    Count,
    Empty,
    Instruction,
    JoinChunks,
    Manual,
    Patch,
    Program,
    ReadLayer,
    Reshard,
    Scan,
    ShardedValue,
    Start,
    TakeChunk,
    While,
    WriteLayer,
)
from shardprop.schedule.verifier import verify
from shardprop.sharding.layout import Sizes
from shardprop.sharding.storage import store, stored_spec, unstore


class _Values(dict[ShardedValue, Any]):
    def __missing__(self, constant: ShardedValue) -> Any:
        return constant.value.constant


class Emitter:
    """`mesh` must have Auto axes."""

    def __init__(self, mesh: Mesh | AbstractMesh, backend: Backend) -> None:
        self.mesh = mesh
        self.sizes = Sizes(mesh.shape)
        self.backend = backend
        self._launches = itertools.count()

    def program(
        self, program: Program, arguments: Sequence[Any], avals: Sequence[Any]
    ) -> list[Any]:
        """Run a whole program, whose results have these abstract values."""
        verify(program)
        # The user's stricter settings are for their own code, which has been traced already.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            results = self._on_arrays(program, *arguments)
        # XLA's partitioner can crash on resharding an empty array, so each is made afresh.
        results = [
            jnp.zeros(x.shape, x.dtype) if not each.value.size and each.value.itemsize else x
            for x, each in zip(results, program.results)
        ]
        return [_with_weak_type(x, aval) for x, aval in zip(results, avals, strict=True)]

    def _on_arrays(self, program: Program, *arguments: Any) -> list[Any]:
        """Run outside any manual region, on values as `storage` holds them."""
        values = _Values(zip(program.params, arguments, strict=True))
        groups = [[*group] for _, group in itertools.groupby(to_run(program), lambda x: x.outside)]
        last_read = {
            x: i for i, group in enumerate(groups) for each in group for x in read_by(each)
        }
        last_read |= dict.fromkeys(program.results, len(groups))
        for index, group in enumerate(groups):
            if group[0].outside:
                self._run(group, values, manual=False)
            else:
                made = dict.fromkeys(x for each in group for x in (*made_by(each), *each.after))
                self._manual_region(group, values, [x for x in made if last_read.get(x, 0) > index])
        return [values[x] for x in program.results]

    def _on_shards(self, program: Program, *arguments: Any) -> list[Any]:
        values = _Values(zip(program.params, arguments, strict=True))
        self._run(to_run(program), values, manual=True)
        return [values[x] for x in program.results]

    def _manual_region(
        self, instructions: Sequence[Instruction], values: _Values, outputs: list[ShardedValue]
    ) -> None:
        read = dict.fromkeys(x for each in instructions for x in read_by(each) if x in values)
        inputs = [x for x in read if x.value.size]  # JAX 0.10 cannot pass empty ones in

        def region(*blocks: Any) -> list[Any]:
            shards = _Values({x: unstore(block, x.layout) for x, block in zip(inputs, blocks)})
            shards |= {x: jnp.zeros(x.value.shape, x.value.dtype) for x in read if not x.value.size}
            self._run(instructions, shards, manual=True)
            return [store(shards[x], x.layout) for x in outputs]

        ins = tuple(stored_spec(x.layout) for x in inputs)
        outs = [stored_spec(x.layout) for x in outputs]
        manual = jax.shard_map(
            region, mesh=self.mesh, in_specs=ins, out_specs=outs, check_vma=False
        )
        values.update(zip(outputs, manual(*(values[x] for x in inputs))))

    def _run(self, instructions: Sequence[Instruction], values: _Values, manual: bool) -> None:
        for each in instructions:
            operands = [values[x] for x in each.inputs]
            with each.origin.restored(), _types_of(each):
                if each.after:
                    awaited = [values[x] for x in each.after]
                    held = len(operands) if isinstance(each, Start) else 1
                    operands[-held:], awaited = lax.optimization_barrier(
                        (operands[-held:], awaited)
                    )
                    values.update(zip(each.after, awaited))
                results = self._instruction(each, operands, manual)
            results = results if isinstance(results, list | tuple) else [results]
            values.update(zip(made_by(each), results, strict=True))

    def _instruction(self, each: Instruction, operands: list[Any], manual: bool) -> Any:
        bodies = [partial(self._on_shards if manual else self._on_arrays, b) for b in each.bodies]
        match each:
            case Compute():
                return run_on_shards(each, operands) if manual else self._outside(each, operands)
            case Reshard():
                return self.reshard(each, *operands)
            case Start():
                return self._collective(each, operands)
            case Empty():
                (x,) = each.outputs
                return lax.empty(x.layout.local_shape(x.value.shape, self.sizes), x.dtype)
            case TakeChunk():
                return take_chunk(each, as_array(operands[0], each.inputs[0].dtype))
            case JoinChunks():
                return join_chunks(each, *operands)
            case Patch():
                return arrays.on_bits(self.backend, partial(patched, each), *operands)
            case Count():
                return jnp.asarray(operands[0] + each.offset)
            case ReadLayer():
                return read_layer(each, *operands)
            case WriteLayer():
                return write_layer(each, *operands)
            case Cast():
                return _cast(as_array(operands[0], each.inputs[0].dtype), each.outputs[0])
            case Barrier() if (
                self.backend.drops_barriers and each.op.recomputed and not each.auxiliary
            ):
                return after_last(self.backend, operands)
            case Barrier():
                return lax.optimization_barrier(operands)
            case Manual():
                results = bodies[0](*map(self._as_shard, operands, each.body.params))
                return list(map(self._as_shard, results, each.outputs))
            case Scan():
                return run_scan(each, bodies[0], operands)
            case While():
                flags = self._flags(each) if manual else None
                return run_while(each, bodies[0], bodies[1], operands, flags)
        assert isinstance(each, Cond)
        return lax.switch(operands[0], bodies, *operands[1:])

    def reshard(self, reshard: Reshard, x: Any) -> Any:
        step, (source,), (target,) = reshard.step, reshard.inputs, reshard.outputs
        value = source.value
        if step.kind == "mask" and is_zero(value):
            return jnp.zeros(target.layout.local_shape(value.shape, self.sizes), target.dtype)
        x = as_array(x, value.dtype)
        return _cast(run_step(step, value.shape, self.sizes, self.backend, x, source.read), target)

    def _collective(self, start: Start, operands: list[Any]) -> list[Any]:
        reshards = start.reshards
        if self.backend.combines_collectives and start.sealed:
            # XLA merges only collectives with the same key.
            with set_xla_metadata(combiner_key=f"launch{next(self._launches)}"):
                return list(map(self.reshard, reshards, operands))
        if len(reshards) == 1:
            return [self.reshard(reshards[0], operands[0])]
        steps = [(each.step, each.inputs[0].value.shape) for each in reshards]
        read = reshards[0].inputs[0].read
        results = run_together(steps, self.sizes, self.backend, operands, read)
        return [_cast(x, each.outputs[0]) for x, each in zip(results, reshards)]

    def _as_shard(self, x: Any, sharded: ShardedValue) -> Any:
        """An empty value is never cut, so its shape on one side of a `Manual` is not the
        other's."""
        return x if sharded.value.size else jnp.zeros(sharded.value.shape, sharded.value.dtype)

    def _flags(self, loop: While) -> Shard:
        (going,), (use,) = loop.test.results, loop.op.blocks[0].results
        return Shard(use.op, [going.layout], {}, self.sizes, self.backend)

    def _outside(self, compute: Compute, operands: list[Any]) -> list[Any]:
        run = compute.strategy.space.rule.outside or bind
        if compute.op.name in RETURNING:  # it runs on one device, where XLA may leave its results
            return run(compute.op, *operands)
        results = run(compute.op, *map(self._pinned, operands, compute.inputs))
        results = results if compute.op.primitive.multiple_results else [results]
        return list(map(self._pinned, results, compute.outputs))

    def _pinned(self, x: Any, sharded: ShardedValue) -> Any:
        if not sharded.value.shape or not sharded.value.itemsize:
            return x
        sharding = NamedSharding(self.mesh, stored_spec(sharded.layout))
        return lax.with_sharding_constraint(x, sharding)


def _with_weak_type(x: Any, aval: Any) -> Any:
    weak = getattr(aval, "weak_type", False)
    if getattr(jax.typeof(x), "weak_type", False) == weak:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=aval.dtype, weak_type=weak, sharding=None)


def _cast(x: Any, sharded: ShardedValue) -> Any:
    return x if x.dtype == sharded.dtype else lax.convert_element_type(x, sharded.dtype)


def _types_of(instruction: Instruction) -> contextlib.AbstractContextManager[Any]:
    """Even with x64 off, terms may wait in 64 bits, and the function may switch it on inside."""
    tensors = instruction.inputs + made_by(instruction)
    wide = not instruction.bodies and any(needs_x64(x.dtype) for x in tensors)
    return compat.allow_64_bits() if wide else contextlib.nullcontext()
