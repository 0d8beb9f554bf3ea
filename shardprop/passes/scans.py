"""Making scans, and changing their ports."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from shardprop.ir.graph import Block, Op, Role, Use, Value, port
from shardprop.ir.origin import Origin
from shardprop.passes.edit import rename_operands, rename_results


def ports_of(scan: Op, role: Role) -> list[Op]:
    return [each for each in scan.ports if each.role is role]


def new_scan(origin: Origin, length: int, reverse: bool = False, **params: Any) -> Op:
    """With no ports and an empty body. It is whole once it has been given `set_ports`."""
    scan = Op("scan", [], [], {"length": length, "reverse": reverse, "unroll": 1, **params}, origin)
    scan.blocks = [Block([], trips=length)]
    return scan


def set_ports(scan: Op, ports: Iterable[Op]) -> None:
    """Make all else agree with these ports, which may come in any order."""
    scan.ports = list(ports)
    constants, carries, scanned, stacked = (
        ports_of(scan, role) for role in (Role.CONSTANT, Role.CARRY, Role.SCANNED, Role.STACKED)
    )
    fed, yielding, (body,) = constants + carries + scanned, carries + stacked, scan.blocks
    scan.ports = fed + stacked
    scan.feeds = [Use(each, 0) for each in fed]
    scan.inputs = [each.inputs[0] for each in fed]
    scan.outputs = [each.outputs[-1] for each in yielding]
    scan.params = scan.params | {"consts": len(constants), "carries": len(carries)}
    scan.outside = scan.outside or any(op.outside for op in body.ops)
    body.params = [each.outputs[0] for each in fed]
    body.results = [Use(each, len(each.inputs) - 1) for each in yielding]


class PortMaker:
    """Adds ports to a scan as they are asked for, and gives the value at the other end. It reuses
    those that are there. Finish with `set_ports(scan, scan.ports)`."""

    def __init__(self, scan: Op) -> None:
        self.scan = scan
        self._known = {(each.role, each.inputs[0]): each.outputs[0] for each in scan.ports}

    def constant(self, value: Value) -> Value:
        return self._through(Role.CONSTANT, value, value.like())

    def layer(self, stack: Value) -> Value:
        return self._through(Role.SCANNED, stack, stack.like(stack.shape[1:]))

    def stack(self, layer: Value) -> Value:
        shape = self.scan.params["length"], *layer.shape
        return self._through(Role.STACKED, layer, layer.like(shape))

    def carry(self, first: Value) -> Op:
        """Its next value, `inputs[1]`, is for the caller to set."""
        return self._add(Role.CARRY, [first, first], [first.like(), first.like()])

    def _through(self, role: Role, operand: Value, result: Value) -> Value:
        if (role, operand) not in self._known:
            self._known[role, operand] = self._add(role, [operand], [result]).outputs[0]
        return self._known[role, operand]

    def _add(self, role: Role, inputs: list[Value], outputs: list[Value]) -> Op:
        self.scan.ports = [*self.scan.ports, port(inputs, outputs, self.scan.origin, role)]
        return self.scan.ports[-1]


def handing_over(earlier: Op, later: Op) -> Callable[[Value], Value]:
    """Gives a value of one scan's body to the other's, by way of a stack unless it is at hand."""
    written, read = PortMaker(earlier), PortMaker(later)
    entries = {each.outputs[0]: each for each in earlier.ports}

    def handed(value: Value) -> Value:
        role = entries[value].role if value in entries else None
        if role is Role.CONSTANT:
            return read.constant(entries[value].inputs[0])
        return read.layer(
            entries[value].inputs[0] if role is Role.SCANNED else written.stack(value)
        )

    return handed


def close_over(block: Block, enter: Callable[[Value], Value], known: Iterable[Value]) -> None:
    """A new block may be written with values of the one around it. This gives it what `enter`
    makes of each instead. `known` are its parameters."""
    defined = {*known, *(value for op in block.ops for value in op.outputs)}
    read = [value for op in block.ops for value in op.inputs] + [use.value for use in block.results]
    names = {x: enter(x) for x in dict.fromkeys(read) if x.producer and x not in defined}
    for op in block.ops:
        rename_operands(op, names)
    rename_results(block, names)


def close_scan(scan: Op) -> None:
    """Finish a scan whose body reads values from outside it: they become constants."""
    set_ports(scan, scan.ports)
    (body,) = scan.blocks
    close_over(body, PortMaker(scan).constant, body.params)
    set_ports(scan, scan.ports)
