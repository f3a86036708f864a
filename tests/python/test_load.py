"""Many clients, rude clients, and faults."""

import contextlib
import json
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from harness import LETTERS, chat, events, wait_until
from prometheus_client.openmetrics.parser import text_string_to_metric_families

CHAT = "/v1/chat/completions"


def mixed_request(seed):
    dice = random.Random(seed)
    text = dice.choice(["", "A shared rubric. " * 6]) + f"Item {seed}. " * dice.randint(1, 12)
    fields = {
        "max_tokens": dice.randint(30, 60),
        "seed": seed,
        "temperature": dice.choice([0, 1]),
        "stream": seed % 2 == 0,
    }
    fields |= {"n": dice.choice([1, 1, 2]), "logit_bias": LETTERS}
    if seed % 4 == 1:
        return "/v1/completions", {"prompt": text, "logprobs": 1, **fields}
    return CHAT, chat(
        text, **fields, **dice.choice([{}, {"response_format": {"type": "json_object"}}])
    )


def answer(server, seed):
    path, request = mixed_request(seed)
    response = server.send(path, request).getresponse()
    assert response.status == 200
    if not request["stream"]:
        return json.loads(response.read())["choices"]
    *chunks, _ = events(response)
    choices = [
        choice for chunk in chunks if "prompt_progress" not in chunk for choice in chunk["choices"]
    ]
    return sorted(choices, key=lambda choice: choice["index"])


def drop_midway(server, seed):
    path, request = mixed_request(seed)
    before = server.metric("generated_tokens")
    connection = server.send(path, request | {"max_tokens": 10**6, "response_format": None})
    wait_until(lambda: server.metric("generated_tokens") > before + 10 * seed)
    connection.close()


def test_64_requests_with_a_third_dropped_get_their_solo_answers(start):
    server = start("--states=off", "--response-memo-entries=0")
    kept = [seed for seed in range(64) if seed % 3]
    alone = [answer(server, seed) for seed in kept]
    server.wait_idle()
    level, passes = server.metric("resident_bytes"), server.metric("passes")
    with ThreadPoolExecutor(64) as pool:
        futures = [
            pool.submit(answer if seed % 3 else drop_midway, server, seed) for seed in range(64)
        ]
        peak, probes = level, 0
        while not all(future.done() for future in futures):
            assert server.call("/health") == (200, {"status": "ok"})
            peak, probes = max(peak, server.metric("resident_bytes")), probes + 1
    assert [future.result() for future in futures if future.result()] == alone
    server.wait_idle()
    assert probes > 10 and server.log().count("the client left") == 22
    assert server.metric("passes") - passes < passes / 2, "they shared their passes"
    assert peak > level + 30e6
    wait_until(lambda: server.metric("resident_bytes") < level + 10e6, 10)


def test_a_client_that_stops_reading_stalls_nobody(start):
    server = start()
    with socket.socket() as idle:
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        idle.connect(("127.0.0.1", server.port))
        # Some 10 MB of events, which no socket's buffers hold.
        body = json.dumps(
            chat(
                "x",
                n=64,
                max_tokens=100,
                logprobs=True,
                top_logprobs=20,
                logit_bias=LETTERS,
                stream=True,
            )
        )
        idle.sendall(
            f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: server.metric("generated_tokens") == 6400)
        assert server.call(CHAT, chat("y", max_tokens=5))[0] == 200
        assert server.log().count("[request]") == 1


@pytest.mark.parametrize(
    "opening",
    [
        b"",
        b"GET /health HTTP/1.1\r\nHo",
        b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{",
    ],
)
def test_stalled_connections_make_way_and_a_request_that_waits_is_kept(start, opening):
    server = start(wrapper=["prlimit", "--nofile=200"])
    waiting = server.send(CHAT, chat("x", logit_bias=LETTERS))
    wait_until(lambda: server.metric("generated_tokens") > 0)
    with contextlib.ExitStack() as stack:
        for _ in range(210):
            stalled = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            stalled.sendall(opening)
        assert server.call(CHAT, chat("y", max_tokens=5))[0] == 200
        server.stop()
    response = waiting.getresponse()
    assert any(b"shutting down" in piece for piece in iter(response.read1, b""))


def test_requests_that_wait_leave_room_for_a_probe(start):
    server = start(wrapper=["prlimit", "--nofile=160"])
    request = chat("x", logit_bias=LETTERS, stream=True)
    responses = [server.send(CHAT, request).getresponse() for _ in range(16)]
    assert [response.status for response in responses] == [200] * 14 + [429] * 2
    assert server.call("/health")[0] == 200


def test_an_identical_request_joins_or_is_answered_from_the_memo(start):
    server = start("--states=off")
    request = chat("A secret.", max_tokens=200, logit_bias=LETTERS)
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda _: server.call(CHAT, request)[1]["choices"], range(3)))
    assert (
        server.call(CHAT, request | {"user": "other"})[1]["choices"]
        == replies[0]
        == replies[1]
        == replies[2]
    )
    assert (server.metric("generated_tokens"), server.metric("joined_requests")) == (200, 3)
    assert (
        "secret" not in server.log()
        and replies[0][0]["message"]["content"][:20] not in server.log()
    )
    text = server.send("/metrics").getresponse().read().decode()
    assert "millrace_drive_bytes" in [
        family.name for family in text_string_to_metric_families(text)
    ]


def test_a_refusal_is_the_clients_fault_in_a_stream_and_from_the_memo_too(start):
    server = start("--memory=150MB", "--threads=1")
    # The prompt fits, and only the engine knows that its scores do not.
    context = server.call("/v1/models")[1]["data"][0]["max_model_len"]
    request = {"prompt": [7] * (context - 10), "max_tokens": 1, "echo": True, "logprobs": 20}
    stream = server.send("/v1/completions", request | {"stream": True}).getresponse()
    refusal = list(events(stream))[-1]
    assert refusal["error"]["type"] == "invalid_request_error"
    for change in [{}, {"stream": True}, {"temperature": 1}]:
        assert server.call("/v1/completions", request | change) == (400, refusal)
    assert (server.metric("joined_requests"), server.metric("failed_requests")) == (2, 0)


def test_a_full_queue_is_a_429_and_sigterm_ends_replies_with_an_error(start):
    server = start("--queue=0")
    stream = events(server.send(CHAT, chat("x", logit_bias=LETTERS, stream=True)).getresponse())
    wait_until(lambda: server.metric("generated_tokens") > 20)
    busy = server.send(CHAT, chat("y")).getresponse()
    assert (busy.status, busy.headers["Retry-After"], json.load(busy)["error"]["code"]) == (
        429,
        "1",
        "server_busy",
    )
    server.process.send_signal(signal.SIGTERM)
    assert "shutting down" in list(stream)[-1]["error"]["message"]
    assert server.process.wait(30) == 0


def test_a_drive_that_fails_mid_reply_is_an_error_and_never_a_stop(start, tmp_path):
    server = start("--max-read-rate=model/k3-experts=2MB/s", "--states=off")
    experts, away = tmp_path / "model/k3-experts", tmp_path / "away"
    stream = server.client.completions.create(
        model="x", prompt="x", stream=True, temperature=2, max_tokens=500, logit_bias=LETTERS
    )
    chunks = []
    with pytest.raises(openai.APIError, match="no drive has a good copy"):
        for chunk in stream:
            chunks.append(chunk.choices[0])
            if chunk.choices[0].text and experts.exists():
                experts.rename(away)
    assert any(choice.text for choice in chunks) and not any(
        choice.finish_reason for choice in chunks
    )
    with pytest.raises(openai.InternalServerError, match="k3-experts"):
        server.client.chat.completions.create(**chat("Something else entirely", max_tokens=5))
    away.rename(experts)
    assert server.call(CHAT, chat("Something else entirely", max_tokens=5))[0] == 200


def test_keys_origins_and_hosts(start):
    server = start(
        "--allow-origin=http://ui.test", "--allow-host=proxy.test", env={"MILLRACE_API_KEY": "k3y"}
    )
    key = {"Authorization": "Bearer k3y"}
    cases = [
        ("/health", {}, 200),
        ("/v1/models", {}, 401),
        ("/status", {"Authorization": "Bearer k3"}, 401),
        ("/v1/models", key, 200),
        ("/v1/models", key | {"Origin": "http://other.test"}, 403),
        ("/v1/models", key | {"Origin": "null"}, 403),
        ("/v1/models", key | {"Origin": server.url}, 200),
        ("/health", {"Host": "other.test", "Origin": "http://other.test"}, 403),
        ("/health", {"Host": "127.0.0.1.other.test"}, 403),
        ("/health", {"Host": "proxy.test:443"}, 200),
        ("/health", {"Host": "[::1]:8000"}, 200),
    ]
    assert [server.call(path, headers=headers)[0] for path, headers, _ in cases] == [
        status for *_, status in cases
    ]
    asking = {"Origin": "http://ui.test", "Access-Control-Request-Headers": "authorization"}
    allowed = server.send(CHAT, headers=asking, method="OPTIONS").getresponse().headers
    assert (allowed["Access-Control-Allow-Origin"], allowed["Access-Control-Allow-Headers"]) == (
        "http://ui.test",
        "authorization",
    )
    assert "k3y" not in server.log() and "no API key" not in server.log()
    assert "no API key" in start("--host=0.0.0.0").log()


def malformed(dice):
    """A body that is certain to be wrong."""
    good = json.dumps(chat("Hello", max_tokens=1)).encode()
    junk = dice.choice([[[]], {"a": {}}, "text", 2.5, -7.5])
    field = dice.choice(
        [
            "messages",
            "n",
            "max_tokens",
            "tools",
            "tool_choice",
            "response_format",
            "stream",
            "top_logprobs",
            "reasoning_effort",
            "logit_bias",
            "temperature",
        ]
    )
    return dice.choice([
        good[: dice.randrange(len(good))],
        dice.randbytes(dice.randrange(2, 300)),
        good.replace(b"Hello", b"\xff\\ud800"),
        json.dumps(chat("Hello") | {field: junk}).encode(),
        json.dumps(chat("Hello") | {"messages": [{"role": "user", dice.choice(["role", "content", "name"]): [[]]}]}).encode(),
        b'{"messages":' + dice.choice([b"[", b'{"a":']) * dice.randrange(70, 200_000),
        json.dumps(dice.choice([None, 5, [], "x"])).encode(),
    ])  # fmt: skip


def oversized():
    def with_schema(schema):
        return json.dumps(
            chat("x", response_format={"type": "json_schema", "json_schema": {"schema": schema}})
        ).encode()

    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {
        "d40": {"anyOf": [{"type": "null"}, {"maxLength": 1}]}
    }
    yield b" " * (129 << 20), 413
    yield json.dumps(chat("word " * 25_000_000)).encode(), 400
    yield json.dumps(chat("word " * 300_000)).encode(), 400
    yield b'{"messages":[' + b"0," * 50_000_000 + b"0]}", 400
    yield b'{"messages":[' + b'{"role":"user","content":""},' * 60_000 + b"{}]}", 400
    yield json.dumps(chat("x", stop=["y" * 300])).encode(), 400
    yield json.dumps(chat("word " * 20_000, n=128)).encode(), 400
    yield with_schema({"enum": [f"{n:020}" for n in range(60_000)]}), 400
    yield with_schema({"$ref": "#/$defs/d0", "$defs": doubling}), 400
    yield with_schema({"type": "array", "minItems": 10**9}), 400
    yield (
        with_schema({"type": "string", "pattern": "(a{1000}){1000}{1000}(", "minLength": 10**9}),
        400,
    )


def test_malformed_and_oversized_requests_get_a_4xx_under_a_memory_cap(start):
    server = start("--memory=700MB", "--threads=2", wrapper=["prlimit", "--data=700000000"])
    dice = random.Random(1)
    for body in (malformed(dice) for _ in range(500)):
        status, reply = server.call(CHAT, body)
        assert status == 400 and reply["error"]["message"], body[:300]
    for body, expected in oversized():
        status, reply = server.call(CHAT, body)
        assert status == expected, (body[:200], reply)
    assert (
        server.call(CHAT, chat("word " * 300_000))[1]["error"]["code"] == "context_length_exceeded"
    )

    statuses, huge = [], json.dumps(chat("word " * 8_000_000)).encode()
    senders = [
        threading.Thread(target=lambda: statuses.append(server.call(CHAT, huge)[0]))
        for _ in range(12)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, senders))
    assert len(statuses) == 12 and set(statuses) <= {400, 429}
    padded = json.dumps(chat("x", max_tokens=1)).encode() + b" " * (127 << 20)
    assert server.call(CHAT, padded)[0] == 200


def test_usage_and_metrics_count_the_drafts_which_change_no_reply(start):
    request = chat("Go on", max_tokens=200, logit_bias={"97": 100})
    plain, drafting = start("--draft=off", "--states=off"), start("--states=off")
    expected, found = (server.call(CHAT, request)[1] for server in [plain, drafting])
    details = found["usage"]["completion_tokens_details"]
    assert found["choices"] == expected["choices"] and plain.metric("drafts_proposed") == 0
    drafting.wait_idle()
    for name in ["drafts_proposed", "drafts_accepted"]:
        assert details[name] == drafting.metric(name) > 0
