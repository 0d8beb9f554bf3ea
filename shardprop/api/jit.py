"""`sp.jit`: finds the plan for a call, as cheaply as it can, and runs it."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax

from shardprop import compat, planner
from shardprop.api import hosts, transforms
from shardprop.api.cache import InlineCache, Plans, cache_for
from shardprop.api.executable import Executable, OtherSignature
from shardprop.api.explicit import Trace, explicit_types
from shardprop.api.leaves import sharding_of, type_of
from shardprop.api.options import Options
from shardprop.api.pins import AUTO, is_tensor, leaf_paths
from shardprop.api.plan import Plan
from shardprop.api.signature import Form, Signature
from shardprop.api.traced import Traced, trace_call, trace_without_mesh
from shardprop.hardware.rates import Hardware
from shardprop.sharding.mesh import AnyMesh, default_mesh


def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    mesh: AnyMesh | None = None,
    in_shardings: Any = None,
    out_shardings: Any = None,
    memory_limit: int | str | None = None,
    hardware: Hardware | str | None = None,
    plan: Plan | str | None = None,
    remat: bool = True,
    microbatches: Any = AUTO,
    stages: Any = AUTO,
    constraints: str = "obey",
    static_argnums: int | Iterable[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
    donate_argnums: int | Iterable[int] | None = None,
    donate_argnames: str | Iterable[str] | None = None,
    keep_unused: bool = False,
    inline: bool = False,
    compiler_options: dict[str, Any] | None = None,
) -> Any:
    """`jax.jit` with a planner: it chooses the cheapest layout of every value that fits in memory.

    Args:
        mesh: by default that of the shardings, the arguments, `jax.set_mesh` or the function's
            own code, or else all devices on one axis. An `AbstractMesh` can be planned and lowered
            for.
        in_shardings, out_shardings: pytree prefixes of `PartitionSpec`, `NamedSharding`,
            `sp.TensorSpec`, `sp.by_path`, `sp.AUTO` or None. With None, an argument that is laid
            out on the mesh stays so, and anything else is the planner's.
        memory_limit: peak bytes on a device, such as "60GiB".
        hardware: an `sp.Hardware` or a preset's name; by default, from the mesh's devices.
        plan: a saved plan, or its path, to use without solving.
        remat: whether values may be computed again rather than kept, to fit or to be faster.
        microbatches: with `sp.AUTO`, parts of the function may run in pieces, one after another. A
            number forces so many pieces of the batch, and 1 forbids all pieces.
        stages: with `sp.AUTO`, a stack of like layers runs as a pipeline where that is faster. A
            number forces so many stages, and 1 forbids a pipeline.
        constraints: "ignore" drops the function's own `with_sharding_constraint`s.

    The other options are those of `jax.jit`.
    """
    for_jax = {"keep_unused": keep_unused, "compiler_options": compiler_options}
    options = Options(
        mesh,
        in_shardings,
        out_shardings,
        memory_limit,
        hardware,
        plan,
        remat,
        microbatches,
        stages,
        constraints,
        for_jax,
    )
    argument_options = {
        "static_argnums": static_argnums,
        "static_argnames": static_argnames,
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
    }
    wrap = functools.partial(Jitted, options=options, argument_options=argument_options)
    return wrap if fn is None else wrap(fn)


class Jitted:
    """A function under `sp.jit`."""

    def __init__(
        self, fn: Callable[..., Any], options: Options, argument_options: dict[str, Any]
    ) -> None:
        # For JAX's own checks of the function and of its static arguments.
        jax.jit(fn, **argument_options)
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._signature = Signature(fn, **argument_options)
        self._static = bool(self._signature.static)
        self._cache = cache_for(fn, (vars(options), argument_options))

    def clear_cache(self) -> None:
        self._cache.cache_clear()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_eager():
            return self._under_transformation(args, kwargs)
        form, dynamic = None, args
        if kwargs or self._static:
            form, dynamic = self._signature.split(args, kwargs)
        try:
            inline = self._cache.inline_caches[form]
        except (KeyError, TypeError):
            inline = self._cache.inline_caches.setdefault(_hashable(form), InlineCache())
        guess, failure = inline.guess, None
        if guess is not None:
            try:
                return guess(*dynamic)
            except (OtherSignature, ValueError, TypeError) as raised:
                failure = raised
        if jax.config.jax_disable_jit:
            return self._fn(*args, **kwargs)
        call = self._describe(form or Form(len(args), (), ()), dynamic)
        executable, misplaced = self._prepare(call)
        if failure and guess is executable.call and not misplaced:
            raise failure  # the guess was right, so the error is the function's own
        inline.record(executable, direct=not misplaced)
        return executable.run(call.leaves, misplaced) if misplaced else executable.call(*dynamic)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arrays or `ShapeDtypeStruct`s."""
        return self._executable(self._describe(*self._signature.split(args, kwargs))).plan

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The planned program, traced. Like the compiled one, it takes no static arguments."""
        call = self._describe(*self._signature.split(args, kwargs))
        return self._executable(call).trace(call.leaves)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        call = self._describe(*self._signature.split(args, kwargs))
        executable = self._executable(call)
        abstract = isinstance(executable.mesh, jax.sharding.AbstractMesh)
        platforms = (executable.planned.cluster.backend.platform,) if abstract else None
        return executable.trace(call.leaves).lower(lowering_platforms=platforms)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The results' shapes, with their planned shardings."""
        return self.trace(*args, **kwargs).out_info

    def _describe(self, form: Form, args: Sequence[Any]) -> _Call:
        leaves, tree = jax.tree.flatten(tuple(args), is_tensor)
        try:
            kinds = tuple(map(type_of, leaves))
        except TypeError as failure:
            paths = itertools.chain(*map(leaf_paths, args, self._signature.names(form)))
            bad = (
                p for p, x in zip(paths, leaves) if not is_tensor(x) and not compat.is_jax_type(x)
            )
            raise TypeError(
                f"{next(bad)} is not an array: {failure} If it is a setting, list it in "
                "static_argnames."
            ) from None
        key = _hashable(form), tree, kinds, tuple(map(is_tensor, leaves)), compat.trace_context()
        return _Call(form, args, leaves, key)

    def _mesh(self, call: _Call) -> AnyMesh | None:
        return self._options.mesh_for(map(sharding_of, call.leaves))

    def _traced(self, call: _Call, mesh: AnyMesh | None, trace: Trace | None = None) -> Traced:
        return trace_call(
            self._fn, self._signature, self._options, call.form, call.args, mesh, trace
        )

    def _executable(self, call: _Call) -> Executable:
        mesh = self._mesh(call)
        types = explicit_types(call.leaves, mesh)
        with self._cache.lock:
            known = self._cache.traces.setdefault((call.key, mesh), {})
            if types not in known:
                # Most functions never look at those types. Their state then keeps its plan, when
                # it comes back sharded.
                traced = self._traced(call, mesh)
                same = (entry for entry in known.values() if entry.traced.computes_like(traced))
                known[types] = next(same, Plans(traced, []))
            traced, executables = known[types]
            found = next((each for each in executables if each.serves(call.leaves)), None)
            if found is None:
                found = _planned(traced, call.leaves)
                executables.append(found)
            return found

    def _prepare(self, call: _Call) -> tuple[Executable, list[int]]:
        """A checked executable, and the leaves that it needs moved."""
        key, known = (call.key, *map(_sharding_key, call.leaves)), self._cache.by_sharding
        if (found := known.get(key)) is None:
            with self._cache.lock:
                executable = self._checked(call)
                found = known[key] = executable, executable.misplaced(call.leaves)
        return found

    def _checked(self, call: _Call) -> Executable:
        try:
            executable = self._executable(call)
            executable.check_runnable()
        except Exception as failure:
            hosts.share_failure(self._mesh(call) or default_mesh(), failure)
            raise
        if not executable.ready:
            executable.make_ready(call.leaves)
        return executable

    def _under_transformation(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if jax.sharding.get_abstract_mesh().manual_axes:
            return self._fn(*args, **kwargs)  # inside shard_map, there is nothing to plan
        call = self._describe(*self._signature.split(args, kwargs))
        mesh = self._mesh(call)
        key = call.key, mesh, explicit_types(call.leaves, mesh)
        fn = self._cache.nested.get(key)
        if fn is None:
            fn, reusable = transforms.transformable(self._traced(call, mesh))
            if reusable:
                self._cache.nested[key] = fn
        return fn(*call.leaves)


class _Call(NamedTuple):
    """A call's dynamic arguments. Calls with equal keys trace alike."""

    form: Form
    args: Sequence[Any]
    leaves: list[Any]
    key: tuple[object, ...]


def _sharding_key(leaf: Any) -> tuple[object, object]:
    if is_tensor(leaf):
        return leaf.spec, sharding_of(leaf.storage)
    return sharding_of(leaf), getattr(leaf, "committed", False)


class _Method:
    """A `Jitted` bound to an instance."""

    def __init__(self, jitted: Jitted, instance: Any) -> None:
        self._jitted, self._instance = jitted, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._jitted, name)
        takes_instance = name in ("plan", "trace", "lower", "eval_shape")
        return types.MethodType(found, self._instance) if takes_instance else found


def _hashable(form: Form | None) -> Form | None:
    for key, kind, value in form.statics if form else ():
        try:
            hash(value)
        except TypeError:
            raise ValueError(
                f"Non-hashable static arguments are not supported: argument {key!r} is a "
                f"{kind.__name__}. Pass a hashable value, such as a tuple, or make the argument "
                "dynamic."
            ) from None
    return form


class Sweep:
    """Plans one call on any mesh. If the function itself names no axes, it is traced only once."""

    def __init__(self, jitted: Jitted, args: Sequence[Any]) -> None:
        self._jitted = jitted
        self._call = jitted._describe(*jitted._signature.split(args, {}))
        self._trace = trace_without_mesh(jitted._fn, self._call.form, self._call.args)

    @property
    def names_axes(self) -> bool:
        return self._trace is None

    def plan(self, mesh: AnyMesh) -> Plan:
        traced = self._jitted._traced(self._call, mesh, self._trace)
        return _planned(traced, self._call.leaves).plan


def _planned(traced: Traced, leaves: Sequence[Any]) -> Executable:
    executable = Executable(traced, leaves, planner.plan(traced.request(leaves)))
    executable.check_model(leaves)
    return executable
