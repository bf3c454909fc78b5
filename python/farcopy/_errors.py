"""One exception for each status of the C API."""

from ._enums import Status


class Error(Exception):
    """The base of every error that farcopy reports. Its text gives the cause."""

    status: Status = Status.SYSTEM
    cause: Status
    """The same as `status`, except in an UnknownOutcomeError."""
    results: list[Status] | None = None
    """From `Agent.read` and `Agent.write`: the status of each block, or None if none was begun."""
    bytes_done: int = 0
    """From the same calls: how many bytes are known to have landed."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.cause = self.status


class InvalidError(Error, ValueError):
    """An argument or option makes no sense."""

    status = Status.INVALID


class RangeError(Error, IndexError):
    """An index or range is out of bounds, or overflows."""

    status = Status.RANGE


class MismatchError(Error, ValueError):
    """Lengths or kinds that must agree do not."""

    status = Status.MISMATCH


class NotFoundError(Error, LookupError):
    """There is no such peer, file or entry."""

    status = Status.NOT_FOUND


class PermissionDeniedError(Error, PermissionError):
    """The region or file does not allow this access."""

    status = Status.PERMISSION


class StaleError(Error):
    """The region was deregistered, or the peer restarted."""

    status = Status.STALE


class BusyError(Error):
    """It is still running or in use."""

    status = Status.BUSY


class TimedOutError(Error, TimeoutError):
    """The transfer made no progress within its timeout, or passed its deadline."""

    status = Status.TIMEOUT


class CancelledError(Error):
    """The transfer was cancelled."""

    status = Status.CANCELLED


class UnknownOutcomeError(Error):
    """The transfer stopped here, but the peer did not confirm that it stopped too.

    `cause` says why it was stopped, and `__cause__` is the exception for that.
    """

    status = Status.UNKNOWN_OUTCOME


class PeerLostError(Error, ConnectionError):
    """The peer died, closed or cannot be reached."""

    status = Status.PEER_LOST


class RevokedError(Error):
    """The peer revoked this agent's session."""

    status = Status.REVOKED


class NoPathError(Error):
    """No allowed path can carry the transfer."""

    status = Status.NO_PATH


class UnsupportedError(Error):
    """farcopy cannot do this, or not on this host."""

    status = Status.UNSUPPORTED


class NoMemoryError(Error, MemoryError):
    """Memory ran out."""

    status = Status.NO_MEMORY


class LimitError(Error):
    """A limit of farcopy or of the system was reached."""

    status = Status.LIMIT


class MetadataError(Error, ValueError):
    """The blob is damaged, or not farcopy's."""

    status = Status.METADATA


class VersionError(Error):
    """A blob, peer or backend is of a version that this one cannot use."""

    status = Status.VERSION


class AuthError(Error):
    """The secret was not proved."""

    status = Status.AUTH


class ProtocolError(Error):
    """The peer sent something malformed."""

    status = Status.PROTOCOL


class FileError(Error, OSError):
    """A short read, a full disk or another failure of a file."""

    status = Status.IO


class DeviceError(Error):
    """The GPU or the network card failed."""

    status = Status.DEVICE


class SystemCallError(Error, OSError):
    """A system call failed."""

    status = Status.SYSTEM


class ClosedError(Error):
    """The handle was released, its agent closed or its peer removed."""

    status = Status.CLOSED


class ForkedError(Error):
    """The handle belongs to the parent process."""

    status = Status.FORKED


_BY_STATUS = {error.status: error for error in Error.__subclasses__()}


def make_error(status: Status, cause: Status, message: str) -> Error:
    """Builds the exception that the extension raises."""
    error = _BY_STATUS.get(status, Error)(message)
    if cause != status and cause in _BY_STATUS:
        error.cause = cause
        error.__cause__ = _BY_STATUS[cause](message)
    return error
