import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "tests/nixl"))  # for scenarios.tools


@pytest.fixture(scope="session")
def environment_with(tmp_path_factory):
    """Gives the variables for a process that imports an engine's set of packages."""
    if "ENGINES_MODEL" not in os.environ:
        pytest.skip("the engines run through `make test-engines`, which installs them")
    home = tmp_path_factory.mktemp("home")

    def make(engine):
        folders = [ROOT / "build/packages" / name for name in (engine, "engines")]
        folders += [ROOT / "tests/nixl", os.environ.get("PYTHONPATH")]
        return {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
            "HOME": str(home),
            "HF_HUB_OFFLINE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }

    return make
