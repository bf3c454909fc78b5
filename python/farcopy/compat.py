"""What the packages share that give other libraries' APIs on farcopy, such as farcopy-nixl."""

import functools
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ._native import Agent

CARDS = Path("/sys/class/infiniband")

_STORAGE_PATHS = ("file", "gds", "s3")

# Zero asks for an option's default, so these options spell another library's 0 otherwise.
_ZERO = {"rdma_service_level": "off", "rdma_traffic_class": "off", "ports": ""}

Text = str | bytes | bytearray
"""A name or a message, which libraries that are bound with pybind11 take in any of these forms."""


def as_str(text: Text) -> str:
    if isinstance(text, str):
        return text
    return as_bytes(text).decode(errors="surrogateescape")


def as_bytes(text: Text) -> bytes:
    if isinstance(text, bytes):
        return text
    if isinstance(text, str):
        return text.encode("utf-8", "surrogateescape")
    if isinstance(text, bytearray):
        return bytes(text)
    raise TypeError(f"expected str or bytes, not {type(text).__name__}")


def translate_settings(settings: Mapping[str, str], names: Mapping[str, str]) -> dict[str, str]:
    """Keywords for Agent. `names` gives the option for each setting, and later ones win."""
    options = {}
    for name, option in names.items():
        value = _ZERO.get(option, "0") if settings.get(name) == "0" else settings.get(name)
        if value and value != "auto":
            options[option] = value
    return options


def card_names() -> set[str]:
    """What `rdma_devices` may name on this host: each card, and each port as in "mlx5_0:1"."""
    ports = [(port.parent.parent.name, port.name) for port in CARDS.glob("*/ports/*")]
    return {name for card, port in ports for name in (card, f"{card}:{port}")}


@functools.cache
def memory_paths() -> tuple[str, ...]:
    """The paths between memories. They depend on the build, and only an agent can list them."""
    with Agent(paths="mapped") as agent:
        return tuple(path.name for path in agent.paths() if path.name not in _STORAGE_PATHS)


def _words_of(variable: str) -> list[str]:
    """Reads a variable as the library does, whatever its case, quotes and separators."""
    return re.findall(r"[^\s,;'\"]+", os.environ.get(variable, "").lower())


def _left_out_unless_named(libfabric: bool) -> set[str]:
    if set(_words_of("FARCOPY_TLS")) - {"off", "0", "no", "n", "false", "disable", "disabled"}:
        return {"ofi", "rdma"}
    providers = set(os.environ.get("FI_PROVIDER", "").split(","))
    return set() if libfabric or providers & {"", "efa", "cxi"} else {"ofi"}


def paths_without(ruled_out: Collection[str], *, libfabric: bool = False) -> list[str]:
    """What is left of FARCOPY_PATHS, or if that is not set of the paths that an agent would take.

    With `libfabric`, those include `ofi` on whichever provider FI_PROVIDER picks.
    """
    allowed = _words_of("FARCOPY_PATHS")
    left_out = _left_out_unless_named(libfabric)
    allowed = allowed or [path for path in memory_paths() if path not in left_out]
    return [path for path in allowed if path not in ruled_out]
