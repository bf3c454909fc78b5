"""SGLang's own Mooncake manager, sender and receiver, on one host's paths and then over TCP.

There is no model. Three decoders follow one another on one port: the first is killed between two
requests, and the second in the midst of one. Usage: mooncake_transfer.py PORT
"""

import multiprocessing
import os
import sys
import time

import numpy as np
from kv_transfer import BOOTSTRAP, PAGES, PATIENCE, PORT, configure, outcome, pages, pools
from kv_transfer import start_manager as start_any_manager
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.mooncake import conn
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine

FORK = multiprocessing.get_context("fork")
ROOMS = [(0, 1, 2), (3, 4, 5), (6, 7)]  # of each decoder
DEAD_ROOM = 5
# Below the ports that the system hands out, in the tests' own network namespace.
DECODER_PORTS = {"MC_MIN_RPC_PORT": "7000", "MC_MAX_RPC_PORT": "7001"}


def start_manager(mode, server_args, kv, aux):
    mooncake_transfer_engine.init_mooncake_transfer_engine("127.0.0.1", 0)
    return start_any_manager(mode, server_args, kv, aux, conn.MooncakeKVManager)


def decode(server_args, rooms, pipe):
    pipe.recv()
    os.environ.update(DECODER_PORTS)
    (kv, aux), (want_kv, want_aux), (sent_kv, sent_aux) = pools(2), pools(2), pools(1)
    manager = start_manager(DisaggregationMode.DECODE, server_args, kv, aux)
    pipe.send(manager.get_session_id())
    while not manager.try_ensure_parallel_info(BOOTSTRAP):
        time.sleep(0.2)
    for room in rooms:
        receiver = conn.MooncakeKVReceiver(manager, BOOTSTRAP, room)
        receiver.init(0)
        receiver.send_metadata(pages(100 + room), room)
        state = outcome(receiver)
        want_kv[:, pages(100 + room)] = sent_kv[:, pages(room)]
        want_aux[room] = sent_aux[room]
        pipe.send((state, np.array_equal(kv, want_kv), np.array_equal(aux, want_aux)))
    pipe.recv()


def answer(pipe):
    assert pipe.poll(PATIENCE)
    return pipe.recv()


def kill(process):
    process.kill()
    process.join()


def prefill(server_args, variables):
    os.environ.update(variables)
    decoders = []
    for rooms in ROOMS:  # They are forked before this process has threads, and wait for their turn.
        ours, theirs = FORK.Pipe()
        process = FORK.Process(target=decode, args=(server_args, rooms, theirs), daemon=True)
        process.start()
        decoders.append((rooms, process, ours))

    server = conn.MooncakeKVBootstrapServer("127.0.0.1", PORT)  # noqa: F841
    kv, aux = pools(1)
    manager = start_manager(DisaggregationMode.PREFILL, server_args, kv, aux)
    for rooms, process, pipe in decoders:
        pipe.send("start")
        assert answer(pipe) == "127.0.0.1:7000"
        for room in rooms:
            sender = conn.MooncakeKVSender(manager, BOOTSTRAP, room)
            assert outcome(sender, KVPoll.WaitingForInput) == KVPoll.WaitingForInput
            if room == DEAD_ROOM:
                kill(process)
            sender.init(PAGES, room)
            sender.send(pages(room))
            if room == DEAD_ROOM:
                assert outcome(sender) == KVPoll.Failed
            else:
                assert outcome(sender) == KVPoll.Success
                assert answer(pipe) == (KVPoll.Success, True, True)
        kill(process)
    assert sys.modules["mooncake.engine"].__name__ == "farcopy_mooncake"
    os._exit(0)  # SGLang's threads never end


def main():
    server_args = configure()
    for variables in ({}, {"MC_FORCE_TCP": "1"}):
        prefiller = FORK.Process(target=prefill, args=(server_args, variables))
        prefiller.start()
        prefiller.join()
        assert prefiller.exitcode == 0
    print("verified on farcopy")


main()
