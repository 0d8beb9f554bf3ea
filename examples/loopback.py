"""Starts copies of a script as the processes of a cluster on this machine."""

import os
import socket
import subprocess
import sys
import time

_GRACE_SECONDS = 90  # after one fails, the others notice and exit by themselves well within this


def launch(arguments: list[str], processes: int) -> int:
    """Run `python *arguments --port=P --process-id=I` for each I. Returns 1 if any fails."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    command = [sys.executable, *arguments, f"--port={port}"]
    workers = [subprocess.Popen([*command, f"--process-id={i}"], env=env) for i in range(processes)]
    print("workers", *(worker.pid for worker in workers), flush=True)
    try:
        deadline = float("inf")
        while None in (codes := [each.poll() for each in workers]) and time.monotonic() < deadline:
            if any(codes):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    print("exit codes", *codes, flush=True)
    return int(any(code != 0 for code in codes))
