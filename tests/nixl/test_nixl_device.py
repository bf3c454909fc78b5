"""GPU memory from the CUDA driver, and the GDS backends: on a GPU, or else on the stand-ins."""

import ctypes
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nixl
import numpy as np
import pytest
from scenarios.tools import Side, finish, noise

SIZE = 4 << 20


def driver():
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if cuda.cuInit(0) else cuda


class Buffer:
    def __init__(self, seed):
        self.cuda = driver()
        context, self.pointer = ctypes.c_void_p(), ctypes.c_uint64()
        assert self.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert self.cuda.cuCtxSetCurrent(context) == 0
        assert self.cuda.cuMemAlloc_v2(ctypes.byref(self.pointer), ctypes.c_size_t(SIZE)) == 0
        self.rows = [(self.pointer.value, SIZE, 0, "")]
        data = noise(SIZE, seed)
        self.copy(self.cuda.cuMemcpyHtoD_v2, self.pointer.value, data.ctypes.data)

    def copy(self, call, to, source):
        assert call(ctypes.c_uint64(to), ctypes.c_uint64(source), ctypes.c_size_t(SIZE)) == 0
        assert self.cuda.cuCtxSynchronize() == 0

    def content(self):
        data = np.empty(SIZE, np.uint8)
        self.copy(self.cuda.cuMemcpyDtoH_v2, data.ctypes.data, self.pointer.value)
        return data


def offer_buffer(side):
    side.buffer = Buffer(1)
    return side.agent.register_memory(
        side.buffer.rows, "VRAM"
    ).trim(), side.agent.get_agent_metadata()


def buffer_holds(side, seed):
    return np.array_equal(side.buffer.content(), noise(SIZE, seed))


def gds_agent(name, **parameters):
    agent = nixl.nixl_agent("near", nixl.nixl_agent_config(backends=[]))
    if name not in agent.get_plugin_list():
        pytest.skip("cuFile does not work here")
    agent.create_backend(name, parameters)
    return agent


class TestWithDriver:
    __test__ = driver() is not None

    def test_a_thread_with_no_context_registers_reads_and_writes(self, apart):
        near, far = apart()
        remote, blob = far.call(offer_buffer)
        near.agent.add_remote_agent(blob)
        into, out_of = Buffer(2), Buffer(3)

        def work():
            context = ctypes.c_void_p()
            for operation, buffer in (("READ", into), ("WRITE", out_of)):
                registered = near.agent.register_memory(buffer.rows, "cuda")
                handle = near.agent.initialize_xfer(operation, registered.trim(), remote, "far")
                assert finish(near.agent, handle) == "DONE"
                near.agent.deregister_memory(registered)
            assert into.cuda.cuCtxGetCurrent(ctypes.byref(context)) == 0
            return context.value

        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(work).result() is None
        assert np.array_equal(into.content(), noise(SIZE, 1))
        assert far.call(buffer_holds, 3)

    def test_host_memory_is_not_taken_for_gpu_memory(self):
        side = Side("near")
        with pytest.raises(nixl.nixlBackendError):
            side.agent.register_memory([(side.base, 64, 0, "")], "VRAM")

    @pytest.mark.parametrize(
        ("name", "parameters", "options"),
        [
            ("GDS", {}, {"gds_mode": "batch", "gds_batch_limit": "128"}),
            ("GDS", {"batch_limit": "8", "batch_pool_size": "2"}, {"gds_batch_limit": "8"}),
            ("GDS", {"mode": "mt", "thread_count": "3"}, {"gds_mode": "mt", "gds_threads": "3"}),
            (
                "GDS_MT",
                {"thread_count": "2", "mode": "batch"},
                {"gds_mode": "mt", "gds_threads": "2"},
            ),
        ],
    )
    def test_gds_moves_gpu_and_host_memory(self, name, parameters, options, tmp_path):
        agent = gds_agent(name, **parameters)
        (backend,) = agent.agent._backends.values()
        assert options.items() <= backend.registry.agent.describe().options.items()
        file = agent.register_memory([(0, SIZE, 7, f"rw,create,direct:{tmp_path}/kv")], "FILE")
        source, copy, host = Buffer(1), Buffer(2), np.zeros(SIZE, np.uint8)
        moves = [("WRITE", source.rows, "VRAM"), ("READ", copy.rows, "VRAM")]
        for operation, rows, kind in [*moves, ("READ", [(host.ctypes.data, SIZE, 0, "")], "DRAM")]:
            local = agent.register_memory(rows, kind).trim()
            handle = agent.initialize_xfer(operation, local, file.trim(), "near")
            assert finish(agent, handle) == "DONE"
            assert agent.query_xfer_backend(handle) == name
            assert agent.agent._requests[handle._handle].transfer.describe().path == "gds"
        for data in (np.fromfile(tmp_path / "kv", np.uint8), copy.content(), host):
            assert np.array_equal(data, noise(SIZE, 1))

    def test_gds_advertises_and_checks_its_parameters(self):
        agent = gds_agent("GDS")
        assert agent.get_plugin_params("GDS_MT") == {"thread_count": "8"}
        assert agent.get_plugin_params("GDS") == {
            "mode": "batch",
            "batch_pool_size": "16",
            "batch_limit": "128",
            "max_request_size": "16777216",
            "thread_count": "8",
        }
        with pytest.raises(nixl.nixlInvalidParamError, match="has GDS"):
            agent.create_backend("GDS_MT")
        for key in ("mode", "batch_limit"):
            with pytest.raises(nixl.nixlInvalidParamError, match=key):
                gds_agent("GDS", **{key: "plenty"})


class TestWithoutDriver:
    __test__ = not TestWithDriver.__test__

    def test_the_same_on_the_stand_ins(self):
        folder = Path(os.environ.get("FARCOPY_BUILD", "build"), "standin").resolve()
        if not (folder / "libcuda.so.1").exists():
            pytest.skip("the stand-in driver is not built")
        variables = {**os.environ, "LD_LIBRARY_PATH": f"{folder}:{folder}/gds"}
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
        command.append(f"{__file__}::TestWithDriver")
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "skipped" not in done.stdout or not (folder / "gds").exists()

    def test_gds_is_listed_only_if_it_can_be_created(self, log):
        agent = nixl.nixl_agent("near", nixl.nixl_agent_config(backends=["GDS", "POSIX"]))
        assert ("GDS" in agent.get_plugin_list()) == ("GDS" in agent.backends)
        assert "GDS" in agent.backends or "GDS does not work on this host" in log.text


def test_other_parameters_are_logged_by_name(log):
    Side("near").agent.create_backend("POSIX", {"use_uring": "secret"})
    assert "POSIX ignores use_uring" in log.text
    assert "secret" not in log.text


def test_libfabric_moves_memory():
    near, far = (Side(name, backends=["LIBFABRIC"]) for name in ("near", "far"))
    near.meet(far)
    handle = near.request("READ", far, (0, 1 << 16))
    assert (finish(near.agent, handle), near.agent.query_xfer_backend(handle)) == (
        "DONE",
        "LIBFABRIC",
    )
    assert np.array_equal(near.data, far.data)


def test_every_listed_backend_is_created_on_request(monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_BUCKET", raising=False)  # without which there is no OBJ
    agent = nixl.nixl_agent("near", instantiate_all=True)
    assert set(agent.backends) == set(agent.get_plugin_list()) - {"GDS_MT", "OBJ"}
