"""For tests of rules and of sharded code, on forced CPU devices."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from shardprop import compat
from shardprop.choices import Catalogue, Choice, Choices
from shardprop.errors import ShardingError
from shardprop.explain import short_dtype
from shardprop.graph.build import End, build_graph
from shardprop.graph.ir import Op
from shardprop.graph.trace import trace
from shardprop.hardware import Cluster, hardware_for
from shardprop.layout import Layout, axes_of, positions
from shardprop.lower.emit import Emitter
from shardprop.mesh import AnyMesh, cpu_mesh, force_cpu_devices, with_auto_axes
from shardprop.optimise.menus import placements
from shardprop.routes import arrays
from shardprop.routes.route import Router
from shardprop.rules.registry import RULES
from shardprop.schedule import Task, schedule
from shardprop.tensor import DistTensor

_BATCH = 24  # layouts in one compiled program


def assert_matches(got: Any, want: Any, tolerance: float | None = None) -> None:
    """Assert that every device's shard of every leaf of `got` is that part of `want`.

    A missing reduction can leave the first device looking right. Floats may differ by `tolerance`
    times the leaf's largest finite magnitude; by default, by what reordered sums can lose.
    """
    is_tensor = lambda x: isinstance(x, DistTensor)  # noqa: E731
    (mine, tree), (theirs, expected) = (
        jax.tree.flatten_with_path(x, is_tensor) for x in (got, want)
    )
    if str(tree) != str(expected):
        raise AssertionError(f"The structure is {tree}, not {expected}.")
    for (path, x), (_, y) in zip(mine, theirs):
        x, name = x.full() if is_tensor(x) else jnp.asarray(x), jax.tree_util.keystr(path)
        y = jnp.asarray(y)
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise AssertionError(f"result{name} is {x.dtype}{x.shape}, not {y.dtype}{y.shape}.")
        x, y = map(jax.random.key_data, (x, y)) if arrays.is_key(x.dtype) else (x, y)
        whole, slack = np.asarray(y), 0.0
        if inexact := jnp.issubdtype(x.dtype, np.inexact):
            whole = whole.astype(
                np.result_type(np.float64, complex if whole.dtype.kind == "c" else float)
            )
            share = max(1e-4, 8 * float(jnp.finfo(x.dtype).eps)) if tolerance is None else tolerance
            slack = share * (np.abs(whole[np.isfinite(whole)]).max(initial=0) or 1)
        for shard in x.addressable_shards if x.size else ():
            part, where = (
                np.asarray(shard.data).astype(whole.dtype),
                f"result{name} on {shard.device}",
            )
            if inexact:
                np.testing.assert_allclose(part, whole[shard.index], 0, slack, err_msg=where)
            else:
                np.testing.assert_array_equal(part, whole[shard.index], err_msg=where)


def check_rule(
    fn: Callable[..., Any], *args: Any, mesh: AnyMesh | None = None, tolerance: float | None = None
) -> int:
    """Run each operation of `fn` in every layout that its rule allows, against one device.

    Partial operands are split into unequal terms of both signs, and padding is poisoned, so that
    nothing passes by luck. The default mesh is 2x2. Returns the number of layouts run; raises
    `AssertionError` for one that is wrong, and `ShardingError` for a primitive with no rule.
    """
    mesh = with_auto_axes(mesh or cpu_mesh(x=2, y=2))
    cluster = Cluster.of(mesh, hardware_for(mesh, None))
    leaves, want = jax.tree.leaves(args), jax.tree.leaves(jax.jit(fn)(*args))
    closed, _ = trace(fn, args, mesh.abstract_mesh)
    ends = [End()] * len(leaves), [End()] * len(want)
    graph = build_graph(closed, cluster.sizes, cluster.hardware.platform, RULES, *ends, {}, {})
    catalogue, router = Catalogue(graph.nodes, cluster.sizes), Router(cluster)
    if unruled := sorted({op.name for op in graph.nodes if not catalogue.of[op].ruled}):
        raise ShardingError(
            f"{unruled} have no rule to check. Add one with sp.register_rule or sp.local."
        )
    whole = {op: catalogue.of[op].unsharded for op in graph.nodes}
    typical = {
        catalogue.of[op]: op
        for op in graph.nodes
        if op.params.get("role") not in ("boundary", "kept")
    }
    trials = [dict[Op, Choice]()] + [
        {op: choice} for choices, op in typical.items() for choice in _every_choice(choices)
    ]

    def run(batch: Sequence[dict[Op, Choice]]) -> Any:
        programs = [schedule(graph, whole | trial, router, lambda *_: False) for trial in batch]

        def each(*xs: Any) -> Any:
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return [
                    _Hostile(mesh, cluster.hardware.platform).program(program, xs, closed.out_avals)
                    for program in programs
                ]

        return jax.jit(each, in_shardings=jax.NamedSharding(mesh, jax.P()))(
            *jax.device_put(leaves, jax.NamedSharding(mesh, jax.P()))
        )

    for start in range(0, len(trials), _BATCH):
        batch = trials[start : start + _BATCH]
        for trial, got in zip(batch, run(batch)):
            try:
                assert_matches(got, want, tolerance)
            except AssertionError as failure:
                what = [_describe(op, choice) for op, choice in trial.items()] or [
                    "With nothing sharded, it"
                ]
                raise AssertionError(f"{what[0]} differs from one device.{failure}") from None
    return len(trials)


def _every_choice(choices: Choices) -> Iterator[Choice]:
    offer = tuple(itertools.product(range(len(choices.factors)), [1]))
    strided = tuple((index, 2) for index, factor in enumerate(choices.factors) if factor.places)
    found = [
        *placements(choices, (), offer, choices.axes),
        *placements(choices, (), strided, choices.axes[:1]),
    ]
    return filter(None, map(choices.get, dict.fromkeys(filter(None, found))))


def _describe(op: Op, choice: Choice) -> str:
    types = [l.show(v.shape, short_dtype(v.dtype)) for v, l in zip(op.tensors, choice.layouts)]
    return (
        f"{op.name}({', '.join(types[: len(op.inputs)])}) -> {', '.join(types[len(op.inputs) :])}"
    )


class _Hostile(Emitter):
    """Makes every operand as awkward as its layout allows."""

    def task(self, task: Task, operands: list[Any], manual: bool) -> Any:
        result = super().task(task, operands, manual)
        if not task.step or arrays.is_key(task.inputs[0].value.dtype):
            return result
        x, shape = (
            jnp.asarray(result[0] if isinstance(result, list) else result),
            task.inputs[0].value.shape,
        )
        coarse = (
            jnp.issubdtype(x.dtype, np.floating) and x.dtype.itemsize < 4
        )  # noise would round it
        for axis in task.step.axes if task.step.kind == "mask" and not coarse else ():
            term = 2 * lax.axis_index(axis) - (self.sizes[axis] - 1)  # these add up to zero
            x += term.astype(x.dtype)
        return self._poisoned(x, shape, task.step.target)

    def _poisoned(self, x: Any, shape: Sequence[int], layout: Layout) -> Any:
        poison = np.nan if jnp.issubdtype(x.dtype, np.inexact) else 1 if x.dtype == bool else 101
        for dim, (size, cuts) in enumerate(zip(shape, layout.dims)):
            if size % self.sizes.count(axes_of(cuts)):
                at = {axis: lax.axis_index(axis) for axis in axes_of(cuts)}
                real = positions(jnp.arange(x.shape[dim]), size, cuts, self.sizes, at) < size
                x = arrays.keep(arrays.along(real, dim, x.shape), x, poison)
        return x


def join_loopback_cluster(port: int, processes: int, process_id: int, devices: int = 1) -> None:
    """Start `jax.distributed` among CPU processes of this machine, over gloo, on 127.0.0.1 alone.

    Call it in each process before JAX computes anything. `devices` is each one's count.
    """
    jax.config.update("jax_platforms", "cpu")
    force_cpu_devices(devices)
    compat.bind_gloo_to_loopback()
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=processes,
        process_id=process_id,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
        heartbeat_timeout_seconds=20,
        shutdown_timeout_seconds=20,
    )
