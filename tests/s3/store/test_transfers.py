"""Reads, writes and queries against a store that behaves."""

import random
import threading
import time

import farcopy
import numpy as np
import pytest
from farcopy import READ, WRITE, Kind, Status
from scenarios.tools import PATIENCE, noise
from scenes import KIB, MIB, Hold, recording, zeros


def shuffled(key, data, count):
    """Blocks of random lengths that cover the data, in a random order."""
    edges = [0, *sorted(random.Random(count).sample(range(1, len(data)), count - 1)), len(data)]
    blocks = [(key, a, data[a:b].copy()) for a, b in zip(edges, edges[1:])]
    random.Random(count).shuffle(blocks)
    return blocks


def test_neighbours_merge_and_far_ranges_do_not(store, proxy, scene):
    data = noise(3 * MIB, 1)
    store.put("key", data)
    seen = recording(proxy)
    offsets = [start + i * 1000 for i in range(100) for start in (2 * MIB, 5)]
    blocks = [("key", offset, zeros(700)) for offset in offsets]
    assert scene().transfer(READ, blocks).post().wait()
    assert all((array == data[at : at + 700]).all() for _, at, array in blocks)
    assert seen == [("get", "key")] * 2


def test_blocks_may_read_the_same_bytes(store, scene):
    data = noise(MIB, 2)
    store.put("key", data)
    ranges = [(0, MIB), (5, 10), (5, 300 * KIB), (100, 1), (MIB - 1, 1), (0, MIB)]
    blocks = [("key", at, zeros(length)) for at, length in ranges]
    assert scene(s3_part_size="64k").transfer(READ, blocks).post().wait()
    assert all((array == data[at : at + len(array)]).all() for _, at, array in blocks)


@pytest.mark.parametrize("step", ["get", "part", "head"])
def test_requests_run_in_parallel(store, proxy, scene, step):
    data = noise(20 * MIB, 3)
    store.put("key", data)
    together = threading.Barrier(4, timeout=PATIENCE)

    def rule(request):
        if request.step == step:
            together.wait()
        return request.forward()

    proxy.rule = rule
    one = scene(s3_part_size="5m")
    if step == "head":
        assert one.agent.query_objects(one.bucket, ["a", "b", "c", "d"]) == [None] * 4
    elif step == "get":
        assert one.read("key", len(data)) == data.tobytes()
    else:
        one.write("copy", data)
        assert store.get("copy") == data.tobytes()
    assert not together.broken


@pytest.mark.parametrize(
    ("length", "steps"),
    [
        (5000, ["put"]),
        (10 * MIB - 1, ["put"]),
        (10 * MIB, ["create", "part", "part", "complete"]),
        (10 * MIB + 1, ["create", "part", "part", "part", "complete"]),
    ],
)
def test_a_write_gathers_its_blocks_and_replaces_the_object(store, proxy, scene, length, steps):
    store.put("key", bytes(length + 10))
    data, seen = noise(length, 4), recording(proxy)
    assert scene(s3_part_size="10m").transfer(WRITE, shuffled("key", data, 300)).post().wait()
    assert store.get("key") == data.tobytes()
    assert [step for step, _ in seen] == steps


def test_one_of_two_blocks_for_the_same_place_wins(store, scene):
    first, second = noise(KIB, 5), noise(KIB, 6)
    assert scene().transfer(WRITE, [("key", 0, first), ("key", 0, second)]).post().wait()
    assert store.get("key") in (first.tobytes(), second.tobytes())


def test_many_objects_from_many_threads_and_transfers(store, scene):
    one = scene(farcopy.Bucket(store.name), s3_connections=8, s3_threads=3)
    contents = {f"k{i}": noise(1 + 97 * i, i) for i in range(120)}
    keys = list(contents)
    writes = [one.transfer(WRITE, [(k, 0, contents[k]) for k in keys[i::40]]) for i in range(40)]
    threads = [threading.Thread(target=transfer.post) for transfer in writes]
    for thread in threads:
        thread.start()
    for thread, transfer in zip(threads, writes):
        thread.join()
        assert transfer.wait()
    blocks = [(key, 0, zeros(len(data))) for key, data in contents.items()]
    assert one.transfer(READ, blocks).post().wait()
    assert all((array == contents[key]).all() for key, _, array in blocks)


def test_prepared_lists_pick_objects_by_index(store, scene):
    one, pool = scene(), noise(8 * KIB, 7).reshape(8, KIB)
    one.agent.register(pool)
    pages = one.agent.create_list(list(pool))
    regions = [one.agent.register_object(one.bucket, str(i), length=KIB) for i in range(3)]
    slots = one.agent.create_list(regions)
    assert one.agent.make_transfer(WRITE, pages, [5, 1], slots, [0, 2]).post().wait()
    assert (store.keys(), store.get("2")) == (["0", "2"], pool[1].tobytes())
    reading = one.agent.make_transfer(READ, pages, [0], slots, [0])
    assert reading.post().wait()
    assert (pool[0] == pool[5]).all()
    assert reading.describe().path == "s3"


def test_the_newest_region_decides_and_an_older_one_takes_over(store, scene):
    one, data = scene(), noise(KIB, 8)
    one.agent.register_object(one.bucket, "key", id=1)
    shut = one.agent.register_object(one.bucket, "key", id=1, length=KIB, read_only=True)
    arguments = (WRITE, [data], None, [(0, KIB, 1)])
    with pytest.raises(farcopy.PermissionDeniedError):
        one.agent.create_transfer(*arguments, remote_kind=Kind.OBJECT)
    shut.deregister()
    view = one.agent.register_object(one.bucket, "key", id=1, length=KIB)
    transfer = one.agent.create_transfer(*arguments, remote_kind=Kind.OBJECT)
    view.deregister()
    assert transfer.post().wait()
    assert store.get("key") == data.tobytes()


KEYS = [
    "a b+c",
    "%2F%",
    "?x=1&y#z",
    "<Error>&amp;\"'",
    "né/雪",
    "tab\tline\nHost: x",
    "~*(!),;=:@$",
    "x" * 250,
]


def test_a_key_is_text_whatever_it_holds(store, scene):
    one = scene(farcopy.Bucket(store.name), s3_part_size="64k")
    for length in (100, 200 * KIB):  # whole, and in parts
        for seed, key in enumerate(KEYS):
            data = noise(length, seed)
            one.write(key, data)
            assert one.read(key, length) == store.get(key) == data.tobytes()
    assert sorted(store.keys()) == sorted(KEYS)
    assert all(one.agent.query_objects(one.bucket, KEYS))


@pytest.mark.parametrize("key", ["../tests/other", "a/../b", "./b", "/"])
def test_a_key_leads_nowhere_else(store, proxy, scene, key):
    """MinIO refuses these, and S3 takes them as they are."""
    seen = recording(proxy)
    with pytest.raises(farcopy.Error, match="s3://"):
        scene().write(key, noise(10, 9))
    assert (seen, store.keys()) == ([("put", key)], [])


def test_an_error_shows_any_key_on_one_line(scene):
    with pytest.raises(farcopy.NotFoundError, match=r"/100%s\\x0a: .*NoSuchKey"):
        scene().read("100%s\n", 1)
    with pytest.raises(farcopy.NotFoundError, match=r"/start.*\.\.\..*end: .*NoSuchKey"):
        scene().read("start" + "/long" * 200 + "end", 1)


def test_a_query_tells_length_and_time(store, scene):
    store.put("full", bytes(123))
    store.put("empty", b"")
    one = scene()
    full, missing, empty, *rest = one.agent.query_objects(
        one.bucket, ["full", "missing", "empty", *map(str, range(200))]
    )
    assert (full.length, missing, empty.length, rest) == (123, None, 0, [None] * 200)
    assert abs(full.modified - time.time()) < 600


def test_the_bucket_can_be_named_in_the_host(store, scene):
    bucket = farcopy.Bucket(store.name, endpoint="http://localhost:9000/", virtual_addressing=True)
    scene(bucket).write("key", noise(10, 10))
    assert store.keys() == ["key"]


def failure_of(transfer, kind, words):
    with pytest.raises(kind, match=words):
        transfer.post().wait()
    return transfer.results()


def test_a_missing_object_fails_its_own_blocks(store, scene):
    store.put("there", b"abcdef")
    blocks = [("there", 0, zeros(2)), ("gone", 0, zeros(2)), ("there", 4, zeros(2))]
    transfer = scene().transfer(READ, blocks)
    results = failure_of(transfer, farcopy.NotFoundError, f"block 1: s3://{store.name}/gone: ")
    assert results == [Status.OK, Status.NOT_FOUND, Status.OK]
    assert (b"".join(array for _, _, array in blocks), transfer.bytes_done) == (b"ab\0\0ef", 4)


@pytest.mark.parametrize(("offset", "length"), [(4, 3), (6, 1), (10 * MIB, 1), (4, 3 * MIB)])
def test_a_read_past_the_end_fails_its_own_block(store, scene, offset, length):
    store.put("key", b"abcdef")
    blocks = [("key", offset, zeros(length)), ("key", 0, zeros(4))]
    transfer = scene(s3_part_size="1m").transfer(READ, blocks)
    results = failure_of(
        transfer, farcopy.FileError, "block 0: s3://.*/key: .*past the object's end"
    )
    assert (results, blocks[1][2].tobytes()) == ([Status.IO, Status.OK], b"abcd")


def test_an_empty_object_has_no_first_byte(store, scene):
    store.put("key", b"")
    with pytest.raises(farcopy.FileError, match="past the object's end"):
        scene().read("key", 1)


@pytest.mark.parametrize("offsets", [[1], [0, 11]])
def test_a_write_at_an_offset_leaves_the_object_alone(store, scene, offsets):
    store.put("key", b"old")
    blocks = [("other", 0, zeros(10)), *(("key", offset, zeros(10)) for offset in offsets)]
    words = f"block 1: s3://.*/key: cannot write at offset {offsets[-1]}"
    results = failure_of(scene().transfer(WRITE, blocks), farcopy.InvalidError, words)
    assert results == [Status.OK] + [Status.INVALID] * len(offsets)
    assert (store.get("key"), store.get("other")) == (b"old", bytes(10))


def test_an_object_that_changes_between_two_ranges_fails_all_its_blocks(store, proxy, scene):
    store.put("key", b"a" * MIB)
    store.put("other", b"c")

    def rule(request):
        if request.key == "key" and request.offset:
            store.put("key", b"b" * MIB)
        return request.forward()

    proxy.rule = rule
    blocks = [("key", 0, zeros(1)), ("other", 0, zeros(1)), ("key", MIB - 1, zeros(1))]
    transfer = scene(s3_connections=1).transfer(READ, blocks)
    results = failure_of(transfer, farcopy.StaleError, "s3://.*/key: the object changed")
    assert results == [Status.STALE, Status.OK, Status.STALE]


def test_a_missing_bucket_is_named(scene):
    with pytest.raises(farcopy.NotFoundError, match=r"s3://no-such/key: .*NoSuchBucket"):
        scene(farcopy.Bucket("no-such")).write("key", zeros(3 * MIB))


def test_a_silent_bucket_holds_up_no_other(store, proxy, scene):
    store.put("key", b"x")
    hold, slow = Hold(proxy, "get"), scene(s3_connections=1)
    stalled = slow.transfer(READ, [("key", 0, zeros(1))], timeout=float("inf")).post()
    hold.reached()
    slow.bucket = farcopy.Bucket(store.name)
    assert slow.read("key", 1) == b"x"
    hold.release()
    assert stalled.wait()


def test_a_huge_block_fails_soon(store, scene):
    store.put("key", b"x")
    lazy = np.memmap(f"/dev/shm/{store.name}", np.uint8, "w+", shape=6 << 30)
    transfer = scene(farcopy.Bucket(store.name)).transfer(READ, [("key", 0, lazy)])
    assert failure_of(transfer, farcopy.FileError, "past the object's end") == [Status.IO]
    assert lazy[0] == ord("x")
