from pathlib import Path


def test_gpu_memory_at_either_end(path, run_isolated, cuda_driver):
    program = Path(__file__).parent / "programs/gpu_memory.py"
    assert run_isolated([], program, **cuda_driver.variables) == "verified\n"
