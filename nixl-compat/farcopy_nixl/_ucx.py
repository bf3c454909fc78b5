"""The parameters of NIXL's UCX backend, as options of a farcopy agent."""

import functools
import os
import socket
from collections.abc import Mapping
from pathlib import Path

import farcopy

from ._errors import nixlBackendError
from .logging import get_logger

PARAMETERS = ("device_list", "engine_config")

_CARDS = Path("/sys/class/infiniband")

# The keys of `engine_config` that have an option, and how that option spells UCX's 0.
_OPTIONS = {
    "IB_GID_INDEX": ("rdma_gid_index", "0"),
    "IB_SL": ("rdma_service_level", "off"),
    "IB_TRAFFIC_CLASS": ("rdma_traffic_class", "off"),
    "TCP_PORT_RANGE": ("ports", ""),
}

# UCX's transports that amount to whole paths of farcopy's, so that ruling one out rules them out.
_TRANSPORTS = {
    "cma": {"cma"},
    "cuda": {"cuda"},
    "cuda_ipc": {"cuda"},
    "ib": {"rdma"},
    "mm": {"mapped", "ring"},
    "shm": {"mapped", "cma", "ring"},
    "sm": {"mapped", "cma", "ring"},
    "tcp": {"tcp"},
}

# Each of these is one of several ways to a path, by the name's first word, as `rc` of `rc_gda`.
_VARIANTS = {
    "dc": {"rdma"},
    "posix": {"mapped", "ring"},
    "rc": {"rdma"},
    "sysv": {"mapped", "ring"},
    "ud": {"rdma"},
}

_log = get_logger("farcopy")


def options_of(parameters: Mapping[str, str]) -> dict[str, str]:
    """`device_list` wins over the devices in `engine_config`."""
    items = (item.partition("=") for item in parameters.get("engine_config", "").split(","))
    config = {key.strip(): value.strip() for key, _, value in items if key.strip()}
    transport, devices = config.pop("TLS", ""), config.pop("NET_DEVICES", "")
    if ignored := [key for key in config if key not in _OPTIONS]:
        _log.info("UCX ignores %r of engine_config", ignored)
    options = {}
    for key, (option, zero) in _OPTIONS.items():
        value = zero if config.get(key) == "0" else config.get(key)
        if value and value != "auto":
            options[option] = value

    names = parameters.get("device_list", "").replace(",", " ").split() or devices.split()
    cards, interfaces = _sort_devices([] if names == ["all"] else names)
    if cards:
        options["rdma_devices"] = ",".join(cards)
    if interfaces:
        options["interfaces"] = ",".join(interfaces)

    ruled_out = _ruled_out_by(transport)
    if interfaces and not cards:
        ruled_out.add("rdma")
    if ruled_out:
        options["paths"] = _paths_without(ruled_out)
    return options


def _sort_devices(names: list[str]) -> tuple[list[str], list[str]]:
    """The RDMA cards among the names, and the network interfaces."""
    if not names:
        return [], []
    ports = [f"{port.parent.parent.name}:{port.name}" for port in _CARDS.glob("*/ports/*")]
    cards = {*ports, *(port.partition(":")[0] for port in ports)}
    interfaces = {name for _, name in socket.if_nameindex()}
    for name in names:
        if name not in cards and name not in interfaces:
            known = ", ".join([*sorted(ports), *sorted(interfaces)])
            raise nixlBackendError(f"there is no card or interface called {name!r}, only {known}")
    unique = list(dict.fromkeys(names))
    return [name for name in unique if name in cards], [n for n in unique if n not in cards]


def _ruled_out_by(transport: str) -> set[str]:
    """Commas part the items of `engine_config`, so it names one transport, or all but `^one`."""
    if transport in ("", "all"):
        return set()
    if transport.startswith("^"):
        return set(_TRANSPORTS.get(transport[1:], ()))
    wanted = _TRANSPORTS.get(transport) or _VARIANTS.get(transport.partition("_")[0])
    if not wanted:
        raise nixlBackendError(f"engine_config has TLS={transport!r}, which is no path of farcopy")
    return set(_paths_between_memories()) - wanted


@functools.cache
def _paths_between_memories() -> list[str]:
    """They depend on the build, and only an agent can list them."""
    with farcopy.Agent(paths="mapped") as agent:
        return [path.name for path in agent.paths() if path.name not in ("file", "gds")]


def _paths_without(ruled_out: set[str]) -> str:
    allowed = os.environ.get("FARCOPY_PATHS", "").replace(",", " ").split()
    paths = [path for path in allowed or _paths_between_memories() if path not in ruled_out]
    if not paths:
        raise nixlBackendError(
            "device_list and engine_config rule out every path that this build and FARCOPY_PATHS"
            f" allow: {', '.join(sorted(ruled_out))}"
        )
    return ",".join(paths)
