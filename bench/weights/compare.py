"""What bench/weights/peers runs. Each group is in a module of its own."""

import argparse
import importlib
import json
import sys

GROUPS = ["reshard", "relay", "plan"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--quick", action="store_true", help="one small round, to see that it runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"there is no group {unknown.pop()}")
    verified = True
    for group in arguments.groups or GROUPS:
        for row in importlib.import_module(f"group_{group}").measure(arguments.quick):
            ratio = row.value / row.baseline_value
            ratio = ratio if row.unit == "GB/s" else 1 / ratio
            print(json.dumps({"scenario": "weights", **row._asdict(), "ratio": ratio}), flush=True)
            verified &= row.verified
    return 0 if verified else 1


if __name__ == "__main__":
    sys.exit(main())
