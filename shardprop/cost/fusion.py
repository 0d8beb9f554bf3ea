"""Which of a block's values XLA stores, and which it computes inside their readers.

a = x + y       # fused: its one reader computes it, so x and y live until then
b = tanh(a)     # stored: a product reads its operands from memory
c = b @ w       # stored, as every kernel's result is
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from shardprop.rules.vocabulary import Work
from shardprop.schedule.program import (
    Cast,
    Compute,
    Fence,
    Instruction,
    JoinChunks,
    Patch,
    Program,
    ReadLayer,
    Reshard,
    Scan,
    ShardedValue,
    Start,
    TakeChunk,
    Wait,
    WriteLayer,
)

# A value with several readers is still fused if each then reads at most so much more than the value
# itself. A guess at XLA's rule: it admits a bias or a scale beside the operand, and no second
# array.
_MOST_GROWTH = 1.1
# XLA unrolls a reduction of so few elements, such as a distance in space, into its reader's loop.
# A guess; it is seen to for three.
_SHORT = 8


def work_of(instruction: Instruction) -> Work:
    if isinstance(instruction, Compute):
        work = instruction.strategy.space.rule.work
        return Work.FUSED if work is Work.REDUCE and _is_short(instruction) else work
    if isinstance(instruction, Cast | ReadLayer | TakeChunk | JoinChunks):
        return Work.FUSED
    if isinstance(instruction, WriteLayer | Patch):
        return Work.IN_PLACE
    if isinstance(instruction, Reshard) and not instruction.step.communicates:
        return Work.FUSED
    return Work.KERNEL


def _is_short(reduction: Compute) -> bool:
    (operand, *_), (result, *_) = reduction.inputs, reduction.outputs
    return operand.value.size <= _SHORT * result.value.size and not reduction.strategy.effort.sends


def is_renaming(instruction: Instruction) -> bool:
    """Whether its result is its operand's very bytes, as a reshape's is."""
    inputs, outputs = instruction.inputs, instruction.outputs
    if len(inputs) != 1 or len(outputs) != 1 or inputs[0].bytes != outputs[0].bytes:
        return False
    return work_of(instruction) is Work.VIEW


def reduces_in_place(instruction: Instruction) -> bool:
    """Terms that are wider, or that go as integers, are converted into a buffer of their own."""
    if not isinstance(instruction, Reshard) or instruction.step.kind != "all_reduce":
        return False
    (operand,) = instruction.inputs
    return not operand.bits and not operand.read


class Fusion(NamedTuple):
    """Attributes:
    readers: how many instructions read each value, looking through renamings.
    stored: the values that something must find in memory.
    placed: those that are written straight into a buffer that is counted elsewhere.
    """

    readers: dict[ShardedValue, int]
    stored: set[ShardedValue]
    placed: set[ShardedValue]

    def fuses(self, instruction: Instruction, source_bytes: int) -> bool:
        """Whether its results are never stored. It reads `source_bytes` of stored values."""
        if work_of(instruction) not in (Work.VIEW, Work.FUSED):
            return False
        if is_renaming(instruction):
            return True
        if not self.stored.isdisjoint(instruction.outputs):
            return False
        if all(self.readers.get(result, 0) <= 1 for result in instruction.outputs):
            return True
        # Each reader would repeat the work.
        if isinstance(instruction, Compute):
            rule = instruction.strategy.space.rule
            if rule.effort > 1 or rule.work is Work.REDUCE:
                return False
        return source_bytes <= _MOST_GROWTH * instruction.outputs[0].bytes


def fusion_of(program: Program, placed: Set[ShardedValue]) -> Fusion:
    """`placed` are the results whose buffers belong to the caller."""
    fusion = Fusion({}, set(program.results), set(placed))
    for each in _backward(program):
        work, reads = work_of(each), 1
        renames = is_renaming(each)
        if renames:  # what holds of the result holds of the operand
            reads = fusion.readers.get(each.outputs[0], 1)
            if each.outputs[0] in fusion.stored:
                fusion.stored.update(each.inputs)
        elif work is Work.KERNEL:
            fusion.stored.update(each.inputs)
        elif work is Work.IN_PLACE:
            fusion.stored.update(each.inputs[:1])
        fusion.placed.update(x for x, result in _overwritten(each) if result in fusion.placed)
        fusion.placed.update(
            x for x, result in _updated(each) if result in fusion.placed and x not in fusion.readers
        )
        for x in set(each.inputs):
            fusion.readers[x] = fusion.readers.get(x, 0) + reads
    return fusion


def _overwritten(each: Instruction) -> Iterable[tuple[ShardedValue, ShardedValue]]:
    """The operands that surely share a buffer with a result, each with that result."""
    if isinstance(each, Scan):  # a stack that a rotated scan carries was made for it
        return [(x.first, x.last) for x in each.carries if x.first.value is x.last.value]
    if isinstance(each, Fence):
        return zip(each.inputs, each.outputs)
    if isinstance(each, WriteLayer | Patch) or is_renaming(each) or reduces_in_place(each):
        return [(each.inputs[0], each.outputs[0])]
    return ()


def _updated(each: Instruction) -> Iterable[tuple[ShardedValue, ShardedValue]]:
    """Those that share one too, unless something reads them later."""
    if isinstance(each, Scan):
        return [(x.first, x.last) for x in each.carries]
    return [(each.inputs[0], each.outputs[0])] if work_of(each) is Work.IN_PLACE else ()


def _backward(program: Program) -> Iterator[Instruction]:
    """Last first, with each collective as its reshards."""
    for each in reversed(program.instructions):
        if isinstance(each, Start):
            yield from reversed(each.reshards)
        elif not isinstance(each, Wait):
            yield each
