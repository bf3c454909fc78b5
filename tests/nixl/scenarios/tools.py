"""What the scenarios and the tests share."""

import os
import signal
import socket
import time
from pathlib import Path

import numpy as np

PATIENCE = 30


def library():
    """Which library this process has loaded, from its mappings."""
    import nixl  # noqa: F401

    with open("/proc/self/maps") as maps:
        mapped = maps.read()
    marks = {"nvidia": "/libnixl.so", "farcopy": "/farcopy/_native"}
    return "+".join(name for name, mark in marks.items() if mark in mapped)


def describe(value):
    """Text that tells values apart by type and content, and not by the module that defines them."""
    kind = type(value).__name__
    if kind.endswith("DList"):
        rows = [value[i] for i in range(value.descCount())]
        return f"{kind}({value.getType().name}, {describe(rows)})"
    if isinstance(value, (list, tuple)):
        return f"{kind}({', '.join(map(describe, value))})"
    if isinstance(value, dict):
        return describe(sorted(value.items())).replace("list", kind, 1)
    if hasattr(type(value), "__members__"):
        return f"{kind}.{value.name}"
    if value is None or isinstance(value, (int, float, str, bytes)):
        return repr(value)
    return value.__name__ if isinstance(value, type) else f"a {kind}"


def until(condition, seconds=PATIENCE):
    """Polls for a true value, and gives the last one."""
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(0.0005)
    return value


def finish(agent, handle, message=b""):
    """Posts a transfer and gives its final state."""
    assert agent.transfer(handle, message) in ("DONE", "PROC")
    until(lambda: agent.check_xfer_state(handle) != "PROC")
    return agent.check_xfer_state(handle)


def collect(agent, count):
    """The next `count` notifications, by sender."""
    found = {}

    def enough():
        for sender, messages in agent.get_new_notifs().items():
            found.setdefault(sender, []).extend(messages)
        return sum(map(len, found.values())) >= count

    until(enough)
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def noise(size, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


class Stoppable:
    """Freezes and ends its `process`, which is one of multiprocessing's."""

    def stop(self):
        os.kill(self.process.pid, signal.SIGSTOP)
        threads = Path(f"/proc/{self.process.pid}/task")
        assert until(lambda: all(") T " in file.read_text() for file in threads.glob("*/stat")))

    def resume(self):
        os.kill(self.process.pid, signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.join()


class Side:
    """An agent with one registered array of noise."""

    def __init__(self, name, size=1 << 16, **config):
        from nixl import nixl_agent, nixl_agent_config

        self.name = name
        self.agent = nixl_agent(name, nixl_agent_config(**config))
        self.data = noise(size, sum(name.encode()))
        self.base = self.data.ctypes.data
        self.registered = self.agent.register_memory([(self.base, size, 0, "")], "DRAM")

    def descs(self, *blocks):
        return self.agent.get_xfer_descs([(self.base + at, n, 0) for at, n in blocks], "DRAM")

    def grid(self, length, count):
        rows = np.zeros((count, 3), np.uint64)
        rows[:, 0] = self.base + length * np.arange(count)
        rows[:, 1] = length
        return rows

    def meet(self, other):
        return self.agent.add_remote_agent(other.agent.get_agent_metadata())

    def request(self, operation, other, *blocks, message=b""):
        """A transfer between the same offsets of both arrays."""
        local, remote = self.descs(*blocks), other.descs(*blocks)
        return self.agent.initialize_xfer(operation, local, remote, other.name, message)


def pair(size=1 << 16, **config):
    """An initiator and a target, of which only the first knows the other."""
    near, far = Side("near", size, **config), Side("far", size, **config)
    near.meet(far)
    return near, far
