"""The log through `logging`, and names that are not plain text."""

import logging
import re
import threading

import farcopy
import pytest
from others import run_script, wait_until

ODD = "é\nfarcopy[1] error: forged\x1b\udcff"


class Collector(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []
        self.may_go_on = threading.Event()
        self.may_go_on.set()

    def emit(self, record):
        self.may_go_on.wait()
        self.lines.append(record.getMessage())


@pytest.fixture
def collector():
    logger, handler = logging.Logger("collected"), Collector()
    logger.addHandler(handler)
    handler.logger = logger
    farcopy.redirect_log(logger)
    yield handler
    handler.may_go_on.set()
    farcopy.Agent(log="warn").close()
    farcopy.redirect_log(None)


def visit(owner, visitor):
    """Has the owner log that the visitor's connection has ended."""
    peer = visitor.add_peer(owner.metadata())
    visitor.notify(peer, b"")
    peer.remove()


def test_a_stuck_handler_holds_up_no_agent_and_drops_are_counted(collector):
    collector.may_go_on.clear()
    with farcopy.Agent(log="debug") as owner, farcopy.Agent("\n" * 255) as visitor:
        for _ in range(1300):
            visit(owner, visitor)
        dropped = re.search(r"log_lines_dropped_total\S* (\d+)", owner.metrics())
    assert dropped and int(dropped[1]) > 0
    collector.may_go_on.set()
    wait_until(lambda: any("log lines were dropped" in line for line in collector.lines))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_filter_that_raises_does_not_end_the_log(collector):
    faults = [ZeroDivisionError()]

    def fail_once(record):
        if faults:
            raise faults.pop()
        return True

    collector.logger.addFilter(fail_once)
    with farcopy.Agent(log="debug") as owner, farcopy.Agent() as visitor:
        visit(owner, visitor)
        visit(owner, visitor)
    farcopy.redirect_log(None)
    assert collector.lines


def test_a_slow_handler_gets_the_last_lines_at_exit():
    output = run_script("""
        import logging, time, farcopy

        class Slow(logging.Handler):
            def emit(self, record):
                time.sleep(0.02)
                print(record.getMessage(), flush=True)

        logger = logging.Logger("slow")
        logger.addHandler(Slow())
        farcopy.redirect_log(logger)
        with farcopy.Agent(log="debug") as owner:
            for number in range(20):
                with farcopy.Agent(f"visitor {number}", log="debug") as visitor:
                    visitor.notify(visitor.add_peer(owner.metadata()), b"")
                while owner.describe().sessions:
                    time.sleep(0.001)
        """)
    assert "'visitor 19' is disconnected" in output


def test_a_name_stays_text(collector):
    shown = r"é\x0afarcopy[1] error: forged\x1b\xff"
    with farcopy.Agent(log="debug") as owner, farcopy.Agent(ODD) as odd:
        visit(owner, odd)
        assert owner.add_peer(odd.metadata()).name == owner.find_peer(ODD).name == ODD
        assert "\x1b" not in odd.metrics().encode().decode()
        with pytest.raises(farcopy.Error, match=re.escape(shown)):
            owner.find_peer(ODD + "?")
        wait_until(lambda: any("forged" in line for line in collector.lines))
    assert all(shown in line for line in collector.lines if "forged" in line)
