"""NIXL's Python API on farcopy. Both ends of a transfer must run farcopy."""

# ruff: noqa: F403, I001
from ._bindings import *
from ._utils import *
from .logging import *

# Last, so that its nixl_thread_sync_t replaces the raw one.
from ._api import *  # type: ignore[assignment]
