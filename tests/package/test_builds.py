"""Builds for hosts unlike this one."""

import os

import pytest
from installed import ROOT, Installed, run


@pytest.mark.slow
def test_a_build_without_the_cuda_toolkit_liburing_or_libcurl(tmp_path):
    build = tmp_path / "build"
    absent = ["-DFARCOPY_NVCC=OFF", "-DFARCOPY_URING_LIBRARY=OFF"]  # as if the search had failed
    absent.append("-DFARCOPY_CURL_INCLUDE_DIR=OFF")
    quickly = ["-DCMAKE_BUILD_TYPE=None", "-G", "Unix Makefiles"]
    run("cmake", "-S", ROOT, "-B", build, "-DFARCOPY_WERROR=ON", *absent, *quickly)
    # This is the target that `make` builds, and it must give all that is installed.
    said = run("cmake", "--build", build, "--parallel", str(os.cpu_count()), "--target", "summary")
    for remedy in ("nvcc", "scripts/setup cufile", "liburing-dev", "libcurl4-openssl-dev"):
        assert remedy in said.partition("farcopy is built without")[2]
    included = "".join(file.read_text() for file in build.glob("**/*.o.d"))
    assert "farcopy/farcopy.h" in included
    assert "include/cuda.h" not in included
    assert "liburing" not in included

    installed = Installed(build, tmp_path)
    cuda = installed.paths()["cuda"]
    assert not cuda["available"]
    assert "built without" in cuda["detail"]
    assert "built without" in installed.paths()["s3"]["detail"]
    flags = installed.pkg_config("--static", "--libs")
    assert "-luring" not in flags
    assert installed.transfer(installed.compile(tmp_path / "program", *flags))

    # Most machines on which `make test` runs have no toolkit.
    run("cmake", "-B", build, "-S", ROOT, "-DFARCOPY_TESTS=ON")
    run("cmake", "--build", build, "--parallel", str(os.cpu_count()))
