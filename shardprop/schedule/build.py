"""From a graph and its decisions to a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from shardprop.ir.graph import Block, Graph, Op, Use, Value
from shardprop.resharding.resharder import Resharder
from shardprop.schedule.casts import sink_casts
from shardprop.schedule.finish import finish
from shardprop.schedule.program import (
    Barrier,
    Cast,
    Compute,
    Cond,
    Fence,
    Instruction,
    Manual,
    Program,
    Reshard,
    Scan,
    ShardedValue,
    While,
)
from shardprop.sharding.layout import Axes, Layout
from shardprop.strategies.decisions import Decisions
from shardprop.sums.holding import Holding, holding


def schedule(graph: Graph, decisions: Decisions, resharder: Resharder) -> Program:
    held = holding(graph, decisions.strategies, resharder.cluster.backend)
    program = _Scheduler(graph, decisions, held, resharder).program(graph.body)
    return finish(program, decisions, resharder.cluster)


class _Scheduler:
    """Schedules one block: each operation in turn, after the reshards that its operands need."""

    def __init__(
        self, graph: Graph, decisions: Decisions, held: Holding, resharder: Resharder
    ) -> None:
        self.graph = graph
        self.decisions = decisions
        self.held = held
        self.resharder = resharder
        self.instructions: list[Instruction] = []
        # Each value in all the layouts that it has had so far. The first is its producer's.
        self.versions: dict[Value, dict[Layout, ShardedValue]] = {}

    def program(self, block: Block) -> Program:
        params = [self._produce(value) for value in block.params]
        for op in block.ops:
            inputs = self._operands(self.graph.operands[op])
            outputs = [self._produce(value) for value in op.outputs]
            if op.ports:
                self.instructions.append(self._region(op, inputs, outputs))
            else:
                self.instructions.append(
                    Compute(op, inputs, outputs, self.decisions.strategies[op])
                )
        results = [self._operands([use])[0] for use in block.results]
        return Program(params, _without_unused(sink_casts(self.instructions), results), results)

    def _region(
        self, op: Op, inputs: list[ShardedValue], outputs: list[ShardedValue]
    ) -> Instruction:
        bodies = [
            _Scheduler(self.graph, self.decisions, self.held, self.resharder).program(block)
            for block in op.blocks
        ]
        params = op.params
        if op.name == "barrier":
            return Barrier(op, inputs, outputs)
        if op.name == "manual":
            return Manual(op, inputs, outputs, bodies[0])
        if op.name == "cond":
            return Cond(op, inputs, outputs, bodies)
        if op.name == "while":
            test, body = bodies
            lockstep = _lockstep_axes(op, test, body)
            return While(op, inputs, outputs, body, params["consts"], len(outputs), test, lockstep)
        counts = params["consts"], params["carries"]
        unroll = self.decisions.unroll.get(op, params["unroll"])
        return Scan(
            op, inputs, outputs, bodies[0], *counts, params["length"], params["reverse"], unroll
        )

    def _produce(self, value: Value) -> ShardedValue:
        if owner := value.producer:
            strategy = self.decisions.strategies[owner.op]
            made = self._sharded(
                value, strategy.layouts[owner.index], strategy.bytes[owner.index], owner
            )
        else:
            replicated = Layout.replicated(len(value.shape))
            made = ShardedValue(value, replicated, value.bytes, None)
        self.versions[value] = {made.layout: made}
        return made

    def _sharded(self, value: Value, layout: Layout, size: int, owner: Use) -> ShardedValue:
        """`size` is its bytes in the value's own type."""
        sharded = ShardedValue(value, layout, size, owner)
        if layout.partial:
            sharded.bits = self.held.bits.get(value, 0)
            sharded.read = value in self.held.read
            sharded.bytes = size // value.itemsize * sharded.itemsize
        return sharded

    def _operands(self, uses: Sequence[Use]) -> list[ShardedValue]:
        """Each use's value in the layout that it wants, resharded first if need be."""
        operands, strategies = [], self.decisions.strategies
        for use in uses:
            value = use.op.inputs[use.index]
            if value not in self.versions:  # a constant
                self._produce(value)
            kept = self._kept(value, use.op)
            wanted = strategies[use.op].layouts[use.index]
            operands.append(self.versions[value].get(wanted) or self._reshard(kept, use, use.op))
        if self.decisions.repeated:
            for index, use in enumerate(uses):
                if use in self.decisions.repeated:
                    self._repeat(use, index, operands)
        if self.held.bits:
            return list(map(self._widened, operands, uses))
        return operands

    def _kept(self, value: Value, reader: Op) -> ShardedValue:
        """The version that the value's readers start from."""
        versions = self.versions[value]
        made = next(iter(versions.values()))
        holder = self.graph.holders.get(value)
        if holder is None:
            return made
        kept = versions.get(self.decisions.strategies[holder].layouts[0])
        return kept or self._reshard(made, Use(holder, 0), reader)

    def _reshard(self, x: ShardedValue, use: Use, reader: Op, reuse: bool = True) -> ShardedValue:
        """To the layout that `use` wants, skipping the steps that another reader has taken."""
        value, versions = x.value, self.versions[x.value]
        wanted = self.decisions.layout(use)
        for step in self.resharder.steps(value.shape, value.itemsize, x.layout, wanted):
            if not reuse or step.target not in versions:
                size = math.prod(step.target.local_shape(value.shape, self.resharder.sizes))
                result = self._sharded(value, step.target, size * value.itemsize, use)
                versions[step.target] = result
                step = step._replace(of_stack=self.graph.is_scanned(value))
                self.instructions.append(Reshard(reader, [x], [result], step))
            x = versions[step.target]
        return x

    def _repeat(self, use: Use, index: int, operands: list[ShardedValue]) -> None:
        """Reshard `operands[index]` afresh, behind a fence with the largest other operand. Without
        that, XLA would reuse the first reshard, or start this one long before it is needed."""
        others = [i for i, x in enumerate(operands) if i != index and x.value.producer]
        if not others:
            return
        other = max(others, key=lambda i: operands[i].bytes)
        before = [self._kept(use.value, use.op), operands[other]]
        kept, operands[other] = fenced = [replace(x) for x in before]
        self.instructions.append(Fence(use.op, before, fenced))
        operands[index] = self._reshard(kept, use, use.op, reuse=False)

    def _widened(self, x: ShardedValue, use: Use) -> ShardedValue:
        """An operand in the type that holds its reader's terms."""
        op = use.op
        bits = self.held.bits.get(op.outputs[0], 0) if op.outputs else 0
        # A product is asked for wider results instead, so that it keeps its fast kernel.
        if not bits or "preferred_element_type" in op.params:
            return x
        wide = ShardedValue(x.value, x.layout, 0, use, bits)
        if wide.dtype == x.dtype:
            return x
        wide.bytes = x.bytes // x.itemsize * wide.itemsize
        self.instructions.append(Cast(op, [x], [wide]))
        return wide


def _without_unused(
    instructions: Sequence[Instruction], results: Sequence[ShardedValue]
) -> list[Instruction]:
    """A holder's layout may serve no reader, and a cast may have been sunk into all of its."""
    needed, kept = set(results), []
    for each in reversed(instructions):
        optional = isinstance(each, Reshard) or each.op.name == "convert_element_type"
        if not optional or each.outputs[0] in needed:
            needed.update(each.inputs)
            kept.append(each)
    return kept[::-1]


def _lockstep_axes(loop: Op, test: Program, body: Program) -> Axes:
    """The axes over which a vmapped loop must agree to go on: none, if each device only steps
    the rows that it tests, and never communicates."""
    (going,) = test.results
    rows = going.layout.dims
    alone = all(x.layout.dims[: len(rows)] == rows and not x.layout.partial for x in body.results)
    if alone and not loop.outside and not test.communicates() and not body.communicates():
        return ()
    return going.layout.cut_axes
