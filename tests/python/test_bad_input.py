"""Each mistake raises an error that names its cause, moves nothing and leaves the agent usable."""

import math
import types

import farcopy
import numpy as np
import pytest
from farcopy import READ, InvalidError, LimitError, MetadataError, MismatchError, RangeError
from others import pattern


@pytest.fixture
def scene(agent):
    source = pattern(1024)
    target = np.zeros_like(source)
    ours, theirs = agent.register(target), agent.register(source)
    local, remote = (agent.create_list([(x.address, 64, 0, 64, 16)]) for x in (ours, theirs))

    def make(picks, places=None, **options):
        return agent.make_transfer(READ, local, places, remote, picks, **options)

    def read(blocks, **options):
        return agent.read([(ours.address, 64)], None, blocks, **options)

    yield types.SimpleNamespace(**locals(), at=theirs.address)
    assert not target.any()
    make(None).post().wait()
    assert np.array_equal(target, source)


class NoCapsule:
    def __dlpack__(self, **keywords):
        return 5


def damaged(blob):
    return blob[:20] + bytes([blob[20] ^ 1]) + blob[21:]


MISTAKES = {
    "index past the end": (RangeError, "16", lambda s: s.make([0, 16])),
    "negative index": (RangeError, "-1", lambda s: s.make([-1])),
    "negative int32": (RangeError, "-1", lambda s: s.make(np.array([-1], "i4"))),
    "negative int8": (RangeError, "-1", lambda s: s.make(np.array([-1], "i1"))),
    "index that wraps to 0": (RangeError, "4294967296", lambda s: s.make(np.array([1 << 32]))),
    "the same in a list": (RangeError, "4294967296", lambda s: s.make([1 << 32])),
    "huge index": (RangeError, r"\[1\]", lambda s: s.make([0, 1 << 80])),
    "float index": (TypeError, "float", lambda s: s.make([1.0])),
    "float indices": (TypeError, "integers", lambda s: s.make(np.ones(2))),
    "mask": (TypeError, "integers", lambda s: s.make(np.ones(16, bool))),
    "swapped bytes": (
        TypeError,
        "integers",
        lambda s: s.make(np.ones(2, np.dtype("i4").newbyteorder())),
    ),
    "square indices": (TypeError, "one dimension", lambda s: s.make(np.zeros((2, 2), int))),
    "one number": (TypeError, "remote_indices", lambda s: s.make(3)),
    "counts differ": (MismatchError, "2 local.*1 remote", lambda s: s.make([1], [1, 2])),
    "more than the list": (RangeError, "17", lambda s: s.make([0] * 17)),
    "lengths differ": (MismatchError, "64.*63", lambda s: s.read([(s.at, 63)])),
    "rows differ": (MismatchError, "1 local.*0 remote", lambda s: s.read([])),
    "past the region": (farcopy.Error, "region", lambda s: s.read([(s.at + 1023, 64)])),
    "null address": (farcopy.Error, "null|0x0", lambda s: s.read([(0, 64)])),
    "address overflows": (RangeError, "overflow", lambda s: s.read([((1 << 64) - 8, 64)])),
    "address of 65 bits": (RangeError, "64 bits", lambda s: s.read([(s.at + (1 << 64), 64)])),
    "negative length": (RangeError, "length", lambda s: s.read([(s.at, -64)])),
    "short row": (InvalidError, "row of 1", lambda s: s.read([(s.at,)])),
    "run in one step": (InvalidError, "row of 5", lambda s: s.read([(s.at, 64, 0, 64, 1)])),
    "bare pair": (TypeError, "rows", lambda s: s.read((s.at, 64))),
    "bare array": (TypeError, "in a list", lambda s: s.read(s.source)),
    "no operation": (
        InvalidError,
        "READ",
        lambda s: s.agent.make_transfer("READ", s.local, None, s.remote, None),
    ),
    "no list": (
        TypeError,
        "farcopy.List",
        lambda s: s.agent.make_transfer(READ, s.ours, None, s.remote, None),
    ),
    "no peer": (TypeError, "farcopy.Peer", lambda s: s.agent.read(s.ours, "other", s.theirs)),
    "another's list": (
        InvalidError,
        "another agent",
        lambda s: farcopy.Agent().make_transfer(READ, s.local, None, s.remote, None),
    ),
    "unknown keyword": (TypeError, "timout", lambda s: s.make(None, timout=1)),
    "missing argument": (TypeError, "remote", lambda s: s.agent.read(s.ours, None)),
    "argument twice": (
        TypeError,
        "twice",
        lambda s: s.agent.read(s.ours, None, s.theirs, peer=None),
    ),
    "negative timeout": (InvalidError, "timeout", lambda s: s.make(None, timeout=-1)),
    "deadline of nan": (InvalidError, "deadline", lambda s: s.make(None, deadline=math.nan)),
    "timeout as text": (TypeError, "seconds", lambda s: s.make(None, timeout="2s")),
    "unknown path": (InvalidError, "pigeon", lambda s: s.make(None, paths="pigeon")),
    "no stream": (TypeError, "stream", lambda s: s.make(None, stream="default")),
    "wrong queue": (InvalidError, "create_queue", lambda s: s.make(None, queue=s.agent.queue())),
    "queue for a read": (
        InvalidError,
        "queue",
        lambda s: s.read([(s.at, 64)], queue=s.agent.create_queue()),
    ),
    "no capacity": (InvalidError, "capacity", lambda s: s.agent.queue().wait(0, 0)),
    "wait before post": (InvalidError, "posted", lambda s: s.make(None).wait()),
    "too many results": (RangeError, "16", lambda s: s.make(None).results(1, 1 << 60)),
    "long notification": (
        LimitError,
        "notification",
        lambda s: s.agent.notify(None, bytes(farcopy.MAX_NOTIFICATION + 1)),
    ),
    "notification of None": (TypeError, "bytes", lambda s: s.agent.notify(None, None)),
    "no memory": (TypeError, "buffer protocol", lambda s: s.agent.register([1, 2])),
    "no capsule": (TypeError, "capsule", lambda s: s.agent.register(NoCapsule())),
    "strided memory": (InvalidError, "contiguous", lambda s: s.agent.register(s.source[::2])),
    "array of objects": (InvalidError, "objects", lambda s: s.agent.register(np.array([s]))),
    "empty memory": (InvalidError, "length|empty", lambda s: s.agent.register(bytearray())),
    "address alone": (TypeError, "length", lambda s: s.agent.register(s.at)),
    "array and length": (TypeError, "slice", lambda s: s.agent.register(s.source, 8)),
    "null region": (InvalidError, "null", lambda s: s.agent.register(0, 64)),
    "host as GPU": (
        farcopy.Error,
        "GPU",
        lambda s: s.agent.register(s.source, kind=farcopy.Kind.GPU),
    ),
    "no kind": (InvalidError, "Kind", lambda s: s.agent.register(s.source, kind=9)),
    "damaged blob": (MetadataError, ".", lambda s: s.agent.add_peer(damaged(s.agent.metadata()))),
    "cut blob": (MetadataError, ".", lambda s: s.agent.add_peer(s.agent.metadata()[:-1])),
    "empty blob": (MetadataError, ".", lambda s: s.agent.add_peer(b"")),
    "blob as text": (TypeError, "bytes", lambda s: s.agent.add_peer("blob")),
    "no regions": (TypeError, "Region", lambda s: s.agent.metadata([s.local])),
    "zero in a name": (InvalidError, "zero", lambda s: s.agent.find_peer("a\0b")),
    "allocate nothing": (InvalidError, "length|0", lambda s: farcopy.allocate(0)),
    "allocate too much": (farcopy.Error, ".", lambda s: farcopy.allocate(1 << 63)),
    "make a handle": (TypeError, "cannot create", lambda s: farcopy.Transfer()),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(scene, name):
    error, text, attempt = MISTAKES[name]
    with pytest.raises(error, match=text):
        attempt(scene)


def test_indices_that_change_while_they_are_read(scene):
    class Shrinking:
        def __index__(self):
            picks.clear()
            return 0

    picks = [Shrinking(), 1, 2]
    with pytest.raises(IndexError):
        scene.make(picks)


def test_a_list_that_is_released_while_indices_are_read(scene):
    spare = scene.agent.create_list(scene.theirs)

    def picks():
        spare.release()
        yield 0

    with pytest.raises(farcopy.ClosedError, match="released"):
        scene.agent.make_transfer(READ, scene.local, None, spare, picks())


def test_many_blocks_are_registered_all_or_none(agent):
    memory = bytearray(64)
    with pytest.raises(InvalidError):
        agent.register_blocks([memory, (0, 64)])
    assert agent.describe().regions == 0
    memory.clear()  # raises BufferError while it is held


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (TypeError, {"thread": 2}),
        (TypeError, {"threads": 1.5}),
        (TypeError, {"name": 5}),
        (InvalidError, {"threads": -1}),
        (InvalidError, {"timeout": "soon"}),
        (InvalidError, {"timeout": math.nan}),
        (InvalidError, {"timeout": 1e300}),
        (InvalidError, {"paths": []}),
        (InvalidError, {"runtime_dir": "a\0b"}),
        (LimitError, {"name": "n" * (farcopy.MAX_NAME + 1)}),
    ],
)
def test_a_bad_option_is_named(error, options):
    with pytest.raises(error, match=next(iter(options))):
        farcopy.Agent(**options)
