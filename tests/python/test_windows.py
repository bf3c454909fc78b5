"""Groups and windows. This process is rank 0, and another is rank 1."""

import asyncio
import gc
import random
import signal
import socket
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import farcopy
import numpy as np
import pytest
from farcopy import Reduction, Type
from others import PATIENCE, Other, ctrl_c, free_port, pair_with, pattern, run_script

LENGTH = 1 << 20
MAKERS = {
    "allocated": f"group.allocate_window({LENGTH})",
    "created": f"group.create_window(bytearray({LENGTH}))",
}


@pytest.fixture
def group(agent, partner):
    return pair_with(partner, agent)


def together(partner, source, **names):
    """Evaluates it on both ranks, and keeps the other's result as `made`."""
    partner.begin(f"made = {source}")
    try:
        return eval(source, names)
    finally:
        partner.finish()


def window_of(partner, group, maker=MAKERS["created"]):
    made = together(partner, maker, group=group)
    partner("window = made")
    return made


@pytest.fixture
def window(partner, group):
    return window_of(partner, group)


@pytest.fixture
def alone(agent):
    return agent.create_group(0, 1, lambda own: [own])


def test_a_group_knows_its_members(agent, partner, group):
    assert (group.rank, group.size, group.describe()) == (0, 2, (0, 2, 2))
    assert group.member(1) == (1, agent.find_peer("other"))
    assert together(partner, "group.allgather(b'%d!' % group.rank)", group=group) == [b"0!", b"1!"]
    turned = together(partner, "group.select([1, 0])", group=group)
    assert (turned.describe(), turned.member(0).world_rank) == ((1, 2, 0), 1)
    group.member(1).peer.remove()
    with pytest.raises(farcopy.ClosedError):
        group.member(1)


def test_threads_make_a_group_through_their_own_all_gather():
    parts, barrier = [None] * 3, threading.Barrier(3, timeout=PATIENCE)

    def run(rank):
        def allgather(own):
            barrier.wait()
            parts[rank] = own
            barrier.wait()
            return list(parts)

        with farcopy.Agent() as agent:
            with agent.create_group(rank, 3, allgather).allocate_window(8) as window:
                tickets = [window.fetch_and_op(1, 0) for _ in range(200)]
            assert agent.describe().workers >= 1
        return tickets

    with ThreadPoolExecutor(3) as pool:
        assert sorted(np.ravel(list(pool.map(run, range(3))))) == list(range(600))


def test_an_all_gather_that_goes_wrong(agent):
    for error, allgather in [
        (ZeroDivisionError, lambda own: 1 / 0),
        (farcopy.MismatchError, lambda own: [own]),
        (farcopy.MismatchError, lambda own: [own, own[:-1]]),
        (farcopy.MismatchError, lambda own: [own, own]),
        (TypeError, lambda own: [own, len(own)]),
        (TypeError, None),
        (farcopy.ClosedError, lambda own: agent.close() or [own, own]),
    ]:
        with pytest.raises(error):
            agent.create_group(0, 2, allgather)


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("length", [8, 500_000])
def test_put_and_get(partner, group, kind, length):
    with window_of(partner, group, MAKERS[kind]) as window:
        for seed in range(3):
            assert window.put(pattern(length, seed), 1, 24) is None
            window.flush(1)
            expected = bytes(24) + bytes(pattern(length, seed))
            assert partner("bytes(window.memory)") == expected.ljust(LENGTH, b"\0")
            back = bytearray(length)
            asyncio.run(asyncio.wait_for(window.get(back, 1, 24, request=True), PATIENCE))
            assert back == expected[24:]
        assert window.describe(1).length == LENGTH
        partner.begin("window.close()")
    partner.finish()
    assert window.closed


@pytest.mark.parametrize("end", ["flush", "flush_local", "request", "unlock", "release"])
def test_an_origin_lives_until_its_operation_is_complete(partner, window, end):
    window.lock(1)
    partner.stop()
    origin = np.zeros(64, np.uint8)
    alive = weakref.ref(origin)
    request = window.get(origin, 1, request=end == "request")
    del origin
    window.flush(0)
    gc.collect()
    assert alive() is not None
    assert request is None or not request.wait(0.01)
    partner.resume()
    if request:
        assert request.wait()
    elif end == "release":
        window.release()
    else:
        getattr(window, end)(1)
    assert alive() is None


def test_a_window_keeps_its_memory_and_views_outlast_it(alone):
    with alone.allocate_window(4096) as window:
        view = np.frombuffer(window.memory, np.int64)
        view[1] = 5
        assert window.swap(7, 0, 8) == 5
        assert view[1] == 7
    assert view[1] == 7 and view.sum() == 7

    memory = np.zeros(8)
    alive = weakref.ref(memory)
    window = alone.create_window(memory)
    del memory
    assert window.memory is alive()
    del window
    assert alive() is None
    assert (len(alone.allocate_window(0).memory), alone.create_window().memory) == (0, None)


@pytest.mark.parametrize(
    ("kind", "dtype"), list(zip(Type, ["i4", "u4", "i8", "u8", "f4", "f8"])), ids=str
)
def test_atomics_of_each_type(partner, window, kind, dtype):
    edge = -2.5 if dtype[0] == "f" else int(np.iinfo(dtype).min or np.iinfo(dtype).max)
    assert window.swap(edge, 1, 8, type=kind) == 0
    assert window.compare_and_swap(1, 2, 1, 8, type=kind) == edge
    assert window.compare_and_swap(edge, 6, 1, 8, type=kind) == edge
    assert window.fetch_and_op(7, 1, 8, Reduction.PRODUCT, type=kind) == 6
    window.accumulate(np.array([3, 4], dtype), 1, 8)
    window.flush()
    assert partner(f"np.frombuffer(window.memory, '{dtype}', 3, 8).tolist()") == [45, 4, 0]


def test_a_lock_excludes(partner, window):
    count = """
def count(window):
    for _ in range(100):
        with window.locked(1):
            window.swap(window.swap(-1000, 1) + 1, 1)
"""
    partner(count)
    exec(count, names := {})
    together(partner, "count(window)", window=window, count=names["count"])
    with window.locked(1, shared=True):
        partner("window.lock(1, shared=True)")
        assert window.fetch_and_op(0, 1, 0, Reduction.KEEP) == 200


def test_a_dynamic_window(partner, group):
    window = window_of(partner, group, "group.create_dynamic_window()")
    memory = bytearray(16)
    address = window.attach(memory)
    with pytest.raises(BufferError):
        memory.clear()
    with pytest.raises(farcopy.BusyError):
        window.attach(memory)
    partner("window.put(b'abc', 0, address + 1); window.flush()", address=address)
    assert memory[:5] == b"\0abc\0"
    window.detach(address)
    memory.clear()
    with pytest.raises(farcopy.RangeError):
        partner("window.put(b'abc', 0, address); window.flush()")
    with pytest.raises(farcopy.NotFoundError):
        window.detach(address)


def test_bad_input_changes_nothing(alone):
    window = alone.allocate_window(64)
    for error, attempt in [
        (farcopy.RangeError, lambda: window.put(b"x", 1)),
        (farcopy.RangeError, lambda: window.put(b"x", -1)),
        (farcopy.RangeError, lambda: window.put(b"xy", 0, 63)),
        (farcopy.RangeError, lambda: window.flush(1 << 32)),
        (farcopy.RangeError, lambda: window.swap(1 << 63, 0)),
        (farcopy.RangeError, lambda: window.swap(1 << 31, 0, type=Type.INT32)),
        (farcopy.RangeError, lambda: window.swap(-1, 0, type=Type.UINT32)),
        (farcopy.RangeError, lambda: window.swap(-1, 0, type=Type.UINT64)),
        (farcopy.RangeError, lambda: window.swap(1e300, 0, type=Type.FLOAT)),
        (farcopy.RangeError, lambda: alone.select([0, 1])),
        (farcopy.PermissionDeniedError, lambda: window.get(b"constant", 0)),
        (farcopy.PermissionDeniedError, lambda: alone.create_window(b"constant")),
        (farcopy.InvalidError, lambda: window.swap(1, 0, 4)),
        (farcopy.InvalidError, lambda: window.swap(1, 0, type=99)),
        (farcopy.InvalidError, lambda: window.fetch_and_op(1, 0, 0, 257)),
        (farcopy.InvalidError, lambda: window.accumulate(np.ones(2), 0, 0, Reduction.XOR)),
        (farcopy.InvalidError, lambda: window.attach(bytearray(8))),
        (farcopy.InvalidError, lambda: window.unlock(0)),
        (TypeError, lambda: window.swap(1.5, 0)),
        (TypeError, lambda: window.accumulate(np.ones(2, np.float16), 0)),
        (TypeError, lambda: window.put([1], 0)),
    ]:
        with pytest.raises(error):
            attempt()
    assert bytes(window.memory) == bytes(64)
    window.close()


def test_strided_views_move_through_runs(partner, window):
    grid = np.arange(24.0).reshape(2, 3, 4)
    view = grid[:, ::-1, 1::2]
    runs = [(0, 16, 32, 4), (1000, 32, 0, 1)]
    window.put_strided(view, 1, runs, offset=8)
    flat = np.zeros(12)
    window.get_strided(flat, 1, runs, offset=8)
    assert list(flat) == list(view.flat)
    back = np.zeros((4, 3)).T
    window.get_strided(back, 1, [(8, 16, 32, 4), (1008, 8, 8, 4)])
    assert list(back.flat) == list(flat)
    with pytest.raises(farcopy.InvalidError, match="bytes"):
        window.put_strided(view, 1, runs[:1])
    with pytest.raises(farcopy.RangeError):
        window.put_strided(flat, 1, [(0, 8, -8, 12)])
    with pytest.raises(TypeError):
        window.put_strided(flat, 1, [(0, 96)])


def test_ordered_accumulates_take_every_type(window):
    for dtype in (np.int8, np.uint16, np.complex64, np.complex128):
        old = np.zeros(3, dtype)
        window.accumulate_ordered(np.array([1, 2, 3], dtype), 1, 0, Reduction.REPLACE)
        window.accumulate(np.zeros(3, dtype), 1)
        window.accumulate_ordered(np.full(3, 2, dtype), 1, 0, Reduction.PRODUCT)
        window.accumulate_ordered(old, 1, 0, Reduction.KEEP, result=old)
        assert list(old) == [2, 4, 6]
        window.flush()
    pair = np.dtype([("value", "f8"), ("location", "i4")], align=True)
    old = np.zeros(1, pair)
    for value in [(2.5, 7), (2.5, 3), (1, 0)]:
        pairs = np.array([value], pair)
        window.accumulate_ordered(
            pairs, 1, 64, Reduction.MAXLOC, result=old, type=Type.DOUBLE_INT32
        )
    assert old.tolist() == [(2.5, 3)]
    assert window.swap(-128, 1, 101, type=Type.INT8) == 0
    assert window.compare_and_swap(128, -2, 1, 101, type=Type.INT16, unaligned=True) == 128
    assert window.fetch_and_op(0, 1, 101, type=Type.INT8) == -2
    assert window.fetch_and_op(True, 1, 200, Reduction.LOGICAL_OR, type=Type.BOOL) is False
    with pytest.raises(farcopy.RangeError):
        window.swap(128, 1, type=Type.INT8)


def test_epochs_and_deferred_locks(partner, window):
    window.post([1])
    assert not window.wait(0)
    partner("window.start([0]); window.put(b'epoch', 0); window.complete()")
    assert window.wait() and window.memory[:5] == b"epoch"
    window.lock(1, deferred=True)
    window.put(b"locked", 1)
    window.unlock(1)
    got = bytearray(6)
    window.lock_all()
    window.get(got, 1)
    window.unlock_all()
    assert got == b"locked"
    with pytest.raises(farcopy.InvalidError, match="started"):
        window.complete()


def test_one_rank_s_bad_argument_fails_the_window_on_all(partner, group):
    partner.begin("group.create_window(bytearray(8))")
    with pytest.raises(TypeError):
        group.create_window("text")
    with pytest.raises(farcopy.InvalidError, match="rank 0"):
        partner.finish()
    together(partner, "group.barrier()", group=group)


def test_an_exception_leaves_a_window_without_waiting(partner, window):
    with pytest.raises(ZeroDivisionError), window:
        raise ZeroDivisionError
    with pytest.raises(farcopy.PeerLostError):
        partner("window.close()")
    assert partner("window.closed")


def test_a_dead_rank_fails_a_fence_and_its_lock(agent):
    with Other() as other:
        window = window_of(other, pair_with(other, agent))
        other("window.lock(0)")
        other.kill()
        for wait in (lambda: window.lock(0), window.fence):
            with pytest.raises(farcopy.PeerLostError):
                wait()


WAITS = {
    "fence": lambda window: window.fence(),
    "close": lambda window: window.close(),
    "lock": lambda window: window.lock(1),
    "barrier": lambda window: window.group.barrier(),
    "create": lambda window: window.group.allocate_window(8),
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait_for_a_rank(partner, window, wait):
    partner("window.lock(1)")
    with ctrl_c():
        WAITS[wait](window)


@pytest.mark.parametrize("rank", ["0", "1"])
def test_ctrl_c_or_a_timeout_ends_a_rendezvous(agent, rank, monkeypatch):
    monkeypatch.setenv("FARCOPY_RANK", rank)
    monkeypatch.setenv("FARCOPY_SIZE", "2")
    with socket.socket() as held:  # ours, and nothing listens there
        held.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{held.getsockname()[1] if rank == '1' else free_port()}"
        with ctrl_c():
            agent.join_group(place, token="alone")
        with pytest.raises(farcopy.TimedOutError):
            agent.join_group(place, token="alone", timeout=0.05)


@pytest.mark.parametrize("wait", WAITS)
def test_releasing_ends_another_thread_s_wait(partner, window, wait):
    partner("window.lock(1)")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(WAITS[wait], window)
        time.sleep(0.05)
        window.release()
        window.group.release()
        error = waiting.exception(PATIENCE)
    assert isinstance(error, (farcopy.CancelledError, farcopy.ClosedError)) or wait == "close"


def test_a_window_may_be_released_while_threads_use_it(partner, group):
    """Origins are dropped at once, so one that is let go too early shows under the sanitizer."""

    def work(window, seed):
        generator = random.Random(seed)
        uses = [
            lambda: window.get(bytearray(100_000), 1),
            lambda: window.get(bytearray(64), 1, request=True).wait(0),
            lambda: window.put(bytearray(100_000), 1, request=True),
            lambda: window.flush(1),
            window.flush_local,
        ]
        try:
            for _ in range(generator.randrange(10, 60)):
                generator.choice(uses)()
        except (farcopy.ClosedError, farcopy.CancelledError):  # a release cancels the requests
            assert window.closed
        window.release()

    with ThreadPoolExecutor(4) as pool:
        for turn in range(10):
            window = window_of(partner, group)
            list(pool.map(work, [window] * 4, range(4 * turn, 4 * turn + 4)))
            assert window.closed
    together(partner, "group.barrier()", group=group)


def test_a_signal_handler_that_returns_leaves_the_fence_waiting(partner, window):
    def handle(*_):
        for refused in (window.release, window.fence):
            with pytest.raises(farcopy.BusyError):
                refused()
        partner.begin("window.fence()")

    before = signal.signal(signal.SIGALRM, handle)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        window.fence()
    finally:
        signal.signal(signal.SIGALRM, before)
    partner.finish()


def test_exit_while_daemon_threads_wait_for_ranks():
    run_script(
        """
        import threading, time, farcopy
        agent = farcopy.Agent()
        window = agent.create_group(0, 1, lambda own: [own]).allocate_window(8)
        window.lock(0)
        never = lambda own: threading.Event().wait()
        for wait in (lambda: window.lock(0), lambda: agent.create_group(0, 2, never)):
            threading.Thread(target=wait, daemon=True).start()
        time.sleep(0.1)
        """
    )
