"""One of two processes that call `sp.jit` differently, and print what comes of it."""

import os
import sys

import jax
import numpy as np
from jax import P

import shardprop as sp

port, me = (int(argument.partition("=")[2]) for argument in sys.argv[1:])
sp.testing.join_loopback_cluster(port, 2, me)
mesh, x = jax.sharding.Mesh(np.array(jax.devices()), ("x",)), np.arange(8, dtype="f4").reshape(4, 2)


def attempt(name, fn=lambda x: 2 * x.sum(), x=x, spec=P("x")):  # noqa: B008
    try:
        outcome = sp.jit(lambda x: fn(x), mesh=mesh, in_shardings=spec)(x)
    except sp.ShardingError as failure:
        outcome = failure
    os.write(1, f"{me}: {name}: {outcome}\n".encode())  # in one piece


attempt("same")
attempt("scalar", lambda x: (2 + me) * x.sum())
attempt("array", lambda x: (x * np.full(2, me)).sum())
attempt("shape", x=x[: 2 + 2 * me])
attempt("layout", spec=[P("x"), P(None, "x")][me])
attempt("failure", spec=[P("x"), P("nowhere")][me])
attempt("afterwards")
if me == 0:
    os.environ["SHARDPROP_TIMEOUT"] = "1"
    attempt("absent")
