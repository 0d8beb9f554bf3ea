"""A function under `sp.local`, held as it was when it was called.

JAX traces a function when it is called. A kernel must be traced again on shards, whose shapes are
known only after planning, and by then what it reads may have changed:

    for scale in 2.0, 3.0:
        x = sp.local("b -> b")(lambda v: v * scale)(x)

So its closure is copied at the call. It can still read other state, such as an object's attribute.
The planner therefore checks that it traces as it did, and otherwise uses the first trace.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax

from shardprop import compat
from shardprop.ir.fingerprint import Fingerprint

# Part of the key of JAX's tracing caches, which would hide a change in a function under `jax.jit`.
_moment = jax.make_user_context(None)
_FINGERPRINT = Fingerprint(layouts=False, callbacks=True)


class Kernel:
    """Takes the arrays among a call's arguments, and returns those among its results."""

    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
        self._in_tree: Any
        leaves, self._in_tree = jax.tree.flatten(args)
        self._kwargs, self._fn = kwargs, _with_closure_copied(fn, {})
        self._mesh = jax.sharding.get_abstract_mesh()
        self.first, self.results = self._trace(fn, leaves)
        self._traces = {_key(leaves): self.first}
        self._checked: tuple[object, bool] = None, False

    def __call__(self, *operands: Any) -> list[Any]:
        key = _key(operands)
        if key not in self._traces:
            self._traces[key], _ = self._trace(self._fn, operands)
        return compat.jaxpr_as_fun(self._traces[key])(*operands)

    def has_changed(self, moment: object) -> bool:
        """Whether it now traces differently. `moment` is a new object whenever the user's code may
        have run, and the same for checks that can share their work."""
        if self._checked[0] is not moment:
            self._checked = moment, self._traces_differently(moment)
        return self._checked[1]

    def _traces_differently(self, moment: object) -> bool:
        try:
            with _moment(moment), jax.sharding.use_abstract_mesh(self._mesh):
                again, _ = self._trace(self._fn, self.first.in_avals)
        except Exception:  # it traced before, so something that it reads is gone
            return True
        return _FINGERPRINT.of(again) != _FINGERPRINT.of(self.first)

    def _trace(self, fn: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, Any]:
        def call(*leaves: Any) -> Any:
            return fn(*self._in_tree.unflatten(leaves), **self._kwargs)

        return jax.make_jaxpr(call, return_shape=True)(*operands)


def _key(operands: Sequence[Any]) -> object:
    types = [(aval.shape, aval.dtype) for aval in map(jax.typeof, operands)]
    return *types, jax.sharding.get_abstract_mesh().manual_axes


def _with_closure_copied(fn: Any, copies: dict[int, Any]) -> Any:
    """A function whose free variables keep their present values, as do those of the functions among
    them. Anything else is returned as it is."""
    if not isinstance(fn, types.FunctionType) or not fn.__closure__:
        return fn
    if id(fn) not in copies:
        cells = tuple(types.CellType() for _ in fn.__closure__)
        copy = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, cells)
        copy.__kwdefaults__, copy.__dict__, copies[id(fn)] = fn.__kwdefaults__, fn.__dict__, copy
        for old, new in zip(fn.__closure__, cells):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                new.cell_contents = _with_closure_copied(old.cell_contents, copies)
    return copies[id(fn)]
