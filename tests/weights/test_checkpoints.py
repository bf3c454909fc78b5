"""Safetensors files as a source. They are written here from the format's description, and the slow
tests read what the safetensors library writes."""

import json
import os
from pathlib import Path

import farcopy
import numpy as np
import pytest
import views
from farcopy.weights import Shard, Subscriber, TensorInfo, list_tensors
from others import pattern

CODES = {"uint8": "U8", "float16": "F16", "int32": "I32", "float64": "F64"}


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write(path, tensors):
    header, data = {"__metadata__": {"format": "np"}}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": CODES[tensor.dtype.name], "shape": tensor.shape}
        header[name]["data_offsets"] = offsets
        data += tensor.tobytes()
    return write_raw(path, header, data)


def write_index(folder, weight_map):
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"metadata": {"total_size": 1.5e3}, "weight_map": weight_map}))
    return path


@pytest.mark.parametrize("naming", ["folder", "folder with an index", "index"])
def test_any_slicing_is_read_from_sharded_files(tmp_path, naming):
    rng = np.random.default_rng(len(naming))
    tensors = {f'é"\\\n😀{i}': views.random_tensor(rng, 1 << 19) for i in range(60)}
    tensors = {name: each for name, each in tensors.items() if each.dtype.name in CODES}
    files = {name: f"model-{rng.integers(3)}.safetensors" for name in tensors}
    for file in set(files.values()):
        write(tmp_path / file, {name: tensors[name] for name in tensors if files[name] == file})
    source = tmp_path
    if naming != "folder":
        write(tmp_path / "consolidated.safetensors", tensors)  # which the index leaves out
        index = write_index(tmp_path, files)
        source = str(index) if naming == "index" else source

    wanted, checks = {}, []
    for name, tensor in tensors.items():
        box = views.random_box(rng, tensor.shape)
        view, base = views.random_view(rng, tensor[box].shape, tensor.dtype)
        wanted[name] = Shard(view, tensor.shape, views.offset_of(box))
        checks.append((view, base, tensor[box]))
    with Subscriber(source, wanted) as subscriber:
        assert subscriber.pull() == 0
        assert subscriber.describe().bytes_from_origin == sum(x.nbytes for *_, x in checks)
    assert all(views.holds_exactly(*check) for check in checks)
    assert list_tensors(source) == {
        name: TensorInfo(each.dtype.name, each.shape) for name, each in tensors.items()
    }


def test_only_what_is_needed_is_read(tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    weights = pattern(16 << 20).reshape(1024, -1)
    path = write(tmp_path / "w.safetensors", {"w": weights})
    columns = np.zeros((1024, 1024), np.uint8)
    shard = Shard(columns, weights.shape, (0, 4096))
    # The kernel does not count what io_uring reads.
    with Subscriber(path, {"w": shard}, file_engine="threads") as subscriber:
        before = bytes_read()
        subscriber.pull()
        assert columns.nbytes <= bytes_read() - before < 1.1 * columns.nbytes
    assert (columns == weights[:, 4096:5120]).all()


def test_a_replica_starts_from_a_checkpoint_and_goes_on_with_the_trainer(job, tmp_path):
    path = write(tmp_path / "w.safetensors", {"w": pattern(1000, 1)})
    job.publish({"w": pattern(1000, 2)})
    subscriber = job.subscriber({"w": (weights := np.zeros(1000, np.uint8))}, relay=True)
    for _ in range(2):
        subscriber.load(path)
        assert subscriber.version is None and (weights == pattern(1000, 1)).all()
        job.subscriber({"w": (others := np.zeros(1000, np.uint8))}, relay=False).pull()
        assert subscriber.pull() == 1
        assert (weights == pattern(1000, 2)).all() and (others == weights).all()


def entry(**changes):
    return {"w": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | changes}


GOOD = json.dumps(entry()).encode()
MALFORMED = {
    "empty": b"",
    "no object": b"[]",
    "unfinished": GOOD[:-1],
    "text after it": GOOD + b"x",
    "trailing comma": GOOD[:-1] + b",}",
    "name twice": GOOD[:-1] + b"," + GOOD[1:],
    "field twice": GOOD.replace(b'"shape"', b'"shape": [2], "shape"'),
    "zero in a name": GOOD.replace(b'"w"', rb'"w\u0000x"'),
    "lone surrogate": GOOD.replace(b'"w"', rb'"\ud800"'),
    "deep nesting": b'{"__metadata__":' + b"[" * 1_000_000,
    "no type": {"w": {"shape": [4], "data_offsets": [0, 4]}},
    "past the end": entry(data_offsets=[1, 5]),
    "backwards": entry(data_offsets=[4, 0]),
    "three offsets": entry(data_offsets=[0, 4, 4]),
    "wrong size": entry(dtype="I32"),
    "negative": entry(shape=[-4]),
    "fraction": entry(shape=[4.0]),
    "wraps around": entry(shape=[(1 << 62) + 1, 4]),
    "over 64 bits": entry(shape=[(1 << 64) + 4]),
    "too many dimensions": entry(shape=[4] + [1] * 64),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_a_malformed_header_is_refused(tmp_path, case):
    path = write_raw(tmp_path / "w.safetensors", MALFORMED[case], b"data")
    with Subscriber(path, {"w": (weights := bytearray(4))}) as subscriber:
        with pytest.raises(farcopy.MetadataError) as raised:
            subscriber.pull()
        assert raised.value.changed is False and weights == bytes(4)
        write_raw(path, b" " + GOOD + b"   ", b"data")
        subscriber.pull()
        assert weights == b"data"


def test_a_header_has_a_limit(tmp_path):
    path = tmp_path / "w.safetensors"
    path.write_bytes((100_000_001).to_bytes(8, "little"))
    with pytest.raises(farcopy.MetadataError, match="cut short"):
        list_tensors(path)
    os.truncate(path, 1 << 30)
    with pytest.raises(farcopy.LimitError, match="100000000"):
        list_tensors(path)


def test_all_headers_together_have_a_limit(tmp_path):
    empty = json.dumps(entry(shape=[0] * 64, data_offsets=[0, 0])["w"], separators=",:")
    for file in "ab":
        entries = ",".join(f'"{file}{i}":{empty}' for i in range(70_000))
        write_raw(tmp_path / f"{file}.safetensors", f"{{{entries}}}".encode())
    with pytest.raises(farcopy.LimitError, match=r"b.safetensors.*over 268435456 bytes"):
        list_tensors(tmp_path)
    with pytest.raises(farcopy.TimedOutError, match="0 of 2 headers"):
        list_tensors(tmp_path, timeout=0)


def test_a_tensor_of_an_unknown_type_spoils_no_other(tmp_path):
    header = entry() | {"q": {"dtype": "F4", "shape": [2, 2], "data_offsets": [4, 6]}}
    path = write_raw(tmp_path / "w.safetensors", header, b"data44")
    Subscriber(path, {"w": (weights := bytearray(4))}).pull()
    assert weights == b"data"
    with pytest.raises(farcopy.MismatchError, match=r"'q'.* F4"):
        Subscriber(path, {"q": bytearray(2)}).pull()


def test_what_is_no_checkpoint_is_refused(tmp_path):
    def refuse(source, error, text):
        with pytest.raises(error, match=text):
            Subscriber(source, {"v": bytearray(4)}).pull()

    refuse(tmp_path, farcopy.NotFoundError, r"no \*.safetensors")
    refuse(tmp_path / "absent", farcopy.NotFoundError, "absent")
    os.mkfifo(tmp_path / "fifo")
    refuse(tmp_path / "fifo", farcopy.InvalidError, "regular file")
    outside = write_raw(tmp_path / "w.safetensors", GOOD, b"data")
    refuse(tmp_path, farcopy.NotFoundError, "no tensor 'v'")
    (inner := tmp_path / "inner").mkdir()
    for name in ("../w.safetensors", str(outside), "a/../../w.safetensors"):
        refuse(write_index(inner, {"w": name}), farcopy.MetadataError, "outside its folder")
    twice = write_index(tmp_path, {"v": "w.safetensors", "w": "./w.safetensors"})
    refuse(twice, farcopy.MetadataError, "the same file")
    refuse(write_index(inner, {}), farcopy.MetadataError, "weight_map")
    refuse(write_index(inner, {"w": "lost.safetensors"}), farcopy.NotFoundError, "lost")
