"""Keys, retries, disconnections and limits."""

import queue
import resource
import select
import socket
import subprocess
import sys
import weakref

import pytest

from tailrace.endpoint import app, attempts, wire
from tailrace.endpoint.exchange import Expired, Query, Refused
from tailrace.endpoint.server import Endpoint
from tailrace.errors import InputError
from tests.endpoint.scripted import CHAT, MESSAGES, PATIENCE, ROUTES, Scripted, Sent, body, reply, wait_until_done

each_route = pytest.mark.parametrize("route", ROUTES)
HELLO = body(CHAT)


def retry(count):
    return {"x-stainless-retry-count": str(count)}


def content(sent):
    status, payload = sent.result()
    assert status == 200, payload
    return " ".join(choice["message"]["content"] for choice in payload["choices"])


@pytest.fixture
def steps(monkeypatch):
    """steps(*names) waits until the server has joined or left calls in this order, which no client can see."""
    seen = queue.SimpleQueue()
    for name in ("join", "leave"):

        def spy(*arguments, name=name, method=getattr(attempts.Attempts, name)):  # noqa: B008
            seen.put(name)
            return method(*arguments)

        monkeypatch.setattr(attempts.Attempts, name, spy)

    def steps(*names):
        assert tuple(seen.get(timeout=PATIENCE) for _ in names) == names

    return steps


@each_route
def test_a_wrong_key_gets_401_before_the_body_is_read(endpoint, route):
    status, payload = Sent(endpoint.url, "wrong", route, None, {"Content-Length": "100"}).result()
    assert status == 401
    if route == MESSAGES:
        assert (payload["type"], payload["error"]["type"]) == ("error", "authentication_error")
    else:
        assert payload["error"]["code"] == "invalid_api_key"


def test_either_header_may_have_the_key(endpoint, key):
    for bearer, other, status in [(key, "stale", 200), ("stale", key, 200), ("stale", "é", 401), ("", "", 401)]:
        assert Sent(endpoint.url, bearer, "/v1/models", None, {"x-api-key": other}, "GET").result()[0] == status


def test_a_given_key_must_be_usable_and_free(endpoint, key):
    for bad in (key, "", "two words", "clé"):
        with pytest.raises(InputError, match="API key"):
            endpoint.open(Scripted(), bad)
    assert endpoint.open(Scripted(reply()), "mine") == "mine"
    assert content(Sent(endpoint.url, "mine", CHAT, HELLO)) == "Five."
    endpoint.revoke("mine")


@each_route
def test_revoking_ends_pending_requests(endpoint, key, send, session, route):
    sent = send(route, body(route, stream=True))
    future = session.pending()
    endpoint.revoke(key)
    assert sent.result()[0] == 401
    assert future.cancelled()
    assert send(route, body(route)).result()[0] == 401


def test_a_session_that_has_ended_gives_401(send, session):
    session.script = [Expired("the episode has ended")]
    assert send(CHAT, HELLO).result()[0] == 401
    sent = send(CHAT, HELLO)
    session.pending().cancel()
    assert sent.result()[0] == 401


def test_nothing_is_kept_of_a_revoked_key(endpoint):
    session, freed = Scripted(reply()), queue.SimpleQueue()
    weakref.finalize(session, freed.put, True)
    key = endpoint.open(session)
    del session
    assert content(Sent(endpoint.url, key, CHAT, HELLO)) == "Five."
    endpoint.revoke(key)
    assert freed.get(timeout=PATIENCE)


@each_route
def test_an_oversized_body_gets_413(send, monkeypatch, route):
    assert send(route, None, {"Content-Length": str(wire.MAX_BODY_BYTES + 1)}).result()[0] == 413
    monkeypatch.setattr(wire, "MAX_BODY_BYTES", 1000)
    status, payload = send(route, iter([b" " * 600] * 500)).result()  # in chunks, with no length
    assert (status, payload["error"]["type" if route == MESSAGES else "code"]) == (413, "request_too_large")


def test_a_body_that_never_comes_gets_408(send, monkeypatch):
    monkeypatch.setattr(app, "BODY_SECONDS", 0.01)
    assert send(CHAT, None, {"Content-Length": "100"}).result()[0] == 408


def test_unknown_routes_and_methods_get_the_apis_form(send):
    status, payload = send("/v1/embeddings", {}).result()
    assert (status, payload["error"]["code"]) == (404, "unknown_url")
    assert "POST /v1/chat/completions" in payload["error"]["message"]
    status, payload = send("/v1/files", {}, {"anthropic-version": "2023-06-01"}).result()
    assert (status, payload["type"], payload["error"]["type"]) == (404, "error", "not_found_error")
    status, payload = send(MESSAGES, None, method="GET").result()
    assert (status, payload["type"]) == (405, "error")


@each_route
@pytest.mark.parametrize("headers", [(retry(0), retry(1)), ({"Idempotency-Key": "k"},) * 2], ids=["count", "key"])
def test_a_retry_gets_the_first_attempts_response(send, session, route, headers):
    session.script = [reply("first"), reply("second")]
    first, second = (send(route, body(route), each).result() for each in headers)
    assert (first[0], second, len(session.queries)) == (200, first, 1)


def test_what_is_not_a_retry_is_a_new_call(send, session):
    session.script = [reply(text) for text in "abcdef"]
    requests = [(HELLO, retry(0)), (HELLO, retry(0)), (HELLO, retry("x")), (body(CHAT, seed=1), retry(1))]
    requests += [(HELLO, {"Idempotency-Key": "one"}), (HELLO, {"Idempotency-Key": "two"} | retry(1))]
    assert [content(send(CHAT, *request)) for request in requests] == list("abcdef")


def test_a_retry_keeps_a_pending_call_alive(send, session, steps):
    first = send(CHAT, HELLO, retry(0))
    future = session.pending()
    second = send(CHAT, HELLO, retry(1))
    steps("join", "join")
    first.hang_up()
    steps("leave")
    future.set_result(reply())
    assert (content(second), len(session.queries)) == ("Five.", 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", [*ROUTES, "/v1/messages/count_tokens"])
def test_a_client_that_goes_cancels_its_call(send, session, route, stream):
    sent = send(route, body(route, stream=stream))
    future = session.pending()
    sent.hang_up()
    assert wait_until_done(future).cancelled()


def test_the_retry_of_a_cancelled_call_does_not_get_an_older_reply(send, session):
    session.script = [reply("older")]
    assert content(send(CHAT, HELLO, retry(0))) == "older"
    sent = send(CHAT, HELLO, retry(0))
    future = session.pending()
    sent.hang_up()
    wait_until_done(future)
    session.script = [reply("fresh")]
    assert content(send(CHAT, HELLO, retry(1))) == "fresh"


def test_identical_calls_that_time_out_together_stay_two(send, session):
    calls = [(send(CHAT, HELLO, retry(0)), session.pending()) for _ in range(2)]
    for sent, future in calls:
        sent.hang_up()
        wait_until_done(future)
    session.script = [reply("a"), reply("b")]
    assert [content(send(CHAT, HELLO, retry(1))) for _ in range(2)] == ["a", "b"]


def test_a_retry_asks_only_for_the_choices_that_were_cancelled(send, session):
    session.script = [reply("a")]
    sent = send(CHAT, body(CHAT, n=2), retry(0))
    future = session.pending()
    sent.hang_up()
    wait_until_done(future)
    session.script = [reply("b")]
    assert content(send(CHAT, body(CHAT, n=2), retry(1))) == "a b"


def test_one_refused_choice_cancels_the_others(send, session):
    session.script = [Refused("no", "seed")]
    status, payload = send(CHAT, body(CHAT, n=2)).result()
    assert (status, payload["error"]["param"]) == (400, "seed")
    assert session.pending().cancelled()


def test_only_the_latest_calls_are_remembered():
    kept, session = attempts.Attempts(), Scripted(*[reply()] * 100)
    made = []
    for identity in range(attempts.KEPT + 1):
        made.append(kept.join(identity, 0))
        made[-1].ask(session, Query([]), 1)
        kept.leave(made[-1])
    assert kept.join(0, 1) is not made[0]
    assert kept.join(1, 1) is made[1]


def test_a_thousand_episodes_wait_at_once(caplog):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    endpoint = Endpoint("tiny", 64)
    try:
        sessions = [Scripted() for _ in range(1000)]
        requests = [Sent(endpoint.url, endpoint.open(session), CHAT, HELLO) for session in sessions]
        futures = [session.pending() for session in sessions]
        for index, future in enumerate(futures):
            future.set_result(reply(str(index)))
        assert [content(sent) for sent in requests] == [str(index) for index in range(1000)]
    finally:
        endpoint.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not caplog.records


def test_closing_ends_requests_and_frees_the_port(session, caplog):
    endpoint = Endpoint("tiny", 64)
    port = int(endpoint.url.rpartition(":")[2])
    with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1, port {port}"):
        Endpoint("tiny", 64, port=port)
    key = endpoint.open(session)
    unfinished = Sent(endpoint.url, key, CHAT, None, {"Content-Length": "100"})
    sent = Sent(endpoint.url, key, CHAT, HELLO)
    session.pending()
    endpoint.close()
    assert (sent.result()[0], unfinished.result()[0]) == (401, 401)
    endpoint.close()
    Endpoint("tiny", 64, port=port).close()
    assert not caplog.records


def test_a_request_that_comes_while_the_model_loads_is_not_told_that_its_key_is_wrong(session):
    endpoint = Endpoint("tiny", 64, wait_for_key=True)
    port = int(endpoint.url.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as early:
        early.sendall(b"GET /v1/models HTTP/1.1\r\nHost: any\r\nx-api-key: chosen\r\n\r\n")
        assert select.select([early], [], [], 0.3)[0] == []
        endpoint.open(session, "chosen")
        assert early.recv(12) == b"HTTP/1.1 200"
    endpoint.close()
    for _ in range(2):  # one that never got a key frees its port too
        Endpoint("tiny", 64, port=port, wait_for_key=True).close()


def test_the_exchange_needs_no_web_framework():
    code = "import sys, tailrace.endpoint.exchange; sys.exit(bool({'starlette', 'uvicorn'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=PATIENCE)
