"""SGLang's own code, as PyPI has it, on host memory."""

import subprocess
import sys
from pathlib import Path

import pytest
from scenarios.tools import free_port

pytestmark = pytest.mark.slow

CLIENTS = Path(__file__).parent / "sglang_clients"


@pytest.fixture
def run(environment_with):
    def run_client(script, argument, **variables):
        variables = {**environment_with("sglang"), "SGLANG_HOST_IP": "127.0.0.1", **variables}
        del variables["UCX_NET_DEVICES"]  # or SGLang passes no device_list
        command = [sys.executable, CLIENTS / script, str(argument)]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[-8000:]
        return done.stdout

    return run_client


@pytest.mark.parametrize("paths", [{}, {"FARCOPY_PATHS": "tcp"}], ids=["host", "tcp"])
def test_the_sender_and_the_receiver_move_the_right_bytes(run, paths):
    assert "verified on farcopy" in run("kv_transfer.py", free_port(), **paths)


def test_the_mooncake_sender_and_receiver_outlast_a_restart(run):
    assert "verified on farcopy" in run("mooncake_transfer.py", free_port())


def test_hicache_stores_and_loads_the_right_bytes(run, tmp_path):
    assert "verified on farcopy" in run("hicache_storage.py", tmp_path)
