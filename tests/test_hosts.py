"""Several processes on loopback."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.helpers import ROOT, not_when_brief, python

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


@not_when_brief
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


@pytest.fixture(scope="module")
def outcomes():
    """What each of two processes made of each of `disagreeing_worker`'s calls."""
    code = """
        from shardprop.testing import launch_loopback_cluster

        raise SystemExit(launch_loopback_cluster(["-m", "tests.disagreeing_worker"], 2))
    """
    lines = python(code).splitlines()
    return [
        dict(line.split(": ", 2)[1:] for line in lines if line.startswith(f"{process}: "))
        for process in (0, 1)
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("same", "56.0"),
        ("scalar", "disagree on the program"),
        ("array", "disagree on the program"),
        ("shape", "disagree on the arguments"),
        ("layout", "disagree on the plan"),
        ("failure", "'nowhere'"),
        ("kernel", "disagree on the program"),
        ("kernel's array", "disagree on the program"),
        ("kernel's gradient", "disagree on the program"),
        ("pallas", "disagree on the program"),
        ("donation", "disagree on the donated arguments"),
        ("limit", "disagree on the memory limit"),
        ("options", "disagree on the compiler options"),
        ("compiling", "no room"),
        ("late", "Process 1 did not reach"),
        ("afterwards", "56.0"),
    ],
)
def test_processes_all_go_on_or_all_raise(outcomes, call, message):
    assert message in outcomes[0][call] and message in outcomes[1][call]


def test_a_process_that_never_comes_is_named(outcomes):
    assert "Process 1 did not reach" in outcomes[0]["absent"]


def test_all_plan_again_if_one_compiles_over_the_limit(outcomes):
    before, after = map(int, outcomes[0]["replan"].split())
    assert after < before and outcomes[1]["replan"] == outcomes[0]["replan"]
