"""farcopy's OBJ backend beside NVIDIA's plugin, through the same calls. `peers` runs this.

farcopy has its defaults. The plugin tries each of its set-ups on each case, and the two fastest
then take turns with farcopy. The better of their medians is the baseline. The last round's bytes
are checked.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KIB, MIB = 1 << 10, 1 << 20

# The plugin computes no checksums with the first two, as farcopy computes none. From `crtMinLimit`
# on it uses AWS's common runtime, which moves an object in parallel parts.
PLAIN = {"req_checksum": "required", "resp_checksum": "required"}
SETUPS = {
    "defaults": {},
    **{f"{n} threads": {**PLAIN, "num_threads": str(n)} for n in (2, 8, 32)},
    **{
        f"CRT from {n} MiB": {**PLAIN, "num_threads": "8", "crtMinLimit": str(n * MIB)}
        for n in (5, 16)
    },
}


@dataclass
class Case:
    operation: str
    size: int
    count: int
    batch: int

    def __str__(self) -> str:
        size = f"{self.size // MIB} MiB" if self.size >= MIB else f"{self.size // KIB} KiB"
        what = "keys" if self.operation == "QUERY" else f"x {size}"
        return f"{self.operation.lower()} {self.batch} {what}"


class Client:
    stamp = 0  # of the objects that are in the store

    def __init__(self, library: str, parameters: dict[str, str]) -> None:
        variables = {**os.environ, "FARCOPY_NIXL": library, "NIXL_LOG_LEVEL": "WARN"}
        if library == "nvidia":
            variables["PYTHONPATH"] = os.environ["NVIDIA_PACKAGES"]
        place = {
            "endpoint_override": os.environ["AWS_ENDPOINT_URL"],
            "scheme": "http",
            "region": "us-east-1",
        }
        command = [
            sys.executable,
            str(Path(__file__).with_name("client.py")),
            json.dumps(place | parameters),
        ]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, env=variables, stdin=pipe, stdout=pipe, text=True)
        self.least_size = int(parameters.get("crtMinLimit", 0))  # below it, this set-up is another
        self.name, self.verified = f"{library} with {parameters}", True
        if (loaded := self.answer()) != library:
            sys.exit(f"compare: the client for {library} has loaded {loaded}")

    def answer(self) -> Any:
        assert self.process.stdout
        return json.loads(self.process.stdout.readline())

    def run(self, case: Case, checks: bool = False) -> tuple[float, float]:
        """Gives a round's seconds, and the processor's."""
        Client.stamp = (Client.stamp + (case.operation == "WRITE")) % 256
        request = [case.operation, case.size, case.count, case.batch, Client.stamp, checks]
        print(json.dumps(request), file=self.process.stdin, flush=True)
        seconds, used, right = self.answer()
        if not right:
            print(f"compare: {case}: {self.name} has got wrong bytes", file=sys.stderr)
        self.verified &= right
        return seconds, used


def compare(case: Case, ours: Client, theirs: dict[str, Client], rounds: int) -> dict[str, object]:
    ours.run(case)
    trials = {
        name: min(client.run(case) for _ in range(2))
        for name, client in theirs.items()
        if case.size >= client.least_size
    }
    clients = {
        "farcopy": ours,
        **{name: theirs[name] for name in sorted(trials, key=trials.__getitem__)[:2]},
    }
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in clients}
    names = list(clients)
    for turn in range(rounds):
        for name in names[turn % 3 :] + names[: turn % 3]:
            samples[name].append(clients[name].run(case, checks=turn == rounds - 1))
    medians = {name: [statistics.median(x) for x in zip(*each)] for name, each in samples.items()}
    seconds, used = medians.pop("farcopy")
    best = min(medians, key=medians.__getitem__)
    work = case.count if case.operation == "QUERY" else case.count * case.size / 1e9
    return {
        "scenario": "s3",
        "case": str(case),
        "value": work / seconds,
        "unit": "keys/s" if case.operation == "QUERY" else "GB/s",
        "baseline": f"NVIDIA's OBJ plugin, {best}",
        "baseline_value": work / medians[best][0],
        "ratio": medians[best][0] / seconds,
        "processor_ratio": medians[best][1] / used,
        "verified": all(client.verified for client in clients.values()),
    }


def cases_of(size: int) -> list[Case]:
    """Many objects in one transfer, and then one at a time. Each write makes what is read next."""
    many, few = max(2, min(128, 64 * MIB // size)), max(1, min(64, 16 * MIB // size))
    cases = [
        Case(way, size, *shape) for shape in ((many, many), (few, 1)) for way in ("WRITE", "READ")
    ]
    return cases + [Case("QUERY", size, many, many)] * (size == 64 * KIB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kibibytes", default="64,1024,4096,16384,65536", help="of an object")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    ours = Client("farcopy", {})
    theirs = {name: Client("nvidia", parameters) for name, parameters in SETUPS.items()}
    for size in arguments.kibibytes.split(","):
        for case in cases_of(int(size) * KIB):
            print(json.dumps(compare(case, ours, theirs, arguments.rounds)), flush=True)
    sys.exit(not all(client.verified for client in (ours, *theirs.values())))


if __name__ == "__main__":
    main()
