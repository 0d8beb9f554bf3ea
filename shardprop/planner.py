"""From a traced function and what is asked of it to a scheduled program."""

from __future__ import annotations

import contextlib
import gc
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from absl import logging
from rich.console import Console

from shardprop import compat
from shardprop.errors import MemoryLimitError, ShardingError
from shardprop.frontend.build import ArgumentSpec, Boundary, build_graph
from shardprop.hardware.cluster import Cluster
from shardprop.hardware.presets import Hardware
from shardprop.ir.graph import Graph
from shardprop.lower.emit import Emitter
from shardprop.passes.simplify import simplify
from shardprop.plan.data import PlanData
from shardprop.plan.explain import Explainer
from shardprop.plan.record import Recorder, versions
from shardprop.plan.replay import check_boundary, replay
from shardprop.resharding.resharder import Resharder
from shardprop.search.fit import Optimiser, Outcome
from shardprop.sharding.layout import Pin, Sizes
from shardprop.sharding.mesh import AnyMesh, layout_on, with_auto_axes
from shardprop.strategies.table import StrategyTable
from shardprop.units import show_bytes

MOST_NODES = 1_000_000
MARGIN = 0.95  # the share of a memory limit that the modelled peak may use
_QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class Request:
    """Attributes:
    donated: the arguments whose memory the results may take.
    spend: whether memory under `limit` should be traded for less traffic.
    saved: a plan to replay.
    """

    name: str
    closed: Any
    mesh: AnyMesh
    hardware: Hardware
    boundary: Boundary
    donated: Sequence[int] = ()
    limit: int | None = None
    spend: bool = False
    saved: PlanData | None = None

    def with_boundary(self, plan: PlanData) -> Request:
        """The same request with every argument and result pinned as `plan` has it."""

        def pinned(specs: Sequence[ArgumentSpec], tensors: Sequence[Any]) -> list[ArgumentSpec]:
            closed = (spec.pin and not spec.pin.open for spec in specs)
            return [
                e if c else e._replace(pin=Pin(t.layout)) for e, t, c in zip(specs, tensors, closed)
            ]

        boundary = self.boundary._replace(
            arguments=pinned(self.boundary.arguments, plan.arguments),
            results=pinned(self.boundary.results, plan.results),
        )
        return replace(self, boundary=boundary, saved=None)


class Planned:
    """A request, solved. `tighter` scales the memory that the model may use."""

    def __init__(self, request: Request, tighter: float = 1.0) -> None:
        if request.saved:
            check_boundary(
                request.saved,
                request.closed,
                Sizes(request.mesh.shape),
                request.boundary,
            )
            if request.saved.versions != versions():
                warnings.warn(
                    f"The plan for {request.name} was saved under {request.saved.versions}, and "
                    f"this is {versions()}, which may trace differently. Its argument and result "
                    "layouts are kept, and the rest is planned again. Save the plan again to pin "
                    "it all.",
                    stacklevel=2,
                )
                request = request.with_boundary(request.saved)
        self.request, self.mesh = request, with_auto_axes(request.mesh)
        with _collector_paused():
            self._solve(request, tighter)
        self._untraced_kernels = [op for op in self.graph.nodes if op.name == "local_call"]
        logging.vlog(1, "Planned %s: %d nodes.", request.name, len(self.graph.nodes))

    def _solve(self, request: Request, tighter: float) -> None:
        self.cluster = Cluster.of(request.mesh, request.hardware)
        self.captured = _captured(request)
        self.graph = _graph(request, self.cluster, self.captured)
        table, resharder = (
            StrategyTable(self.graph.nodes, self.cluster.sizes, self.cluster.backend),
            Resharder(self.cluster),
        )
        if request.saved:
            self.outcome = replay(request.saved, self.graph, table, resharder, request.donated)
            if request.limit is not None and self.outcome.memory.peak > request.limit:
                raise self._over_limit(self.outcome, self.outcome.memory.peak)
            return
        with _progress(request.name) as tick:
            optimiser = Optimiser(
                self.graph, table, resharder, request.donated, request.spend, tick
            )
            budget = None if request.limit is None else request.limit * MARGIN * tighter
            self.outcome = optimiser.run(budget)
            if budget is not None and self.outcome.memory.peak > budget:
                least = optimiser.least_limit(self.outcome)
                raise self._over_limit(self.outcome, least / MARGIN / tighter)

    def recorder(self, outcome: Outcome | None = None) -> Recorder:
        outcome = outcome or self.outcome
        paths = {
            port: spec.path for port, spec in zip(self.graph.results, self.request.boundary.results)
        }
        return Recorder(
            self.graph, outcome, self.cluster, Explainer(self.graph, outcome.chosen, paths)
        )

    def _over_limit(self, outcome: Outcome, works: float) -> MemoryLimitError:
        assert self.request.limit is not None
        least = int(works * 1.001) + 1
        return MemoryLimitError(
            f"No plan for {self.request.name} fits in {show_bytes(self.request.limit)} a device. "
            f"The smallest limit found to work is {least} bytes ({show_bytes(least)}). "
            + self.recorder(outcome).memory_advice()
        )

    def run(self, *arguments: Any) -> list[Any]:
        """Compute the results, under a trace, from arguments as `storage` holds them."""
        consts = compat.open_jaxpr(self.request.closed)[1]
        self._check_kernels()
        with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh):
            operands = [*arguments, *(consts[index] for index in self.captured)]
            return Emitter(self.mesh, self.cluster.backend).program(
                self.outcome.program, operands, self.request.closed.out_avals
            )

    def _check_kernels(self) -> None:
        """They are traced on shards by the first run, which may come long after `.plan`."""
        moment = object()
        for op in self._untraced_kernels:
            if op.params["kernel"].has_changed(moment):
                raise ShardingError(
                    f"The sp.local function at {op.origin.source()} reads something that has "
                    f"changed since {self.request.name} was planned. Pass that as an argument, or "
                    "call .clear_cache() to plan again."
                )
        self._untraced_kernels = []


def _captured(request: Request) -> dict[int, ArgumentSpec]:
    """The closed-over arrays that are spread over the mesh, and closed-over Refs."""
    found = {}
    for index, const in enumerate(compat.open_jaxpr(request.closed)[1]):
        if isinstance(const, jax.Ref):
            found[index] = ArgumentSpec("a closed-over Ref")
        elif isinstance(const, jax.Array) and not isinstance(const, compat.Tracer):
            layout = layout_on(const.sharding, const.shape, request.mesh)
            if layout is not None:
                found[index] = ArgumentSpec("a closed-over array", Pin(layout))
    return found


def _graph(request: Request, cluster: Cluster, captured: Mapping[int, ArgumentSpec]) -> Graph:
    if (count := len(compat.open_jaxpr(request.closed)[0].eqns)) <= MOST_NODES:
        graph = build_graph(
            request.closed, cluster.sizes, cluster.backend, request.boundary, captured
        )
        graph = simplify(graph)
        count = len(graph.nodes)
    if count > MOST_NODES:
        raise ShardingError(
            f"{request.name} has {count:,} operations, and the planner takes at most "
            f"{MOST_NODES:,}. Turn its Python loops into lax.scan."
        )
    return graph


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
