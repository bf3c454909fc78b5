"""Who keeps what alive: references, the collector, the interpreter's exit and fork."""

import gc
import os
import sys
import weakref

import farcopy
import numpy as np
import pytest
from farcopy import READ
from others import pattern, run_script, wait_until


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("end", ["deregister", "close", "drop"])
def test_registered_memory_lives_until_its_region_ends(end):
    agent = farcopy.Agent()
    memory = pattern(1 << 20)
    alive = weakref.ref(memory)
    region = agent.register(memory)
    block = region.describe()
    del memory
    if end != "deregister":
        del region
    gc.collect()
    copy = np.zeros(1 << 20, np.uint8)
    agent.read(agent.register(copy), None, block)
    assert np.array_equal(copy, alive())

    if end == "deregister":
        region.deregister()
    elif end == "close":
        agent.close()
    else:
        del agent
    assert alive() is None


def test_registered_memory_cannot_be_resized(agent):
    memory = bytearray(64)
    with agent.register(memory), pytest.raises(BufferError):
        memory.extend(bytes(1 << 20))
    memory.extend(bytes(1 << 20))


def test_a_raw_address_keeps_its_owner(agent):
    memory = np.zeros(64)
    alive = weakref.ref(memory)
    region = agent.register(*farcopy.block_of(memory), owner=memory)
    del memory
    assert alive() is not None
    region.deregister()
    assert alive() is None


def test_an_allocation_outlasts_a_region_that_names_its_address(agent):
    copy = np.zeros(4096, np.uint8)
    local = agent.register(copy)
    before = descriptors()
    memory = farcopy.allocate(4096)
    memoryview(memory)[:] = pattern(4096)
    region = agent.register(memory.address, len(memory))
    del memory
    agent.read(local, None, region)
    assert np.array_equal(copy, pattern(4096))
    held = descriptors()
    region.deregister()
    assert before <= descriptors() == held - 1


def test_a_transfer_keeps_its_unregistered_arrays(agent, partner):
    peer, remote = partner.share(agent, 1 << 18)
    memory = bytearray(1 << 18)
    with agent.create_transfer(READ, [memory], peer, remote) as transfer:
        with pytest.raises(BufferError):
            memory.clear()
        assert transfer.post().wait()
    assert memory == bytes(pattern(1 << 18))
    agent.write([bytes(1 << 18)], peer, remote)
    assert not partner("memory.any()")

    with pytest.raises(farcopy.PermissionDeniedError):
        agent.read([bytes(1 << 18)], peer, remote)
    with pytest.raises(farcopy.RangeError, match="registered"):
        agent.read([memory, farcopy.block_of(memory)], peer, [remote, remote])
    memory.clear()


def test_a_handle_keeps_its_agent():
    agent = farcopy.Agent()
    alive = weakref.ref(agent)
    memory = bytearray(3)
    transfer = agent.create_transfer(READ, agent.register(memory), None, agent.register(b"abc"))
    del agent
    assert transfer.post().wait()
    assert memory == b"abc"
    del transfer
    assert alive() is None


def test_cycles_are_collected():
    class Owner(bytearray):
        pass

    owner = Owner(64)
    owner.agent = agent = farcopy.Agent()
    owner.region = agent.register(owner, owner=owner)
    owner.peer = agent.add_peer(agent.metadata())
    owner.queue = agent.create_queue()
    agent.create_transfer(READ, [], None, [], queue=owner.queue, tag=owner).post()
    alive = weakref.ref(agent)
    del owner, agent
    gc.collect()
    assert alive() is None
    assert not [each for each in gc.get_objects() if isinstance(each, Owner)]


def test_freed_handles_refuse_work(agent):
    memory = bytearray(8)
    with farcopy.Agent() as stranger:
        blob = stranger.metadata()
    for close_agent in (False, True):
        region = agent.register(memory)
        peer = agent.add_peer(blob)
        blocks = agent.create_list(region)
        queue = agent.create_queue()
        transfer = agent.make_transfer(READ, blocks, [], blocks, [], queue=queue)
        uses = {region: region.describe, peer: peer.regions, transfer: transfer.post}
        uses[queue] = queue.wait
        uses[blocks] = lambda blocks=blocks: agent.make_transfer(READ, blocks, [], blocks, [])
        if close_agent:
            agent.close()
            uses[agent] = agent.metadata
        for handle, use in uses.items():
            if not close_agent:
                with handle, handle:
                    assert not handle.closed
                assert handle.closed
            with pytest.raises(farcopy.ClosedError):
                use()
        assert list(queue) == []


def test_nothing_leaks():
    memory, tag = bytearray(64), object()

    def cycle():
        with farcopy.Agent(threads=1) as agent:
            for _ in range(25):
                with agent.register(memory, owner=tag) as region, agent.create_queue() as queue:
                    peer = agent.add_peer(agent.metadata([region]))
                    blocks = agent.create_list([(region.address, 8, 0, 8, 8)], peer)
                    transfer = agent.make_transfer(
                        READ, blocks, [0], blocks, np.ones(1, int), queue=queue, tag=tag
                    )
                    transfer.post().wait()
                    agent.notify(None, "hello")
                    assert len(queue.wait() + agent.queue().wait()) == 2
                    transfer.describe(), transfer.results(), agent.describe(), peer.regions()
                    with pytest.raises(farcopy.RangeError):
                        agent.make_transfer(READ, blocks, [8], blocks, [0], tag=tag, paths="ring")

    def usage():
        gc.collect()
        return descriptors(), sys.getrefcount(memory), sys.getrefcount(tag)

    threads = len(os.listdir("/proc/self/task"))
    for _ in range(3):
        cycle()
    before, blocks = usage(), sys.getallocatedblocks()
    for _ in range(20):
        cycle()
    assert usage() == before
    assert sys.getallocatedblocks() - blocks < 250  # one leak in the loop would make 500
    wait_until(lambda: len(os.listdir("/proc/self/task")) <= threads)


BUSY = """
import os, sys, threading, farcopy
agent, owner = farcopy.Agent(), farcopy.Agent()
memory, source = farcopy.allocate(8 << 20), bytearray(b"x") * (8 << 20)
local, remote = agent.register(memory), owner.register(source).describe()
peer = agent.add_peer(owner.metadata())
agent.read(local, peer, remote)
"""


def test_exit_with_live_objects():
    run_script(
        BUSY
        + """
queue = agent.create_queue()
cycle = [agent.create_transfer(farcopy.READ, local, peer, remote, queue=queue).post()]
cycle.append(cycle)
sys.kept = agent.create_transfer(farcopy.WRITE, local, peer, remote).post()
"""
    )


def test_exit_while_daemon_threads_are_inside_calls():
    run_script(
        BUSY
        + """
spare = farcopy.allocate(8 << 20)  # a newer region over `memory` would serve the transfers
started = threading.Barrier(5)
def repeat(work):
    started.wait()
    while True:
        work()
for work in (
    lambda: agent.read(local, peer, remote),
    lambda: agent.create_transfer(farcopy.WRITE, local, peer, remote).post().wait(),
    lambda: agent.register(spare).deregister(),
    agent.queue().wait,
):
    threading.Thread(target=repeat, args=(work,), daemon=True).start()
started.wait()
agent.read(local, peer, remote)
"""
    )


def test_exit_cuts_off_no_transfer_that_a_daemon_thread_has_posted():
    run_script(
        BUSY
        + """
posted, started = [], threading.Event()
def post():
    while True:
        posted.append(agent.create_transfer(farcopy.WRITE, local, peer, remote).post())
        if len(posted) > 20:
            started.set()
            posted.pop(0).wait()
threading.Thread(target=post, daemon=True).start()
started.wait()
"""
    )


def test_an_exit_handler_can_use_an_agent_made_after_it():
    source = """
        import atexit
        atexit.register(lambda: print(agent.closed))
        import farcopy
        atexit.register(lambda: agent.notify(None, b"bye") or print(agent.queue().wait()[0][2]))
        agent = farcopy.Agent()
        """
    assert run_script(source) == "b'bye'\nTrue\n"


@pytest.mark.skipif(
    "libasan" in os.environ.get("LD_PRELOAD", ""),
    reason="AddressSanitizer's own locks are not safe across a fork",
)
def test_fork_during_traffic():
    run_script(
        BUSY
        + """
import gc, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # of fork beside threads
stop = threading.Event()
def traffic():
    while not stop.is_set():
        agent.read(local, peer, remote)
thread = threading.Thread(target=traffic)
thread.start()
for turn in range(4):
    transfer = agent.create_transfer(farcopy.READ, local, peer, remote).post()
    if os.fork() == 0:
        for use in (agent.metadata, transfer.wait, peer.describe, local.describe):
            try:
                use()
                os._exit(1)
            except farcopy.ForkedError:
                pass
        if turn % 2:
            local.deregister(), transfer.release(), agent.close()
            del agent, owner, local, peer, transfer, memory
            gc.collect()
        own, copy = farcopy.Agent(), bytearray(3)
        own.read(own.register(copy), None, own.register(b"abc"))
        sys.exit(copy != b"abc")
    assert os.wait()[1] == 0
    assert transfer.wait()
stop.set()
thread.join()
source[:3] = b"new"
agent.read(local, peer, remote)
assert bytes(memory) == source
"""
    )


def test_many_views_are_registered_and_deregistered_together(agent):
    pool = pattern(1000 * 64)
    views = [pool[at : at + 64] for at in range(0, len(pool), 64)]
    views[500] = bytes(views[500])
    with pytest.raises(farcopy.InvalidError, match="length"):
        agent.register_blocks([*views, pool[:0]])
    assert agent.describe().regions == 0

    regions = agent.register_blocks(views)
    assert [at for at, region in enumerate(regions) if region.describe().read_only] == [500]
    with farcopy.Agent() as stranger, pytest.raises(farcopy.InvalidError, match="another agent"):
        agent.deregister([*regions, stranger.register(pool)])
    assert agent.describe().regions == 1000
    alive = weakref.ref(pool)
    del pool, views
    regions[3].deregister()
    agent.deregister(regions + regions)
    gc.collect()
    assert agent.describe().regions == 0 and alive() is None
