"""GPU memory, on the stand-in driver of tests/gpu."""

import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent
DRIVER = Path(os.environ.get("FARCOPY_BUILD", HERE.parents[1] / "build"), "standin")


@pytest.mark.skipif(
    not (DRIVER / "libcuda.so.1").exists(), reason="the stand-in CUDA driver was not built"
)
def test_gpu_memory_at_either_end(path, run_isolated):
    output = run_isolated([], HERE / "programs/gpu_memory.py", LD_LIBRARY_PATH=str(DRIVER))
    assert output == "verified\n"
