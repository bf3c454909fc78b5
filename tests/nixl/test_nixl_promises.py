"""farcopy's promises, through NIXL's API."""

import gc
import os
import subprocess
import sys
import time

import farcopy
import nixl
import numpy as np
import pytest
from scenarios.tools import Side, collect, finish, free_port, pair, until

MIB = 1 << 20
HOST = "127.0.0.1"


def notifications(side, count):
    return collect(side.agent, count)


def metadata_without_regions(side):
    return side.agent.get_partial_agent_metadata(nixl.nixlRegDList(nixl.DRAM_SEG))


def register_again(side):
    side.agent.deregister_memory(side.registered)
    side.registered = side.agent.register_memory(side.registered)
    return side.agent.get_agent_metadata()


def test_a_dead_peer_raises_and_its_successor_is_added_once_it_is_removed(apart, path):
    near, far = apart()
    handle = near.request("READ", far, (0, 4096))
    assert finish(near.agent, handle) == "DONE"
    far.kill()
    with pytest.raises(nixl.nixlRemoteDisconnectError, match=r"^NIXL_ERR_REMOTE_DISCONNECT: "):
        finish(near.agent, handle)
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        near.agent.check_xfer_state(handle)
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        near.agent.get_xfer_telemetry(handle)
    assert near.agent.add_remote_agent(far.blob) == b"far"
    near.agent.remove_remote_agent("far")
    _, successor = apart(near=near)
    assert finish(near.agent, near.request("READ", successor, (0, 4096))) == "DONE"


def test_a_stopped_peer_times_out(apart, path, monkeypatch):
    near = Side("near")
    _, far = apart(near=near)
    monkeypatch.setenv("FARCOPY_TIMEOUT", "300ms")
    hasty = Side("hasty")
    hasty.agent.add_remote_agent(far.blob)
    far.stop()
    handle = hasty.request("WRITE", far, (0, 4096))
    assert hasty.agent.transfer(handle) == "PROC"
    with pytest.raises(nixl.nixlBackendError) as caught:
        until(lambda: hasty.agent.check_xfer_state(handle) != "PROC")
    assert caught.value.__cause__.cause is farcopy.Status.TIMEOUT


def test_posting_a_running_transfer_is_refused_and_it_goes_on(apart):
    near, far = apart()
    far.stop()
    handle = near.request("WRITE", far, (0, 4096), message=b"first")
    assert near.agent.transfer(handle) == "PROC"
    for message in (b"", b"second"):
        with pytest.raises(nixl.nixlRepostActiveError):
            near.agent.transfer(handle, message)
    assert near.agent.get_xfer_telemetry(handle).xferDuration == 0
    far.resume()
    assert until(lambda: near.agent.check_xfer_state(handle) == "DONE")
    assert far.call(notifications, 1) == {"near": [b"first"]}


def test_a_stopped_peer_does_not_hold_up_notifications_and_gets_them_in_order(apart, path):
    near, far = apart()
    far.stop()
    messages = [b"%d" % number for number in range(50)]
    for message in messages:
        near.agent.send_notif("far", message)
    far.resume()
    assert far.call(notifications, 50) == {"near": messages}


def test_removing_a_peer_cancels_the_transfers_to_it_and_forgets_its_regions(apart, path):
    near, far = apart(16 * MIB)
    agent = near.agent
    lists = [agent.prep_xfer_dlist(n, side.descs((0, 8))) for n, side in (("", near), ("far", far))]
    handle = near.request("READ", far, (0, 16 * MIB))
    far.stop()
    assert agent.transfer(handle) == "PROC"
    agent.remove_remote_agent("far")
    near.data[:] = 0
    far.resume()
    with pytest.raises(nixl.nixlCancelledError):
        agent.check_xfer_state(handle)

    agent.add_remote_agent(far.call(metadata_without_regions))
    agent.send_notif("far", b"again")
    assert far.call(notifications, 1) == {"near": [b"again"]}
    assert not agent.check_remote_metadata("far", far.descs((0, 8)))
    with pytest.raises(nixl.nixlNotFoundError):
        agent.transfer(handle)
    with pytest.raises(nixl.nixlNotFoundError):
        agent.make_prepped_xfer("READ", lists[0], [0], lists[1], [0])
    assert not near.data.any()


def test_a_dropped_agent_is_closed_at_once_though_a_thread_still_works_for_it():
    near, far = pair()
    far.meet(near)
    far.agent.remove_remote_agent("near")
    handle = near.request("WRITE", far, (0, 8))
    far.agent = None
    with pytest.raises(nixl.nixlRemoteDisconnectError):
        finish(near.agent, handle)


def test_old_keys_open_nothing(apart, path):
    near, far = apart()
    blob = far.call(register_again)
    before = near.data.copy()
    for operation in ("READ", "WRITE"):
        with pytest.raises(nixl.nixlNotFoundError, match=r"\(stale\)"):
            finish(near.agent, near.request(operation, far, (0, 4096)))
    near.agent.add_remote_agent(blob)
    assert finish(near.agent, near.request("READ", far, (0, 4096))) == "DONE"
    assert not np.array_equal(near.data[:4096], before[:4096])


def test_a_range_stays_open_until_its_last_registration_is_undone():
    near, far = Side("near"), Side("far")
    repeat = far.agent.register_memory(far.registered)
    near.meet(far)
    handle = near.request("READ", far, (0, 8))
    far.agent.deregister_memory(repeat)
    assert finish(near.agent, handle) == "DONE"
    far.agent.deregister_memory(repeat)
    with pytest.raises(nixl.nixlNotFoundError):
        finish(near.agent, handle)


def test_a_registration_that_fails_halfway_registers_nothing(tmp_path):
    agent = Side("near", backends=["POSIX"]).agent
    good, bad = (0, 8, 1, f"rw,create:{tmp_path}/a"), (0, 8, 2, f"ro:{tmp_path}/missing")
    with pytest.raises(nixl.nixlBackendError, match="missing"):
        agent.register_memory([good, bad], "FILE")
    agent.deregister_memory(agent.register_memory([good], "FILE"))


def test_a_reused_descriptor_means_its_new_file(tmp_path):
    side = Side("near", backends=["POSIX"])
    with open(tmp_path / "old", "wb") as old, open(tmp_path / "new", "wb") as new:
        rows = [(0, 64, old.fileno(), "")]
        side.agent.register_memory(rows, "FILE")
        os.dup2(new.fileno(), old.fileno())
        remote = side.agent.register_memory(rows, "FILE").trim()
    assert (
        finish(side.agent, side.agent.initialize_xfer("WRITE", side.descs((0, 64)), remote, "near"))
        == "DONE"
    )
    assert [(tmp_path / name).read_bytes() for name in ("old", "new")] == [
        b"",
        bytes(side.data[:64]),
    ]


def test_a_short_read_names_its_block(tmp_path):
    side = Side("near", backends=["POSIX"])
    (tmp_path / "short").write_bytes(bytes(5000))
    side.agent.register_memory([(0, 1 << 16, 1, f"ro:{tmp_path}/short")], "FILE")
    remote = side.agent.get_xfer_descs([(0, 4096, 1), (4096, 4096, 1)], "FILE")
    handle = side.agent.initialize_xfer("READ", side.descs((0, 4096), (8192, 4096)), remote, "near")
    with pytest.raises(nixl.nixlBackendError, match="block 1"):
        finish(side.agent, handle)


def test_empty_registrations_and_blocks_move_nothing():
    near, far = pair()
    agent = near.agent
    local, remote = ([(0, 0, 0), (side.base, 8, 0)] for side in (near, far))
    lists = [
        agent.prep_xfer_dlist(name, rows, "DRAM") for name, rows in (("", local), ("far", remote))
    ]
    assert (
        finish(agent, agent.make_prepped_xfer("READ", lists[0], [0, 1], lists[1], [0, 1])) == "DONE"
    )
    assert np.array_equal(near.data[:8], far.data[:8])
    empty = agent.get_xfer_descs(local[:1], "DRAM")
    assert finish(agent, agent.initialize_xfer("READ", empty, empty, "far", b"empty")) == "DONE"
    assert collect(far.agent, 1) == {"near": [b"empty"]}


def test_nvidias_metadata_is_named_as_such():
    with pytest.raises(nixl.nixlMismatchError, match=r"NVIDIA.*both ends"):
        Side("near").agent.add_remote_agent(b"nixlSerDes|Agent\x01\0\0\0\0\0\0\0a|")


def test_what_is_unsupported_says_so():
    agent = Side("near").agent
    with pytest.raises(nixl.nixlNotSupportedError, match="no GUSLI backend"):
        nixl.nixl_agent("a", nixl.nixl_agent_config(backends=["GUSLI"]))
    with pytest.raises(nixl.nixlNotFoundError, match="no backend takes OBJ_SEG"):
        agent.register_memory([(0, 8, 0, "key")], "OBJ")
    with pytest.raises(nixl.nixlInvalidParamError, match="etcd"):
        agent.send_local_metadata()
    with pytest.raises(nixl.nixlNotSupportedError, match="views"):
        agent.prep_mem_view(nixl.nixlXferDList(nixl.VRAM_SEG))


def test_damaged_descriptors_are_refused():
    agent = Side("near").agent
    good = agent.get_serialized_descs(agent.get_reg_descs([(1, 2, 3, "ab"), (4, 5, 6, "")], "FILE"))
    huge = (2**64 - 1).to_bytes(8, "little")
    damaged = [good[:length] for length in range(len(good))] + [good + b"x"]
    damaged += [good[:at] + huge + good[at + 8 :] for at in (0, 2, 8, 10, 66, 74)]
    for data in damaged:
        with pytest.raises(nixl.nixlInvalidParamError):
            agent.deserialize_descs(data)


def test_a_list_checks_its_bounds():
    descs = nixl.nixlXferDList(nixl.DRAM_SEG, [(1, 2, 3)])
    for action in (descs.__getitem__, descs.remDesc, lambda i: descs.__setitem__(i, (4, 5, 6))):
        with pytest.raises(IndexError):
            action(1)
    assert list(descs) == [(1, 2, 3)]


def test_a_released_or_foreign_handle_is_refused():
    near, far = pair()
    handle = near.request("READ", far, (0, 8))
    with pytest.raises(nixl.nixlInvalidParamError):
        far.agent.transfer(handle)
    handle.release()
    with pytest.raises(nixl.nixlInvalidParamError):
        near.agent.transfer(handle)


def test_a_setting_that_cannot_be_read_is_named(monkeypatch):
    monkeypatch.setenv("FARCOPY_TIMEOUT", "soon")
    with pytest.raises(nixl.nixlInvalidParamError, match="FARCOPY_TIMEOUT"):
        nixl.nixl_agent("a")


def test_telemetry_is_switched_on_from_the_environment(monkeypatch):
    monkeypatch.setenv("NIXL_TELEMETRY_ENABLE", "y")
    near, far = pair()
    handle = near.request("READ", far, (0, 100))
    finish(near.agent, handle)
    assert near.agent.get_xfer_telemetry(handle).totalBytes == 100


def test_estimates_follow_what_was_measured(apart, path):
    near, far = apart(32 * MIB)
    whole, half = (near.request("READ", far, (0, size * MIB)) for size in (32, 16))
    assert near.agent.estimate_xfer_cost(whole) == (0, 0, "UNKNOWN")
    for _ in range(3):
        finish(near.agent, whole)
    duration, margin, method = near.agent.estimate_xfer_cost(whole)
    assert method == "ANALYTICAL_BACKEND"
    assert 0 < margin < duration == pytest.approx(2 * near.agent.estimate_xfer_cost(half)[0], abs=2)


def test_the_listener_keeps_out_those_without_its_token(monkeypatch, log):
    port = free_port()
    monkeypatch.setenv("FARCOPY_TOKEN", "right")
    far = Side("far", enable_listen_thread=True, listen_port=port)
    near = Side("near")
    monkeypatch.setenv("FARCOPY_TOKEN", "wrong")
    near.agent.fetch_remote_metadata(far.name, HOST, port)
    assert until(lambda: "were lost" in log.text)
    assert not near.agent.check_remote_metadata("far")
    monkeypatch.setenv("FARCOPY_TOKEN", "right")
    near.agent.fetch_remote_metadata(far.name, HOST, port)
    assert until(lambda: near.agent.check_remote_metadata("far"))


def test_the_listener_outlives_a_bad_blob_and_may_start_late(log):
    port = free_port()
    near = Side("near")
    near.agent.send_local_metadata(HOST, port)
    time.sleep(0.05)
    far = Side("far", enable_listen_thread=True, listen_port=port)
    assert until(lambda: far.agent.check_remote_metadata("near"))
    farcopy.send_metadata(HOST, port, b"rubbish")
    assert until(lambda: "cannot be loaded" in log.text)
    near.agent.invalidate_local_metadata(HOST, port)
    assert until(lambda: not far.agent.check_remote_metadata("near"))


def test_a_dropped_agent_gives_back_its_port_threads_and_descriptors():
    def held():
        return [len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")]

    port = free_port()
    Side("first", backends=["UCX", "POSIX"])
    gc.collect()
    before = held()
    for _ in range(3):
        Side("a", backends=["UCX", "POSIX"], enable_listen_thread=True, listen_port=port)
    assert until(lambda: all(now <= then for now, then in zip(held(), before)))


SCRIPT = """
import os, sys, nixl
from scenarios.tools import finish, free_port, pair
listening = nixl.nixl_agent("l", nixl.nixl_agent_config(True, True, free_port()))
near, far = pair(64 << 20)
handle = near.request("READ", far, (0, 64 << 20))
if not os.fork():
    try:
        near.agent.transfer(handle)
    except nixl.nixlNotAllowedError:
        sys.exit(0)
    sys.exit(1)
assert os.wait()[1] == 0 and finish(near.agent, handle) == "DONE"
assert "torch" not in sys.modules
class Client:
    def __del__(self, agent=near.agent, registered=near.registered):
        agent.remove_remote_agent("far")
        agent.deregister_memory(registered)
client = Client()
near.agent.transfer(handle)
"""


def test_a_program_forks_and_exits_in_mid_transfer_in_silence():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT]
    done = subprocess.run(command, cwd=os.path.dirname(__file__), capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
