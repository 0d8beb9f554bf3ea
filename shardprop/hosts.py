"""Agreement between the processes of a mesh, through the coordinator of `jax.distributed`.

Processes that run different programs hang, or silently mix up each other's data.
"""

from __future__ import annotations

import collections
import json
import os
import threading
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from shardprop import compat
from shardprop.errors import ShardingError
from shardprop.mesh import AnyMesh

_TIMEOUT = "SHARDPROP_TIMEOUT"  # seconds
_lock = threading.Lock()
_rounds: collections.Counter[tuple[int, ...]] = collections.Counter()


def processes(mesh: AnyMesh) -> tuple[int, ...]:
    """The mesh's processes, if there are several and this is one of them."""
    if not isinstance(mesh, Mesh) or compat.coordinator() is None:
        return ()
    found = tuple(sorted({device.process_index for device in mesh.devices.flat}))
    return found if len(found) > 1 and jax.process_index() in found else ()


def _publish(key: str, value: Any) -> None:
    compat.coordinator().key_value_set(
        f"shardprop/{key}/{jax.process_index()}", json.dumps(value), True
    )


def _collect(key: str, members: tuple[int, ...]) -> dict[int, Any]:
    seconds, found = float(os.environ.get(_TIMEOUT, 300)), {}
    for process in members:
        try:
            text = compat.coordinator().blocking_key_value_get(
                f"shardprop/{key}/{process}", int(seconds * 1000)
            )
        except jax.errors.JaxRuntimeError as failure:
            raise ShardingError(
                f"Process {process} did not reach this sp.jit function within {seconds:g} s. "
                "Every process must call the same functions in the same order. If it is only "
                f"slow, raise {_TIMEOUT}."
            ) from failure
        found[process] = json.loads(text)
    return found


def least(mesh: AnyMesh, name: str, mine: int) -> int:
    """The least of a number that each process has, and that never changes."""
    if not (members := processes(mesh)):
        return mine
    _publish(name, mine)
    return min(_collect(name, members).values())


def _next_round(members: tuple[int, ...]) -> str:
    with _lock:
        _rounds[members] += 1
        return f"{hash(members)}/{_rounds[members]}"


def share_failure(mesh: AnyMesh, failure: Exception) -> None:
    """Take this process's turn in `agree`, so that the others raise instead of waiting."""
    if members := processes(mesh):
        _publish(_next_round(members), {"failure": f"{type(failure).__name__}: {failure}"})


def agree(mesh: AnyMesh, describe: Callable[[], dict[str, str]]) -> None:
    """Raise on every process, unless all describe the same facts."""
    if not (members := processes(mesh)):
        return
    key, facts = _next_round(members), describe()
    _publish(key, facts)
    for process, theirs in _collect(key, members).items():
        if "failure" in theirs:
            raise ShardingError(f"Process {process} could not plan this call: {theirs['failure']}")
        if fact := next((fact for fact in facts if facts[fact] != theirs.get(fact)), None):
            raise ShardingError(
                f"The processes disagree on the {fact}: process {jax.process_index()} has "
                f"{facts[fact]}, and process {process} has {theirs.get(fact)}. All must pass the "
                "same shapes, options and constants to the same function; pass what differs as a "
                "sharded argument."
            )
