"""Moving bytes and notifications between real processes."""

import math
import pickle
import select
import time

import farcopy
import numpy as np
import pytest
from farcopy import READ, WRITE, Kind, State, Status
from others import PATIENCE, Other, pattern

BLOCK = 4096
BLOCKS = 512


def blocks_of(region):
    return [(region.address, BLOCK, 0, BLOCK, region.length // BLOCK)]


@pytest.mark.parametrize("path", ["mapped", "cma", "ring", "tcp"])
def test_scattered_blocks_move_both_ways(agent, other, path):
    found = {each.name: each for each in agent.paths()}[path]
    if not found.available:
        pytest.skip(f"{path}: {found.detail}")
    peer, remote = other.share(agent, BLOCKS * BLOCK, mapped=path == "mapped")
    memory = np.frombuffer(farcopy.allocate(BLOCKS * BLOCK), np.uint8).reshape(BLOCKS, BLOCK)
    ours = agent.create_list(blocks_of(agent.register(memory)))
    theirs = agent.create_list(blocks_of(remote), peer)
    random = np.random.default_rng(1)
    here, there, back = (random.permutation(BLOCKS)[:200] for _ in range(3))
    source = pattern(BLOCKS * BLOCK).reshape(BLOCKS, BLOCK)

    with agent.make_transfer(READ, ours, here, theirs, there, paths=path) as transfer:
        assert transfer.describe().state is State.MADE
        before = time.monotonic()
        try:
            assert transfer.post().wait()
        except farcopy.NoPathError as error:
            if path != "cma":
                raise
            pytest.skip(str(error))  # Yama may forbid it between these two
        info = transfer.describe()
        assert transfer.results() == [Status.OK] * 200
    assert (info.state, info.status, info.path) == (State.ENDED, Status.OK, path)
    assert (info.blocks, info.bytes, info.bytes_done) == (200, 200 * BLOCK, 200 * BLOCK)
    assert before <= info.posted_at <= info.posted_at + info.transfer_time <= time.monotonic()
    expected = np.zeros_like(memory)
    expected[here] = source[there]
    assert np.array_equal(memory, expected)

    assert agent.make_transfer(WRITE, ours, here, theirs, back, paths=path).post().wait()
    source[back] = memory[here]
    assert np.array_equal(other("memory"), source.ravel())
    assert agent.describe().bytes_done == 400 * BLOCK


def test_a_transfer_is_posted_again_with_new_options(agent, other):
    peer, remote = other.share(agent, 100)
    memory = bytearray(100)
    transfer = agent.create_transfer(WRITE, agent.register(memory), peer, remote)
    for value in (1, 2, 3):
        memory[:] = [value] * 100
        transfer.configure(notification=f"round {value}")
        assert transfer.post().wait()
        assert other("bytes(memory)") == memory
    notes = other("agent.queue().wait(0)")
    assert [note.message for note in notes] == [b"round 1", b"round 2", b"round 3"]
    assert {note[:2] for note in notes} == {("test", agent.describe().incarnation)}


def test_notifications_carry_any_bytes(agent, other):
    other("peer = agent.add_peer(blob)", blob=agent.metadata())
    messages = [b"", b"a\0b", bytes(pattern(farcopy.MAX_NOTIFICATION))]
    with agent.queue() as queue:
        assert queue.wait(0) == queue.wait(0.01) == []
        assert not select.select([queue], [], [], 0)[0]
        other("for each in messages: agent.notify(peer, each)", messages=[*messages, "é"])
        assert select.select([queue], [], [], 0)[0]
        assert [note.message for note in queue.wait(capacity=3)] == messages
        assert next(queue).message == "é".encode()


def test_a_queue_keeps_posted_transfers_and_returns_their_tags(agent, other):
    peer, remote = other.share(agent, 200 * BLOCK)
    memory = np.zeros((200, BLOCK), np.uint8)
    agent.register(memory)
    queue = agent.create_queue()
    for i in range(200):
        block = (remote.address + i * BLOCK, BLOCK)
        agent.create_transfer(READ, [memory[i]], peer, [block], queue=queue, tag=("row", i)).post()
    ends = []
    while len(ends) < 200:
        ends += queue.wait(PATIENCE)
    assert sorted(end.tag for end in ends) == [("row", i) for i in range(200)]
    assert all(end.status is Status.OK and end.transfer.tag is end.tag for end in ends)
    assert np.array_equal(memory.ravel(), pattern(200 * BLOCK))


def test_metadata_may_be_partial_and_adds_up(agent):
    with farcopy.Agent("owner") as owner:
        first, second = owner.register_blocks([bytearray(b"first"), bytearray(b"second")])
        peer = agent.add_peer(owner.metadata([]))
        assert peer.regions() == []
        assert agent.add_peer(owner.metadata([second])) is peer is agent.find_peer("owner")
        assert [region.key for region in peer.regions()] == [second.describe().key]
        memory = bytearray(5)
        local = agent.register(memory)
        with pytest.raises(farcopy.Error, match="region"):
            agent.read(local, peer, first.describe())
        agent.add_peer(owner.metadata([first]))
        agent.read(local, peer, first.describe())
        assert memory == b"first"
        assert peer.describe() == ("owner", owner.describe().incarnation, 2)
        peer.remove()
        with pytest.raises(farcopy.NotFoundError):
            agent.find_peer("owner")


def test_millions_of_even_blocks_are_one_run(agent):
    region = agent.register(farcopy.allocate(8 << 20))
    blocks = agent.create_list([(region.address, 1, 0, 1, 8 << 20)])
    assert len(blocks) == 8 << 20
    assert blocks.describe()[:4] == (Kind.HOST, 8 << 20, 1, 8 << 20)
    assert blocks.describe().footprint < 1 << 20


def test_permissions_hold(agent, other):
    local = agent.register(bytearray(64))
    peer, remote = other.share(agent, 64, remote_write=False)
    with pytest.raises(farcopy.PermissionDeniedError):
        agent.write(local, peer, remote)
    assert np.array_equal(other("memory"), pattern(64))
    peer, remote = other.share(agent, 64, remote_read=False)
    with pytest.raises(PermissionError):
        agent.read(local, peer, remote)


def test_a_deregistered_region_is_stale(agent, other):
    peer, remote = other.share(agent, 64)
    memory = bytearray(64)
    transfer = agent.create_transfer(READ, agent.register(memory), peer, remote)
    other("region.deregister()")
    with pytest.raises(farcopy.StaleError):
        transfer.post().wait()
    assert transfer.results() == [Status.STALE]
    assert transfer.describe().message
    assert memory == bytes(64)


def test_a_revoked_agent_needs_new_metadata(agent, other):
    peer, remote = other.share(agent, 64)
    local = agent.register(bytearray(64))
    agent.read(local, peer, remote)
    other("agent.revoke('test')")
    with pytest.raises(farcopy.RevokedError):
        agent.read(local, peer, remote)
    agent.read(local, agent.add_peer(other("agent.metadata()")), remote)


def test_a_killed_peer_fails_the_wait(agent):
    with Other() as other:
        peer, remote = other.share(agent, 1 << 20)
        transfer = agent.create_transfer(WRITE, agent.register(bytearray(1 << 20)), peer, remote)
        assert transfer.post().wait()
        other.stop()
        transfer.post()
        other.kill()
        with pytest.raises(farcopy.Error) as raised:
            transfer.wait()
    assert raised.value.cause is Status.PEER_LOST


def test_a_wait_that_runs_out_leaves_the_transfer_running(stall):
    stall.memory[:] = 7
    transfer = stall.post(timeout=math.inf)
    assert not transfer.test()
    assert not transfer.wait(0.15)
    assert transfer.describe().state is State.RUNNING
    for refused in (transfer.post, transfer.configure, transfer.results):
        with pytest.raises(farcopy.BusyError):
            refused()
    stall.other.resume()
    assert transfer.wait()
    assert stall.other("bool((memory == 7).all())")


@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_a_transfer_times_out(stall, limit):
    with pytest.raises(farcopy.Error) as raised:
        stall.write(**{limit: 0.05})
    error = raised.value
    assert error.cause is Status.TIMEOUT
    assert isinstance(error.__cause__ or error, TimeoutError)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.cause, str(copy)) == (type(error), error.cause, str(error))


def test_a_cancelled_transfer_says_so(stall):
    transfer = stall.post()
    assert transfer.cancel()
    with pytest.raises(farcopy.Error) as raised:
        transfer.test()
    assert raised.value.cause is transfer.describe().cause is Status.CANCELLED
