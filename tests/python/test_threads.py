"""The GIL, handles that are freed under other threads, and Ctrl-C."""

import contextlib
import random
import select
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import farcopy
import numpy as np
import pytest
from farcopy import READ, Status
from others import PATIENCE, ctrl_c, pattern, wait_until

WAITS = {
    "transfer": lambda stall: stall.post().wait(),
    "write": lambda stall: stall.write(),
    "notify": lambda stall: stall.agent.notify(stall.peer, b"hello"),
    "queue": lambda stall: stall.agent.queue().wait(),
    "iteration": lambda stall: next(stall.agent.queue()),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_lets_other_threads_run(stall, wait):
    """Only this thread can end the wait, and it needs the GIL for that."""
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(WAITS[wait], stall)
        time.sleep(0.05)
        assert not waiting.done()
        stall.other.resume()
        stall.agent.notify(None, b"wake up")
        waiting.result(PATIENCE)


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_wait(stall, wait):
    with ctrl_c():
        WAITS[wait](stall)
    stall.other.resume()
    stall.write()


def test_an_ended_transfer_is_tested_and_released_without_giving_up_the_gil(agent):
    transfers = [agent.create_transfer(READ, [], None, []).post() for _ in range(20_000)]
    assert all(each.wait() for each in transfers)
    turns, stop = [0], []

    def compete():
        while not stop:
            turns[0] += 1
            time.sleep(0)

    rival = threading.Thread(target=compete)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(PATIENCE)
    try:
        rival.start()
        before = turns[0]
        for each in transfers:
            assert each.test() and each.wait()
            each.release()
        assert turns[0] == before
    finally:
        stop.append(True)
        sys.setswitchinterval(interval)
        rival.join()


def test_a_signal_handler_may_close_what_its_thread_waits_on(stall):
    before = signal.signal(signal.SIGALRM, lambda *_: stall.agent.close())
    try:
        transfer = stall.post()
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(farcopy.Error):
            transfer.wait()
    finally:
        signal.signal(signal.SIGALRM, before)
    assert stall.agent.closed


@pytest.mark.parametrize("freed", ["transfer", "peer", "agent"])
def test_freeing_ends_another_thread_s_wait(stall, freed):
    transfer = stall.post()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(transfer.wait)
        time.sleep(0.05)
        {"transfer": transfer.release, "peer": stall.peer.remove, "agent": stall.agent.close}[
            freed
        ]()
        assert waiting.exception(PATIENCE).cause in (Status.CANCELLED, Status.CLOSED)


@pytest.mark.parametrize("freed", ["queue", "agent"])
def test_freeing_ends_another_thread_s_iteration(agent, freed):
    queue = agent.queue()
    agent.notify(None, b"one")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, queue)
        wait_until(lambda: not select.select([queue], [], [], 0)[0])
        queue.release() if freed == "queue" else agent.close()
        assert [note.message for note in waiting.result(PATIENCE)] == [b"one"]


def test_threads_share_an_agent(agent, other):
    threads, rows, row = 4, 64, 2048
    peer, remote = other.share(agent, rows * row)
    source = pattern(rows * row).reshape(rows, row)
    theirs = agent.create_list([(remote.address, row, 0, row, rows)], peer)

    def work(seed):
        generator = np.random.default_rng(seed)
        for _ in range(50):
            memory = np.zeros_like(source)
            picks = generator.permutation(rows)
            with agent.register(memory) as region:
                ours = agent.create_list([(region.address, row, 0, row, rows)])
                agent.make_transfer(READ, ours, None, theirs, picks).post().wait()
            assert np.array_equal(memory, source[picks])

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, range(threads)))
    assert agent.describe().transfers_done == threads * 50


def test_any_handle_may_be_freed_while_others_use_it(other):
    """Every call gives its result or a farcopy.Error. None crashes or hangs."""

    def round_of(pool, seed):
        agent = farcopy.Agent()
        peer, remote = other.share(agent, 1 << 18)
        blob = other("agent.metadata([region])")
        local = agent.register(bytearray(1 << 18))
        ours, theirs = agent.create_list(local), agent.create_list(remote, peer)
        queue = agent.create_queue()
        transfer = agent.make_transfer(READ, ours, None, theirs, None, queue=queue)
        uses = [
            transfer.post,
            transfer.wait,
            transfer.cancel,
            transfer.describe,
            transfer.results,
            lambda: transfer.configure(queue=queue, tag=[]),
            lambda: queue.wait(0.001),
            lambda: agent.read(local, peer, remote),
            lambda: agent.make_transfer(READ, ours, None, theirs, None, queue=queue).post(),
            lambda: agent.add_peer(blob).regions(),
            lambda: agent.register(bytearray(64)).deregister(),
            lambda: agent.metadata([local]),
        ]
        frees = [transfer.release, queue.release, ours.release, local.deregister, peer.remove]

        def work(generator):
            for _ in range(150):
                with contextlib.suppress(farcopy.Error):
                    generator.choice(uses)()
                if generator.random() < 0.01:
                    generator.choice([*frees, agent.close])()
            agent.close()

        list(pool.map(work, [random.Random(seed * 4 + i) for i in range(4)]))
        assert agent.closed and peer.closed and local.closed

    with ThreadPoolExecutor(4) as pool:
        for seed in range(20):
            round_of(pool, seed)
