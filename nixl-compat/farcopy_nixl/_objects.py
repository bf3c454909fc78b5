"""The OBJ backend: its parameters as a bucket, and its registrations as object regions."""

import os
import re
import threading
from collections import Counter
from collections.abc import Mapping

import farcopy

from ._descriptors import nixlRegDList
from ._errors import nixlBackendError, translate

PARAMETERS = (
    "bucket",
    "endpoint_override",
    "scheme",
    "region",
    "access_key",
    "secret_key",
    "session_token",
    "use_virtual_addressing",
    "ca_bundle",
)

_SPARE_SLASHES = re.compile(rb"^/+(?=[^/])|(?<=/)/+")

_Range = tuple[int, int, int]  # the offset, the length and the id


def default_bucket() -> str | None:
    return os.environ.get("AWS_DEFAULT_BUCKET")


def bucket_of(parameters: Mapping[str, str]) -> farcopy.Bucket:
    name = parameters.get("bucket") or default_bucket()
    endpoint = parameters.get("endpoint_override") or os.environ.get("AWS_ENDPOINT_OVERRIDE")
    scheme = parameters.get("scheme") or "https"
    virtual = parameters.get("use_virtual_addressing")
    if not name:
        raise nixlBackendError("OBJ needs the parameter `bucket`, or AWS_DEFAULT_BUCKET")
    if scheme not in ("http", "https"):
        raise nixlBackendError(f"OBJ's scheme is {scheme!r}, not http or https")
    if virtual and virtual not in ("true", "false"):
        raise nixlBackendError(f"OBJ's use_virtual_addressing is {virtual!r}, not true or false")
    if endpoint and "://" not in endpoint:
        endpoint = f"{scheme}://{endpoint}"
    try:
        return farcopy.Bucket(
            name,
            endpoint=endpoint,
            region=parameters.get("region"),
            access_key=parameters.get("access_key"),
            secret_key=parameters.get("secret_key"),
            session_token=parameters.get("session_token"),
            virtual_addressing=virtual == "true" if virtual else None,
            ca_bundle=parameters.get("ca_bundle"),
        )
    except farcopy.Error as error:
        raise translate(error, nixlBackendError) from error


def _rows(descs: nixlRegDList) -> list[tuple[_Range, str]]:
    """An empty key stands for the id in decimal. NVIDIA's plugin drops a slash that leads a key or
    follows another, and vLLM's keys have such slashes."""
    numbers = iter(descs._numbers)
    return [
        (place, _SPARE_SLASHES.sub(b"", text).decode(errors="surrogateescape") or str(place[2]))
        for place, text in zip(zip(numbers, numbers, numbers), descs._texts)
    ]


class Objects:
    """The registered ranges of objects."""

    def __init__(self, agent: farcopy.Agent, bucket: farcopy.Bucket) -> None:
        self._agent = agent
        self._bucket = bucket
        self._regions: dict[_Range, list[tuple[str, farcopy.Region]]] = {}  # oldest first
        # It is not held while deregistering, which may wait for a store to answer a write.
        self._lock = threading.RLock()

    def add(self, descs: nixlRegDList) -> None:
        rows, added = _rows(descs), 0
        try:
            for place, key in rows:
                offset, length, number = place
                region = self._agent.register_object(
                    self._bucket, key, offset=offset, length=length or None, id=number
                )
                with self._lock:
                    self._regions.setdefault(place, []).append((key, region))
                added += 1
        except BaseException:
            self._drop(rows[:added])
            raise

    def remove(self, descs: nixlRegDList) -> bool:
        return self._drop(_rows(descs))

    def _drop(self, rows: list[tuple[_Range, str]]) -> bool:
        """A range names its newest registration under that key, or else under any."""
        wanted, regions = Counter(place for place, _ in rows), []
        with self._lock:
            if any(len(self._regions.get(place, ())) < times for place, times in wanted.items()):
                return False
            for place, key in rows:
                entries = self._regions[place]
                matches = (i for i in reversed(range(len(entries))) if entries[i][0] == key)
                regions.append(entries.pop(next(matches, -1))[1])
                if not entries:
                    del self._regions[place]
        self._agent.deregister(regions)
        return True

    def query(self, descs: nixlRegDList) -> list[dict[str, str] | None]:
        try:
            found = self._agent.query_objects(self._bucket, [key for _, key in _rows(descs)])
        except farcopy.Error as error:
            raise translate(error, nixlBackendError) from error
        return [None if info is None else {} for info in found]
