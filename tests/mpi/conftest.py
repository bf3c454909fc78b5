import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ISOLATED = Path(__file__).parents[1] / "nixl/isolated"

LAUNCHERS = {
    "openmpi": "mpirun.openmpi --allow-run-as-root --oversubscribe --mca plm_rsh_agent false"
    " --mca mpi_yield_when_idle 1 --mca btl self,vader",
    "mpich": "mpirun.mpich -launcher fork -hosts 127.0.0.1",
}


@dataclass
class Job:
    status: int
    output: str
    log: str

    @property
    def windows(self):
        """The parts of windows that farcopy took on, summed over the ranks."""
        return len(re.findall(r"MPI window \w+, rank \d+ of \d+: \w+ on farcopy", self.log))

    @property
    def operations(self):
        return sum(map(int, re.findall(r"farcopy carried (\d+) operations", self.log)))

    @property
    def left_to_mpi(self):
        return re.findall(r"an MPI window is left to the MPI: (.*)", self.log)


@dataclass
class Mpi:
    name: str
    folder: Path
    scratch: Path

    def run(self, *command, ranks=2, bind="none", preload=True, fails=False, **variables):
        """Runs a job with loopback alone. Nothing that it starts outlives it."""
        variables.setdefault("FARCOPY_LOG", "info")
        if preload:
            variables["LD_PRELOAD"] = self.folder / "libfarcopy-mpi.so"
        # Each rank has a log of its own, since a launcher may mix the lines of two.
        logs = Path(subprocess.check_output(["mktemp", "-dp", self.scratch], text=True).strip())
        done = subprocess.run(
            [ISOLATED, "unshare", "--pid", "--kill-child", "--mount-proc", "timeout", "-k5", "120"]
            + [*LAUNCHERS[self.name].split(), "-n", str(ranks), "--bind-to", bind]
            + ["sh", "-c", 'exec env "$@" 2>"$0/$$"', logs]
            + [f"{name}={value}" for name, value in variables.items()]
            + list(command),
            env={**os.environ, "TMPDIR": str(logs), "UCX_TLS": "self,sm"},
            cwd=self.scratch,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        texts = [file.read_text(errors="replace") for file in logs.iterdir() if file.name.isdigit()]
        job = Job(done.returncode, done.stdout, "".join(texts))
        unusual = [line for line in job.log.splitlines() if " info" not in line]
        assert (job.status != 0) == fails, "\n".join([job.output, done.stderr, *unusual[-60:]])
        return job


@pytest.fixture(params=LAUNCHERS)
def mpi(request, tmp_path):
    folder = Path(os.environ["FARCOPY_BUILD"], "tests/mpi", request.param)
    assert folder.is_dir(), f"the build has not found {request.param}: run `make test-slow`"
    probe = subprocess.run([ISOLATED, "true"], capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"cannot make a network namespace: {probe.stderr}")
    return Mpi(request.param, folder, tmp_path)
