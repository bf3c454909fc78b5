"""Model weights: ranks publish the shards that they hold, and a subscriber pulls any slicing."""

import contextlib
import operator
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from . import _native
from ._errors import BusyError, ClosedError, ForkedError, InvalidError
from ._options import sort_arguments
from ._shards import Shard, Tensors

__all__ = ["Publisher", "Shard", "Subscriber", "SubscriberInfo", "TensorInfo", "list_tensors"]

_RELAY = {None: 0, True: 1, False: 2}  # far_relay


class SubscriberInfo(NamedTuple):
    version: int | None
    """What the tensors hold, or None unless they were last filled by a pull that succeeded."""
    changed: bool
    """Whether the last pull or load may have written to the tensors."""
    bytes: int
    bytes_from_origin: int
    """That the last pull or load read from the publishers or the checkpoint."""
    bytes_from_relays: int
    plans: int
    plan_time: float


class TensorInfo(NamedTuple):
    type: str
    """As NumPy and PyTorch name it, such as "bfloat16"."""
    shape: tuple[int, ...]


def _agent_options(options: dict[str, Any]) -> list[tuple[bytes, bytes]]:
    return sort_arguments(_native.options(), (None,), options)[1]


class Publisher:
    """One rank's shards of a model. Rank 0 listens at `address`, which is "host:port".

    A tensor is an array that holds all of it, a DTensor, a Shard or a list of Shards. Further
    keywords are the options of Agent.
    """

    def __init__(
        self,
        address: str,
        tensors: Mapping[str, Any],
        rank: int = 0,
        size: int = 1,
        *,
        token: str | None = None,
        **options: Any,
    ) -> None:
        self._tensors = Tensors(tensors)
        self._native = _native._Publisher(
            address, self._tensors.rows, _agent_options(options), token, rank, size
        )
        self.address = f"{address.rpartition(':')[0]}:{self._native.port}"
        """The directory's, with the port that was taken if 0 was asked for."""

    def publish(self, version: int, *, stream: object = None) -> None:
        """Opens the tensors to subscribers. They must not change until `retract` has returned.

        It waits for the current CUDA stream, and for no other process. Versions must increase, and
        one exists when all ranks have published it.
        """
        self._tensors.check_in_place()
        self._native.publish(version, stream)

    def retract(self, timeout: float | None = 30) -> None:
        """Returns when nobody reads the tensors, so that they may change.

        Pulls that have begun get `timeout` to finish, or 3 s if they are stopped. Then they fail.
        """
        self._native.retract(timeout)

    def close(self) -> None:
        """Retracts, and stops."""
        try:
            with contextlib.suppress(ClosedError, ForkedError):
                self.retract()
        finally:
            self.release()

    def release(self) -> None:
        """Stops at once."""
        self._native.release()
        self._tensors = Tensors({})

    def __enter__(self) -> "Publisher":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.close() if kind is None else self.release()


class Subscriber:
    """The boxes that one process wants, and the views that take them.

    `source` is the publishers' "host:port", which need not exist yet, or the path of a safetensors
    checkpoint. Tensors and further keywords are as for Publisher.

    By default it serves other subscribers where a change of its tensors cannot harm them. With
    `relay=True` the program promises not to change them before its next pull, load or `retract`,
    and it serves from any memory. With False it serves nobody.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        tensors: Mapping[str, Any],
        *,
        relay: bool | None = None,
        token: str | None = None,
        **options: Any,
    ) -> None:
        if relay not in _RELAY:
            raise TypeError(f"relay must be True, False or None, not {relay!r}")
        address = source if isinstance(source, str) and re.fullmatch(r"[^/]*:\d*", source) else None
        self._promised = bool(relay)
        self._checkpoint = None if address else os.fspath(source)
        self._tensors = Tensors(tensors)
        self._native = _native._Subscriber(
            address, self._tensors.rows, _agent_options(options), token, _RELAY[relay]
        )

    def pull(
        self,
        newer_than: int | None = None,
        timeout: float | None = None,
        *,
        version: int | None = None,
        stream: object = None,
    ) -> int:
        """Waits for a version, fills every tensor from that one, and returns it.

        `timeout` covers both. With `version` it takes that one alone, and raises StaleError once
        that is over. An exception has the attribute `changed`, which is False if the tensors are
        as they were. A checkpoint is version 0.
        """
        with self._filling():
            if newer_than is not None and version is not None:
                raise TypeError("give either newer_than or version")
            least = (version or 0) if newer_than is None else max(operator.index(newer_than) + 1, 0)
            if self._checkpoint is None:
                return self._native.pull(least, version is not None, timeout, stream)
            if least:
                raise InvalidError("a checkpoint is version 0, and no newer one will come")
            self._native.load(os.fsencode(self._checkpoint), timeout, stream)
            return 0

    def load(
        self, path: str | os.PathLike[str], timeout: float | None = None, *, stream: object = None
    ) -> None:
        """Works like `pull`, from a safetensors file, an index or a folder of them."""
        with self._filling():
            self._native.load(os.fsencode(path), timeout, stream)

    @contextlib.contextmanager
    def _filling(self) -> Iterator[None]:
        """A failure before the library's call changes nothing, and ends a promise all the same."""
        try:
            self._tensors.check_in_place()
            yield
        except BaseException as error:
            # Ctrl-C may also come just after the library's call has succeeded.
            vars(error).setdefault("changed", not isinstance(error, Exception))
            if self._promised:
                with contextlib.suppress(BusyError, ClosedError, ForkedError):
                    self.retract()
            raise

    def retract(self) -> None:
        """Stops serving other subscribers until the next pull."""
        self._native.retract()

    def describe(self) -> SubscriberInfo:
        return SubscriberInfo(*self._native.describe())

    def list_tensors(self) -> dict[str, TensorInfo]:
        """Describes all tensors that the last pull or load had to choose from."""
        return {name: TensorInfo(kind, shape) for name, kind, shape in self._native.tensors()}

    @property
    def version(self) -> int | None:
        """What the tensors hold, or None unless they were last filled by a pull that succeeded."""
        return self.describe().version

    def close(self) -> None:
        """Stops. A pull in another thread is cancelled."""
        self._native.release()
        self._tensors = Tensors({})

    def __enter__(self) -> "Subscriber":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def list_tensors(
    source: str | os.PathLike[str], timeout: float | None = None, **options: Any
) -> dict[str, TensorInfo]:
    """Describes the tensors of a checkpoint, or of a version once it exists. None is read."""
    with Subscriber(source, {}, **options) as subscriber:
        subscriber.pull(timeout=timeout)
        return subscriber.list_tensors()
