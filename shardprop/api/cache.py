"""What a function under `sp.jit` remembers between calls."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax

from shardprop import compat
from shardprop.api.executable import Executable
from shardprop.api.traced import Traced
from shardprop.rules.registry import RULES

_MOST_PATIENCE = 1024
_MOST_SHARED = 4  # sets of options, for one function


class InlineCache:
    """The plan that calls of one form used last. Once they keep to it, they try it unchecked."""

    __slots__ = ("call", "executable", "patience", "streak")

    def __init__(self) -> None:
        self.call: Callable[..., Any] | None = None
        self.executable: Executable | None = None
        self.streak, self.patience = 0, 1

    def note(self, executable: Executable, direct: bool) -> None:
        if self.call:  # a wrong guess costs a trace, so guess less readily from now on
            self.patience = min(4 * self.patience, _MOST_PATIENCE)
        self.streak = direct * (1 + self.streak * (executable is self.executable))
        self.executable = executable
        self.call = executable.call if self.streak >= self.patience else None


class Cache:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.traced: dict[object, dict[object, tuple[Traced, list[Executable]]]] = {}
        self.by_sharding: dict[object, tuple[Executable, list[int]]] = {}
        self.nested: dict[object, Callable[..., Any]] = {}
        self.inline_caches: dict[object, InlineCache] = {}
        compat.clear_with_jax_caches(self)

    def cache_clear(self) -> None:
        for entries in self.traced, self.by_sharding, self.nested, self.inline_caches:
            entries.clear()


_shared: weakref.WeakKeyDictionary[Any, dict[object, Cache]] = weakref.WeakKeyDictionary()


def cache_for(fn: Callable[..., Any], options: object) -> Cache:
    """As with `jax.jit`, wrapping a function again with the same options finds its old plans."""
    leaves, tree = jax.tree.flatten(options)
    with contextlib.suppress(TypeError):  # it cannot be hashed, or weakly referred to
        caches = _shared.setdefault(fn, {})
        cache = caches.setdefault((tree, *leaves, *RULES.values()), Cache())
        for key in list(caches)[:-_MOST_SHARED]:
            caches.pop(key, None)
        return cache
    return Cache()
