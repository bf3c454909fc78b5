"""The guide's programs, the example with Ray, and the comparison with PyTorch."""

import json
import os
import re
import subprocess
import sys
import tempfile

import pytest
from others import ROOT, run_program

ISOLATED = ROOT / "tests/nixl/isolated"


@pytest.fixture
def namespaces():
    if subprocess.run([ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")


def test_the_guides_first_program():
    source = re.search(
        r"^```python\n(.*?)^```", (ROOT / "docs/weights.md").read_text(), re.S | re.M
    )
    run_program(sys.executable, "-X", "dev", "-c", source[1])


@pytest.mark.slow
def test_the_ray_example_as_between_hosts(namespaces, monkeypatch):
    ray = run_program(ROOT / "tests/nixl/packages/install", "ray", sys.executable, timeout=800)
    monkeypatch.setenv("PYTHONPATH", ray.strip(), prepend=os.pathsep)
    monkeypatch.setenv("FARCOPY_PATHS", "tcp")
    with tempfile.TemporaryDirectory() as short:  # Ray puts sockets in it, whose paths have a limit
        monkeypatch.setenv("RAY_TMPDIR", short)
        monkeypatch.setenv("HOME", short)
        example = ROOT / "examples/ray_rollouts.py"
        output = run_program(ISOLATED, sys.executable, example, timeout=600)
    assert re.findall(r"version (\d) is on (\d)", output) == list(zip("1234", "1122"))


@pytest.mark.slow
def test_the_comparison_runs(namespaces, monkeypatch):
    shaping = (
        "ip link add b type bridge && tc qdisc add dev b root tbf rate 1mbit burst 9k limit 9k"
    )
    can_shape = not subprocess.run([ISOLATED, "sh", "-c", shaping], capture_output=True).returncode
    groups = ["reshard", "plan"] + ["relay"] * can_shape
    monkeypatch.setenv("FARCOPY_BENCH_PYTHON", sys.executable)
    output = run_program(ROOT / "bench/weights/peers", "--quick", *groups, timeout=600)
    rows = [json.loads(line) for line in output.splitlines()]
    assert len(rows) == 6 + 2 * can_shape and all(row["verified"] for row in rows)
