"""Says, in the user's own names and source lines, why each collective is there."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping

from shardprop.ir.graph import Graph, Op, Role, Use, Value
from shardprop.resharding.steps import Step
from shardprop.rules.collectives import COLLECTIVES
from shardprop.rules.registry import ATTENTION
from shardprop.rules.vocabulary import Work
from shardprop.schedule.program import Instruction, Reshard
from shardprop.sharding.layout import Axes, Layout, Sizes
from shardprop.strategies.strategy import Strategy
from shardprop.units import short_dtype

_MOST_VISITS = 64

_OPERATIONS = {
    "dot_general": "matrix product",
    "ragged_dot_general": "matrix product",
    "conv_general_dilated": "convolution",
    "join": "slice or concatenation",
    "update": "update",
    "gather": "lookup",
    "reduce_sum": "sum",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
    "add_any": "sum of gradients",
    **dict.fromkeys(ATTENTION, "attention"),
}
_PORTS = {
    Role.KEPT: "next reader",
    Role.CONSTANT: "loop",
    Role.PREDICATE: "loop or branch",
    Role.BRANCH: "branch",
    Role.BOUNDARY: "result",
    Role.CARRY: "loop",
    Role.SCANNED: "scan",
    Role.STACKED: "scan",
    Role.BARRIER: "checkpoint",
    Role.ENTER: "shard_map",
    Role.EXIT: "shard_map",
}


class Explainer:
    def __init__(
        self,
        graph: Graph,
        chosen: Mapping[Op, Strategy],
        result_paths: Mapping[Op, str],
        sizes: Sizes,
    ) -> None:
        self.graph, self.chosen, self.result_paths = graph, chosen, result_paths
        self.sizes = sizes
        self._staged = {op for region in graph.staged for op in region.walk()}

    def name(self, value: Value) -> str:
        """The argument that a value is, or is a cast, a view or a layer of."""
        while not value.name and value.producer:
            op = value.producer.op
            passes = op.name in ("convert_element_type", "constraint", "transpose", "reshape")
            if not (
                passes
                or op.role in (Role.CONSTANT, Role.SCANNED, Role.BARRIER, Role.CARRY, Role.ENTER)
            ):
                break
            value = op.inputs[0]
        return value.name

    def source(self, value: Value) -> str:
        """The line that made a value, or else the first that reads it."""
        seen: set[Op] = set()
        while value.producer and (port := value.producer.op).name == "port" and not value.name:
            # A carry that a loop only hands on comes back to itself. It was made before the loop.
            value = port.inputs[0 if port in seen else -1]
            seen.add(port)
        ops = [value.producer.op] if value.producer else []
        ops += [use.op for use in self.graph.uses.get(value, ())]
        return next(filter(None, (op.origin.source() for op in ops)), "")

    def explain(self, instruction: Instruction, axes: Axes) -> tuple[str, str]:
        """A collective's source line and reason."""
        over, op = " and ".join(self.sizes.merged(axes)), instruction.op
        if isinstance(instruction, Reshard):
            (result,) = instruction.outputs
            assert result.owner
            return self._resharded(result.owner.value, instruction.step, result.owner)
        if op.name == "while":
            reason = f"a vmapped loop communicates, so {over} must agree on when it ends"
        elif op in self._staged and op.name == "ppermute":
            what = self._subject(op.inputs[0], instruction.inputs[0].layout)
            reason = f"{what} goes on to the pipeline's next stage"
        elif op.outside or op.name in COLLECTIVES:
            library = op.origin.library()
            owner = f"{library}'s" if library else "your own"
            reason = f"{owner} {op.name.removesuffix('_invariant')} asks for it"
        else:
            what = self._subject(op.inputs[0], instruction.inputs[0].layout)
            reason = (
                f"{what} is split over {over} along the dimension that the {noun(op)} works across"
            )
        return op.origin.source(), reason

    def _subject(self, value: Value, layout: Layout) -> str:
        shown = Layout(layout.dims).merged(self.sizes).show(value.shape, short_dtype(value.dtype))
        return self.name(value) or shown

    def _resharded(self, value: Value, step: Step, owner: Use) -> tuple[str, str]:
        over, reader = " and ".join(self.sizes.merged(step.axes)), self._reader(value, owner)
        if step.kind in ("all_reduce", "reduce_scatter"):
            return self._summed(value, step.axes[0], over)
        what, wanted = (
            self._subject(value, step.source),
            self.chosen[reader.op].layouts[reader.index],
        )
        before, after = (x.merged(self.sizes).show(value.shape) for x in (step.source, wanted))
        needs = f"as {after}" if wanted.cut_axes else "replicated"
        had = before if self.name(value) else f"split over {over}"
        made = (
            self.chosen[value.producer.op].layouts[value.producer.index]
            if value.producer
            else wanted
        )
        for pinned, follows in self._pins_near(value, reader):
            layout = self.chosen[pinned].layouts[0]
            causes = layout.dims == (wanted if follows else made).dims
            if pinned.name == "constraint" and causes and pinned.origin.eqn:
                spec = layout.merged(self.sizes).partition_spec()
                if follows:
                    return (
                        pinned.origin.source(),
                        f"{what} is {had}, but the constraint here pins it to {spec}",
                    )
                return (
                    pinned.origin.source(),
                    f"the constraint here pins {what} to {spec}, but the {noun(reader.op)} needs "
                    f"it {needs}",
                )
        if reader.op in self.result_paths:
            return self.source(
                value
            ), f"{what} is {had}, but {self.result_paths[reader.op]} is returned {needs}"
        if self.name(value):
            had = f"pinned as {had}" if self._is_pinned(value) else f"stored as {had}"
        source = reader.op.origin.source() or self.source(value)
        return source, f"{what} is {had}, but the {noun(reader.op)} needs it {needs}"

    def _is_pinned(self, value: Value) -> bool:
        name = self.name(value)
        return any(
            port.pins for port in self.graph.arguments if name and port.outputs[0].name == name
        )

    def _reader(self, value: Value, owner: Use) -> Use:
        """The use that a reshard serves: for a kept copy, one that wants it as it is kept."""
        if owner.op.role is not Role.KEPT:
            return owner
        kept, uses = self.chosen[owner.op].layouts[0], self.graph.uses[value]
        return next(
            (use for use in uses if self.chosen[use.op].layouts[use.index] == kept), uses[0]
        )

    def _pins_near(self, value: Value, reader: Use) -> Iterator[tuple[Op, bool]]:
        """Pins that only cheap operations separate from a reshard, and whether they follow it.

        A reshard costs the same anywhere along such a chain, so it may not lie next to its cause.
        """
        pending = deque(
            [(reader.op, True), *([(value.producer.op, False)] if value.producer else [])]
        )
        for _ in range(_MOST_VISITS):
            if not pending:
                return
            op, after = pending.popleft()
            if op.pins:
                yield op, after
            elif self.chosen[op].space.rule.work in (Work.VIEW, Work.FUSED):
                large = [v for v in (op.outputs if after else op.inputs) if v.size >= value.size]
                if after:
                    pending += [(use.op, True) for v in large for use in self.graph.uses.get(v, ())]
                else:
                    pending += [(v.producer.op, False) for v in large if v.producer]

    def _is_from_stages(self, op: Op) -> bool:
        """Whether it takes the last stage's part of what they all return."""
        return op.name == "dynamic_slice" and any(op.origin is x.origin for x in self.graph.staged)

    def _summed(self, value: Value, axis: str, over: str) -> tuple[str, str]:
        """Follow a partial sum back to the operation that split the sum."""
        pending, seen = deque([value]), {value}
        while pending:
            if (maker := pending.popleft().producer) is None:
                continue
            op, strategy = maker.op, self.chosen[maker.op]
            factor = next(
                (strategy.space.factors[c.factor] for c in strategy.claims if c.axis == axis), None
            )
            if factor and factor.places and self._is_from_stages(op):
                return op.origin.source(), "the last stage's results are spread over " + over
            if factor and factor.places and maker.index in factor.partial:
                operands = [x.tensor for x in factor.places if x.tensor < len(op.inputs)]
                named = next((t for t in operands if self.name(op.inputs[t])), operands[0])
                what = self._subject(op.inputs[named], strategy.layouts[named])
                kind = {"gather": "indexed", "reduce_sum": "summed"}.get(op.name, "contracted")
                effect = f"the {noun(op)} must be added up over {over}"
                return op.origin.source(), f"{what} is split on its {kind} dimension, so {effect}"
            if factor and not factor.places:
                pending += [each for each in reversed(op.inputs) if each not in seen]
                seen.update(op.inputs)
        return self.source(value), f"{self.name(value) or 'the value'} is a partial sum over {over}"


def noun(op: Op) -> str:
    if op.params.get("passes_sums") or op.name.endswith(("_slot", "stack_layers", "round_total")):
        return "pipeline"
    if op.role:
        return _PORTS[op.role]
    return _OPERATIONS.get(op.name, op.name)
