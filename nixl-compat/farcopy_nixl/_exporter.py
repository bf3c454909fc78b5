"""Serves the metrics of all ranks on a host from one port.

Every process keeps its metrics in a file of a folder that they share. The one that gets the port
serves all the files, and when it exits another takes over.
"""

import atexit
import contextlib
import functools
import os
import stat
import threading
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, start_http_server, write_to_textfile
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ._metrics import Families
from .logging import get_logger

_PERIOD = 1.0
_STALE_AFTER = 60.0  # A file this old is that of a process that has died, or is stopped.


def _make_folder(port: int) -> Path:
    """Containers may share /dev/shm and yet have a network, and so the port, each for itself."""
    network = Path("/proc/self/ns/net").stat().st_ino
    folder = Path(f"/dev/shm/farcopy-nixl-metrics-{os.geteuid()}-{network}-{port}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not a folder of this user")
    return folder


class Exporter(Collector):
    def __init__(self, host: str, port: int, pid: int) -> None:
        self.families = Families()
        self._address = (port, host)
        self._pid = pid
        self._file = _make_folder(port) / f"{uuid.uuid4().hex}.prom"
        self._saving = threading.Lock()
        self._exited = False
        self._serves = False
        self._warned = False
        self._step()
        threading.Thread(target=self._run, name="nixl-metrics", daemon=True).start()
        atexit.register(self._exit)

    def collect(self) -> Iterable[Metric]:
        self._save()
        merged: dict[str, Metric] = {}
        for file in self._file.parent.glob("*.prom"):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - file.stat().st_mtime > _STALE_AFTER:
                    file.unlink()
                for family in text_string_to_metric_families(file.read_text(encoding="utf-8")):
                    if family.name in merged:
                        merged[family.name].samples += family.samples
                    elif not family.name.endswith("_created"):
                        merged[family.name] = family
        return merged.values()

    def _save(self) -> None:
        with self._saving:
            if not self._exited:
                write_to_textfile(str(self._file), self.families.registry)

    def _step(self) -> None:
        try:
            self._save()
            if not self._serves:
                served = CollectorRegistry()
                served.register(self)
                start_http_server(*self._address, registry=served)
                self._serves = True
        except OSError as error:
            # If another rank has left a file, that rank has the port.
            if not self._warned and len(list(self._file.parent.glob("*.prom"))) < 2:
                self._warned = True
                get_logger("telemetry").warning(
                    "no metrics are served on port %d yet: %s", self._address[0], error
                )

    def _run(self) -> None:
        while not self._exited:
            time.sleep(_PERIOD)
            self._step()

    def _exit(self) -> None:
        if os.getpid() == self._pid:
            with self._saving:
                self._exited = True
                self._file.unlink(missing_ok=True)


@functools.cache
def exporter_for(host: str, port: int, pid: int) -> Exporter:
    """A forked child has another `pid`, and so gets an exporter of its own."""
    return Exporter(host, port, pid)
