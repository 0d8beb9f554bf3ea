"""Runs a rule in every layout that it allows, on operands that are as awkward as can be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop.algorithms.catalogue import ALGORITHMS, with_algorithms
from shardprop.errors import ShardingError
from shardprop.frontend.build import Boundary, build_graph
from shardprop.frontend.trace import trace
from shardprop.hardware.cluster import Cluster
from shardprop.hardware.rates import hardware_for
from shardprop.ir.constants import is_zero
from shardprop.ir.graph import Graph, Op, Role, is_float
from shardprop.ir.jaxprs import equations
from shardprop.lower.emit import Emitter
from shardprop.passes.simplify import simplify
from shardprop.resharding import arrays
from shardprop.resharding.resharder import Resharder
from shardprop.rules import attention, fourier, linalg
from shardprop.rules.registry import RULES
from shardprop.rules.vocabulary import Terms
from shardprop.schedule.build import schedule
from shardprop.schedule.program import Reshard
from shardprop.search.candidates import claims_placing
from shardprop.sharding.layout import Layout, axes_of, positions
from shardprop.sharding.mesh import AnyMesh, cpu_mesh, with_auto_axes
from shardprop.strategies.decisions import Decisions
from shardprop.strategies.strategy import Strategy, StrategySpace
from shardprop.strategies.table import StrategyTable, strategy_table
from shardprop.sums.count import partial_operands
from shardprop.testing.matches import assert_matches
from shardprop.units import short_dtype

_BATCH = 24  # layouts in one compiled program


# These only select, but have no linear form that would say so.
_SELECTING = "constraint", "port", "scatter", "sort", "top_k"


class _Trial(NamedTuple):
    """A graph in which just some operations are `sharded`."""

    graph: Graph
    table: StrategyTable
    sharded: dict[Op, Strategy]
    name: str

    def decisions(self) -> Decisions:
        return Decisions({op: self.table[op].unsharded for op in self.graph.nodes} | self.sharded)


def special_floats(dtype: Any) -> np.ndarray:
    """Zero, the least subnormal and NaN, each of both signs, as far as a float type has them."""
    magnitudes = np.array([0, jnp.finfo(dtype).smallest_subnormal, np.nan], dtype)
    return np.concatenate([magnitudes, -magnitudes])


def check_rule(
    fn: Callable[..., Any], *args: Any, mesh: AnyMesh | None = None, tolerance: float | None = None
) -> int:
    """Run each operation of `fn` in every layout that its rule allows, against one device.

    So that nothing passes by luck, partial operands are split into unequal terms of both signs,
    padding is poisoned, and it runs again with signed zeros, subnormals and NaNs among the floats.
    A function that only moves data must keep every bit. Each algorithm that applies to the
    function is run too.

    The default mesh is 2x2. Returns the number of layouts run, of which one shards nothing. Raises
    `AssertionError` for one that is wrong, and `ShardingError` for a primitive with no rule.
    """
    mesh = with_auto_axes(mesh or cpu_mesh(x=2, y=2))
    cluster = Cluster.of(mesh, hardware_for(mesh, None))
    closed, _ = trace(fn, args, mesh.abstract_mesh)
    graph = simplify(build_graph(closed, cluster.sizes, cluster.backend, Boundary.free(closed)))
    table = strategy_table(graph, cluster.sizes, cluster.backend)
    resharder = Resharder(cluster)
    if unruled := sorted({op.name for op in graph.nodes if not table[op].ruled}):
        raise ShardingError(
            f"{unruled} have no rule to check. Add one with sp.register_rule or sp.local."
        )
    typical = {table[op]: op for op in graph.nodes if op.role not in (Role.BOUNDARY, Role.KEPT)}
    trials = [_Trial(graph, table, {}, "With nothing sharded, it")] + [
        _Trial(graph, table, {op: strategy}, _describe(op, strategy))
        for space, op in typical.items()
        for strategy in _every_strategy(space)
    ]
    # An algorithm is made of operations that have rules, so only its own arithmetic is new.
    for name in ALGORITHMS:
        rewritten, applied = with_algorithms(graph, [name], mesh.size)
        if applied:
            its_table = strategy_table(rewritten, cluster.sizes, cluster.backend)
            trials.append(_Trial(rewritten, its_table, {}, f"With {name!r}, it"))

    def compiled(batch: Sequence[_Trial]) -> Any:
        programs = [schedule(trial.graph, trial.decisions(), resharder) for trial in batch]

        def each(*xs: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return [
                    _Hostile(mesh, cluster.backend).program(program, xs, closed.out_avals)
                    for program in programs
                ]

        return jax.jit(each, in_shardings=everywhere)

    everywhere, one_device = jax.NamedSharding(mesh, jax.P()), jax.jit(fn)
    samples = _samples(one_device, args, closed)
    wanted = {name: jax.tree.leaves(one_device(*sample)) for name, sample in samples.items()}
    moves = all(_only_moves(op, table[op]) for op in graph.nodes)
    failures = []
    for start in range(0, len(trials), _BATCH):
        batch = trials[start : start + _BATCH]
        run = compiled(batch)
        for name, sample in samples.items():
            for trial, got in zip(batch, run(*jax.tree.leaves(sample))):
                sharded = trial.sharded.items()
                split = any(partial_operands(op, f) for op, c in sharded for f in c.summing)
                try:
                    assert_matches(got, wanted[name], tolerance, bitwise=moves and not split)
                except AssertionError as failure:
                    failures.append(f"{trial.name} differs from one device{name}.{failure}")
        # One process may be alone in seeing a wrong shard, and must keep the others company.
        if failures and not getattr(mesh, "is_multi_process", False):
            break
    if failures:
        raise AssertionError(failures[0])
    return len(trials)


def _samples(fn: Callable[..., Any], args: Any, closed: Any) -> dict[str, Any]:
    """The arguments to run on, by what an error says of them."""
    samples, names = {"": args}, {eqn.primitive.name for eqn, _ in equations(closed)}
    if "while" in names:  # on other arguments, it might never end
        return samples
    tiny = _with_special_floats(args, nans=False)
    # Zeros may leave the function's domain, as in a singular matrix.
    if _count_not_finite(fn(*tiny)) <= _count_not_finite(fn(*args)):
        samples[", on signed zeros and subnormals"] = tiny
    # Some routines multiply by zeros that others skip, so how far a NaN spreads is left open.
    modules = {RULES[name].__module__ for name in names & RULES.keys()}
    if (
        modules.isdisjoint(each.__name__ for each in (attention, fourier, linalg))
        and "ragged_dot_general" not in names
    ):
        samples[", on NaNs"] = _with_special_floats(args, nans=True)
    return samples


def _with_special_floats(args: Any, nans: bool) -> Any:
    """NaNs are few, because each one hides all else in a sum."""
    rng = np.random.default_rng(0)

    def scatter(x: Any) -> Any:
        if not isinstance(x, np.ndarray | jax.Array) or not jnp.issubdtype(x.dtype, np.floating):
            return x
        special = special_floats(x.dtype)
        special = special[np.isnan(special) == nans]
        places = rng.random(x.shape) < (0.15 if nans else 0.4)
        return np.where(places, rng.choice(special, x.shape), x) if special.size else x

    return jax.tree.map(scatter, args)


def _count_not_finite(results: Any) -> int:
    floats = [x for x in jax.tree.leaves(results) if jnp.issubdtype(x.dtype, np.inexact)]
    return sum(int((~np.isfinite(x)).sum()) for x in floats)


def _only_moves(op: Op, space: StrategySpace) -> bool:
    """Whether it computes no floats."""
    applies = op.params.get("update_jaxpr") is not None
    return (
        not any(map(is_float, op.outputs))
        or any(factor.terms is Terms.MOVED for factor in space.rule.factors.values())
        or (op.name in _SELECTING and not applies)
    )


def _every_strategy(space: StrategySpace) -> Iterator[Strategy]:
    plain = tuple(itertools.product(range(len(space.factors)), [1]))
    strided = tuple((index, 2) for index, factor in enumerate(space.factors) if factor.places)
    found = [
        *claims_placing(space, (), plain, space.axes),
        *claims_placing(space, (), strided, space.axes[:1]),
    ]
    return filter(None, map(space.get, dict.fromkeys(filter(None, found))))


def _describe(op: Op, strategy: Strategy) -> str:
    types = [l.show(v.shape, short_dtype(v.dtype)) for v, l in zip(op.tensors, strategy.layouts)]
    return (
        f"{op.name}({', '.join(types[: len(op.inputs)])}) -> {', '.join(types[len(op.inputs) :])}"
    )


class _Hostile(Emitter):
    """Makes every operand as awkward as its layout allows."""

    def reshard(self, reshard: Reshard, x: Any) -> Any:
        x, step, value = super().reshard(reshard, x), reshard.step, reshard.inputs[0].value
        if arrays.is_key(value.dtype):
            return x
        # Noise would round a narrow float, and what is known to be zero is relied on to stay so.
        coarse = jnp.issubdtype(x.dtype, np.floating) and x.dtype.itemsize < 4
        if step.kind == "mask" and not coarse and not is_zero(value):
            for axis in step.axes:
                term = 2 * lax.axis_index(axis) - (self.sizes[axis] - 1)  # these add up to zero
                x += term.astype(x.dtype)
        return self._poisoned(x, value.shape, step.target)

    def _poisoned(self, x: Any, shape: Sequence[int], layout: Layout) -> Any:
        poison = np.nan if jnp.issubdtype(x.dtype, np.inexact) else 1 if x.dtype == bool else 101
        for dim, (size, cuts) in enumerate(zip(shape, layout.dims)):
            if size % self.sizes.count(axes_of(cuts)):
                at = {axis: lax.axis_index(axis) for axis in axes_of(cuts)}
                real = positions(jnp.arange(x.shape[dim]), size, cuts, self.sizes, at) < size
                x = arrays.keep(arrays.along(real, dim, x.shape), x, poison)
        return x
