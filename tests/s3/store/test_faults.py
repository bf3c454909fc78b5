"""The promises, against a store that throttles, fails, lies or says nothing."""

import logging
import threading
import time
from collections import Counter

import farcopy
import proxy as faults
import pytest
from farcopy import READ, WRITE, Status
from proxy import RESET, Answer, error
from scenarios.tools import PATIENCE, noise, until
from scenes import KIB, MIB, Hold, zeros

FOREVER = float("inf")
PARTS = {"s3_part_size": "5m"}
LARGE = noise(11 * MIB, 1)


def lose_answer(request):
    request.forward()
    return RESET


def cut_answer(request):
    answer = request.forward()
    return answer.cut(50) if answer.body else RESET


FAULTS = {
    "throttled": lambda _: error(503, "SlowDown"),
    "too many": lambda _: Answer(429),
    "server error": lambda _: error(500, "InternalError"),
    "gateway": lambda _: Answer(502, b"<html>Bad Gateway</html>"),
    "reset": lambda _: RESET,
    "lost answer": lose_answer,
    "cut answer": cut_answer,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_every_step_is_tried_again(store, proxy, scene, fault):
    attempts = Counter()

    def rule(request):
        attempts[request.step] += 1
        return FAULTS[fault](request) if attempts[request.step] <= 2 else request.forward()

    proxy.rule = rule
    one = scene(**PARTS)
    for key, data in (("small", LARGE[:KIB]), ("large", LARGE)):
        one.write(key, data)
        assert one.read(key, len(data)) == store.get(key) == data.tobytes()
    assert one.agent.query_objects(one.bucket, ["large"])[0].length == len(LARGE)
    assert set(attempts) == {"put", "get", "create", "part", "complete", "head"}
    assert min(attempts.values()) > 1


def test_pauses_grow_and_a_timeout_names_the_key_and_the_cause(proxy, scene):
    times = []

    def rule(_):
        times.append(time.monotonic())
        return error(503, "SlowDown")

    proxy.rule = rule
    one = scene()
    transfer = one.transfer(READ, [("key", 0, zeros(1))], timeout=FOREVER).post()
    assert until(lambda: len(times) >= 6)
    transfer.release()
    assert all(b - a >= 0.01 * 2**n for n, (a, b) in enumerate(zip(times[:5], times[1:])))
    # On a loaded machine the timeout may come before the first answer.
    words = "no progress.*s3://.*/key: the (store answered 503 SlowDown|store has|request w)"
    with pytest.raises(farcopy.TimedOutError, match=words):
        one.read("key", 1, timeout=0.3)
    with pytest.raises(farcopy.TimedOutError, match=r"no progress.*s3://.*/key: "):
        one.agent.query_objects(one.bucket, ["key"], timeout=0.2)


def test_the_store_may_ask_for_a_pause(store, proxy, scene):
    times = []

    def rule(request):
        times.append(time.monotonic())
        return request.forward() if times[1:] else error(503, "SlowDown", retry_after=1)

    proxy.rule = rule
    scene().write("key", zeros(1))
    assert times[1] - times[0] >= 1


def test_a_write_that_always_fails_at_its_end_times_out(store, proxy, scene):
    proxy.rule = lambda _: error(503, "SlowDown")
    with pytest.raises(farcopy.Error, match=r"no progress.*/key: ") as caught:
        scene().write("key", LARGE[:MIB], timeout=0.3)
    assert (caught.value.cause, store.keys()) == (Status.TIMEOUT, [])


def test_a_short_body_is_resumed_where_it_ended(store, proxy, scene):
    store.put("key", LARGE[:MIB])
    offsets = []

    def rule(request):
        offsets.append(request.offset)
        return request.forward().cut(300 * KIB)

    proxy.rule = rule
    assert scene().read("key", MIB) == LARGE[:MIB].tobytes()
    assert offsets == [0, 300 * KIB, 600 * KIB, 900 * KIB]


def test_a_short_body_is_not_resumed_in_another_version(store, proxy, scene):
    store.put("key", b"a" * KIB)

    def rule(request):
        answer = request.forward().cut(600)
        store.put("key", b"b" * KIB)
        return answer

    proxy.rule = rule
    with pytest.raises(farcopy.StaleError, match="changed"):
        scene().read("key", KIB)


def test_a_store_may_ignore_the_range(store, proxy, scene):
    store.put("key", LARGE[:MIB])
    proxy.rule = lambda _: Answer(200, LARGE[:MIB].tobytes(), {"etag": '"1"'})
    assert scene().read("key", 100, 70000) == LARGE[70000:70100].tobytes()
    with pytest.raises(farcopy.FileError, match=f"end, at {MIB} bytes"):
        scene().read("key", 100, MIB - 50)


@pytest.mark.parametrize(
    "headers",
    [
        {"etag": '"1"', "content-range": "bytes 0-3/100"},
        {"etag": '"1"', "content-range": "bytes 4-x/100"},
        {"etag": '"1"'},
        {"content-range": "bytes 4-7/100"},
    ],
)
def test_the_wrong_range_never_lands(proxy, scene, headers):
    proxy.rule = lambda _: Answer(206, b"nope", dict(headers))
    memory = zeros(4)
    with pytest.raises(farcopy.ProtocolError, match="/key: "):
        scene().transfer(READ, [("key", 4, memory)]).post().wait()
    assert not memory.any()


def test_more_than_was_asked_for_never_lands(proxy, scene):
    proxy.rule = lambda _: Answer(206, b"x" * KIB, {"etag": "1", "content-range": "bytes 0-3/9"})
    memory = zeros(KIB)
    assert scene().transfer(READ, [("key", 0, memory[:4])]).post().wait()
    assert memory.tobytes() == b"xxxx" + bytes(KIB - 4)


def test_a_redirect_is_not_followed_and_names_the_region(proxy, scene):
    proxy.rule = lambda _: error(
        301, "PermanentRedirect", x_amz_bucket_region="eu-west-9", location=proxy.url
    )
    with pytest.raises(farcopy.FileError, match=r"301 PermanentRedirect.*region eu-west-9"):
        scene().read("key", 1)


def test_a_cancelled_read_writes_nothing_afterwards(store, proxy, scene):
    store.put("key", LARGE[:MIB])
    hold, one, memory = Hold(proxy, "get"), scene(), zeros(MIB)
    transfer = one.transfer(READ, [("key", 0, memory)]).post()
    hold.reached()
    while not transfer.cancel():
        pass
    hold.release()
    assert one.read("key", MIB) == LARGE[:MIB].tobytes()
    assert (transfer.results(), memory.any()) == ([Status.CANCELLED], False)


def test_a_transfer_that_waits_its_turn_does_not_time_out(store, proxy, scene):
    """The timeout is far above one request's time, and below that of all of them."""
    store.put("key", b"x")

    def rule(request):
        time.sleep(0.1)
        return request.forward()

    proxy.rule = rule
    one = scene(s3_connections=1, timeout=3)
    transfers = [one.transfer(READ, [("key", 0, zeros(1))]).post() for _ in range(35)]
    assert all(transfer.wait() for transfer in transfers)


@pytest.mark.parametrize("step", ["part", "complete"])
@pytest.mark.parametrize("status", [400, 200])
def test_a_failed_write_leaves_the_old_object_and_no_parts(store, proxy, scene, step, status):
    store.put("key", b"old")
    aborts = []

    def rule(request):
        if request.step == step and request.query.get("partNumber", "2") == "2":
            return error(status, "EntityTooSmall")
        if request.step == "abort" and not aborts:
            aborts.append(store.uploads("key"))
            return error(503, "SlowDown")
        return request.forward()

    proxy.rule = rule
    transfer = scene(**PARTS).transfer(WRITE, [("key", 0, LARGE), ("other", 0, zeros(1))])
    with pytest.raises(farcopy.FileError, match=r"/key: .*EntityTooSmall"):
        transfer.post().wait()
    assert transfer.results() == [Status.IO, Status.OK]
    assert (len(aborts[0]), store.uploads("key"), store.get("key")) == (1, [], b"old")


def test_a_completion_may_fail_after_it_began_to_succeed(store, proxy, scene):
    late = [error(200, "InternalError")]
    late[0].body = late[0].body.replace(b"\n", b" " * 50000)
    proxy.rule = lambda r: late.pop() if r.step == "complete" and late else r.forward()
    scene(**PARTS).write("key", LARGE)
    assert (late, store.get("key")) == ([], LARGE.tobytes())


def test_a_lost_completion_is_not_mistaken_for_anothers_object(store, proxy, scene):
    def rule(request):
        answer = request.forward()
        if request.step != "complete" or answer.status != 200:
            return answer
        store.put("key", b"another's")
        return RESET

    proxy.rule = rule
    with pytest.raises(farcopy.UnknownOutcomeError, match="another's"):
        scene(**PARTS).write("key", LARGE)


@pytest.mark.parametrize("step", ["create", "part"])
def test_a_cancelled_upload_is_aborted_once_the_store_answers(store, proxy, scene, step):
    hold, aborted = Hold(proxy, step), threading.Event()

    def rule(request):
        answer = hold(request)
        if request.step == "abort":
            aborted.set()
        return answer

    proxy.rule = rule
    transfer = scene(**PARTS).transfer(WRITE, [("key", 0, LARGE)]).post()
    hold.reached()
    while not transfer.cancel():
        pass
    assert (transfer.results(), aborted.is_set()) == ([Status.CANCELLED], False)
    hold.release()
    assert aborted.wait(PATIENCE)
    assert (store.uploads("key"), store.keys()) == ([], [])


@pytest.mark.parametrize(("step", "length"), [("put", KIB), ("complete", len(LARGE))])
def test_a_write_in_doubt_never_lands_after_a_later_one(store, proxy, scene, step, length):
    hold, one = Hold(proxy, step), scene(**PARTS)
    first = one.transfer(WRITE, [("key", 0, LARGE[:length])]).post()
    hold.reached()
    proxy.rule = faults.Request.forward
    while not first.cancel():
        pass
    assert first.results() == [Status.UNKNOWN_OUTCOME]
    assert first.describe().cause == Status.CANCELLED
    second = one.transfer(WRITE, [("key", 0, zeros(5))]).post()
    one.write("other", zeros(1))
    assert not second.wait(0.1)
    hold.release()
    assert second.wait()
    assert (store.get("key"), store.uploads("key")) == (bytes(5), [])


def test_deregistering_waits_for_a_write_that_the_store_has(store, proxy, scene):
    hold, one = Hold(proxy, "put"), scene()
    transfer = one.transfer(WRITE, [("key", 0, zeros(5))]).post()
    hold.reached()
    thread = threading.Thread(target=one.regions["key"].deregister)
    thread.start()
    thread.join(0.1)
    assert thread.is_alive()
    hold.release()
    thread.join()
    assert store.keys() == ["key"]
    assert transfer.wait()


def test_deregistering_stops_an_upload_and_spares_other_objects(store, proxy, scene):
    hold, one = Hold(proxy, "part"), scene(**PARTS)
    transfer = one.transfer(WRITE, [("key", 0, LARGE), ("other", 0, zeros(1))]).post()
    hold.reached()
    one.regions["key"].deregister()
    hold.release()
    with pytest.raises(farcopy.StaleError, match=r"/key: .*deregistered"):
        transfer.wait()
    assert transfer.results() == [Status.STALE, Status.OK]
    assert (store.keys(), store.uploads("key")) == (["other"], [])


def test_an_agent_closes_though_the_store_is_silent(store, proxy, scene, caplog):
    hold, one = Hold(proxy, "abort"), scene(**PARTS)
    proxy.rule = lambda r: error(400, "Odd") if r.step == "complete" else hold(r)
    one.transfer(WRITE, [("key", 0, LARGE)]).post()
    hold.reached()
    farcopy.redirect_log(logging.getLogger("farcopy"))
    try:
        one.agent.release()
        assert until(lambda: f"stay in the store: s3://{store.name}/key" in caplog.text)
    finally:
        farcopy.redirect_log(None)
        hold.release()


def test_a_request_that_stalls_is_sent_again(store, proxy, scene):
    store.put("key", b"x")
    hold = Hold(proxy, "get")
    transfer = scene().transfer(READ, [("key", 0, zeros(1))], timeout=FOREVER).post()
    hold.reached()
    proxy.rule = faults.Request.forward
    assert transfer.wait(2 * PATIENCE)
    hold.release()
