"""No call waits for a peer that is stopped, and no notification is lost to it.

A call that waited would never return here, since the timeout is off and the peer stays stopped.
"""

import os
import subprocess
import sys

import farcopy
import nixl
import numpy as np
import pytest
from scenarios.tools import Side, collect, finish, until

MIB = 1 << 20


@pytest.fixture(autouse=True)
def without_a_timeout(monkeypatch):
    monkeypatch.setenv("FARCOPY_TIMEOUT", "off")


def notifications(side, count):
    return collect(side.agent, count)


def digests(side, count):
    return [(len(message), sum(message[::4099])) for message in collect(side.agent, count)["near"]]


def connected(apart, size=1 << 16):
    near, far = apart(size)
    assert finish(near.agent, near.request("READ", far, (0, size))) == "DONE"
    return near, far


def test_a_read_is_done_before_its_notification_arrives(apart, monkeypatch):
    monkeypatch.setenv("FARCOPY_PATHS", "cma")
    near, far = connected(apart, MIB)
    expected = near.data.copy()
    far.stop()
    near.data[:] = 0
    near.agent.send_notif("far", b"before")
    assert finish(near.agent, near.request("READ", far, (0, MIB), message=b"read")) == "DONE"
    assert np.array_equal(near.data, expected)
    near.agent.send_notif("far", b"after")
    far.resume()
    assert far.call(notifications, 3) == {"near": [b"before", b"read", b"after"]}


def test_polling_releasing_and_removing_do_not_wait(apart, path):
    near, far = connected(apart, MIB)
    agent = near.agent
    far.stop()
    agent.send_notif("far", b"heartbeat")
    blocks = [(at, 256) for at in range(0, MIB, 512)]
    read, other = (near.request("READ", far, *blocks, message=b"never") for _ in range(2))
    writes = [near.request("WRITE", far, (at, 8)) for at in range(8)]
    assert {agent.transfer(handle) for handle in (read, other, *writes)} == {"PROC"}
    assert {agent.check_xfer_state(read) for _ in range(100)} == {"PROC"}
    request = agent.agent._requests[read._handle]
    assert [request.next_wait() for _ in range(4)][2:] == [0, 0]
    agent.release_xfer_handle(read)
    agent.remove_remote_agent("far")
    with pytest.raises(nixl.nixlCancelledError):
        agent.check_xfer_state(other)
    assert until(lambda: not agent.agent._network.agent.describe().peers)
    far.resume()
    assert far.call(notifications, 1) == {"near": [b"heartbeat"]}


def test_past_the_bound_the_call_raises_and_the_rest_arrive(apart, path, monkeypatch):
    monkeypatch.setenv("FARCOPY_NOTIFICATION_MEMORY", "1M")
    near, far = connected(apart)
    far.stop()
    accepted = []
    with pytest.raises(nixl.nixlInvalidParamError, match="FARCOPY_NOTIFICATION_MEMORY"):
        for number in range(1000):
            near.agent.send_notif("far", message := b"%010000d" % number)
            accepted.append(message)
    far.resume()
    assert far.call(notifications, len(accepted)) == {"near": accepted}


def test_the_longest_notification_arrives(apart, path):
    near, far = apart()
    message = np.random.default_rng(1).bytes(64 * MIB)
    assert len(message) == farcopy.MAX_NOTIFICATION
    near.agent.send_notif("far", message)
    assert far.call(digests, 1) == [(len(message), sum(message[::4099]))]


SENDER = """
import os, sys, nixl
agent = nixl.nixl_agent("near")
agent.add_remote_agent(bytes.fromhex(input()))
agent.send_notif("far", b"hello")
input()
for number in range(2000):
    agent.send_notif("far", b"%d" % number)
"""


@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
def test_notifications_outlive_their_sender(apart, path, ending):
    _, far = apart(near=Side("bystander"))
    command = [sys.executable, "-c", SENDER + ending]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, env=environment) as sender:
        print(far.blob.hex(), file=sender.stdin, flush=True)
        assert far.call(notifications, 1) == {"near": [b"hello"]}
        far.stop()
        sender.communicate("\n", timeout=30)
    assert sender.returncode == 0
    far.resume()
    assert far.call(notifications, 2000) == {"near": [b"%d" % number for number in range(2000)]}
