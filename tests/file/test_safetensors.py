"""The example that loads a checkpoint."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/load_safetensors.py"
pytestmark = pytest.mark.slow


def load(*arguments):
    command = [sys.executable, EXAMPLE, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, check=False)


@pytest.fixture
def checkpoint(tmp_path):
    """Its tensors have odd sizes, so that none lies on a sector's boundary."""
    torch = pytest.importorskip("torch")
    tensors = {
        "weights": torch.randn(1001, 777),
        "half": torch.randn(333, 5).bfloat16(),
        "scalar": torch.tensor(float("nan")),
        "empty": torch.zeros(0, 4),
        "mask": torch.rand(4099) > 0.5,
    }
    path = tmp_path / "model.safetensors"
    pytest.importorskip("safetensors.torch").save_file(tensors, path)
    return path


def test_a_published_model_loads():
    pytest.importorskip("safetensors.torch")
    pytest.importorskip("huggingface_hub")
    done = load()
    assert done.returncode == 0, done.stderr
    assert "over file" in done.stdout
    assert "All 104 tensors equal" in done.stdout


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_tensors_of_any_size_load(checkpoint, device):
    if device == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    done = load(checkpoint, "--device", device)
    assert done.returncode == 0, done.stderr
    assert "All 5 tensors equal" in done.stdout


def test_a_checkpoint_that_is_cut_short_is_an_error(checkpoint):
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1])
    done = load(checkpoint)
    assert done.returncode == 1
    assert "past the end of the file" in done.stderr
