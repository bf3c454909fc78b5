"""`farcopy bench file`, and what a build that lacks a storage library does."""

import json
import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("FARCOPY_BUILD", ROOT / "build"))
KEYS = {"scenario", "case", "value", "unit", "baseline", "baseline_value", "ratio", "verified"}


def run(*command, **environment):
    words = [str(word) for word in command]
    environment = {**os.environ, **environment}
    return subprocess.run(
        words, capture_output=True, text=True, timeout=200, env=environment, check=False
    )


def bench(folder, flags, **environment):
    common = ["--json", "--rounds", 1, "--round-time", "1us", "--size", "4M", "--directory", folder]
    return run(BUILD / "farcopy", "bench", "file", *common, *flags.split(), **environment)


def rows_of(folder, flags, **environment):
    done = bench(folder, flags, **environment)
    if "has no O_DIRECT" in done.stderr:
        pytest.skip(done.stderr)
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    for row in rows:
        assert row.keys() >= KEYS
        assert row["verified"]
        assert row["ratio"] == pytest.approx(row["value"] / row["baseline_value"], rel=1e-2)
    assert len({row["case"] for row in rows}) == len(rows)
    assert not list(folder.iterdir())
    return rows


def test_without_flags_it_reads_and_writes_three_sizes(tmp_path):
    cases = {row["case"] for row in rows_of(tmp_path, "")}
    for operation in ("read", "write"):
        assert cases >= {f"host random {operation} {size}" for size in ("4KiB", "128KiB", "1MiB")}


def test_every_combination_of_flags_runs(tmp_path):
    flags = "--request make,create,repost --pattern random,sequential --files 1,3 --blocks 1,4"
    assert len(rows_of(tmp_path, f"{flags} --block-size 8k --engine threads")) == 48


def test_the_page_cache_takes_any_block_size(tmp_path):
    assert len(rows_of(tmp_path, "--cached --block-size 1000")) == 2


def test_gpu_memory_runs_on_each_engine(tmp_path):
    if not (BUILD / "standin/gds/libcufile.so.0").exists():
        pytest.skip("this build has no stand-in cuFile")
    rows = rows_of(
        tmp_path,
        "--memory gpu --engine auto,batch,mt --block-size 64k --files 2",
        LD_LIBRARY_PATH=f"{BUILD}/standin:{BUILD}/standin/gds",
    )
    assert [row["path"] for row in rows] == ["file", "gds", "gds"] * 2
    assert [row["baseline"].startswith("cuFile") for row in rows] == [False, True, True] * 2


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("--block-size 1000", 2, "multiple of 4KiB"),
        ("--block-size 8M", 2, "--size"),
        ("--in-flight 4096 --blocks 2", 2, "--in-flight"),
        ("--engine aio", 2, "aio"),
        ("--paths gds", 2, "--engine"),
    ],
)
def test_flags_that_make_no_sense_are_refused(tmp_path, flags, code, words):
    done = bench(tmp_path, flags)
    assert (done.returncode, done.stdout) == (code, "")
    assert words in done.stderr


def test_a_missing_folder_is_named(tmp_path):
    done = bench(tmp_path / "missing", "--block-size 4k")
    assert done.returncode == 1
    assert "missing" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("switch", "header"), [("URING", "liburing.h"), ("GDS", "cufile.h")])
def test_a_build_that_is_told_to_include_an_engine_needs_its_header(tmp_path, switch, header):
    no_headers = [f"-DCMAKE_FIND_ROOT_PATH={tmp_path}", "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY"]
    cache = (BUILD / "CMakeCache.txt").read_text().splitlines()
    openssl = [f"-D{line}" for line in cache if line.startswith("OPENSSL_INCLUDE_DIR:")]
    configure = ["cmake", "-S", ROOT, "-B", tmp_path, *no_headers, *openssl]
    refused = run(*configure, f"-DFARCOPY_{switch}=ON")
    assert refused.returncode != 0
    assert header in refused.stderr
    assert run(*configure, f"-DFARCOPY_{switch}=AUTO").returncode == 0
