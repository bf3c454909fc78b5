"""One trainer and eight receivers, each behind a link of 500 Mbit/s to one bridge."""

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from farcopy.weights import Publisher, Subscriber
from workers import Row, Worker, call, start

RECEIVERS = 8
DIRECTORY = "192.0.2.1:7000"
CLONE_NEWNET = 0x40000000
SHAPING = "root tbf rate 500mbit burst 128kb latency 20ms"


def run(commands: str) -> None:
    subprocess.run(["sh", "-ec", commands], check=True)


class Host:
    def __init__(self, number: int) -> None:
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        self.number = number

    def set_up(self, folder: str, megabytes: int) -> None:
        run(f"""ip address add 192.0.2.{self.number + 1}/24 dev eth0; ip link set eth0 up
            ip link set lo up; tc qdisc add dev eth0 {SHAPING}""")
        # With a runtime directory of its own, it reaches the others through its link alone.
        os.environ.update(FARCOPY_INTERFACES="eth0", FARCOPY_RUNTIME_DIR=f"{folder}/{self.number}")
        self.weights = np.zeros((megabytes, 512, 512), np.int32)
        tensors = {f"layer{i}": each for i, each in enumerate(self.weights)}
        if self.number:
            self.subscriber = Subscriber(DIRECTORY, tensors, paths="tcp")
        else:
            self.publisher = Publisher(DIRECTORY, tensors, paths="tcp")

    def _weights_of(self, version: int) -> np.ndarray:
        return np.arange(version, version + self.weights.size, dtype=np.int32)

    def publish(self, version: int) -> None:
        self.publisher.retract()
        self.weights.reshape(-1)[:] = self._weights_of(version)
        self.publisher.publish(version)

    def pull(self, version: int) -> None:
        self.subscriber.pull(version - 1, timeout=120)

    def holds(self, version: int) -> bool:
        return bool((self.weights.reshape(-1) == self._weights_of(version)).all())


def plug_in(hosts: list[Worker]) -> None:
    run("ip link add switch type bridge; ip link set switch up")
    for number, host in enumerate(hosts):
        run(f"""ip link add port{number} type veth peer name eth0 netns {host.process.pid}
            ip link set port{number} master switch up; tc qdisc add dev port{number} {SHAPING}""")


def sent_by_trainer() -> int:
    return int(Path("/sys/class/net/port0/statistics/rx_bytes").read_text())


def measure(quick: bool) -> Iterator[Row]:
    times: dict[int, list[float]] = {1: [], RECEIVERS: []}
    sent: dict[int, list[int]] = {1: [], RECEIVERS: []}
    verified = True
    with tempfile.TemporaryDirectory() as folder, start(Host, 1 + RECEIVERS) as hosts:
        plug_in(hosts)
        call(hosts, "set_up", folder, 4 if quick else 128)
        for version, count in enumerate([RECEIVERS, 1] * (1 if quick else 3), 1):
            receivers = hosts[1 : 1 + count]
            call(hosts[:1], "publish", version)
            before, began = sent_by_trainer(), time.perf_counter()
            call(receivers, "pull", version)
            times[count].append(time.perf_counter() - began)
            sent[count].append(sent_by_trainer() - before)
            verified &= all(call(receivers, "holds", version))
    for case, unit, figures in (("time", "s", times), ("bytes from the trainer", "bytes", sent)):
        many, one = (statistics.median(figures[count]) for count in (RECEIVERS, 1))
        yield Row(f"8 receivers at 500 Mbit/s, {case}", many, unit, "1 receiver", one, verified)
