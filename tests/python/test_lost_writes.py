"""A window's write fails. This process is rank 0, and another is rank 1."""

import farcopy
import pytest
from others import Other, pair_with, wait_until

STOPPED = (farcopy.TimedOutError, farcopy.UnknownOutcomeError)


def make_window(other, agent, maker):
    group = pair_with(other, agent)
    other.begin(f"window = group.{maker}")
    window = eval(f"group.{maker}", {"group": group})
    other.finish()
    return window


@pytest.fixture(params=["ring", "tcp"])
def pair(request):
    options = {"paths": request.param, "timeout": 1}
    with farcopy.Agent("test", **options) as agent, Other(**options) as other:
        yield make_window(other, agent, "create_window(bytearray(64))"), other


def put(window):
    window.put(b"lost", rank=1, offset=0)
    window.flush()


@pytest.mark.parametrize("write", [put, lambda window: window.swap(1, rank=1, offset=0)])
@pytest.mark.parametrize("wait", ["window.fence()", "window.close()", "window.group.barrier()"])
def test_a_write_that_timed_out_fails_both_ranks(pair, write, wait):
    window, other = pair
    other.stop()
    with pytest.raises(STOPPED):
        write(window)
    other.resume()
    other.begin(wait)
    with pytest.raises(STOPPED):
        eval(wait, {"window": window})
    with pytest.raises(STOPPED, match="operation of rank 0"):
        other.finish()


def test_a_put_that_timed_out_under_a_lock_fails_the_next_locker(pair):
    window, other = pair
    with pytest.raises(STOPPED), window.locked(1):
        other.stop()
        try:
            put(window)
        finally:
            other.resume()
    with pytest.raises(STOPPED, match="operation of rank 0"):
        other("window.lock(1)")


def test_a_readmitted_rank_stores_directly_again(agent, other):
    window = make_window(other, agent, "allocate_window(8)")

    def adds_directly():
        before = agent.describe().transfers_done
        window.fetch_and_op(1, rank=1, offset=0)
        return agent.describe().transfers_done == before

    wait_until(adds_directly)
    other("agent.revoke('test')")
    assert not window.describe(1).direct
    agent.add_peer(other("agent.metadata()"))
    wait_until(adds_directly)
    assert window.describe(1).direct
