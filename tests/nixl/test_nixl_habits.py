"""What NIXL's clients do that a naive copy would not survive."""

import ctypes
import gc
import os
import pickle
import sys
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import nixl
import numpy as np
import pytest
from scenarios.tools import Side, collect, finish, noise, pair, until

MIB = 1 << 20


def checksum(side):
    return zlib.crc32(side.data)


def notifications(side, count):
    return collect(side.agent, count)


def knows(side, name):
    return side.agent.check_remote_metadata(name)


def sessions(side):
    return core_of(side.agent).describe().sessions


def core_of(agent):
    return agent.agent._network.agent


def test_a_target_that_never_loaded_the_sender_serves_it_and_sees_its_name(apart, path):
    near, far = apart()
    assert finish(near.agent, near.request("WRITE", far, (0, 1 << 16), message=b"sent")) == "DONE"
    assert far.call(notifications, 1) == {"near": [b"sent"]}
    assert far.call(checksum) == checksum(near)
    assert not far.call(knows, "near")


def hold_the_gil(side, fifo):
    """A PyDLL call keeps the GIL, and this one lasts until a byte comes."""
    with open(fifo, "rb", buffering=0) as pipe:
        return ctypes.PyDLL(None).read(pipe.fileno(), ctypes.create_string_buffer(1), 1)


def test_a_target_that_holds_the_gil_is_read_and_written(apart, path, tmp_path):
    near, far = apart(8 * MIB)
    os.mkfifo(tmp_path / "fifo")
    far.begin(hold_the_gil, tmp_path / "fifo")
    with open(tmp_path / "fifo", "wb", buffering=0) as pipe:
        time.sleep(0.05)
        sent = near.data.copy()
        assert finish(near.agent, near.request("WRITE", far, (0, 8 * MIB), message=b"x")) == "DONE"
        near.data[:] = 0
        assert finish(near.agent, near.request("READ", far, (0, 8 * MIB))) == "DONE"
        assert np.array_equal(near.data, sent)
        pipe.write(b"!")
    assert far.result() == 1


def test_threads_share_an_agent_whatever_its_sync_mode(path):
    near, far = pair(sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_NONE)
    agent, rounds = near.agent, 60

    def work(number):
        for turn in range(rounds):
            copy = np.zeros(4096, np.uint8)
            registered = agent.register_memory([(copy.ctypes.data, 4096, 0, "")], "DRAM")
            near.meet(far)
            tag = b"%d-%d;" % (number, turn)
            remote = far.descs((4096 * number, 4096))
            handle = agent.initialize_xfer("READ", registered.trim(), remote, "far", tag)
            assert finish(agent, handle) == "DONE"
            assert until(lambda tag=tag: far.agent.check_remote_xfer_done("near", tag))
            assert np.array_equal(copy, far.data[4096 * number :][:4096])
            agent.deregister_memory(registered)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert far.agent.update_notifs() == {"near": []}


def test_a_call_that_waits_lets_go_of_the_gil(apart):
    near, far = apart()
    far.stop()
    near.agent.send_notif("far", b"late")
    resumer = threading.Timer(0.2, far.resume)
    resumer.start()
    core = core_of(near.agent)
    assert core.flush_notifications(core.find_peer("far"))  # waits for that thread
    resumer.join()
    assert far.call(notifications, 1) == {"near": [b"late"]}


def fetch(agent, blob, remote, size):
    """What Ray does for every object."""
    copy = np.empty(size, np.uint8)
    registered = agent.register_memory([(copy.ctypes.data, size, 0, "")], "DRAM")
    name = agent.add_remote_agent(blob)
    handle = agent.initialize_xfer("READ", registered.trim(), remote, name, b"UUID")
    state = agent.transfer(handle)
    while state == "PROC":
        state = agent.check_xfer_state(handle)
    agent.release_xfer_handle(handle)
    agent.remove_remote_agent(name)
    agent.deregister_memory(registered)
    return zlib.crc32(copy)


def keep_reading(side, blob, base, rounds):
    """Reads all of the other's array into its own, never adding the other again."""
    side.agent.add_remote_agent(blob)
    remote = side.agent.get_xfer_descs([(base, side.data.size, 0)], "DRAM")
    handle = side.agent.initialize_xfer("READ", side.registered.trim(), remote, "near")
    return [finish(side.agent, handle) for _ in range(rounds)], checksum(side)


def test_removing_a_peer_leaves_its_own_transfers_running(apart, path, monkeypatch):
    monkeypatch.setattr("nixl._network.LINGER", 0)
    near, far = apart(16 * MIB)
    far.begin(keep_reading, near.agent.get_agent_metadata(), near.base, 20)
    while not far.pipe.poll():
        fetch(near.agent, far.blob, far.descs((0, 4096)), 4096)
    assert far.result() == (["DONE"] * 20, checksum(near))


def footprint(side):
    """Descriptors, mappings, threads and resident bytes."""
    side.agent.get_new_notifs()
    # Python's table of interned strings grows once, by a megabyte, after enough have come and gone.
    for number in range(100_000):
        sys.intern(f"passing {number}")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/maps") as maps, open("/proc/self/statm") as sizes:
        counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]
        resident = int(sizes.read().split()[1]) * os.sysconf("SC_PAGESIZE")
        return np.array([*counts, len(maps.readlines()), resident])


@pytest.mark.parametrize("rounds", [300, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", ["", "tcp"], ids=["default", "tcp"], indirect=True)
def test_rays_cycle_leaves_nothing_behind(apart, path, rounds):
    near, far = apart()
    remote, wanted = far.descs((0, 1 << 16)), far.call(checksum)

    def cycles(count):
        for _ in range(count // 100):
            for _ in range(100):
                assert fetch(near.agent, far.blob, remote, 1 << 16) == wanted
            # Or the allocators would keep the room of 10,000 notifications.
            assert far.call(notifications, 100) == {"near": [b"UUID"] * 100}

    def measure():
        assert until(lambda: far.call(sessions) == 0)
        return np.array([footprint(near), far.call(footprint)])

    cycles(100)
    before = measure()
    cycles(rounds)
    assert until(lambda: (measure() - before <= [0, 0, 8, MIB]).all(), 10), measure() - before


def test_a_full_queue_neither_stalls_transfers_nor_loses_their_notifications(monkeypatch):
    near = Side("near")
    monkeypatch.setenv("FARCOPY_NOTIFICATION_MEMORY", "4k")
    far = Side("far")
    near.meet(far)
    handle = near.request("READ", far, (0, 64), message=b"UUID")
    assert {finish(near.agent, handle) for _ in range(200)} == {"DONE"}
    assert core_of(far.agent).describe().notifications_received < 200
    assert collect(far.agent, 200) == {"near": [b"UUID"] * 200}


def test_the_default_queue_keeps_a_long_backlog():
    side = Side("near")
    messages = [b"%064d" % number for number in range(100_000)]
    for message in messages:
        side.agent.send_notif("near", message)
    assert side.agent.get_new_notifs() == {"near": messages}


def test_handles_free_themselves_and_may_be_released_twice():
    near, far = pair()
    raw = near.agent.agent
    local, remote = (
        near.agent.prep_xfer_dlist(n, s.descs((0, 8))) for n, s in (("", near), ("far", far))
    )
    handle = near.agent.make_prepped_xfer("READ", local, [0], remote, [0])
    transfer = raw._requests[handle._handle].transfer
    for _ in range(2):
        near.agent.release_dlist_handle(local)
    del handle, local, remote
    assert transfer.closed
    assert (raw._requests, raw._lists) == ({}, {})


@pytest.mark.parametrize("how", ["release", "collect"])
def test_releasing_in_flight_cancels_and_the_memory_may_go_at_once(apart, path, how):
    near, far = apart(64 * MIB)
    agent = near.agent
    assert finish(agent, near.request("READ", far, (0, 64))) == "DONE"
    handle = near.request("READ", far, (0, 64 * MIB))
    # On a busy host it may end before this thread runs again.
    assert any(agent.transfer(handle) == "PROC" for _ in range(100))
    if how == "release":
        agent.release_xfer_handle(handle)
        agent.release_xfer_handle(handle)
    del handle
    agent.deregister_memory(near.registered)
    near.data[:] = 0
    assert fetch(agent, far.blob, far.descs((0, 64 * MIB)), 64 * MIB) == far.call(checksum)
    assert not near.data.any()


def stalled_read(apart):
    """The caller must keep `near`, whose array is registered by its address alone."""
    near, far = apart(MIB)
    far.stop()
    handle = near.request("READ", far, (0, MIB))
    assert near.agent.transfer(handle) == "PROC"
    return near, far, handle


@pytest.mark.parametrize("released", [False, True])
def test_the_log_names_a_transfer_that_was_cancelled_by_dropping_it(apart, log, released):
    _near, _, handle = stalled_read(apart)
    if released:
        handle.release()
    del handle
    assert log.text.count("its handle was dropped while it ran") == (not released)


@pytest.mark.parametrize("ending", ["resume", "kill"])
def test_the_log_names_a_dropped_transfer_that_had_failed_unseen(apart, log, ending):
    near, far, handle = stalled_read(apart)
    transfer = near.agent.agent._requests[handle._handle].transfer
    getattr(far, ending)()
    assert until(lambda: transfer.describe().state.name == "ENDED")
    del handle
    assert log.text.count("failed, and nobody saw it") == (ending == "kill")
    assert "dropped" not in log.text


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


def test_lists_pickle_but_are_never_serialized_as_pickles(tmp_path):
    agent = Side("near").agent
    for descs in (agent.get_reg_descs([(1, 2, 3, "a")], "FILE"), nixl.nixlXferDList(nixl.VRAM_SEG)):
        assert descs
        assert pickle.loads(pickle.dumps(descs)) == descs
        assert agent.deserialize_descs(agent.get_serialized_descs(descs)) == descs
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1):
        with pytest.raises(nixl.nixlInvalidParamError):
            agent.deserialize_descs(pickle.dumps(Trap(tmp_path / "ran"), protocol))
    assert not (tmp_path / "ran").exists()


def test_a_finished_handle_is_posted_again_with_its_notification(apart, path):
    near, far = apart()
    handle = near.request("WRITE", far, (0, 1 << 16), message=b"a")
    for seed, message in enumerate([b"", b"", b"b", b""]):
        near.data[:] = noise(1 << 16, seed)
        assert finish(near.agent, handle, message) == "DONE"
        assert far.call(checksum) == checksum(near)
    assert far.call(notifications, 4) == {"near": [b"a", b"a", b"b", b"b"]}


def test_the_raw_agent_is_replaced_by_one_of_the_same_name(path):
    far = Side("far")
    agent = nixl.nixl_agent("near", nixl.nixl_agent_config(backends=["UCX"]))
    first, agent.agent = agent.agent, nixl.nixlAgent("near", nixl.nixlAgentConfig(True))
    agent.create_backend("UCX")
    copy = np.zeros(1 << 16, np.uint8)
    local = agent.register_memory([(copy.ctypes.data, copy.size, 0, "")], "DRAM", ["UCX"]).trim()
    blob = far.agent.get_agent_metadata()
    agent.add_remote_agent(blob)
    handle = agent.initialize_xfer("READ", local, far.registered.trim(), "far", b"second")
    assert finish(agent, handle) == "DONE"
    assert np.array_equal(copy, far.data)
    assert agent.query_xfer_backend(handle) == "UCX"
    first.genNotif(first.loadRemoteMD(blob), b"first")
    assert collect(far.agent, 2) == {"near": [b"second", b"first"]}

    agent.check_xfer_state = lambda handle: "ERR"
    assert agent.check_xfer_state(handle) == "ERR"


def pin_and_read(side, blob, base):
    """Gives the masks that the other threads have, once they have worked."""
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(everywhere)})
    keep_reading(side, blob, base, 2)
    threads = set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}
    return [os.sched_getaffinity(thread) for thread in threads]


def test_pinning_the_caller_later_does_not_pin_the_agent(apart, path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two processors")
    near, far = apart(32 * MIB)
    masks = far.call(pin_and_read, near.agent.get_agent_metadata(), near.base)
    assert masks
    assert all(len(mask) > 1 for mask in masks)


def test_a_list_of_millions_of_blocks_and_a_transfer_of_120000():
    blocks, length = 2_000_000, 16
    near, far = pair(blocks * length, capture_telemetry=True)
    agent = near.agent
    local = agent.prep_xfer_dlist("NIXL_INIT_AGENT", near.grid(length, blocks), "DRAM")
    runs = np.array([(far.base, length, 0, length, blocks)], np.uint64)
    remote = agent.prep_xfer_dlist("far", runs, "DRAM")
    here, there = (np.random.default_rng(seed).permutation(blocks)[:120_000] for seed in (1, 2))
    wanted = near.data.reshape(blocks, length).copy()
    wanted[here] = far.data.reshape(blocks, length)[there]
    handle = agent.make_prepped_xfer("READ", local, here, remote, there.astype(np.int32))
    assert finish(agent, handle) == "DONE"
    assert np.array_equal(near.data, wanted.ravel())
    assert agent.get_xfer_telemetry(handle).descCount == 120_000


def test_a_hundred_thousand_views_of_one_allocation():
    near, far = Side("near", 100_000 * 64), Side("far", 100_000 * 64)
    far.agent.deregister_memory(far.registered)
    views = far.agent.register_memory(far.grid(64, 100_000), "DRAM")
    near.meet(far)
    local = near.agent.get_xfer_descs(near.grid(64, 100_000), "DRAM")
    assert (
        finish(near.agent, near.agent.initialize_xfer("READ", local, views.trim(), "far")) == "DONE"
    )
    assert np.array_equal(near.data, far.data)
    far.agent.deregister_memory(views)
    assert core_of(far.agent).describe().regions == 0
