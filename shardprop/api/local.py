"""`sp.local`: declares how a function that we cannot see into runs on shards.

The call is one primitive. Its derivatives and its batched form are again such calls, with
notations that follow from its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shardprop import compat
from shardprop.api.kernel import Kernel
from shardprop.errors import ShardingError
from shardprop.rules.vocabulary import parse_dims

_Dims = tuple[tuple[Any, ...], ...]


def local(
    notation: str, summed: str = "", flops: Callable[..., float] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Run a kernel on local shards of the factors that `notation` names, as in "b s h, h -> b s h".

    It has an entry for each array among the positional arguments and the results. `_` is a
    dimension that must stay unsharded, and `...` any leading ones. So must a factor that a result
    lacks, unless `summed` lists it: then the shards' results are added up. Keyword arguments are
    passed on as they are. Outside `sp.jit`, the function runs as usual.

    `flops` takes the shape of each array's shard. Without it, the function's products count, and
    the cost estimates of its Pallas kernels.
    """
    if not isinstance(notation, str):
        raise ShardingError(
            f'sp.local takes a notation, as in @sp.local("b h -> b h"), not {notation!r}.'
        )

    if not isinstance(summed, str):
        raise ShardingError(f'sp.local: summed={summed!r} is not text. Give names, as in "k l".')
    if not (flops is None or callable(flops)):
        raise ShardingError(
            f"sp.local: flops={flops!r} is not a function. Give one of the shards' shapes, as in "
            "lambda x, w: 2 * x[0] * x[1] * w[1]."
        )

    def decorate(fn: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(fn)
        def call(*args: Any, **kwargs: Any) -> Any:
            leaves, kernel = jax.tree.leaves(args), Kernel(fn, args, kwargs)
            closed = kernel.first
            if any(isinstance(const, compat.Tracer) for const in closed.consts):
                raise ShardingError(
                    f"sp.local({notation!r}): the function closes over a traced value. Pass it as "
                    "a positional argument, with an entry in the notation."
                )
            dims = parse_dims(
                notation, [jnp.shape(x) for x in leaves], [a.shape for a in closed.out_avals]
            )
            results = _bind(kernel, kernel, leaves, dims, summed.split(), flops)
            return jax.tree.unflatten(jax.tree.structure(kernel.results), results)

        return call

    return decorate


def _bind(
    fn: Callable[..., Any],
    kernel: Kernel,
    operands: Sequence[Any],
    dims: Sequence[Any],
    summed: Sequence[Any],
    flops: Callable[..., float] | None = None,
) -> Any:
    """`fn` is the user's `kernel`, or is derived from it. `jaxpr` is `fn` on whole values."""
    notation = {"dims": tuple(map(tuple, dims)), "summed": tuple(summed), "flops": flops}
    jaxpr = kernel.first if fn is kernel else jax.make_jaxpr(fn)(*operands)
    return _local_call().bind(*operands, fn=fn, kernel=kernel, jaxpr=jaxpr, **notation)


def _jvp(
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    fn: Any,
    kernel: Kernel,
    dims: _Dims,
    summed: Any,
    flops: Any,
    **_: Any,
) -> Any:
    results, count = _bind(fn, kernel, primals, dims, summed, flops), len(primals)
    active = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, compat.Zero)]
    floats = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.inexact)]

    def change(*operands: Any) -> list[Any]:
        def varied(*xs: Any) -> list[Any]:
            found = fn(*(dict(enumerate(operands[:count])) | dict(zip(active, xs))).values())
            return [found[i] for i in floats]

        return jax.jvp(varied, [operands[i] for i in active], list(operands[count:]))[1]

    labels = [*dims[:count], *(dims[i] for i in active), *(dims[count + i] for i in floats)]
    changes = dict(
        zip(
            floats,
            _bind(change, kernel, [*primals, *(tangents[i] for i in active)], labels, summed),
        )
    )
    return results, [
        changes.get(i, compat.Zero(jax.typeof(x).to_tangent_aval())) for i, x in enumerate(results)
    ]


def _transpose(
    cotangents: Sequence[Any],
    *operands: Any,
    fn: Any,
    kernel: Kernel,
    dims: _Dims,
    summed: Any,
    **_: Any,
) -> list[Any]:
    linear = [i for i, x in enumerate(operands) if compat.is_undefined_primal(x)]
    known = [i for i in range(len(operands)) if i not in linear]
    labels = [*(dims[i] for i in known), *dims[len(operands) :]]
    # Factors that were kept unsharded stay so. An operand that lacks one of the others is shared by
    # its shards, so its cotangent is their sum.
    results = dims[len(operands) :]
    sound = {
        n for each in dims for n in each if n in summed or all(n in result for result in results)
    }

    def transposed(*xs: Any) -> Any:
        extents = {
            name: size for names, x in zip(labels, xs) for name, size in zip(names, x.shape) if name
        }
        avals = [operands[i].aval for i in linear]
        shapes = [
            [extents.get(name, size) for name, size in zip(dims[i], a.shape)]
            for i, a in zip(linear, avals)
        ]

        def applied(*ys: Any) -> Any:
            merged = dict(zip(known, xs)) | dict(zip(linear, ys))
            return fn(*(merged[i] for i in range(len(operands))))

        structs = [jax.ShapeDtypeStruct(shape, aval.dtype) for shape, aval in zip(shapes, avals)]
        return list(jax.linear_transpose(applied, *structs)(list(xs[len(known) :])))

    inputs = [*(operands[i] for i in known), *map(compat.instantiate_zeros, cotangents)]
    kept = [
        [name if name in sound else None for name in each]
        for each in [*labels, *(dims[i] for i in linear)]
    ]
    found = dict(zip(linear, _bind(transposed, kernel, inputs, kept, sorted(filter(None, sound)))))
    return [found.get(i) for i in range(len(operands))]


def _batch(
    axis: Any,
    operands: Sequence[Any],
    at: Sequence[Any],
    *,
    fn: Any,
    kernel: Kernel,
    dims: _Dims,
    summed: Any,
    flops: Any,
    **_: Any,
) -> Any:
    places = [*at, *[0] * (len(dims) - len(at))]
    if all(place is None for place in at):
        return _bind(fn, kernel, operands, dims, summed, flops), [None] * (len(dims) - len(at))
    name = f"mapped {len({each for names in dims for each in names})}"
    labels = [
        names if p is None else (*names[:p], name, *names[p:]) for names, p in zip(dims, places)
    ]

    def mapped_flops(*shapes: Any) -> float:
        count = next(shape[p] for shape, p in zip(shapes, at) if p is not None)
        rows = [shape if p is None else shape[:p] + shape[p + 1 :] for shape, p in zip(shapes, at)]
        return count * flops(*rows)

    mapped = jax.vmap(fn, tuple(at))
    return _bind(mapped, kernel, operands, labels, summed, flops and mapped_flops), places[
        len(at) :
    ]


@functools.cache
def _local_call() -> Any:
    """Made on first use, so that nothing else depends on the JAX names that it needs."""
    return compat.call_primitive(
        "local_call", lower=compat.apply_jaxpr, jvp=_jvp, transpose=_transpose, batch=_batch
    )
