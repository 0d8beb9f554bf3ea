"""Reading the jaxprs that some operations still hold, such as the body of a `shard_map`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from shardprop import compat


def equations(jaxpr: Any, times: int = 1) -> Iterator[tuple[Any, int]]:
    """A jaxpr's equations at any depth, each with how often its scans repeat it."""
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        yield eqn, times
        for inner in compat.jaxprs_in_params(eqn.params):
            yield from equations(inner, times * eqn.params.get("length", 1))
