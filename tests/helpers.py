import dataclasses
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import shardprop as sp
from shardprop.testing import assert_matches

# Tests use small arrays, which real costs would rightly leave replicated.
SHARDS_EAGERLY = dataclasses.replace(
    sp.Hardware.preset("cpu"), flops=1e7, memory_bandwidth=1e7, latency=1e-9
)


def draw(*shape, dtype="float32", seed=0, low=-4, high=5):
    """Seeded values: normal floats, or integers in a range."""
    rng = np.random.default_rng([seed, zlib.crc32(repr(shape).encode())])
    if dtype == "bool":
        return rng.random(shape) < 0.5
    if not jnp.issubdtype(dtype, np.inexact):
        return np.asarray(rng.integers(low, high, shape)).astype(dtype)
    values = rng.normal(size=shape) + (1j * rng.normal(size=shape) if "complex" in dtype else 0)
    return np.asarray(values).astype(jnp.dtype(dtype))


def struct(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def run(fn, *args, tolerance=None, **options):
    """Check `sp.jit(fn)` against one device, and its predicted traffic against XLA's."""
    planned = sp.jit(fn, **options)
    plan, compiled = planned.plan(*args), sp.audit(planned.lower(*args).compile())
    want = jax.jit(fn)(*args)
    assert_matches(planned(*args), want, tolerance)
    assert not plan.unruled
    assert abs(plan.wire_bytes - compiled.wire_bytes) <= 0.05 * compiled.wire_bytes + 64
    return plan


def kinds(plan):
    return sorted(each.kind for each in plan.collectives)
