"""How an algorithm edits a graph. It only adds a new way to some results, and leaves the old way to
be dropped as dead code. So whatever it has not understood still finds its operands."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from shardprop.algorithms.indices import stacked_source
from shardprop.ir.graph import Block, Graph, Op, Role, Value, kin
from shardprop.ir.order import producers_first
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import Copier, reshaped
from shardprop.passes.scans import handing_over, ports_of, set_ports
from shardprop.passes.scope import Scope


class Editor:
    """`blocks` are those of a copy of the graph, in order, but for the user's `shard_map`s."""

    def __init__(self, graph: Graph) -> None:
        self.graph = Copier().graph(graph)
        regions = list(self.graph.body.regions())
        manual = [op for op in regions if op.params.get("barred")]
        barred = {inner for op in manual for block in op.blocks for inner in block.blocks()}
        self.blocks = [block for block in self.graph.body.blocks() if block not in barred]
        self._scans = {op.blocks[0]: op for op in regions if op.name == "scan"}
        self._block_of = {op: block for block in self.blocks for op in block.ops}
        self._homes = {value: block for block in self.blocks for value in block.values()}
        self._added: dict[Op, list[Op]] = {}
        self._replaced: dict[Op, Sequence[Value]] = {}
        self._handing: dict[tuple[Block, Block], Callable[[Value], Value]] = {}
        self._block, self._ops = self.graph.body, list[Op]()

    def with_later_scans(self, block: Block) -> list[Block]:
        """A block, and if it is a scan's body, those of the scans that read its stacks."""
        return [block] + [
            other
            for other, scan in self._scans.items()
            if other is not block
            and other in self.blocks
            and any(
                self._homes.get(stacked_source(port.outputs[0])) is block
                for port in ports_of(scan, Role.SCANNED)
            )
        ]

    def before(self, op: Op) -> Scope:
        """Go on there: what is added to the scope runs before the operation."""
        self._homes.update((value, self._block) for new in self._ops for value in new.outputs)
        self._block, self._ops = self._block_of[op], self._added.setdefault(op, [])
        return Scope(op.origin, self._ops)

    def bring(self, value: Value) -> Value:
        """A value for use here. One from an earlier scan's body comes by way of a stack."""
        home = self._homes.get(value, self._block)
        if home is self._block:
            return value
        if (home, self._block) not in self._handing:
            scans = self._scans[home], self._scans[self._block]
            self._handing[home, self._block] = handing_over(*scans)
        brought = self._handing[home, self._block](value)
        self._homes[brought] = self._block
        return brought

    def replace(self, op: Op, results: Sequence[Value]) -> None:
        self._replaced[op] = results

    def finish(self, unless_alive: Collection[Op] = ()) -> Graph | None:
        """The new graph. None if it still needs all of some operations, and so gains nothing."""
        if not self._replaced:
            return None
        for block in self.blocks:
            ops: list[Op] = []
            for op in block.ops:
                ops += self._added.get(op, ())
                if op in self._replaced:
                    pairs = zip(op.outputs, self._replaced[op], strict=True)
                    ops += [reshaped(old, new, op.origin) for old, new in pairs]
                else:
                    ops.append(op)
            block.ops = ops
        for scan in dict.fromkeys(self._scans[block] for pair in self._handing for block in pair):
            set_ports(scan, scan.ports)
        for block in self.blocks:
            block.ops = producers_first(block.ops)
        graph = drop_dead_code(self.graph)
        alive = {kin(op) for op in graph.ops}
        return None if unless_alive and alive >= set(map(kin, unless_alive)) else graph
