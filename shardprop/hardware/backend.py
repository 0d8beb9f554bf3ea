"""How each of XLA's back ends behaves, where that changes a plan or the code for it.

Code outside this folder never compares a platform's name: it asks a `Backend` about the behaviour.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from shardprop.hardware.presets import Hardware


@dataclass(frozen=True)
class Backend:
    """The defaults are an accelerator's.

    Attributes:
        platform: JAX's name for what the program is lowered for.
        aliases: other names under which `lax.platform_dependent` may list it.
        memory_share: of a device's memory, what JAX takes unless it is told otherwise.
        widest_float: the bits of the widest float that it computes in at a usable speed.
        float64_slowdown: how many times longer its products take in `float64` than at the peak.
        combines_collectives: it merges independent collectives into one launch by itself.
        delays_reductions: it puts reduce-scatters off, and holds their operands meanwhile.
        expands_ragged_dots: it multiplies a masked copy of the rows for each group.
        sorts_out_of_place: a sort needs second buffers for its operands and its results.
        slow_block_transposes: a gather along several dimensions ends in a slow pass.
        prefers_matrices: its products are fastest with one free dimension on each side.
        reduces_narrow_floats_wide: it adds `is_narrow_float` types at twice their width.
        alters_narrow_floats: it converts them even to move them, so they must go as integers.
    """

    platform: str
    aliases: tuple[str, ...] = ()
    memory_share: float = 1.0
    widest_float: int = 64
    float64_slowdown: float = 15  # an H100's 990 TFLOP/s over its 67; an A100's ratio is 16
    combines_collectives: bool = True
    delays_reductions: bool = True
    expands_ragged_dots: bool = True
    sorts_out_of_place: bool = False
    slow_block_transposes: bool = False
    prefers_matrices: bool = False
    reduces_narrow_floats_wide: bool = False
    alters_narrow_floats: bool = False

    def slowdown(self, dtype: Any) -> float:
        """Of a product in this type, against the peak rate. A complex one is four real ones."""
        if dtype is None or not jnp.issubdtype(dtype, np.inexact):
            return 1
        real = self.float64_slowdown if jnp.finfo(dtype).bits == 64 else 1
        return 4 * real if dtype.kind == "c" else real


CPU = Backend(
    "cpu",
    float64_slowdown=2,  # half as many fit in a vector register
    combines_collectives=False,
    delays_reductions=False,
    slow_block_transposes=True,
    prefers_matrices=True,
    reduces_narrow_floats_wide=True,
    alters_narrow_floats=True,
)
_CUDA = Backend("cuda", aliases=("gpu",), memory_share=0.75, sorts_out_of_place=True)
_TPU = Backend("tpu", widest_float=32, expands_ragged_dots=False)  # float64 is only emulated
_BACKENDS = {"cpu": CPU, "cuda": _CUDA, "gpu": _CUDA, "tpu": _TPU}


def backend_for(mesh: Mesh | AbstractMesh, hardware: Hardware) -> Backend:
    """That of the mesh's accelerators, or if it has none, that of `hardware`.

    CPU devices with `hardware="h100"` thus rehearse the H100's program. It is lowered for them,
    and keeps what they need to compute it rightly.
    """
    described = _named(hardware.platform)
    if isinstance(mesh, AbstractMesh):
        return described
    if are_cpus(mesh):
        return replace(described, platform="cpu", aliases=(), alters_narrow_floats=True)
    return _named(mesh.devices.flat[0].platform)


def are_cpus(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def _named(platform: str) -> Backend:
    return _BACKENDS.get(platform, Backend(platform))


def is_narrow_float(dtype: Any) -> bool:
    """The floats that CPUs have no type for: `bfloat16`, and those of 8 bits or fewer."""
    return jnp.issubdtype(dtype, np.floating) and dtype.itemsize <= 2 and dtype != np.float16
