"""Mooncake Store, with a master of its own, in a process whose engine is farcopy's."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import mooncake
from engine_tools import SIZE, Side, library
from mooncake.store import MooncakeDistributedStore
from scenarios.tools import until

MASTER = ("127.0.0.1", 50051)


def listens():
    with socket.socket() as probe:
        return probe.connect_ex(MASTER) == 0


program = Path(mooncake.__file__).with_name("mooncake_master")
program.chmod(0o755)  # as the wheel's own launcher does
subprocess.Popen([program], stdout=sys.stderr)
assert until(listens)

near, far = Side(1), Side(2)
store = MooncakeDistributedStore()
master = "{}:{}".format(*MASTER)
assert store.setup("127.0.0.1", "P2PHANDSHAKE", 32 << 20, 16 << 20, "tcp", "", master) == 0

# Both register the same memory, as SGLang does with a cache.
assert store.register_buffer(near.base, SIZE) == 0
sent = far.bytes()
assert store.put("key", sent) == 0
assert store.get_into("key", near.base, SIZE) == SIZE
far.data[:] = 0
assert near.write(far, (0, SIZE)) == 0
assert far.bytes() == sent
print("verified on", library(), flush=True)
os._exit(0)  # The master ends with the namespace.
