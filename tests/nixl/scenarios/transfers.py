"""Registering memory and moving it."""

import mmap
import time

import numpy as np
from nixl import DRAM_SEG, nixlXferDList

from .tools import Side, collect, finish, pair, until


def see_registering(see):
    side = Side("a")
    agent, base = side.agent, side.base

    def register(*rows, kind="DRAM", **more):
        return agent.register_memory(list(rows), kind, **more)

    see("result", lambda: (type(side.registered), side.registered.trim().descCount()))
    see("text is kept", lambda: register((base, 8, 0, "note"))[0][1:])
    see("array", lambda: agent.register_memory(side.grid(16, 4), "cpu").descCount())
    see("triples", lambda: register((base, 8, 0)))
    see("no type", lambda: register((base, 8, 0, ""), kind=None))
    see("no rows", lambda: agent.register_memory(side.grid(16, 0), "DRAM"))
    see("no bytes", lambda: agent.deregister_memory(register((base, 0, 0, ""))))
    see("null and empty", lambda: agent.deregister_memory(register((0, 0, 0, ""))))
    see("host as GPU", lambda: type(register((base, 8, 0, ""), kind="VRAM")))
    for kind in ("FILE", "BLOCK", "OBJ"):
        see(kind, lambda: register((0, 8, 0, ""), kind=kind))
    see("named backend", lambda: type(register((base, 24, 0, ""), backends=["UCX"])))
    see("absent backend", lambda: register((base, 24, 0, ""), backends=["POSIX"]))
    twice = [register((base, 40, 0, "")) for _ in range(2)]
    for attempt in ("first", "second", "third"):
        see(f"deregister {attempt}", lambda: agent.deregister_memory(twice[0]))
    register((base, 48, 0, "one"))
    see(
        "deregister by value",
        lambda: agent.deregister_memory(agent.get_reg_descs([(base, 48, 0, "two")], "DRAM")),
    )
    see(
        "deregister a part",
        lambda: agent.deregister_memory(agent.get_reg_descs([(base, 7, 0, "")], "DRAM")),
    )
    see("deregister rows", lambda: agent.deregister_memory([(base, 8, 0, "note")]))
    mixed = agent.get_reg_descs([(base, 56, 0, ""), (base, 57, 0, "")], "DRAM")
    known = register((base, 56, 0, ""))
    see("deregister half known", lambda: agent.deregister_memory(mixed))
    see("the known half", lambda: agent.deregister_memory(known))
    see("query memory", lambda: agent.query_memory([(base, 8, 0, "")], "UCX", "DRAM"))


def see_one_step(see):
    near, far = pair()
    agent = near.agent
    for operation, start in (("READ", 0), ("WRITE", 30000)):
        wanted = [near.data.copy(), far.data.copy()]
        blocks = [(start + 9000, 5001), (start + 1, 3)]
        for at, length in blocks:
            wanted[operation == "WRITE"][at : at + length] = wanted[operation == "READ"][
                at : at + length
            ]
        handle = near.request(operation, far, *blocks)
        see(f"{operation} handle", lambda: (handle, type(handle._handle)))
        see(f"{operation} unposted", lambda: agent.check_xfer_state(handle))
        see(operation, lambda: (finish(agent, handle), agent.check_xfer_state(handle)))
        see(f"{operation} bytes", lambda: np.array_equal(wanted, [near.data, far.data]))
    see("backend", lambda: agent.query_xfer_backend(handle))
    see("cost", lambda: [type(part) for part in agent.estimate_xfer_cost(handle)])
    see("cost method", lambda: agent.estimate_xfer_cost(handle)[2])
    see("release", lambda: [agent.release_xfer_handle(handle), handle.release()])

    def attempt(local, remote, name="far", operation="READ", **more):
        return finish(agent, agent.initialize_xfer(operation, local, remote, name, **more))

    here, there = near.descs((0, 8)), far.descs((0, 8))
    see("name as bytes", lambda: attempt(here, there, b"far"))
    see("named backend", lambda: attempt(here, there, backends=["UCX"]))
    see("absent backend", lambda: attempt(here, there, backends=["POSIX"]))
    see("operation", lambda: attempt(here, there, operation="COPY"))
    see("stranger", lambda: attempt(here, there, "nobody"))
    see("no name", lambda: attempt(here, near.descs((8, 8)), ""))
    see("counts differ", lambda: attempt(here, far.descs((0, 4), (4, 4))))
    see("lengths differ", lambda: attempt(here, far.descs((0, 9))))
    see("local outside", lambda: attempt(near.descs((65530, 8)), there))
    see("remote outside", lambda: attempt(here, far.descs((65530, 8))))
    see("no blocks", lambda: attempt(nixlXferDList(DRAM_SEG), nixlXferDList(DRAM_SEG)))
    see("empty block", lambda: attempt(near.descs((0, 0), (8, 8)), far.descs((0, 0), (8, 8))))
    see("rows", lambda: attempt([(near.base, 8, 0)], there))
    see("registration list", lambda: attempt(near.registered, far.registered))
    see("trimmed", lambda: attempt(near.registered.trim(), far.registered.trim()))
    see("other device", lambda: attempt(here, agent.get_xfer_descs([(far.base, 8, 1)], "DRAM")))
    see("other type", lambda: attempt(here, agent.get_xfer_descs([(far.base, 8, 0)], "VRAM")))
    see("to itself", lambda: attempt(near.descs((0, 64)), near.descs((64, 64)), "near"))
    see("its own bytes", lambda: np.array_equal(near.data[:64], near.data[64:128]))
    agent.deregister_memory(near.registered)
    see("deregistered", lambda: attempt(here, there))


def see_prepared(see):
    near, far = pair()
    agent = near.agent
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", near.grid(256, 64), "DRAM")
    remote = agent.prep_xfer_dlist("far", far.grid(256, 64), "DRAM")
    see("handle", lambda: (local, type(local._handle)))

    def attempt(here, there, first=local, second=remote, **more):
        return finish(agent, agent.make_prepped_xfer("READ", first, here, second, there, **more))

    def picks(indices):
        near.data[:] = 0
        attempt(indices, [7, 9])
        wanted = far.data.reshape(-1, 256)[[7, 9]]
        return np.array_equal(near.data.reshape(-1, 256)[[5, 2]], wanted)

    see("list", lambda: picks([5, 2]))
    see("tuple", lambda: picks((5, 2)))
    see("range", lambda: picks(range(5, 1, -3)))
    see("numpy integers", lambda: picks(list(np.array([5, 2]))))
    for dtype in ("int32", "uint32", "int64", "uint64", "int16", "float64"):
        see(dtype, lambda: picks(np.array([5, 2], dtype)))
    see("strided", lambda: picks(np.array([5, 0, 2, 0], np.int32)[::2]))
    see("matrix", lambda: picks(np.array([[5, 2]], np.int32)))
    see("floats", lambda: picks([5.0, 2.0]))
    see("none", lambda: attempt(None, None))
    see("no indices", lambda: attempt([], []))
    see("counts differ", lambda: attempt([0], [0, 1]))
    see("local outside", lambda: attempt([64], [0]))
    see("remote outside", lambda: attempt([0], [64]))
    see("negative", lambda: attempt([-1], [0]))
    see("no merging", lambda: attempt([0, 1], [0, 1], skip_desc_merge=True, backends=["UCX"]))
    see("swapped", lambda: attempt([0], [0], remote, local))
    see("both local", lambda: attempt([0], [1], local, local))
    own = agent.prep_xfer_dlist("near", near.grid(256, 64), "DRAM")
    see("to itself", lambda: attempt([0], [1], local, own))
    see("own name as local", lambda: attempt([0], [1], own, remote))
    see(
        "empty name as local",
        lambda: attempt([0], [1], agent.prep_xfer_dlist("", near.descs((0, 256)))),
    )
    see(
        "lengths differ",
        lambda: attempt([0], [0], local, agent.prep_xfer_dlist("far", far.descs((0, 8)))),
    )
    see("stranger", lambda: agent.prep_xfer_dlist("nobody", far.descs((0, 8))))
    see("outside", lambda: agent.prep_xfer_dlist("far", far.descs((65530, 8))))
    see("no type", lambda: agent.prep_xfer_dlist("far", far.grid(8, 1)))
    see("no rows", lambda: agent.prep_xfer_dlist("far", far.grid(8, 0), "DRAM"))
    see("triples", lambda: agent.prep_xfer_dlist(b"far", [(far.base, 8, 0)], "DRAM"))
    see("release", lambda: [agent.release_dlist_handle(own), own.release()])
    handle = agent.make_prepped_xfer("WRITE", local, [0], remote, [0])
    local.release()
    remote.release()
    see("outlives its lists", lambda: finish(agent, handle))


def see_runs(see):
    near, far = pair()
    agent = near.agent

    def prepare(*rows, dtype=np.uint64, kind="DRAM"):
        runs = np.array(
            [(far.base + at, n, 0, stride, count) for at, n, stride, count in rows], dtype
        )
        return agent.prep_xfer_dlist("far", runs, kind)

    local = agent.prep_xfer_dlist("", near.grid(16, 4), "DRAM")
    remote = prepare((0, 16, 100, 3), (1000, 16, 32, 2))
    handle = agent.make_prepped_xfer("READ", local, [0, 1, 2], remote, [4, 2, 3])
    wanted = np.concatenate([far.data[at : at + 16] for at in (1032, 200, 1000)])
    see("read", lambda: (finish(agent, handle), np.array_equal(near.data[:48], wanted)))
    see("past the blocks", lambda: agent.make_prepped_xfer("READ", local, [0], remote, [5]))
    see("int64", lambda: prepare((0, 16, 100, 3), dtype=np.int64))
    see("no type", lambda: prepare((0, 16, 100, 3), kind=None))
    see("outside", lambda: prepare((0, 16, 40000, 3)))
    see("no count", lambda: prepare((0, 16, 100, 0)))
    see("overlapping", lambda: prepare((0, 16, 8, 3)))
    see("no stride", lambda: prepare((0, 16, 0, 1)))


def see_notifications(see):
    near, far = pair()
    agent = near.agent
    see("none", far.agent.get_new_notifs)
    handle = near.request("WRITE", far, (0, 64), message=b"first\0\xff")
    see("with a transfer", lambda: (finish(agent, handle), collect(far.agent, 1)))
    see("kept", lambda: (finish(agent, handle), collect(far.agent, 1)))
    see("replaced", lambda: (finish(agent, handle, "second"), collect(far.agent, 1)))
    see("kept once replaced", lambda: (finish(agent, handle), collect(far.agent, 1)))
    quiet = near.request("READ", far, (0, 64))
    see("none with a transfer", lambda: (finish(agent, quiet), far.agent.get_new_notifs()))
    see("alone", lambda: (agent.send_notif("far", "é"), collect(far.agent, 1)))
    see("empty", lambda: (agent.send_notif(b"far", b""), collect(far.agent, 1)))
    see("backend", lambda: (agent.send_notif("far", b"x", "UCX"), collect(far.agent, 1)))
    see(
        "in order",
        lambda: ([agent.send_notif("far", str(i)) for i in range(20)], collect(far.agent, 20)),
    )
    see("to itself", lambda: (agent.send_notif("near", b"me"), collect(agent, 1)))
    see("stranger", lambda: agent.send_notif("nobody", b"x"))
    see("back to the sender", lambda: far.agent.send_notif("near", b"x"))
    see("number", lambda: agent.send_notif("far", 5))
    for message in (b"tag-1", b"a-tag-2", b"tag-3"):
        agent.send_notif("far", message)
    see("gathered", lambda: until(lambda: len(far.agent.update_notifs().get("near", ())) == 3))
    done = far.agent.check_remote_xfer_done
    see("by prefix", lambda: [done("near", b"tag") for _ in range(3)])
    see("left", far.agent.update_notifs)
    see("not new", far.agent.get_new_notifs)
    see("tag as text", lambda: done("near", "a-tag"))
    see("sender as bytes", lambda: done(b"near", b"nothing"))
    see("within", lambda: [done("near", b"tag", tag_is_prefix=False), done("nobody", b"tag")])
    see("emptied", lambda: far.agent.notifs)


def see_telemetry(see):
    for captured in (True, False):
        near, far = pair(capture_telemetry=captured)
        handle = near.request("READ", far, (0, 100), (1000, 28))

        def telemetry():
            return near.agent.get_xfer_telemetry(handle)

        see(f"{captured} unposted", telemetry)
        slack = 500_000  # the wheel's clock only approximates the kernel's
        before = time.monotonic_ns() // 1000 - slack
        finish(near.agent, handle)
        after = time.monotonic_ns() // 1000 + slack
        see(
            f"{captured} sizes",
            lambda: (telemetry(), telemetry().totalBytes, telemetry().descCount),
        )
        if captured:
            t = telemetry()
            see("types", lambda: [type(t.startTime), type(t.postDuration), type(t.xferDuration)])
            see("clock", lambda: before <= t.startTime <= t.startTime + t.xferDuration <= after)
            see("post within transfer", lambda: 0 <= t.postDuration <= t.xferDuration)
            handle = near.request("READ", far, (0, 100), (100, 28))
            see("neighbours", lambda: (finish(near.agent, handle), telemetry().descCount))
            lists = [
                near.agent.prep_xfer_dlist(n, s.grid(8, 4), "DRAM")
                for n, s in (("", near), ("far", far))
            ]
            handle = near.agent.make_prepped_xfer("READ", lists[0], [0, 1], lists[1], [0, 1])
            see("prepared neighbours", lambda: (finish(near.agent, handle), telemetry().descCount))


def see_read_only_memory(see):
    near, far = Side("near"), Side("far")
    far.data.tofile("weights")
    with open("weights", "rb") as file:
        weights = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
    registered = far.agent.register_memory([(weights.ctypes.data, weights.size, 0, "")], "DRAM")
    near.meet(far)
    handle = near.agent.initialize_xfer("READ", near.registered.trim(), registered.trim(), "far")
    see("read", lambda: (finish(near.agent, handle), np.array_equal(near.data, weights)))


def see_views(see):
    side = Side("a")
    see("prepare", lambda: type(side.agent.prep_mem_view(side.descs((0, 8)))))
