"""Every difference between the supported JAX versions, and every private JAX name in use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jax._src import checkify, config, core, distributed, effects, hashable_array, util
from jax._src.interpreters import batching, mlir, partial_eval
from jax._src.lib import _jax
from jax._src.random import core as random_core

# The configuration on which a trace depends, as a hashable value.
trace_context = config.trace_context
# Whether no transformation, such as `jit` or `grad`, is tracing the caller.
is_eager = core.trace_state_clean
# How an FFI call holds an attribute that is an array.
HashableArray = hashable_array.HashableArray
is_jax_type = core.valid_jaxtype
# A context in which 64-bit types can be asked for by name. Defaults stay as the user set them.
allow_64_bits = functools.partial(config.explicit_x64_dtypes, "allow")
# Has `jax.clear_caches` call an object's `cache_clear`.
register_cache = util.register_cache


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants. JAX 0.10 wraps some jaxprs in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def without_dead_code(closed: Any) -> tuple[Any, list[Any]]:
    jaxpr, consts = open_jaxpr(closed)
    keep = [True] * len(jaxpr.outvars)
    return partial_eval.dce_jaxpr(jaxpr, keep, instantiate=True)[0], consts


def constants_as_operands(closed: Any) -> tuple[Any, list[Any]]:
    """A jaxpr that takes its former constants first, and those constants."""
    jaxpr, consts = open_jaxpr(closed)
    return partial_eval.close_jaxpr(partial_eval.convert_constvars_jaxpr(jaxpr)), consts


def batched(closed: Any, axis: Any, dims: Any) -> tuple[Any, Any]:
    """A jaxpr under `vmap`, and the mapped dimension of each result: None if it has none."""
    return batching.batch_jaxpr2(closed, axis, tuple(dims))


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "ft_in" in params:
        consts, carries, _ = params["ft_in"].unpack()
        return len(consts), len(carries)
    return params["num_consts"], params["num_carry"]


def lowering_function(primitive: Any, platform: str) -> Callable[..., Any] | None:
    """The JAX function that a primitive lowers to, if it was registered with `mlir.lower_fun`."""
    entry = mlir._platform_specific_lowerings.get(platform, {}).get(primitive)
    entry = entry or mlir._lowerings.get(primitive)
    if entry and getattr(entry.rule, "__qualname__", "").startswith("lower_fun."):
        return inspect.getclosurevars(entry.rule).nonlocals["fun"]
    return None


def is_partitionable(eqn: Any) -> bool:
    """Whether threefry counts by position in this equation, so that shards can draw alone."""
    with eqn.ctx.manager:
        return bool(config.threefry_partitionable.value)


def gamma_sample(key: Any, shape_parameter: Any, log_space: bool) -> Any:
    """One draw from one key. The primitive itself always splits its key first."""
    return random_core._gamma_one(key, shape_parameter, log_space=log_space)


def observable_effects(holder: Any) -> frozenset[Any]:
    """The effects of an equation or a jaxpr, less the mere use of a named axis."""
    return frozenset(e for e in holder.effects if not isinstance(e, core.NamedAxisEffect))


def can_be_called(closed: Any) -> bool:
    """Whether a jaxpr can lower on its own: JAX removes Refs and checks from a whole program."""
    lowerable = effects.lowerable_effects.contains
    arrays = all(isinstance(aval, core.ShapedArray) for aval in closed.in_avals)
    plain = (
        lowerable(e) and not isinstance(e, checkify.ErrorEffect) for e in observable_effects(closed)
    )
    return arrays and all(plain) and core.internal_mutable_array_effect not in closed.effects


def checkify_by_inlining(primitive: Any) -> None:
    """Let `checkify` see into a primitive's `jaxpr`. Later JAX passes a context first."""

    def rule(*args: Any, jaxpr: Any, **params: Any) -> Any:
        *context, error, enabled = args[: len(args) - len(jaxpr.in_avals)]
        return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *args[len(context) + 2 :])

    checkify.error_checks[primitive] = rule


def coordinator() -> Any:
    """The key-value store of `jax.distributed`, or None in a single process."""
    return distributed.global_state.client


def bind_gloo_to_loopback() -> None:
    """JAX gives gloo no address, so it would listen wherever the host name resolves."""
    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(make, hostname="127.0.0.1")
