"""The options of `sp.jit`, checked once, and the defaults that depend on the mesh."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from shardprop import compat
from shardprop.api import hosts
from shardprop.api.pins import AUTO, named_shardings
from shardprop.api.plan import Plan
from shardprop.economy.trials import Allowed
from shardprop.errors import ShardingError
from shardprop.hardware import devices
from shardprop.hardware.backend import backend_for
from shardprop.hardware.rates import Hardware, as_hardware, hardware_for
from shardprop.sharding.mesh import AnyMesh, check_mesh, find_mesh, whole_mesh
from shardprop.units import parse_bytes


@dataclass
class Options:
    mesh: AnyMesh | None
    in_shardings: Any
    out_shardings: Any
    memory_limit: Any
    hardware: Any
    plan: Any
    remat: bool
    microbatches: Any
    stages: Any
    constraints: str
    for_jax: dict[str, Any]  # passed on to `jax.jit` as they are

    def __post_init__(self) -> None:
        if self.mesh is not None:
            self.mesh = whole_mesh(check_mesh(self.mesh))
        if not isinstance(self.constraints, str) or self.constraints not in ("obey", "ignore"):
            raise ShardingError(f'constraints={self.constraints!r} is neither "obey" nor "ignore".')
        if not isinstance(self.remat, bool | np.bool_):
            raise ShardingError(
                f"remat={self.remat!r} is neither True nor False. For a policy of your own, use "
                "jax.checkpoint in the function."
            )
        for name, count in ("microbatches", self.microbatches), ("stages", self.stages):
            if count is not AUTO and (
                not isinstance(count, Integral) or isinstance(count, bool) or int(count) < 1
            ):
                raise ShardingError(f"{name}={count!r} is neither sp.AUTO nor a positive integer.")
        if not isinstance(options := self.for_jax["compiler_options"], Mapping | None):
            raise ShardingError(
                f"compiler_options={options!r} is not a dict. Give one from XLA's names to values."
            )
        if self.memory_limit is not None:
            self.memory_limit = parse_bytes(self.memory_limit, "memory_limit")
        self.hardware = as_hardware(self.hardware)
        if isinstance(self.plan, str | os.PathLike):
            self.plan = Plan.load(self.plan)
        if not isinstance(self.plan, Plan | None):
            raise ShardingError(
                f"plan={self.plan!r} is not a plan. Give an sp.Plan, or its file's path."
            )

    @property
    def allowed(self) -> Allowed:
        counts = (None if x is AUTO else int(x) for x in (self.microbatches, self.stages))
        return Allowed(bool(self.remat), *counts)

    def mesh_for(self, shardings: Iterable[Any]) -> AnyMesh | None:
        """None if nothing outside the function names one."""
        if self.mesh is not None:
            return self.mesh
        given = named_shardings((self.in_shardings, self.out_shardings))
        return find_mesh([*given, *shardings], compat.is_eager())

    def hardware_for(self, mesh: AnyMesh) -> Hardware:
        return hardware_for(mesh, self.hardware or (self.plan and self.plan.hardware))

    def limit_for(self, mesh: AnyMesh) -> int | None:
        if self.memory_limit is not None:
            return self.memory_limit
        return default_limit(mesh, self.hardware or (self.plan and self.plan.hardware))


def default_limit(mesh: AnyMesh, given: Hardware | None) -> int | None:
    """What live accelerators say that they can give, or else what such hardware would."""
    hardware = hardware_for(mesh, given)
    if not isinstance(mesh, Mesh) or devices.are_cpus(mesh):
        return _usual_share(hardware.memory_bytes, mesh, hardware)
    if devices.is_offline(mesh):
        card = None if given else devices.card_bytes(mesh.devices.flat[0])
        return _usual_share(card or hardware.memory_bytes, mesh, hardware)
    mine = [each for each in mesh.devices.flat if each.process_index == jax.process_index()]
    usable = [devices.usable_bytes(each, hardware.memory_bytes) for each in mine]
    return hosts.least(mesh, "bytes_limit", min(filter(None, usable), default=None))


def _usual_share(memory_bytes: int | None, mesh: AnyMesh, hardware: Hardware) -> int | None:
    """What JAX would take of a device that is not here to be asked."""
    return memory_bytes and int(memory_bytes * backend_for(mesh, hardware).memory_share)
