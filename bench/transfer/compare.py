"""farcopy with its defaults against its peers at their best, in turns. Prints one JSON row a case.

Usage: compare.py [host | tcp | post | latency | burst | ray | mooncake | ucx | gpu]...
"""

import contextlib
import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

KIB, MIB = 1 << 10, 1 << 20
ROUNDS = int(os.environ.get("ROUNDS", "5"))
ROUND_SECONDS = 0.15
TIMEOUT_SECONDS = 60
BLOCKS = [4 * KIB, 32 * KIB, 2 * MIB]
DOES_NOT_RUN = (EOFError, ConnectionError, TimeoutError)


@dataclass
class Setup:
    name: str
    library: str
    variables: dict[str, str] = field(default_factory=dict)
    parameters: dict[str, str] = field(default_factory=dict)
    pinned: bool = False
    polls: bool = False  # the target calls the library without a pause, and has no thread
    api: str = "nixl"  # which script drives it


def varied(setup: Setup, label: str = "", **variables: str) -> Setup:
    return replace(setup, name=setup.name + label, variables={**setup.variables, **variables})


def farcopy(tcp: bool) -> Setup:
    return Setup("farcopy", "farcopy", {"FARCOPY_PATHS": "tcp"} if tcp else {})


def nixl(tcp: bool) -> list[Setup]:
    """Each end on a core of its own, and no progress thread at the initiator. NIXL can gain more by
    not noticing dead peers, from a target that only polls, and by handing UCX a whole list in one
    call. Each row takes the fastest."""
    variables = {"PYTHONPATH": os.environ["NVIDIA_PACKAGES"], "NIXL_LOG_LEVEL": "ERROR"}
    variables["FARCOPY_NIXL"] = "nvidia"
    if tcp:
        variables.update(UCX_TLS="tcp", UCX_TCP_TX_SEG_SIZE="256K", UCX_TCP_RX_SEG_SIZE="256K")
    no_errors = {"ucx_error_handling_mode": "none"}
    polling = Setup("NIXL, no error handling, polling", "nvidia", variables, no_errors, True, True)
    return [
        Setup("NIXL", "nvidia", variables, {}, True),
        Setup("NIXL, no error handling", "nvidia", variables, no_errors, True),
        polling,
        varied(polling, ", lists", NIXL_UCX_SGL_ENABLE="true"),
    ]


def ucx() -> list[Setup]:
    """Each end on a core of its own, no error handling, and a target that only polls."""
    segments = {"UCX_MM_SEG_SIZE": "64K"}
    return [
        Setup("UCX", "ucx", pinned=True, api="ucx"),
        Setup("UCX, 64 KiB segments", "ucx", segments, pinned=True, api="ucx"),
    ]


def mooncake() -> list[Setup]:
    """Pooled connections, and no block cut into slices. Mooncake can gain more from 16 connections,
    from its older protocol, which confirms no write, and from a core for each end."""
    variables = {
        "PYTHONPATH": os.environ["MOONCAKE_PACKAGES"],
        "FARCOPY_MOONCAKE": "original",
        "MC_FORCE_TCP": "1",
        "MC_TCP_BIND_ADDRESS": "127.0.0.1",
        "MC_TCP_ENABLE_CONNECTION_POOL": "1",
        "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
        "MC_TCP_SLICE_SIZE": str(4 * MIB),
        "MC_LOG_LEVEL": "ERROR",
    }
    plain = Setup("Mooncake", "mooncake", variables, api="mooncake")
    lanes = varied(plain, ", 16 lanes", MC_TCP_LANES_PER_PEER="16")
    older = varied(lanes, ", protocol 1", MC_TCP_PROTO="1")
    return [plain, older, *(replace(varied(s, ", pinned"), pinned=True) for s in (lanes, older))]


class Endpoint:
    def __init__(self, setup: Setup, name: str, stack: contextlib.ExitStack) -> None:
        ours, theirs = socket.socketpair()
        command = [
            sys.executable,
            str(Path(__file__).with_name("endpoint.py")),
            str(theirs.fileno()),
        ]
        if setup.pinned:
            cores = sorted(os.sched_getaffinity(0))
            command = ["taskset", "-c", str(cores[0 if name == "initiator" else -1]), *command]
        with theirs:
            variables = {**os.environ, **setup.variables, "OPENBLAS_NUM_THREADS": "1"}
            self.process = subprocess.Popen(
                command, env=variables, pass_fds=[theirs.fileno()], stdout=sys.stderr
            )
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)
        self.connection = Connection(ours.detach())
        if setup.api != "nixl":
            self.connection.send((setup.api, (name,)))
        else:
            progress_thread = not setup.pinned or (name == "target" and not setup.polls)
            polls = name == "target" and setup.polls
            self.connection.send(("nixl", (name, progress_thread, polls, setup.parameters)))

    def reply(self) -> Any:
        if not self.connection.poll(TIMEOUT_SECONDS):
            raise TimeoutError(f"no answer in {TIMEOUT_SECONDS} s")
        return self.connection.recv()

    def call(self, method: str, *arguments: Any) -> Any:
        self.connection.send((method, arguments))
        return self.reply()


class Candidate:
    """Two processes, which are stopped between their turns so that none can spin in another's."""

    def __init__(self, setup: Setup, stack: contextlib.ExitStack) -> None:
        self.name = setup.name
        self.ends = [Endpoint(setup, name, stack) for name in ("initiator", "target")]
        self.initiator, self.target = self.ends
        for end in self.ends:
            if (loaded := end.reply()) != setup.library:
                raise RuntimeError(f"{setup.name} loaded the library '{loaded}'")
        self.initiator.call("connect", *self.target.call("metadata"))
        self.signal(signal.SIGSTOP)

    def signal(self, number: int) -> None:
        for end in self.ends:
            end.process.send_signal(number)

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        self.signal(signal.SIGCONT)
        yield
        self.signal(signal.SIGSTOP)

    def turn(self, block: int, method: str, *arguments: Any) -> dict[str, Any]:
        with self.awake():
            used = self.target.call("processor_time")
            result: dict[str, Any] = self.initiator.call(method, *arguments)
            if "busy" in result:
                result["peer_cpu"] = (self.target.call("processor_time") - used) / result["busy"]
            sums = [end.call("checksum", block, at) for end, at in zip(self.ends, result["picks"])]
        return {**result, "verified": sums[0] == sums[1]}


@contextlib.contextmanager
def started(*setups: Setup) -> Iterator[list[Candidate]]:
    with contextlib.ExitStack() as stack:
        yield [Candidate(setup, stack) for setup in setups]


def report(row: dict[str, Any]) -> None:
    rounded = {k: float(f"{v:.4g}") if isinstance(v, float) else v for k, v in row.items()}
    print(json.dumps({"scenario": "transfer", **rounded}), flush=True)
    if not row["verified"]:
        raise SystemExit(f"wrong bytes in '{row['case']}'")


def compare(
    candidates: list[Candidate], case: str, unit: str, target: float | None, *call: Any
) -> None:
    turns: dict[str, list[dict[str, Any]]] = {each.name: [] for each in candidates}
    for _ in range(ROUNDS):
        for each in candidates:
            turns[each.name].append(each.turn(*call))

    def median_of(name: str, key: str = "value") -> float:
        return float(median(turn[key] for turn in turns[name]))

    more_is_better = unit == "GB/s"
    peers = [each.name for each in candidates[1:]]
    best = (max if more_is_better else min)(peers, key=median_of)
    ratio = median_of("farcopy") / median_of(best)
    row = {
        "case": case,
        "value": median_of("farcopy"),
        "unit": unit,
        "baseline": best,
        "baseline_value": median_of(best),
        "ratio": ratio if more_is_better else 1 / ratio,
        "verified": all(turn["verified"] for results in turns.values() for turn in results),
    }
    if target:
        row["target_ratio"] = target
    if "cpu" in turns["farcopy"][0]:
        for prefix, name in (("", "farcopy"), ("baseline_", best)):
            row.update({prefix + key: median_of(name, key) for key in ("cpu", "peer_cpu")})
    row["other_baselines"] = {name: round(median_of(name), 3) for name in peers if name != best}
    report(row)


def size_name(size: int) -> str:
    unit, name = next(u for u in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= u[0])
    return f"{size // unit} {name}"


def bandwidth(where: str, setups: list[Setup], targets: dict[int, float | None]) -> None:
    request = (256 if where == "gpu" else 16) * MIB
    with started(*setups) as candidates:
        for block, target in targets.items():
            count = min(max(request // block, 16), 4096)  # NIXL slows down on larger requests
            for operation in ("READ", "WRITE"):
                case = f"{where} {operation.lower()} {size_name(block)}"
                arguments = (operation, block, count, ROUND_SECONDS)
                compare(candidates, case, "GB/s", target, block, "bandwidth", *arguments)


def run_host() -> None:
    bandwidth(
        "host", [farcopy(False), *nixl(False)], {256: 8, 4 * KIB: 2.5, 32 * KIB: 1.5, 2 * MIB: 1.3}
    )


def run_tcp() -> None:
    bandwidth(
        "tcp",
        [farcopy(True), *nixl(True)],
        {4 * KIB: 2.5, 32 * KIB: 0.95, 256 * KIB: 0.95, 2 * MIB: 0.95},
    )


def run_mooncake() -> None:
    """Both run the same calls of Mooncake's API. On one host too, Mooncake has only TCP."""
    if not (peers := list(filter(runs, mooncake()))):
        return
    host, tcp = (replace(farcopy(forced), api="mooncake") for forced in (False, True))
    block = 4 * KIB
    targets: dict[int, float | None] = dict.fromkeys([32 * KIB, 256 * KIB, 2 * MIB], 1)
    bandwidth("mooncake.engine tcp", [tcp, *peers], {block: 10, **targets})
    with started(tcp, *peers) as candidates:
        for operation in ("READ", "WRITE"):
            case = f"mooncake.engine tcp {operation.lower()} of one 4 KiB block"
            compare(candidates, case, "us", 1, block, "latency", operation, block, 2000)
        case = "mooncake.engine tcp write 4 KiB, from 8 threads"
        compare(candidates, case, "GB/s", 1, block, "threaded", "WRITE", block, 128, 8)
    bandwidth("mooncake.engine host", [host, *peers], {block: 10, 2 * MIB: 1})


def run_ucx() -> None:
    if peers := list(filter(runs, ucx())):
        bandwidth("host", [farcopy(False), *peers], dict.fromkeys([256, *BLOCKS]))


def runs(setup: Setup) -> bool:
    try:
        with started(setup) as (alone,):
            return bool(alone.turn(MIB, "bandwidth", "WRITE", MIB, 1, 0)["verified"])
    except DOES_NOT_RUN as error:
        print(f"{setup.name} does not run here: {error!r}", file=sys.stderr)
        return False


def threaded(setup: Setup, threads: int) -> Setup:
    parameters = {**setup.parameters, "num_threads": str(threads), "split_batch_size": "32"}
    return replace(varied(setup, f", {threads} threads"), parameters=parameters, pinned=False)


def gpu_peers() -> list[Setup]:
    """UCX may leave CUDA IPC unused for a get, unless it is told to use it. With cores to spare,
    NIXL can post from several threads."""
    tuning = {"UCX_RCACHE_ENABLE": "n", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
    *_, polling, lists = nixl(False)
    plain = [ucx()[0], polling]
    tuned = [ucx()[0], lists, *(threaded(peer, n) for peer in (polling, lists) for n in (4, 8))]
    return plain + [varied(peer, ", tuned", **tuning) for peer in tuned]


def run_gpu() -> None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        print("The GPU's rows are left out: there is no CUDA driver", file=sys.stderr)
        return
    ours, *peers = (varied(each, POOL_MEMORY="gpu") for each in (farcopy(False), *gpu_peers()))
    if not (peers := list(filter(runs, peers))):
        raise SystemExit("no peer runs on this GPU")
    bandwidth("gpu", [ours, *peers], dict.fromkeys(BLOCKS))


def run_post() -> None:
    with started(farcopy(False), *nixl(False)) as candidates:
        for operation in ("READ", "WRITE"):
            case = f"make and post a {operation.lower()} of 100,000 x 4 KiB"
            compare(candidates, case, "us", 100, 4 * KIB, "posting", operation, 4 * KIB, 100_000)


def run_latency() -> None:
    for tcp in (False, True):
        with started(farcopy(tcp), *nixl(tcp)) as candidates:
            for operation in ("READ", "WRITE"):
                case = f"{'tcp' if tcp else 'host'} {operation.lower()} of one 4 KiB block"
                compare(candidates, case, "us", 1, 4 * KIB, "latency", operation, 4 * KIB, 2000)


def run_burst() -> None:
    block = 32 * KIB
    with started(farcopy(True), *nixl(True)) as candidates:
        for which, unit in (("median", "% of the last"), ("last", "ms")):
            case = f"tcp, 24 reads of 16 MiB posted together, the {which} end"
            compare(candidates, case, unit, None, block, "burst", block, 512, 24, unit)


def measure_aging(ours: Candidate, case: str, block: int) -> None:
    """The cycle after 10,000 rounds, against the same processes before them."""

    def state() -> tuple[float, list[tuple[int, int]]]:
        time = median(ours.turn(block, "ray_cycle", block, 200)["value"] for _ in range(ROUNDS))
        with ours.awake():
            return time, [end.call("footprint") for end in ours.ends]

    first, before = state()
    verified = True
    for _ in range(20):
        verified &= ours.turn(block, "ray_cycle", block, 500)["verified"]
        with ours.awake():
            ours.target.call("footprint")  # collects, so that the queue's peak stays out of it
    last, after = state()
    files, memory = ([now[i] - then[i] for now, then in zip(after, before)] for i in (0, 1))
    row = {"case": f"{case}, after 10,000", "value": last, "unit": "us"}
    row.update(baseline="farcopy at first", baseline_value=first, ratio=first / last)
    report({**row, "verified": verified, "files_gained": files, "bytes_gained": memory})


def run_ray() -> None:
    block = 64 * KIB
    for tcp in (False, True):
        case = f"{'tcp' if tcp else 'host'} Ray's cycle, {size_name(block)}"
        with started(farcopy(tcp), *nixl(tcp)) as candidates:
            compare(candidates, case, "us", 2, block, "ray_cycle", block, 300)
            measure_aging(candidates[0], case, block)


GROUPS = {
    "host": run_host,
    "tcp": run_tcp,
    "post": run_post,
    "latency": run_latency,
    "burst": run_burst,
    "ray": run_ray,
    "mooncake": run_mooncake,
    "ucx": run_ucx,
    "gpu": run_gpu,
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(GROUPS):
        sys.exit(__doc__)
    for group in sys.argv[1:] or GROUPS:
        GROUPS[group]()
