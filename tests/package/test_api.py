"""The installed API beside the recorded one."""

import re
import shutil
import sys

import pytest
from installed import ROOT, run

RECORD = ROOT / "tests/package/api"


def lines_of(record):
    return {line for file in record.iterdir() for line in file.read_text().splitlines()}


def api_of(headers, scratch):
    run(sys.executable, ROOT / "scripts/record-api", headers, scratch / "record")
    return lines_of(scratch / "record")


def test_the_headers_are_as_recorded(installed, tmp_path):
    present = api_of(installed.prefix / "include/farcopy", tmp_path)
    assert not lines_of(RECORD) - present, "changed or gone: a released API can only grow"
    assert not present - lines_of(RECORD), "new: run scripts/record-api"


def test_each_recorded_function_is_exported_with_a_version(installed):
    declared = re.findall(r"^FAR_API .*?(\w+)\(", "\n".join(lines_of(RECORD)), re.MULTILINE)
    declared.remove("far_backend_entry")  # which backends define
    table = run("nm", "-D", "--defined-only", installed.libraries / "libfarcopy.so")
    assert set(re.findall(r" T (\w+)@@FARCOPY_", table)) == set(declared)


@pytest.mark.parametrize(
    ("old", "new", "breaks"),
    [
        ("FAR_WRITE = 2", "FAR_WRITE = 3", True),
        ("FAR_MAX_NAME 255", "FAR_MAX_NAME 127", True),
        ("uint64_t stride;", "uint32_t stride;", True),
        ("uint64_t stride;", "uint64_t added; uint64_t stride;", True),
        ("far_memory_free(void *address)", "far_memory_free(void *address, size_t length)", True),
        ("} far_list_info;", "uint64_t added; } far_list_info;", False),
        ("Null is ignored.", "It ignores null.", False),
    ],
)
def test_the_record_tells_a_break_from_growth(tmp_path, old, new, breaks):
    headers = shutil.copytree(ROOT / "include/farcopy", tmp_path / "headers")
    before = api_of(headers, tmp_path)
    text = (headers / "farcopy.h").read_text()
    assert old in text
    (headers / "farcopy.h").write_text(text.replace(old, new))
    assert bool(before - api_of(headers, tmp_path)) == breaks
