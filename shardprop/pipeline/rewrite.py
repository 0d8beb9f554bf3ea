"""Makes the graph in which the stacks run as a pipeline."""

from __future__ import annotations

from shardprop.hardware.cluster import Cluster
from shardprop.ir.graph import Graph, Op, Role, Value
from shardprop.ir.order import producers_first
from shardprop.passes.dead_code import drop_dead_code
from shardprop.passes.edit import Copier
from shardprop.passes.scans import ports_of
from shardprop.passes.scope import Scope, integers
from shardprop.pieces.part import Finder
from shardprop.pieces.piece import Pieces
from shardprop.pipeline.roll import rolled
from shardprop.pipeline.rounds import in_rounds, pairs_of
from shardprop.pipeline.stacks import Stacks
from shardprop.pipeline.staged_scan import Kind, StagedScan
from shardprop.pipeline.ticks import Ticks
from shardprop.pipeline.timetable import Pipeline
from shardprop.pipeline.totals import totals_apart
from shardprop.sharding.layout import Layout


def stacked(graph: Graph, cluster: Cluster) -> Stacks:
    """Those of the same program, with its layers in scans that can be cut in micro-batches."""
    stacks = Stacks(Finder(graph, cluster.backend))
    graph, between = rolled(stacks)
    if graph is not stacks.finder.graph:
        stacks = Stacks(Finder(graph, cluster.backend))
    if (graph := totals_apart(stacks)) is not stacks.finder.graph:
        stacks = Stacks(Finder(graph, cluster.backend))
    stacks.between = between
    return stacks


def in_stages(graph: Graph, pipeline: Pipeline, cluster: Cluster) -> Graph:
    """The graph must be `stacked`. A stack that cannot run in rounds has just one."""
    copy = Copier().graph(graph)
    finder, traces = Finder(copy, cluster.backend), dict[object, object]()
    way, parts = Stacks(finder).check(pipeline.microbatches)
    pairs = pairs_of(finder, parts, way, pipeline.rounds) if way and pipeline.rounds > 1 else []
    paired = {scan for pair in pairs for scan in (pair.forward, pair.backward)}
    staged = {
        scan: StagedScan(
            scan,
            pipeline if scan in paired else pipeline._replace(rounds=1),
            Pieces(part, cluster.backend, traces),
            cluster.sizes,
        )
        for part in parts
        for scan in part.ops
    }
    made: dict[Op, list[Op]] = {}  # what takes the place of some operations
    for pair in pairs:
        made |= {op: [] for op in (*pair.middle.ops, pair.backward)}
        made[pair.forward] = in_rounds(pair, staged[pair.forward], staged[pair.backward])
    buffers: dict[tuple[Value, Layout], Value] = {}
    made |= {scan: _at_once(each, buffers) for scan, each in staged.items() if scan not in paired}
    for block in dict.fromkeys(part.block for part in parts):
        block.ops = producers_first([new for op in block.ops for new in made.get(op, [op])])
    return drop_dead_code(copy)


def _at_once(staged: StagedScan, buffers: dict[tuple[Value, Layout], Value]) -> list[Op]:
    """All ticks of a scan in one loop. `buffers` has the stacks of earlier scans, as their stages
    hold them, and is given this one's."""
    scope, scanned = Scope(staged.scan.origin), ports_of(staged.scan, Role.SCANNED)
    keys = {port: (port.inputs[0], staged.layout(port)) for port in scanned}
    given = {port: buffers[key] for port, key in keys.items() if key in buffers}
    staged.take_operands(scope, given)
    state = Ticks(staged).run(scope, integers(0), staged.pipeline.ticks, staged.start(scope), given)
    staged.finish(scope, state)
    for port in ports_of(staged.scan, Role.STACKED):
        if (Kind.BUFFER, port) in state:
            buffers[port.outputs[0], staged.layout(port)] = state[Kind.BUFFER, port]
    return scope.ops
