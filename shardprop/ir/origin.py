"""Where in the user's code an operation comes from."""

from __future__ import annotations

import contextlib
import sysconfig
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import jax

from shardprop import compat

_OURS = str(Path(__file__).parents[1]) + "/"
_JAX = str(Path(jax.__file__).parent) + "/"
_PACKAGES = sysconfig.get_path("purelib") + "/"
_LIBRARIES = _JAX, _OURS, _PACKAGES, sysconfig.get_path("stdlib") + "/"
_TRACER = _OURS + "frontend/trace.py"
_SCAN_LEVEL = "associative_scan.<locals>._scan"


class Origin(NamedTuple):
    eqn: Any = None
    caller: Origin | None = None  # the call or the region that holds the equation
    scope: Any = None  # the name stack of the inlined calls around the equation

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Trace as the equation was traced, so that errors and profiles name the user's code."""
        if self.eqn is None:
            yield
            return
        mesh = jax.sharding.get_abstract_mesh()
        names = (
            compat.source_info.current_name_stack() + self.scope + self.eqn.source_info.name_stack
        )
        with (
            compat.source_info.user_context(self._frame()[0], name_stack=names),
            self.eqn.ctx.manager,
            jax.sharding.use_abstract_mesh(mesh),  # the manager puts back the one of the trace
        ):
            yield

    def source(self) -> str:
        """`file:line` of the user's own code, or of the library if it holds the whole function."""
        _, code, offset = self._frame()
        return _line(code, offset) if code else ""

    def calls(self) -> tuple[str, ...]:
        """The lines of the call stack, less JAX's. Each trip of a Python loop has the same."""
        traceback = self.eqn and self.eqn.source_info.traceback
        frames = zip(*traceback.raw_frames()) if traceback else ()
        own = [_like_line(code, at) for code, at in frames if not code.co_filename.startswith(_JAX)]
        return (*own, *(self.caller.calls() if self.caller else ()))

    def is_backward(self) -> bool:
        """Whether JAX made it for a backward pass."""
        return bool(self.eqn) and "transpose(" in str(self.scope + self.eqn.source_info.name_stack)

    def scan_level(self) -> int:
        """How deep it lies in the tree of a `lax.associative_scan`, or of its gradient. Else 0."""
        traceback = self.eqn and self.eqn.source_info.traceback
        codes = traceback.raw_frames()[0] if traceback else ()
        return sum(x.co_qualname == _SCAN_LEVEL and x.co_filename.startswith(_JAX) for x in codes)

    def library(self) -> str:
        """The installed package whose code called JAX here, or nothing if the user's own did."""
        traceback = self.eqn and self.eqn.source_info.traceback
        for code in traceback.raw_frames()[0] if traceback else ():
            file = code.co_filename
            if not is_library(file) or file == _TRACER:
                break
            if file.startswith(_PACKAGES) and not file.startswith((_JAX, _OURS)):
                return Path(file.removeprefix(_PACKAGES)).parts[0].removesuffix(".py")
        return ""

    def _frame(self) -> tuple[Any, Any, int]:
        """A traceback ends where its jaxpr was traced, so a library's goes on in its caller's."""
        origin: Origin | None = self
        found = self.eqn and self.eqn.source_info.traceback, None, 0
        while origin and origin.eqn:
            traceback = origin.eqn.source_info.traceback
            for code, offset in zip(*traceback.raw_frames()) if traceback else ():
                file = code.co_filename
                if file == _TRACER:
                    break
                if not is_library(file):
                    return traceback, code, offset
                if not found[1] and not file.startswith((_JAX, _OURS)):
                    found = traceback, code, offset
            origin = origin.caller
        return found


@cache
def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def _line(code: Any, offset: int) -> str:
    line = next((n for start, end, n in code.co_lines() if start <= offset < end), None)
    return f"{code.co_filename}:{line or code.co_firstlineno}"


# Only for telling lines apart: the same code in two files compares equal, and shares an entry.
_like_line = lru_cache(maxsize=1 << 12)(_line)
