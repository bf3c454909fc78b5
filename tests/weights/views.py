"""Random boxes of a tensor, and random ways for memory to hold them."""

import numpy as np

TYPES = [np.uint8, np.float16, np.int32, np.float64, np.complex128]


def random_tensor(rng, most_bytes):
    """No byte of it is zero. It has up to five dimensions, and now and then no item."""
    kind = np.dtype(TYPES[rng.integers(len(TYPES))])
    dimensions = rng.integers(6)
    items = np.exp(rng.uniform(0, np.log(most_bytes // kind.itemsize)))
    shape = [max(int(items**share), 1) for share in rng.dirichlet(np.ones(dimensions))]
    if dimensions and rng.random() < 0.05:
        shape[rng.integers(dimensions)] = 0
    raw = rng.integers(1, 256, int(np.prod(shape)) * kind.itemsize, dtype=np.uint8)
    return raw.view(kind).reshape(shape)


def random_view(rng, shape, kind):
    """Gives a zeroed view, and the array around it: padded, permuted, stepped and reversed."""
    order = rng.permutation(len(shape)) if rng.random() < 0.4 else np.arange(len(shape))
    extents, slices = [], []
    for extent in (shape[axis] for axis in order):
        step = rng.choice([1, 1, 1, 1, 1, 1, -1, 2, -2])
        before, after = rng.integers(3, size=2) * (rng.random() < 0.5)
        extents.append(before + extent * abs(step) + after)
        slices.append((slice(before, before + extent * abs(step)), slice(None, None, step)))
    base = np.zeros(extents, kind)
    view = base[(*(cut for cut, _ in slices), ...)][(*(step for _, step in slices), ...)]
    return view.transpose(np.argsort(order)), base


def random_box(rng, shape):
    """As an index, which gives an array even for no dimensions."""
    ends = [sorted(rng.integers(n + 1, size=2)) if rng.random() < 0.5 else (0, n) for n in shape]
    return (*(slice(int(start), int(end)) for start, end in ends), ...)


def random_partition(rng, box, depth=3):
    """Uneven boxes that cover `box` once. Some may be empty."""
    if not depth or len(box) == 1 or rng.random() < 0.2:
        return [box]
    axis = rng.integers(len(box) - 1)
    cut = int(rng.integers(box[axis].start, box[axis].stop + 1))
    halves = slice(box[axis].start, cut), slice(cut, box[axis].stop)
    return [
        part
        for half in halves
        for part in random_partition(rng, (*box[:axis], half, *box[axis + 1 :]), depth - 1)
    ]


def whole(shape):
    return (*(slice(0, extent) for extent in shape), ...)


def offset_of(box):
    return [each.start for each in box[:-1]]


def holds_exactly(view, base, expected):
    """Whether the view has these bytes, and the rest of the array around it is still zero."""
    nonzero = np.count_nonzero(base.reshape(-1).view(np.uint8))
    return view.tobytes() == expected.tobytes() and nonzero == expected.nbytes
