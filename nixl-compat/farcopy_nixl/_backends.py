"""NIXL's plugins, as sets of farcopy's paths.

farcopy fixes its options when an agent starts, and NIXL adds backends later. So each storage
backend runs on a farcopy agent of its own, and an agent with only those opens no port.
"""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import farcopy
from farcopy import compat

from . import _objects, _ucx
from ._constants import DRAM_SEG, FILE_SEG, OBJ_SEG, VRAM_SEG, nixl_mem_t
from ._errors import nixlInvalidParamError, nixlNotFoundError, nixlNotSupportedError
from ._registry import Registry
from .logging import get_logger

_log = get_logger("farcopy")


@dataclass(frozen=True)
class Plugin:
    path: str | None  # None: every path between memories
    types: tuple[nixl_mem_t, ...]
    parameters: tuple[str, ...] = ()

    def type_names(self) -> list[str]:
        return [kind.name for kind in self.types]


@dataclass(frozen=True)
class Backend:
    name: str
    handle: int
    plugin: Plugin
    parameters: dict[str, str]
    registry: Registry


_GDS_OPTIONS = {
    "mode": "gds_mode",
    "batch_pool_size": "gds_batch_pool_size",
    "batch_limit": "gds_batch_limit",
    "max_request_size": "gds_max_request_size",
    "thread_count": "gds_threads",
}
_PLUGINS = {
    "GDS": Plugin("gds", (DRAM_SEG, VRAM_SEG, FILE_SEG), tuple(_GDS_OPTIONS)),
    "GDS_MT": Plugin("gds", (DRAM_SEG, VRAM_SEG, FILE_SEG), ("thread_count",)),
    "LIBFABRIC": Plugin(None, (DRAM_SEG, VRAM_SEG)),
    "OBJ": Plugin("s3", (DRAM_SEG, VRAM_SEG, OBJ_SEG), _objects.PARAMETERS),
    "POSIX": Plugin("file", (DRAM_SEG, FILE_SEG)),
    "UCX": Plugin(None, (DRAM_SEG, VRAM_SEG), _ucx.PARAMETERS),
}
_GDS_DEFAULTS = {
    "mode": "batch",
    "batch_pool_size": "16",
    "batch_limit": "128",
    "max_request_size": str(16 << 20),
    "thread_count": "8",
}
UNSUPPORTED = ("AZURE_BLOB", "GPUNETIO", "GUSLI", "HF3FS", "INFINIA", "Mooncake", "UCCL")


def _obstacle_in(agent: farcopy.Agent, name: str) -> str | None:
    for path in agent.paths():
        if path.name == name:
            return None if path.available else path.detail
    return f"this farcopy was built without `{name}`"


@functools.cache
def _obstacle_to(path: str) -> str | None:
    """Loads cuFile or libcurl, so it is asked only when the answer is needed."""
    try:
        with farcopy.Agent(paths=path) as agent:
            return _obstacle_in(agent, path)
    except farcopy.Error as error:
        return str(error)


def _obstacle(plugin: Plugin) -> str | None:
    return _obstacle_to(plugin.path) if plugin.path in ("gds", "s3") else None


def available() -> list[str]:
    return [name for name, plugin in _PLUGINS.items() if not _obstacle(plugin)]


def find(name: str) -> Plugin:
    if name in UNSUPPORTED:
        raise nixlNotSupportedError(f"farcopy has no {name} backend, only {', '.join(_PLUGINS)}")
    if name not in _PLUGINS:
        raise nixlNotFoundError(f"there is no plugin {name!r}, only {', '.join(_PLUGINS)}")
    if obstacle := _obstacle(_PLUGINS[name]):
        raise nixlNotFoundError(f"{name} does not work on this host: {obstacle}")
    return _PLUGINS[name]


def defaults(plugin: Plugin) -> dict[str, str]:
    return {key: _GDS_DEFAULTS.get(key, "") for key in plugin.parameters}


def options_of(name: str, parameters: Mapping[str, str]) -> dict[str, Any]:
    """The options of the farcopy agent for a backend. Logs the parameters that have none."""
    plugin = _PLUGINS[name]
    # Names alone: a value may be a credential.
    if ignored := [key for key in parameters if key not in plugin.parameters]:
        _log.info("%s ignores %s: see `farcopy info --options`", name, ", ".join(ignored))
    if name == "UCX":
        return _ucx.options_of(parameters)
    if name == "LIBFABRIC":  # `ofi` takes EFA and Slingshot unasked, and other providers if named
        named = os.environ.get("FI_PROVIDER") and not os.environ.get("FARCOPY_PATHS")
        return {"paths": ",".join(compat.paths_without((), libfabric=True))} if named else {}
    options = {"paths": plugin.path}
    if name == "OBJ":
        return options
    if name == "GDS_MT":
        options["gds_mode"] = "mt"
    if name == "GDS" and parameters.get("mode", "batch") not in ("batch", "mt"):
        raise nixlInvalidParamError(f"GDS's mode is {parameters['mode']!r}, not batch or mt")
    options.update({_GDS_OPTIONS[k]: v for k, v in parameters.items() if k in plugin.parameters})
    return options


def storage_registry(agent_name: str, name: str, parameters: Mapping[str, str]) -> Registry:
    bucket = _objects.bucket_of(parameters) if name == "OBJ" else None
    return Registry(farcopy.Agent(agent_name, **options_of(name, parameters)), bucket)
