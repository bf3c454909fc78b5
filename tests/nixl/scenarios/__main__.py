"""Runs scenarios on whichever `nixl` is on the path, and prints what they saw as JSON.

Usage: python -m scenarios [MODULE | MODULE.FUNCTION]...
"""

import importlib
import json
import sys

from . import MODULES
from .runner import run_module
from .tools import library


def main():
    results = {}
    for request in sys.argv[1:] or MODULES:
        name, _, only = request.partition(".")
        runs = run_module(importlib.import_module(f"{__package__}.{name}"), only)
        results.update({f"{name}.{function}": run for function, run in runs.items()})
    print(json.dumps({"library": library(), "scenarios": results}))


main()
