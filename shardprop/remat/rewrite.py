"""Makes the graph that recomputes. A *twin* is the copy of an early operation that runs late.

Between scans, the twins go into the later one's body, and what they read is stacked instead:

    scan: a = x @ w; b = tanh a; stack b        scan: a = x @ w; b = tanh a; stack a
    scan: read b; ...                      ->   scan: read a; b = tanh a; ...

Within a block, XLA would merge a twin with its original, or run it at once. So its operands pass a
barrier together with a late value, as they do under `jax.checkpoint`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from shardprop.frontend.regions import barrier
from shardprop.ir.graph import Block, Graph, Op, Role, Value
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import Copier, new_builder, rename_operands, rename_results
from shardprop.passes.scans import handing_over, ports_of, set_ports
from shardprop.remat.curve import Recompute
from shardprop.remat.gaps import BlockGap, Gap, ScanGap
from shardprop.remat.trips import in_groups, in_two
from shardprop.resharding.arrays import is_key
from shardprop.rules.registry import rule_for

_SOON = 64  # operations: a guess at the longest way from a residual to the gradient that it meets


def recomputing(graph: Graph, gaps: Sequence[Gap], steps: Sequence[Recompute]) -> Graph:
    """`gaps` are this graph's."""
    if not steps:
        return graph
    copier = Copier()
    copy, copies = copier.graph(graph), copier.copies
    segments: dict[tuple[Block, Op], list[list[Op]]] = defaultdict(list)
    for step in steps:
        if isinstance(gap := gaps[step.gap], BlockGap):
            ops = [copies[gap.ops[index]] for index in step.ops]
            segments[copies[gap.block], copies[gap.turn]].append(ops)
    for (block, turn), chosen in segments.items():
        _after_turn(block, block.ops.index(turn), chosen)
    for step in steps:
        if isinstance(gap := gaps[step.gap], ScanGap):
            _across_scans(copies[gap.block], copies[gap.forward], copies[gap.backward], gap, step)
    return drop_dead_code(copy)


class _Twins:
    """Makes each twin when it is first needed. `kept` gives what stands for any other value."""

    def __init__(self, ops: Sequence[Op], kept: Callable[[Value], Value]) -> None:
        self.ops, self.kept = ops, kept
        self.makers = {value: index for index, op in enumerate(ops) for value in op.outputs}
        self.made: dict[Value, Value] = {}

    def make(self, values: Iterable[Value]) -> list[Op]:
        """The twins that these values still need, in order."""
        pending, needed = list(values), set()
        for value in pending:  # it grows
            index = self.makers.get(value)
            if index is not None and index not in needed and value not in self.made:
                needed.add(index)
                pending += self.ops[index].inputs
        return [self._twin(self.ops[index]) for index in sorted(needed)]

    def _twin(self, op: Op) -> Op:
        twin = Copier().beside(op)
        rename_operands(
            twin, {x: self.made.get(x) or self.kept(x) for x in op.inputs if x.producer}
        )
        for each in twin.walk():
            each.recomputed = True
        self.made.update(zip(op.outputs, twin.outputs))
        return twin


def _across_scans(block: Block, forward: Op, backward: Op, gap: ScanGap, step: Recompute) -> None:
    place_of = {op: place for place, op in enumerate(gap.forward.blocks[0].ops)}
    places, last_places = ([place_of[gap.ops[i]] for i in ops] for ops in (step.ops, step.last_ops))
    last_trips = gap.copies % step.group if step.group else step.last_trips
    if last_trips:
        reverse = forward.params["reverse"]
        layers = last_trips if reverse else gap.copies - last_trips
        pairs = list(zip(*in_two(block, [forward, backward], layers)))
        (forward, backward), (last, its_reader) = reversed(pairs) if reverse else pairs
        _into_body(last, its_reader, places if step.group else last_places)
    _into_body(forward, backward, places)
    if step.group:
        forward, backward = in_groups(block, [forward, backward], step.group)
        _into_body(forward, backward, [0])


def _into_body(forward: Op, backward: Op, places: Sequence[int]) -> None:
    """Recompute the operations at these places of one scan's body in the other's."""
    (early,), (late,) = forward.blocks, backward.blocks
    twins = _Twins([early.ops[place] for place in places], handing_over(forward, backward))
    layers = {each.outputs[0]: each.inputs[0] for each in ports_of(forward, Role.STACKED)}
    originals = {
        each.outputs[0]: layers[each.inputs[0]]
        for each in ports_of(backward, Role.SCANNED)
        if layers.get(each.inputs[0]) in twins.makers
    }
    ops: list[Op] = []

    def twins_of(values: Iterable[Value]) -> dict[Value, Value]:
        wanted = {value: originals[value] for value in values if value in originals}
        ops.extend(twins.make(wanted.values()))
        return {value: twins.made[original] for value, original in wanted.items()}

    for op in late.ops:
        rename_operands(op, twins_of(op.inputs))
        ops.append(op)
    rename_results(late, twins_of(use.value for use in late.results))
    late.ops = ops
    set_ports(forward, forward.ports)
    set_ports(backward, backward.ports)


def _after_turn(block: Block, turn: int, segments: Sequence[Sequence[Op]]) -> None:
    late, builder = block.ops[turn + 1 :], new_builder()
    latest: dict[Value, Value] = {}  # each value that has passed a barrier
    twins_of: dict[Value, _Twins] = {}
    for ops in segments:
        twins = _Twins(ops, lambda value: latest.get(value, value))
        twins_of |= dict.fromkeys(twins.makers, twins)
    # A weight's gradient is no anchor: nothing waits for it, and it is a sum over the batch.
    awaited, depths = set[Value](), _depths(block)
    for op in reversed(late):
        if not (awaited.isdisjoint(op.outputs) and twins_of.keys().isdisjoint(op.inputs)):
            awaited.update(op.inputs)
    ready: dict[Value, int] = {}  # the depths of those so far
    for place, op in enumerate(late):
        operands = list(op.inputs)
        for twins in dict.fromkeys(twins_of[x] for x in operands if x in twins_of):
            if not twins.made:
                kept = [x for each in twins.ops for x in each.inputs if x not in twins.makers]
                held = [
                    *dict.fromkeys(filter(_can_wait, kept)),
                    *_anchor(late[place : place + _SOON], ready),
                ]
                builder.origin = op.origin
                latest.update(zip(held, barrier(builder, [latest.get(x, x) for x in held])))
                if held:
                    builder.block.ops[-1].recomputed = True
            builder.block.ops += twins.make(operands)
        names = {x: twins_of[x].made[x] for x in operands if x in twins_of}
        names |= {x: latest[x] for x in operands if x in latest and _shares_with_twins(op, x)}
        rename_operands(op, names)
        builder.block.ops.append(op)
        ready |= {value: depths[value] for value in op.outputs if value in awaited}
    block.ops[turn + 1 :] = builder.block.ops


def _can_wait(value: Value) -> bool:
    return bool(value.producer and value.size and value.itemsize and not value.offloaded)


def _depths(block: Block) -> dict[Value, int]:
    """The operations on the longest path to each value."""
    depths: dict[Value, int] = {}
    for op in block.ops:
        depth = 1 + max((depths.get(value, 0) for value in op.inputs), default=0)
        depths |= dict.fromkeys(op.outputs, depth)
    return depths


def _anchor(coming: Sequence[Op], ready: Mapping[Value, int]) -> list[Value]:
    """What twins wait for: of the values that are about to be read, the one that is ready last.
    That is a layer's gradient. XLA would drop one that is not read after the barrier."""
    read = [x for op in coming for x in op.inputs if x in ready]
    usable = [x for x in read if _can_wait(x) and not is_key(x.dtype)]
    return [max(usable, key=ready.__getitem__)] if usable else []


def _shares_with_twins(reader: Op, value: Value) -> bool:
    """Whether it reads the value from behind the barrier too. A product and its weight's twin then
    share a gather, while an optimizer updates the argument itself, in place."""
    return not value.name or bool(not reader.ports and (rule := rule_for(reader)) and rule.flops)
