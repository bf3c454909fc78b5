"""Ranks and jobs under the real launchers. Slurm takes part through its variables alone."""

import os
import re
import shlex
import shutil
import sys

import pytest
from launching import run_launcher

JOIN = """
import farcopy, os
with farcopy.Agent() as agent:
    try:
        world = agent.join_group(timeout=100)
        line = f"rank {world.rank} of {world.size}"
        world.barrier()
    except farcopy.Error as error:
        line = f"{type(error).__name__}: {error}"
    os.write(1, f"{line}\\n".encode())
"""
RANK = [sys.executable, "-c", JOIN]
FOUR = [f"rank {rank} of 4" for rank in range(4)]
MPIRUN = "mpirun -n 2 --allow-run-as-root --oversubscribe --bind-to none --mca plm_rsh_agent false"
BATCH_SCRIPT = ["SLURM_JOB_ID=7", "SLURM_PROCID=0", "SLURM_NTASKS=16"]
ONE_TASK = ["SLURM_JOB_ID=7", "SLURM_PROCID=0", "SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=1"]


def ranks_in(output):
    return sorted(re.findall(r"^rank \d+ of \d+$", output, re.M))


def test_mpirun_with_a_leftover_rank_names_both(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    output = run_launcher("mpirun", "one-host", *RANK)
    for rank in range(4):
        both = f"RANK=0 WORLD_SIZE=1, but OMPI_COMM_WORLD_RANK={rank} OMPI_COMM_WORLD_SIZE=4"
        assert re.search(f"^MismatchError: .*{both}", output, re.M), output


@pytest.mark.parametrize("slurm", [BATCH_SCRIPT, ONE_TASK], ids=["sbatch", "srun"])
@pytest.mark.parametrize("launcher", ["mpirun", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_a_launcher_inside_slurm_gives_the_ranks(launcher, slurm):
    assert ranks_in(run_launcher(launcher, "one-host", "env", *slurm, *RANK)) == FOUR


@pytest.mark.slow
def test_one_torchrun_for_each_task_of_mpirun():
    if not shutil.which("torchrun", path=os.path.dirname(sys.executable)):
        pytest.skip("torchrun is not installed")
    torchrun = (
        "exec torchrun --nnodes 2 --node-rank $OMPI_COMM_WORLD_RANK --nproc-per-node 2"
        f" --master-addr 127.0.0.1 --master-port 7100 --no-python {shlex.join(RANK)}"
    )
    output = run_launcher("mpirun", "unlaunched", *MPIRUN.split(), "sh", "-c", torchrun)
    assert ranks_in(output) == FOUR


def test_two_mpiruns_at_one_rendezvous_stay_apart():
    """Rank 1 of the first job comes only after rank 1 of the second has tried to take its place."""
    rank = shlex.join(RANK)
    first = f"[ $OMPI_COMM_WORLD_RANK = 0 ] || until [ -e /run/tried ]; do sleep .1; done; {rank}"
    second = f"[ $OMPI_COMM_WORLD_RANK = 0 ] || {rank}"
    script = f"""
        export FARCOPY_RENDEZVOUS=127.0.0.1:7100
        mkdir /run/first /run/second
        TMPDIR=/run/first {MPIRUN} sh -c {shlex.quote(first)} &
        TMPDIR=/run/second {MPIRUN} sh -c {shlex.quote(second)}
        touch /run/tried
        wait $!
    """
    output = run_launcher("mpirun", "unlaunched", "sh", "-c", script)
    assert re.search("^MismatchError: .*another job", output, re.M), output
    assert ranks_in(output) == ["rank 0 of 2", "rank 1 of 2"]
