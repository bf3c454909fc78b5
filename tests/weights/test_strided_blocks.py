"""Strided and empty arrays as blocks: in transfers, lists and windows."""

import farcopy
import numpy as np
import pytest
import views
from farcopy import READ, WRITE, Status
from others import pair_with, pattern


@pytest.fixture
def agent():
    with farcopy.Agent() as made:
        yield made


def random_arrays(rng, count=40):
    """Gives tensors, a view that holds each, and an empty view with the array around it."""
    tensors = [views.random_tensor(rng, 1 << 16) for _ in range(count)]
    sources = [views.random_view(rng, each.shape, each.dtype) for each in tensors]
    for tensor, (view, _) in zip(tensors, sources):
        view[...] = tensor
    return tensors, sources, [views.random_view(rng, each.shape, each.dtype) for each in tensors]


def register_bases(agent, arrays):
    agent.register_blocks([base for _, base in arrays if base.size])


def only_views(arrays):
    return [view for view, _ in arrays]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("way", ["read", "write", "lists"])
def test_views_are_copied_to_views(agent, way, seed):
    rng = np.random.default_rng(seed)
    tensors, sources, targets = random_arrays(rng)
    if way == "read":
        register_bases(agent, sources)
        agent.read(only_views(targets), None, only_views(sources))
    elif way == "write":
        register_bases(agent, targets)
        agent.write(only_views(sources), None, only_views(targets))
    else:
        register_bases(agent, sources + targets)
        ours = agent.create_list(only_views(targets))
        theirs = agent.create_list(only_views(sources)[::-1])
        assert len(ours) == len(tensors)
        assert ours.describe().bytes == sum(each.nbytes for each in tensors)
        order = rng.permutation(len(tensors))
        transfer = agent.make_transfer(READ, ours, order, theirs, len(tensors) - 1 - order)
        transfer.post().wait()
        assert transfer.results() == [Status.OK] * len(tensors)
    assert all(views.holds_exactly(*target, each) for target, each in zip(targets, tensors))


@pytest.mark.parametrize("place", ["ring", "tcp", "file"])
def test_a_view_pairs_with_contiguous_bytes_in_the_order_of_c(job, agent, tmp_path, place):
    tensors, sources, targets = random_arrays(np.random.default_rng(7))
    packed = b"".join(each.tobytes() for each in tensors)
    if place == "file":
        peer, region = None, agent.open_file(tmp_path / "file", create=True)
        options = {"remote_kind": farcopy.Kind.FILE}
    else:
        other = job.process()
        (peer, region), options = other.share(agent, len(packed)), {"paths": place}
    starts = region.address + np.cumsum([0] + [each.nbytes for each in tensors])
    blocks = [(start, each.nbytes, region.file) for start, each in zip(starts, tensors)]
    agent.write(only_views(sources), peer, blocks, **options)
    assert packed == ((tmp_path / "file").read_bytes() if not peer else other("memory.tobytes()"))
    agent.read(only_views(targets), peer, blocks, **options)
    assert all(views.holds_exactly(*target, each) for target, each in zip(targets, tensors))


def test_a_peer_names_its_view_as_runs(job, agent):
    other = job.process()
    peer, _ = other.share(agent, 6 * 50 * 40)
    theirs = agent.create_list(
        other("farcopy.runs_of(memory.reshape(6, 50, 40)[::2, 5:, 8:24])"), peer
    )
    base = np.zeros((3, 45, 20), np.uint8)
    agent.register(base)
    runs = farcopy.runs_of(base[..., 2:18])
    assert runs == [(base.ctypes.data + 2, 16, 0, 20, 3 * 45)]
    agent.make_transfer(READ, agent.create_list(runs), None, theirs, None).post().wait()
    expected = pattern(6 * 50 * 40).reshape(6, 50, 40)[::2, 5:, 8:24]
    assert views.holds_exactly(base[..., 2:18], base, expected)


def test_a_list_of_views_pairs_with_a_peers_pages(job, agent):
    peer, region = job.process().share(agent, 8 * 600)
    pages = agent.create_list([(region.address, 600, 0, 600, 8)], peer)
    matrix = np.zeros((600, 4), np.uint8)
    agent.register(matrix)
    columns = agent.create_list(list(matrix.T))
    agent.make_transfer(READ, columns, [3, 0], pages, [1, 7]).post().wait()
    assert (pattern(8 * 600).reshape(8, 600)[[1, 7]] == matrix[:, [3, 0]].T).all()
    assert not matrix[:, 1:3].any()
    for ours, theirs in ([4], [0]), ([0], [8]):
        with pytest.raises(farcopy.RangeError, match="outside"):
            agent.make_transfer(READ, columns, ours, pages, theirs)


def test_each_array_has_one_result(agent, tmp_path):
    (path := tmp_path / "file").write_bytes(bytes(range(150)))
    file = agent.open_file(path).file
    matrix = np.zeros((100, 2), np.uint8)
    local = [matrix[:, 0], matrix[:0], matrix[:, 1]]
    remote = [(0, 100, file), (0, 0, file), (100, 100, file)]
    transfer = agent.create_transfer(READ, local, None, remote, remote_kind=farcopy.Kind.FILE)
    with pytest.raises(farcopy.FileError):
        transfer.post().wait()
    assert transfer.results()[1:] == transfer.results(1) == [Status.OK, Status.IO]
    with pytest.raises(farcopy.FileError) as raised:
        agent.read(local, None, remote, remote_kind=farcopy.Kind.FILE)
    assert raised.value.results[1:] == [Status.OK, Status.IO]


def test_what_cannot_be_paired_is_refused(agent):
    matrix = np.ones((8, 8), np.uint8)
    agent.register(matrix)
    target = np.zeros((8, 8), np.uint8)
    repeated = np.lib.stride_tricks.as_strided(target, (8, 4), (0, 1))
    for local, remote, error, text in [
        (target[:, :4], matrix[:, :3], farcopy.MismatchError, "shape"),
        (target[:, :4], (matrix.ctypes.data, 31), farcopy.MismatchError, "32 local and 31"),
        (target[:, :4], matrix.reshape(-1)[::2], farcopy.MismatchError, "one shape"),
        (target[:0], (matrix.ctypes.data, 1), farcopy.MismatchError, "0 local and 1"),
        (repeated, matrix[:, :4], farcopy.InvalidError, "overlap"),
        (target[:, :4], (matrix.ctypes.data + 40, 32), farcopy.RangeError, "not inside"),
    ]:
        with pytest.raises(error, match=text):
            agent.create_transfer(READ, [local], None, [remote])
    with pytest.raises(farcopy.InvalidError, match="runs_of"):
        agent.create_list([matrix[:, :4], *farcopy.runs_of(matrix[:, 4:])])
    with pytest.raises(farcopy.InvalidError, match="contiguous"):
        agent.register_blocks([target[:, :4]])
    assert agent.create_transfer(WRITE, [repeated], None, [matrix[:, :4]]).post().wait()
    assert not matrix[:, :4].any() and matrix[:, 4:].all()


@pytest.mark.parametrize("maker", ["allocate_window(1 << 12)", "create_window(bytearray(1 << 12))"])
@pytest.mark.parametrize("request_", [False, True])
def test_an_origin_may_be_strided(job, agent, maker, request_):
    other = job.process()
    group = pair_with(other, agent)
    other.begin(f"window = group.{maker}")
    window = eval(f"group.{maker}", {"group": group})
    other.finish()

    def run(operation, origin, offset):
        begun = operation(origin, 1, offset, request=request_)
        begun.wait() if request_ else window.flush()

    source = pattern(20 * 30).reshape(20, 30)
    run(window.put, source[::-2, 3:13], 5)
    run(window.put, source[:0], 0)
    with pytest.raises(farcopy.RangeError):
        window.put(source[:, :10], 1, (1 << 12) - 199)
    target = np.zeros((10, 12), np.uint8)
    run(window.get, target[:, 1:11].T, 5)
    assert views.holds_exactly(target[:, 1:11].T, target, source[::-2, 3:13])
    whole = np.zeros(1 << 12, np.uint8)
    run(window.get, whole, 0)
    assert views.holds_exactly(whole[5:105], whole, source[::-2, 3:13])
    window.release()
