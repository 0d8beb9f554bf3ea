"""The options of `sp.jit`, checked once, and the defaults that depend on the mesh."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import Mesh

from shardprop import compat
from shardprop.api import hosts
from shardprop.api.pins import named_shardings
from shardprop.api.plan import Plan
from shardprop.errors import ShardingError
from shardprop.hardware.backend import are_cpus, backend_for
from shardprop.hardware.presets import Hardware, hardware_for
from shardprop.sharding.mesh import AnyMesh, check_mesh, find_mesh
from shardprop.units import parse_bytes


@dataclass
class Options:
    mesh: AnyMesh | None
    in_shardings: Any
    out_shardings: Any
    memory_limit: Any
    hardware: Any
    plan: Any
    constraints: str
    for_jax: dict[str, Any]  # passed on to `jax.jit` as they are

    def __post_init__(self) -> None:
        if self.mesh is not None:
            check_mesh(self.mesh)
        if not isinstance(self.constraints, str) or self.constraints not in ("obey", "ignore"):
            raise ShardingError(f'constraints={self.constraints!r} is neither "obey" nor "ignore".')
        if not isinstance(options := self.for_jax["compiler_options"], Mapping | None):
            raise ShardingError(
                f"compiler_options={options!r} is not a dict. Give one from XLA's names to values."
            )
        if self.memory_limit is not None:
            self.memory_limit = parse_bytes(self.memory_limit, "memory_limit")
        if not isinstance(self.hardware, Hardware | None):
            self.hardware = Hardware.preset(self.hardware)
        if isinstance(self.plan, str | os.PathLike):
            self.plan = Plan.load(self.plan)
        if not isinstance(self.plan, Plan | None):
            raise ShardingError(
                f"plan={self.plan!r} is not a plan. Give an sp.Plan, or its file's path."
            )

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
        hardware = self.hardware_for(mesh)
        if isinstance(mesh, Mesh) and (live := _bytes_limits(mesh)):
            return hosts.least(mesh, "bytes_limit", min(live))
        if hardware.memory_bytes is None:
            return None
        return int(hardware.memory_bytes * backend_for(mesh, hardware).memory_share)


def _bytes_limits(mesh: Mesh) -> list[int]:
    """Of this process's accelerators. Devices that are only compiled for have none."""
    if are_cpus(mesh):
        return []
    live = [device for device in jax.local_devices() if device in mesh.devices.flat]
    return [stats["bytes_limit"] for device in live if (stats := device.memory_stats())]
