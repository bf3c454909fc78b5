"""The guide's programs, and the example with a real model."""

import itertools
import sys

import pytest
from others import ROOT, guide_programs, run_program


@pytest.mark.parametrize("source", guide_programs(gpu=False), ids=itertools.count())
def test_guide(source, tmp_path, monkeypatch):
    monkeypatch.setenv("FARCOPY_RANK", "0")
    monkeypatch.setenv("FARCOPY_SIZE", "1")
    (tmp_path / "program.py").write_text(source)
    run_program(sys.executable, "-X", "dev", tmp_path / "program.py")


@pytest.mark.slow
def test_a_model_decodes_from_the_cache_of_another_process():
    pytest.importorskip("transformers")
    output = run_program(sys.executable, ROOT / "examples/prefill_decode.py", timeout=500)
    assert "over mapped" in output
    assert "All 32 tokens equal those of a single process." in output
