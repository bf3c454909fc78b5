"""SGLang's own KV manager, sender, receiver and bootstrap server, in two processes.

There is no model: the KV pools are arrays of noise. The decoder is stopped during one transfer, and
is dead during the last. Usage: kv_transfer.py PORT
"""

import multiprocessing
import os
import signal
import sys
import time

import numpy as np
from scenarios.tools import library, noise, until
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll
from sglang.srt.disaggregation.nixl import conn
from sglang.srt.disaggregation.utils import DisaggregationMode
from sglang.srt.runtime_context import get_context, get_parallel

PORT = int(sys.argv[1])
BOOTSTRAP = f"127.0.0.1:{PORT}"
KV_SHAPE = (REGIONS, SLOTS, ITEM) = (16, 1024, 2048)
AUX_SHAPE = (16, 64)
PAGES = 256
# A room is SGLang's name for a request.
PAUSED_ROOM, DEAD_ROOM = 5, 6
PATIENCE = 120


def pools(seed):
    return [noise(np.prod(shape), seed).reshape(shape) for shape in (KV_SHAPE, AUX_SHAPE)]


def pages(seed):
    return np.random.default_rng(seed).permutation(SLOTS)[:PAGES].astype(np.int32)


def start_manager(mode, server_args, kv, aux, kind=conn.NixlKVManager):
    args = KVArgs()
    vars(args).update(
        kv_data_ptrs=[region.ctypes.data for region in kv],
        kv_data_lens=[SLOTS * ITEM] * REGIONS,
        kv_item_lens=[ITEM] * REGIONS,
        kv_data_mem_kinds=["DRAM"] * REGIONS,
        kv_cache_dtype_str="bf16",
        kv_head_num=8,
        total_kv_head_num=8,
        page_size=1,
        aux_data_ptrs=[aux.ctypes.data],
        aux_data_lens=[aux.size],
        aux_item_lens=[aux.shape[1]],
        ib_device="lo",  # becomes `device_list`
        prefill_end_layer=None,
        mla_compression_ratios=None,
    )
    for name in ("engine_rank", "gpu_id", "system_dp_rank", "pp_rank", "prefill_start_layer"):
        setattr(args, name, 0)
    for name in KVArgs.__annotations__:
        if name.startswith("state_") or name == "kv_layer_ids":
            setattr(args, name, [])
    return kind(args, mode, server_args)


def outcome(side, wanted=KVPoll.Success):
    assert until(lambda: side.poll() in (wanted, KVPoll.Failed), PATIENCE)
    return side.poll()


def decode(server_args, report):
    (kv, aux), (want_kv, want_aux), (sent_kv, sent_aux) = pools(2), pools(2), pools(1)
    manager = start_manager(DisaggregationMode.DECODE, server_args, kv, aux)
    while not manager.try_ensure_parallel_info(BOOTSTRAP):
        time.sleep(0.2)
    for room in range(DEAD_ROOM + 1):
        receiver = conn.NixlKVReceiver(manager, BOOTSTRAP, room)
        receiver.init(0)
        receiver.send_metadata(pages(100 + room), room)
        state = outcome(receiver)
        want_kv[:, pages(100 + room)] = sent_kv[:, pages(room)]
        want_aux[room] = sent_aux[room]
        report.send((state, np.array_equal(kv, want_kv), np.array_equal(aux, want_aux)))


def prefill(server_args, decoder, report):
    server = conn.NixlKVBootstrapServer("127.0.0.1", PORT)  # noqa: F841
    kv, aux = pools(1)
    manager = start_manager(DisaggregationMode.PREFILL, server_args, kv, aux)
    for room in range(DEAD_ROOM + 1):
        sender = conn.NixlKVSender(manager, BOOTSTRAP, room)
        assert outcome(sender, KVPoll.WaitingForInput) == KVPoll.WaitingForInput
        if room == PAUSED_ROOM:
            os.kill(decoder.pid, signal.SIGSTOP)
        if room == DEAD_ROOM:
            decoder.kill()
            decoder.join()
        sender.init(PAGES, room)
        sender.send(pages(room))
        if room == PAUSED_ROOM:
            time.sleep(2)
            os.kill(decoder.pid, signal.SIGCONT)
        if room == DEAD_ROOM:
            assert outcome(sender) == KVPoll.Failed
        else:
            assert outcome(sender) == KVPoll.Success
            assert report.poll(PATIENCE)
            assert report.recv() == (KVPoll.Success, True, True)


def configure():
    server_args = (
        get_context()
        .override_server_args(
            device="cpu",
            host="127.0.0.1",
            disaggregation_bootstrap_port=PORT,
            load_balance_method="round_robin",
        )
        .install()
    )
    ranks = ("attn_tp_rank", "attn_cp_rank", "attn_dp_rank", "attn_dcp_rank", "pp_rank", "tp_rank")
    get_parallel().override_permanently(**dict.fromkeys(ranks, 0), pp_group=None)
    return server_args


def main():
    server_args = configure()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    decoder = context.Process(target=decode, args=(server_args, theirs), daemon=True)
    decoder.start()
    prefill(server_args, decoder, ours)
    print("verified on", library(), flush=True)
    os._exit(0)  # SGLang's threads never end


if __name__ == "__main__":
    main()
