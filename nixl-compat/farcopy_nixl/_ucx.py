"""The parameters of NIXL's UCX backend, as options of a farcopy agent."""

import socket
from collections.abc import Mapping

from farcopy import compat

from ._errors import nixlBackendError
from .logging import get_logger

PARAMETERS = ("device_list", "engine_config")

# The keys of `engine_config` that have an option.
_OPTIONS = {
    "IB_GID_INDEX": "rdma_gid_index",
    "IB_SL": "rdma_service_level",
    "IB_TRAFFIC_CLASS": "rdma_traffic_class",
    "TCP_PORT_RANGE": "ports",
}

# UCX's transports that amount to whole paths of farcopy's, so that ruling one out rules them out.
_TRANSPORTS = {
    "cma": {"cma"},
    "cuda": {"cuda"},
    "cuda_ipc": {"cuda"},
    "ib": {"ofi", "rdma"},
    "mm": {"mapped", "ring"},
    "shm": {"mapped", "cma", "ring"},
    "sm": {"mapped", "cma", "ring"},
    "srd": {"ofi"},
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
    options = compat.translate_settings(config, _OPTIONS)

    names = parameters.get("device_list", "").replace(",", " ").split() or devices.split()
    cards, interfaces = _sort_devices([] if names == ["all"] else names)
    if cards:
        options["rdma_devices"] = ",".join(cards)
    if interfaces:
        options["interfaces"] = ",".join(interfaces)

    ruled_out = _ruled_out_by(transport)
    if interfaces and not cards:
        ruled_out |= {"ofi", "rdma"}
    if ruled_out:
        options["paths"] = _paths_without(ruled_out)
    return options


def _sort_devices(names: list[str]) -> tuple[list[str], list[str]]:
    """The RDMA cards among the names, and the network interfaces."""
    if not names:
        return [], []
    cards = compat.card_names()
    interfaces = {name for _, name in socket.if_nameindex()}
    for name in names:
        if name not in cards and name not in interfaces:
            known = ", ".join([*sorted(port for port in cards if ":" in port), *sorted(interfaces)])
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
    return set(compat.memory_paths()) - wanted


def _paths_without(ruled_out: set[str]) -> str:
    paths = compat.paths_without(ruled_out)
    if not paths:
        raise nixlBackendError(
            "device_list and engine_config rule out every path that this build and FARCOPY_PATHS"
            f" allow: {', '.join(sorted(ruled_out))}"
        )
    return ",".join(paths)
