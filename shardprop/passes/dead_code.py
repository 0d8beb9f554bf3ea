"""Drops what nothing reads. JAX has done so for the jaxpr, but rewrites leave more."""

from __future__ import annotations

from shardprop.ir.graph import Block, Graph, Op, Role, Value
from shardprop.passes.edit import edit_blocks
from shardprop.passes.scans import set_ports


def drop_dead_code(graph: Graph) -> Graph:
    return edit_blocks(graph, _drop_dead_ops)


def _drop_dead_ops(block: Block) -> None:
    live = {use.value for use in block.results}
    kept = []
    for op in reversed(block.ops):
        if op.has_effects or not live.isdisjoint(op.outputs):
            if op.name == "join":
                _drop_dead_results(op, live)
            elif op.name == "scan" and not op.has_effects:
                _drop_dead_ports(op, live)
            live.update(op.inputs)
            kept.append(op)
    block.ops = kept[::-1]


def _drop_dead_results(join: Op, live: set[Value]) -> None:
    """A part of a split that nothing reads would still need its halo."""
    portions = dict(zip(join.outputs, join.params["portions"]))
    join.outputs = [value for value in join.outputs if value in live]
    join.params = join.params | {"portions": tuple(portions[value] for value in join.outputs)}
    join.adopt_outputs()


def _drop_dead_ports(scan: Op, live: set[Value]) -> None:
    """The stacks that nothing reads, and then what the body no longer needs."""
    (body,) = scan.blocks
    ports = [x for x in scan.ports if x.role is not Role.STACKED or x.outputs[0] in live]
    if len(ports) < len(scan.ports):
        set_ports(scan, ports)
        _drop_dead_ops(body)
    read = body.readers()
    needed = [x for x in ports if x.role in (Role.CARRY, Role.STACKED) or x.outputs[0] in read]
    if len(needed) < len(ports):
        set_ports(scan, needed)
