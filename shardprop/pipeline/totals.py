"""Moves out of a stack what needs a sum over the whole batch, as an expert layer's balancing loss
does. The stack keeps each layer's sums, and a second scan finishes the work:

    scan: y = f(x)                              scan: y = f(x); stack sum(y), sum(x)
          loss += sum(y) * sum(x)       ->      scan: read a, b; loss += a * b
"""

from __future__ import annotations

from shardprop.ir.graph import Graph, Op, Role
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import Copier
from shardprop.passes.scans import close_over, handing_over, new_scan, ports_of, set_ports
from shardprop.pieces.part import Finder, Part
from shardprop.pipeline.stacks import Stacks


def totals_apart(stacks: Stacks) -> Graph:
    graph = stacks.finder.graph
    if not stacks.scans or not any(part.couplings for part in stacks.cut(stacks.fewest)[1]):
        return graph
    copy = Copier().graph(graph)
    stacks = Stacks(Finder(copy, stacks.finder.backend))
    for scan, part in zip(stacks.scans, stacks.cut(stacks.fewest)[1]):
        if part.couplings and (late := _late(scan, part)):
            part.block.ops.insert(part.block.ops.index(scan) + 1, _split(scan, late))
    return drop_dead_code(copy)


def _late(scan: Op, part: Part) -> set[Op]:
    """The operations and ports that follow from a sum. None, if a row would wait for one."""
    (body,), late = scan.blocks, set[Op]()

    def has_rows(op: Op) -> bool:
        strategies = filter(None, map(part.chosen.get, op.walk()))
        return any(layout.cut_axes for each in strategies for layout in each.layouts)

    sums = {
        value
        for op in filter(has_rows, body.ops)
        for value in op.outputs
        if part.layout(value.producer, value).partial
    }
    waiting, followers = set(sums), [*body.ops, *ports_of(scan, Role.CARRY)]
    while more := [op for op in followers if op not in late and not waiting.isdisjoint(op.inputs)]:
        late.update(more)
        waiting.update(value for op in more for value in op.outputs)
    late.update(x for x in ports_of(scan, Role.STACKED) if x.inputs[0] in waiting - sums)
    return set() if any(map(has_rows, late)) else late


def _split(scan: Op, late: set[Op]) -> Op:
    """Take these out of the scan, and return the one that has them."""
    (body,), second = (
        scan.blocks,
        new_scan(scan.origin, scan.params["length"], scan.params["reverse"]),
    )
    (moved,) = second.blocks
    moved.ops = [op for op in body.ops if op in late]
    body.ops = [op for op in body.ops if op not in late]
    set_ports(second, [port for port in scan.ports if port in late])
    set_ports(scan, [port for port in scan.ports if port not in late])
    close_over(moved, handing_over(scan, second), moved.params)
    set_ports(scan, scan.ports)
    set_ports(second, second.ports)
    return second
