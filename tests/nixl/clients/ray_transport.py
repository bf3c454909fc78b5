"""Passes tensors between Ray actors with the NIXL transport, and then kills a source."""

import contextlib
import os
import signal
import sys
import threading

import farcopy
import ray
import torch
from ray.experimental import register_nixl_memory
from scenarios.tools import PATIENCE, until

LARGE = 512 << 20


def tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(1,), (3, 5), (257, 1025), (0, 4)]
    return [torch.randn(shape, generator=generator) for shape in shapes]


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Worker:
    def identify(self):
        from scenarios.tools import library

        return os.getpid(), library()

    @ray.method(tensor_transport="nixl")
    def produce(self, seed):
        return tensors(seed)

    def check(self, received, seed):
        return len(received) == 4 and all(map(torch.equal, received, tensors(seed)))

    def put_views(self):
        self.weights = torch.arange(4096.0).reshape(64, 64)
        register_nixl_memory(self.weights)
        return [ray.put([self.weights[i] for i in (9, 2)], _tensor_transport="nixl")]

    def get_views(self, references):
        return [int(row[0]) for row in ray.get(references[0])]

    @ray.method(tensor_transport="nixl")
    def produce_large(self):
        return torch.ones(LARGE, dtype=torch.uint8)

    def least(self, tensor):
        return int(tensor.min())

    def kill_once_bytes_flow(self, pid):
        """Watches this actor's transfers from a thread, and kills their source in the middle."""
        from ray.experimental.rdt.util import get_tensor_transport_manager

        requests = get_tensor_transport_manager("NIXL").get_nixl_agent().agent._requests

        def flowing():
            with contextlib.suppress(farcopy.ClosedError):
                infos = [request.transfer.describe() for request in list(requests.values())]
                return any(info.bytes == LARGE and info.bytes_done for info in infos)

        def watch():
            if until(flowing, 2 * PATIENCE):
                os.kill(pid, signal.SIGKILL)

        threading.Thread(target=watch, daemon=True).start()


def fails_when_killed(source, sink):
    """False if the transfer outran the signal."""
    pid, _ = ray.get(source.identify.remote())
    ray.get(sink.kill_once_bytes_flow.remote(pid))
    try:
        least = ray.get(sink.least.remote(source.produce_large.remote()), timeout=2 * PATIENCE)
    except ray.exceptions.GetTimeoutError:
        raise
    except ray.exceptions.RayError as error:
        print("the caller got:", error)
        return True
    assert least == 1
    return False


def main():
    ray.init(
        num_cpus=1,
        include_dashboard=False,
        object_store_memory=100 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=sys.argv[1],
    )
    source, sink = Worker.remote(), Worker.remote()
    (_, first), (_, second) = ray.get([source.identify.remote(), sink.identify.remote()])
    assert first == second
    for seed in range(10):
        sender, receiver = (source, sink) if seed % 3 else (sink, source)
        assert ray.get(receiver.check.remote(sender.produce.remote(seed), seed), timeout=60)
    assert all(map(torch.equal, ray.get(source.produce.remote(11), timeout=60), tensors(11)))
    assert ray.get(sink.get_views.remote(source.put_views.remote()), timeout=60) == [576, 128]
    assert fails_when_killed(source, sink) or any(
        fails_when_killed(Worker.remote(), sink) for _ in range(3)
    )
    assert ray.get(sink.check.remote(tensors(12), 12), timeout=60)
    ray.shutdown()
    print("verified on", first)


main()
