"""Whole and partial metadata, and the listener."""

import multiprocessing
import time

import numpy as np
from nixl import DRAM_SEG, nixlRegDList

from .tools import PATIENCE, Side, collect, finish, free_port, noise, pair, until

HOST = "127.0.0.1"


def another_region(side, seed):
    data = noise(4096, seed)
    return data, side.agent.register_memory([(data.ctypes.data, data.size, 0, "")], "DRAM")


def reads(near, name, data, registered):
    handle = near.agent.initialize_xfer("READ", near.descs((0, data.size)), registered.trim(), name)
    return finish(near.agent, handle), np.array_equal(near.data[: data.size], data)


def see_whole(see):
    near, far = Side("near"), Side("far")
    agent, blob = near.agent, far.agent.get_agent_metadata()
    see("type", lambda: type(blob))
    see("unknown", lambda: agent.check_remote_metadata("far"))
    see("connect unknown", lambda: agent.make_connection("far"))
    see("remove unknown", lambda: agent.remove_remote_agent("far"))
    see("add", lambda: [agent.add_remote_agent(blob), agent.add_remote_agent(blob)])
    see("add a bytearray", lambda: agent.add_remote_agent(bytearray(blob)))
    see("known", lambda: [agent.check_remote_metadata(name) for name in ("far", b"far", "near")])
    see(
        "covers",
        lambda: [agent.check_remote_metadata("far", far.descs((at, 8))) for at in (0, 65530)],
    )
    see("connect", lambda: [agent.make_connection("far"), agent.make_connection("far", ["UCX"])])
    see("connect to itself", lambda: agent.make_connection("near"))
    data, registered = another_region(far, 1)
    see("before the new blob", lambda: reads(near, "far", data, registered))
    near.meet(far)
    see("after the new blob", lambda: reads(near, "far", data, registered))
    agent.add_remote_agent(blob)
    see("after the old blob", lambda: reads(near, "far", data, registered))
    see("remove", lambda: (agent.remove_remote_agent(b"far"), agent.check_remote_metadata("far")))
    see("remove again", lambda: agent.remove_remote_agent("far"))
    see("after removing", lambda: near.request("READ", far, (0, 8)))
    agent.add_remote_agent(blob)
    see("added again", lambda: finish(agent, near.request("READ", far, (0, 8))))
    see("its own blob", lambda: near.meet(near))
    see("remove itself", lambda: agent.remove_remote_agent("near"))
    for label, bad in {
        "empty": b"",
        "rubbish": b"rubbish" * 20,
        "cut": blob[:-9],
        "none": None,
    }.items():
        see(label, lambda: agent.add_remote_agent(bad))


def see_after_removal(see):
    near, far = pair()
    agent = near.agent
    local = agent.prep_xfer_dlist("", near.descs((0, 8)))
    remote = agent.prep_xfer_dlist("far", far.descs((0, 8)))
    done, unposted = near.request("READ", far, (0, 8)), near.request("READ", far, (0, 8))
    finish(agent, done)
    agent.remove_remote_agent("far")
    see("state", lambda: agent.check_xfer_state(done))
    see("post", lambda: finish(agent, unposted))
    see("make", lambda: finish(agent, agent.make_prepped_xfer("READ", local, [0], remote, [0])))
    see("release", lambda: [done.release(), unposted.release(), remote.release()])


def see_restart(see):
    near, first = pair()
    finish(near.agent, near.request("READ", first, (0, 8)))
    second = Side("far")
    second.data[:] = 7
    see("without removing", lambda: near.meet(second))
    near.agent.remove_remote_agent("far")
    see("gone", lambda: near.agent.check_remote_metadata("far"))
    see("add", lambda: near.meet(second))
    see("read", lambda: reads(near, "far", second.data, second.registered))


def serve(pipe):
    side = Side("far")
    pipe.send((side.agent.get_agent_metadata(), side.registered.trim()))
    time.sleep(PATIENCE)


def see_death(see):
    ours, theirs = multiprocessing.Pipe()
    target = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
    target.start()
    blob, remote = ours.recv()
    near = Side("near")
    agent = near.agent
    agent.add_remote_agent(blob)
    handle = agent.initialize_xfer("READ", near.registered.trim(), remote, "far")
    see("alive", lambda: finish(agent, handle))
    target.kill()
    target.join()
    see("dead", lambda: finish(agent, handle))
    see("known", lambda: agent.check_remote_metadata("far"))
    see("release", handle.release)
    see("remove", lambda: agent.remove_remote_agent("far"))
    see("same blob", lambda: agent.add_remote_agent(blob))


def see_partial(see):
    near, far = Side("near"), Side("far")
    agent, partial = near.agent, far.agent.get_partial_agent_metadata
    one, two, three = (another_region(far, seed) for seed in (1, 2, 3))
    see("without connection", lambda: Side("third").agent.add_remote_agent(partial(one[1])))
    see("no regions", lambda: agent.add_remote_agent(partial(nixlRegDList(DRAM_SEG))))
    see("notifies", lambda: (agent.send_notif("far", b"hello"), collect(far.agent, 1)))
    see("nothing yet", lambda: reads(near, "far", *one))
    see("first", lambda: (agent.add_remote_agent(partial(one[1], True)), reads(near, "far", *one)))
    see(
        "second",
        lambda: (agent.add_remote_agent(partial(two[1], False, ["UCX"])), reads(near, "far", *two)),
    )
    see("merged", lambda: reads(near, "far", *one))
    see("left out", lambda: reads(near, "far", *three))
    see("a part", lambda: type(partial(agent.get_reg_descs([(far.base, 8, 0, "")], "DRAM"))))
    far.agent.deregister_memory(three[1])
    see("not registered", lambda: type(partial(three[1])))


def see_listener(see):
    ports = {"near": free_port(), "far": free_port()}
    near, far = (Side(n, enable_listen_thread=True, listen_port=p) for n, p in ports.items())
    knows = near.agent.check_remote_metadata
    see(
        "fetch",
        lambda: (
            near.agent.fetch_remote_metadata("far", HOST, ports["far"]),
            until(lambda: knows("far")),
        ),
    )
    see("read", lambda: reads(near, "far", far.data, far.registered))
    see(
        "send",
        lambda: (
            near.agent.send_local_metadata(HOST, ports["far"]),
            until(lambda: far.agent.check_remote_metadata("near")),
        ),
    )
    data, registered = another_region(far, 1)
    see(
        "send a part",
        lambda: far.agent.send_partial_agent_metadata(registered, True, [], HOST, ports["near"]),
    )
    see(
        "has the part",
        lambda: (
            until(lambda: knows("far", registered.trim())),
            reads(near, "far", data, registered),
        ),
    )
    see(
        "invalidate",
        lambda: (
            far.agent.invalidate_local_metadata(HOST, ports["near"]),
            until(lambda: not knows("far")),
        ),
    )
    see(
        "nobody there",
        lambda: (near.agent.fetch_remote_metadata("x", HOST, free_port()), knows("x")),
    )
    see("port in use", lambda: Side("third", enable_listen_thread=True, listen_port=ports["far"]))


def see_without_listener(see):
    agent = Side("a").agent
    see("etcd send", agent.send_local_metadata)
    see("etcd fetch", lambda: agent.fetch_remote_metadata("b"))
    see("etcd invalidate", agent.invalidate_local_metadata)
    port = free_port()
    far = Side("far", enable_listen_thread=True, listen_port=port)
    see(
        "fetch",
        lambda: (
            agent.fetch_remote_metadata(far.name, HOST, port),
            until(lambda: agent.check_remote_metadata("far"), 3),
        ),
    )
