"""The arguments of `initialize` and Mooncake's variables, as an agent and its listener."""

import contextlib
import errno
import ipaddress
import json
import logging
import math
import os
import random
import re
import socket
import time
from pathlib import Path

import farcopy
from farcopy import compat

from ._unsupported import CURE

log = logging.getLogger("farcopy.mooncake")

_PEER_TO_PEER = "P2PHANDSHAKE"
_DEFAULT_PORT = 12001
_LEAST_TIMEOUT = 5

_OPTIONS = {
    "NCCL_IB_GID_INDEX": "rdma_gid_index",
    "MC_GID_INDEX": "rdma_gid_index",
    "MC_IB_SL": "rdma_service_level",
    "MC_IB_TC": "rdma_traffic_class",
}

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}


def split_session(session: str) -> tuple[str, int]:
    """Clients join any host to its port with a colon, so an IPv6 address may lack its brackets."""
    host, colon, port = session.rpartition(":")
    if not colon or session.endswith("]"):
        host, port = session, str(_DEFAULT_PORT)
    if not (host and re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) <= 65535):
        raise farcopy.NotFoundError("a peer is named by host:port")
    return host.removeprefix("[").removesuffix("]"), int(port)


def _split_own_name(local_hostname: str) -> tuple[str, int | None]:
    """An engine's own name needs no port, so here a bare IPv6 address has none."""
    if re.fullmatch(r"(\[.*\]|[^:]*):[0-9]+", local_hostname):
        with contextlib.suppress(farcopy.NotFoundError):
            return split_session(local_hostname)
    return local_hostname.removeprefix("[").removesuffix("]"), None


def _is_behind_nat(host: str) -> bool:
    """Whether peers know this host by an address that none of its interfaces has."""
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((host, 0))
    except (ValueError, OSError) as error:
        return getattr(error, "errno", None) == errno.EADDRNOTAVAIL
    return False


def _number(*variables: str) -> int | None:
    """The value of the first that is set."""
    for variable in variables:
        if text := os.environ.get(variable, "").strip():
            if not re.fullmatch("[0-9]{1,9}", text):
                raise farcopy.InvalidError(f"{variable} is {text!r}, which is not a whole number")
            return int(text)
    return None


def _port_range() -> range:
    """Mooncake takes both of an engine's ports from this range, so firewalls are open for it."""
    first = _number("MC_MIN_RPC_PORT", "MC_MIN_PRC_PORT") or 15000
    last = _number("MC_MAX_RPC_PORT", "MC_MAX_PRC_PORT") or 17000
    if not first <= last <= 65535:
        raise farcopy.InvalidError(
            f"MC_MIN_RPC_PORT and MC_MAX_RPC_PORT give {first} to {last}, which are no ports"
        )
    return range(first, last + 1)


def _names_in(devices: str) -> list[str]:
    names = (devices or os.environ.get("MC_TE_FILTERS", "")).replace(",", " ").split()
    return [] if names == ["auto-discovery"] else list(dict.fromkeys(names))


def _card_options(devices: str) -> dict[str, str]:
    """As in Mooncake, a name that matches no card stops nothing: fleets share one command line."""
    names, cards = _names_in(devices), compat.card_names()
    if unknown := [name for name in names if name not in cards]:
        log.warning("there is no RDMA card called %r, only %r", unknown, sorted(cards))
    if known := [name for name in names if name in cards]:
        return {"rdma_devices": ",".join(known)}
    if names and cards and not os.environ.get("FARCOPY_RDMA_DEVICES"):
        return {"paths": ",".join(compat.paths_without({"rdma", "ofi"}))}
    return {}


def _agent_options(host: str, devices: str, data_ports: range) -> dict[str, str]:
    """farcopy's own variables win over Mooncake's, and the program's list of cards over both."""
    options = compat.translate_settings(os.environ, _OPTIONS)
    if (seconds := _number("MC_TRANSFER_TIMEOUT")) is not None:
        options["timeout"] = f"{max(seconds, _LEAST_TIMEOUT)}s"
    if data_ports:
        options["ports"] = f"{data_ports[0]}-{data_ports[-1]}"
    if _is_behind_nat(host):
        options["advertise"] = f"[{host}]" if ":" in host else host
    if forces_tcp := "MC_FORCE_TCP" in os.environ:
        options["paths"] = "tcp"
    for option in [each for each in options if os.environ.get(f"FARCOPY_{each.upper()}")]:
        del options[option]
    return options if forces_tcp else {**options, **_card_options(devices)}


def _agent_name(host: str) -> str:
    return f"{host[:50]}/{os.getpid()}@{time.time():.6f}".encode(errors="replace").decode()


def started_at(peer: farcopy.Peer) -> float:
    """When an engine was initialized, by its own host's clock."""
    found = re.search(r"@([0-9]+\.[0-9]+)$", peer.name)
    return float(found[1]) if found else math.inf


def start(
    local_hostname: str, metadata_server: str, protocol: str, devices: str
) -> tuple[farcopy.Agent, farcopy.Listener]:
    if protocol.startswith("ascend"):
        raise farcopy.UnsupportedError(f"farcopy cannot reach an Ascend NPU's memory: {CURE}")
    if not metadata_server:
        raise farcopy.InvalidError(f"metadata_server is empty: pass {_PEER_TO_PEER!r}")

    # Listeners try the range's lower half first, and agents take the upper half.
    ports = _port_range()
    middle = (len(ports) + 1) // 2
    host, wanted = _split_own_name(local_hostname)
    if metadata_server == _PEER_TO_PEER:
        candidates = [*random.SystemRandom().sample(ports[:middle], middle), *ports[middle:]]
        candidates[:0] = [wanted] if wanted else []
    else:
        # Peers use the very name that a metadata server would have kept, so it must lead here.
        candidates = [wanted or _DEFAULT_PORT]
    data_ports = ports[middle:]
    if wanted and wanted in data_ports:
        data_ports = ports[:middle]

    agent = farcopy.Agent(_agent_name(host), **_agent_options(host, devices, data_ports))
    # Mooncake's transfers pass the GPU's queued work by, and its clients order them themselves.
    agent.follows_streams = False
    try:
        return agent, _listen(agent, candidates)
    except BaseException:
        agent.release()
        raise


def _listen(agent: farcopy.Agent, ports: list[int]) -> farcopy.Listener:
    for port in ports[:-1]:
        try:
            return agent.listen(port)
        except farcopy.BusyError:
            continue
    return agent.listen(ports[-1])


def timeout_of(agent: farcopy.Agent) -> float:
    found = re.fullmatch(r"(\d+)(\w+)", agent.describe().options["timeout"])
    return int(found[1]) * _SECONDS[found[2]] if found else math.inf


def topology(devices: str) -> str:
    """For each NUMA node, the cards that are attached to it and the others."""
    cards = sorted(name for name in compat.card_names() if ":" not in name)
    wanted = _names_in(devices) or cards
    homes = {card: _node_of(card) for card in cards if card in wanted}
    nodes = [int(node.name[4:]) for node in Path("/sys/devices/system/node").glob("node[0-9]*")]
    return json.dumps(
        {
            f"cpu:{node}": [
                [card for card, home in homes.items() if home == node],
                [card for card, home in homes.items() if home != node],
            ]
            for node in sorted(nodes) or [0]
        }
    )


def _node_of(card: str) -> int:
    path = compat.CARDS / card / "device/numa_node"
    return int(path.read_text()) if path.exists() else -1
