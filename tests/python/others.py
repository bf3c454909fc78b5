"""Other processes, for the tests. Run as a program, this is the far end of `Other`."""

import contextlib
import os
import pickle
import re
import select
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path
from unittest import mock

import farcopy
import numpy as np

ROOT = Path(__file__).parents[2]
PATIENCE = 60  # seconds; only a failing test waits this long


def pattern(length, seed=0):
    """Bytes that are never zero, so that untouched memory shows."""
    return np.random.default_rng(seed).integers(1, 256, length, dtype=np.uint8)


def wait_until(condition):
    end = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.002)


def run_program(*command, timeout=PATIENCE):
    """Gives the output of a program, which must exit with 0."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def guide_programs(gpu):
    """The programs in the guide that do or do not need a GPU."""
    text = (ROOT / "docs/python-guide.md").read_text()
    programs = re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
    chosen = [source for source in programs if ('"cuda"' in source) == gpu]
    assert chosen
    return chosen


def run_script(source):
    """Runs Python code in a fresh interpreter. It must exit with 0 and leave stderr empty."""
    done = subprocess.run(
        [sys.executable, "-X", "dev", "-c", textwrap.dedent(source)],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env=os.environ | {"FARCOPY_LOG": "error"},
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


class Other:
    """A process with an `agent` called "other", which runs the code that it is given."""

    def __init__(self, environment=None, **options):
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | (environment or {}),
        )
        self("agent = farcopy.Agent('other', **options)", options=options)

    def __call__(self, source, **variables):
        """Evaluates an expression, or runs statements, and raises what they raise."""
        self.begin(source, **variables)
        return self.finish()

    def begin(self, source, **variables):
        pickle.dump((textwrap.dedent(source), variables), self.process.stdin)
        self.process.stdin.flush()

    def finish(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "it does not answer"
        failed, value = pickle.load(self.process.stdout)
        if failed:
            raise value
        return value

    def share(self, agent, length, seed=0, mapped=False, **options):
        """Registers `memory` there, filled with a pattern. Gives the peer and the new region."""
        self(
            """
            memory = np.frombuffer(farcopy.allocate(n) if mapped else bytearray(n), np.uint8)
            memory[:] = pattern(n, seed)
            region = agent.register(memory, **options)
            """,
            n=length,
            seed=seed,
            mapped=mapped,
            options=options,
        )
        return agent.add_peer(self("agent.metadata()")), self("region.describe()")

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        tasks = Path(f"/proc/{self.process.pid}/task")
        wait_until(lambda: all(") T " in (task / "stat").read_text() for task in tasks.iterdir()))

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        killed = self.process.returncode is not None
        self.resume()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        try:
            assert self.process.wait(PATIENCE) == 0 or killed
        finally:
            self.kill()
            self.process.stdout.close()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def pair_with(other, agent, **options):
    """Makes a group in which `agent` has rank 0. The other process has it as `group`."""
    place = f"127.0.0.1:{free_port()}"
    other("import os; os.environ.update(FARCOPY_RANK='1', FARCOPY_SIZE='2')")
    other.begin("group = agent.join_group(place, token='pair', timeout=60)", place=place)
    with mock.patch.dict(os.environ, FARCOPY_RANK="0", FARCOPY_SIZE="2"):
        group = agent.join_group(place, token="pair", **options)
    other.finish()
    return group


@contextlib.contextmanager
def ctrl_c():
    """Sends SIGINT to the main thread shortly, and expects the block to end by it, and soon."""
    timer = threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & ignores it
    began = time.monotonic()
    try:
        timer.start()
        yield
    except KeyboardInterrupt:
        assert time.monotonic() - began < 20  # and so not by a timeout of 30 s
    else:
        raise AssertionError("the block ended by itself")
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGINT, before)


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    names = {"farcopy": farcopy, "np": np, "pattern": pattern}
    while sys.stdin.buffer.peek(1):
        source, variables = pickle.load(sys.stdin.buffer)
        names.update(variables)
        try:
            try:
                code = compile(source, "<other>", "eval")
            except SyntaxError:
                code = compile(source, "<other>", "exec")
            answer = pickle.dumps((False, eval(code, names)))
        except Exception as error:
            answer = pickle.dumps((True, error))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    serve()
