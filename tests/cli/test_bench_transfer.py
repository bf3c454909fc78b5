"""`farcopy bench transfer` on one host: what its rows say, and never how fast they are."""

import contextlib
import itertools
import os
import pty
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest
from command import BUILD, FARCOPY, ONE_ROUND, PATIENCE, QUICK, environment, rows, run

ONE_CASE = ["--memory", "host", "--operation", "read", "--block-size", "4k"]


def bench(flags, **keywords):
    return rows("bench", "transfer", *QUICK, *flags.split(), **keywords)


@pytest.fixture(scope="module")
def default_rows():
    return {row["case"]: row for row in bench("")}


def test_rows_have_the_fixed_form(default_rows):
    for row in default_rows.values():
        assert row["scenario"] == "transfer"
        assert row["verified"] is True
        assert row["baseline"]
        better = row["value"] / row["baseline_value"]
        if row["unit"] != "GB/s":
            better = 1 / better
        assert row["ratio"] == pytest.approx(better, rel=1e-3)


def test_the_default_run_has_every_part(default_rows):
    sizes = ["256B", "4KiB", "32KiB", "256KiB", "2MiB"]
    sweep = itertools.product(["mapped", "host"], ["read", "write"], sizes)
    assert {" ".join(case) for case in sweep} <= default_rows.keys()
    assert default_rows["host read 8B latency"]["unit"] == "us"
    assert 0 < default_rows["host write 4KiB x1024 caller"]["percent"] <= 100
    assert default_rows["idle agent"]["unit"] == "%"
    assert default_rows["list of 8000000 blocks"]["value"] < 1 << 20


def test_a_baseline_is_one_that_the_memory_allows(default_rows):
    for row in default_rows.values():
        if row["unit"] != "GB/s" or "gpu" in row["memory"]:
            continue
        if row["memory"] == "mapped":
            assert row["path"] == "mapped"
            assert row["baseline"].startswith(("memcpy", "streaming stores"))
        else:
            assert row["path"] in ("cma", "ring")
            assert row["baseline"].startswith(("process_vm_readv", "shared ring"))
        assert row["cpu"] + row["peer_cpu"] > 0
        assert row["baseline_cpu"] + row["baseline_peer_cpu"] > 0


@pytest.mark.parametrize(
    ("path", "baseline"), [("ring", "shared ring"), ("tcp", "scatter/gather socket")]
)
def test_naming_a_path_picks_its_baseline(path, baseline):
    found = bench(f"--paths {path} --block-size 100,64k")
    assert len(found) == 4
    for row in found:
        assert (row["path"], row["verified"]) == (path, True)
        assert row["baseline"].startswith(baseline)


def test_lists_of_values_give_every_combination():
    axes = {
        "operation": ["read", "write"],
        "block_size": [5000, 8192],
        "blocks": [1, 3],
        "threads": [1, 3],
        "in_flight": [1, 4],
        "request": ["make", "create", "repost"],
    }
    flags = [f"--{key.replace('_', '-')}={','.join(map(str, axes[key]))}" for key in axes]
    found = rows("bench", "transfer", "--memory=mapped", "--pool-size=96k", *ONE_ROUND, *flags)
    expected = itertools.product(*axes.values())
    assert sorted(tuple(row[key] for key in axes) for row in found) == sorted(expected)
    assert len({row["case"] for row in found}) == len(found)
    assert all(row["verified"] and "target_ratio" not in row for row in found)


def test_each_call_has_its_percentiles():
    made, reposted = bench(" ".join(ONE_CASE) + " --blocks 8 --request make,repost")
    for phase in ("make", "post", "release", "total"):
        assert 0 <= made[f"{phase}_median_us"] <= made[f"{phase}_p99_us"]
        assert made[f"{phase}_median_us"] <= made["total_median_us"]
    assert made["timed_transfers"] == 128
    assert "make_median_us" not in reposted
    assert reposted["total_median_us"] > 0


def test_the_table_has_the_row_and_nothing_for_a_terminal():
    done = run("bench", "transfer", *QUICK, *ONE_CASE)
    assert re.search(r"^host read 4KiB +\w+ +[\d.]+ GB/s", done.stdout, re.MULTILINE)
    assert "median/p99 us:  make" in done.stdout
    assert "\033" not in done.stdout + done.stderr


def test_the_table_fits_100_columns_and_explains_each_of_them():
    long_case = ["--blocks", "8", "--threads", "2", "--in-flight", "2", "--request", "create"]
    for flags in (["--only", "latency,caller,idle"], [*ONE_CASE, *long_case, "--paths", "tcp"]):
        table = run("bench", "transfer", *QUICK, *flags).stdout
        assert max(map(len, table.splitlines())) <= 100
        legend = table.partition("\n\n")[2]
        for word in ("baseline", "ratio", "target", "cores", "median/p99"):
            assert re.search(f"^{word}  +\\w", legend, re.MULTILINE)
    assert "host read 4KiB create blocks=8 threads=2 in-flight=2\n" in table


@pytest.fixture
def busy_processor():
    """Confines the test to one processor, for which three other programs compete."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    others = [subprocess.Popen(["timeout", "60", "sh", "-c", "while :; do :; done"]) for _ in "123"]
    yield
    os.sched_setaffinity(0, allowed)
    for other in others:
        other.terminate()
        other.wait()


def test_a_busy_host_is_reported(busy_processor):
    flags = ["bench", "transfer", "--only", "idle", "--pool-size", "1M", "--round-time", "5ms"]
    (row,) = rows(*flags)
    assert 0.2 < row["host_busy"] <= 1
    table = run(*flags).stdout
    assert re.search(r"^idle agent .*\?", table, re.MULTILINE)
    assert "too busy to judge 1 of 1 cases" in table


def test_a_terminal_shows_progress():
    screen, terminal = pty.openpty()
    command = [FARCOPY, "bench", "transfer", *QUICK, *ONE_CASE, "--json"]
    with open(screen, "rb", buffering=0) as shown:
        done = subprocess.run(
            command, env=environment(), stdout=subprocess.PIPE, stderr=terminal, timeout=PATIENCE
        )
        os.close(terminal)
        text = b""
        with contextlib.suppress(OSError):  # a terminal's end of file
            while piece := shown.read(4096):
                text += piece
    assert done.returncode == 0
    assert b"[1/1] host read 4KiB, round 1/1" in text
    assert text.endswith(b"\r\033[K")
    assert b"round 1/1" not in done.stdout


@pytest.mark.parametrize("request_mode", ["make", "create", "repost"])
@pytest.mark.parametrize("operation", ["read", "write"])
def test_lost_bytes_fail_the_run(operation, request_mode):
    """The first transfers land, so that old bytes lie where the lost ones should be."""
    flags = f"--memory host --block-size 4k --blocks 8 --operation {operation}"
    done = run(
        *f"bench transfer {flags} --request {request_mode}".split(),
        *QUICK,
        code=3,
        FARCOPY_BACKEND_DIR=BUILD / "tests/lossy",
        LOSE_FROM="100",
    )
    assert "NOT VERIFIED" in done.stdout
    assert re.search(r"byte \d+ of block \d+, copied from block \d+, is wrong", done.stderr)


def test_a_path_that_cannot_serve_says_so():
    done = run("bench", "transfer", *QUICK, *ONE_CASE, "--paths", "file", code=1)
    assert "host read 4KiB" in done.stderr
    assert "no allowed path" in done.stderr


@pytest.mark.skipif(not (BUILD / "standin").is_dir(), reason="built without the CUDA toolkit")
def test_gpu_rows_on_the_stand_in_driver():
    kinds = ["gpu", "gpu-self", "pinned-gpu", "pinned-gpu-self", "mapped-gpu", "host-gpu"]
    found = bench(f"--memory {','.join(kinds)} --block-size 32k", LD_LIBRARY_PATH=BUILD / "standin")
    assert [row["memory"] for row in found[::2]] == kinds
    for row in found:
        assert (row["path"], row["baseline"], row["verified"]) == ("cuda", "contiguous copy", True)


@pytest.fixture
def under_way():
    """A run of many cases that has printed its first, and a pidfd of its second process."""
    counts = ",".join(map(str, range(100, 160)))
    flags = f"--memory host --block-size 4k,8k --blocks {counts} --pool-size 4M --rounds 1 --json"
    with subprocess.Popen(
        [FARCOPY, "bench", "transfer", *flags.split()],
        env=environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as leader:
        try:
            assert leader.stdout.readline()
            child = Path(f"/proc/{leader.pid}/task/{leader.pid}/children").read_text()
            with open(os.pidfd_open(int(child))) as follower:
                yield leader, follower.fileno()
        finally:
            leader.kill()


def test_the_run_fails_when_the_second_process_dies(under_way):
    leader, follower = under_way
    signal.pidfd_send_signal(follower, signal.SIGKILL)
    assert leader.wait(PATIENCE) == 1
    assert "farcopy: host " in leader.stderr.read()


def test_the_second_process_does_not_outlive_the_first(under_way):
    leader, follower = under_way
    leader.kill()
    assert select.select([follower], [], [], PATIENCE)[0]


@pytest.mark.slow
def test_the_default_run_at_full_size_has_its_targets():
    found = rows("bench", "transfer")
    assert "host read 4KiB x100000 caller" in {row["case"] for row in found}
    assert all(row["verified"] and row["target_ratio"] > 0 for row in found)
