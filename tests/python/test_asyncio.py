import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import farcopy
import numpy as np
import pytest
from farcopy import READ, WRITE, State, Status
from others import PATIENCE, pattern


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def started(awaitable):
    """A task that has run up to its first sleep."""
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0.02)
    assert not task.done()
    return task


async def gather_rows(agent, peer, remote, rows):
    memory = np.zeros((rows, remote.length // rows), np.uint8)
    agent.register(memory)
    length = memory.shape[1]
    await asyncio.gather(
        *(
            agent.create_transfer(READ, [row], peer, [(remote.address + i * length, length)]).post()
            for i, row in enumerate(memory)
        )
    )
    return memory.ravel()


def test_loops_on_several_threads_await_one_agent(agent, other):
    peer, remote = other.share(agent, 8 << 20)
    with ThreadPoolExecutor(3) as pool:
        for memory in pool.map(lambda _: run(gather_rows(agent, peer, remote, 16)), range(12)):
            assert np.array_equal(memory, pattern(8 << 20))


@pytest.mark.parametrize("queued", [False, True])
def test_many_awaits_take_no_thread_and_few_descriptors(stall, queued):
    async def main():
        queue = stall.agent.create_queue() if queued else None
        blocks = [(stall.local.address, 64)], stall.peer, [(stall.remote.address, 64)]
        transfers = [stall.agent.create_transfer(WRITE, *blocks, queue=queue) for _ in range(600)]
        before = threading.active_count(), len(os.listdir("/proc/self/fd"))
        everything = await started(asyncio.gather(*(each.post() for each in transfers)))
        again = await started(transfers[0])
        assert threading.active_count() == before[0]
        assert len(os.listdir("/proc/self/fd")) < before[1] + 10
        stall.other.resume()
        await everything
        await again
        assert all(each.test() for each in transfers)
        if queued:
            assert {(await queue.get()).transfer for _ in transfers} == set(transfers)

    run(main())


def test_an_await_raises_the_transfer_s_error(stall):
    with pytest.raises(farcopy.Error) as raised:
        run(stall.post(deadline=0.05))
    assert raised.value.cause is Status.TIMEOUT


def test_cancelling_the_task_ends_the_transfer(stall):
    transfer = stall.post()
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(transfer, 0.05))
    info = transfer.describe()
    assert (info.state, info.cause) == (State.ENDED, Status.CANCELLED)


@pytest.mark.parametrize("freed", ["transfer", "agent"])
def test_freeing_from_another_thread_ends_an_await(stall, freed):
    async def main():
        transfer = stall.post()
        task = await started(transfer)
        await asyncio.to_thread(transfer.release if freed == "transfer" else stall.agent.close)
        with pytest.raises(farcopy.Error) as raised:
            await task
        assert raised.value.cause in (Status.CLOSED, Status.CANCELLED)

    run(main())


def test_each_notification_goes_to_one_task_and_none_to_a_cancelled_one(agent, other):
    other("peer = agent.add_peer(blob)", blob=agent.metadata())

    async def main():
        queue = agent.queue()
        tasks = [await started(queue.get()) for _ in range(4)]
        other("for i in range(3): agent.notify(peer, str(i))")
        tasks.pop(0).cancel()
        assert sorted(note.message for note in await asyncio.gather(*tasks)) == [b"0", b"1", b"2"]

    run(main())


@pytest.mark.parametrize("freed", ["queue", "agent"])
def test_async_iteration_ends_with_the_queue(agent, freed):
    async def collect(queue):
        return [note.message async for note in queue]

    async def main():
        queue = agent.queue()
        agent.notify(None, b"one")
        task = await started(collect(queue))
        queue.release() if freed == "queue" else agent.close()
        assert await task == [b"one"]

    run(main())
