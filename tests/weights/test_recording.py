"""An engine's loader, run on what was recorded and pulled, gives what it gives on whole tensors."""

import pytest
from farcopy.weights import list_tensors

pytestmark = pytest.mark.slow

ROWS, COLUMNS = 12, 10
ITEM = 4
WHOLE = ROWS * COLUMNS * ITEM


def fuse(p, w, v):
    p[:6].copy_(w.narrow(0, 6, 6))
    p.narrow(0, 6, 6).copy_(v.chunk(2)[0])


def pad(p, w, _):
    p.zero_()
    p[:4].copy_(w[8:])


def transform(p, w, _):
    p.copy_(w)
    p.copy_(-p.exp())


def overwrite(p, w, v):
    p.copy_(w)
    p.copy_(v)


def assign(p, w, _):
    p[3] = w[5]


def through_a_temporary(p, w, _):
    temporary = p.new_zeros(p.shape)
    temporary[:2].copy_(w[2:4])
    p.copy_(temporary)


# A loader gets a parameter and two tensors of its shape. Then come the bytes that must be pulled,
# and how many of them go straight into the parameter.
LOADERS = {
    "whole": (lambda p, w, _: p.data.copy_(w), WHOLE, WHOLE),
    "columns": (lambda p, w, _: p[:, :5].copy_(w[:, 5:]), WHOLE // 2, WHOLE // 2),
    "one row": (lambda p, w, _: p[:1].copy_(w[3].unsqueeze(0)), COLUMNS * ITEM, COLUMNS * ITEM),
    "fused": (fuse, WHOLE, WHOLE),
    "transposed": (lambda p, w, _: p[:4, :3].copy_(w.T[2:6, 1:4]), 12 * ITEM, 12 * ITEM),
    "split heads": (lambda p, w, _: p[:6].copy_(w.view(2, 6, -1)[1]), WHOLE // 2, WHOLE // 2),
    "interleaved": (lambda p, w, _: p[:6].copy_(w[::2]), WHOLE - COLUMNS * ITEM, 0),
    "flattened": (lambda p, w, _: p[0].copy_(w.view(-1)[15:25]), 2 * COLUMNS * ITEM, 0),
    "cast": (lambda p, w, _: p[:6].copy_(w[6:].half()), WHOLE // 2, 0),
    "moved": (lambda p, w, _: p[:6].copy_(w[6:].to("cpu")), WHOLE // 2, 0),
    "computed": (lambda p, w, v: p[:2].copy_(w[:2] * v[10:] + 1), 4 * COLUMNS * ITEM, 0),
    "scalar": (lambda p, w, _: p.fill_(w[2, 3].item()), ITEM, 0),
    "empty": (lambda p, w, _: p[:0].copy_(w[4:4]), 0, 0),
    "padded": (pad, 4 * COLUMNS * ITEM, 0),
    "transformed": (transform, WHOLE, 0),
    "overwritten": (overwrite, 2 * WHOLE, 0),
    "assigned": (assign, COLUMNS * ITEM, 0),
    "through a temporary": (through_a_temporary, 2 * COLUMNS * ITEM, 0),
}


@pytest.mark.parametrize("case", LOADERS)
def test_a_loader_gets_just_what_it_reads(job, case):
    import torch
    from farcopy._recording import Recording

    loader, needed, in_place = LOADERS[case]
    published = {name: torch.empty(ROWS, COLUMNS) for name in "wv"}
    publisher = job.publisher(published)
    publisher.publish(0)
    parameter, expected = torch.full((2, ROWS, COLUMNS), 7.0)
    parameter = parameter.clone()

    def load(weights):
        weights = dict(weights)
        loader(parameter, weights["w"], weights["v"])

    recording = Recording(load, list_tensors(job.address), [parameter])
    assert (parameter == 7).all()
    subscriber = job.subscriber(recording.shards)
    for version in (1, 2):
        publisher.retract()
        for tensor in published.values():
            tensor.normal_()
        publisher.publish(version)
        subscriber.pull(version - 1)
        load(recording.pulled())
        loader(expected, *published.values())
        assert torch.equal(parameter, expected)
    assert (subscriber.describe().bytes, recording.bytes_in_place) == (needed, in_place)
