"""What a function needs and produces in given layouts, from the compiler's own rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardprop.errors import ShardingError
from shardprop.frontend.build import Boundary, build_graph
from shardprop.frontend.trace import trace
from shardprop.hardware.backend import CPU
from shardprop.ir.graph import Graph, Op, Role, Value
from shardprop.passes.simplify import simplify
from shardprop.sharding.layout import Layout, is_plain
from shardprop.sharding.mesh import same_devices, with_auto_axes
from shardprop.strategies.classes import Dim, dim_classes
from shardprop.strategies.propagate import Allowed, propagate
from shardprop.strategies.strategy import Strategy
from shardprop.strategies.table import StrategyTable, strategy_table
from shardprop.tensor.spec import TensorSpec

Specs = list[TensorSpec]


def infer_forward(fn: Callable[..., Any], *specs: Any) -> tuple[Specs, Specs]:
    """The layouts in which `fn` runs locally, given its operands': (inputs, outputs)."""
    return _infer(fn, specs, None)


def infer_backward(fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> tuple[Specs, Specs]:
    """The same, given its results'. `in_specs` only supplies shapes and dtypes."""
    in_specs = [in_specs] if isinstance(in_specs, TensorSpec) else in_specs
    return _infer(fn, in_specs, jax.tree.leaves(out_specs))


def _infer(
    fn: Callable[..., Any], args: Sequence[Any], outputs: Specs | None
) -> tuple[Specs, Specs]:
    inputs = jax.tree.leaves(args)
    specs = inputs + (outputs or [])
    if not specs or not all(
        isinstance(s, TensorSpec) and same_devices(s.mesh, specs[0].mesh) for s in specs
    ):
        raise ShardingError(f"Inference takes TensorSpecs on one mesh, not {specs}.")
    mesh, sizes = specs[0].mesh, specs[0].sizes
    structs = jax.tree.map(lambda spec: jax.ShapeDtypeStruct(spec.shape, spec.dtype), args)
    try:
        closed, _ = trace(fn, structs, with_auto_axes(mesh).abstract_mesh)
    except (TypeError, ValueError) as failure:
        raise ShardingError(f"The function cannot take {inputs}: {failure}") from failure
    shapes = [aval.shape for aval in closed.out_avals]
    if outputs is not None and [spec.shape for spec in outputs] != shapes:
        raise ShardingError(
            f"The function's results have the shapes {shapes}, but out_specs is {outputs}."
        )
    # Nothing here depends on a back end, and naming one must not start JAX's.
    graph = simplify(build_graph(closed, sizes, CPU, Boundary.free(closed)))
    for end in [*graph.arguments, *graph.results]:
        end.role = Role.KEPT  # these need not be storable as plain arrays
    table = strategy_table(graph, sizes, CPU)
    operands = [end.outputs[0] for end in graph.arguments]
    results = [end.inputs[0] for end in graph.results]
    pairs = zip(operands, inputs) if outputs is None else zip(results, outputs)
    given = {
        value: spec.layout.effective(spec.shape, sizes) for value, spec in reversed(list(pairs))
    }
    chosen = propagate(graph, table, given, _runs_locally(graph, table), outputs is not None)

    def made(value: Value) -> Layout:
        maker = value.producer
        return (
            chosen[maker.op].layouts[maker.index] if maker else Layout.replicated(len(value.shape))
        )

    def needed(value: Value) -> Layout:
        readers = [use for use in graph.uses.get(value, ()) if use.op not in graph.results]
        if readers:
            return chosen[readers[0].op].layouts[readers[0].index]
        return given.get(value) or made(value)

    def spec(value: Value, layout: Layout) -> TensorSpec:
        return TensorSpec.of(value.shape, value.dtype, mesh, layout)

    produced = [spec(v, needed(v) if v in operands else made(v)) for v in results]
    return [spec(value, needed(value)) for value in operands], produced


def _runs_locally(graph: Graph, table: StrategyTable) -> Allowed:
    """A dimension that any reader must have unsharded stays unsharded wherever it is carried to."""
    classes, blocked = dim_classes(graph, table), set[Dim]()
    for op in graph.nodes:
        factors = table[op].rule.factors.values()
        local = {
            place[:2]
            for factor in factors
            if not factor.exchanges and all(place.runs == 1 for place in factor.places)
            for place in factor.places
        }
        for tensor, value in enumerate(op.tensors) if op.name != "reshape" else ():
            whole = (d for d in range(len(value.shape)) if (tensor, d) not in local)
            blocked.update(classes.find((value, dim)) for dim in whole if value.producer)

    def allowed(op: Op, strategy: Strategy) -> bool:
        factors = [strategy.space.factors[claim.factor] for claim in strategy.claims]
        return all(
            is_plain(cuts) for layout in strategy.layouts for cuts in layout.dims
        ) and not any(
            factor.exchanges or not blocked.isdisjoint(classes.of(op, factor)) for factor in factors
        )

    return allowed
