import os
import secrets
from pathlib import Path
from types import SimpleNamespace

import pytest

# Or a listener would make a token in the home of whoever runs the tests.
os.environ["FARCOPY_TOKEN"] = secrets.token_hex()


@pytest.fixture(scope="session")
def cuda_driver():
    """The machine's driver if it has a GPU, and else the stand-in of tests/gpu. This process loads
    `library`, and another one finds it through `variables`."""
    if Path("/dev/nvidiactl").exists():
        return SimpleNamespace(library="libcuda.so.1", variables={})
    build = os.environ.get("FARCOPY_BUILD", Path(__file__).parents[1] / "build")
    library = Path(build, "standin/libcuda.so.1").absolute()
    if not library.exists():
        pytest.skip("there is no GPU, and the stand-in CUDA driver was not built")
    return SimpleNamespace(library=str(library), variables={"LD_LIBRARY_PATH": str(library.parent)})
