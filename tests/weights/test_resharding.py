"""Any sharding to any slicing, and what is refused before a byte moves."""

import os
import socket

import farcopy
import numpy as np
import pytest
import views
from farcopy.weights import Publisher, Shard, Subscriber, TensorInfo, list_tensors
from others import PATIENCE, pattern, wait_until

SEED = int(os.environ.get("FARCOPY_TEST_SEED", 1))
ROUNDS = int(os.environ.get("FARCOPY_TEST_ROUNDS", 1))


@pytest.mark.parametrize("paths", [None, "tcp"])
@pytest.mark.parametrize("round_", range(6 * ROUNDS))
def test_random_shapes_shardings_and_strides(job, paths, round_):
    rng = np.random.default_rng([SEED, round_])
    tensors = {f"t{i}": views.random_tensor(rng, 1 << 20) for i in range(60)}
    ranks = [{name: [] for name in tensors} for _ in range(rng.integers(1, 5))]
    for name, tensor in tensors.items():
        boxes = views.random_partition(rng, views.whole(tensor.shape))
        boxes += [views.random_box(rng, tensor.shape) for _ in range(rng.integers(3))]
        for box in boxes:
            view, _ = views.random_view(rng, tensor[box].shape, tensor.dtype)
            view[...] = tensor[box]
            ranks[rng.integers(len(ranks))][name].append(
                Shard(view, tensor.shape, views.offset_of(box))
            )
    job.publish(*ranks)

    # The second subscriber has the slicing of the first, so over tcp it reads from that one.
    for number in range(2):
        rng = np.random.default_rng([SEED, round_, 1])
        wanted, checks = {name: [] for name in tensors}, []
        for name, tensor in tensors.items():
            for box in (views.random_box(rng, tensor.shape) for _ in range(rng.integers(3))):
                view, base = views.random_view(rng, tensor[box].shape, tensor.dtype)
                wanted[name].append(Shard(view, tensor.shape, views.offset_of(box)))
                checks.append((name, view, base, tensor[box]))
        subscriber = job.subscriber(wanted, paths=paths)
        assert subscriber.pull(timeout=PATIENCE) == 1
        assert [name for name, *check in checks if not views.holds_exactly(*check)] == []
        info = subscriber.describe()
        needed = sum(expected.nbytes for *_, expected in checks)
        assert info.bytes == info.bytes_from_origin + info.bytes_from_relays == needed
        assert (info.bytes_from_relays > 0) == (number == 1 and paths == "tcp")


def test_fused_and_transposed_views_share_one_plan_for_all_versions(job):
    q, k = pattern(512 * 768).reshape(512, 768), pattern(256 * 768, 1).reshape(256, 768)
    halves = [
        {
            name: Shard(np.split(w, 2)[i], w.shape, (i * len(w) // 2, 0))
            for name, w in zip("qk", (q, k))
        }
        for i in range(2)
    ]
    publishers = job.publish(*halves)
    fused = np.zeros((768, 256 + 128), np.uint8)  # the second half of each, as columns
    subscriber = job.subscriber(
        {
            "q": Shard(fused[:, :256].T, q.shape, (256, 0)),
            "k": Shard(fused[:, 256:].T, k.shape, (128, 0)),
        }
    )
    for version in range(1, 4):
        assert subscriber.pull(newer_than=version - 1) == version == subscriber.version
        assert (fused == np.concatenate([q[256:], k[128:]]).T).all()
        for publisher in publishers:
            publisher.retract()
        q += 1
        k += 3
        for publisher in publishers:
            publisher.publish(version + 1)
    assert subscriber.describe().plans == 1


def test_a_broadcast_view_and_read_only_memory_can_be_published(job):
    row = pattern(1000)
    job.publish({"rows": np.broadcast_to(row, (300, 1000)), "text": b"constant"})
    rows, text = np.zeros((300, 1000), np.uint8), bytearray(8)
    job.subscriber({"rows": rows, "text": text}).pull()
    assert (rows == row).all() and text == b"constant"
    assert list_tensors(job.address) == {
        "rows": TensorInfo("uint8", (300, 1000)),
        "text": TensorInfo("uint8", (8,)),
    }


def ones(*shape, kind=np.float32):
    return np.ones(shape, kind)


def rows(start, count):
    return {"w": Shard(ones(count, 4), (8, 4), (start, 0))}


REFUSED_PULLS = {
    "missing name": ([{"v": ones(8, 4)}], farcopy.NotFoundError, "no tensor 'w'"),
    "another type": (
        [{"w": ones(8, 4, kind=np.int32)}],
        farcopy.MismatchError,
        "'w' is wanted as float32.* as int32",
    ),
    "another shape": ([{"w": ones(4, 8)}], farcopy.MismatchError, r"'w' .*\(8, 4\).*\(4, 8\)"),
    "a box that nobody holds": (
        [rows(0, 3), rows(5, 3)],
        farcopy.NotFoundError,
        r"shape \(2, 4\) at \(3, 0\) in 'w'",
    ),
    "ranks disagree on the shape": (
        [rows(0, 8), {"w": ones(9, 4)}],
        farcopy.MismatchError,
        r"disagree about 'w'.*rank 0.*\(9, 4\) on rank 1",
    ),
    "ranks disagree on the type": (
        [rows(0, 8), {"w": ones(8, 4, kind=np.int32)}],
        farcopy.MismatchError,
        "disagree about 'w'.*int32",
    ),
}


@pytest.mark.parametrize("case", REFUSED_PULLS)
def test_a_pull_is_refused_before_any_byte_moves(job, case):
    ranks, error, text = REFUSED_PULLS[case]
    job.publish(*({"a": ones(1 << 20), **each} for each in ranks))
    wanted = {"a": 0 * ones(1 << 20), "w": 0 * ones(8, 4)}
    with pytest.raises(error, match=f"{text}.*no tensor was changed") as raised:
        job.subscriber(wanted).pull(timeout=PATIENCE)
    assert raised.value.changed is False
    assert not any(array.any() for array in wanted.values())


def test_an_empty_shard_must_be_of_a_tensor_that_exists(job):
    job.publish({"w": ones(0, 4)})
    assert job.subscriber({"w": ones(0, 4)}).pull() == 1
    with pytest.raises(farcopy.NotFoundError, match="'v'"):
        job.subscriber({"v": ones(0, 4)}).pull()


def test_ranks_that_disagree_on_their_number_fail_the_pull(job):
    job.publisher(rows(0, 4), 0, 2).publish(1)
    dissenter = job.publisher(rows(4, 4), 1, 3)
    with pytest.raises(farcopy.MismatchError, match="2 for rank 0, and 3 for rank 1"):
        job.subscriber({"w": ones(8, 4)}).pull(timeout=PATIENCE)
    with pytest.raises(farcopy.MismatchError, match="number"):
        for version in range(1 << 30):
            dissenter.publish(version)

    # Once the rank has come with the right number, pulls wait again.
    job.publisher(rows(4, 4), 1, 2)
    subscriber = job.subscriber({"w": ones(8, 4)})

    def waits():
        with pytest.raises((farcopy.MismatchError, farcopy.TimedOutError)) as raised:
            subscriber.pull(timeout=0.05)
        return "rank 1 has nothing published" in str(raised.value)

    wait_until(waits)


def test_the_directory_uses_the_token(job):
    job.publish(rows(0, 8), token="right")
    with pytest.raises(farcopy.AuthError):
        job.subscriber(rows(0, 8), token="wrong").pull(timeout=PATIENCE)
    with pytest.raises(farcopy.AuthError):
        job.publisher(rows(0, 8), 1, 2, token="wrong")
    assert job.subscriber(rows(0, 8), token="right").pull() == 1


OVERLAPPING = np.lib.stride_tricks.as_strided(ones(16), (4, 4), (4, 4))
BAD_TENSORS = {
    "outside": ({"w": Shard(ones(4, 4), (6, 4), (3, 0))}, farcopy.RangeError, "'w'.*outside"),
    "negative": ({"w": Shard(ones(4), (8,), (-1,))}, farcopy.Error, "'w'.*offset"),
    "dimensions": ({"w": Shard(ones(4), (4, 4), (0, 0))}, farcopy.MismatchError, "'w'"),
    "huge": ({"w": Shard(ones(1, 1), (1 << 40,) * 2, (0, 0))}, farcopy.RangeError, "'w'"),
    "no array": ({"w": [1, 2]}, TypeError, "'w'.*buffer protocol"),
    "objects": ({"w": np.array([None])}, farcopy.InvalidError, "'w'.*objects"),
    "read-only": ({"w": b"abc"}, farcopy.PermissionDeniedError, "'w'.*read-only"),
    "overlapping": ({"w": OVERLAPPING}, farcopy.InvalidError, "'w'.*overlap"),
    "long name": ({"w" * 1025: ones(1)}, farcopy.LimitError, "1024"),
    "zero in a name": ({"w\0": ones(1)}, ValueError, "null"),
    "number as a name": ({1: ones(1)}, TypeError, "name"),
    "no mapping": ([ones(1)], TypeError, "mapping"),
}


@pytest.mark.parametrize("case", BAD_TENSORS)
def test_bad_tensors_are_named(case):
    tensors, error, text = BAD_TENSORS[case]
    with pytest.raises(error, match=text):
        Subscriber("127.0.0.1:1", tensors)


def test_bad_addresses_and_ranks(job):
    for address in ("127.0.0.1", "127.0.0.1:99999", ":1"):
        with pytest.raises(farcopy.InvalidError, match="HOST:PORT"):
            Publisher(address, {})
    for rank, size in ((2, 2), (0, 0), (1 << 32, 2)):
        with pytest.raises(farcopy.InvalidError, match="rank"):
            job.publisher({}, rank, size)
    with pytest.raises(farcopy.LimitError):
        job.publisher({}, 0, 1 << 20)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(farcopy.BusyError):
        Publisher(f"127.0.0.1:{taken.getsockname()[1]}", {})
