"""The POSIX backend."""

import os

import numpy as np

from .tools import Side, finish, noise

SIZE = 1 << 16


def storage(**config):
    return Side("a", SIZE, backends=["POSIX"], **config)


def move(side, operation, blocks, file, name="a", **more):
    remote = side.agent.get_xfer_descs([(at, n, file) for at, n in blocks], "FILE")
    handle = side.agent.initialize_xfer(operation, side.descs(*blocks), remote, name, **more)
    return finish(side.agent, handle)


def see_descriptors(see):
    side = storage(capture_telemetry=True)
    agent = side.agent
    fd = os.open("data", os.O_RDWR | os.O_CREAT)
    registered = agent.register_memory([(0, SIZE, fd, "")], "FILE")
    see("write", lambda: move(side, "WRITE", [(4096, SIZE - 4096), (0, 4096)], fd))
    written = np.fromfile("data", np.uint8)
    see("on disk", lambda: np.array_equal(written, side.data))
    side.data[:] = 0
    see(
        "read",
        lambda: (move(side, "READ", [(3, 70)], fd), np.array_equal(side.data[3:73], written[3:73])),
    )
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", side.grid(4096, 16), "DRAM")
    remote = agent.prep_xfer_dlist("a", [(i * 4096, 4096, fd) for i in range(16)], "FILE")
    handle = agent.make_prepped_xfer("READ", local, [0], remote, [9])
    see(
        "prepared",
        lambda: (
            finish(agent, handle),
            np.array_equal(side.data[:4096], written[9 * 4096 :][:4096]),
        ),
    )
    see("backend", lambda: agent.query_xfer_backend(handle))
    see("telemetry", lambda: agent.get_xfer_telemetry(handle).totalBytes)
    see("cost", lambda: len(agent.estimate_xfer_cost(handle)))
    see("other file", lambda: move(side, "READ", [(0, 8)], fd + 50))
    see("other agent", lambda: move(side, "READ", [(0, 8)], fd, "b"))
    see("notification", lambda: move(side, "READ", [(0, 8)], fd, notif_msg=b"x"))
    see("notify", lambda: agent.send_notif("a", b"x"))
    see(
        "file as local",
        lambda: finish(
            agent, agent.initialize_xfer("READ", registered.trim(), side.registered.trim(), "a")
        ),
    )
    see("memory to memory", lambda: finish(agent, side.request("READ", side, (0, 8))))
    os.truncate("data", 100)
    see("short read", lambda: move(side, "READ", [(0, 4096)], fd))
    see("deregister", lambda: agent.deregister_memory(registered))
    see("deregistered", lambda: move(side, "READ", [(0, 8)], fd))
    see("still open", lambda: os.fstat(fd).st_size)
    see("closed descriptor", lambda: type(agent.register_memory([(0, 8, 999, "")], "FILE")))
    agent.register_memory([(0, 100, fd, "any text")], "FILE")
    see("past the region", lambda: move(side, "WRITE", [(0, 101)], fd))
    agent.register_memory([(0, 0, fd, "")], "FILE")
    see("no bound", lambda: move(side, "WRITE", [(0, 4096)], fd))
    reader = os.open("data", os.O_RDONLY)
    agent.register_memory([(0, SIZE, reader, "")], "FILE")
    see("write to a reader", lambda: move(side, "WRITE", [(0, 8)], reader))


def see_paths(see):
    side = storage()
    agent, here = side.agent, os.getcwd()
    content = noise(SIZE, 5)
    content.tofile("old")

    def register(text, file):
        return agent.register_memory([(0, SIZE, file, text.replace("@", here))], "FILE")

    created = register("rw,create:@/new", 700)
    see(
        "create",
        lambda: (
            move(side, "WRITE", [(0, SIZE)], 700),
            np.array_equal(np.fromfile("new", np.uint8), side.data),
        ),
    )
    see("id in use", lambda: type(register("ro:@/old", 700)))
    see("deregister", lambda: agent.deregister_memory(created))
    register("ro,noatime:@/old", 0)
    see("read", lambda: (move(side, "READ", [(0, SIZE)], 0), np.array_equal(content, side.data)))
    see("write to ro", lambda: move(side, "WRITE", [(0, 8)], 0))
    texts = ["ro:@/missing", "rw:@/missing", "rw,create:@/old", "rw,sync,direct:@/old", "ro:old"]
    texts += ["ro,create:@/made"]
    for file, text in enumerate(texts, 800):
        see(text, lambda: type(register(text, file)))
    see("never truncated", lambda: os.path.getsize("old"))
    fd = os.open("old", os.O_RDONLY)
    for text in ("@/missing", "key:value", "rw,fast:@/missing", "create,rw:@/missing", "rw:"):
        see(
            f"descriptor with {text}",
            lambda: (type(register(text, fd)), move(side, "READ", [(0, 8)], fd)),
        )


def see_query(see):
    agent = storage().agent
    noise(123, 0).tofile("data")
    os.chmod("data", 0o640)
    os.utime("data", (1, 1_700_000_000.75))
    rows = [(0, 0, 0, text) for text in ("data", "missing", "", "ro:data", "data/below")]
    see("paths", lambda: agent.query_memory(rows, "POSIX", "FILE"))
    see("list", lambda: agent.query_memory(agent.get_reg_descs(rows[:1], "FILE"), "POSIX"))
    see("as memory", lambda: agent.query_memory(rows[:1], "POSIX", "DRAM"))
    see("absent backend", lambda: agent.query_memory(rows, "UCX", "FILE"))


def see_both_backends(see):
    side = Side("a", backends=["UCX", "POSIX"])
    agent = side.agent
    fd = os.open("data", os.O_RDWR | os.O_CREAT)
    agent.register_memory([(0, SIZE, fd, "")], "FILE")
    see("file", lambda: move(side, "WRITE", [(0, 8)], fd))
    see("file through UCX", lambda: move(side, "WRITE", [(0, 8)], fd, backends=["UCX"]))
    see("register through UCX", lambda: agent.register_memory([(0, 8, fd, "")], "FILE", ["UCX"]))
    see("memory", lambda: agent.query_xfer_backend(side.request("READ", side, (0, 8))))
    other = Side("b", backends=["UCX", "POSIX"])
    see("metadata", lambda: other.meet(side))
    see("a peer's file", lambda: move(other, "READ", [(0, 8)], fd))
