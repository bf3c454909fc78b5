"""NIXL's exceptions, and which of them stands for each status of farcopy."""

import farcopy
from farcopy import Status


class _Error(Exception):
    """Its text begins with NIXL's name for the status, which some clients look for."""

    code = ""

    def __str__(self) -> str:
        cause = super().__str__()
        return f"{self.code}: {cause}" if cause else self.code


class nixlNotPostedError(_Error):
    code = "NIXL_ERR_NOT_POSTED"


class nixlInvalidParamError(_Error):
    code = "NIXL_ERR_INVALID_PARAM"


class nixlBackendError(_Error):
    code = "NIXL_ERR_BACKEND"


class nixlNotFoundError(_Error):
    code = "NIXL_ERR_NOT_FOUND"


class nixlMismatchError(_Error):
    code = "NIXL_ERR_MISMATCH"


class nixlNotAllowedError(_Error):
    code = "NIXL_ERR_NOT_ALLOWED"


class nixlRepostActiveError(_Error):
    code = "NIXL_ERR_REPOST_ACTIVE"


class nixlUnknownError(_Error):
    code = "NIXL_ERR_UNKNOWN"


class nixlNotSupportedError(_Error):
    code = "NIXL_ERR_NOT_SUPPORTED"


class nixlRemoteDisconnectError(_Error):
    code = "NIXL_ERR_REMOTE_DISCONNECT"


class nixlCancelledError(_Error):
    code = "NIXL_ERR_CANCELED"


class nixlNoTelemetryError(_Error):
    code = "NIXL_ERR_NO_TELEMETRY"


_BY_STATUS: dict[Status, type[_Error]] = {
    Status.INVALID: nixlInvalidParamError,
    Status.MISMATCH: nixlInvalidParamError,
    Status.LIMIT: nixlInvalidParamError,
    Status.RANGE: nixlNotFoundError,
    Status.NOT_FOUND: nixlNotFoundError,
    Status.STALE: nixlNotFoundError,
    Status.CLOSED: nixlNotFoundError,
    Status.BUSY: nixlRepostActiveError,
    Status.CANCELLED: nixlCancelledError,
    Status.PEER_LOST: nixlRemoteDisconnectError,
    Status.REVOKED: nixlRemoteDisconnectError,
    Status.UNSUPPORTED: nixlNotSupportedError,
    Status.METADATA: nixlMismatchError,
    Status.VERSION: nixlMismatchError,
    Status.FORKED: nixlNotAllowedError,
}


def translate(error: farcopy.Error, kind: type[_Error] | None = None) -> Exception:
    """NIXL has fewer statuses, so farcopy's own stays in the text. Raise it `from error`."""
    kind = kind or _BY_STATUS.get(error.cause, nixlBackendError)
    return kind(f"{error} ({error.status.name.lower().replace('_', ' ')})")
