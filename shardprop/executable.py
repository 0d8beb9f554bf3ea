"""A planned function behind `jax.jit`: its shardings, and the checks before it first runs."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardprop import compat
from shardprop.audit import peak_bytes
from shardprop.errors import MemoryLimitError, ShardingError
from shardprop.graph.build import End
from shardprop.graph.digest import digest
from shardprop.graph.ir import Op
from shardprop.layout import Layout
from shardprop.lower.storage import stored_shape, stored_spec
from shardprop.pins import is_tensor
from shardprop.plan import Plan, Tensor
from shardprop.planner import MARGIN, Planned
from shardprop.spec import TensorSpec
from shardprop.tensor import DistTensor, reshard
from shardprop.traced import Traced, type_of
from shardprop.units import show_bytes

_MOST_REPLANS = 4


class OtherSignature(Exception):
    """Raised while tracing, so before anything runs, by a call that the plan is not for."""


class Executable:
    def __init__(self, traced: Traced, leaves: Sequence[Any]) -> None:
        self.traced, self.mesh, self.context = traced, traced.mesh, compat.trace_context()
        self.inherited = traced.inherited(leaves)
        self.ready = False  # whether it has passed the checks before a first run
        self._adopt(Planned(traced.request(leaves)))

    def _adopt(self, planned: Planned) -> None:
        traced, request, graph = self.traced, planned.request, planned.graph
        self.planned, recorder = planned, planned.recorder()

        def tensors(ends: Sequence[End], ports: Sequence[Op]) -> list[Tensor]:
            return [
                recorder.tensor(e.path, p.tensors[0], self._layout(p)) for e, p in zip(ends, ports)
            ]

        arguments, results = (
            tensors(request.arguments, graph.arguments),
            tensors(request.results, graph.results),
        )
        self.ins = self._shardings(arguments, traced.entries, graph.arguments)
        self.outs = self._shardings(results, traced.out_entries, graph.results)
        self.specs = [
            self._specs(*each)
            for each in ((request.arguments, graph.arguments), (request.results, graph.results))
        ]
        self.plan = Plan(
            function=request.name,
            memory_limit=request.limit,
            arguments=arguments,
            results=results,
            in_shardings=traced.in_tree.unflatten(self.ins),
            out_shardings=traced.out_tree.unflatten(self.outs),
            **recorder.figures(),
        )
        self.call = self.jit(
            self.body, in_shardings=self.plan.in_shardings, donate_argnums=traced.donations
        )

    def _layout(self, port: Op) -> Layout:
        """As chosen, but with a pin's axes of one device, which the planner ignores."""
        chosen = self.planned.outcome.chosen[port].layouts[0]
        if not port.pins:
            return chosen
        layout, open_dims = port.pins[0]
        return Layout(
            tuple((chosen if d in open_dims else layout).dims[d] for d in range(len(layout.dims))),
            layout.partial,
        )

    def _shardings(
        self, tensors: Sequence[Tensor], entries: Sequence[Any], ports: Sequence[Op]
    ) -> list[Any]:
        found = []
        for tensor, entry, port in zip(tensors, entries, ports):
            kind = getattr(entry, "memory_kind", None)
            sharding = NamedSharding(self.mesh, stored_spec(tensor.layout), memory_kind=kind)
            found.append(None if port.tensors[0].opaque else sharding)
        return found

    def _specs(self, ends: Sequence[End], ports: Sequence[Op]) -> list[TensorSpec | None]:
        """Of those that are DistTensors."""
        return [
            TensorSpec.of(
                port.tensors[0].shape, port.tensors[0].dtype, self.mesh, self._layout(port)
            )
            if end.distributed
            else None
            for end, port in zip(ends, ports)
        ]

    def jit(self, body: Callable[..., Any], **options: Any) -> Any:
        named = functools.partial(body)  # a new object, so that JAX's caches do not see an old plan
        named.__name__ = self.traced.name  # type: ignore[attr-defined]
        return jax.jit(
            named, out_shardings=self.plan.out_shardings, **options, **self.traced.options.for_jax
        )

    def body(self, *args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args, is_tensor)
        specs = [leaf.spec if is_tensor(leaf) else None for leaf in leaves]
        signature = tree, [*map(type_of, leaves)], specs, compat.trace_context()
        if signature != (self.traced.in_tree, self.traced.types, self.specs[0], self.context):
            raise OtherSignature
        run = self.planned.run
        if self.mesh.explicit_axes:
            run = with_explicit_types(run, self.mesh, self.outs)
        results = run(*(_unwrap(leaf) if is_tensor(leaf) else leaf for leaf in leaves))
        return self.traced.out_tree.unflatten(
            _wrap(x, spec) if spec else x for spec, x in zip(self.specs[1], results)
        )

    def serves(self, leaves: Sequence[Any]) -> bool:
        """Whether the plan is the one for these arguments, or one that they are laid out for."""
        triples = zip(self.traced.inherited(leaves), self.inherited, self.plan.arguments)
        sizes = self.plan.mesh
        return all(
            then is None
            if now is None
            else now.effective(t.shape, sizes) == t.layout.effective(t.shape, sizes)
            for now, then, t in triples
        )

    def misplaced(self, leaves: Sequence[Any]) -> list[int]:
        """The arguments to move before the call. `jax.jit` itself moves those on the host, but
        state is moved so that the first call has the types of later ones, and compiles for all."""
        state = {*self.planned.request.ties.values(), *self.traced.donated}
        found = []
        for index, (leaf, wanted, spec) in enumerate(zip(leaves, self.ins, self.specs[0])):
            if spec:
                fits = leaf.spec == spec and getattr(leaf.data(), "sharding", None) == wanted
            elif wanted is None:
                fits = True
            elif isinstance(leaf, jax.Array) and leaf.committed:
                has = leaf.sharding
                fits = has == wanted or (
                    getattr(has, "mesh", None) == self.mesh
                    and has.is_equivalent_to(wanted, leaf.ndim)
                )
            else:
                fits = index not in state and (
                    wanted.is_fully_addressable or wanted.is_fully_replicated
                )
            found += [] if fits else [index]
        return found

    def place(self, leaves: Sequence[Any], indices: Sequence[int]) -> Any:
        placed = list(leaves)
        plain = [index for index in indices if not self.specs[0][index]]
        moved = jax.device_put([leaves[i] for i in plain], [self.ins[i] for i in plain])
        for index, x in zip(plain, moved):
            placed[index] = x
        for index in indices:
            if spec := self.specs[0][index]:
                placed[index] = reshard(leaves[index], spec)
        return self.traced.in_tree.unflatten(placed)

    def structs(self, leaves: Sequence[Any], placed: Sequence[int]) -> Any:
        """Stand-ins for the arguments, with planned shardings on those that will be `placed`."""
        found, chosen = list(leaves), set(placed)
        for index, (kind, spec, sharding) in enumerate(
            zip(self.traced.types, self.specs[0], self.ins)
        ):
            if spec:
                shape = stored_shape(spec.shape, spec.layout, spec.sizes)
                found[index] = DistTensor.tree_unflatten(
                    spec, [jax.ShapeDtypeStruct(shape, spec.dtype, sharding=sharding)]
                )
            elif sharding and index in chosen:
                found[index] = jax.ShapeDtypeStruct(*kind[:2], weak_type=kind[2], sharding=sharding)
        return self.traced.in_tree.unflatten(found)

    def facts(self) -> dict[str, str]:
        """What every process must have alike."""
        outcome, plan = self.planned.outcome, self.plan
        steps = [
            (task.op.name, task.step, task.choice and task.choice.claims, task.fence)
            for task in outcome.program.walk()
        ]
        types = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in plan.arguments)
        devices = _short([device.id for device in self.mesh.devices.flat])
        decisions = _short([steps, plan.arguments, plan.results])
        return {
            "mesh": f"{plan.mesh} of devices {devices}",
            "arguments": types if len(types) < 200 else f"{len(plan.arguments)} of {_short(types)}",
            "program": f"{plan.function} {digest(self.planned.graph, contents=True)}",
            "plan": f"{decisions}, sending {show_bytes(plan.wire_bytes)}",
        }

    def check_runnable(self) -> None:
        if not isinstance(self.mesh, Mesh):
            raise ShardingError(
                f"{self.traced.name} is planned for an AbstractMesh, which cannot run. Use .plan "
                "or .lower, or give a Mesh of devices."
            )

    def keep_limit(self, leaves: Sequence[Any]) -> None:
        """Hold XLA's own figure against the limit, and plan the interior tighter until it fits."""
        limit = self.planned.request.limit
        if limit is None:
            return
        for replans in range(_MOST_REPLANS + 1):
            actual = peak_bytes(
                self.call.lower(*self.structs(leaves, self.misplaced(leaves))).compile()
            )
            if actual <= limit:
                return
            request, modelled = self.planned.request, self.plan.peak_bytes
            try:
                if request.saved or replans == _MOST_REPLANS:
                    raise MemoryLimitError
                self._adopt(
                    Planned(request.with_boundary(self.plan), modelled / actual * MARGIN**replans)
                )
            except MemoryLimitError:
                raise MemoryLimitError(
                    f"{request.name} compiles to a peak of {show_bytes(actual)} a device, over "
                    f"the limit of {show_bytes(limit)}, and no tighter plan was found for its "
                    f"arguments' layouts. The smallest limit found to work is {actual} bytes. "
                    f"{self.planned.recorder().memory_advice()}"
                ) from None


def _unwrap(tensor: DistTensor) -> Any:
    """The planner leaves an empty value whole, so only its storage has padding."""
    return tensor.storage if tensor.size else jnp.zeros(tensor.shape, tensor.dtype)


def _wrap(x: Any, spec: TensorSpec) -> DistTensor:
    storage = x if x.size else jnp.zeros(stored_shape(spec.shape, spec.layout, spec.sizes), x.dtype)
    return DistTensor.tree_unflatten(spec, [storage])


def with_explicit_types(
    run: Callable[..., Any], mesh: Any, shardings: Sequence[Any]
) -> Callable[..., Any]:
    """Run with Auto axes, on values whose types carry Explicit ones."""

    explicit = mesh.explicit_axes
    specs = [
        PartitionSpec(
            *(tuple(a for a in jax.tree.leaves(e) if a in explicit) or None for e in s.spec)
        )
        for s in shardings
    ]

    def typed(*operands: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.sharding.auto_axes(run, axes=explicit, out_sharding=specs)(*operands)

    return typed


def _short(data: object) -> str:
    return hashlib.sha256(repr(data).encode()).hexdigest()[:12]
