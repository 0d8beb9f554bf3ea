"""Several CPU processes on one machine."""

from __future__ import annotations

import jax

from shardprop import compat
from shardprop.sharding.mesh import force_cpu_devices


def join_loopback_cluster(port: int, processes: int, process_id: int, devices: int = 1) -> None:
    """Start `jax.distributed` among CPU processes of this machine, over gloo, on 127.0.0.1 alone.

    Call it in each process before JAX computes anything. `devices` is each one's count.
    """
    jax.config.update("jax_platforms", "cpu")
    force_cpu_devices(devices)
    compat.bind_gloo_to_loopback()
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        coordinator_address=address,
        coordinator_bind_address=address,
        num_processes=processes,
        process_id=process_id,
        cluster_detection_method="deactivate",
        initialization_timeout=60,
        heartbeat_timeout_seconds=20,
        shutdown_timeout_seconds=20,
    )
