"""The rates of one device and its links, and the presets that come with the package."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from shardprop.errors import ShardingError


def _is_number(x: Any) -> bool:
    return isinstance(x, Real) and not isinstance(x, bool) and math.isfinite(x)


def _is_count(x: Any) -> bool:
    return _is_number(x) and x >= 0 and x == int(x)


_RATE = (lambda x: _is_number(x) and x > 0), "positive and finite"
_SECONDS = (lambda x: _is_number(x) and x >= 0), "a number of seconds, 0 or more"
_FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "flops": _RATE,
    "memory_bytes": (lambda x: x is None or (_is_number(x) and x > 0), "positive, or None"),
    "memory_bandwidth": _RATE,
    "link_bandwidth": _RATE,
    "network_bandwidth": _RATE,
    "latency": _SECONDS,
    "devices_per_node": (lambda x: x is None or (_is_count(x) and x > 0), "1 or more, or None"),
    "hop_latency": _SECONDS,
    "torus_dims": (_is_count, "a whole number, 0 or more"),
    "efficiency": (lambda x: _is_number(x) and 0 < x <= 1, "over 0 and at most 1"),
    "platform": (lambda x: x in ("cpu", "cuda", "gpu", "rocm", "tpu"), '"cpu", "cuda" or "tpu"'),
    "name": (lambda x: isinstance(x, str), "text"),
}


@dataclass(frozen=True)
class Hardware:
    """One device and its links. Rates are per second, and links are one way.

    Attributes:
        flops: peak rate of dense matrix products.
        memory_bytes: a device's memory, or None for no limit.
        memory_bandwidth: bytes between a device and its memory.
        link_bandwidth: bytes to other devices of its node, per link on a torus.
        network_bandwidth: a device's share of the bytes that leave its node.
        latency: seconds to launch a collective.
        devices_per_node: devices joined by the fast links, or None for all of a slice.
        hop_latency: seconds that each further device of a collective adds.
        torus_dims: the dimensions of a torus, or 0 for a switch.
        efficiency: the share of the peak rates that real programs reach.
        platform: "cpu", "cuda" or "tpu": the back end to plan for, if the mesh has no accelerators.
    """

    flops: float
    memory_bytes: int | None
    memory_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    latency: float = 10e-6
    devices_per_node: int | None = 8
    hop_latency: float = 0.0
    torus_dims: int = 0
    efficiency: float = 0.7
    platform: str = "cuda"
    name: str = "custom"

    def __post_init__(self) -> None:
        for name, (test, wanted) in _FIELDS.items():
            if not test(value := getattr(self, name)):
                raise ShardingError(f"Hardware: {name} must be {wanted}, not {value!r}.")

    @staticmethod
    def preset(name: str) -> Hardware:
        """A preset by name, to use or to adjust with `dataclasses.replace`."""
        if not isinstance(name, str) or name not in PRESETS:
            raise ShardingError(
                f"hardware={name!r} is not a preset. Use one of {list(PRESETS)}, or an sp.Hardware."
            )
        return PRESETS[name]

    def compute_seconds(self, flops: float, memory_traffic: float) -> float:
        """A roofline, except that a tenth of the lesser term counts too, so that ties go to
        less."""
        terms = flops / self.flops, memory_traffic / self.memory_bandwidth
        return (max(terms) + 0.1 * min(terms)) / self.efficiency


# The rates of CPUs were measured, and those of their links rounded: see docs/planning.md.
def _cpu(name: str, link: float, network: float, latency: float, hop: float) -> Hardware:
    rates = 55e9, None, 10e9, link, network  # of each of eight forced devices on two cores
    return Hardware(*rates, latency, None, hop, efficiency=1, platform="cpu", name=name)


def _gpu(name: str, tflops: int, gb: int, memory: int, link: int, network: int) -> Hardware:
    return Hardware(tflops * 1e12, gb * 10**9, memory * 1e9, link * 1e9, network * 1e9, name=name)


def _tpu(name: str, tflops: int, gib: int, memory: int, link: int, torus: int) -> Hardware:
    rates = tflops * 1e12, gib * 2**30, memory * 1e9, link * 1e9, 25e9 / 4  # four chips a host
    return Hardware(*rates, 2e-6, None, 1e-6, torus, platform="tpu", name=name)


# Accelerators: dense bf16 figures from the JAX scaling book and Google Cloud's TPU pages.
PRESETS = {
    preset.name: preset
    for preset in (
        _cpu("cpu", 1e9, 0.5e9, 40e-6, 0),
        _cpu("cpu-gloo", 0.5e9, 0.2e9, 200e-6, 300e-6),
        _gpu("a100", 312, 80, 2000, 300, 25),
        _gpu("h100", 990, 80, 3350, 450, 50),
        _gpu("h200", 990, 141, 4800, 450, 50),
        _gpu("b200", 2250, 192, 8000, 900, 50),
        _tpu("tpu-v4", 275, 32, 1200, 45, 3),
        _tpu("tpu-v5e", 197, 16, 819, 45, 2),
        _tpu("tpu-v5p", 459, 95, 2765, 90, 3),
        _tpu("tpu-v6e", 920, 32, 1640, 90, 2),
    )
}

_KINDS = {  # part of a device's `device_kind`; the first match wins
    "gpu": {"a100": "a100", "h100": "h100", "h200": "h200", "b200": "b200", "": "h100"},
    "tpu": {
        "v4": "tpu-v4",
        "v5 lite": "tpu-v5e",
        "v5e": "tpu-v5e",
        "v5": "tpu-v5p",
        "v6": "tpu-v6e",
        "": "tpu-v5p",
    },
}


def hardware_for(mesh: Mesh | AbstractMesh, given: Hardware | str | None) -> Hardware:
    if given is not None:
        return given if isinstance(given, Hardware) else Hardware.preset(given)
    device = jax.devices()[0] if isinstance(mesh, AbstractMesh) else mesh.devices.flat[0]
    if device.platform == "cpu":
        return PRESETS["cpu-gloo" if isinstance(mesh, Mesh) and mesh.is_multi_process else "cpu"]
    kinds = _KINDS["tpu" if device.platform == "tpu" else "gpu"]
    part = next(part for part in kinds if part in device.device_kind.lower())
    preset = PRESETS[kinds[part]]
    name = preset.name if part else f"{preset.name}, taken for {device.device_kind}"
    return dataclasses.replace(preset, name=name)
