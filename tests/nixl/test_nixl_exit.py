"""What the interpreter's exit does with transfers that are still running."""

import os
import subprocess
import sys
from types import SimpleNamespace

import farcopy
import pytest
from farcopy_nixl import _requests
from scenarios.tools import PATIENCE, collect, noise

SIZE = 16 << 20

SCRIPT = """
import atexit, contextlib, os, signal, sys, nixl
from farcopy_nixl import _requests
from scenarios.tools import Side, finish
pid, base, size = map(int, sys.argv[1:4])
near = Side("leaving", size)
near.agent.add_remote_agent(bytes.fromhex(sys.argv[4]))
def write(length):
    there = near.agent.get_xfer_descs([(base, length, 0)], "DRAM")
    return near.agent.initialize_xfer("WRITE", near.descs((0, length)), there, "far")
assert finish(near.agent, write(1), b"first") == "DONE"
print(flush=True)
input()
handle = write(size)
with contextlib.suppress(nixl.nixlRemoteDisconnectError):
    near.agent.transfer(handle, b"last")
"""


def notifications(side):
    return collect(side.agent, 1)


def leave(far, hinder, ending=""):
    """Runs a program that ends right after posting a write. `hinder` is called before that post."""
    arguments = map(str, (far.process.pid, far.base, SIZE, far.blob.hex()))
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT + ending, *arguments],
        cwd=os.path.dirname(__file__),
        env={**os.environ, "FARCOPY_LOG": "error"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as program:
        try:
            assert program.stdout.readline() == b"\n"
            assert far.call(notifications) == {"leaving": [b"first"]}  # so all is connected
            hinder()
            _, errors = program.communicate(b"\n", timeout=2 * PATIENCE)
        finally:
            program.kill()
    return program.returncode, errors


def what_came(side):
    return notifications(side), bool((side.data == noise(SIZE, sum(b"leaving"))).all())


def test_a_transfer_that_moves_is_finished(apart, path):
    _, far = apart(SIZE)
    ending = "_requests._EXIT_STALL = 600; atexit.register(os.kill, pid, signal.SIGCONT)"
    assert leave(far, far.stop, ending) == (0, b"")
    assert far.call(what_came) == ({"leaving": [b"last"]}, True)


@pytest.mark.parametrize("hindrance", ["stop", "kill"])
def test_a_stopped_or_dead_peer_is_left_in_silence(apart, path, hindrance, monkeypatch):
    monkeypatch.setenv("FARCOPY_TIMEOUT", "600s")
    _, far = apart(SIZE)
    assert leave(far, getattr(far, hindrance)) == (0, b"")


def deregister(side):
    side.agent.deregister_memory(side.registered)


def test_any_other_failure_that_nobody_saw_is_logged(apart, path):
    _, far = apart(SIZE)
    ending = "_requests._EXIT_STALL = 600; atexit.register(os.kill, pid, signal.SIGCONT)"
    code, errors = leave(far, lambda: (far.call(deregister), far.stop()), ending)
    assert code == 0
    assert errors.count(b"failed, and nobody saw it") == 1


def test_an_exit_by_an_exception_does_not_wait(apart, monkeypatch):
    monkeypatch.setenv("FARCOPY_TIMEOUT", "600s")
    _, far = apart(SIZE)
    code, errors = leave(far, far.stop, "_requests._EXIT_STALL = 600; raise KeyError")
    assert code == 1
    assert errors.endswith(b"KeyError\n")


@pytest.mark.parametrize(
    ("bytes_at", "seconds"),
    [(lambda now: 0, 1), (lambda now: min(now, 5), 6), (lambda now: now % 3, 3.75)],
    ids=["stalled", "moves for 5 s", "posted again and again"],
)
def test_the_wait_ends_a_second_after_the_last_progress(monkeypatch, bytes_at, seconds):
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda _: setattr(clock, "now", clock.now + 0.25)
    monkeypatch.setattr(_requests, "time", clock)

    def running(bytes_at):
        state = farcopy.State.RUNNING
        return SimpleNamespace(
            describe=lambda: SimpleNamespace(state=state, bytes_done=bytes_at(clock.now))
        )

    _requests._await_while_moving([running(lambda now: 0), running(bytes_at)])
    assert clock.now == seconds
