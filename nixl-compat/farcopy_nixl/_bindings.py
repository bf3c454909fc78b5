"""The raw bindings: the names that NIXL's extension module has."""

# ruff: noqa: F401, F403
from ._agent import nixlAgent, nixlAgentConfig
from ._constants import *
from ._descriptors import nixlRegDList, nixlRemoteDList, nixlXferDList
from ._errors import (
    nixlBackendError,
    nixlCancelledError,
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotAllowedError,
    nixlNoTelemetryError,
    nixlNotFoundError,
    nixlNotPostedError,
    nixlNotSupportedError,
    nixlRemoteDisconnectError,
    nixlRepostActiveError,
    nixlUnknownError,
)
from ._requests import nixlXferTelemetry
