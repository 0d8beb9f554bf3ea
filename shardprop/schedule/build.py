"""A graph and its space, as the exact sequence of tasks that each device runs.

The lowering, the memory model and the report all read this, which is why they agree.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardprop.ir.graph import Block, Graph, Op, Use, Value
from shardprop.ir.origin import Origin
from shardprop.passes.casts import WEIGHT_PORTS, is_narrowing_cast
from shardprop.resharding.resharder import Resharder, Step
from shardprop.sharding.layout import Axes, Layout
from shardprop.strategies.table import Strategy
from shardprop.sums.holding import Holding, holding, wider


@dataclass(eq=False, slots=True)
class ShardedValue:
    """A value in one layout. `owner` is the tensor whose strategy asked for that layout.

    The terms of a partial sum may have more `bits` than the value. If it was only `read` from a
    sharded array, it is reduced as integers. See `shardprop.sums`.
    """

    value: Value
    layout: Layout
    bytes: int
    owner: Use | None
    bits: int = 0
    read: bool = False
    read_by: Op | None = None  # the latest reader so far

    @property
    def dtype(self) -> Any:
        return wider(self.value.dtype, self.bits) if self.bits else self.value.dtype

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize if self.bits else self.value.itemsize

    @property
    def moved(self) -> bool:
        return bool(self.owner and self.owner.index < len(self.owner.op.inputs))


@dataclass(eq=False, slots=True)
class Task:
    """Runs `op`; or with a `step`, moves an operand for it; or as a `fence`, orders two copies."""

    op: Op
    inputs: list[ShardedValue]
    outputs: list[ShardedValue]
    strategy: Strategy | None = None
    step: Step | None = None
    bodies: Sequence[Program] = ()
    fence: bool = False
    cast: bool = False  # it only converts its operand to its result's type, on behalf of `op`
    after: Sequence[
        ShardedValue
    ] = ()  # what must be finished before it starts, though it reads none
    batched: bool = False  # its collective launches as one with that of the task before

    @property
    def origin(self) -> Origin:
        """A result's move belongs to the line that made the value."""
        maker = (
            self.inputs[0].value.producer if self.op.origin.eqn is None and self.inputs else None
        )
        return (maker.op if maker else self.op).origin

    @property
    def outside(self) -> bool:
        return self.op.outside and not (self.step or self.fence or self.cast)


@dataclass(eq=False)
class Program:
    params: list[ShardedValue]
    tasks: list[Task] = field(default_factory=list)
    results: list[ShardedValue] = field(default_factory=list)

    def walk(self) -> Iterator[Task]:
        for task in self.tasks:
            yield task
            for body in task.bodies:
                yield from body.walk()


# Whether to move a value again for this use, given the copy at hand and the move's seconds.
Repeats = Callable[[Use, ShardedValue, float], bool]


def schedule(
    graph: Graph, chosen: Mapping[Op, Strategy], resharder: Resharder, repeats: Repeats
) -> Program:
    held = holding(graph, chosen, resharder.cluster.backend)
    return _Scheduler(graph, chosen, held, resharder, repeats, graph.body).program


class _Scheduler:
    def __init__(
        self,
        graph: Graph,
        chosen: Mapping[Op, Strategy],
        held: Holding,
        resharder: Resharder,
        repeats: Repeats,
        block: Block,
    ) -> None:
        self.graph, self.chosen, self.resharder, self.repeats = graph, chosen, resharder, repeats
        self.held = held
        self.copies: dict[Value, dict[Layout, ShardedValue]] = {}  # the first is the producer's
        self.casts: dict[ShardedValue, Task] = {}
        self.program = Program([self._produce(value) for value in block.params])
        for op in block.ops:
            inputs = self._obtain(op.operands())
            bodies = [
                _Scheduler(graph, chosen, held, resharder, repeats, each).program
                for each in op.blocks
            ]
            outputs = [self._produce(value) for value in op.outputs]
            task = Task(op, inputs, outputs, chosen.get(op), bodies=bodies)
            self.program.tasks.append(task)
            if is_narrowing_cast(op):
                self.casts[outputs[0]] = task
            elif op.feeds:
                self._cast_inside(task)
        self.program.results = [self._obtain([use])[0] for use in block.results]
        self._drop_unused_moves()
        self._shrink_early()

    def _produce(self, value: Value) -> ShardedValue:
        if owner := value.producer:
            strategy = self.chosen[owner.op]
            copy = self._copy(
                value, strategy.layouts[owner.index], strategy.bytes[owner.index], owner
            )
        else:
            copy = ShardedValue(
                value, Layout.replicated(len(value.shape)), value.size * value.itemsize, None
            )
        self.copies[value] = {copy.layout: copy}
        return copy

    def _copy(self, value: Value, layout: Layout, size: int, owner: Use) -> ShardedValue:
        """`size` is its bytes in the value's own type."""
        copy = ShardedValue(value, layout, size, owner)
        if layout.partial:
            copy.bits, copy.read = self.held.bits.get(value, 0), value in self.held.read
            copy.bytes = size // value.itemsize * copy.itemsize
        return copy

    def _widened(self, copy: ShardedValue, use: Use) -> ShardedValue:
        """An operand in the type that holds its reader's terms."""
        op = use.op
        bits = self.held.bits.get(op.outputs[0], 0) if op.outputs else 0
        # A product is asked for wider results instead, so that it keeps its fast kernel.
        if not bits or "preferred_element_type" in op.params:
            return copy
        wide = ShardedValue(copy.value, copy.layout, 0, use, bits)
        if wide.dtype == copy.dtype:
            return copy
        wide.bytes = copy.bytes // copy.itemsize * wide.itemsize
        self.program.tasks.append(Task(op, [copy], [wide], cast=True))
        return wide

    def _obtain(self, uses: Sequence[Use]) -> list[ShardedValue]:
        """Each use's value in the layout that it wants, moved there first if need be."""
        found, again = list[ShardedValue](), list[int]()
        for use in uses:
            value, wanted = use.op.inputs[use.index], self.chosen[use.op].layouts[use.index]
            if value not in self.copies:
                self._produce(value)
            kept = self._kept(use)
            copy = self.copies[value].get(wanted)
            if copy and copy is not kept and copy.bytes > kept.bytes and len(uses) > 1:
                seconds = self.resharder.seconds(value.shape, value.itemsize, kept.layout, wanted)
                again += [len(found)] * self.repeats(use, copy, seconds * value.trips)
            found.append(copy or self._move(kept, use, use.op))
        for index in again:
            self._repeat(uses[index], index, found)
        for use, copy in zip(uses, found):
            copy.read_by = use.op
        return [*map(self._widened, found, uses)] if self.held.bits else found

    def _kept(self, use: Use) -> ShardedValue:
        value = use.value
        made = next(iter(self.copies[value].values()))
        holder = self.graph.holders.get(value)
        if holder is None:
            return made
        kept = self.copies[value].get(self.chosen[holder].layouts[0])
        return kept or self._move(made, Use(holder, 0), use.op)

    def _move(self, copy: ShardedValue, use: Use, reader: Op, reuse: bool = True) -> ShardedValue:
        value, copies = copy.value, self.copies[copy.value]
        wanted = self.chosen[use.op].layouts[use.index]
        for step in self.resharder.steps(value.shape, value.itemsize, copy.layout, wanted):
            if not reuse or step.target not in copies:
                size = math.prod(step.target.local_shape(value.shape, self.resharder.sizes))
                copies[step.target] = self._copy(value, step.target, size * value.itemsize, use)
                self.program.tasks.append(Task(reader, [copy], [copies[step.target]], step=step))
            copy = copies[step.target]
        return copy

    def _repeat(self, use: Use, index: int, operands: list[ShardedValue]) -> None:
        """Move afresh, fenced with another operand: XLA would reuse the old copy, or move early."""
        others = [i for i, copy in enumerate(operands) if i != index and copy.value.producer]
        if not others:
            return
        other = max(others, key=lambda i: operands[i].bytes)
        before = [self._kept(use), operands[other]]
        after = [replace(copy, read_by=None) for copy in before]
        self.program.tasks.append(Task(use.op, before, after, fence=True))
        operands[index], operands[other] = self._move(after[0], use, use.op, reuse=False), after[1]

    def _cast_inside(self, region: Task) -> None:
        """Give a scan or a barrier the original of a cast that was not moved, to cast it itself."""
        for index, (use, copy) in enumerate(zip(region.op.feeds, region.inputs)):
            if copy not in self.casts or use.op.role not in WEIGHT_PORTS:
                continue
            cast = self.casts[copy]
            (original,) = cast.inputs
            if original.moved:  # keeping the cast is then the lesser evil
                continue
            arrivals = region.bodies[0].params if region.bodies else region.outputs
            narrow = arrivals[index]
            size = narrow.bytes // narrow.value.itemsize * original.value.itemsize
            region.inputs[index] = original
            arrivals[index] = ShardedValue(
                original.value.like(narrow.value.shape), narrow.layout, size, narrow.owner
            )
            task = Task(cast.op, [arrivals[index]], [narrow], cast=True)
            self.casts[narrow] = task
            if region.bodies:
                region.bodies[0].tasks.insert(0, task)
            else:
                self.program.tasks.append(task)

    def _drop_unused_moves(self) -> None:
        needed, kept = set(self.program.results), []
        for task in reversed(self.program.tasks):
            if (
                task.fence
                or not (task.step or is_narrowing_cast(task.op))
                or task.outputs[0] in needed
            ):
                needed.update(task.inputs)
                kept.append(task)
        self.program.tasks = kept[::-1]

    def _shrink_early(self) -> None:
        """A collective that frees memory goes right after its operand, not before its reader."""
        readers = Counter(copy for task in self.program.tasks for copy in task.inputs)
        position: dict[ShardedValue, int] = {}
        order: dict[Task, int] = {}
        for index, task in enumerate(self.program.tasks):
            frees = (
                task.step and task.step.kind == "reduce_scatter" and readers[task.inputs[0]] == 1
            )
            order[task] = position.get(task.inputs[0], index) if frees else index
            position |= dict.fromkeys(task.outputs, order[task])
        self.program.tasks.sort(key=order.__getitem__)


def lockstep_axes(loop: Task) -> Axes:
    """The axes over which a vmapped loop must agree to go on: none, if each device only steps
    the rows that it tests, and never communicates."""
    (going,), carries = (body.results for body in loop.bodies)
    rows = going.layout.dims
    alone = all(c.layout.dims[: len(rows)] == rows and not c.layout.partial for c in carries)
    if alone and not loop.op.outside and not any(map(_communicates, loop.bodies)):
        return ()
    return going.layout.cut_axes


def _communicates(program: Program) -> bool:
    return any(
        (task.step and task.step.kind not in ("slice", "mask"))
        or (task.strategy and task.strategy.effort.sends)
        or (task.op.name == "while" and task.bodies and lockstep_axes(task))
        for task in program.walk()
    )
