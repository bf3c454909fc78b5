"""PyTorch tensors in host memory."""

import torch
from nixl import nixl_agent

from .tools import finish


def see_tensors(see):
    near, far = nixl_agent("near"), nixl_agent("far")
    grid = torch.arange(12, dtype=torch.float32).reshape(3, 4)
    inputs = {
        "one": grid,
        "view": grid[1:],
        "list": [grid, grid[2]],
        "tuple": (grid, grid[2]),
        "transposed": grid.T,
        "transposed in a list": [grid, grid.T],
        "mixed devices": [grid, torch.empty(1, device="meta")],
    }

    def offsets(descs):
        rows = [descs[i] for i in range(descs.descCount())] if descs is not None else []
        return type(descs), [(descs.getType(), row[0] - grid.data_ptr(), *row[1:]) for row in rows]

    for label, given in inputs.items():
        see(f"transfer {label}", lambda: offsets(near.get_xfer_descs(given)))
        see(f"register {label}", lambda: offsets(near.get_reg_descs(given)))
    see("transfer scalar", lambda: near.get_xfer_descs(grid[1, 1]).descCount())
    see("register scalar", lambda: near.get_reg_descs(grid[1, 1]).descCount())
    see("type is ignored", lambda: offsets(near.get_xfer_descs(grid, "VRAM")))
    source = [torch.randn(100, 33).bfloat16(), torch.randn(7, requires_grad=True)]
    copies = [torch.zeros_like(tensor) for tensor in source]
    remote, local = far.register_memory(source).trim(), near.register_memory(copies).trim()
    near.add_remote_agent(far.get_agent_metadata())
    see("read", lambda: finish(near, near.initialize_xfer("READ", local, remote, "far")))
    see("equal", lambda: list(map(torch.equal, source, copies)))
    see("prepare", lambda: near.prep_xfer_dlist("", copies))
    see("no elements", lambda: near.deregister_memory(near.register_memory(torch.empty(0))))
