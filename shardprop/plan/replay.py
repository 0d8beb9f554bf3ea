"""Using a saved plan in place of the solver, after checking that it still fits the function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardprop.errors import ShardingError
from shardprop.frontend.build import ArgumentSpec, Boundary
from shardprop.hardware.cluster import Cluster
from shardprop.ir.digest import digest
from shardprop.ir.graph import Graph, Role, Use, Value
from shardprop.plan.data import Operation, PlanData, Tensor
from shardprop.sharding.layout import Layout, Sizes
from shardprop.strategies.decisions import Decisions
from shardprop.strategies.strategy import Claim, Strategy, StrategySpace, in_order
from shardprop.strategies.table import strategy_table
from shardprop.units import short_dtype


def stale(plan: PlanData, difference: str) -> ShardingError:
    return ShardingError(
        f"The plan saved for {plan.function} is stale: {difference}. Plan again without plan=, "
        "and save that."
    )


def check_boundary(plan: PlanData, closed: Any, sizes: Sizes, boundary: Boundary) -> None:
    if plan.mesh != sizes:
        raise stale(plan, f"it is for the mesh {plan.mesh}, and this is {sizes}")
    _check_specs(plan, "argument", plan.arguments, boundary.arguments, closed.in_avals)
    _check_specs(plan, "result", plan.results, boundary.results, closed.out_avals)


def _check_specs(
    plan: PlanData,
    kind: str,
    saved: Sequence[Tensor],
    specs: Sequence[ArgumentSpec],
    avals: Sequence[Any],
) -> None:
    for tensor, spec, value in zip(saved, specs, map(Value, avals)):
        # Renaming a parameter changes no signature, so only the path within it counts.
        before = tensor.name.partition("/")[2], tensor.shape, tensor.dtype
        now = spec.path.partition("/")[2], value.shape, short_dtype(value.dtype)
        if before != now:
            shown = [f"{dtype}{list(shape)}" for _, shape, dtype in (before, now)]
            raise stale(
                plan, f"the {kind} {tensor.name} was {shown[0]}, and is now {spec.path}, {shown[1]}"
            )
        if spec.pin:
            wanted = spec.stored_layout(value.shape, plan.mesh)
            dims = [
                tensor.layout.dims[d] if d in spec.pin.open else c
                for d, c in enumerate(wanted.dims)
            ]
            ends_as = [
                x.effective(value.shape, plan.mesh)
                for x in (Layout(tuple(dims), wanted.partial), tensor.layout)
            ]
            if ends_as[0] != ends_as[1]:
                asked = wanted.show(value.shape, tensor.dtype)
                raise stale(
                    plan, f"the {kind} {spec.path} was {tensor.type}, and is now pinned to {asked}"
                )
    if len(saved) != len(specs):
        extra = saved[len(specs)].name if len(saved) > len(specs) else specs[len(saved)].path
        raise stale(
            plan,
            f"it has {len(saved)} {kind}s, and the function has {len(specs)}; they differ from "
            f"{extra} on",
        )


def check_options(
    plan: PlanData, remat: bool, microbatches: int | None, stages: int | None
) -> None:
    rewrites = plan.details.rewrites
    if stages not in (None, plan.stages):
        has = f"{plan.stages} stages" if plan.stages > 1 else "no pipeline"
        raise stale(plan, f"it has {has}, and this has {stages=}")
    if rewrites.recompute and not remat:
        raise stale(plan, "it recomputes values, and this has remat=False")
    if microbatches not in (None, plan.microbatches) or (microbatches == 1 and rewrites.parts):
        has = (
            "runs parts in pieces"
            if plan.microbatches == microbatches
            else f"has {plan.microbatches} micro-batches"
        )
        raise stale(plan, f"it {has}, and this has {microbatches=}")


def replay(plan: PlanData, graph: Graph, cluster: Cluster) -> tuple[Graph, Decisions]:
    """The graph after the plan's rewrites, and the decisions for that."""
    if plan.details.graph != digest(graph):
        raise stale(plan, _first_difference(plan, graph))
    graph = plan.details.rewrites.applied(graph, cluster)
    pinned = [axis for op in graph.nodes for pin in op.pins for axis in pin.layout.axes]
    if plan.fine_mesh.split(pinned) != plan.fine_mesh:
        raise stale(plan, f"it is on {plan.fine_mesh}, and the shardings name other sub-axes")
    table = strategy_table(graph, plan.fine_mesh, cluster.backend)
    # Donation and pins change which ports there are, but not the operations between them.
    inside = [op for op in graph.nodes if op.role is not Role.BOUNDARY]
    saved = dict(zip(inside, plan.details.interior))
    found = {op: _strategy(table[op], each) for op, each in saved.items()}
    for port, tensor in [*zip(graph.arguments, plan.arguments), *zip(graph.results, plan.results)]:
        layout = tensor.layout.expanded(plan.fine_mesh).effective(tensor.shape, plan.fine_mesh)
        strategy = table[port].holding(layout)
        # An argument and its next state share a port, so they must have been saved alike.
        found[port] = strategy if found.get(port, strategy) is strategy else None
    for port in graph.arguments[len(plan.arguments) :]:  # closed-over arrays, which are pinned
        found[port] = table[port].unsharded

    strategies = {}
    for op in graph.nodes:
        if (strategy := found.get(op)) is None:
            where = op.origin.source() or op.tensors[-1].name
            raise stale(plan, f"its layout for {op.name} at {where} is no longer possible")
        strategies[op] = strategy
    repeated = frozenset(Use(op, index) for op, each in saved.items() for index in each.repeated)
    chunked = frozenset(Use(op, index) for op, each in saved.items() for index in each.chunked)
    details, unroll = plan.details, dict(zip(graph.scans, plan.details.unroll))
    return graph, Decisions(
        strategies, repeated, unroll, details.prefetch, chunked, details.interior_first
    )


def _strategy(space: StrategySpace, saved: Operation) -> Strategy | None:
    if any(name not in space.names for name, _, _ in saved.claims):
        return None
    claims = [Claim(space.names.index(name), runs, axis) for name, runs, axis in saved.claims]
    return space.get(in_order(tuple(claims)))


def _first_difference(plan: PlanData, graph: Graph) -> str:
    saved = [each for each in plan.details.operations if not each.name.startswith("port:")]
    ops = [op for op in graph.nodes if op.name != "port"]
    if any(plan.details.rewrites):  # the plan lists the operations after those
        names = {each.name for each in saved}
        new = next((op for op in ops if op.name not in names), None)
        found = new and f"it has no {new.name}, as the function has at {new.origin.source()}"
        return found or "the function's operations, shapes or constants have changed"
    for before, op in zip(saved, ops):
        shapes = [tensor.shape for tensor in before.results], [value.shape for value in op.outputs]
        if (before.name, shapes[0]) != (op.name, shapes[1]):
            now = f"{op.name} {shapes[1]}, at {op.origin.source()}"
            return f"it has {before.name} {shapes[0]} where the function has {now}"
    if len(saved) != len(ops):
        return f"it has {len(saved)} operations, and the function has {len(ops)}"
    return "the function has the same operations, but other constants, parameters or operands"
