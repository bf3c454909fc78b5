"""Help, and what a bad flag or value gets."""

import re
import subprocess

import pytest
from command import FARCOPY, ROOT, run


def test_version_is_the_headers():
    header = (ROOT / "include/farcopy/status.h").read_text()
    version = ".".join(re.findall(r"#define FAR_VERSION_\w+ (\d+)", header))
    assert run("--version").stdout == f"farcopy {version}\n"


@pytest.mark.parametrize(
    ("command", "mentions"),
    [
        ("", "bench"),
        ("info", "--options"),
        ("ping", "--listen"),
        ("top", "--interval"),
        ("metrics", "Prometheus"),
        ("bench", "transfer"),
        ("bench transfer", "--request"),
    ],
)
@pytest.mark.parametrize("flag", ["--help", "-h"])
def test_help_goes_to_stdout(command, mentions, flag):
    done = run(*command.split(), flag)
    assert mentions in done.stdout
    assert not done.stderr


@pytest.mark.parametrize("scenario", ["transfer", "window", "serving"])
def test_the_manual_has_every_flag(scenario):
    manual = (ROOT / "docs/cli.md").read_text()
    flags = re.findall(r"^  (--[a-z-]+)", run("bench", scenario, "--help").stdout, re.MULTILINE)
    assert "--rounds" in flags
    assert [flag for flag in flags if f"`{flag}" not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Usage:"),
        ("copy", "unknown command 'copy'"),
        ("--verbose", "unknown flag '--verbose'"),
        ("--version 2", "unexpected argument '2'"),
        ("info paths", "unexpected argument 'paths'"),
        ("info --option", "unknown flag --option"),
        ("info --json=yes", "--json takes no value"),
        ("bench", "name a scenario"),
        ("bench --json", "name a scenario"),
        ("bench window --window static", "'static' is not one of allocated, created, tcp"),
        ("bench window --only swap", "'swap' is not one of put, get"),
        ("bench transfers", "unknown scenario 'transfers'"),
    ],
)
def test_bad_command(arguments, cause):
    done = run(*arguments.split(), code=2)
    assert cause in done.stderr
    assert not done.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--block-size", "--block-size needs a value"),
        ("--block-size --json", "--block-size needs a value"),
        ("--block-size=", "--block-size"),
        ("--block-size 4q", "'4q' is not a size"),
        ("--block-size -4", "'-4' is not a size"),
        ("--block-size 0", "0 is less than 1"),
        ("--block-size 4k,,8k", "--block-size"),
        ("--block-size 99999999999999999999", "is not a size"),
        ("--block-size 17179869184G", "is not a size"),
        ("--block-size " + "1" * 100, "is too long"),
        ("--block-size " + ",".join(["4k"] * 65), "at most 64 values"),
        ("--block-size 4k --block-size 8k", "given twice"),
        ("--block-size 1G", "do not fit into a pool of 512MiB"),
        ("--blocks 1.5", "'1.5' is not a whole number"),
        ("--blocks 2147483648", "is more than 2147483647"),
        ("--blocks 2147483647 --in-flight 4096", "raise --pool-size"),
        ("--threads 0", "0 is less than 1"),
        ("--threads 257", "257 is more than 256"),
        ("--in-flight 0", "0 is less than 1"),
        ("--memory disk", "'disk' is not one of mapped, host"),
        ("--operation copy", "'copy' is not one of read, write"),
        ("--request again", "'again' is not one of make, create, repost"),
        ("--only gpu --memory host", "leave no case"),
        ("--rounds 0", "0 is less than 1"),
        ("--rounds 3,5", "at most 1 value"),
        ("--round-time 20", "'20' is not a duration"),
        ("--gpu 0,1,2", "one or two devices"),
        ("--option spin", "is not NAME=VALUE"),
        ("--option speed=9", "speed"),
        ("--option spin=fast", "'fast'"),
        ("--listen 7100", "is not HOST:PORT"),
        ("--connect 127.0.0.1:65536", "is not HOST:PORT"),
        ("--connect ::1:7100", "is not HOST:PORT"),
        ("--listen 127.0.0.1:0 --connect 127.0.0.1:0", "exclude each other"),
        ("--listen 127.0.0.1:0 --block-size 4k", "the side that connects picks the cases"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_flag_of_bench_transfer(flags, cause):
    done = run("bench", "transfer", *flags.split(), code=2)
    assert cause in done.stderr
    assert "farcopy bench transfer --help" in done.stderr
    assert not done.stdout


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        done = subprocess.run([FARCOPY, "--help"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert "cannot write the output" in done.stderr
