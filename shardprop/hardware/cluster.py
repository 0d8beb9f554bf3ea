"""Hardware arranged as a mesh, and what a collective costs on it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jax.sharding import AbstractMesh, Mesh

from shardprop.hardware.backend import Backend, are_cpus, backend_for
from shardprop.hardware.presets import Hardware
from shardprop.sharding.layout import Axes, Sizes


class Send(NamedTuple):
    """One collective. A halo has an `identity`: the operands it reads, and what it sends."""

    kind: str
    axes: Axes
    wire_bytes: float
    identity: Any = None
    times: int = 1

    @staticmethod
    def ring(kind: str, axes: Axes, operand_bytes: float, sizes: Sizes, count: int = 0) -> Send:
        """A collective that each device enters with `operand_bytes`, in groups of `count` if those
        are not the whole of `axes`."""
        count = count or sizes.count(axes)
        passes = {"all_gather": count, "all_reduce": 2}.get(kind, 1)
        return Send(kind, axes, operand_bytes * passes * (count - 1) / count)


# Halos go from neighbour to neighbour, several at once, and make no group wait for its slowest.
# So each is charged this share of a launch: a guess, that the four of a 2-D stencil cost half of
# one.
_HALO_LATENCY = 1 / 8


class Cluster:
    """Hardware arranged as a mesh: it knows which axes cross from one node to another."""

    def __init__(
        self, hardware: Hardware, backend: Backend, sizes: Sizes, nodes: tuple[int, ...]
    ) -> None:
        self.hardware = hardware
        self.backend = backend
        self.sizes = sizes
        self.nodes = nodes  # the node of each device, in the mesh's order
        self._rates: dict[tuple[str, Axes], tuple[float, float]] = {}

    @staticmethod
    def of(mesh: Mesh | AbstractMesh, hardware: Hardware) -> Cluster:
        nodes = _nodes(mesh, hardware)
        numbers = {node: number for number, node in enumerate(dict.fromkeys(nodes))}
        numbered = tuple(numbers[node] for node in nodes)
        return Cluster(hardware, backend_for(mesh, hardware), Sizes(mesh.shape), numbered)

    def seconds(self, send: Send) -> float:
        latency, bandwidth = self.rates(send.kind, send.axes)
        latency *= 1 if send.identity is None else _HALO_LATENCY
        return (latency + send.wire_bytes / bandwidth) * send.times

    def rates(self, kind: str, axes: Axes) -> tuple[float, float]:
        """The latency and the bandwidth of a collective over `axes`."""
        if (kind, axes) not in self._rates:
            self._rates[kind, axes] = self._measure(kind, axes)
        return self._rates[kind, axes]

    def _measure(self, kind: str, axes: Axes) -> tuple[float, float]:
        machine = self.hardware
        grid = np.reshape(self.nodes, tuple(self.sizes.values()))
        group = grid[tuple(slice(None) if axis in axes else 0 for axis in self.sizes)].ravel()
        near = int((group == group[0]).sum())
        bandwidth = machine.link_bandwidth
        if machine.torus_dims and kind != "permute":  # rings run both ways, in each dimension
            bandwidth *= 2 * min(machine.torus_dims, max(1, (near.bit_length() - 1) // 2))
        if near < group.size:
            # A ring leaves a node on every member's card at once, so it is hierarchical already.
            cards = {"permute": 1, "all_to_all": (group.size - 1) / (group.size - near)}
            bandwidth = min(bandwidth, machine.network_bandwidth * cards.get(kind, near))
        hops = 1 if kind == "permute" else group.size ** (1 / max(machine.torus_dims, 1))
        return machine.latency + machine.hop_latency * hops, bandwidth * machine.efficiency


def _nodes(mesh: Mesh | AbstractMesh, hardware: Hardware) -> list[Any]:
    per_node = hardware.devices_per_node
    if isinstance(mesh, AbstractMesh):
        return [position // (per_node or mesh.size) for position in range(mesh.size)]
    devices = list(mesh.devices.flat)
    if are_cpus(mesh) and mesh.is_multi_process:
        return [device.process_index for device in devices]
    slices = [getattr(device, "slice_index", 0) for device in devices]
    if per_node is None or len(set(slices)) > 1:
        return slices
    return [device.id // per_node for device in devices]
