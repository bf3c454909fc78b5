"""The entry point that vLLM calls in each of its processes. It imports nothing until it is used."""


def register() -> None:
    try:
        from vllm.distributed.weight_transfer import WeightTransferEngineFactory
    except ImportError:  # a vLLM from before weight transfer
        return
    WeightTransferEngineFactory.register_engine("farcopy", "farcopy._vllm", "Engine")
