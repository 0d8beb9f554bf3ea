"""What a jaxpr computes, as plain data: without addresses, source lines or the order of sets."""

from __future__ import annotations

import dataclasses
import enum
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from shardprop import compat


def short_hash(data: object) -> str:
    return hashlib.sha256(repr(data).encode()).hexdigest()[:32]


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    """Attributes:
    contents: whether the contents of constant arrays count. Scalars always do.
    layouts: whether it counts which layouts are asked for. A `shard_map`'s specs always do,
        because they decide what its body computes.
    callbacks: whether a callback's code counts, which is comparable only within a process.
    """

    contents: bool = True
    layouts: bool = True
    callbacks: bool = False

    def of(self, thing: Any) -> object:
        """Of a jaxpr, or of any parameter of an equation."""
        if isinstance(thing, enum.Enum | np.dtype | np.generic | PartitionSpec):
            return str(thing)
        if isinstance(thing, int | float | complex | str | None):
            return thing
        if isinstance(thing, (compat.Jaxpr, compat.ClosedJaxpr)):
            return self._jaxpr(thing)
        if isinstance(thing, np.ndarray | jax.Array):
            return self.array(thing)
        if compat.is_array_attribute(thing):
            return self.array(thing.val)
        if isinstance(thing, Mapping):
            return [
                (key, self.of(thing[key])) for key in sorted(thing, key=str) if self._counts(key)
            ]
        if isinstance(thing, tuple | list) and not isinstance(thing, compat.DebugInfo):
            return [*map(self.of, thing)]
        if isinstance(thing, frozenset):
            return sorted(map(str, thing))
        if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
            # Such as a kernel's grid. Its text is names and source lines.
            fields = (getattr(thing, field.name, None) for field in dataclasses.fields(thing))
            return [self.of(field) for field in fields if not isinstance(field, str)]
        if isinstance(thing, compat.Primitive):
            return thing.name
        if self.callbacks and hasattr(thing, "__name__"):
            return repr(getattr(thing, "__code__", thing.__name__))
        return type(thing).__name__

    def array(self, x: Any) -> object:
        if isinstance(x, (jax.Ref, compat.Tracer)) or not (self.contents or np.ndim(x) == 0):
            return None
        if isinstance(x, jax.Array):
            if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
                x = jax.random.key_data(x)
            if not (x.is_fully_addressable or x.is_fully_replicated):
                return None  # one array that the hosts share
        return hashlib.sha256(np.asarray(x).tobytes()).hexdigest()

    def _counts(self, param: object) -> bool:
        return self.layouts or not ("sharding" in str(param) or param in ("mesh", "ctx_mesh"))

    def _jaxpr(self, closed: Any) -> str:
        jaxpr, consts = compat.open_jaxpr(closed)
        numbers: dict[Any, int] = {}

        def define(var: Any) -> object:
            numbers[var] = len(numbers)
            return getattr(var.aval, "shape", None), str(getattr(var.aval, "dtype", None))

        def name(atom: Any) -> object:
            return self.array(atom.val) if isinstance(atom, compat.Literal) else numbers[atom]

        lines: list[object] = [*map(self.array, consts), *map(define, jaxpr.constvars)]
        lines += map(define, jaxpr.invars)
        aliases: dict[Any, Any] = {}
        for eqn in jaxpr.eqns:
            operands = [self._source(atom, aliases) for atom in eqn.invars]
            if not self.layouts and _only_retypes(eqn):
                aliases[eqn.outvars[0]] = operands[0]
                continue
            line = eqn.primitive.name, self.of(eqn.params), compat.is_partitionable(eqn)
            lines.append((*line, [*map(name, operands)], [*map(define, eqn.outvars)]))
        return short_hash([*lines, *(name(self._source(a, aliases)) for a in jaxpr.outvars)])

    @staticmethod
    def _source(atom: Any, aliases: Mapping[Any, Any]) -> Any:
        return atom if isinstance(atom, compat.Literal) else aliases.get(atom, atom)


def _only_retypes(eqn: Any) -> bool:
    """Under Explicit axes, whether JAX emits one of these depends on its operand's layout."""
    name = eqn.primitive.name
    return name == "reshard" or (name == "reduce_sum" and not eqn.params["axes"])
