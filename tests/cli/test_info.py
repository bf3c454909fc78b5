"""`farcopy info`."""

import re

import pytest
from command import ROOT, rows, run


def paths(**variables):
    return {row["path"]: row for row in rows("info", **variables)}


def options(**variables):
    return {row["option"]: row for row in rows("info", "--options", **variables)}


def test_each_path_says_whether_it_works_and_why():
    found = paths()
    assert {"mapped", "cma", "ring", "cuda", "tcp", "ofi", "rdma", "file", "gds"} <= found.keys()
    assert all(found[name]["available"] for name in ("mapped", "ring", "tcp", "file"))
    assert all(row["detail"] for row in found.values())


def test_the_table_agrees_with_the_json():
    table = run("info").stdout
    for name, row in paths().items():
        works = "yes" if row["available"] else "no"
        assert re.search(rf"^{name} +{row['backend']} +{works} ", table, re.MULTILINE)


def test_a_path_that_is_not_allowed_names_the_variable():
    found = paths(FARCOPY_PATHS="ring,file")
    assert {name for name, row in found.items() if row["available"]} == {"ring", "file"}
    assert "FARCOPY_PATHS" in found["mapped"]["detail"]


def test_every_field_of_the_options_is_listed():
    header = (ROOT / "include/farcopy/options.h").read_text()
    body = re.search(r"struct far_agent_options \{(.*?)\}", header, re.DOTALL)[1]
    fields = set(re.findall(r"^    (?:uint64_t |const char \*)(\w+);", body, re.MULTILINE))
    found = options()
    assert set(list(found)[: len(fields)]) == fields  # the backends' own options follow
    table = run("info", "--options").stdout
    for name, row in found.items():
        assert row["variable"] == f"FARCOPY_{name.upper()}"
        assert f"{row['variable']}={row['value']}\n    {row['help']}" in table


def test_the_environment_shows_beside_the_default():
    timeout = options(FARCOPY_TIMEOUT="500ms")["timeout"]
    assert (timeout["value"], timeout["default"]) == ("500ms", "30s")


@pytest.mark.parametrize("size", ["4096", "4k", "4K", "4KiB"])
def test_each_way_to_write_a_size(size):
    assert options(FARCOPY_CMA_THRESHOLD=size)["cma_threshold"]["value"] == "4KiB"


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("FARCOPY_TIMEOUT", "soon"),
        ("FARCOPY_PATHS", "pigeon"),
        ("FARCOPY_LOG", "loud"),
        ("FARCOPY_THREADS", "0"),
        ("FARCOPY_STAGING_MEMORY", "4q"),
        ("FARCOPY_BACKEND_DIR", "/nonexistent"),
    ],
)
def test_a_value_that_cannot_be_read_is_named(variable, value):
    done = run("info", code=1, **{variable: value})
    assert variable in done.stderr
    assert value in done.stderr
    assert not done.stdout


def test_json_escapes_what_it_must():
    text = 'a"b\\c\td\x01'
    assert options(FARCOPY_PATHS="file", FARCOPY_RUNTIME_DIR=text)["runtime_dir"]["value"] == text
