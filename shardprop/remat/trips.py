"""Regroups the trips of scans: into two scans in a row, or into a scan of scans.

A stack that one scan writes and a later one reads is handed over in its new form. So if the same is
done to both, nothing needs the whole stack, and it is dropped as dead code.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from jax import lax

from shardprop.frontend.builder import Builder
from shardprop.frontend.slices import join
from shardprop.ir.graph import Block, Op, Role, Value
from shardprop.passes.edit import Copier, define, new_builder
from shardprop.passes.scans import PortMaker, new_scan, ports_of, set_ports


def in_two(block: Block, scans: Sequence[Op], layers: int) -> list[list[Op]]:
    """For each scan, the one over its first so many layers and the one over the rest."""
    parts_of: dict[Value, list[Value]] = {}
    found = []
    for scan in scans:
        builder = _builder_for(scan)
        ranges = (0, layers), (layers, scan.params["length"] - layers)
        for stack in (each.inputs[0] for each in ports_of(scan, Role.SCANNED)):
            if stack not in parts_of:
                parts_of[stack] = [_layers(builder, stack, *each) for each in ranges]
        parts = [_shortened(scan, length) for _, length in ranges]
        first, second = reversed(parts) if scan.params["reverse"] else parts
        for old, earlier, later in zip(scan.ports, first.ports, second.ports):
            if old.role is Role.CARRY:
                later.inputs[0] = earlier.outputs[1]
                later.outputs[1] = old.outputs[1]
                later.adopt_outputs()
        for index, part in enumerate(parts):
            for old, new in zip(scan.ports, part.ports):
                if old.role is Role.SCANNED:
                    new.inputs[0] = parts_of[old.inputs[0]][index]
                elif old.role is Role.STACKED:
                    parts_of.setdefault(old.outputs[0], []).append(new.outputs[0])
            set_ports(part, part.ports)
        builder.block.ops += [first, second]
        for stack in (each.outputs[0] for each in ports_of(scan, Role.STACKED)):
            whole = [(part, 0, part.shape[0]) for part in parts_of[stack]]
            define(builder, stack, join(builder, 0, [whole])[0])
        _replace(block, scan, builder)
        found.append(parts)
    return found


def in_groups(block: Block, scans: Sequence[Op], size: int) -> list[Op]:
    """For each scan, one whose every trip runs a scan over so many of its layers."""
    grouped: dict[Value, Value] = {}
    found = []
    for scan in scans:
        builder, count = _builder_for(scan), scan.params["length"] // size
        outer = new_scan(scan.origin, count, scan.params["reverse"])
        inner, ports, stacks = _shortened(scan, size), PortMaker(outer), []
        for old, new in zip(scan.ports, inner.ports):
            value = old.inputs[0]
            if old.role is Role.CONSTANT:
                new.inputs[0] = ports.constant(value)
            elif old.role is Role.CARRY:
                carry = ports.carry(value)
                new.inputs[0], carry.inputs[1] = carry.outputs[0], new.outputs[1]
                carry.outputs[1] = old.outputs[1]
                carry.adopt_outputs()
            elif old.role is Role.SCANNED:
                if value not in grouped:
                    reshape = partial(lax.reshape, new_sizes=(count, size, *value.shape[1:]))
                    (grouped[value],) = builder.call(reshape, value)
                new.inputs[0] = ports.layer(grouped[value])
            else:
                grouped[old.outputs[0]] = ports.stack(new.outputs[0])
                stacks += old.outputs
        set_ports(inner, inner.ports)
        outer.blocks[0].ops, outer.has_effects = [inner], inner.has_effects
        set_ports(outer, outer.ports)
        builder.block.ops.append(outer)
        for stack in stacks:
            define(builder, stack, grouped[stack])
        _replace(block, scan, builder)
        found.append(outer)
    return found


def _builder_for(scan: Op) -> Builder:
    builder = new_builder()
    builder.origin = scan.origin
    return builder


def _replace(block: Block, scan: Op, builder: Builder) -> None:
    place = block.ops.index(scan)
    block.ops[place : place + 1] = builder.block.ops


def _layers(builder: Builder, stack: Value, start: int, length: int) -> Value:
    return builder.call(
        partial(lax.slice_in_dim, start_index=start, limit_index=start + length), stack
    )[0]


def _shortened(scan: Op, length: int) -> Op:
    """A copy with fewer trips. It has yet to be given stacks of that length, and `set_ports`."""
    copy = Copier().beside(scan)
    copy.params = copy.params | {"length": length}
    copy.blocks[0].trips = length
    for each in ports_of(copy, Role.STACKED):
        each.outputs = [each.inputs[0].like((length, *each.inputs[0].shape))]
        each.adopt_outputs()
    return copy
