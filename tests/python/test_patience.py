"""Slow replies arrive, and a client that leaves loses nothing."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import anthropic
import openai
import pytest
from dialects import claude
from harness import LETTERS, chat, events, wait_until

LONG = "Long. " * 50
# A long prompt reads all 10 MB of experts, which takes seven seconds.
SLOW = "--max-read-rate=model/k3-experts=1.5MB/s"


def test_every_kind_of_client_is_kept_waiting_past_its_time_out(start):
    server = start(SLOW)
    gpt, opus = server.client.with_options(timeout=4.5), claude(server, timeout=4.5)
    request = {"model": "any", "messages": [{"role": "user", "content": LONG}], "max_tokens": 1}
    as_response = {"model": "any", "input": LONG, "max_output_tokens": 1}
    with ThreadPoolExecutor(5) as pool:
        chatted = pool.submit(gpt.chat.completions.create, **request)
        responded = pool.submit(gpt.responses.create, **as_response)
        said = pool.submit(opus.messages.create, **request)
        responding = pool.submit(list, gpt.responses.create(**as_response, stream=True))
        saying = pool.submit(list, opus.messages.create(**request, stream=True))
    tokens = chatted.result().usage.prompt_tokens
    assert responded.result().usage.input_tokens == said.result().usage.input_tokens == tokens
    assert [event.type for event in responding.result()].count("response.in_progress") >= 4
    deltas = [event.delta for event in saying.result() if event.type == "content_block_delta"]
    assert [getattr(delta, "thinking", None) for delta in deltas[:3]] == [""] * 3
    assert server.metric("rows") == tokens and "the client left" not in server.log()


def test_a_late_failure_never_passes_for_an_answer(start):
    server = start(SLOW)
    request = chat(LONG, max_tokens=1)
    responding = server.client.responses.create(model="any", input=LONG, stream=True)
    saying = claude(server).messages.create(
        model="any", messages=request["messages"], max_tokens=1, stream=True
    )
    whole = server.send("/v1/chat/completions", request).getresponse()
    server.stop()
    with pytest.raises(http.client.IncompleteRead) as cut:
        whole.read()
    assert cut.value.partial.strip().startswith(b"error: the server is shutting down")
    seen = []
    with pytest.raises(openai.APIError, match="shutting down"):
        seen.extend(event.type for event in responding)
    assert seen[-1] == "response.failed"
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(saying)


def test_a_client_that_comes_back_later_goes_on_from_its_tokens(start):
    server = start("--draft=off", "--states=memory")
    request = chat("Go on.", max_tokens=1500, logit_bias=LETTERS)
    connection = server.send("/v1/chat/completions", request | {"stream": True})
    stream = connection.getresponse()
    begun = "".join(
        it["choices"][0]["delta"].get("content", "") for it in islice(events(stream), 30)
    )
    stream.close()
    connection.close()
    wait_until(lambda: "the client left" in server.log())
    server.wait_idle()
    assert server.metric("generated_tokens") < 1500
    text = server.call("/v1/chat/completions", request)[1]["choices"][0]["message"]["content"]
    # The pass that was in flight may have chosen a token that nobody heard of.
    assert text.startswith(begun) and 1500 <= server.metric("generated_tokens") <= 1502


def test_an_agent_that_asks_again_joins_its_own_sample_and_nobody_else_does(start):
    server = start(SLOW, "--draft=off")
    request = chat(LONG, max_tokens=20, temperature=2, logit_bias=LETTERS)
    connection = server.send("/v1/messages", request | {"stream": True})
    connection.getresponse().close()
    connection.close()
    wait_until(lambda: "the client left" in server.log())
    retry = server.call("/v1/messages", request)[1]
    assert server.metric("rows") == retry["usage"]["input_tokens"] + 19
    other = json.load(server.send("/v1/messages", request).getresponse())
    assert other["content"] != retry["content"] and server.metric("joined_requests") == 1
