"""Deals out the samples of a `lax.map` in chunks, so that each chunk has some of every shard's.

As written, a chunk is a run of samples, which lies on one device and must first be spread:

    samples     0 1 2 | 3 4 5           on two devices
    chunks      0 1,  2 3,  4 5   ->    0 3,  1 4,  2 5

That is allowed if the loop carries nothing, and treats each sample of a chunk alone and alike.
"""

from __future__ import annotations

from collections import defaultdict

from jax import lax

from shardprop.ir.graph import Block, Graph, Op, Role, Value
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import edit_blocks
from shardprop.passes.rows import alongside
from shardprop.passes.scans import ports_of


def deal_out_samples(graph: Graph) -> Graph:
    if not any(maps_in(block) for block in graph.body.blocks()):
        return graph
    return drop_dead_code(edit_blocks(graph, _deal))


def maps_in(block: Block) -> list[Op]:
    """The scans over reshaped arrays whose results are only reshaped back."""
    scans = [op for op in block.ops if op.name == "scan" and not op.params["carries"]]
    if not scans:
        return []
    read = {value for op in block.ops if op.name != "reshape" for value in op.inputs}
    read.update(use.value for use in block.results)
    return [
        scan
        for scan in scans
        if scan.params["length"] > 1
        and read.isdisjoint(scan.outputs)
        and all(_is_chunked(port.inputs[0]) for port in ports_of(scan, Role.SCANNED))
        and sample_dims(scan)
    ]


def _is_chunked(stack: Value) -> bool:
    maker = stack.producer and stack.producer.op
    if not maker or maker.name != "reshape" or len(stack.shape) < 2 or stack.shape[1] < 2:
        return False
    return maker.inputs[0].shape == (stack.shape[0] * stack.shape[1], *stack.shape[2:])


def sample_dims(scan: Op) -> dict[Value, int]:
    """Follow the samples' dimension through the rules. Every operation on its way must be able to
    take any part of it, and keep it in each result. If one cannot, this is empty."""
    (body,) = scan.blocks
    if scan.has_effects or scan.outside:
        return {}
    touching: dict[Value, list[tuple[Op, int]]] = defaultdict(list)
    for op in body.walk():
        for tensor, value in enumerate(op.tensors):
            touching[value].append((op, tensor))
    found = {port.outputs[0]: 0 for port in ports_of(scan, Role.SCANNED)}
    pending = list(found)
    while pending:
        value = pending.pop()
        if value.producer is None or (
            value in body.params and value.producer.op.role is not Role.SCANNED
        ):
            return {}  # the same for each chunk, so it tells samples apart by their place
        for op, tensor in touching[value]:
            if (dims := alongside(op, tensor, found[value])) is None:
                return {}
            for other, dim in dims:
                if other not in found:
                    pending.append(other)
                if found.setdefault(other, dim) != dim:  # as in a table of all pairs
                    return {}
    sizes = {value.shape[dim] for value, dim in found.items()}
    is_first = all(found.get(use.value) == 0 for use in body.results)
    return found if len(sizes) == 1 and is_first else {}


def _deal(block: Block) -> None:
    maps, ops = set(maps_in(block)), []
    swapped: dict[Value, Value] = {}
    for op in block.ops:
        if op.name == "reshape":
            op.inputs = [swapped.get(value, value) for value in op.inputs]
        for index, (port, _) in enumerate(op.feeds if op in maps else ()):
            if port.role is Role.SCANNED and (maker := port.inputs[0].producer):
                chunks, samples, *rest = port.inputs[0].shape
                shape = samples, chunks, *rest
                reshape = maker.op.with_tensors([*maker.op.inputs], [port.inputs[0].like(shape)])
                reshape.params = maker.op.params | {"new_sizes": shape}
                ops += [reshape.adopt_outputs(), _swap(reshape.outputs[0], op)]
                op.inputs[index] = port.inputs[0] = ops[-1].outputs[0]
        ops.append(op)
        for stack in op.outputs if op in maps else ():
            ops.append(_swap(stack, op))
            swapped[stack] = ops[-1].outputs[0]
    block.ops = ops


def _swap(x: Value, scan: Op) -> Op:
    """Exchange the first two dimensions."""
    order = 1, 0, *range(2, len(x.shape))
    result = x.like([x.shape[dim] for dim in order])
    op = Op("transpose", [x], [result], {"permutation": order}, scan.origin, lax.transpose_p)
    return op.adopt_outputs()
