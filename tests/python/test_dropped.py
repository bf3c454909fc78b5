"""Posted work runs to its end unless it is cancelled, and a failure that nobody saw is logged."""

import asyncio
import gc
import logging
import threading
import time
import weakref

import farcopy
import pytest
from farcopy import READ, WRITE
from others import ctrl_c, pair_with, pattern, run_script, wait_until

LENGTH = 1 << 20  # as in a Stall
UNSEEN = "failed, and nobody saw it"


@pytest.fixture
def logged(caplog):
    """Gives the lines about unseen failures that the library has logged so far."""

    def lines():
        marker = f"marker {time.monotonic_ns()}"
        with farcopy.Agent(marker, notification_memory=1024) as agent, pytest.raises(farcopy.Error):
            agent.notify(None, bytes(2048))
        wait_until(lambda: marker in caplog.text)
        return [line for line in caplog.messages if UNSEEN in line]

    farcopy.redirect_log(logging.getLogger("farcopy"))
    yield lines
    farcopy.redirect_log(None)


def write(stall, **options):
    """Posts a write of an array that nothing else keeps, which cannot end yet."""
    source = pattern(LENGTH, seed=7)
    stall.source = weakref.ref(source)
    return stall.agent.create_transfer(WRITE, [source], stall.peer, stall.remote, **options).post()


def has_landed(other):
    return other("np.array_equal(memory, pattern(len(memory), seed=7))")


def resume_soon(other):
    threading.Timer(0.1, other.resume).start()


@pytest.mark.parametrize("holder", ["nothing", "cycle", "released queue", "dropped queue"])
def test_a_dropped_transfer_runs_to_its_end_and_keeps_its_memory(stall, holder):
    queue = stall.agent.create_queue() if "queue" in holder else None
    cycle = []
    cycle.append(write(stall, queue=queue, tag=cycle if holder == "cycle" else None))
    if holder == "released queue":
        queue.release()
    del cycle, queue
    gc.collect()
    assert stall.source() is not None
    stall.other.resume()
    wait_until(lambda: stall.source() is None)
    assert has_landed(stall.other)
    assert stall.agent.describe().transfers_failed == 0


def test_a_dropped_transfer_keeps_its_agent(partner):
    agent = farcopy.Agent()
    alive = weakref.ref(agent)
    peer, remote = partner.share(agent, LENGTH)
    partner.stop()
    agent.create_transfer(WRITE, [pattern(LENGTH, seed=7)], peer, remote).post()
    del agent, peer
    assert alive() is not None
    partner.resume()
    wait_until(lambda: alive() is None)
    assert has_landed(partner)


def test_a_transfer_dropped_in_a_task_outlasts_the_loop(stall):
    async def main():
        write(stall)

    asyncio.run(main())
    stall.other.resume()
    wait_until(lambda: stall.source() is None)
    assert has_landed(stall.other)


def test_the_end_of_a_block_waits(stall):
    with write(stall) as transfer:
        resume_soon(stall.other)
    assert transfer.closed and stall.source() is None
    assert has_landed(stall.other)


def test_the_end_of_a_block_raises_a_failure_that_was_not_seen(stall, logged):
    with pytest.raises(farcopy.Error) as caught, write(stall, timeout=0.05) as transfer:
        pass
    assert transfer.closed and caught.value.cause == farcopy.Status.TIMEOUT
    with write(stall, timeout=0.05) as transfer, pytest.raises(farcopy.Error):
        transfer.wait()
    assert not logged()


@pytest.mark.parametrize("way", ["cancel", "cancel_async", "release", "exception", "ctrl-c"])
def test_what_cancels_is_no_failure(stall, logged, way):
    if way == "exception":
        with pytest.raises(KeyError), write(stall):
            raise KeyError
    elif way == "ctrl-c":
        with ctrl_c(), write(stall):
            pass
    else:
        with write(stall) as transfer:
            getattr(transfer, way)()
    assert stall.agent.describe().transfers_failed == 1
    assert not logged()


def test_the_failure_of_a_dropped_transfer_is_logged(stall, logged):
    write(stall, timeout=0.05)
    wait_until(lambda: stall.source() is None)
    (line,) = logged()
    assert f"{LENGTH} bytes" in line and "progress" in line


@pytest.mark.parametrize("then", ["drop", "release", "post", "test", "describe", "queue"])
def test_a_failure_is_logged_unless_the_program_has_seen_it(agent, logged, then):
    source, queue = agent.register(bytearray(64)), agent.create_queue()
    transfer = agent.create_transfer(
        READ, [bytearray(64)], None, source, queue=queue if then == "queue" else None
    )
    source.deregister()
    transfer.post()
    wait_until(lambda: agent.describe().transfers_failed)
    if then == "queue":
        queue.wait()
    elif then in ("release", "describe"):
        getattr(transfer, then)()
    elif then != "drop":
        with pytest.raises(farcopy.StaleError):
            (transfer.post() if then == "post" else transfer).wait()
    del transfer
    assert len(logged()) == (then in ("drop", "release", "post"))


@pytest.mark.parametrize("holder", ["nothing", "queue"])
def test_closing_the_agent_waits_for_dropped_transfers(stall, holder):
    queue = stall.agent.create_queue() if holder == "queue" else None
    write(stall, queue=queue)
    resume_soon(stall.other)
    stall.agent.close()
    assert has_landed(stall.other)


def test_the_end_of_an_agent_s_block_waits_for_every_transfer(stall):
    with stall.agent:
        transfer = write(stall)
        resume_soon(stall.other)
    assert transfer.test() and has_landed(stall.other)


@pytest.mark.parametrize("way", ["release", "exception", "ctrl-c"])
def test_an_agent_can_be_stopped_at_once_and_says_what_was_lost(stall, logged, way):
    write(stall)
    if way == "release":
        stall.agent.release()
    elif way == "exception":
        with pytest.raises(KeyError), stall.agent:
            raise KeyError
    else:
        with ctrl_c():
            stall.agent.close()
    assert stall.agent.closed
    wait_until(lambda: stall.source() is None)
    assert len(logged()) == 1


@pytest.mark.parametrize("limit", ["count", "bytes"])
def test_a_program_that_drops_too_many_is_made_to_wait(stall, limit):
    most = {"count": 16384, "bytes": (1 << 30) // LENGTH}[limit]
    small = [(stall.local.address, 8)], stall.peer, [(stall.remote.address, 8)]
    large = [stall.memory], stall.peer, stall.remote
    dropped = []

    def drop_many():
        for _ in range(most + 10):
            stall.agent.create_transfer(WRITE, *(small if limit == "count" else large)).post()
            dropped.append(True)

    thread = threading.Thread(target=drop_many)
    thread.start()
    wait_until(lambda: len(dropped) >= most)
    time.sleep(0.1)
    assert len(dropped) == most
    stall.other.resume()
    thread.join()
    wait_until(lambda: stall.agent.describe().transfers_done == most + 11)


SCRIPT = """
import os, signal, sys, threading, time, warnings, farcopy
warnings.simplefilter("ignore", DeprecationWarning)  # of fork beside threads
def post(seconds=0.3):
    global agent
    agent = farcopy.Agent()
    peer = agent.add_peer({blob!r})
    if seconds:
        timer = threading.Timer(seconds, os.kill, ({pid}, signal.SIGCONT))
        timer.daemon = True
        timer.start()
    return agent.create_transfer(farcopy.WRITE, [b"7" * {length}], peer, peer.regions()).post()
"""


def script_for(partner):
    partner("memory = np.zeros(n, np.uint8); agent.register(memory)", n=LENGTH)
    script = SCRIPT.format(blob=partner("agent.metadata()"), pid=partner.process.pid, length=LENGTH)
    partner.stop()
    return script


@pytest.mark.parametrize(
    "ending",
    [
        "post()",
        "kept = post()",
        "post(); sys.exit()",
        "import multiprocessing as m; m.get_context('fork').Process(target=post).start()",
        "post()\nif os.fork() == 0: sys.exit()\nassert os.wait()[1] == 0",
    ],
    ids=["dropped", "kept", "exit", "in a child", "beside a child"],
)
def test_a_process_ends_after_its_transfers(partner, ending):
    run_script(script_for(partner) + ending)
    partner.resume()
    assert partner("(memory == ord('7')).all()")


@pytest.mark.parametrize("ending", ["post(0)", "kept = post(0)"])
def test_an_uncaught_exception_cancels_and_says_what_was_lost(partner, ending):
    began = time.monotonic()
    with pytest.raises(AssertionError, match=f"(?s)KeyError.*{UNSEEN}"):
        run_script(f"{script_for(partner)}{ending}\nraise KeyError")
    assert time.monotonic() - began < 20  # and so not by the timeout of 30 s


def window_towards_stopped(agent, partner):
    group = pair_with(partner, agent)
    partner("memory = np.zeros(n, np.uint8)", n=LENGTH)
    partner.begin("window = group.create_window(memory)")
    window = group.create_window()
    partner.finish()
    partner.stop()
    return window


@pytest.mark.parametrize("ending", ["request's block", "dropped window", "agent's block"])
def test_a_window_s_operation_runs_to_its_end(agent, partner, ending):
    window = window_towards_stopped(agent, partner)
    request = window.put(pattern(LENGTH, seed=7), 1, request=True)
    resume_soon(partner)
    if ending == "dropped window":
        del window, request
    else:
        with agent if ending == "agent's block" else request:
            pass
        window.release()
    partner.resume()
    assert has_landed(partner)


def test_the_failure_of_a_dropped_window_s_operation_is_logged(partner, logged):
    with farcopy.Agent(timeout=1) as agent:
        window_towards_stopped(agent, partner).put(pattern(LENGTH), 1)
        (line,) = logged()
    assert "window" in line
