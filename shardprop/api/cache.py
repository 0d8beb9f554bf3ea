"""What a function under `sp.jit` remembers between calls."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from shardprop import compat
from shardprop.api.executable import Executable
from shardprop.api.traced import Traced
from shardprop.rules.registry import RULES

# Neither shapes a plan. The first bounds how long a program that has settled down stays on the slow
# path. The second bounds what a function keeps alive once its wrappers are gone.
_MOST_PATIENCE = 1024
_MOST_SHARED = 4  # sets of options, for one function


@dataclass(slots=True)
class InlineCache:
    """Lets a call skip the search for its plan, by guessing that it is the last call's.

    Looking at every leaf of the arguments would take longer than `jax.jit` takes to run a small
    step. So once calls keep to one executable, they go straight to its `jax.jit`. A wrong guess is
    safe, because that raises while tracing, before anything runs. But it is slow, so each one makes
    the next wait for a streak four times as long:

        executable    A  A  A  B  A  A  A  A  A
        guess         -  A  A  A  -  -  -  -  A

    Attributes:
        guess: what the next call should try first, if anything.
        streak: the checked calls in a row that `last` could have taken directly.
        patience: the streak that it takes to guess.
    """

    guess: Callable[..., Any] | None = None
    last: Executable | None = None
    streak: int = 0
    patience: int = 1

    def record(self, executable: Executable, direct: bool) -> None:
        """Note a call that had to be checked. It is `direct` if no argument had to be placed."""
        if self.guess is not None:  # it was tried, and was wrong
            self.patience = min(4 * self.patience, _MOST_PATIENCE)
        if not direct:
            self.streak = 0
        elif executable is self.last:
            self.streak += 1
        else:
            self.streak = 1
        self.last = executable
        self.guess = executable.call if self.streak >= self.patience else None


class Plans(NamedTuple):
    """A trace's plans, for the layouts in which arguments have come."""

    traced: Traced
    executables: list[Executable]


@dataclass(eq=False)
class Cache:
    """From the quickest lookup to the slowest.

    Attributes:
        inline_caches: by a call's static arguments and keywords.
        by_sharding: by those, and its leaves' types and shardings: the executable, and the leaves
            that must first be placed for it.
        traces: by those without the shardings, and then by any Explicit types.
        nested: the function as it runs under outer transformations.
    """

    inline_caches: dict[object, InlineCache] = field(default_factory=dict)
    by_sharding: dict[object, tuple[Executable, list[int]]] = field(default_factory=dict)
    traces: dict[object, dict[object, Plans]] = field(default_factory=dict)
    nested: dict[object, Callable[..., Any]] = field(default_factory=dict)
    lock: threading.RLock = field(default_factory=threading.RLock)

    def cache_clear(self) -> None:
        """Under the name by which `jax.clear_caches` calls it."""
        self.inline_caches.clear()
        self.by_sharding.clear()
        self.traces.clear()
        self.nested.clear()


_shared: weakref.WeakKeyDictionary[Any, dict[object, Cache]] = weakref.WeakKeyDictionary()


def cache_for(fn: Callable[..., Any], options: object) -> Cache:
    """As with `jax.jit`, wrapping a function again with the same options finds its old plans."""
    fresh = Cache()
    compat.clear_with_jax_caches(fresh)
    leaves, tree = jax.tree.flatten(options)
    key = tree, *leaves, *RULES.values()  # a rule that is registered later may change the plans
    try:
        by_options = _shared.setdefault(fn, {})
        cache = by_options.setdefault(key, fresh)
    except TypeError:  # the function or an option cannot be hashed, or weakly referred to
        return fresh
    for oldest in list(by_options)[:-_MOST_SHARED]:
        by_options.pop(oldest, None)
    return cache
