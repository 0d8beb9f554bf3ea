"""How each of XLA's back ends behaves, where that changes a plan or the code for it.

Code outside this folder never compares a platform's name: it asks a `Backend` about the behaviour.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from shardprop.hardware.devices import are_cpus, platform_of

if TYPE_CHECKING:
    from shardprop.hardware.rates import Hardware


@dataclass(frozen=True)
class Backend:
    """The defaults are an accelerator's.

    Attributes:
        platform: JAX's name for what the program is lowered for.
        aliases: other names under which `lax.platform_dependent` may list it.
        memory_share: of a device's memory, what JAX takes unless it is told otherwise.
        widest_float: the bits of the widest float that it computes in at a usable speed.
        high_passes: of a `float32` product at `Precision.HIGH`, where the default takes one.
        arithmetic: the time of a fused operation, as a share of that of storing its result.
            Both figures are guesses, which bring the model near measured and simulated steps.
        only_rings: each of its collectives goes from device to device round the whole group.
        overlaps: its collectives run beside its kernels.
        takes_gpu_options: its compiler reads the options whose names begin with `xla_gpu`.
        combines_collectives: it merges independent collectives into one launch by itself.
        delays_reductions: it puts reduce-scatters off, and holds their operands meanwhile.
        expands_ragged_dots: it multiplies a masked copy of the rows for each group.
        sorts_out_of_place: a sort needs second buffers for its operands and its results.
        block_transposes: the passes over memory that a gather along several dimensions ends in.
        prefers_matrices: its products are fastest with one free dimension on each side, and its
            convolutions with the features last.
        reduces_narrow_floats_wide: it adds `is_narrow_float` types at twice their width.
        alters_narrow_floats: it converts them even to move them, so they must go as integers.
        drops_barriers: it orders, or even merges, operations as if there were none between them.
    """

    platform: str
    aliases: tuple[str, ...] = ()
    memory_share: float = 1.0
    widest_float: int = 64
    high_passes: int = 1
    arithmetic: float = 0.02
    only_rings: bool = False
    overlaps: bool = True
    takes_gpu_options: bool = False
    combines_collectives: bool = True
    delays_reductions: bool = True
    expands_ragged_dots: bool = True
    sorts_out_of_place: bool = False
    block_transposes: int = 2
    prefers_matrices: bool = False
    reduces_narrow_floats_wide: bool = False
    alters_narrow_floats: bool = False
    drops_barriers: bool = False


CPU = Backend(
    "cpu",
    arithmetic=0.1,
    only_rings=True,
    overlaps=False,
    combines_collectives=False,
    delays_reductions=False,
    block_transposes=1,
    prefers_matrices=True,
    reduces_narrow_floats_wide=True,
    alters_narrow_floats=True,
    drops_barriers=True,
)
_CUDA = Backend(
    "cuda", aliases=("gpu",), memory_share=0.75, sorts_out_of_place=True, takes_gpu_options=True
)
_ROCM = replace(_CUDA, platform="rocm")
# Its float64 is only emulated.
_TPU = Backend("tpu", widest_float=32, high_passes=3, expands_ragged_dots=False)
_BACKENDS = {"cpu": CPU, "cuda": _CUDA, "gpu": _CUDA, "rocm": _ROCM, "tpu": _TPU}


def backend_for(mesh: Mesh | AbstractMesh, hardware: Hardware) -> Backend:
    """That of the mesh's accelerators, or if it has none, that of `hardware`.

    CPU devices with `hardware="h100"` thus rehearse the H100's program. It is lowered for them,
    and keeps what they need to compute it rightly.
    """
    described = _named(hardware.platform)
    if isinstance(mesh, AbstractMesh):
        return described
    if are_cpus(mesh):
        return replace(
            described,
            platform="cpu",
            aliases=(),
            alters_narrow_floats=True,
            drops_barriers=True,
            takes_gpu_options=False,
        )
    return _named(platform_of(mesh.devices.flat[0]))


def _named(platform: str) -> Backend:
    return _BACKENDS.get(platform, Backend(platform))


def is_narrow_float(dtype: Any) -> bool:
    """The floats that CPUs have no type for: `bfloat16`, and those of 8 bits or fewer."""
    return jnp.issubdtype(dtype, np.floating) and dtype.itemsize <= 2 and dtype != np.float16
