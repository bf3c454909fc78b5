"""What programs do with an engine, and what happens to its peers meanwhile."""

import gc
import os
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import farcopy
import numpy as np
import pytest
from engine_tools import SIZE, Side, patched
from farcopy_mooncake import TransferEngine, TransferNotify, TransferOpcode
from scenarios.tools import PATIENCE, noise, until

# Two processes can both have memory here, as they often do on a GPU.
SAME_ADDRESS = 0x20_0000_0000
QUARTER = SIZE // 4
QUARTERS = [(at, QUARTER) for at in range(0, SIZE, QUARTER)]


def in_background(near, far, *blocks, operation="write"):
    submit = getattr(near.engine, f"batch_transfer_async_{operation}")
    return near.engine.get_batch_transfer_status([submit(*near.blocks(far, *blocks))])


@pytest.fixture(params=[Side.write, in_background], ids=["sync", "async"])
def write(request):
    return request.param


@pytest.fixture
def fetches(monkeypatch):
    """The calls that fetch a peer's regions."""
    calls, fetch = [], farcopy.fetch_metadata

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return fetch(*arguments, **keywords)

    monkeypatch.setattr(farcopy, "fetch_metadata", counted)
    return calls


def restart(apart, old, seed):
    """Another process may take the port in between, and the engine then has another."""
    old.kill()
    for _ in range(100):
        new = apart(seed, name=old.session, address=SAME_ADDRESS)
        if new.port == old.port:
            return new
        new.kill()
        time.sleep(0.1)
    raise AssertionError("the port stays taken")


def test_scattered_blocks_move_both_ways_with_one_fetch(path, apart, fetches):
    near, far = Side(1, 1 << 22), apart(2, 1 << 22)
    ours, theirs = near.bytes(), far.bytes()
    random = np.random.default_rng(0)
    blocks = [(4096 * int(i), int(random.integers(1, 4097))) for i in random.permutation(1024)]
    assert near.write(far, *blocks[:500]) == near.read(far, *blocks[500:]) == 0
    assert far.bytes() == patched(theirs, ours, *blocks[:500])
    assert near.bytes() == patched(ours, theirs, *blocks[500:])
    assert len(fetches) == 1
    rails = near.engine._state.peers.agent.rails()
    assert bool(sum(rail.bytes for rail in rails)) == (path == "tcp")


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        lambda numbers: np.array(numbers, np.uint64),
        lambda numbers: np.array(numbers, np.int64),
        lambda numbers: np.array(numbers, ">u8"),
        lambda numbers: np.repeat(np.array(numbers, np.uint64), 2)[::2],
    ],
)
def test_numbers_come_in_any_sequence(convert):
    near, far = Side(1), Side(2)
    blocks = [(8, 100), (4000, 3), (200, 17)]
    wanted = patched(far.bytes(), near.bytes(), *blocks)
    session, *columns = near.blocks(far, *blocks)
    assert near.engine.batch_transfer_sync_write_arrays(session, *map(convert, columns)) == 0
    assert far.bytes() == wanted


def test_memory_that_was_registered_after_the_first_transfer(path, write, apart):
    near, far = Side(1), apart(2, regions=QUARTERS[:1])
    wanted = patched(far.bytes(), near.bytes(), QUARTERS[0], QUARTERS[2])
    assert write(near, far, QUARTERS[0]) == 0
    assert write(near, far, QUARTERS[2]) == -1
    assert far.register(*QUARTERS[2]) == 0
    assert write(near, far, QUARTERS[2]) == 0
    assert far.register(*QUARTERS[3]) == 0
    assert write(near, far, (SIZE - 1, 1)) == 0
    assert far.bytes() == patched(wanted, near.bytes(), (SIZE - 1, 1))


@pytest.mark.parametrize("operation", ["read", "write"])
@pytest.mark.parametrize("waits", [True, False], ids=["sync", "async"])
def test_memory_that_was_registered_again_at_its_address(path, apart, operation, waits):
    """The batch is large enough for its first blocks to land before the old key is met."""
    half = 1 << 22
    near, far = Side(1, 2 * half), apart(2, 2 * half, regions=[(0, half), (half, half)])
    blocks = [(at, 1 << 14) for at in range(0, 2 * half, 1 << 14)]
    for seed in range(3):
        near.data[:] = noise(2 * half, 10 + seed)
        source = (near if operation == "write" else far).bytes()
        if waits:
            assert getattr(near, operation)(far, *blocks) == 0
        else:
            assert in_background(near, far, *blocks, operation=operation) == 0
        assert near.bytes() == far.bytes() == source
        assert far.unregister(half) == far.register(half, half) == 0


def test_unregistered_memory_is_closed(path, write, apart, caplog):
    near, far = Side(1), apart(2, regions=QUARTERS)
    assert write(near, far, (0, 1)) == 0
    before = far.bytes()
    assert far.unregister(QUARTER) == 0
    assert write(near, far, QUARTERS[1]) == near.read(far, QUARTERS[1]) == -1
    assert far.bytes() == before
    assert f"has not registered {QUARTER} bytes at {far.base + QUARTER:#x}" in caplog.text


def test_a_write_under_way_does_not_reach_the_next_registration(path, write, monkeypatch):
    """The address is registered again just before the writer asks what has become of it."""
    size = 1 << 20
    near, far = Side(1, size), Side(2, size)
    near.data[:] = 1
    assert near.write(far, (0, 1)) == 0
    cleared, fetch = threading.Event(), farcopy.fetch_metadata

    def fetch_when_registered(*arguments, **keywords):
        assert cleared.wait(PATIENCE)
        return fetch(*arguments, **keywords)

    monkeypatch.setattr(farcopy, "fetch_metadata", fetch_when_registered)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(write, near, far, *[(0, size)] * 100_000)
        for _ in range(50):
            far.data[:] = 0
            assert until(far.data.all)
        assert far.unregister(0) == 0
        far.data[:] = 0
        assert far.register(0, size) == 0
        cleared.set()
        assert result.result() == -1
    assert not far.data.any()
    assert near.write(far, (0, size)) == 0


@pytest.mark.parametrize("operation", ["read", "write"])
def test_blocks_span_regions_and_unregistered_local_memory(path, apart, operation):
    near = Side(1, regions=[(0, 1000), (1000, 5000), (30000, 100)])
    far = apart(2, regions=QUARTERS)
    blocks = [(10, 3 * QUARTER), (SIZE - 7, 7), (60000, 0)]
    source, target = (near, far) if operation == "write" else (far, near)
    wanted = patched(target.bytes(), source.bytes(), *blocks)
    assert getattr(near, operation)(far, *blocks) == 0
    assert target.bytes() == wanted


def test_a_gap_at_the_peer_refuses_the_whole_batch(write):
    near, far = Side(1), Side(2, regions=[(0, 100), (101, 100)])
    before = far.bytes()
    assert write(near, far, (0, 10), (50, 100)) == -1
    assert far.bytes() == before


@pytest.mark.parametrize(
    ("local", "remote", "length"),
    [(0, None, 8), (4096, None, 8), (None, 0, 8), (None, None, 2**64 - 1), (2**64 - 4, None, 8)],
)
def test_addresses_that_are_no_memory_fail(local, remote, length):
    near, far = Side(1), Side(2)
    before = near.bytes(), far.bytes()
    local, remote = near.base if local is None else local, far.base if remote is None else remote
    for call in (near.engine.transfer_sync_read, near.engine.transfer_sync_write):
        assert call(far.session, local, remote, length) == -1
    assert (near.bytes(), far.bytes()) == before


def test_a_notification_comes_once_and_after_its_bytes(path):
    near, far = Side(1), Side(2, regions=QUARTERS)
    for turn, block in enumerate([(0, 10), (20, 10), (100, SIZE - 100)]):
        arguments = (*near.blocks(far, block), TransferOpcode.Write, TransferNotify("n", f"{turn}"))
        wanted = patched(far.bytes(), near.bytes(), block)
        assert near.engine.batch_transfer_sync(*arguments) == 0
        assert [(each.name, each.msg) for each in far.engine.get_notifies()] == [("n", f"{turn}")]
        assert far.bytes() == wanted
        assert far.unregister(0) == far.register(*QUARTERS[0]) == 0
    assert far.unregister(0) == 0
    assert near.engine.batch_transfer_sync(*arguments) == -1
    assert far.engine.get_notifies() == []


def test_many_threads_share_an_engine_while_the_peer_registers(path, apart):
    threads, rounds, each = 16, 8, 1 << 15
    near = Side(1, threads * each)
    far = apart(2, threads * each, regions=[])
    asking = threading.Lock()

    def work(index):
        at = index * each
        for turn in range(rounds):
            with asking:
                assert far.register(at, each) == 0
            sent = near.data[at : at + each] = noise(each, index * rounds + turn)
            blocks = [(at + offset, 512) for offset in range(0, each, 512)]
            for _ in range(2):
                assert (Side.write, in_background)[turn % 2](near, far, *blocks) == 0
                near.data[at : at + each] = 0
                assert near.read(far, (at, each)) == 0
                assert np.array_equal(near.data[at : at + each], sent)
            with asking:
                assert far.unregister(at) == 0

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))


def test_an_engine_outlives_the_thread_that_initialized_it(path):
    with ThreadPoolExecutor(1) as pool:
        near, far = pool.map(Side, (1, 2))
    assert near.write(far, (0, SIZE)) == far.write(near, (0, SIZE)) == 0
    assert near.write(near, (0, 0)) == 0
    assert near.bytes() == far.bytes() == noise(SIZE, 1).tobytes()


def test_an_engine_reaches_itself(path):
    side = Side(1)
    assert side.engine.transfer_sync_write(side.session, side.base, side.base + 100, 100) == 0
    assert np.array_equal(side.data[100:200], noise(SIZE, 1)[:100])


@pytest.mark.parametrize("noticed", [False, True], ids=["unnoticed", "noticed"])
def test_a_peer_restarts_on_its_port(path, write, apart, noticed):
    near, far = Side(1), apart(2, address=SAME_ADDRESS)
    for seed in (3, 4):
        assert write(near, far, (0, 100)) == 0
        if noticed:
            far.kill()
            assert write(near, far, (0, 100)) == -1
            assert near.engine.send_probe(far.session) < 0
            assert near.engine._state.peers.agent.describe().peers == 0
        far = restart(apart, far, seed)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda b, to=far: write(near, to, b), QUARTERS)) == [0] * 4
        assert far.bytes() == near.bytes()
        assert near.engine._state.peers.agent.describe().peers == 1


def test_a_write_to_the_dead_peer_does_not_reach_its_successor(path, apart):
    near, far = Side(1), apart(2, address=SAME_ADDRESS)
    assert near.write(far, (0, 1)) == 0
    far.stop()
    batch = near.engine.batch_transfer_async_write(*near.blocks(far, (0, SIZE)))
    assert near.engine.transfer_check_status(batch) == 0
    far = restart(apart, far, 3)
    assert near.engine.get_batch_transfer_status([batch]) == -1
    assert far.bytes() == noise(SIZE, 3).tobytes()
    assert near.write(far, (0, SIZE)) == 0


def test_a_frozen_peer_times_out_and_is_used_again(path, apart, monkeypatch):
    far = apart(2)
    monkeypatch.setenv("FARCOPY_TIMEOUT", "500ms")
    near = Side(1)
    assert until(lambda: near.write(far, (0, 1)) == 0)
    far.stop()
    batch = near.engine.transfer_submit_write(far.session, near.base, far.base, SIZE)
    assert until(lambda: near.engine.transfer_check_status(batch)) == -2
    assert near.engine.transfer_check_status(batch) == -1
    far.resume()
    assert until(lambda: near.write(far, (0, SIZE)) == 0)
    assert far.bytes() == near.bytes()


def test_threads_share_the_wait_for_a_silent_peer(apart, fetches, monkeypatch):
    far, other = apart(2), Side(3)
    near = Side(1)
    far.stop()
    with ThreadPoolExecutor(8) as pool:
        waiting = [pool.submit(near.write, far, (at, 1)) for at in range(8)]
        assert until(lambda: fetches)
        assert near.write(other, (0, SIZE)) == 0
        assert not any(each.done() for each in waiting)
        far.resume()
        assert [each.result() for each in waiting] == [0] * 8
    assert len(fetches) <= 3  # A thread that came during the first fetch needs a later one.


def test_dropping_an_engine_closes_it_also_after_failures(path, apart):
    near, far = Side(1), apart(2)
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    gc.disable()
    try:
        side = Side(3)
        assert side.write(far, (0, SIZE)) == near.engine.send_probe(side.session) == 0
        assert side.write(far, (0, SIZE + 1)) == -1
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            assert side.engine.send_probe(f"127.0.0.1:{deaf.getsockname()[1]}") < 0
        assert side.engine.batch_transfer_async_read(*side.blocks(far, (0, SIZE)))
        watch = weakref.ref(side.engine)
        del side.engine
        assert watch() is None
    finally:
        gc.enable()
    assert until(lambda: len(os.listdir("/proc/self/fd")) <= before)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_the_engine_to_its_parent():
    near, far = Side(1), Side(2)
    assert near.write(far, (0, 1)) == 0
    if not (child := os.fork()):
        try:
            refused = near.write(far, (0, 1))
            del near.engine
            os._exit(0 if refused == -1 else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert near.write(far, (0, SIZE)) == far.write(near, (0, SIZE)) == 0


def test_managed_buffers_are_reused_without_a_fetch(fetches):
    near, far = Side(1), Side(2, regions=[])
    for length in (5000, 8192, 4097):
        buffer = far.engine.allocate_managed_buffer(length)
        assert near.engine.transfer_sync_write(far.session, near.base, buffer, length) == 0
        assert far.engine.read_bytes_from_buffer(buffer, length) == near.bytes()[:length]
        assert [far.engine.free_managed_buffer(buffer, length) for _ in "ab"] == [0, -1]
    assert len(fetches) == 1
    large = far.engine.allocate_managed_buffer(300 << 20)
    assert far.engine.free_managed_buffer(large, 300 << 20) == 0
    assert near.engine.transfer_sync_write(far.session, near.base, large, 1) == -1
    assert far.engine.allocate_managed_buffer(1 << 63) == 0


def test_many_views_of_one_allocation():
    count = 20_000
    near, far = Side(1, 8 * count), Side(2, 8 * count, regions=[])
    addresses = (far.base + 8 * np.random.default_rng(0).permutation(count)).tolist()
    assert far.engine.batch_register_memory(addresses, [8] * count) == 0
    assert near.write(far, (0, 8 * count)) == 0
    assert far.bytes() == near.bytes()
    assert far.engine.batch_unregister_memory(addresses) == far.register(0, 8 * count) == 0


def test_an_engine_that_is_not_initialized_fails(caplog):
    engine = TransferEngine()
    assert engine.register_memory(4096, 1) == engine.transfer_sync_write("", 1, 1, 1) == -1
    assert (engine.get_rpc_port(), engine.get_notifies()) == (0, [])
    assert "not initialized" in caplog.text
