"""Disaggregated inference: one process prefills a prompt, and another decodes.

The decoder is told only which pages hold the prompt's KV cache, and pulls them with farcopy. At the
end its tokens are compared with those of a single process. `make demo-model` runs this.
"""

import argparse
import inspect
import math
import multiprocessing
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import farcopy
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.utils import logging

PAGE_TOKENS = 16
PAGES = 128
PROMPT = (
    "The lighthouse stood on a rock two miles from the harbour. Every evening the keeper climbed "
    "its ninety steps, trimmed the lamp, and wrote the weather in a book that nobody else had ever "
    "read. One night in November a small boat came out of the fog, and the woman who rowed it "
    "called up to him and said"
)


@dataclass
class Handoff:
    """What goes over the control channel: a few hundred bytes, and not the prompt."""

    metadata: bytes
    pool_address: int
    pages: list[int]
    prompt_tokens: int
    first_token: int


class PagedCache:
    """A pool of pages, as inference servers keep. A block is one page of one layer's K or V."""

    def __init__(self, agent: farcopy.Agent, model: Any) -> None:
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        self.planes = 2 * config.num_hidden_layers
        shape = (self.planes, PAGES, PAGE_TOKENS, heads, width)
        if model.device.type == "cuda":
            self.pool = torch.zeros(shape, dtype=model.dtype, device=model.device)
        else:  # a peer can map this memory, which is the fastest path on one host
            memory = farcopy.allocate(math.prod(shape) * model.dtype.itemsize)
            self.pool = torch.frombuffer(memory, dtype=model.dtype).view(shape)
        self.region = agent.register(self.pool, remote_write=False)

    def runs(self, address: int) -> list[tuple[int, ...]]:
        """Every block of such a pool at `address`, as (address, length, file, stride, count)."""
        block = self.pool[0, 0].nbytes
        return [(address, block, 0, block, self.planes * PAGES)]

    def blocks(self, pages: list[int]) -> torch.Tensor:
        """The indices of these pages' blocks."""
        return (torch.arange(self.planes)[:, None] * PAGES + torch.tensor(pages)).flatten()

    def take_pages(self, tokens: int) -> list[int]:
        """Scattered ones, as in a server that has run for a while."""
        needed = math.ceil(tokens / PAGE_TOKENS)
        if needed > PAGES:
            sys.exit(f"the prompt has {tokens} tokens, and the pool holds {PAGES * PAGE_TOKENS}")
        return torch.randperm(PAGES)[:needed].tolist()

    def store(self, cache: Any, pages: list[int]) -> None:
        planes = torch.cat([part for layer in cache.layers for part in (layer.keys, layer.values)])
        for page, tokens in zip(pages, planes.transpose(1, 2).split(PAGE_TOKENS, dim=1)):
            self.pool[:, page, : tokens.shape[1]] = tokens

    def load(self, pages: list[int], tokens: int) -> Any:
        planes = self.pool[:, pages].flatten(1, 2)[:, :tokens].transpose(1, 2)
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(planes.split(2)):
            cache.update(keys[None], values[None], layer)
        return cache


def load_model(arguments: argparse.Namespace) -> tuple[Any, Any]:
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device).eval()
    return model, AutoTokenizer.from_pretrained(arguments.model)


def next_token(model: Any, tokens: torch.Tensor, past: Any) -> int:
    """Runs the model on `tokens`, which extends `past`."""
    # Versions of Transformers differ in the name.
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return int(model(tokens, **{name: past}).logits[0, -1].argmax())


def prefill(arguments: argparse.Namespace, decoder: Connection) -> None:
    model, tokenizer = load_model(arguments)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(model.device)
    with farcopy.Agent("prefill") as agent:
        cache = PagedCache(agent, model)
        pages = cache.take_pages(prompt.shape[1])
        past = DynamicCache()
        first_token = next_token(model, prompt, past)
        cache.store(past, pages)
        metadata = agent.metadata()  # on a GPU, this waits until the pages are written
        address = cache.region.address
        decoder.send(Handoff(metadata, address, pages, prompt.shape[1], first_token))

        # farcopy's own threads serve the decoder. Its notification says that the pages are free.
        if not agent.queue().wait(timeout=600):
            sys.exit("the decoder never pulled the cache")


def pull(agent: farcopy.Agent, cache: PagedCache, handoff: Handoff) -> Any:
    # Once for each peer:
    peer = agent.add_peer(handoff.metadata)
    ours = agent.create_list(cache.runs(cache.region.address))
    theirs = agent.create_list(cache.runs(handoff.pool_address), peer)

    # For each request:
    pages = cache.take_pages(handoff.prompt_tokens)
    here, there = cache.blocks(pages), cache.blocks(handoff.pages)
    began = time.perf_counter()
    transfer = agent.make_transfer(farcopy.READ, ours, here, theirs, there, notification=b"pulled")
    transfer.post().wait()
    took = time.perf_counter() - began

    info = transfer.describe()
    print(
        f"Pulled the cache of {handoff.prompt_tokens} tokens over {info.path}: {info.blocks} "
        f"blocks, {info.bytes / 1e6:.1f} MB, {took * 1e3:.1f} ms with connecting."
    )
    return cache.load(pages, handoff.prompt_tokens)


def decode(model: Any, past: Any, first_token: int, count: int) -> list[int]:
    tokens = [first_token]
    while len(tokens) < count and tokens[-1] != model.config.eos_token_id:
        last = torch.tensor([tokens[-1:]], device=model.device)
        tokens.append(next_token(model, last, past))
    return tokens


def generate_alone(model: Any, tokenizer: Any, arguments: argparse.Namespace) -> list[int]:
    prompt = tokenizer(arguments.prompt, return_tensors="pt").to(model.device)
    output = model.generate(**prompt, do_sample=False, max_new_tokens=arguments.tokens)
    return output[0, prompt.input_ids.shape[1] :].tolist()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    arguments = parser.parse_args()
    if not arguments.prompt or arguments.tokens < 1:
        parser.error("the prompt must not be empty, and --tokens must be 1 or more")

    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    prefiller = context.Process(target=prefill, args=(arguments, sender), daemon=True)
    prefiller.start()
    sender.close()

    model, tokenizer = load_model(arguments)
    with farcopy.Agent("decode") as agent:
        cache = PagedCache(agent, model)
        try:
            handoff = receiver.recv()
        except EOFError:
            sys.exit("the prefill process failed")
        past = pull(agent, cache, handoff)
    prefiller.join()

    tokens = decode(model, past, handoff.first_token, arguments.tokens)
    print(f"\n{arguments.prompt}[{tokenizer.decode(tokens)}]\n")
    expected = generate_alone(model, tokenizer, arguments)
    if tokens != expected:
        print(f"WRONG: a single process gives [{tokenizer.decode(expected)}]")
        return 1
    print(f"All {len(tokens)} tokens equal those of a single process.")
    return prefiller.exitcode or 0


if __name__ == "__main__":
    sys.exit(main())
