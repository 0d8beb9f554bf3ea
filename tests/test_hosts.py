"""Several processes on loopback."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT, python

SCRIPT = "examples/train_multihost.py"


def losses(output):
    return {
        int(step): float(loss) for step, loss in re.findall(r"^step (\d+) loss (\S+)", output, re.M)
    }


@pytest.fixture(scope="module")
def one_device():
    return losses(python(SCRIPT, "--steps=12"))


def test_four_processes_have_the_losses_of_one_device(one_device):
    assert losses(python(SCRIPT, "--steps=12", "--local-processes=4")) == pytest.approx(
        one_device, rel=1e-4
    )


def test_a_killed_worker_ends_the_run_and_a_restart_resumes(one_device, tmp_path):
    options = ["--local-processes=2", "--local-devices=2", f"--checkpoints={tmp_path}", "--every=4"]
    command, env = (
        [sys.executable, SCRIPT, *options, "--steps=100000"],
        os.environ | {"PYTHONPATH": str(ROOT)},
    )
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as run:
        try:
            output = run.stdout.readline()
            victim = int(output.split()[-1])
            while 4 not in losses(output):
                output += (line := run.stdout.readline())
                assert line, output
            os.kill(victim, signal.SIGKILL)
            start = time.monotonic()
            output += run.stdout.read()
        finally:
            run.send_signal(signal.SIGINT)
    survivor, _ = map(int, re.search("exit codes (.*)", output)[1].split())
    assert survivor not in (0, -signal.SIGKILL) and time.monotonic() - start < 60

    before, after = losses(output), losses(python(SCRIPT, *options, "--steps=12"))
    assert min(after) in (4, 8)
    assert before | after == pytest.approx(one_device, rel=1e-4)


def test_processes_that_disagree_all_raise():
    code = """
        from examples.loopback import launch

        raise SystemExit(launch(["-m", "tests.disagreeing_worker"], 2))
    """
    lines = python(code).splitlines()
    for process in 0, 1:
        said = dict(line.split(": ", 2)[1:] for line in lines if line.startswith(f"{process}: "))
        assert said["same"] == said["afterwards"] == "56.0"
        assert (
            "disagree on the program" in said["scalar"]
            and "disagree on the program" in said["array"]
        )
        assert (
            "disagree on the arguments" in said["shape"]
            and "disagree on the plan" in said["layout"]
        )
        assert "'nowhere'" in said["failure"]
        assert process == 1 or "Process 1 did not reach" in said["absent"]
