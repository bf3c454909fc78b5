"""Scenarios for whichever `mooncake.engine` is on the path. Prints what they saw as JSON."""

# `see` calls each lambda at once.
# ruff: noqa: B023

import inspect
import json
import os
import re
import socket
import sys

import engine_tools
import mooncake.engine as module
import numpy as np
from engine_tools import SIZE, library, patched
from mooncake.engine import TransferEngine, TransferNotify, TransferOpcode
from scenarios.runner import run_module
from scenarios.tools import until

KEPT = []  # Mooncake takes a second to destroy an engine.
HALF = SIZE // 2
HALVES = [(0, HALF), (HALF, HALF)]


class Side(engine_tools.Side):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        KEPT.append(self)


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


def parameters(method):
    """Their names and defaults. pybind11 gives them in the method's text alone."""
    if hasattr(method, "__code__"):
        given = list(inspect.signature(method).parameters.values())[1:]
        return [(each.name, each.default is not each.empty) for each in given]
    found = re.findall(r", (\w+): (.*?)(?=, \w+: |\) -> )", method.__doc__.splitlines()[0])
    return [(name, " = " in rest) for name, rest in found]


def deaf_session():
    """A port that refuses connections for as long as the process lives."""
    deaf = socket.socket()
    deaf.bind(("127.0.0.1", 0))
    session = f"127.0.0.1:{deaf.getsockname()[1]}"
    deaf.detach()
    return session


def moved(call, source, target, *blocks):
    """A call's result, and whether those blocks and nothing else have landed."""
    wanted = patched(target.bytes(), source.bytes(), *blocks)
    return call(), target.bytes() == wanted


def see_surface(see):
    see("module", lambda: public(module))
    see("methods", lambda: [n for n in public(TransferEngine) if not re.search("cuda|arrays", n)])
    see("stream methods", lambda: sum("on_cuda" in name for name in public(TransferEngine)))
    see("array methods", lambda: sum("arrays" in name for name in public(TransferEngine)))
    for name in public(TransferEngine):
        if re.fullmatch(
            r"(batch_)?(transfer_(a?sync|submit)(_read|_write)?|register_memory)", name
        ):
            see(name, lambda: parameters(getattr(TransferEngine, name)))
    see("flags", lambda: [getattr(module, n) for n in public(module) if n.startswith("SUPPORT")])
    see("opcodes", lambda: [(int(op), str(op), repr(op)) for op in (module.Read, module.Write)])
    see("opcode from a number", lambda: TransferEngine.TransferOpcode(1) == TransferOpcode.Write)
    see("notify", lambda: [(n.name, n.msg) for n in (TransferNotify(), TransferNotify("a", b"b"))])
    os.environ.pop("MC_FORCE_TCP", None)  # under which Mooncake looks for no topology
    see("topology", lambda: len(json.loads(TransferEngine().get_local_topology())["cpu:0"]))
    side = Side(1)
    see("get_engine", lambda: side.engine.get_engine() is not None)
    see("get_engine_ptr", lambda: side.engine.get_engine_ptr() != 0)
    see("rpc", lambda: module.RpcInterface() is not None)


def see_initializing(see):
    def start(name="127.0.0.1", server="P2PHANDSHAKE", protocol="rdma", devices=""):
        KEPT.append(engine := TransferEngine())
        return engine.initialize(name, server, protocol, devices) or engine.get_rpc_port()

    for protocol in ("rdma", "tcp", "efa", "ascend_direct"):
        see(protocol, lambda: 15000 <= start(protocol=protocol) <= 17000)
    see("absent card", lambda: start(devices="mlx5_9") > 0)
    see("no metadata server", lambda: start(server=""))
    see("absent metadata server", lambda: start("127.0.0.1:7001", f"redis://{deaf_session()}"))
    see("port in the name", lambda: start("127.0.0.1:7000") == 7000)
    KEPT.append(TransferEngine())
    see("ext", lambda: KEPT[-1].initialize_ext("127.0.0.1", "P2PHANDSHAKE", "tcp", "", ""))
    see("no text", lambda: start(name=1))


def see_registering(see):
    side = Side(1, regions=[])
    engine, base = side.engine, side.base
    many, not_many = engine.batch_register_memory, engine.batch_unregister_memory
    see("empty", lambda: side.register(0, 0))
    see("overlaps", lambda: [side.register(*r) for r in [(0, 99), (0, 99), (50, 99), (99, 1)]])
    see("unregister", lambda: [side.unregister(at) for at in (1, 0, 0, 99)])
    see("location", lambda: (engine.register_memory(base, 1, "cpu:0"), side.unregister(0)))
    see("no regions", lambda: (many([], []), not_many([])))
    see("batch with an empty one", lambda: (many([base, base + 9], [9, 0]), side.unregister(0)))
    see("batch with an overlap", lambda: (many([base, base + 5], [9, 9]), side.unregister(0)))
    see("array and tuple", lambda: many(np.array([base, base + 9]), (np.int64(9), 9)))
    see("batch over a region", lambda: (many([base + 99, base], [1, 1]), side.unregister(99)))
    see("batch with a stranger", lambda: (not_many([base, base + 1]), side.unregister(0)))
    see("batch with a repeat", lambda: (not_many([base + 9] * 2), side.unregister(9)))
    see("negative", lambda: engine.register_memory(-1, 1))
    see("float", lambda: engine.register_memory(1.5, 1))
    see("not mapped", lambda: engine.register_memory(4096, 1))


def see_transfers(see):
    near, far = Side(1), Side(2)
    engine = near.engine
    for turn, (name, source, target) in enumerate([("write", near, far), ("read", far, near)]):
        opcode, at = getattr(TransferOpcode, name.title()), turn * HALF

        def one(method, offset, *more):
            arguments = (far.session, near.base + at + offset, far.base + at + offset, 99, *more)
            return moved(lambda: method(*arguments), source, target, (at + offset, 99))

        def batch(method, offset, *more, finish=lambda result: result):
            blocks = [(at + offset + 500, 7), (at + offset, 300), (at + offset + 400, 0)]
            arguments = (*near.blocks(far, *blocks), *more)
            return moved(lambda: finish(method(*arguments)), source, target, *blocks)

        def status(batch_id):
            return batch_id > 0, engine.get_batch_transfer_status([batch_id])

        see(name, lambda: one(getattr(engine, f"transfer_sync_{name}"), 0))
        see(f"{name} by opcode", lambda: one(engine.transfer_sync, 100, opcode, None, "tcp"))
        see(f"batch {name}", lambda: batch(getattr(engine, f"batch_transfer_sync_{name}"), 1000))
        see(f"batch {name} by opcode", lambda: batch(engine.batch_transfer_sync, 2000, opcode))
        submit = getattr(engine, f"batch_transfer_async_{name}")
        see(f"async {name}", lambda: batch(submit, 3000, finish=status))
        submit = engine.batch_transfer_async
        see(f"async {name} by opcode", lambda: batch(submit, 4000, opcode, finish=status))

    def submitted():
        batch_id = engine.transfer_submit_write(far.session, near.base + 9000, far.base + 9000, 9)
        return until(lambda: engine.transfer_check_status(batch_id))

    see("submit", lambda: moved(submitted, near, far, (9000, 9)))
    see("no batches", lambda: engine.get_batch_transfer_status([]))
    see("no blocks", lambda: near.write(far))
    see("empty block at null", lambda: engine.transfer_sync_write(far.session, 0, 0, 0))
    see("itself", lambda: near.write(near, (0, 0)))
    uneven = (far.session, [near.base], [far.base] * 2, [1])
    see("uneven", lambda: engine.batch_transfer_sync_write(*uneven))
    see("uneven async", lambda: engine.batch_transfer_async_write(*uneven))
    see("number as opcode", lambda: engine.transfer_sync(far.session, near.base, far.base, 1, 1))


def see_regions(see):
    near, far = Side(1, regions=[(0, 100), (100, 100)]), Side(2, regions=HALVES[:1])

    def write(*blocks):
        return moved(lambda: near.write(far, *blocks), near, far, *blocks)

    see("across local regions", lambda: write((50, 100)))
    see("unregistered local memory", lambda: write((1000, 100)))
    see("unregistered remote memory", lambda: (write((HALF, 9)), near.read(far, (HALF, 9))))
    batch_id = near.engine.batch_transfer_async_write(*near.blocks(far, (HALF, 9)))
    see("async", lambda: batch_id and near.engine.get_batch_transfer_status([batch_id]))
    see("registered later", lambda: (far.register(*HALVES[1]), write((HALF + 100, 9))))
    see("across remote regions", lambda: write((HALF - 50, 100)))
    see("unregistered", lambda: (far.unregister(0), write((2000, 9))))
    see("registered again", lambda: (far.register(0, 4000), write((3000, 9))))


def see_peers(see):
    near, far, nobody = Side(1), Side(2, regions=HALVES[::-1]), deaf_session()
    engine, one = near.engine, (near.base, far.base, 1)
    see("probe", lambda: [engine.send_probe(each) for each in (far.session, nobody, "")])
    see("write to nobody", lambda: engine.transfer_sync_write(nobody, *one))
    see("no blocks to nobody", lambda: engine.batch_transfer_sync_write(nobody, [], [], []))
    see("submit to nobody", lambda: engine.transfer_submit_write(nobody, *one))
    see("first buffer", lambda: engine.get_first_buffer_address(far.session) - far.base)
    see("first buffer of nobody", lambda: engine.get_first_buffer_address(nobody))
    see("warm up", lambda: engine.warmup_efa_segment(far.session))
    see("warm up nobody", lambda: engine.warmup_efa_segment(nobody))
    see("by name", lambda: engine.transfer_sync_write(f"localhost:{far.port}", *one))
    del far.engine
    see("gone", lambda: engine.transfer_sync_write(far.session, *one))


def see_notifications(see):
    near, far = Side(1), Side(2)

    def send(opcode, *notify):
        result = near.engine.batch_transfer_sync(*near.blocks(far, (0, 9)), opcode, *notify)
        return result, [(each.name, each.msg) for each in until(far.engine.get_notifies)]

    see("none", far.engine.get_notifies)
    see("write", lambda: send(TransferOpcode.Write, TransferNotify("né", "a\0b")))
    see("read", lambda: send(TransferOpcode.Read, TransferNotify("", b"bytes")))
    see("text", lambda: send(TransferOpcode.Write, "text"))


def see_buffers(see):
    near, far = Side(1), Side(2, regions=[])
    engine = far.engine
    buffer = engine.allocate_managed_buffer(100)
    see("write", lambda: engine.write_bytes_to_buffer(buffer, b"abc\0\xff", 5))
    see("write text", lambda: engine.write_bytes_to_buffer(buffer, "xyz", 1))
    see("read", lambda: engine.read_bytes_from_buffer(buffer, 5))
    see("registered", lambda: near.engine.transfer_sync_read(far.session, near.base, buffer, 5))
    see("arrived", lambda: near.bytes()[:5])
    see("free", lambda: engine.free_managed_buffer(buffer, 100))
    see("empty", lambda: engine.allocate_managed_buffer(0) != 0)
    see("free a stranger", lambda: engine.free_managed_buffer(far.base, 100))


os.environ["CUDA_VISIBLE_DEVICES"] = ""
print(json.dumps({"library": library(), "scenarios": run_module(sys.modules[__name__])}))
