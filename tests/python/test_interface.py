"""The package against the headers and against its own type hints; options and the log."""

import ast
import inspect
import logging
import math
import re
from pathlib import Path

import farcopy
import pytest
from others import ROOT, run_script, wait_until

HEADERS = "".join(
    (ROOT / "include/farcopy" / f"{name}.h").read_text()
    for name in ("farcopy", "status", "options", "file", "object", "network", "cache", "window")
)


@pytest.mark.parametrize(
    ("enumeration", "name"),
    [
        (farcopy.Status, "far_status"),
        (farcopy.Kind, "far_kind"),
        (farcopy.Operation, "far_operation"),
        (farcopy.State, "far_state"),
        (farcopy.Type, "far_type"),
        (farcopy.Reduction, "far_reduction"),
    ],
)
def test_enumerations_are_those_of_c(enumeration, name):
    body = re.search(rf"enum {name} {{(.*?)}}", HEADERS, re.S)[1]
    members = re.findall(r"FAR_(?:ERR_|KIND_|STATE_)?(\w+) = (\d+)", body)
    assert {member.name: str(member.value) for member in enumeration} == dict(members)


def test_each_failure_has_its_exception():
    classes = [getattr(farcopy, name) for name in farcopy.__all__ if name.endswith("Error")]
    statuses = [each.status for each in classes if each is not farcopy.Error]
    assert sorted(statuses) == list(farcopy.Status)[2:]


def test_every_c_function_is_bound():
    sources = "".join(path.read_text() for path in (ROOT / "python/src").glob("*.c"))
    declared = set(re.findall(r"FAR_API [^(;#]*\b(far_\w+)\(", HEADERS))
    # Status has the names. Agent.notify is a transfer, and Window.close a fence and a release,
    # so that Ctrl-C and other threads can end them. far_agent_serve is for a spinning C loop.
    assert declared - set(re.findall(r"\bfar_\w+(?= ?[(:),])", sources)) == {
        "far_status_name",
        "far_notify",
        "far_agent_serve",
        "far_window_free",
    }


def test_the_hints_describe_the_extension():
    def check(owner, body):
        hinted = {node.name: node for node in body if hasattr(node, "name")}
        assert {name for name in vars(owner) if not name.startswith("_")} <= {
            *hinted,
            *(node.target.id for node in body if isinstance(node, ast.AnnAssign)),
        }
        for name, node in hinted.items():
            if name.startswith("_"):
                continue
            real = getattr(owner, name)
            if isinstance(node, ast.ClassDef):
                check(real, node.body)
            elif callable(real):
                given = node.args
                parameters = [*given.posonlyargs, *given.args, *given.kwonlyargs, given.kwarg]
                assert list(inspect.signature(real).parameters) == [x.arg for x in parameters if x]

    package = Path(farcopy.__file__).parent
    assert (package / "py.typed").exists()
    check(farcopy._native, ast.parse((package / "_native.pyi").read_text()).body)


def test_importing_needs_no_other_package_and_starts_no_thread():
    source = """
        import os, sys, farcopy
        print(len(os.listdir("/proc/self/task")), {"numpy", "torch", "asyncio"} & set(sys.modules))
        """
    assert run_script(source) == "1 set()\n"


def test_options_take_python_values(tmp_path, monkeypatch):
    monkeypatch.setenv("FARCOPY_FILE_DEPTH", "7")
    monkeypatch.setenv("FARCOPY_THREADS", "5")
    given = {
        "timeout": (2.5, "2500ms"),
        "spin": (math.inf, "off"),
        "threads": (3, "3"),
        "fallback": (False, "off"),
        "staging_memory": ("4m", "4MiB"),
        "cma_threshold": (8192, "8KiB"),
        "paths": (["ring", "file"], "ring,file"),
        "runtime_dir": (tmp_path, str(tmp_path)),
        "file_depth": (None, "7"),
    }
    with farcopy.Agent(name="né", **{name: pair[0] for name, pair in given.items()}) as agent:
        options = agent.describe().options
        assert agent.name == "né"
    assert {name: options[name] for name in given} == {name: x[1] for name, x in given.items()}
    keywords = [option.name for option in farcopy.options()]
    assert list(options)[: len(keywords)] == keywords  # Those that backends declare come last.


def test_the_cache_has_a_sum_and_kinds():
    farcopy.flush_cache()
    total, *kinds = farcopy.describe_cache()
    assert "verbs" in [kind.name for kind in kinds]
    assert (total.misses, total.kept_entries) == (sum(kind.misses for kind in kinds), 0)


def test_the_log_goes_to_a_logger(caplog):
    farcopy.redirect_log(logging.getLogger("farcopy"))
    try:
        with farcopy.Agent(notification_memory=1024) as agent:
            with pytest.raises(farcopy.LimitError):
                agent.notify(None, bytes(2048))
            assert agent.describe().notifications_dropped == 1
        wait_until(lambda: "no room for a notification" in caplog.text)
    finally:
        farcopy.redirect_log(None)
    assert caplog.records[-1].levelno == logging.WARNING
