"""The settings that engines pass: devices, UCX's configuration, the sync mode and telemetry."""

import os

from nixl import _api, _bindings, nixl_agent, nixl_agent_config

from .tools import finish, free_port, pair


def create(**parameters):
    agent = nixl_agent("a", nixl_agent_config(backends=[]))
    agent.create_backend("UCX", parameters)
    return agent.get_backend_params("UCX")


def see_devices(see):
    del os.environ["UCX_NET_DEVICES"]  # it would override the parameters
    see("interface", lambda: create(device_list="lo"))
    see("empty", lambda: create(device_list=""))
    for names in ("nonesuch", "lo, nonesuch", "mlx5_99:1"):
        see(names, lambda: create(device_list=names))
    for name in ("lo", "all", "nonesuch"):
        see(f"NET_DEVICES={name}", lambda: create(engine_config=f"NET_DEVICES={name}"))


def see_engine_config(see):
    of_vllm = ("TLS=^rc_gda,REG_NONBLOCK_MEM_TYPES=", "RCACHE_ENABLE=n,TLS=^cuda_ipc")
    for text in (*of_vllm, "", "TLS=tcp", "TLS=nonsense", "COLOUR=red", "no value", "=x"):
        see(repr(text), lambda: create(engine_config=text))


def see_sync_mode(see):
    real, modes = _bindings.nixlAgent, []

    def watched(name, config):
        modes.append(config.syncMode)
        return real(name, config)

    def raw_mode(listens, mode):
        nixl_agent("a", nixl_agent_config(True, listens, free_port(), backends=[], sync_mode=mode))
        return modes.pop()

    _bindings.nixlAgent = watched
    for listens in (False, True):
        for mode in (None, *_api.nixl_thread_sync_t):
            see(f"{listens} {mode}", lambda: raw_mode(listens, mode))


def see_telemetry_switch(see):
    def moved(captured):
        near, far = pair(capture_telemetry=captured)
        handle = near.request("READ", far, (0, 100))
        finish(near.agent, handle)
        return near.agent.get_xfer_telemetry(handle).totalBytes

    for word in ("y", "TRUE", "enable", "NO", "0", "disable", "perhaps"):
        os.environ["NIXL_TELEMETRY_ENABLE"] = word
        for captured in (False, True):
            see(f"{word} {captured}", lambda: moved(captured))
