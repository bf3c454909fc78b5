"""Names, signatures, constants, configuration and plugins."""

import ctypes
import importlib
import inspect
import logging
import sys

import nixl
from nixl import _api, _bindings, _utils, nixl_agent, nixl_agent_config


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def parameters(function):
    """The empty list and dict as defaults are the same as any other empty default."""
    return [
        (p.name, p.kind.name, "required" if p.default is p.empty else p.default or None)
        for p in inspect.signature(function).parameters.values()
    ]


def see_names(see):
    ours = ("nixl", "NIXL", "DEFAULT", "HAVE")
    for label, module in (("nixl", nixl), ("_bindings", _bindings)):
        names = [n for n in public(module) if n.startswith(ours) or n.endswith("_SEG")]
        see(label, lambda: names)
    see("_api", lambda: [name for name in public(_api) if name.startswith(("nixl_", "DEFAULT"))])
    helpers = ["ba_buf", "free_passthru", "malloc_passthru", "verify_transfer"]
    see("_utils", lambda: [hasattr(m, name) for name in helpers for m in (nixl, _utils)])
    helpers = ["get_logger", "setup_logging", "set_log_level_by_env", "LOGGING_CONFIG"]
    logs = importlib.import_module("nixl.logging")
    see("logging", lambda: [hasattr(m, name) for name in helpers for m in (nixl, logs)])
    see("logging signatures", lambda: [parameters(getattr(logs, name)) for name in helpers[:3]])
    see("logger", lambda: (logs.get_logger("x.y").name, logs.get_logger("nixl._api").name))
    see("logger type", lambda: isinstance(logs.get_logger("x"), logging.Logger))
    see("alias", lambda: _api.nixlBind is _bindings)
    see("backend handle", lambda: _api.nixl_backend_handle)
    see("torch imported", lambda: "torch" in sys.modules)
    see("nixl_ep", lambda: importlib.util.find_spec("nixl_ep") is not None)
    for name in public(_bindings):
        value = getattr(_bindings, name)
        if name.endswith("Error"):
            see(name, lambda: (issubclass(value, Exception), issubclass(value, RuntimeError)))
        elif name.endswith("_t"):
            see(name, lambda: {key: int(member) for key, member in value.__members__.items()})
        elif name in ("nixlAgentConfig", "nixlXferTelemetry"):
            see(name, lambda: public(value()))
        elif name.startswith("nixl"):
            see(name, lambda: public(value))
        elif name.isupper():
            see(name, lambda: value)


def see_signatures(see):
    for owner in (nixl_agent, nixl_agent_config):
        methods = [name for name in public(owner) if callable(getattr(owner, name))]
        see(owner.__name__, lambda: methods)
        for name in ["__init__", *methods]:
            see(f"{owner.__name__}.{name}", lambda: parameters(getattr(owner, name)))
    for owner in (nixl.nixl_xfer_handle, nixl.nixl_prepped_dlist_handle):
        see(owner.__name__, lambda: public(owner))


def see_config(see):
    modes = _api.nixl_thread_sync_t
    see("modes", lambda: {name: mode.value for name, mode in modes.__members__.items()})
    see("which enum is on the package", lambda: nixl.nixl_thread_sync_t is modes)
    see("defaults", lambda: vars(nixl_agent_config()))
    see(
        "given",
        lambda: vars(
            nixl_agent_config(False, True, 7, True, 2, [], modes(_bindings.NIXL_THREAD_SYNC_RW))
        ),
    )
    see("mode", lambda: nixl_agent("a", nixl_agent_config(sync_mode=modes.NIXL_THREAD_SYNC_STRICT)))
    see("wrong mode", lambda: nixl_agent("a", nixl_agent_config(sync_mode="strict")))
    see("wrong config", lambda: nixl_agent("a", {"backends": []}))
    see("no name", lambda: nixl_agent(""))
    see("name as bytes", lambda: nixl_agent(b"a").name)
    see("name as number", lambda: nixl_agent(7))
    see("long name", lambda: nixl_agent("n" * 300))


def see_attributes(see):
    agent = nixl_agent("a")
    see("names", lambda: public(agent))
    for name in ("name", "agent", "notifs", "nixl_mems", "nixl_ops", "backend_mems"):
        see(name, lambda: getattr(agent, name))
    see("backends", lambda: {name: type(handle) for name, handle in agent.backends.items()})
    see("backend_options", lambda: list(agent.backend_options))


def see_plugins(see):
    agent = nixl_agent("a", nixl_agent_config(backends=[]))
    see("none", lambda: agent.backends)
    see("listed", lambda: [name in agent.get_plugin_list() for name in ("UCX", "POSIX")])
    see("register with none", lambda: agent.register_memory([(4096, 1, 0, "")], "DRAM"))
    see("metadata with none", lambda: type(agent.get_agent_metadata()))
    see("notifications with none", agent.get_new_notifs)
    for name in ("UCX", "POSIX", "NONSENSE"):
        see(f"{name} plugin types", lambda: sorted(agent.get_plugin_mem_types(name)))
        see(f"{name} plugin parameters", lambda: agent.get_plugin_params(name))
        see(
            f"{name} before",
            lambda: (agent.get_backend_mem_types(name), agent.get_backend_params(name)),
        )
        see(f"{name} create", lambda: agent.create_backend(name, {"colour": "red"}))
        see(f"{name} types", lambda: sorted(agent.get_backend_mem_types(name)))
        see(f"{name} parameters", lambda: agent.get_backend_params(name))
        see(f"{name} again", lambda: agent.create_backend(name))
    see("made", lambda: list(agent.backends))
    see("unknown in config", lambda: nixl_agent("b", nixl_agent_config(backends=["NO"])).backends)
    see("threads", lambda: nixl_agent("b", nixl_agent_config(num_threads=1)).backend_options)
    other = nixl_agent("c", nixl_agent_config(backends=[]))
    see("number as parameter", lambda: other.create_backend("UCX", {"num_threads": 2}))


def see_utilities(see):
    first, second = _utils.malloc_passthru(64), _utils.malloc_passthru(64)
    see("address", lambda: type(first))
    see("fill", lambda: (_utils.ba_buf(first, 64), ctypes.string_at(first, 64)))
    ctypes.memset(second, 1, 64)
    see("differ", lambda: _utils.verify_transfer(first, second, 64))
    ctypes.memmove(second, first, 64)
    see("same", lambda: _utils.verify_transfer(first, second, 64))
    see("free", lambda: (_utils.free_passthru(first), _utils.free_passthru(second)))
