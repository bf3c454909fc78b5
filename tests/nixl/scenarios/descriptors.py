"""Descriptor lists, and what they are made from."""

import copy
import pickle

import numpy as np
from nixl import (
    DRAM_SEG,
    FILE_SEG,
    VRAM_SEG,
    nixl_agent,
    nixl_agent_config,
    nixlRegDList,
    nixlRemoteDList,
    nixlXferDList,
)

ROWS = [(300, 8, 0), (100, 16, 1)]
TEXT_ROWS = [(300, 8, 0, "b"), (100, 16, 1, b"a")]
ARRAY = np.array(ROWS, np.uint64)
INPUTS = {
    "triples": ROWS,
    "quadruples": TEXT_ROWS,
    "one tuple": ROWS[0],
    "tuple of triples": tuple(ROWS),
    "lists": [list(row) for row in ROWS],
    "pairs": [(1, 2)],
    "ragged": [(1, 2, 3), (1, 2, 3, "")],
    "ragged the other way": [(1, 2, 3, ""), (1, 2, 3)],
    "numpy integers": [tuple(ARRAY[0])],
    "negative device": [(1, 2, -1)],
    "negative device with text": [(1, 2, -1, "")],
    "huge": [(2**64, 2, 0)],
    "largest": [(2**64 - 1, 2, 0)],
    "float": [(1.5, 2, 0)],
    "digits": [("1", 2, 0)],
    "number for text": [(1, 2, 0, 5)],
    "empty": [],
    "uint64": ARRAY,
    "int64": ARRAY.astype(np.int64),
    "int32": ARRAY.astype(np.int32),
    "float64": ARRAY.astype(np.float64),
    "column-major": np.asfortranarray(ARRAY),
    "no rows": ARRAY[:0],
    "two columns": ARRAY[:, :2].copy(),
    "five columns": np.ones((2, 5), np.uint64),
    "flat": ARRAY[0],
    "none": None,
    "text": "memory",
    "transfer list": nixlXferDList(VRAM_SEG, ROWS),
    "registration list": nixlRegDList(VRAM_SEG, TEXT_ROWS),
}


def bare_agent():
    return nixl_agent("a", nixl_agent_config(backends=[]))


def see_inputs(see):
    agent = bare_agent()
    for label, given in INPUTS.items():
        see(f"transfer {label}", lambda: agent.get_xfer_descs(given, "DRAM"))
        see(f"register {label}", lambda: agent.get_reg_descs(given, "DRAM"))
    for kind in ("DRAM", "VRAM", "FILE", "BLOCK", "OBJ", "cpu", "cuda", "dram", None, DRAM_SEG):
        see(f"as {getattr(kind, 'name', kind)}", lambda: agent.get_xfer_descs(ROWS, kind))
    see("untyped array", lambda: agent.get_xfer_descs(ARRAY))
    see("untyped registration", lambda: agent.get_reg_descs(TEXT_ROWS))
    see("remote", lambda: agent.get_remote_descs([(1, 2, 0, "b")], "VRAM"))
    see("remote triples", lambda: agent.get_remote_descs(ROWS, "VRAM"))
    see("remote untyped", lambda: agent.get_remote_descs([(1, 2, 0, "b")]))
    see("remote list", lambda: agent.get_remote_descs(nixlRemoteDList(DRAM_SEG, 1)))
    see("remote array", lambda: agent.get_remote_descs(ARRAY, "VRAM"))
    array = ARRAY.copy()
    descs = agent.get_xfer_descs(array, "DRAM")
    array[:] = 0
    see("array is copied", lambda: descs)


def exercise(see, kind, rows):
    descs = kind(DRAM_SEG, rows)
    see("made", lambda: (descs, descs.descCount(), descs.isEmpty(), bool(descs)))
    see("empty", lambda: (kind(FILE_SEG), kind(FILE_SEG).isEmpty(), bool(kind(FILE_SEG))))
    see("sized", lambda: kind(type=VRAM_SEG, init_size=2).descCount())
    see("by keyword", lambda: kind(type=VRAM_SEG, descs=rows))
    see("from an array", lambda: kind(DRAM_SEG, ARRAY))
    see("type as text", lambda: kind("DRAM", rows))
    see("length", lambda: len(descs))
    see("negative", lambda: descs[-1])
    see(
        "equal",
        lambda: [
            descs == other
            for other in (kind(DRAM_SEG, rows), kind(VRAM_SEG, rows), kind(DRAM_SEG, rows[:1]), 5)
        ],
    )
    see("hash", lambda: type(hash(descs)))
    see("index", lambda: descs.index(rows[1]))
    see("index of none", lambda: descs.index((9, *rows[0][1:])))
    see("trim", lambda: descs.trim())
    see("pickle", lambda: [pickle.loads(pickle.dumps(d)) == d for d in (descs, kind(FILE_SEG))])
    see("copy", lambda: copy.deepcopy(descs) == descs)
    see("set", lambda: (descs.__setitem__(0, rows[1]), descs))
    see("add", lambda: (descs.addDesc(rows[0]), descs.append(rows[0]), descs))
    see("remove", lambda: (descs.remDesc(1), descs))
    see("clear", lambda: (descs.clear(), descs))


def see_transfer_list(see):
    exercise(see, nixlXferDList, ROWS)


def see_registration_list(see):
    exercise(see, nixlRegDList, TEXT_ROWS)


def see_remote_list(see):
    exercise(see, nixlRemoteDList, [(300, 8, 0, "b"), (100, 16, 1, "a")])


def see_serializing(see):
    agent = bare_agent()
    for label in ("transfer list", "registration list", "triples"):
        see(label, lambda: agent.deserialize_descs(agent.get_serialized_descs(INPUTS[label])))
    see("type", lambda: type(agent.get_serialized_descs(nixlXferDList(DRAM_SEG))))
    see("a pickle", lambda: agent.deserialize_descs(pickle.dumps(INPUTS["transfer list"])))
    see("rubbish", lambda: agent.deserialize_descs(b"rubbish"))
