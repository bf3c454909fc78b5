"""The error of Agent.read or Agent.write says what has landed."""

import farcopy
import pytest

BLOCK = 1 << 20


def test_the_error_has_the_results_of_a_transfer_that_began(tmp_path):
    path = tmp_path / "short"
    path.write_bytes(b"x" * BLOCK)
    with farcopy.Agent() as agent:
        memory = bytearray(2 * BLOCK)
        at = agent.register(memory).address
        file = agent.open_file(path).file
        local = [(at, BLOCK), (at + BLOCK, BLOCK)]
        remote = [(0, BLOCK, file), (5 * BLOCK, BLOCK, file)]
        with pytest.raises(farcopy.FileError) as failure:
            agent.read(local, None, remote, remote_kind=farcopy.Kind.FILE)
    first, second = failure.value.results
    assert second == farcopy.Status.IO
    assert first != farcopy.Status.OK or memory[:BLOCK] == b"x" * BLOCK
    assert BLOCK * (first == farcopy.Status.OK) <= failure.value.bytes_done <= BLOCK


def test_a_transfer_that_was_refused_has_none():
    with farcopy.Agent() as agent:
        at = agent.register(bytearray(BLOCK)).address
        with pytest.raises(farcopy.RangeError) as failure:
            agent.write([(at, 2)], None, [(at + BLOCK - 1, 2)])
    assert (failure.value.results, failure.value.bytes_done) == (None, 0)
