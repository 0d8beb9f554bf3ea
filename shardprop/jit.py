"""`sp.jit`: finds the plan for a call, as cheaply as it can, and runs it."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from shardprop import compat, hosts, transforms
from shardprop.cache import Habit, cache_for
from shardprop.executable import Executable, OtherSignature
from shardprop.hardware import Hardware
from shardprop.mesh import AnyMesh
from shardprop.options import Options
from shardprop.pins import is_tensor, leaf_paths
from shardprop.plan import Plan
from shardprop.signature import Form, Signature
from shardprop.traced import Traced, sharding_of, type_of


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
        mesh: by default that of the shardings, the arguments or `jax.set_mesh`, or else all
            devices on one axis. An `AbstractMesh` can be planned and lowered for.
        in_shardings, out_shardings: pytree prefixes of `PartitionSpec`, `NamedSharding`,
            `sp.TensorSpec`, `sp.by_path`, `sp.AUTO` or None. With None, an argument that is laid
            out on the mesh stays so, and anything else is the planner's.
        memory_limit: peak bytes on a device, such as "60GiB".
        hardware: an `sp.Hardware` or a preset's name; by default, from the mesh's devices.
        plan: a saved plan, or its path, to use without solving.

    The other options are those of `jax.jit`.
    """
    for_jax = {"keep_unused": keep_unused, "compiler_options": compiler_options}
    options = Options(mesh, in_shardings, out_shardings, memory_limit, hardware, plan, for_jax)
    slots = {
        "static_argnums": static_argnums,
        "static_argnames": static_argnames,
        "donate_argnums": donate_argnums,
        "donate_argnames": donate_argnames,
    }
    wrap = functools.partial(Jitted, options=options, slots=slots)
    return wrap if fn is None else wrap(fn)


class Jitted:
    """A function under `sp.jit`."""

    def __init__(self, fn: Callable[..., Any], options: Options, slots: dict[str, Any]) -> None:
        jax.jit(fn, **slots)  # JAX's own checks of the function and of its static arguments
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._options = fn, options
        self._signature = Signature(fn, **slots)
        self._static = bool(self._signature.static)
        self._cache = cache_for(fn, (vars(options), slots))

    def clear_cache(self) -> None:
        self._cache.cache_clear()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_eager():
            return self._under_transformation(args, kwargs)
        form, dynamic = (
            self._signature.split(args, kwargs) if kwargs or self._static else (None, args)
        )
        try:
            habit = self._cache.habits[form]
        except (KeyError, TypeError):
            habit = self._cache.habits.setdefault(_hashable(form), Habit())
        guess, failure = habit.call, None
        if guess is not None:
            try:
                return guess(*dynamic)
            except (OtherSignature, ValueError, TypeError) as raised:
                failure = raised
        if jax.config.jax_disable_jit:
            return self._fn(*args, **kwargs)
        executable, leaves, misplaced = self._prepare(form or Form(len(args), (), ()), dynamic)
        if failure and guess is executable.call and not misplaced:
            raise failure  # the guess was right, so the error is the function's own
        habit.note(executable, direct=not misplaced)
        return executable.call(*(executable.place(leaves, misplaced) if misplaced else dynamic))

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan for these arrays or `ShapeDtypeStruct`s."""
        return self._executable(*self._signature.split(args, kwargs)).plan

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The planned program, traced. Like the compiled one, it takes no static arguments."""
        return self._trace(args, kwargs)[1]

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        executable, traced = self._trace(args, kwargs)
        if isinstance(executable.mesh, jax.sharding.Mesh):
            return traced.lower()
        return traced.lower(lowering_platforms=(executable.plan.hardware.platform,))

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The results' shapes, with their planned shardings."""
        return self.trace(*args, **kwargs).out_info

    def _trace(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Executable, Any]:
        form, dynamic = self._signature.split(args, kwargs)
        executable, leaves = self._executable(form, dynamic), jax.tree.leaves(dynamic, is_tensor)
        structs = executable.structs(leaves, range(len(leaves)))
        if not form.keywords:
            return executable, executable.call.trace(*structs)
        # `in_shardings` forbids keywords, so here the stand-ins alone carry the layouts.
        count = len(structs) - len(form.keywords)
        donated = executable.traced.donations
        by_name = executable.jit(
            lambda *xs, **named: executable.body(*xs, *(named[name] for name in form.keywords)),
            donate_argnums=[index for index in donated if index < count],
            donate_argnames=[form.keywords[index - count] for index in donated if index >= count],
        )
        return executable, by_name.trace(
            *structs[:count], **dict(zip(form.keywords, structs[count:]))
        )

    def _key(self, form: Form, args: Sequence[Any]) -> tuple[tuple[object, ...], list[Any]]:
        leaves, tree = jax.tree.flatten(tuple(args), is_tensor)
        try:
            kinds = tuple(map(type_of, leaves))
        except TypeError as failure:
            paths = (
                p
                for name, arg in zip(self._signature.names(form), args)
                for p in leaf_paths(arg, name)
            )
            path = next(
                p
                for p, leaf in zip(paths, leaves)
                if not is_tensor(leaf) and not compat.is_jax_type(leaf)
            )
            raise TypeError(
                f"{path} is not an array: {failure} If it is a setting, list it in static_argnames."
            ) from None
        return (
            _hashable(form),
            tree,
            kinds,
            tuple(map(is_tensor, leaves)),
            compat.trace_context(),
        ), leaves

    def _executable(self, form: Form, args: Sequence[Any]) -> Executable:
        key, leaves = self._key(form, args)
        mesh = self._options.mesh_for(map(sharding_of, leaves))
        with self._cache.lock:
            if (key, mesh) not in self._cache.traced:
                self._cache.traced[key, mesh] = (
                    Traced(self._fn, self._signature, self._options, form, args, mesh),
                    [],
                )
            traced, executables = self._cache.traced[key, mesh]
            found = next((each for each in executables if each.serves(leaves)), None)
            if found is None:
                executables.append(found := Executable(traced, leaves))
            return found

    def _prepare(self, form: Form, args: Sequence[Any]) -> tuple[Executable, list[Any], list[int]]:
        """A checked executable, the arguments' leaves, and which of them it needs moved."""
        key, leaves = self._key(form, args)
        key = (
            key,
            *(
                (x.spec, sharding_of(x.storage))
                if is_tensor(x)
                else (sharding_of(x), getattr(x, "committed", 0))
                for x in leaves
            ),
        )
        if key not in self._cache.placements:
            with self._cache.lock:
                executable = self._checked(form, args, leaves)
                self._cache.placements[key] = executable, executable.misplaced(leaves)
        executable, misplaced = self._cache.placements[key]
        return executable, leaves, misplaced

    def _checked(self, form: Form, args: Sequence[Any], leaves: list[Any]) -> Executable:
        mesh = self._options.mesh_for(map(sharding_of, leaves))
        try:
            executable = self._executable(form, args)
            executable.check_runnable()
        except Exception as failure:
            hosts.share_failure(mesh, failure)
            raise
        if not executable.ready:
            hosts.agree(mesh, executable.facts)
            executable.keep_limit(leaves)
            executable.ready = True
        return executable

    def _under_transformation(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (
            jax.sharding.get_abstract_mesh().manual_axes
        ):  # inside shard_map, there is nothing to plan
            return self._fn(*args, **kwargs)
        form, dynamic = self._signature.split(args, kwargs)
        key, leaves = self._key(form, dynamic)
        mesh = self._options.mesh_for(map(sharding_of, leaves))
        call = self._cache.nested.get((key, mesh))
        if call is None:
            call, reusable = transforms.transformable(
                Traced(self._fn, self._signature, self._options, form, dynamic, mesh)
            )
            if reusable:
                self._cache.nested[key, mesh] = call
        return call(*leaves)


class _Method:
    """A `Jitted` bound to an instance."""

    def __init__(self, jitted: Jitted, instance: Any) -> None:
        self._jitted, self._instance = jitted, instance

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted(self._instance, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._jitted, name)
        return (
            types.MethodType(found, self._instance)
            if name in ("plan", "trace", "lower", "eval_shape")
            else found
        )


def _hashable(form: Form | None) -> Form | None:
    for slot, kind, value in form.statics if form else ():
        try:
            hash(value)
        except TypeError:
            raise ValueError(
                f"Non-hashable static arguments are not supported: argument {slot!r} is a "
                f"{kind.__name__}. Pass a hashable value, such as a tuple, or make the argument "
                "dynamic."
            ) from None
    return form
