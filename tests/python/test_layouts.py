"""Mistakes that would copy garbage: other types or shapes, masks, tables and old regions."""

import mmap
import platform
import tempfile

import farcopy
import numpy as np
import pytest
from farcopy import READ, Kind, MismatchError, StaleError, Type
from others import pair_with, pattern


def by_arrays(agent, target, source):
    agent.read([target], None, [source])


def by_regions(agent, target, source):
    agent.create_transfer(READ, agent.register(target), None, agent.register(source)).post().wait()


def by_lists(agent, target, source):
    agent.register(target)
    ours, theirs = agent.create_list([target]), agent.create_list([source])
    agent.make_transfer(READ, ours, None, theirs, None).post().wait()


@pytest.mark.parametrize("copy", [by_arrays, by_regions, by_lists])
@pytest.mark.parametrize(
    ("ours", "theirs", "words"),
    [
        (("f4", 6), ("i4", 6), r"local array is float32 of shape \(6,\).* remote one int32 of"),
        (("f2", 12), ("f4", 6), "float16.*float32"),
        (("u4", 6), ("i4", 6), "uint32.* int32"),
        ((">i4", 6), ("<i4", 6), "byte-swapped int32"),
        (("c8", 3), ("f8", 3), "complex64.*float64"),
        (("?", 6), ("i1", 6), "bool.*int8"),
        (("M8[s]", 6), ("f8", 6), "items of size 8.*float64"),
        (("f4", (2, 3)), ("f4", (3, 2)), r"\(2, 3\).*\(3, 2\)"),
        (("f4", (2, 3, 4)), ("f4", (2, 4, 3)), r"\(2, 3, 4\).*\(2, 4, 3\)"),
        (("u1", (4, 4, 3)), ("u1", (3, 4, 4)), r"uint8 of shape \(4, 4, 3\)"),
    ],
)
def test_two_arrays_must_agree_unless_one_is_bytes(agent, copy, ours, theirs, words):
    target, source = np.zeros(ours[1], ours[0]), np.ones(theirs[1], theirs[0])
    agent.register(source)
    with pytest.raises(MismatchError, match=words):
        copy(agent, target, source)
    assert not any(target.tobytes())
    copy(agent, target.reshape(-1).view(np.uint8), source)
    assert target.tobytes() == source.tobytes()


def test_lists_of_unlike_arrays_are_checked_pair_by_pair(agent):
    targets = [np.zeros(4, "f4"), np.zeros(4, "i4")]
    sources = [np.ones(4, "i4"), np.ones(4, "f4")]
    ours, theirs = (agent.create_list(agent.register_blocks(x)) for x in (targets, sources))
    with pytest.raises(MismatchError, match="block 1: the local array is float32"):
        agent.make_transfer(READ, ours, [1, 0], theirs, np.zeros(2, np.int64))
    with pytest.raises(farcopy.RangeError):
        agent.make_transfer(READ, ours, [2], theirs, np.array([-1], np.int32))
    agent.make_transfer(READ, ours, None, theirs, [1, 0]).post().wait()
    assert all((target == 1).all() for target in targets)


@pytest.mark.parametrize("form", [list, tuple, np.array, lambda mask: list(np.array(mask))])
def test_booleans_are_no_indices(agent, form):
    blocks = agent.create_list(agent.register_blocks([bytearray(8), bytearray(8)]))
    with pytest.raises(TypeError, match="bool"):
        agent.make_transfer(READ, blocks, form([True, False]), blocks, None)


@pytest.mark.parametrize("split", [list, lambda table: [row.copy() for row in table]])
@pytest.mark.parametrize("columns", [2, 3])
def test_the_rows_of_a_table_are_not_taken_for_memory(agent, split, columns):
    length = 8 * columns  # that of a row itself, so that no other check finds the mistake
    source, target = agent.register(pattern(2 * length)), np.zeros(2 * length, np.uint8)
    address = agent.register(target).address
    table = np.array([(address + at, length, 0)[:columns] for at in (0, length)])
    remote = [(source.address + at, length) for at in (0, length)]
    for use in (agent.register_blocks, agent.create_list, lambda x: agent.read(x, None, remote)):
        with pytest.raises(TypeError, match=r"names a block or memory to copy.*uint8"):
            use(split(table))
    agent.read(table, None, remote)
    assert np.array_equal(target, pattern(2 * length))
    agent.read([row.view(np.uint8) for row in table], None, remote)
    assert table.tobytes() == target.tobytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has MAP_32BIT")
def test_a_row_may_name_a_low_address_as_debians_python_has_them(agent):
    map_32bit = 0x40
    low = agent.register(mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | map_32bit))
    assert low.address < 1 << 32
    with pytest.raises(TypeError, match="names a block or memory to copy"):
        agent.create_list([np.array([low.address, 16])])
    agent.register_blocks([np.array([4 << 20, 16])])  # where that interpreter's code begins


def test_a_short_array_of_integers_is_still_memory(agent):
    target = np.zeros(3, np.int64)
    agent.read([target], None, agent.register(np.array([1, 2, 3])))
    assert list(target) == [1, 2, 3]


def test_a_window_takes_the_type_of_its_array_alone(agent, partner):
    group = pair_with(partner, agent)
    partner.begin("window = group.create_window(np.zeros(4, np.float32))")
    window = group.create_window(np.zeros(4, np.int32))
    partner.finish()
    wrong = {
        "float64": lambda: window.accumulate(np.ones(2), 1),
        "int32": lambda: window.put(np.ones(4, np.int32), 1),
        "float16": lambda: window.get(np.ones(4, np.float16), 1),
        "int64": lambda: window.fetch_and_op(1, 1, type=Type.INT64),
        "uint32": lambda: window.swap(1, 1, type=Type.UINT32),
    }
    for name, operation in wrong.items():
        with pytest.raises(
            MismatchError, match=f"on {name}, and the array of rank 1 holds float32"
        ):
            operation()
    window.accumulate(np.full(2, 0.5, np.float32), 1)
    window.put(np.float32(7).tobytes(), 1, 12)
    window.flush()
    assert window.fetch_and_op(2, 1, 4) == 0.5
    assert window.compare_and_swap(0, -3, 0, 4) == 0
    assert partner("window.memory.tolist()") == [0.5, 2.5, 0, 7]
    assert window.memory.tolist() == [0, -3, 0, 0]


@pytest.mark.parametrize("partial", [False, True])
def test_an_old_region_info_of_a_peer_is_stale(agent, partner, partial):
    peer, old = partner.share(agent, 4096)
    partner("new = agent.register(memory); region.deregister()")
    agent.add_peer(partner("agent.metadata([new])" if partial else "agent.metadata()"))
    target = np.zeros(4096, np.uint8)
    ours = agent.create_list(agent.register(target))
    with pytest.raises(StaleError):
        agent.read([target], peer, old)
    with pytest.raises(StaleError):
        agent.make_transfer(READ, ours, None, agent.create_list([old], peer), None).post().wait()
    assert not target.any()

    new = partner("new.describe()")
    halves = [new._replace(length=2048), (new.address + 2048, 2048, 3)]
    agent.read([target[:2048], target[2048:]], peer, halves)
    assert np.array_equal(target, pattern(4096))
    with pytest.raises(MismatchError, match="GPU"):
        agent.create_list(new, peer, kind=Kind.GPU)


def test_an_old_region_info_of_the_agent_is_stale_on_either_side(agent):
    memory, other = bytearray(64), agent.register(bytearray(64))
    with agent.register(memory) as region:
        old = region.describe()
    agent.register(memory)
    for local, remote in ((old, other), (other, old)):
        with pytest.raises(StaleError):
            agent.read(local, None, remote)


def test_a_region_info_from_before_a_restart_is_stale(agent):
    memory = bytearray(64)
    with farcopy.Agent("owner") as owner:
        old = owner.register(memory).describe()
    with farcopy.Agent("owner") as owner:
        assert owner.register(memory).describe().key == old.key
        with pytest.raises(StaleError, match="restarted"):
            agent.read([bytearray(64)], agent.add_peer(owner.metadata()), old)


def test_an_old_region_info_of_a_file_is_stale(agent):
    target = bytearray(3)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(b"new")
        with agent.register_file(file, id=5, length=3) as region:
            old = region.describe()
        new = agent.register_file(file, id=5, length=3).describe()
    with pytest.raises(StaleError):
        agent.read([target], None, old, remote_kind=Kind.FILE)
    agent.read([target], None, new)
    assert target == b"new"
