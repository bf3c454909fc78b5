"""Scripts that run alike on NVIDIA's wheel and on farcopy. Each `see_` function is one scenario."""

MODULES = ["settings", "surface", "descriptors", "transfers", "peers", "files", "raw", "tensors"]
