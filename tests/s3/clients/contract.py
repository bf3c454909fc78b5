"""Uses the OBJ backend of whichever NIXL is there, and prints what it saw as JSON."""

import json
import os
import sys

import numpy as np
from nixl_cu12._api import nixl_agent, nixl_agent_config
from scenarios.tools import describe, finish, noise

PARAMETERS = {
    "bucket": os.environ["AWS_DEFAULT_BUCKET"],
    "endpoint_override": os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"),
    "scheme": "http",
    "region": "us-east-1",
    "access_key": os.environ["AWS_ACCESS_KEY_ID"],
    "secret_key": os.environ["AWS_SECRET_ACCESS_KEY"],
    "use_virtual_addressing": "false",
}
seen = {"library": "farcopy" if "farcopy" in sys.modules else "nvidia"}


def see(label, function):
    try:
        seen[label] = describe(function())
    except Exception as error:
        seen[label] = f"raises {type(error).__name__}"


def make_agent(parameters):
    agent = nixl_agent("a", nixl_agent_config(backends=[]))
    agent.create_backend("OBJ", parameters)
    return agent


def move(operation, pairs, message=b""):
    """Each pair is an offset in memory, and a block of an object."""
    local = agent.get_xfer_descs([(memory.ctypes.data + at, b[1], 0) for at, b in pairs], "DRAM")
    remote = agent.get_xfer_descs([block for _, block in pairs], "OBJ")
    handle = agent.initialize_xfer(operation, local, remote, "a", message)
    try:
        return finish(agent, handle)
    finally:
        handle.release()


def read(*block):
    memory[8192:] = 0
    return move("READ", [(8192, block)]), memory[8192:][: block[1]].tobytes().hex()


def exists(*keys):
    return agent.query_memory([(0, 0, 0, key) for key in keys], "OBJ", "OBJ")


agent = make_agent(PARAMETERS)
memory = np.concatenate([noise(8192, 1), np.zeros(4096, np.uint8)])
agent.register_memory([(memory.ctypes.data, memory.nbytes, 0, "")], "DRAM")
objects = [
    (0, 4096, 1, "dir/a key+é"),
    (0, 4096, 2, ""),
    (0, 0, 3, "unbounded"),
    (0, 64, 4, "missing"),
]
registered = agent.register_memory(objects, "OBJ")

see("listed", lambda: "OBJ" in agent.get_plugin_list())
see("types", lambda: sorted(agent.get_backend_mem_types("OBJ")))
see("before", lambda: exists("dir/a key+é", "2"))
see("write", lambda: move("WRITE", [(0, (0, 4096, 1)), (4096, (0, 100, 2))]))
see("after", lambda: exists("dir/a key+é", "missing", "2"))
see("read", lambda: read(0, 16, 1))
see("read a range", lambda: read(4000, 16, 1))
see("read by id", lambda: read(90, 10, 2))
see("write without a bound", lambda: move("WRITE", [(0, (0, 5000, 3))]))
see("write less", lambda: (move("WRITE", [(16, (0, 8, 1))]), read(0, 8, 1)))
see("read a missing object", lambda: read(0, 8, 4))
see("read across the end", lambda: read(4, 8, 1))
see("read after the end", lambda: read(100, 8, 1))
see("write at an offset", lambda: move("WRITE", [(0, (8, 8, 1))]))
see("write in two blocks", lambda: move("WRITE", [(0, (0, 8, 1)), (100, (8, 8, 1))]))
see("outside the registration", lambda: read(60, 8, 4))
see("unknown id", lambda: read(0, 8, 9))
see("notification", lambda: move("READ", [(8192, (0, 8, 2))], b"x"))
for number, key in enumerate(("/leading", "two//slashes", "//many///slashes", "trailing//"), 10):
    agent.register_memory([(0, 8, number, key)], "OBJ")
    see(
        f"write {key}",
        lambda key=key, number=number: (move("WRITE", [(0, (0, 8, number))]), exists(key)),
    )
see("without their slashes", lambda: exists("leading", "two/slashes", "many/slashes", "trailing"))
see("deregister", lambda: agent.deregister_memory(registered))
see("deregister again", lambda: agent.deregister_memory(registered))
see("deregistered", lambda: read(0, 8, 1))

see("bad scheme", lambda: make_agent({**PARAMETERS, "scheme": "ftp"}))
see("bad addressing", lambda: make_agent({**PARAMETERS, "use_virtual_addressing": "maybe"}))
ENDPOINT = {"endpoint_override": os.environ["AWS_ENDPOINT_URL"]}
agent = make_agent(ENDPOINT)
see("from variables", lambda: exists("2", "missing"))
del os.environ["AWS_DEFAULT_BUCKET"]
see("no bucket", lambda: make_agent(ENDPOINT))
print(json.dumps(seen), flush=True)
