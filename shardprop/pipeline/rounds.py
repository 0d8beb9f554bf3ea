"""A forward and a backward scan that take turns, with the loss between them in the same loop:

forward ticks, until the first micro-batch is at the last stage
for each round: forward ticks; the loss of its micro-batches; backward ticks
backward ticks, until the last micro-batch is at the first stage
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardprop.ir.graph import Op, Role, Use, Value
from shardprop.ir.order import ancestors, descendants
from shardprop.passes.scans import ports_of
from shardprop.passes.scope import Scope, integers
from shardprop.pieces.part import Finder, Loop, Part, is_cut
from shardprop.pieces.piece import Pieces
from shardprop.pieces.rewrite import LoopMaker
from shardprop.pipeline.staged_scan import Kind, StagedScan, State
from shardprop.pipeline.ticks import Ticks
from shardprop.sharding.layout import Layout


@dataclass
class Pair:
    """Attributes:
    middle: what lies between them, cut in rounds.
    residuals: for each port of the backward scan that reads a stack of the other, the writer.
    lasts, firsts: the carries that go into the middle, and those that come from it.
    """

    forward: Op
    backward: Op
    middle: Part
    residuals: dict[Op, Op]
    lasts: list[Op]
    firsts: list[Op]


def pairs_of(finder: Finder, parts: Sequence[Part], way: Loop, rounds: int) -> list[Pair]:
    """Those of the stacks that can run in rounds. `parts` has each one's, cut this `way`."""
    found = []
    for first, second in zip(parts, parts[1:]):
        if first.block is second.block and (pair := _pair(finder, first, second, way, rounds)):
            found.append(pair)
    return found


def _layout(part: Part, use: Use | None) -> Layout:
    assert use
    return part.layout(use, use.value)


def _pair(finder: Finder, first: Part, second: Part, way: Loop, rounds: int) -> Pair | None:
    (forward,), (backward,), ops, uses = first.ops, second.ops, first.block.ops, finder.graph.uses
    directions = {scan.params["reverse"] for scan in (forward, backward)}
    if len(directions) == 1 or forward.params["length"] != backward.params["length"]:
        return None
    later = descendants(ops, [forward]) - descendants(ops, [backward])
    span = [op for op in ops if op in later and op is not forward]
    lasts = [
        port
        for port in ports_of(forward, Role.CARRY)
        if port.outputs[1] in uses and _layout(first, Use(port, 0)).cut_axes
    ]
    chosen, outputs = finder.spread(way._replace(count=rounds)), {x.outputs[1] for x in lasts}
    needed = ancestors(ops, [backward]).intersection(span)
    readers = {op for op in span if is_cut(op, chosen) and not outputs.isdisjoint(op.inputs)}
    if span:
        middle = finder.holding(needed | readers, span, finder.axis(rounds), chosen)
    else:  # the gradient of a plain sum does not read what is summed
        middle = Part(finder.graph, first.block, finder.axis(rounds), chosen)
    if middle.couplings or not needed.issubset(middle.ops):
        return None
    finder.take_producers(middle)

    made = {value for op in later | {*middle.ops} for value in op.outputs}
    in_rounds = outputs | {value for op in middle.ops for value in op.outputs}

    def is_handed_on(use: Use) -> bool:
        """As a round's rows, which the micro-batches then divide."""
        layout = _layout(middle, use.value.producer)
        return use.value in in_rounds and bool(layout.cut_axes) and layout == _layout(middle, use)

    if not all(is_handed_on(use) for use in middle.operands() if use.value in made):
        return None
    pair = Pair(forward, backward, middle, {}, lasts, [])
    for use in (use for use in backward.feeds if use.value in made):
        writer = use.value.producer
        assert writer
        if use.op.role is Role.CARRY and is_handed_on(use):
            pair.firsts.append(use.op)
        elif (
            writer.op in ports_of(forward, Role.STACKED)
            and all(each.op in ports_of(backward, Role.SCANNED) for each in uses[use.value])
            and _layout(first, writer) == _layout(second, use)
            and not _layout(first, writer).partial
        ):
            pair.residuals[use.op] = writer.op
        else:
            return None
    carries = [(first, port) for port in lasts] + [(second, port) for port in pair.firsts]
    agree = all(_layout(part, Use(x, 0)) == _layout(middle, Use(x, 0)) for part, x in carries)
    return pair if agree and pair.residuals else None


def in_rounds(pair: Pair, forward: StagedScan, backward: StagedScan) -> list[Op]:
    """What takes the place of the two scans and the middle, in any order."""
    forward = replace(forward, ring=set(pair.residuals.values()), lasts_by_round=pair.lasts)
    backward = replace(backward, ring=pair.residuals, firsts_by_round=pair.firsts)
    pipeline, outside = forward.pipeline, Scope(pair.forward.origin)
    idle, each = pipeline.idle_ticks, pipeline.each_round * pipeline.chunks
    forward.take_operands(outside, ())
    backward.take_operands(outside, [*pair.residuals, *pair.firsts])
    pieces = Pieces(pair.middle, forward.pieces.backend)
    maker = LoopMaker(pieces, pair.forward.origin, "rounds")

    def residuals(state: State) -> dict[Op, Value]:
        return {port: state[Kind.BUFFER, writer] for port, writer in pair.residuals.items()}

    filled = Ticks(forward).run(outside, integers(0), idle, forward.start(outside), {})
    early = {key: maker.ports.carry(x) for key, x in filled.items()}
    late = {key: maker.ports.carry(x) for key, x in backward.start(outside).items()}

    body = Scope(pair.forward.origin, maker.body.ops)
    state = {key: x.outputs[0] for key, x in early.items()} | forward.buffers(body, pair.lasts)
    state = Ticks(forward).run(
        body, body.call(lambda n: idle + n * each, maker.trip()), each, state, {}
    )
    pieces.of |= {port.outputs[1]: forward.result(body, port, state) for port in pair.lasts}
    maker.add_part()
    given = residuals(state)
    for port in pair.firsts:
        stacking = backward.stacking(port, pipeline.each_round)
        assert stacking
        given[port] = body.call(stacking.stacked, pieces.of[port.inputs[0]])
    first, current = (
        body.call(lambda n: n * each, maker.trip()),
        {key: x.outputs[0] for key, x in late.items()},
    )
    state |= Ticks(backward).run(body, first, each, current, given)
    for key, carry in (early | late).items():
        carry.inputs[1] = state[key]

    within, uses = pair.middle.inside.union(pair.firsts), pair.middle.graph.uses
    made = [port.outputs[1] for port in pair.lasts] + [
        x for op in pair.middle.ops for x in op.outputs
    ]
    outside.ops += maker.finish(
        [x for x in made if any(use.op not in within for use in uses.get(x, ()))]
    )
    state = {key: carry.outputs[1] for key, carry in early.items()}
    forward.finish(outside, state)
    current = {key: carry.outputs[1] for key, carry in late.items()}
    drained = Ticks(backward).run(
        outside, integers(pipeline.busy_ticks), idle, current, residuals(state)
    )
    backward.finish(outside, drained)
    return outside.ops
