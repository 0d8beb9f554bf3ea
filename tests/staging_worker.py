"""One of four processes that train through a pipeline over gloo. `--cases` lists the stages and
the experts of each model."""

import json
import sys

import shardprop as sp

given = dict(each.removeprefix("--").split("=") for each in sys.argv[1:])
sp.testing.join_loopback_cluster(int(given["port"]), 4, int(given["process-id"]))


def main():
    import jax

    from tests.staged_programs import train

    for stages, experts in json.loads(given["cases"]):
        train(jax.sharding.Mesh(jax.devices(), "x"), stages, expert_count=experts)
    print("matches", flush=True)


main()
