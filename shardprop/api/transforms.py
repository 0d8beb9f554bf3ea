"""`sp.jit` under an outer `grad`, `jvp`, `vmap` or `jit`.

The call is one primitive that holds the function's own jaxpr. Transformations act on that jaxpr,
so custom derivatives are honoured, and whatever comes of them is planned when it is lowered.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import PartitionSpec

from shardprop import compat
from shardprop.api.explicit import typed_spec, with_explicit_types
from shardprop.api.pins import is_tensor
from shardprop.api.traced import Traced
from shardprop.economy.trials import Allowed
from shardprop.errors import ShardingError
from shardprop.frontend.build import Boundary
from shardprop.frontend.calls import PIN_SCOPE
from shardprop.hardware.rates import Hardware
from shardprop.planner import Request, plan
from shardprop.sharding.layout import Pin, axes_of
from shardprop.sharding.mesh import AnyMesh, sharding_for, with_auto_axes


class _Setting(NamedTuple):
    name: str
    mesh: AnyMesh
    hardware: Hardware
    limit: int | None
    spend: bool
    obey: bool
    allowed: Allowed


def transformable(traced: Traced) -> tuple[Callable[..., Any], bool]:
    """A function of the arguments' leaves, and whether it outlives the present transformations."""
    options, mesh = traced.options, with_auto_axes(traced.mesh)
    setting = _Setting(
        traced.name,
        mesh,
        options.hardware_for(mesh),
        options.limit_for(mesh),
        options.memory_limit is not None,
        options.constraints == "obey",
        options.allowed,
    )
    jaxpr, consts = compat.constants_as_operands(traced.closed)
    ins, outs = [None] * len(consts) + traced.pins, [spec.pin for spec in traced.results]

    def pinned(*operands: Any) -> list[Any]:
        operands = tuple(map(partial(_constrain, mesh), operands, ins))
        with jax.sharding.use_abstract_mesh(traced.traced_on):
            results = compat.jaxpr_as_fun(jaxpr)(*map(_typed_as, operands, jaxpr.in_avals))
        return [_constrain(mesh, _untyped(mesh, x), pin) for x, pin in zip(results, outs)]

    def run(*operands: Any) -> list[Any]:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            if not compat.can_be_called(jaxpr):
                return pinned(*operands)
            # These constraints say nothing but which devices the outer program must run on.
            operands = tuple(_constrain(mesh, x, Pin.free(jax.typeof(x).ndim)) for x in operands)
            results = _bind(*_trace(pinned, operands), operands, setting)
            return [_constrain(mesh, x, Pin.free(x.ndim)) for x in results]

    if traced.mesh.explicit_axes:
        avals = traced.closed.out_avals
        specs = [p.layout.partition_spec() if p else typed_spec(a) for p, a in zip(outs, avals)]
        run = with_explicit_types(run, traced.mesh, specs)
        marks = map(typed_spec, [*jaxpr.in_avals, *avals])
        if any(spec.unreduced or spec.reduced for spec in marks):  # Auto axes cannot say so
            run = compat.jaxpr_as_fun(jaxpr)
    jitted = jax.jit(run)

    def call(*leaves: Any) -> Any:
        if any(map(is_tensor, leaves)) or any(spec.distributed for spec in traced.results):
            raise ShardingError(
                f"{traced.name} takes a DistTensor or has an uneven or partial result, which "
                "cannot pass through an outer JAX transformation. Put the transformation inside, "
                "as in sp.jit(jax.grad(f))."
            )
        return traced.out_tree.unflatten(jitted(*consts, *leaves))

    return call, not any(isinstance(const, compat.Tracer) for const in consts)


def _constrain(mesh: AnyMesh, x: Any, pin: Pin | None) -> Any:
    if pin is None or x.dtype == jax.dtypes.float0:
        return x
    dims = enumerate(pin.layout.dims)
    spec = PartitionSpec(
        *(PartitionSpec.UNCONSTRAINED if d in pin.open else axes_of(c) or None for d, c in dims)
    )
    with jax.named_scope(PIN_SCOPE):
        return lax.with_sharding_constraint(x, sharding_for(spec, mesh))


def _has_explicit_type(aval: Any) -> bool:
    return isinstance(aval, compat.ShapedArray) and bool(aval.sharding.mesh.explicit_axes)


def _typed_as(x: Any, aval: Any) -> Any:
    return jax.sharding.reshard(x, aval.sharding) if _has_explicit_type(aval) else x


def _untyped(mesh: AnyMesh, x: Any) -> Any:
    """The value with Auto axes in its type. It stays where it is."""
    if not _has_explicit_type(jax.typeof(x)):
        return x
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.sharding.reshard(x, PartitionSpec())


def _trace(fn: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    avals = [x if isinstance(x, compat.ShapedArray) else jax.typeof(x) for x in operands]
    structs = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    return compat.constants_as_operands(jax.make_jaxpr(fn)(*structs))


def _bind(jaxpr: Any, consts: list[Any], operands: Sequence[Any], setting: _Setting) -> list[Any]:
    return _planned_call().bind(*consts, *operands, jaxpr=jaxpr, setting=setting)


def _lower(*operands: Any, jaxpr: Any, setting: _Setting) -> list[Any]:
    name, mesh, hardware, limit, spend, obey, allowed = setting
    boundary = Boundary.free(jaxpr)
    planned = plan(
        Request(
            name,
            jaxpr,
            mesh,
            hardware,
            boundary,
            limit=limit,
            spend=spend,
            obey=obey,
            allowed=allowed,
        )
    )
    if planned.needs and spend:  # without a limit of the user's own, the compiler is left to judge
        raise planned.refusal()
    # A residual comes back from an eager call with an Explicit type, which `shard_map` would
    # believe over its own specs.
    return planned.run(*(_untyped(mesh, x) for x in operands))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Any, setting: _Setting) -> Any:
    """Two calls, one for the results and residuals and one that is linear in the tangents."""
    active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, compat.Zero)]
    count, found = len(jaxpr.out_avals), dict[str, Any]()
    floats = [
        i
        for i, aval in enumerate(jaxpr.out_avals)
        if aval.to_tangent_aval().dtype != jax.dtypes.float0
    ]

    def forward(*operands: Any) -> list[Any]:
        def varied(*xs: Any) -> Any:
            merged = dict(enumerate(operands)) | dict(zip(active, xs))
            results = compat.jaxpr_as_fun(jaxpr)(*merged.values())
            return [results[i] for i in floats], results

        _, linear, results = jax.linearize(varied, *(operands[i] for i in active), has_aux=True)
        residuals, found["tree"] = jax.tree.flatten(linear)
        # A residual that is an operand, such as a weight, is passed on rather than copied.
        numbers = {id(x): index for index, x in enumerate(operands)}
        found["operands"] = [numbers.get(id(x)) for x in residuals]
        return [*results, *(x for x in residuals if id(x) not in numbers)]

    outputs = _bind(*_trace(forward, primals), primals, setting)
    fresh = iter(outputs[count:])
    residuals = [next(fresh) if index is None else primals[index] for index in found["operands"]]

    def linear(*operands: Any) -> Any:
        return found["tree"].unflatten(operands[: len(residuals)])(*operands[len(residuals) :])

    operands = [*residuals, *(tangents[i] for i in active)]
    changes = dict(zip(floats, _bind(*_trace(linear, operands), operands, setting)))
    zeros = (compat.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals)
    return outputs[:count], [changes.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, jaxpr: Any, setting: _Setting
) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if compat.is_undefined_primal(x)]
    known = {i: x for i, x in enumerate(operands) if i not in linear}

    def transposed(*xs: Any) -> Any:
        def applied(*ys: Any) -> Any:
            merged = dict(zip(known, xs)) | dict(zip(linear, ys))
            return compat.jaxpr_as_fun(jaxpr)(*(merged[i] for i in range(len(operands))))

        return jax.linear_transpose(applied, *(operands[i].aval for i in linear))(
            list(xs[len(known) :])
        )

    inputs = [*known.values(), *map(compat.instantiate_zeros, cotangents)]
    results = dict(zip(linear, _bind(*_trace(transposed, inputs), inputs, setting)))
    return [results.get(i) for i in range(len(operands))]


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, jaxpr: Any, setting: _Setting
) -> Any:
    mapped, result_dims = compat.batched(jaxpr, axis, dims)
    return _bind(*compat.constants_as_operands(mapped), operands, setting), result_dims


@cache
def _planned_call() -> Any:
    """Made on first use, so that nothing else depends on the JAX names that it needs."""
    primitive = compat.call_primitive(
        "planned_call", lower=_lower, jvp=_jvp, transpose=_transpose, batch=_batch
    )
    compat.checkify_by_inlining(primitive)
    return primitive
