"""Loads a safetensors checkpoint into host or GPU tensors with one transfer.

Each tensor is one block of the file. They are then compared, byte for byte, with what the
safetensors library loads.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import farcopy
import torch
from safetensors.torch import load_file

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
}


def allocate(path: Path, device: str) -> tuple[dict[str, torch.Tensor], list[tuple[int, int]]]:
    """Makes the empty tensors that the header describes, and gives each one's range of the file."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > path.stat().st_size:
            raise ValueError(f"{path} is not a safetensors file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors, ranges = {}, []
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = torch.empty(entry["shape"], dtype=DTYPES[entry["dtype"]], device=device)
        ranges.append((8 + length + begin, end - begin))
    return tensors, ranges


def load(path: Path, device: str, *, direct: bool) -> dict[str, torch.Tensor]:
    tensors, ranges = allocate(path, device)
    with farcopy.Agent() as agent:
        file = agent.open_file(path, read_only=True, direct=direct)
        local, remote = [], []
        for tensor, (offset, length) in zip(tensors.values(), ranges, strict=True):
            if tensor.nbytes or length:
                local.append(agent.register(tensor.data_ptr(), tensor.nbytes, owner=tensor))
                remote.append((offset, length, file.file))

        began = time.perf_counter()
        transfer = agent.create_transfer(
            farcopy.Operation.READ, local, None, remote, remote_kind=farcopy.Kind.FILE
        )
        transfer.post().wait()
        seconds = time.perf_counter() - began
        info = transfer.describe()
    print(f"Read {info.bytes / 1e6:.1f} MB in {seconds:.3f} s over {info.path} ({info.reason}).")
    return tensors


def is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    """Compares bytes, since a NaN does not equal itself."""
    if one.dtype != other.dtype or one.shape != other.shape:
        return False
    return torch.equal(one.reshape(-1).view(torch.uint8), other.reshape(-1).view(torch.uint8))


def find(checkpoint: str) -> Path:
    if Path(checkpoint).exists() or checkpoint.endswith(".safetensors"):
        return Path(checkpoint)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(checkpoint, "model.safetensors"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "checkpoint",
        nargs="?",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a .safetensors file, or a model on Hugging Face (default: %(default)s)",
    )
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    parser.add_argument("--cached", action="store_true", help="use the page cache, not O_DIRECT")
    arguments = parser.parse_args()

    try:
        path = find(arguments.checkpoint)
        ours = load(path, arguments.device, direct=not arguments.cached)
    except (farcopy.Error, OSError, ValueError) as error:
        print(f"cannot load {arguments.checkpoint}: {error}", file=sys.stderr)
        return 1
    theirs = load_file(path, device=arguments.device)
    wrong = [name for name in theirs if name not in ours or not is_same(ours[name], theirs[name])]
    if wrong:
        print(f"These tensors differ: {', '.join(wrong)}", file=sys.stderr)
        return 1
    print(f"All {len(theirs)} tensors equal those that safetensors loads.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
