"""A model of the memory that XLA gives a scheduled program on one device.

Like XLA, it keeps the arguments and the results for the whole run, fuses elementwise operations
into their readers, and frees every other buffer after its last use.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from shardprop.ir.graph import Op, Role, Use
from shardprop.rules.vocabulary import Work
from shardprop.schedule.build import Program, ShardedValue, Task
from shardprop.sharding.layout import Sizes


@dataclass(eq=False, slots=True)
class Buffer:
    copy: ShardedValue
    bytes: int
    first: int
    last: int


class Memory:
    """Attributes:
    buffers: each with the first and last moment at which it is held.
    spans: for each use, the first and last moment at which it needs its operand.
    ops: the operation at each moment.
    profile: the bytes held at each moment.
    """

    def __init__(self, program: Program, donated: Collection[int], sizes: Sizes) -> None:
        self._sizes = sizes
        self.buffers: list[Buffer] = []
        self.spans: dict[Use, tuple[int, int]] = {}
        self.ops: list[Op | None] = [None]
        self._held: dict[
            ShardedValue, Sequence[Buffer]
        ] = {}  # what must stay alive for a copy to be read
        read = {copy for task in program.tasks for copy in task.inputs} | set(program.results)
        arguments = [self._store(copy) for copy in program.params if copy in read]
        spare = [program.params[index].bytes for index in donated if program.params[index] in read]
        results = []
        for copy in program.results:
            if copy.bytes in spare:
                spare.remove(copy.bytes)
            else:
                results.append(Buffer(copy, copy.bytes, 0, 0))
        self._run(program, placed=set(program.results))
        self.buffers += results
        for buffer in arguments + results:
            buffer.last = len(self.ops) - 1
        changes = np.zeros(len(self.ops) + 1, np.int64)
        amounts = np.array([buffer.bytes for buffer in self.buffers], np.int64)
        np.add.at(changes, [buffer.first for buffer in self.buffers], amounts)
        np.add.at(changes, [buffer.last + 1 for buffer in self.buffers], -amounts)
        self.profile = changes.cumsum()[:-1]
        self.peak = int(self.profile.max())

    def at_peak(self) -> list[Buffer]:
        moment = int(self.profile.argmax())
        live = [each for each in self.buffers if each.first <= moment <= each.last]
        return sorted(live, key=lambda buffer: -buffer.bytes)

    def _store(self, copy: ShardedValue) -> Buffer:
        now = len(self.ops) - 1
        size = 0 if copy.value.offloaded else copy.bytes
        self.buffers.append(buffer := Buffer(copy, size, now, now))
        self._held[copy] = (buffer,)
        return buffer

    def _sources(self, copies: Sequence[ShardedValue]) -> list[Buffer]:
        return list(dict.fromkeys(each for copy in copies for each in self._held.get(copy, ())))

    def _touch(self, buffers: Sequence[Buffer], moment: int) -> None:
        for buffer in buffers:
            buffer.last = max(buffer.last, moment)

    def _run(self, program: Program, placed: set[ShardedValue]) -> None:
        """`placed` copies are written straight into buffers that are counted elsewhere."""
        readers, whole = _readers(program, placed)
        for task in program.tasks:
            self.ops.append(task.op)
            now, work, sources = len(self.ops) - 1, _work(task), self._sources(task.inputs)
            if task.bodies:
                self._region(task, sources, placed)
            elif task.fence or task.op.name == "barrier":
                self._held |= {
                    new: self._sources([old]) for old, new in zip(task.inputs, task.outputs)
                }
                self._touch(sources, now)
            elif work in (Work.VIEW, Work.FUSED) and _fuses(task, sources, readers, whole):
                self._held |= dict.fromkeys(task.outputs, sources)
            else:
                reuses = work in (Work.FUSED, Work.IN_PLACE) or _reduces_in_place(task)
                overwritten = [s for s in sources if reuses and s.bytes == task.outputs[0].bytes][
                    :1
                ]
                self._touch([each for each in sources if each not in overwritten], now)
                self._touch(overwritten, now - 1)
                for copy in task.outputs:
                    if copy not in placed:
                        self._store(copy)
                if self._transposes(task):
                    larger = max(*task.inputs, *task.outputs, key=lambda copy: copy.bytes)
                    self.buffers.append(Buffer(larger, larger.bytes, now, now))
            if task.strategy or task.bodies or (task.op.ports and not task.step and not task.fence):
                self.spans |= dict.fromkeys(task.op.operands(), (now, len(self.ops) - 1))
        self._touch(self._sources(program.results), len(self.ops) - 1)

    def _transposes(self, task: Task) -> bool:
        """Whether XLA copies a collective's data, to have the dimension that it moves first."""
        if not task.step or task.step.kind not in ("all_gather", "reduce_scatter", "all_to_all"):
            return False
        step, value = task.step, task.inputs[0].value
        at_once = step.slices(value.shape, task.inputs[0].itemsize, self._sizes) == 1
        return at_once and step.source.dims[1:] != step.target.dims[1:]

    def _region(self, task: Task, sources: list[Buffer], placed: set[ShardedValue]) -> None:
        op, start = task.op, len(self.ops) - 1
        outputs = [self._store(copy) for copy in task.outputs if copy not in placed]
        roles = [use.op.role for use in op.feeds]
        steady = self._sources(
            [copy for copy, role in zip(task.inputs, roles) if role is not Role.CARRY]
        )
        self._touch(sources, start - 1)  # a carry starts in its first value's buffer
        for body in task.bodies:
            for copy in body.params:
                if copy.owner and copy.owner.op.role is Role.SCANNED:
                    self._store(copy)
            self._run(body, {c for c, u in zip(body.results, _roles(task, body)) if u != "stacked"})
        self._touch(steady + outputs, len(self.ops) - 1)


def _roles(task: Task, body: Program) -> list[Role | None]:
    block = task.op.blocks[list(task.bodies).index(body)]
    return [use.op.role for use in block.results]


def _work(task: Task) -> Work:
    if task.cast:
        return Work.FUSED
    if task.step:
        return Work.FUSED if task.step.kind in ("slice", "mask") else Work.KERNEL
    return task.strategy.space.rule.work if task.strategy else Work.KERNEL


def _renames(task: Task) -> bool:
    sizes = [copy.bytes for copy in task.inputs + task.outputs]
    return _work(task) is Work.VIEW and len(sizes) == 2 and sizes[0] == sizes[1]


def _reduces_in_place(task: Task) -> bool:
    """Terms that are wider, or that go as integers, are converted into a buffer of their own."""
    reduces = task.step and task.step.kind == "all_reduce"
    return bool(reduces and not task.inputs[0].bits and not task.inputs[0].read)


def _readers(
    program: Program, placed: set[ShardedValue]
) -> tuple[dict[ShardedValue, int], set[ShardedValue]]:
    """How many tasks read each copy, and which copies something needs stored."""
    readers: dict[ShardedValue, int] = {}
    whole = set(program.results)
    for task in reversed(program.tasks):
        work, count = _work(task), 1
        stored = (
            task.inputs if work is Work.KERNEL else task.inputs[:1] if work is Work.IN_PLACE else []
        )
        if _renames(task):
            count, stored = (
                readers.get(task.outputs[0], 1),
                task.inputs * (task.outputs[0] in whole),
            )
        if _renames(task) or _reduces_in_place(task):
            placed.update(task.inputs * (task.outputs[0] in placed))
        whole.update(stored)
        for copy in dict.fromkeys(task.inputs):
            readers[copy] = readers.get(copy, 0) + count
    return readers, whole


def _fuses(
    task: Task, sources: list[Buffer], readers: dict[ShardedValue, int], whole: set[ShardedValue]
) -> bool:
    """Whether the results are computed inside their readers, and so never stored."""
    if _renames(task):
        return True
    if any(copy in whole for copy in task.outputs):
        return False
    if all(readers.get(copy, 0) <= 1 for copy in task.outputs):
        return True
    # Each reader repeats the work only if it is cheap, and reads no more than it would have.
    cheap = not task.strategy or task.strategy.space.rule.effort <= 1
    return cheap and sum(each.bytes for each in sources) <= 1.1 * task.outputs[0].bytes
