"""Runs a module's scenarios, each in a process of its own, and gives what they saw."""

import inspect
import json
import os
import signal
import sys
import tempfile
import traceback

from .tools import describe

SECONDS = 90


def observe(scenario, output):
    def see(label, action):
        try:
            outcome = describe(action())
        except Exception as error:
            outcome = f"raises {type(error).__name__}"
            if os.environ.get("SCENARIO_TRACE"):
                print(label, repr(error), file=sys.stderr)
        print(json.dumps([label, outcome]), file=output, flush=True)

    signal.alarm(SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        scenario(see)


def run_apart(scenario):
    """A crash or a hang of the library ends one scenario only."""
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        os.dup2(2, 1)
        try:
            observe(scenario, os.fdopen(writer, "w"))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as lines:
        seen = dict(json.loads(line) for line in lines)
    return {"seen": seen, "exit": os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])}


def run_module(module, only=""):
    """A scenario is a function whose name begins with `see_`."""
    return {
        name[4:]: run_apart(scenario)
        for name, scenario in inspect.getmembers(module, inspect.isfunction)
        if name.startswith("see_") and only in ("", name[4:])
    }
