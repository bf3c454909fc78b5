"""The raw bindings."""

import numpy as np
from nixl import _bindings as b

from .tools import noise, until

FIELDS = ["useProgThread", "useListenThread", "listenPort", "syncMode", "captureTelemetry"]
FIELDS += ["pthrDelay", "lthrDelay"]


def see_config(see):
    given = (True, False, 7, b.NIXL_THREAD_SYNC_RW, 3, 11, 13, True)
    for count in range(len(given) + 1):
        see(str(count), lambda: [getattr(b.nixlAgentConfig(*given[:count]), f) for f in FIELDS])
    see("etcd", lambda: b.nixlAgentConfig().etcdWatchTimeout.total_seconds())
    see("telemetry", lambda: (b.nixlXferTelemetry().totalBytes, b.nixlXferTelemetry().descCount))
    see("enum", lambda: (b.FILE_SEG.name, b.FILE_SEG.value, int(b.NIXL_WRITE), b.nixl_mem_t(1)))
    see(
        "enum text",
        lambda: (str(b.FILE_SEG), repr(b.NIXL_SUCCESS), bool(b.DRAM_SEG), b.DRAM_SEG == 0),
    )


def start(name, seed):
    config = b.nixlAgentConfig()
    config.useProgThread = config.captureTelemetry = True
    agent, data = b.nixlAgent(name, config), noise(4096, seed)
    descs = b.nixlRegDList(b.DRAM_SEG, [(data.ctypes.data, data.size, 0, "")])
    return agent, agent.createBackend("UCX", {}), data, descs


def see_transfer(see):
    near, backend, here, local = start("near", 1)
    far, _, there, remote = start("far", 2)

    def finish(request, **more):
        assert near.postXferReq(reqh=request, **more) in (b.NIXL_SUCCESS, b.NIXL_IN_PROG)
        until(lambda: near.getXferStatus(request) != b.NIXL_IN_PROG)
        return near.getXferStatus(request)

    see(
        "plugins",
        lambda: ("UCX" in near.getAvailPlugins(), [type(p) for p in near.getPluginParams("UCX")]),
    )
    see("unknown plugin", lambda: near.getPluginParams("NONSENSE"))
    see("backend", lambda: (type(backend), [type(p) for p in near.getBackendParams(backend)]))
    see(
        "register",
        lambda: [near.registerMem(descs=local, backends=[backend]), far.registerMem(remote)],
    )
    see("unknown", lambda: near.checkRemoteMD("far", remote.trim()))
    see("load", lambda: near.loadRemoteMD(far.getLocalMD()))
    see(
        "partial",
        lambda: near.loadRemoteMD(far.getLocalPartialMD(descs=remote, inc_conn_info=True)),
    )
    see("known", lambda: [near.checkRemoteMD("far", d.trim()) for d in (remote, local)])
    see("connect", lambda: near.makeConnection("far", [backend]))
    request = near.createXferReq(
        operation=b.NIXL_READ,
        local_descs=local.trim(),
        remote_descs=remote.trim(),
        remote_agent="far",
        notif_msg="one",
        backend=[backend],
    )
    see("read", lambda: (type(request), finish(request), np.array_equal(here, there)))
    see("which backend", lambda: near.queryXferBackend(request) == backend)
    see("cost", lambda: [type(part) for part in near.estimateXferCost(req_handle=request)])
    see("telemetry", lambda: near.getXferTelemetry(reqh=request).totalBytes)
    see("notification", lambda: until(lambda: far.getNotifs({})))
    earlier = {"near": [b"zero"], "other": []}
    see("notify", lambda: near.genNotif(remote_agent="far", msg="two", backends=[backend]))
    see(
        "appended",
        lambda: until(
            lambda: (
                (now := far.getNotifs(notif_map=earlier)) != {"near": [b"zero"], "other": []}
                and now
            )
        ),
    )
    see("argument untouched", lambda: earlier)
    see("release", lambda: near.releaseXferReq(request))
    runs = np.array([(there.ctypes.data, 4096, 0, 4096, 1)], np.uint64)
    lists = [
        near.prepXferDlist(local.trim()),
        near.prepXferDlist(b.NIXL_INIT_AGENT, local.trim(), [backend]),
    ]
    lists += [
        near.prepXferDlist(agent_name="far", descs=remote.trim()),
        near.prepXferDlist("far", b.DRAM_SEG, runs),
    ]
    lists += [
        near.prepXferDlist(descs=local.trim(), backend=[backend]),
        near.prepXferDlist(agent_name="far", mem_type=b.DRAM_SEG, descs=runs),
    ]
    for first, second in ((0, 2), (1, 3), (4, 5)):
        here[:] = first
        request = near.makeXferReq(
            operation=b.NIXL_WRITE,
            local_side=lists[first],
            local_indices=[0],
            remote_side=lists[second],
            remote_indices=[0],
            skip_desc_merg=True,
        )
        see(
            f"write {first}",
            lambda: (
                finish(request),
                until(lambda: np.array_equal(here, there)),
                near.releaseXferReq(request),
            ),
        )
    see("release lists", lambda: [near.releasedDlistH(handle) for handle in lists])
    see("invalidate", lambda: near.invalidateRemoteMD("far"))
    see("deregister", lambda: near.deregisterMem(descs=local, backends=[backend]))
