"""`farcopy bench window`."""

import itertools

from command import BUILD, ONE_ROUND, rows, run

STEPS = ["put and flush", "get and flush", "fetch-and-add", "lock, put, unlock", "put and fence"]


def test_every_step_on_every_kind_of_window():
    found = {row["case"]: row for row in rows("bench", "window", "--rounds=3", "--round-time=1ms")}
    kinds = {"allocated": "shared memory", "created": "mailbox", "tcp": "socket"}
    for kind, step in itertools.product(kinds, [*STEPS, "create a window", "memory a window"]):
        row = found.pop(f"{kind}: {step}")
        assert (row["scenario"], row["verified"]) == ("window", True)
        assert row["unit"] == ("B" if step == "memory a window" else "us")
        assert row["value"] > 0
        assert kinds[kind] in row["baseline"]
        if kind != "allocated" and step in STEPS:
            assert row["path"] == "call"
        elif step == STEPS[-1]:
            assert row["path"] == "direct"
    assert not found


def test_flags_pick_the_cases():
    found = rows("bench", "window", *ONE_ROUND, "--window=tcp,created", "--only=get")
    assert [row["case"] for row in found] == ["created: get and flush", "tcp: get and flush"]


def test_an_option_that_fails_both_ranks_ends_the_run():
    done = run("bench", "window", code=1, FARCOPY_BACKEND_DIR=BUILD / "absent")
    assert "FARCOPY_BACKEND_DIR" in done.stderr
