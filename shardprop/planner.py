"""The whole way from a traced function to its program. Start reading at `plan`."""

from __future__ import annotations

import contextlib
import gc
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

import jax
from absl import logging
from jax import lax
from jax.sharding import Mesh
from rich.console import Console

from shardprop import compat
from shardprop.cost.evaluate import Evaluation, evaluate
from shardprop.economy.algorithms import best_choice
from shardprop.economy.economy import Economy
from shardprop.economy.rewrites import Rewrites
from shardprop.economy.trials import Allowed
from shardprop.errors import MemoryLimitError, ShardingError
from shardprop.frontend.build import ArgumentSpec, Boundary, build_graph
from shardprop.hardware.cluster import Cluster
from shardprop.hardware.devices import card_bytes
from shardprop.hardware.rates import Hardware
from shardprop.ir.graph import Graph
from shardprop.ir.jaxprs import count_equations
from shardprop.lower.emit import Emitter
from shardprop.lower.options import compiler_options
from shardprop.passes.maps import deal_out_samples
from shardprop.passes.remainders import share_remainders
from shardprop.passes.simplify import simplify
from shardprop.plan.data import PlanData, Tensor
from shardprop.plan.explain import Explainer
from shardprop.plan.record import Recorder, versions
from shardprop.plan.replay import check_boundary, check_options, replay, stale
from shardprop.resharding.resharder import Resharder
from shardprop.schedule.printer import show
from shardprop.schedule.program import ShardedValue
from shardprop.search import meshes
from shardprop.search.fit import Search
from shardprop.search.refine import Found, refined
from shardprop.sharding.layout import Pin
from shardprop.sharding.mesh import (
    AnyMesh,
    layout_within,
    rearranged,
    sharding_for,
    with_auto_axes,
)
from shardprop.sharding.storage import stored_spec
from shardprop.sharding.subaxis import sub_axis
from shardprop.units import show_bytes

MOST_NODES = 1_000_000  # the stated limit
# The share of a memory limit that the modelled peak may use. The rest is for the model's error,
# which on scanned models compiled for H100s is within a few percent (docs/measurements.md).
MARGIN = 0.95
# A bucket of collectives may take this share of the memory, and so many bytes. Both are guesses: a
# few buckets are in flight at once, and on 256 H100s the second is five launches' worth.
_BUCKET_SHARE = 1 / 32
_MOST_BUCKET = 1 << 31
_QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class Request:
    """Attributes:
    donated: the arguments whose memory the results may take.
    spend: whether memory under `limit` should be traded for less traffic.
    obey: whether the function's own sharding constraints count.
    allowed: whether values may be recomputed, and the numbers of micro-batches and stages.
    saved: a plan to replay.
    finer: whether unpinned arguments and results may lie on a finer mesh.
    """

    name: str
    closed: Any
    mesh: AnyMesh
    hardware: Hardware
    boundary: Boundary
    donated: Sequence[int] = ()
    limit: int | None = None
    spend: bool = False
    obey: bool = True
    allowed: Allowed = field(default_factory=Allowed)
    saved: PlanData | None = None
    finer: bool = False

    def with_boundary(self, plan: PlanData) -> Request:
        """The same request with every argument and result pinned as `plan` has it."""

        boundary = self.boundary._replace(
            arguments=[*map(_pinned, self.boundary.arguments, plan.arguments)],
            results=[*map(_pinned, self.boundary.results, plan.results)],
        )
        return replace(self, boundary=boundary, saved=None)


class _Solved(NamedTuple):
    rewrites: Rewrites
    graph: Graph
    evaluation: Evaluation
    needs: float | None


@dataclass(eq=False, repr=False)
class Planned:
    """A request, solved.

    Attributes:
        captured: the constants that its program takes as arguments.
        written, graph: the function as it was written, and after the `rewrites` that save memory.
        needs: if the model finds no plan that fits, this is the leanest, and needs such a limit.
        is_retry: whether the compiler disagreed with the model about an earlier plan.
    """

    request: Request
    captured: Sequence[int]
    written: Graph
    rewrites: Rewrites
    graph: Graph
    evaluation: Evaluation
    needs: float | None
    is_retry: bool
    _has_run: bool = False

    @property
    def cluster(self) -> Cluster:
        return self.evaluation.cluster

    @property
    def mesh(self) -> AnyMesh:
        """The one that the program runs on: the request's, or a finer one."""
        return rearranged(with_auto_axes(self.request.mesh), self.cluster.sizes)

    @cached_property
    def needs_own_mesh(self) -> bool:
        """Whether `jax.jit` must be given all arguments and results on a finer mesh. With a
        callback or a custom partitioning, it takes only one mesh."""
        return self._is_split and any(meshes.wanting_one_mesh(self.graph))

    @property
    def _is_split(self) -> bool:
        return self.cluster.sizes != self.cluster.sizes.whole

    def recorder(self) -> Recorder:
        specs = self.request.boundary.results
        paths = {port: spec.path for port, spec in zip(self.graph.results, specs)}
        explainer = Explainer(
            self.graph, self.evaluation.decisions.strategies, paths, self.cluster.sizes
        )
        return Recorder(self.written, self.rewrites, self.graph, self.evaluation, explainer)

    def compiler_options(self) -> dict[str, Any]:
        mesh, found = self.request.mesh, self.evaluation
        card = isinstance(mesh, Mesh) and card_bytes(mesh.devices.flat[0])
        memory = found.memory.passed, self.request.limit, card or self.cluster.hardware.memory_bytes
        fits = self.needs is None and not self.is_retry
        return compiler_options(found.program, self.cluster.backend, *memory, fits)

    def refusal(self) -> MemoryLimitError:
        assert self.request.limit is not None and self.needs is not None
        least = int(self.needs * 1.001) + 1
        return MemoryLimitError(
            f"No plan for {self.request.name} fits in {show_bytes(self.request.limit)} a device. "
            f"The smallest limit found to work is {least} bytes ({show_bytes(least)}). "
            + self.recorder().memory_advice()
        )

    def run(self, *arguments: Any) -> list[Any]:
        """Compute the results, under a trace, from arguments as `storage` holds them."""
        if not self._has_run:
            self._check_kernels()
            self._has_run = True
        closed, program = self.request.closed, self.evaluation.program
        consts = compat.open_jaxpr(closed)[1]
        operands = [*arguments, *(consts[index] for index in self.captured)]
        operands = list(map(self._on_users_mesh, operands, program.params))
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            emitter = Emitter(self.mesh, self.cluster.backend)
            results = emitter.program(program, operands, closed.out_avals)
        return list(map(self._on_users_mesh, results, program.results))

    def _on_users_mesh(self, x: Any, sharded: ShardedValue) -> Any:
        """XLA carries no layout from one mesh to another, so the code around us must be told."""
        if self.request.finer or not self._is_split or not sharded.value.itemsize:
            return x
        spec = stored_spec(sharded.layout.merged(self.cluster.sizes))
        return lax.with_sharding_constraint(
            x, sharding_for(spec, with_auto_axes(self.request.mesh))
        )

    def _check_kernels(self) -> None:
        """They are traced on shards by the first run, which may come long after `.plan`."""
        moment = object()
        for op in self.graph.ops:
            if op.name == "local_call" and op.params["kernel"].has_changed(moment):
                raise ShardingError(
                    f"The sp.local function at {op.origin.source()} reads something that has "
                    f"changed since {self.request.name} was planned. Pass that as an argument, or "
                    "call .clear_cache() to plan again."
                )


def plan(request: Request, tighter: float = 1.0) -> Planned:
    """`tighter` scales the memory that the model may use."""
    cluster = Cluster.of(request.mesh, request.hardware)
    if request.saved:
        request = _checked_against(request.saved, request, cluster)
    captured = _captured(request)
    # The user's stricter settings are for their own code, which has been traced already.
    with (
        _collector_paused(),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        _check_size(request, count_equations(request.closed))
        graph = _graph(request, cluster, captured)
        finer = _may_be_finer(request, graph)
        if meshes.conflict(graph, cluster.sizes, finer):
            # What only happens to lie on sub-axes can be moved off them.
            arguments = [*map(_off_sub_axes, request.boundary.arguments)]
            request = replace(request, boundary=request.boundary._replace(arguments=arguments))
            captured = {index: _off_sub_axes(spec) for index, spec in captured.items()}
            graph = _graph(request, cluster, captured)
            if reason := meshes.conflict(graph, cluster.sizes, finer):
                raise ShardingError(f"The shardings of {request.name} {reason}")
        if request.saved:
            solved = _replay(request, request.saved, graph, cluster)
        else:
            solved = _search(request, graph, cluster, MARGIN * tighter)

    logging.vlog(1, "Planned %s: %d nodes.", request.name, len(graph.nodes))
    if logging.vlog_is_on(2):
        logging.vlog(2, "%s", show(solved.evaluation.program))
    return Planned(request, list(captured), graph, *solved, tighter != 1)


def _graph(request: Request, cluster: Cluster, captured: dict[int, ArgumentSpec]) -> Graph:
    graph = build_graph(
        request.closed, cluster.sizes, cluster.backend, request.boundary, captured, request.obey
    )
    graph = simplify(graph)
    if cluster.sizes.sharding_axes:  # on one device, it would only cost a copy
        graph = deal_out_samples(share_remainders(graph, request.mesh.size))
    _check_size(request, len(graph.nodes))
    return graph


def _may_be_finer(request: Request, graph: Graph) -> bool:
    """Whether `jax.jit` can be given every operand on a finer mesh. A closed-over one keeps its."""
    return request.finer and len(graph.arguments) == len(request.boundary.arguments)


def _off_sub_axes(spec: ArgumentSpec) -> ArgumentSpec:
    on_sub_axes = spec.pin and any(map(sub_axis, spec.pin.layout.axes))
    return spec._replace(pin=None) if spec.inherited and on_sub_axes else spec


def _replay(request: Request, saved: PlanData, graph: Graph, cluster: Cluster) -> _Solved:
    if saved.fine_mesh != saved.mesh and meshes.obstacle(graph, _may_be_finer(request, graph)):
        raise stale(saved, f"it is on {saved.fine_mesh}, and this call must keep its axes whole")
    check_options(saved, *request.allowed)
    cluster = cluster.on(saved.fine_mesh)
    graph, decisions = replay(saved, graph, cluster)
    evaluation = evaluate(graph, decisions, Resharder(cluster), request.donated)
    over = request.limit is not None and evaluation.peak > request.limit
    return _Solved(saved.details.rewrites, graph, evaluation, evaluation.peak if over else None)


def _search(request: Request, graph: Graph, cluster: Cluster, share: float) -> _Solved:
    """The best plan in this `share` of the limit, or if none fits, the leanest."""
    budget = None if request.limit is None else request.limit * share
    prefetch = int(min(_MOST_BUCKET, _BUCKET_SHARE * (budget or math.inf)))
    prefetch = prefetch if cluster.backend.overlaps and cluster.sizes.sharding_axes else 0
    sizes = meshes.pinned_mesh(graph, cluster.sizes)
    assert sizes
    resharder_on = cache(lambda sizes: Resharder(cluster.on(sizes)))
    may_split = not meshes.obstacle(graph, _may_be_finer(request, graph))

    def layouts(search: Search, limit: float | None) -> Found:
        found = Found(search, search.run(limit))
        return refined(found, limit) if may_split else found

    with _progress(request.name) as tick:
        settings = request.donated, request.spend, tick, prefetch, request.finer

        def economy_of(graph: Graph) -> Economy:
            return Economy(
                graph,
                resharder_on(sizes).cluster,
                request.allowed,
                may_split,
                lambda graph, sizes: Search(graph, resharder_on(sizes), *settings),
                layouts,
            )

        algorithms, economy, best = best_choice(graph, cluster, economy_of, budget)
        needs = None
        if budget is not None and best.peak > budget:  # only a first try's figure is shown
            needs = (economy.least_limit(best) if share == MARGIN else best.peak) / share
    rewrites = best.rewrites._replace(algorithms=algorithms)
    return _Solved(rewrites, best.search.graph, best.proposal.evaluation, needs)


def _checked_against(saved: PlanData, request: Request, cluster: Cluster) -> Request:
    """The request, or if the saved plan's decisions may no longer hold, one for its boundary."""
    check_boundary(saved, request.closed, cluster.sizes, request.boundary)
    ends = [*saved.arguments, *saved.results]
    if request.mesh.explicit_axes and any(sub_axis(x) for end in ends for x in end.layout.axes):
        raise stale(saved, "it has arguments or results on sub-axes, and these axes are Explicit")
    if saved.versions == versions():
        return request
    warnings.warn(
        f"The plan for {request.name} was saved under {saved.versions}, and this is {versions()}, "
        "which may trace differently. Its argument and result layouts are kept, and the rest is "
        "planned again. Save the plan again to pin it all.",
        stacklevel=2,
    )
    return request.with_boundary(saved)


def _pinned(spec: ArgumentSpec, tensor: Tensor) -> ArgumentSpec:
    return spec if spec.pin and not spec.pin.open else spec._replace(pin=Pin(tensor.layout))


def _captured(request: Request) -> dict[int, ArgumentSpec]:
    """The closed-over arrays that are spread over the mesh, and closed-over Refs."""
    found = {}
    for index, const in enumerate(compat.open_jaxpr(request.closed)[1]):
        if isinstance(const, jax.Ref):
            found[index] = ArgumentSpec("a closed-over Ref")
        elif isinstance(const, jax.Array) and not isinstance(const, compat.Tracer):
            layout = layout_within(const.sharding, const.shape, request.mesh)
            if layout is not None:
                found[index] = ArgumentSpec("a closed-over array", Pin(layout), inherited=True)
    return found


def _check_size(request: Request, count: int) -> None:
    if count > MOST_NODES:
        raise ShardingError(
            f"{request.name} has {count:,} operations, and the planner takes at most "
            f"{MOST_NODES:,}. Turn its Python loops into lax.scan."
        )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Planning makes many objects that all stay alive; scanning them would take a third of it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _progress(name: str) -> Iterator[Callable[[], None]]:
    """A spinner on a terminal, once planning has taken a while. Time never affects the plan."""
    start, solves, status = time.monotonic(), 0, None
    with contextlib.ExitStack() as stack:

        def tick() -> None:
            nonlocal solves, status
            solves += 1
            if (elapsed := time.monotonic() - start) > _QUIET_SECONDS and sys.stderr.isatty():
                status = status or stack.enter_context(
                    Console(stderr=True, markup=False).status("")
                )
                status.update(f"Planning {name}: {solves} solves, {elapsed:.0f} s")

        yield tick
