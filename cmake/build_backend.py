"""pip's way into the build: scikit-build-core, with the parts of CUDA that this host lacks.

pip hides what a build prints, so a package without GPU memory would go unnoticed. PyPI has the
compiler and the headers, and they are needed only while the package is built.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

_COMPILER = ["cuda-toolkit[nvcc,nvvm,crt,cudart,cccl]==13.0.*"]
_CUFILE = ["nvidia-cufile==1.15.*"]


def _missing() -> list[str]:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    folders = [*(f"{home}/bin" for home in homes if home), os.environ.get("PATH", "")]
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    if not nvcc:
        return _COMPILER + _CUFILE if shutil.which("g++") else []  # nvcc runs g++
    has_cufile = (Path(nvcc).resolve().parents[1] / "include/cufile.h").exists()
    return [] if has_cufile or Path("build/cufile").exists() else _CUFILE


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return [*build.get_requires_for_build_wheel(config_settings), *_missing()]


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    if _missing():
        prefixes = [f"{folder}/nvidia/cu13" for folder in sys.path]
        prefixes.append(os.environ.get("CMAKE_PREFIX_PATH", ""))
        os.environ["CMAKE_PREFIX_PATH"] = os.pathsep.join(prefixes)
    return str(build.build_wheel(wheel_directory, config_settings, metadata_directory))
