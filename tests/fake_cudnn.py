"""cuDNN's attention kernels in plain JAX, so that CPUs can run the rules around them.

They follow cuDNN's documentation. What that leaves open, such as the statistics of a query past its
sequence's end, is NaN here, so that no rule can rely on it.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir


def _inputs(operands, params):
    """Queries, keys and values as [batch, head, position, width], and the masked scores."""
    q, k, v = (_heads_first(x, params).astype("f4") for x in operands[:3])
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    (bias, query_lengths, key_lengths), mask = operands[3:6], params["mask_type"].name
    scores = q @ k.mT * params["scale"] + (bias if bias.size else 0)
    query, key = jnp.indices(scores.shape)[2:]
    if "CAUSAL" in mask:
        scores = jnp.where(key <= query, scores, -jnp.inf)
    is_real = jnp.ones(scores.shape[:3], bool)
    if "PADDING" in mask:
        scores = jnp.where(key < key_lengths[:, None, None, None], scores, -jnp.inf)
        is_real = query[..., 0] < query_lengths[:, None, None]
    return q, k, v, scores, is_real


def _heads_first(x, params):
    return x.swapaxes(1, 2) if params["layout"] == 0 else x


def _forward(*operands, **params):
    _, _, v, scores, is_real = _inputs(operands, params)
    result = jnp.where(is_real[..., None], jax.nn.softmax(scores) @ v, 0)
    statistics = jnp.where(is_real, jax.nn.logsumexp(scores, -1), jnp.nan)
    result = _heads_first(result, params).astype(operands[0].dtype)
    return [result, statistics] if params["is_training"] else [result]


def _backward(*operands, **params):
    q, k, v, scores, is_real = _inputs(operands, params)
    result, cotangent = (_heads_first(x, params).astype("f4") for x in operands[11:13])
    weights = jnp.where(is_real[..., None], jnp.exp(scores - operands[10][..., None]), 0)
    change = weights * (cotangent @ v.mT - (cotangent * result).sum(-1, keepdims=True))
    found = []
    scale = params["scale"]
    for x, like in zip(
        [change @ k * scale, change.mT @ q * scale, weights.mT @ cotangent], operands
    ):
        heads = _heads_first(like, params).shape[1]
        x = x.reshape(len(x), heads, -1, *x.shape[2:]).sum(2)
        found.append(_heads_first(x, params).astype(like.dtype))
    if params["variadic_args"][1]:
        shared = [dim for dim, size in enumerate(operands[3].shape) if size == 1]
        found.append(change.sum(shared, keepdims=True).astype(operands[3].dtype))
    return found


for _primitive, _kernel in [
    (cudnn._dot_product_attention_fwd_p, _forward),
    (cudnn._dot_product_attention_bwd_p, _backward),
]:
    mlir.register_lowering(_primitive, mlir.lower_fun(_kernel), platform="cpu")


@contextlib.contextmanager
def hopper():
    """JAX asks a GPU for its kind before it traces a kernel."""
    answers = {
        "check_cudnn_version": lambda: 91000,
        "check_compute_capability": lambda _: True,
        "is_cuda_compute_capability_equal": lambda version: version == "9.0",
    }
    with mock.patch.multiple(cudnn, **answers):
        yield
