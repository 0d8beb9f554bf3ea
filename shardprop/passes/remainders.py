"""Takes the remainder of a `lax.map` from every shard, and not from the last ones alone.

If its chunks do not divide the samples, `lax.map` loops over the first ones and computes the last
by themselves. Neither part's shards line up with those of the whole. If both parts are computed
alike, it does not matter which samples go where:

    samples     0 1 2 | 3 4 5           on two devices
    loop        0 1 2 3           ->    0 1 | 3 4
    remainder   4 5                     2   | 5
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from shardprop.frontend.builder import Builder
from shardprop.frontend.slices import is_join, ranges_of
from shardprop.ir.graph import Block, Graph, Op, Role, Value
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import define, edit_blocks, new_builder
from shardprop.passes.maps import maps_in, sample_dims
from shardprop.passes.scans import ports_of


class _Remainder(NamedTuple):
    """Attributes:
    wholes: for each scanned port, the array whose first `looped` samples it takes.
    tails: each slice that has the other samples, and its array.
    ops: those that compute the remainder from the tails.
    joins: of each of the loop's results, flattened, with the remainder's.
    """

    looped: int
    wholes: dict[Op, Value]
    tails: dict[Value, Value]
    ops: set[Op]
    joins: list[Op]


def share_remainders(graph: Graph, devices: int) -> Graph:
    if not any(_remainders(block, devices) for block in graph.body.blocks()):
        return graph
    return drop_dead_code(edit_blocks(graph, partial(_share, devices)))


def _remainders(block: Block, devices: int) -> dict[Op, _Remainder]:
    maps = maps_in(block)
    readers = block.readers() if maps else {}
    found = {scan: _remainder_of(scan, readers, devices) for scan in maps}
    return {scan: remainder for scan, remainder in found.items() if remainder}


def _slice_of(value: Value) -> tuple[Value | None, int, int]:
    """The array of which a value is a run of rows, with the run's start and length."""
    ranges = ranges_of(value) if is_join(value, 0) else []
    return ranges[0] if len(ranges) == 1 else (None, 0, 0)


def _remainder_of(scan: Op, readers: dict[Value, list[Op]], devices: int) -> _Remainder | None:
    wholes, looped = {}, 0
    for port in ports_of(scan, Role.SCANNED):
        assert port.inputs[0].producer
        whole, start, looped = _slice_of(port.inputs[0].producer.op.inputs[0])
        if whole is None or start or looped % devices or whole.shape[0] % devices:
            return None
        wholes[port] = whole
    joins = []
    for stack in scan.outputs:
        flats = [reshape.outputs[0] for reshape in readers[stack]]
        if len(flats) != 1 or flats[0].shape != (looped, *stack.shape[2:]):
            return None
        if len(readers[flats[0]]) != 1 or not _joins_two(readers[flats[0]][0], flats[0]):
            return None
        joins += readers[flats[0]]
    if len({whole.shape[0] for whole in wholes.values()}) != 1:
        return None
    remainder = _Remainder(looped, wholes, {}, set(), joins)
    return remainder if _computes_alike(scan, remainder) else None


def _joins_two(op: Op, first: Value) -> bool:
    if op.name != "join" or op.params["dim"] or len(op.inputs) != 2 or len(op.outputs) != 1:
        return False
    whole = [(x, 0, x.shape[0]) for x in (first, op.inputs[1]) if x.shape]
    return ranges_of(op.outputs[0]) == whole


def _computes_alike(scan: Op, remainder: _Remainder) -> bool:
    """Walk back from the loop's results and the remainder's in step, filling in its fields."""
    (body,), dims, looped = scan.blocks, sample_dims(scan), remainder.looped
    left = next(iter(remainder.wholes.values())).shape[0] - looped
    pairs = [(use.value, join.inputs[1]) for use, join in zip(body.results, remainder.joins)]
    seen = set(pairs)
    for inner, outer in pairs:  # it grows
        shape = tuple(left if d == dims.get(inner) else n for d, n in enumerate(inner.shape))
        if (shape, inner.dtype) != (outer.shape, outer.dtype):
            return False
        if inner.producer is None:
            alike = inner is outer
        elif (op := inner.producer.op).role is Role.CONSTANT and inner in body.params:
            alike = op.inputs[0] is outer
        elif op in remainder.wholes:
            alike = _slice_of(outer) == (remainder.wholes[op], looped, left)
            remainder.tails[outer] = remainder.wholes[op]
        elif outer.producer and _traits(*inner.producer) == _traits(*outer.producer):
            alike = not op.role  # a region's bodies are not compared
            remainder.ops.add(outer.producer.op)
            operands = dict.fromkeys(zip(op.inputs, outer.producer.op.inputs))
            pairs += [pair for pair in operands if pair not in seen]
            seen.update(operands)
        else:
            alike = False
        if not alike:
            return False
    # In `chunk @ tail.T` beside `tail @ tail.T`, only one of the remainder's tails is the samples.
    samples = {outer for inner, outer in pairs if inner in dims}
    return samples.isdisjoint(outer for inner, outer in pairs if inner not in dims)


def _traits(op: Op, index: int) -> tuple[object, ...]:
    """What decides a result, but for the operands and its own shape."""
    params = {key: each for key, each in op.params.items() if key not in ("shape", "new_sizes")}
    return op.name, index, len(op.inputs), params, [*op.pins], op.origin.eqn and op.origin.eqn.ctx


def _share(devices: int, block: Block) -> None:
    remainders, builder = _remainders(block, devices), new_builder()
    ends = {join: remainder for remainder in remainders.values() for join in remainder.joins}
    position = {op: index for index, op in enumerate(block.ops)}
    for op in block.ops:
        builder.origin = op.origin
        if op in remainders:
            _feed(builder, op, remainders[op], devices)
        if op not in ends:
            builder.block.ops.append(op)
            continue
        # The old remainder may have other readers, so it is computed anew. The builder merges the
        # copies that several results need.
        remainder = ends[op]
        part = partial(_rows, devices, remainder.looped, None)
        new = {tail: builder.call(part, whole)[0] for tail, whole in remainder.tails.items()}
        for old in sorted(remainder.ops, key=position.__getitem__):
            if position[old] < position[op]:
                inputs = [new.get(value, value) for value in old.inputs]
                copy = old.with_tensors(inputs, [value.like() for value in old.outputs])
                new.update(zip(old.outputs, builder.add(copy)))
        (joined,) = builder.call(partial(_joined, devices), op.inputs[0], new[op.inputs[1]])
        define(builder, op.outputs[0], joined)
    block.ops = builder.block.ops


def _feed(builder: Builder, scan: Op, remainder: _Remainder, devices: int) -> None:
    for index, (port, _) in enumerate(scan.feeds):
        if port in remainder.wholes:
            part = partial(_rows, devices, 0, remainder.looped)
            (rows,) = builder.call(part, remainder.wholes[port])
            (chunks,) = builder.call(partial(lax.reshape, new_sizes=port.inputs[0].shape), rows)
            scan.inputs[index] = port.inputs[0] = chunks


def _in_shards(devices: int, x: Any) -> Any:
    return x.reshape(devices, len(x) // devices, *x.shape[1:])


def _rows(devices: int, start: int, stop: int | None, x: Any) -> Any:
    """As many as `x[start:stop]`, with an equal share from each shard."""
    own = lax.slice_in_dim(
        _in_shards(devices, x), start // devices, stop and stop // devices, axis=1
    )
    return lax.collapse(own, 0, 2)


def _joined(devices: int, *parts: Any) -> Any:
    return lax.collapse(jnp.concatenate([_in_shards(devices, x) for x in parts], 1), 0, 2)
