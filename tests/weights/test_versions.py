"""A pull gives one version or an error, whatever the trainer, the relays and the readers do."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import farcopy
import numpy as np
import pytest
from farcopy.weights import Shard
from others import PATIENCE, ctrl_c, pattern, run_script, wait_until

# More than the pieces that a pull asks for at a time.
BYTES = 8 << 20


def zeros(*names):
    return {name: np.zeros(BYTES, np.uint8) for name in names}


def holds_patterns(tensors):
    return all((array == pattern(BYTES, ord(name))).all() for name, array in tensors.items())


@pytest.fixture
def background(job):
    """Gives futures. The subscribers close before it waits for them."""
    pool = ThreadPoolExecutor(8)
    job.callback(pool.shutdown)
    return pool.submit


class Trainer:
    """Rank 0, here, has `a`. Rank 1 has `b` and a process, whose stop holds up every pull."""

    def __init__(self, job, also=""):
        self.a = pattern(BYTES, ord("a"))
        self.first = job.publisher({x: pattern(BYTES, ord(x)) for x in also} | {"a": self.a}, 0, 2)
        self.second = job.process()
        self.second("b = pattern(n, ord('b')); rank = Publisher(address, {'b': b}, 1, 2)", n=BYTES)
        self.first.publish(1)
        self.second("rank.publish(1)")
        job.subscriber({}).pull(timeout=PATIENCE)


def begin_pull(job, paths):
    """In a process of its own. It returns once `a` has landed there."""
    other = job.process()
    other(
        """
        from concurrent.futures import ThreadPoolExecutor
        tensors = {name: np.zeros(n, np.uint8) for name in 'ab'}
        subscriber = Subscriber(address, tensors, paths=paths)
        pulled = ThreadPoolExecutor(1).submit(subscriber.pull, timeout=patience)
        """,
        n=BYTES,
        paths=paths,
        patience=PATIENCE,
    )
    wait_until(lambda: other("subscriber.describe().bytes_from_origin") == BYTES)
    return other


# ---- Versions ----


@pytest.mark.parametrize("paths", ["cma", "ring", "tcp"])
def test_pulls_that_overlap_the_optimizer_never_mix_versions(job, background, paths):
    weights = np.zeros((2, 512, 1024), np.int32)
    ranks = job.publish(
        *({"w": Shard(weights[i : i + 1], weights.shape, (i, 0, 0))} for i in range(2)), version=0
    )
    stop = threading.Event()
    job.callback(stop.set)
    whole, cut_short = [0] * 3, [0] * 3

    def train(rank):
        """Two steps in three give readers no time to finish."""
        rng = np.random.default_rng(rank)
        for version in range(1, 1 << 30):
            time.sleep(rng.uniform(0, 0.008))
            ranks[rank].retract(timeout=0 if version % 3 else PATIENCE)
            weights[rank] = version
            ranks[rank].publish(version)
            if step.wait(PATIENCE) == 0 and stop.is_set():
                step.abort()

    def read(number):
        columns = np.full((2, 512, 512), -1, np.int32)
        shard = Shard(columns, weights.shape, (0, 0, 256))
        with farcopy.weights.Subscriber(job.address, {"w": shard}, paths=paths) as subscriber:
            while not stop.is_set():
                before = columns.copy()
                try:
                    version = subscriber.pull(timeout=1)
                except (farcopy.StaleError, farcopy.TimedOutError) as error:
                    assert error.changed or (columns == before).all()
                    assert not error.changed or subscriber.version is None
                    cut_short[number] += error.changed
                else:
                    assert (columns == version).all()
                    whole[number] += 1

    step = threading.Barrier(2)
    trainers = [background(train, rank) for rank in range(2)]
    readers = [background(read, number) for number in range(3)]
    wait_until(
        lambda: (
            (min(whole) >= 10 and sum(cut_short) >= 5)
            or any(each.done() for each in trainers + readers)
        )
    )
    stop.set()
    for reader in readers:
        reader.result()
    for trainer in trainers:
        with contextlib.suppress(threading.BrokenBarrierError):
            trainer.result()


def test_a_version_exists_once_all_ranks_have_published_it(job):
    def expect(text, **arguments):
        wait_for_news(subscriber, text, **arguments)

    first = job.publisher({"a": pattern(BYTES, ord("a"))}, 0, 2)
    tensors = zeros("a", "b")
    subscriber = job.subscriber(tensors)
    first.publish(5)
    expect("rank 1 of 2 has not come")
    second = job.publisher({"b": pattern(BYTES, ord("b"))}, 1, 2)
    expect("rank 1 has nothing published")
    second.publish(4)
    expect("rank 0 has version 5, and rank 1 version 4")
    assert subscriber.version is None and not tensors["a"].any()
    second.publish(5)
    assert subscriber.pull() == 5 and holds_patterns(tensors)
    expect("no version above 5 came in time: the publishers have version 5", newer_than=5)
    first.retract()
    expect("rank 0 has nothing published")
    assert subscriber.version == 5
    with pytest.raises(farcopy.InvalidError, match="not above 5"):
        first.publish(5)


def test_a_pull_of_one_version_takes_no_other(job, background):
    publisher = job.publisher({"a": pattern(BYTES, ord("a"))})
    subscriber = job.subscriber(tensors := zeros("a"))
    with pytest.raises(farcopy.TimedOutError, match="version 0 did not come"):
        subscriber.pull(version=0, timeout=0.05)
    pulled = background(subscriber.pull, version=2, timeout=PATIENCE)
    publisher.publish(1)
    publisher.publish(3)
    with pytest.raises(farcopy.StaleError, match=r"version 2 is over.*published version 3"):
        pulled.result()
    assert not tensors["a"].any()
    assert subscriber.pull(version=3) == 3 and holds_patterns(tensors)
    publisher.retract()
    with pytest.raises(farcopy.StaleError, match="retracted version 3") as raised:
        subscriber.pull(version=3, timeout=PATIENCE)
    assert raised.value.changed is False and subscriber.version == 3
    with pytest.raises(TypeError, match="either") as raised:
        subscriber.pull(2, version=3)
    assert raised.value.changed is False


def wait_for_news(subscriber, text, **arguments):
    """Until a pull that finds no version gives this reason."""

    def says_so():
        with pytest.raises(farcopy.TimedOutError, match="no tensor was changed") as raised:
            subscriber.pull(timeout=0.02, **arguments)
        return text in str(raised.value)

    wait_until(says_so)


def test_good_weights_are_kept_while_a_rank_is_silent(job):
    trainer = Trainer(job)
    subscriber = job.subscriber(tensors := zeros("a", "b"), paths="tcp")
    subscriber.pull()
    trainer.first.retract()
    trainer.a[:] = 2
    trainer.first.publish(2)
    trainer.second("rank.publish(2)")
    job.subscriber({}).pull(version=2, timeout=PATIENCE)
    trainer.second.stop()
    wait_for_news(subscriber, "rank 1 has fallen silent with version 2", newer_than=2)
    with pytest.raises(farcopy.TimedOutError, match="no tensor was changed"):
        subscriber.pull(timeout=0.2)
    assert subscriber.version == 1 and holds_patterns(tensors)
    trainer.second.resume()
    assert subscriber.pull(timeout=PATIENCE) == 2 and (tensors["a"] == 2).all()


def test_retract_lets_a_pull_finish(job, background):
    trainer = Trainer(job)
    trainer.second.stop()
    reader = begin_pull(job, "tcp")
    retracted = background(trainer.first.retract, PATIENCE)
    with pytest.raises(farcopy.TimedOutError):
        while True:  # until the directory has heard of it
            job.subscriber({}).pull(timeout=0.2)
    assert not retracted.done()
    trainer.second.resume()
    retracted.result(PATIENCE)
    assert reader("pulled.result()") == 1


@pytest.mark.parametrize("paths", ["cma", "tcp"])
def test_a_stopped_reader_is_shut_out(job, paths):
    trainer = Trainer(job)
    trainer.second.stop()
    reader = begin_pull(job, paths)
    reader.stop()
    trainer.second.resume()
    # Without a timeout, only the reader's silence can end the wait.
    trainer.second("rank.retract(None if waits else 0); b[:] = 2", waits=paths == "tcp")
    trainer.first.retract(0)
    trainer.a[:] = 2
    reader.resume()
    with pytest.raises(farcopy.StaleError, match=r"rank 1 ended version 1.*overwritten") as raised:
        reader("pulled.result()")
    assert raised.value.changed is True and reader("subscriber.version") is None

    trainer.first.publish(2)
    trainer.second("rank.publish(2)")
    assert reader(
        "subscriber.pull(), {int(x) for t in tensors.values() for x in np.unique(t)}"
    ) == (
        2,
        {2},
    )


def test_a_pull_that_runs_out_of_time_has_stopped_writing(job):
    trainer = Trainer(job)
    trainer.second.stop()
    tensors = zeros("a", "b")
    subscriber = job.subscriber(tensors, paths="tcp")

    def times_out_halfway():
        with pytest.raises(farcopy.TimedOutError) as raised:
            subscriber.pull(timeout=0.1)
        return raised.value.changed and subscriber.describe().bytes_from_origin == BYTES

    wait_until(times_out_halfway)
    trainer.second.resume()
    job.subscriber(zeros("b"), paths="tcp").pull()
    assert not tensors["b"].any()
    assert subscriber.pull() == 1 and holds_patterns(tensors)


def reserve_port(job):
    """A socket that does not listen keeps the port from other programs."""
    reserved = job.enter_context(socket.socket())
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    job.address = f"127.0.0.1:{reserved.getsockname()[1]}"


def test_members_start_and_restart_in_any_order(job, background):
    reserve_port(job)
    tensors = zeros("a", "b")
    subscriber = job.subscriber(tensors)
    pulled = background(subscriber.pull)
    second = job.publisher({"b": pattern(BYTES, ord("b"))}, 1, 2)
    second.publish(1)
    first = job.publisher({"a": pattern(BYTES, ord("a"))}, 0, 2)
    first.publish(1)
    assert pulled.result(PATIENCE) == 1 and holds_patterns(tensors)

    first.close()
    second.publish(2)
    job.publisher({"a": np.full(BYTES, 7, np.uint8)}, 0, 2).publish(2)
    assert subscriber.pull(1, PATIENCE) == 2 and (tensors["a"] == 7).all()

    job.publisher({"b": np.full(2 * BYTES, 9, np.uint8)[::2]}, 1, 2).publish(2)
    wait_until(lambda: subscriber.pull(timeout=PATIENCE) == 2 and (tensors["b"] == 9).all())
    with pytest.raises(farcopy.MismatchError, match="another process has come as rank 1"):
        for version in range(3, 1 << 30):
            second.publish(version)


def test_a_rank_of_an_earlier_run_adds_nothing_to_a_new_one(job):
    reserve_port(job)
    first, _ = job.publish({"a": b"old"}, {"b": b"old"})
    job.subscriber({}).pull(timeout=PATIENCE)
    first.release()
    job.publisher({"a": b"new"}, 0, 2).publish(1)
    subscriber = job.subscriber(tensors := {name: bytearray(3) for name in "ab"})
    wait_for_news(subscriber, "rank 1 has nothing published")
    job.publisher({"b": b"new"}, 1, 2).publish(1)
    assert subscriber.pull(timeout=PATIENCE) == 1 and tensors == {"a": b"new", "b": b"new"}


def test_a_rank_of_an_earlier_run_does_not_replace_its_successor(job):
    reserve_port(job)
    earlier = Trainer(job)
    earlier.second.stop()
    earlier.first.release()
    job.publish({"a": b"new"}, {"b": b"new"})
    subscriber = job.subscriber(tensors := {name: bytearray(3) for name in "ab"})
    subscriber.pull(timeout=PATIENCE)
    earlier.second.resume()
    with pytest.raises(farcopy.MismatchError, match="another process has come as rank 1"):
        for version in range(2, 1 << 30):
            earlier.second(f"rank.publish({version})")
    assert subscriber.pull(timeout=PATIENCE) == 1 and tensors == {"a": b"new", "b": b"new"}


def test_a_wait_ends_by_ctrl_c_and_by_closing(job, background):
    job.publisher({})
    subscriber = job.subscriber(zeros("a"))
    with ctrl_c():
        subscriber.pull()
    pulled = background(subscriber.pull)

    def is_busy():
        with contextlib.suppress(farcopy.BusyError):
            return subscriber.retract()
        return True

    wait_until(is_busy)
    with pytest.raises(farcopy.BusyError):
        subscriber.pull()
    subscriber.close()
    assert isinstance(pulled.exception(PATIENCE), farcopy.CancelledError)
    with pytest.raises(farcopy.ClosedError):
        subscriber.pull()


def test_a_program_may_fork_and_exit_without_closing():
    source = """
        import os, threading, warnings, farcopy
        from farcopy.weights import *
        warnings.simplefilter("ignore")
        publisher = Publisher("127.0.0.1:0", {"w": b"weights"})
        publisher.publish(1)
        subscriber = Subscriber(publisher.address, {"w": (got := bytearray(7))})
        if not os.fork():
            try:
                publisher.publish(2)
            except farcopy.ForkedError:
                publisher.close()
                os._exit(0)
        print(os.wait()[1], subscriber.pull(), got.decode())
        threading.Thread(target=subscriber.pull, args=[1], daemon=True).start()
        """
    assert run_script(source) == "0 1 weights\n"


def test_closing_leaves_no_thread_or_descriptor(job):
    def run():
        with type(job)() as inner:
            inner.publish({"a": pattern(BYTES)})
            inner.subscriber(zeros("a"), paths="tcp").pull()
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    before = run()
    wait_until(lambda: all(now <= then for now, then in zip(run(), before)))


# ---- Relays ----


def pull_over_tcp(job, names="ab", **options):
    tensors = zeros(*names)
    subscriber = job.subscriber(tensors, paths="tcp", **options)
    assert subscriber.pull(timeout=PATIENCE) == 1 and holds_patterns(tensors)
    return subscriber, tensors


def test_the_trainer_sends_one_copy_however_many_pull(job, background):
    publisher = job.publisher({name: pattern(BYTES, ord(name)) for name in "ab"})
    pulls = [background(pull_over_tcp, job) for _ in range(5)]
    publisher.publish(1)
    subscribers = [pull.result()[0] for pull in pulls] + [pull_over_tcp(job)[0]]
    assert sum(each.describe().bytes_from_origin for each in subscribers) == 2 * BYTES


@pytest.mark.parametrize("fault", ["kill", "stop"])
def test_the_rest_comes_from_elsewhere_when_a_relay_fails(job, background, fault):
    trainer = Trainer(job)
    trainer.second.stop()
    relay = begin_pull(job, "tcp")
    tensors = zeros("a", "b")
    subscriber = job.subscriber(tensors, paths="tcp")
    pulled = background(subscriber.pull)
    wait_until(lambda: subscriber.describe().bytes_from_relays == BYTES)
    getattr(relay, fault)()
    trainer.second.resume()
    assert pulled.result(PATIENCE) == 1 and holds_patterns(tensors)
    assert subscriber.describe().bytes_from_origin == BYTES


def test_a_relay_that_changes_its_tensors_harms_nobody(job):
    job.publish({name: pattern(BYTES, ord(name)) for name in "ab"})
    _, tensors = pull_over_tcp(job)
    tensors["b"][12345] ^= 0x80
    info = pull_over_tcp(job)[0].describe()
    assert info.bytes_from_relays > BYTES and info.bytes_from_origin == BYTES


def test_a_relay_serves_as_it_is_told(job, tmp_path):
    job.publish({"a": pattern(BYTES, ord("a"))})

    def relayed_bytes():
        with job.subscriber(tensors := zeros("a"), relay=False) as subscriber:
            assert subscriber.pull() == 1 and holds_patterns(tensors)
            return subscriber.describe().bytes_from_relays

    pull_over_tcp(job, "a", relay=False)
    job.subscriber(zeros("a")).pull()  # on the trainer's host, so serving would spare nothing
    assert relayed_bytes() == 0
    promising = job.subscriber(tensors := zeros("a"), relay=True)
    ends_of_the_promise = [
        promising.retract,
        lambda: promising.pull(newer_than=1, timeout=0),
        lambda: promising.pull(timeout="soon"),
        lambda: promising.load(tmp_path),
    ]
    for end in ends_of_the_promise:
        promising.pull()
        assert relayed_bytes() == BYTES
        with contextlib.suppress(farcopy.Error, TypeError):
            end()
        tensors["a"][:] = 0
        assert relayed_bytes() == 0


def test_another_rank_stands_in_for_one_that_died(job):
    Trainer(job, also="b").second.kill()
    subscriber, _ = pull_over_tcp(job)
    assert subscriber.describe().plans == 2


def test_a_dead_rank_fails_the_pull_unless_a_relay_has_its_boxes(job):
    trainer = Trainer(job)
    relay, _ = pull_over_tcp(job)
    trainer.second.kill()
    pull_over_tcp(job)[0].close()
    relay.close()
    with pytest.raises(farcopy.PeerLostError, match="from rank 1"):
        pull_over_tcp(job)


def test_the_exit_stops_members_that_a_daemon_thread_holds():
    """Their threads would run on while the interpreter and its libraries are torn down."""
    script = """
        import atexit, pathlib, threading

        def count():
            threads = pathlib.Path("/proc/self/task").glob("*/comm")
            print(sum(name.read_text() == "far-weights\\n" for name in threads))

        atexit.register(count)
        import numpy as np
        from farcopy.weights import Publisher, Subscriber

        publisher = Publisher("127.0.0.1:0", {"a": np.zeros(8)})
        subscriber = Subscriber(publisher.address, {"a": np.zeros(8)})
        threading.Thread(target=subscriber.pull, daemon=True).start()
        count()
    """
    assert run_script(script).split() == ["2", "0"]
