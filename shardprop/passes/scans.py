"""Making scans, and changing their ports."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from shardprop.ir.graph import Block, Op, Role, Use, Value, port
from shardprop.ir.origin import Origin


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
