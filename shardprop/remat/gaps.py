"""Where values wait for late readers, as a forward pass's do for the backward pass.

A *gap* has early operations, and the values of theirs that are *wanted* late. It lies either
between a scan and a later one that reads its stacks, or within a block, across the *turn* at which
most values are alive. Nothing here looks at layouts, so a graph always has the same gaps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from shardprop.ir.graph import Block, Graph, Op, Role, Value, is_float
from shardprop.passes.casts import is_weight
from shardprop.passes.scans import ports_of
from shardprop.remat.segments import segments_of, turn_of
from shardprop.rules.registry import RULES

_CHOICES = "argmax", "argmin", "top_k", "approx_top_k", "sort"


@dataclass(eq=False)
class Gap:
    """Attributes:
    block: where the scans are, or the turn.
    ops: the early operations that may be recomputed, in order.
    wanted: the values that the late readers need.
    free: those that are alive anyway, so that it costs nothing to keep them.
    """

    block: Block
    ops: Sequence[Op]
    wanted: Sequence[Value]
    free: Set[Value]

    @property
    def copies(self) -> int:
        """How many of each value wait at once."""
        return 1

    @cached_property
    def makers(self) -> dict[Value, int]:
        """The place in `ops` of each one's results."""
        return {value: index for index, op in enumerate(self.ops) for value in op.outputs}


@dataclass(eq=False)
class ScanGap(Gap):
    """Its operations are in the body of the `forward` scan."""

    forward: Op
    backward: Op

    @property
    def copies(self) -> int:
        return self.forward.params["length"]

    @property
    def repeats_whole(self) -> bool:
        """Whether the forward scan itself may run again."""
        return _can_repeat(self.forward)


@dataclass(eq=False)
class BlockGap(Gap):
    """One segment of a block's early operations. `turn` is the last of them all."""

    turn: Op


def scan_gaps(graph: Graph) -> list[ScanGap]:
    return list(_scan_gaps(graph.body))


def gaps_of(graph: Graph) -> list[Gap]:
    """Those between scans come first."""
    between = scan_gaps(graph)
    paired = {scan for gap in between for scan in (gap.forward, gap.backward)}
    return [*between, *_block_gaps(graph.body, paired)]


def _scan_gaps(block: Block) -> Iterator[ScanGap]:
    """A scan is in one gap at most, and there is none inside it then."""
    regions = [op for op in block.ops if op.blocks]
    readers = block.readers() if regions[1:] else {}
    paired: set[Op] = set()
    for op in regions:
        if (
            op.name == "scan"
            and op not in paired
            and (gap := _gap_after(op, block, readers, paired))
        ):
            paired.update([gap.forward, gap.backward])
            yield gap
        if op not in paired:
            for inner in op.blocks:
                yield from _scan_gaps(inner)


def _gap_after(
    forward: Op, block: Block, readers: Mapping[Value, list[Op]], paired: Set[Op]
) -> ScanGap | None:
    """Up to the scan that alone reads most of this one's stacks."""
    stacks = {each.outputs[0]: each.inputs[0] for each in ports_of(forward, Role.STACKED)}
    reader_of = {
        stack: found[0]
        for stack in stacks
        if len(set(found := readers.get(stack, []))) == 1
        and found[0] not in paired
        and all(use.op.role is Role.SCANNED for use in found[0].operands() if use.value is stack)
    }
    read = Counter[Op]()
    for stack, reader in reader_of.items():
        read[reader] += stack.bytes
    if not read or forward.params["length"] < 2:
        return None
    ((backward, _),) = read.most_common(1)
    if not (_has_plain_stacks(forward) and _has_plain_stacks(backward)):
        return None
    wanted = [layer for stack, layer in stacks.items() if reader_of.get(stack) is backward]
    free = {layer for stack, layer in stacks.items() if reader_of.get(stack) is not backward}
    for each in ports_of(forward, Role.CONSTANT) + ports_of(forward, Role.SCANNED):
        outer = each.inputs[0]
        if each.role is Role.CONSTANT or outer in backward.inputs or is_weight(outer):
            free.update(each.outputs)
    ops = [op for op in forward.blocks[0].ops if _can_repeat(op)]
    return ScanGap(block, ops, wanted, free, forward, backward)


def _has_plain_stacks(scan: Op) -> bool:
    """Whether they can be sliced and joined, in the device's own memory."""
    ports = ports_of(scan, Role.SCANNED) + ports_of(scan, Role.STACKED)
    return all(x.size and x.itemsize and not x.offloaded for each in ports for x in each.tensors)


def _block_gaps(block: Block, paired: Set[Op]) -> Iterator[BlockGap]:
    free = {*block.params, *(use.value for use in block.results)}
    free.update(value for op in block.ops for value in op.outputs if is_weight(value))
    if block.ops:
        turn = turn_of(block, free)
        early = block.ops[: turn + 1]
        late = {value for op in block.ops[turn + 1 :] for value in op.inputs} - free
        # The stacks of a pair of scans are the business of their own gap.
        late.difference_update(value for op in early if op in paired for value in op.outputs)
        segments = segments_of(early, late, free)
        passed = set[Value]()  # to a later segment, whose recomputation must not reach back here
        for segment in segments:
            made = {value for op in segment for value in op.outputs}
            passed.update(value for op in segment for value in op.inputs if value not in made)
        # What the last segment recomputed would be alive again at once.
        for segment in segments[:-1]:
            wanted = [value for op in segment for value in op.outputs if value in late]
            ops = [
                op
                for op in segment
                if op not in paired
                and _can_repeat(op)
                and not any(value in passed or value in free for value in op.outputs)
            ]
            counted = (passed & late).difference(wanted)  # by the segment that made them
            yield BlockGap(block, ops, wanted, free | counted, early[-1])
    for op in block.ops:
        for inner in () if op in paired else op.blocks:
            yield from _block_gaps(inner, paired)


def _can_repeat(op: Op) -> bool:
    """Effects and callbacks happen once, and what has no rule has an unknown cost. Nor is a choice
    among floats made twice: the second might round otherwise, and choose another."""
    for each in op.walk():
        if each.has_effects or each.role is Role.BARRIER or each.name not in RULES:
            return False
        if each.outside and each.name != "custom_partitioning":  # the only pure one
            return False
        if each.name in _CHOICES and is_float(each.inputs[0]):
            return False
        if any(value.opaque or value.offloaded for value in each.tensors):
            return False
    return not op.has_effects
