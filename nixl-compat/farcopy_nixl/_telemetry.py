"""NIXL's telemetry variables."""

import os
from typing import TYPE_CHECKING

from .logging import get_logger

if TYPE_CHECKING:
    from ._metrics import AgentMetrics

_ON = ("1", "y", "yes", "on", "true", "enable")
_OFF = ("0", "n", "no", "off", "false", "disable")


def _setting(variable: str) -> str:
    return os.environ.get(variable, "").strip(" \t\r\n\"'")


def switch(variable: str, default: bool) -> bool:
    """The variable overrides the default, either way."""
    wish = _setting(variable).lower()
    if wish and wish not in _ON + _OFF:
        raise RuntimeError(f"{variable} is {wish!r}, not yes or no")
    return wish in _ON if wish else default


def _port() -> int:
    text = _setting("NIXL_TELEMETRY_PROMETHEUS_PORT") or "9090"
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 65536):
        raise RuntimeError(f"NIXL_TELEMETRY_PROMETHEUS_PORT is {text!r}, not a port")
    return int(text)


def metrics_for(agent: str) -> "AgentMetrics | None":
    """Where an agent that captures telemetry counts, if NIXL_TELEMETRY_EXPORTER asks for that."""
    name = _setting("NIXL_TELEMETRY_EXPORTER").lower()
    if name not in ("prometheus", "prometheus_mp"):
        if name:
            get_logger("telemetry").warning(
                "NIXL_TELEMETRY_EXPORTER is %r, and farcopy has only prometheus", name
            )
        return None
    # These import prometheus_client, which most programs never need.
    from ._exporter import exporter_for
    from ._metrics import AgentMetrics

    host = "127.0.0.1" if switch("NIXL_TELEMETRY_PROMETHEUS_LOCAL", False) else "0.0.0.0"
    return AgentMetrics(exporter_for(host, _port(), os.getpid()).families, agent)
