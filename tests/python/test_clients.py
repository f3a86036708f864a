"""The clients that people have. The openai client validates nothing, so `checked` does."""

import json
import math
import typing

import openai
import pydantic
import pytest
from harness import CLOSE, LETTERS, chat, events, millrace
from langchain_openai import ChatOpenAI
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

ENDS_SOON = {str(CLOSE): 8}
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}, "hourly": {"type": "boolean"}},
            "required": ["city", "hourly"],
        },
    },
}


class Verdict(pydantic.BaseModel):
    """Whether an entry is right."""

    label: typing.Literal["fine", "wrong"]
    certain: bool | None


def checked(reply, kind):
    return kind.model_validate(reply.to_dict(), strict=True)


def whole_and_streamed(server, request):
    """Returns the whole reply, having checked that its stream joins to the same."""
    whole = checked(server.client.chat.completions.create(**request), ChatCompletion)
    stream = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    chunks = [checked(chunk, ChatCompletionChunk) for chunk in stream]
    assert chunks[-1].choices == [] and chunks[-1].usage.total_tokens == whole.usage.total_tokens
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert [part.finish_reason for part in parts if part.finish_reason] == [
            choice.finish_reason
        ]
        for key in ("content", "reasoning_content"):
            joined = "".join(getattr(part.delta, key, None) or "" for part in parts)
            assert joined == (getattr(choice.message, key, None) or "")
        calls = [call for part in parts for call in part.delta.tool_calls or []]
        assert [(call.index, call.function.arguments) for call in calls] == [
            (index, call.function.arguments)
            for index, call in enumerate(choice.message.tool_calls or [])
        ]
        scores = [score for part in parts if part.logprobs for score in part.logprobs.content]
        assert scores == (choice.logprobs.content if choice.logprobs else [])
    return whole


def test_thinking_then_an_answer_with_usage(server):
    request = chat("Hello", max_tokens=60, logit_bias=LETTERS, extra_body={"thinking_budget": 7})
    reply = whole_and_streamed(server, request | {"reasoning_effort": "medium"})
    (choice,) = reply.choices
    assert len(choice.message.reasoning_content) == 7 and choice.message.content.isalpha()
    assert (choice.finish_reason, reply.model, reply.usage.completion_tokens) == (
        "length",
        "any",
        60,
    )
    assert 7 <= reply.usage.completion_tokens_details.reasoning_tokens < 20
    count = server.call("/tokenize", chat("Hello", reasoning_effort="high"))[1]["count"]
    assert reply.usage.prompt_tokens == count


def test_choices_seeds_stops_and_log_probabilities(server):
    request = chat("Vary", max_tokens=20, temperature=1.5, seed=-3, n=3, logit_bias=LETTERS)
    reply = whole_and_streamed(server, request | {"logprobs": True, "top_logprobs": 4})
    texts = [choice.message.content for choice in reply.choices]
    assert len(set(texts)) == 3
    scores = reply.choices[1].logprobs.content
    assert "".join(score.token for score in scores) == texts[1]
    assert all(0 < sum(math.exp(top.logprob) for top in score.top_logprobs) < 1 for score in scores)
    stop = texts[0][8:11]
    (cut,) = whole_and_streamed(server, request | {"n": 1, "stop": [stop]}).choices
    assert (cut.message.content, cut.finish_reason) == (texts[0].split(stop)[0], "stop")
    unseeded = [server.client.chat.completions.create(**request | {"seed": None}) for _ in range(2)]
    assert unseeded[0].choices != unseeded[1].choices


def test_a_tool_round_trip_reuses_its_state(server):
    request = chat("Weather?", tools=[WEATHER], tool_choice="required", logit_bias=ENDS_SOON)
    first = whole_and_streamed(server, request)
    message = first.choices[0].message
    assert (first.choices[0].finish_reason, message.content) == ("tool_calls", None)
    assert json.loads(message.tool_calls[0].function.arguments)["city"] in ("Oslo", "Lima")
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": "21"} for call in message.tool_calls
    ]
    request |= {
        "messages": [*request["messages"], message, *results],
        "tool_choice": "auto",
        "max_tokens": 3,
    }
    cached = server.client.chat.completions.create(
        **request
    ).usage.prompt_tokens_details.cached_tokens
    assert 0.5 * first.usage.prompt_tokens < cached < first.usage.prompt_tokens


def test_a_pydantic_model_is_enforced(server):
    reply = server.client.chat.completions.parse(**chat("Judge"), response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_completions_echo_and_score_as_run_does(server):
    directory = server.log_path.parent
    flags = [
        "--model-root=model",
        "--ids=72,105,33",
        "--max-new=4",
        "--json",
        "--top=2",
        "--logprobs=0",
    ]
    run = json.loads(millrace("run", *flags, cwd=directory))
    request = {"model": "x", "prompt": ["Hi!", [72, 105, 33]], "max_tokens": 4}
    reply = checked(server.client.completions.create(**request, logprobs=2), Completion)
    assert [(choice.index, choice.text) for choice in reply.choices] == [
        (0, run["text"]),
        (1, run["text"]),
    ]
    assert reply.choices[0].logprobs.token_logprobs == [
        token["logprob"] for token in run["logprobs"]
    ]
    stream = server.client.completions.create(**request | {"prompt": "Hi!"}, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == "Hi!" + run["text"]

    scored = server.client.completions.create(
        model="x", prompt="Hi!", max_tokens=0, echo=True, logprobs=2
    )
    logprobs = scored.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset, logprobs.token_logprobs[0]) == (
        ["H", "i", "!"],
        [0, 1, 2],
        None,
    )
    assert max(logprobs.top_logprobs[2].values()) == pytest.approx(run["top_logprobs"][1][0])


def test_models_and_routes_with_and_without_v1(server):
    (model,) = server.client.models.list().data
    assert checked(model, Model).id == "made-up"
    assert server.client.models.retrieve("moonshotai/Kimi-K3").id == "moonshotai/Kimi-K3"
    assert (
        server.call("/models")[0]
        == server.call("/chat/completions", chat("x", max_tokens=1))[0]
        == 200
    )
    assert server.call("/tokenize", {"prompt": "a<|open|>"})[1]["tokens"] == [97, 259]


def test_harmless_fields_pass_and_others_are_named(server):
    extras = {
        "user": "u",
        "store": False,
        "metadata": {},
        "suffix": "",
        "min_tokens": 0,
        "top_k": -1,
        "stop": None,
    }
    assert (
        server.call(
            "/v1/chat/completions",
            chat("x", max_tokens=10**30, stop_sequences=None, logit_bias={"258": 100}) | extras,
        )[0]
        == 200
    )
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    cases = [
        ({"messages": image}, "messages[0].content[0]"),
        ({"temperature": 3}, "temperature"),
        ({"n": 129}, "n"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"extra_body": {"guided_regex": "a+"}}, "guided_regex"),
        ({"logit_bias": {"512": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"not": {}, "minItems": "x"}},
                }
            },
            "response_format",
        ),
    ]
    for fields, param in cases:
        with pytest.raises(openai.BadRequestError) as refusal:
            server.client.chat.completions.create(**chat("x") | fields)
        assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    with pytest.raises(openai.NotFoundError):
        server.client.embeddings.create(model="x", input="x")


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}])
def test_a_time_out_shorter_than_the_prompt_costs_one_prompt(start, sampling):
    # The prompt reads all 10 MB of experts, which takes five seconds.
    server = start("--max-read-rate=model/k3-experts=2MB/s")
    impatient = server.client.with_options(timeout=1, max_retries=8)
    reply = impatient.chat.completions.create(**chat("Long. " * 50, max_tokens=1, **sampling))
    assert server.log().count("the client left") >= 2
    assert server.metric("rows") == reply.usage.prompt_tokens


def test_a_slow_prompt_has_headers_at_once_and_then_progress(start):
    server = start("--max-read-rate=model/k3-experts=2MB/s")
    response = server.send(
        "/v1/chat/completions", chat("Long. " * 50, max_tokens=1, stream=True)
    ).getresponse()
    assert server.metric("passes") == 0
    *chunks, done = events(response)
    beats = [
        ChatCompletionChunk.model_validate(chunk).prompt_progress
        for chunk in chunks
        if "prompt_progress" in chunk
    ]
    processed = [beat["processed"] for beat in beats]
    assert (
        done is None
        and len(beats) >= 3
        and processed == sorted(processed)
        and processed[0] < processed[-1]
    )


def test_langchain(server):
    model = ChatOpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        model="kimi-k3",
        reasoning_effort="none",
        max_retries=0,
    )
    plain = model.bind(max_tokens=9, logit_bias=LETTERS)
    assert (
        plain.invoke("Hi").content == "".join(chunk.content for chunk in plain.stream("Hi")) != ""
    )
    for method in ("json_schema", "function_calling"):
        assert isinstance(
            model.with_structured_output(Verdict, method=method).invoke("Judge"), Verdict
        )
    (call,) = model.bind_tools([WEATHER], tool_choice="weather").invoke("Weather?").tool_calls
    assert call["name"] == "weather" and isinstance(call["args"]["hourly"], bool)


def test_half_a_surrogate_pair_is_read_as_the_replacement_character(server):
    def tokens(half):
        call = {"id": "c", "function": {"name": "f", "arguments": json.dumps({"note": half})}}
        messages = [
            {"role": "user", "content": f"Lunch {half}"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": f"{half} 🍕"},
        ]
        return server.call("/tokenize", {"messages": messages})[1]["tokens"]

    assert tokens("\ud83c") == tokens("\udf55") == tokens("\ufffd") != tokens("?")


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize("fields", [{"Content": "Hi"}, {"content": None}])
def test_a_message_without_content_is_refused_by_its_place(server, role, fields):
    messages = [{"role": "user", "content": ""}, {"role": role, **fields}]
    status, reply = server.call("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    if (role, fields) == ("assistant", {"content": None}):
        # The API itself spells an empty reply so, and clients send it back.
        assert status == 200
    else:
        assert (status, reply["error"]["param"]) == (400, "messages[1].content")
