"""NIXL's metrics, under its names. A write is tx, a read is rx, and times are microseconds."""

import os
import socket

import farcopy
from prometheus_client import CollectorRegistry, Counter, Histogram

from ._descriptors import nixlRegDList
from ._requests import Request

_LABELS = ("hostname", "agent_name", "pid")
_BUCKETS = [step * 10**power for power in range(1, 7) for step in (1, 2.5, 5)] + [10**7]
_COUNTERS = {
    "tx_bytes": "Bytes written.",
    "rx_bytes": "Bytes read.",
    "tx_requests_num": "Writes that were done.",
    "rx_requests_num": "Reads that were done.",
    "memory_registered": "Bytes registered.",
    "memory_deregistered": "Bytes deregistered.",
    "xfer_time": "Microseconds from posts to their ends.",
    "xfer_post_time": "Microseconds in posts.",
}


class Families:
    """The metrics of all agents in this process. They stay out of the program's own registry."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.counters = {
            name: Counter(f"agent_{name}", text, _LABELS, registry=self.registry)
            for name, text in _COUNTERS.items()
        }
        self.histograms = {
            name: Histogram(
                f"agent_{name}_us",
                _COUNTERS[name],
                _LABELS,
                buckets=_BUCKETS,
                registry=self.registry,
            )
            for name in ("xfer_time", "xfer_post_time")
        }
        self.errors = Counter(
            "agent_errors", "Transfers that failed.", (*_LABELS, "status"), registry=self.registry
        )


class AgentMetrics:
    def __init__(self, families: Families, agent: str) -> None:
        # A name may hold bytes that are no UTF-8, which the format cannot carry.
        name = agent.encode(errors="surrogateescape").decode(errors="backslashreplace")
        self._labels = labels = (socket.gethostname(), name, str(os.getpid()))
        self._counters = {key: each.labels(*labels) for key, each in families.counters.items()}
        self._histograms = {key: each.labels(*labels) for key, each in families.histograms.items()}
        self._errors = families.errors

    def count_memory(self, change: str, descs: nixlRegDList) -> None:
        self._counters[f"memory_{change}"].inc(float(descs._rows()[:, 1].sum(dtype=float)))

    def count_transfer(self, request: Request) -> None:
        info = request.transfer.describe()
        way = "rx" if request.operation is farcopy.READ else "tx"
        self._counters[f"{way}_bytes"].inc(info.bytes)
        self._counters[f"{way}_requests_num"].inc()
        for name, seconds in (
            ("xfer_time", info.transfer_time),
            ("xfer_post_time", info.post_time),
        ):
            self._counters[name].inc(seconds * 1e6)
            self._histograms[name].observe(seconds * 1e6)

    def count_error(self, error: Exception) -> None:
        status = getattr(error, "code", "").removeprefix("NIXL_ERR_").lower()
        self._errors.labels(*self._labels, status).inc()
