"""Reads and writes tensors through Dynamo's nixl_connect."""

import asyncio

import torch
from dynamo import nixl_connect as connect
from scenarios.tools import library


async def read(owner, other, source, copy):
    with await owner.create_readable(connect.Descriptor(source)) as offer:
        with await other.begin_read(offer.metadata(), connect.Descriptor(copy)) as operation:
            await operation.wait_for_completion()
        await offer.wait_for_completion()


async def write(owner, other, source, copy):
    with await owner.create_writable(connect.Descriptor(copy)) as offer:
        with await other.begin_write(connect.Descriptor(source), offer.metadata()) as operation:
            await operation.wait_for_completion()
        await offer.wait_for_completion()


async def main():
    owner, other = connect.Connector(), connect.Connector()
    for move in (read, write, read, write):
        source, copy = torch.randn(577, 1024), torch.zeros(577, 1024)
        await asyncio.wait_for(move(owner, other, source, copy), 60)
        assert torch.equal(source, copy)
    print("verified on", library())


asyncio.run(main())
