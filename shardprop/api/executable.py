"""A planned function behind `jax.jit`: calling it, and the checks before it first runs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.sharding import Mesh

from shardprop import compat, planner
from shardprop.api import hosts
from shardprop.api.boundary import Placement, place
from shardprop.api.explicit import with_explicit_types
from shardprop.api.leaves import type_of
from shardprop.api.overflow import overflow
from shardprop.api.pins import is_tensor
from shardprop.api.plan import Plan
from shardprop.api.traced import Traced
from shardprop.errors import MemoryLimitError, ShardingError
from shardprop.frontend.build import ArgumentSpec
from shardprop.hardware.devices import is_offline
from shardprop.ir.digest import digest
from shardprop.ir.fingerprint import short_hash
from shardprop.ir.graph import Op, Use
from shardprop.planner import MARGIN, Planned
from shardprop.report.audit import peak_bytes
from shardprop.schedule.printer import show
from shardprop.sharding.mesh import on_finer_mesh
from shardprop.units import show_bytes

_MOST_REPLANS = 4  # a bound on time: each one compiles the program again


class OtherSignature(Exception):
    """Raised while tracing, so before anything runs, by a call that the plan is not for."""


class Executable:
    """Attributes:
    inherited, memories: the layouts and kinds of memory of the arguments that it was planned for.
    ready: whether it has passed the checks before a first run.
    """

    def __init__(self, traced: Traced, leaves: Sequence[Any], planned: Planned) -> None:
        self.traced = traced
        self.mesh = traced.mesh
        self.context = compat.trace_context()
        self.inherited = traced.inherited(leaves)
        self.memories = traced.memories(leaves)
        self.ready = False
        self._refused_with = ""  # the compiler's words, if it refused the last program for its size
        self._adopt(planned)

    def _adopt(self, planned: Planned) -> None:
        traced, request, graph = self.traced, planned.request, planned.graph
        self.planned, recorder = planned, planned.recorder()

        def placement(spec: ArgumentSpec, port: Op, memory: str | None) -> Placement:
            layout = planned.evaluation.decisions.layout(Use(port, 0))
            return Placement.of(spec, port, layout, memory, self.mesh)

        boundary = request.boundary
        self.ins = list(map(placement, boundary.arguments, graph.arguments, self.memories))
        self.outs = list(map(placement, boundary.results, graph.results, traced.result_memories()))
        self.plan = Plan(
            function=request.name,
            memory_limit=request.limit,
            compiler_options=planned.compiler_options(),
            arguments=[recorder.tensor(each.path, each.value, each.layout) for each in self.ins],
            results=[recorder.tensor(each.path, each.value, each.layout) for each in self.outs],
            in_shardings=traced.in_tree.unflatten(each.sharding for each in self.ins),
            out_shardings=traced.out_tree.unflatten(each.sharding for each in self.outs),
            **recorder.figures(),
        )
        options = {
            "in_shardings": self._for_jax(self.plan.in_shardings),
            "donate_argnums": traced.donations,
        }
        self.jitted = self._jit(self._body, **options)
        self.call = self._call_on_own_mesh if planned.needs_own_mesh else self.jitted

    def _for_jax(self, shardings: Any) -> Any:
        if not self.planned.needs_own_mesh:
            return shardings
        return jax.tree.map(functools.partial(on_finer_mesh, self.planned.mesh), shardings)

    def _call_on_own_mesh(self, *args: Any) -> Any:
        return jax.tree.map(compat.relabelled, self.jitted(*args), self.plan.out_shardings)

    def _jit(self, body: Callable[..., Any], **options: Any) -> Any:
        named = functools.partial(body)  # a new object, so that JAX's caches do not see an old plan
        named.__name__ = self.traced.name  # type: ignore[attr-defined]
        options |= self.traced.options.for_jax
        merged = {**self.plan.compiler_options, **(options["compiler_options"] or {})}
        options["compiler_options"] = merged or None
        return jax.jit(named, out_shardings=self._for_jax(self.plan.out_shardings), **options)

    def _body(self, *args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args, is_tensor)
        specs = [leaf.spec if is_tensor(leaf) else None for leaf in leaves]
        expected = (
            self.traced.in_tree,
            self.traced.types,
            [each.spec for each in self.ins],
        )
        if (
            tree,
            [*map(type_of, leaves)],
            specs,
        ) != expected or compat.trace_context() != self.context:
            raise OtherSignature
        if self.mesh.explicit_axes:
            run = with_explicit_types(
                self._run_planned, self.mesh, [each.inner_spec for each in self.outs]
            )
            results = run(*map(Placement.from_typed, self.ins, leaves))
            results = list(map(Placement.to_typed, self.outs, results))
        else:
            results = self._run_planned(*leaves)
        return self.traced.out_tree.unflatten(map(Placement.wrap, self.outs, results))

    def _run_planned(self, *leaves: Any) -> list[Any]:
        results = self.planned.run(*map(Placement.unwrap, self.ins, leaves))
        return list(map(Placement.stored, self.outs, results))

    def serves(self, leaves: Sequence[Any]) -> bool:
        """Whether the plan is the one for these arguments, or one that they are laid out for."""
        if self.traced.memories(leaves) != self.memories:
            return False
        for now, then, each in zip(self.traced.inherited(leaves), self.inherited, self.ins):
            shape, sizes = each.value.shape, self.plan.mesh
            if now is None and then is not None:
                return False
            if (
                now
                and now != then
                and now.effective(shape, sizes) != each.layout.effective(shape, sizes)
            ):
                return False
        return True

    def misplaced(self, leaves: Sequence[Any]) -> list[int]:
        """The arguments to move before the call."""
        state = {*self.planned.request.boundary.state.values(), *self.traced.donated}
        return [i for i, each in enumerate(self.ins) if not each.holds(leaves[i], i in state)]

    def run(self, leaves: Sequence[Any], misplaced: Sequence[int]) -> Any:
        return self.call(*self.traced.in_tree.unflatten(place(leaves, self.ins, misplaced)))

    def _stand_ins(self, leaves: Sequence[Any], placed: Collection[int]) -> Any:
        """The arguments, as they will be once those at these indices are `placed`."""
        return self.traced.in_tree.unflatten(
            each.stand_in(weak_type=kind[2]) if each.sharding and index in placed else leaf
            for index, (leaf, each, kind) in enumerate(zip(leaves, self.ins, self.traced.types))
        )

    def trace(self, leaves: Sequence[Any]) -> jax.stages.Traced:
        """The planned program, taking its arguments as the user's call passes them."""
        if is_offline(self.mesh) and not self.ready:  # there will be no first call to check it
            self._keep_limit(leaves, range(len(leaves)))
            self.ready = True
        args, keywords = self._stand_ins(leaves, range(len(leaves))), self.traced.form.keywords
        if not keywords:
            return self.jitted.trace(*args)
        # `in_shardings` forbids keywords, so here the stand-ins alone carry the layouts.
        count, donated = len(args) - len(keywords), self.traced.donations
        by_name = self._jit(
            lambda *xs, **named: self._body(*xs, *(named[name] for name in keywords)),
            donate_argnums=[index for index in donated if index < count],
            donate_argnames=[keywords[index - count] for index in donated if index >= count],
        )
        return by_name.trace(*args[:count], **dict(zip(keywords, args[count:])))

    def facts(self) -> dict[str, str]:
        """What every process must have alike."""
        program, plan = show(self.planned.evaluation.program), self.plan
        types = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in plan.arguments)
        devices = _short([device.id for device in self.mesh.devices.flat])
        decisions = _short([program, plan.arguments, plan.results])
        options = self.traced.options.for_jax
        compiler = sorted({**plan.compiler_options, **(options["compiler_options"] or {})}.items())
        memories = [each.sharding and each.sharding.memory_kind for each in self.ins + self.outs]
        return {
            "versions": str(plan.versions),
            "mesh": f"{plan.mesh} of devices {devices}",
            "arguments": types if len(types) < 200 else f"{len(plan.arguments)} of {_short(types)}",
            "program": f"{plan.function} {digest(self.planned.graph, contents=True)}",
            "donated arguments": str(sorted(self.traced.donations)),
            "memory limit": str(plan.memory_limit),
            "keep_unused": str(options["keep_unused"]),
            "kinds of memory": _short(memories),
            # Where a host writes its dumps is its own affair.
            "compiler options": str([each for each in compiler if "dump" not in each[0]]),
            "plan": f"{decisions}, sending {show_bytes(plan.wire_bytes)}",
        }

    def check_model(self, leaves: Sequence[Any]) -> None:
        """If the model found no plan that fits, let the compiler have the last word. It may fuse
        away much of what the model counts."""
        leanest, limit = self.planned, self.planned.request.limit
        if leanest.needs is None or limit is None:
            return
        # Arguments take their memory whatever the compiler does.
        if not isinstance(self.mesh, Mesh) or leanest.evaluation.memory.arguments > limit:
            raise leanest.refusal()
        everything = range(len(leaves))
        actual = self._compiled_peak(leaves, everything)
        if actual > limit:
            raise leanest.refusal()
        if not leanest.request.saved:  # the leanest plan may be slower than it need be
            self._adopt(planner.plan(leanest.request, leanest.evaluation.peak / max(actual, 1)))
            if self._compiled_peak(leaves, everything) > limit:
                self._adopt(leanest)

    def check_runnable(self) -> None:
        if not isinstance(self.mesh, Mesh) or is_offline(self.mesh):
            kind = "an offline mesh" if is_offline(self.mesh) else "an AbstractMesh"
            raise ShardingError(
                f"{self.traced.name} is planned for {kind}, which cannot run. Use .plan "
                "or .lower, or give a Mesh of devices."
            )

    def make_ready(self, leaves: Sequence[Any]) -> None:
        hosts.agree(self.mesh, self.facts)
        self._keep_limit(leaves, set(self.misplaced(leaves)))
        self.ready = True

    def _compiled_peak(self, leaves: Sequence[Any], placed: Collection[int]) -> int:
        """XLA's figure, or the model's if it has none. A program that it refuses for its size is
        put as far over the limit as it is over the device's memory."""
        lowered, limit = self.jitted.lower(*self._stand_ins(leaves, placed)), self.plan.memory_limit
        self._refused_with = ""
        try:
            found = peak_bytes(lowered.compile())
        except jax.errors.JaxRuntimeError as failure:
            if limit is None or (excess := overflow(failure)) is None:
                raise
            self._refused_with = str(failure).partition("\n")[0]
            return math.ceil(limit * excess)
        return self.plan.peak_bytes if found is None else found

    def _keep_limit(self, leaves: Sequence[Any], placed: Collection[int]) -> None:
        """Hold XLA's own figure against the limit, and plan the interior tighter until it fits.
        Each host compiles for itself, so all go by the highest figure."""
        limit = self.planned.request.limit
        if limit is None:
            return
        for replans in range(_MOST_REPLANS + 1):
            measure = functools.partial(self._compiled_peak, leaves, placed)
            actual = max(hosts.exchange(self.mesh, measure).values())
            if actual <= limit:
                return
            request, modelled = self.planned.request, self.plan.peak_bytes
            if request.saved or replans == _MOST_REPLANS or self.planned.needs:  # it is the leanest
                raise self._too_large(actual, limit)
            tighter = modelled / actual * MARGIN**replans
            hosts.exchange(self.mesh, functools.partial(self._tighten, tighter))
            hosts.agree(self.mesh, self.facts)

    def _too_large(self, actual: int, limit: int) -> MemoryLimitError:
        hopeless = "no tighter plan was found for its arguments' layouts"
        if self._refused_with:
            reason = f"is too large for the devices, and {hopeless}. XLA says: {self._refused_with}"
        else:
            reason = (
                f"compiles to a peak of {show_bytes(actual)} a device, over the limit of "
                f"{show_bytes(limit)}, and {hopeless}. The last plan that was compiled needs "
                f"{actual} bytes."
            )
        advice = self.planned.recorder().memory_advice()
        return MemoryLimitError(f"{self.traced.name} {reason} {advice}")

    def _tighten(self, share: float) -> None:
        self._adopt(planner.plan(self.planned.request.with_boundary(self.plan), share))


def _short(data: object) -> str:
    return short_hash(data)[:12]
