"""Unmodified MPI programs, with libfarcopy-mpi under Open MPI and under MPICH."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
CASES = [
    name
    for file in (HERE / "cases").glob("*.c")
    if file.name != "main.c"
    for name in re.findall(r"(?:ONCE|EVERY_FLAVOR)\((\w+)\)", file.read_text())
]
ONE_HOST = {}
NETWORK = {"FARCOPY_PATHS": "tcp"}
paths = pytest.mark.parametrize("path", [ONE_HOST, NETWORK], ids=["one-host", "tcp"])


@paths
def test_cases(mpi, path):
    # MPICH's ranks spin, so a third would take turns with the others.
    ranks = 3 if mpi.name == "openmpi" else 2
    job = mpi.run(mpi.folder / "cases", ranks=ranks, **path)
    threaded = mpi.run(mpi.folder / "cases", "threaded", ranks=ranks, **path)
    assert sorted(re.findall(r"passed (\w+)", job.output + threaded.output)) == sorted(CASES)
    assert not threaded.left_to_mpi
    assert set(job.left_to_mpi) == {"its size or displacement unit is out of range"}


@paths
def test_random_datatypes_and_operations_agree_with_the_mpi(mpi, path):
    seed = os.environ.get("FARCOPY_TEST_SEED", "1")
    rounds = 1500 * int(os.environ.get("FARCOPY_TEST_ROUNDS", 1))
    job = mpi.run(mpi.folder / "differential", seed, str(rounds), **path)
    assert (job.windows, job.operations) == (2 * 3, 2 * rounds)


@paths
def test_lock_all_passes_exclusive_locks_that_wait(mpi, path):
    assert mpi.run(mpi.folder / "cases", "four_lockers", ranks=4, **path).operations == 4


def test_ranks_that_are_bound_to_cores(mpi):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("two ranks need two processors")
    job = mpi.run(mpi.folder / "cases", "the_target_need_not_call", bind="hwthread")
    assert job.operations == 3 * 2


def test_the_default_handler_ends_the_job_and_the_log_says_why(mpi):
    job = mpi.run(mpi.folder / "cases", "fatal", fails=True, FARCOPY_LOG="warn")
    assert "8 bytes at offset 800 are outside" in job.log
    assert "passed" not in job.output


def test_finalize_with_windows_open(mpi):
    job = mpi.run(mpi.folder / "cases", "finalize")
    assert (job.windows, job.log.count("farcopy carried"), job.operations) == (4, 4, 1)
    assert "open at MPI_Finalize" not in job.log


def test_a_count_beyond_an_int(mpi):
    if mpi.name == "openmpi":
        pytest.skip("Open MPI has large counts from version 6 on")
    assert mpi.run(mpi.folder / "cases", "huge").operations == 1


def test_all_ranks_leave_a_window_to_the_mpi_if_one_cannot_start(mpi):
    spoil = '[ "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}" = 0 ] || export FARCOPY_TIMEOUT=soon; exec "$@"'
    job = mpi.run("sh", "-c", spoil, "sh", mpi.folder / "cases", "each_rank_has_its_own_unit")
    assert (job.windows, len(job.left_to_mpi)) == (0, 2)
    assert "rank 1 cannot use farcopy" in job.left_to_mpi
    assert any("FARCOPY_TIMEOUT" in cause for cause in job.left_to_mpi)


@pytest.mark.parametrize(
    ("binding", "linked"), [(77, False), (90, False), (2008, False), (90, True), (2008, True)]
)
def test_fortran(mpi, binding, linked):
    program = mpi.scratch / "bindings"
    command = [f"mpif90.{mpi.name}", f"-DBINDING={binding}", "-fallow-argument-mismatch", "-w"]
    command += [HERE / "bindings.F90", "-o", program]
    if linked:
        command += [f"-L{mpi.folder}", f"-Wl,-rpath,{mpi.folder},--as-needed", "-lfarcopy-mpi"]
    subprocess.run(command, check=True)
    job = mpi.run(program, preload=not linked, **NETWORK)
    assert (job.windows, job.operations) == (2 * 2, 2 * 4)


@paths
def test_coarrays(mpi, path):
    program = mpi.scratch / "coarrays"
    subprocess.run(
        ["gfortran", "-fcoarray=lib", HERE / "coarrays.f90", "-o", program, f"-lcaf_{mpi.name}"],
        cwd=mpi.scratch,
        check=True,
    )
    job = mpi.run(program, **path)
    assert "passed" in job.output
    assert "dynamic on farcopy" in job.log
    assert not job.left_to_mpi
    assert job.operations >= 2 * 20 * 5


@pytest.mark.parametrize(
    "name",
    [
        "alloc_comp_get_convert_nums",
        "alloc_comp_send_convert_nums",
        "asynchronous_hello_world",
        "atomics",
        "issue-515-mimic-mpi-gatherv",
        "send_with_vector_index",
        "strided_get",
        "whole_get_array",
    ],
)
def test_the_tests_of_opencoarrays(mpi, name):
    """Debian's package has them as programs."""
    (program,) = Path("/usr/lib").glob(f"*/open-coarrays/{mpi.name}/bin/*-tests/{name}")
    job = mpi.run(program)
    assert "test passed" in job.output.lower()
    assert job.operations > 0
    assert not job.left_to_mpi


@pytest.fixture(scope="session")
def mpi4py():
    return Path(subprocess.check_output([HERE / "fetch-mpi4py", sys.executable], text=True).strip())


def test_mpi4py(mpi, mpi4py):
    # The wheel asks for MPICH by its upstream name, which Debian has changed.
    mpich = subprocess.check_output(["cc", "-print-file-name=libmpich.so"], text=True).strip()
    (mpi.scratch / "libmpi.so.12").symlink_to(mpich)
    modules = ["test_win", "test_rma", "test_rma_nb", "test_util_sync"]
    classes = ["test_attributes.TestWinAttr", "test_errhandler.TestErrhandlerWin"]
    classes += ["test_exceptions.TestExcWin", "test_exceptions.TestExcWinNull"]
    job = mpi.run(
        *(sys.executable, mpi4py / "test/main.py", "--no-builddir", "--no-numpy"),
        *modules,
        *classes,
        PYTHONPATH=mpi4py,
        MPI4PY_MPIABI=mpi.name,
        LD_LIBRARY_PATH=mpi.scratch,
    )
    assert re.findall(r"^Ran (\d+) tests", job.log, re.M) == ["249", "249"]
    assert [int(n) <= 3 for n in re.findall(r"^OK \(skipped=(\d+)", job.log, re.M)] == [True, True]
    assert not job.left_to_mpi
    assert job.windows >= 600
    assert job.operations >= 90_000
