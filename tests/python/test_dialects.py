"""The Responses and Messages APIs, with their makers' clients."""

import base64
import json

import anthropic
import openai
import papers
import pytest
from dialects import claude, message, respond
from harness import CLOSE, LETTERS, ROOT, Server, chat, millrace

CALL = json.loads((ROOT / "demo/samples/call.json").read_text())
QUESTION = CALL["messages"]
FUNCTION = CALL["tools"][0]["function"]
FLAT = {"type": "function", **FUNCTION}
TOOL = {key.replace("parameters", "input_schema"): value for key, value in FUNCTION.items()}
BALANCE = '{"balance": 1207.35}'
SAID = "The balance of account 4411 is 1207.35."
VERDICT = {"type": "object", "properties": {"fine": {"type": "boolean"}}, "required": ["fine"]}
VERDICT["additionalProperties"] = False
LISTS = "Which entry differs?\nLedger: fuel 45, rent 900\nBank: fuel 54, rent 900"
both_ways = pytest.mark.parametrize("streams", [False, True])


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("demo"), model="--demo")
    yield running
    running.stop()


def user(*content):
    return {"role": "user", "content": content[0] if len(content) == 1 else list(content)}


def encoded(content):
    return base64.b64encode(content).decode()


@both_ways
@pytest.mark.parametrize("is_stored", [False, True])
def test_a_tool_loop_of_responses(demo, streams, is_stored):
    tools = [FLAT | {"strict": False}, {"type": "web_search"}]
    first = respond(demo, streams, input=QUESTION, tools=tools, store=is_stored)
    thought, call = first.output
    assert (thought.type, call.name, json.loads(call.arguments)) == (
        "reasoning",
        "get_balance",
        {"account": "4411"},
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": BALANCE}
    if is_stored:
        history = {"previous_response_id": first.id, "input": [result]}
    else:
        history = {"input": [*QUESTION, *first.output, result]}
    second = respond(demo, streams, tools=tools, **history)
    assert (second.output_text, second.status) == (SAID, "completed")
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    assert demo.log().count("tools of type web_search are left out") == 1


@both_ways
def test_a_tool_loop_of_messages(demo, streams):
    first = message(demo, streams, messages=QUESTION, tools=[TOOL])
    thought, call = first.content
    assert (first.stop_reason, thought.type, call.input) == (
        "tool_use",
        "thinking",
        {"account": "4411"},
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": BALANCE}
    history = [*QUESTION, {"role": "assistant", "content": first.content}, user([result])]
    second = message(demo, streams, messages=history, tools=[TOOL])
    assert (second.content[-1].text, second.stop_reason) == (SAID, "end_turn")
    usage = first.usage
    before = usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens
    assert second.usage.cache_read_input_tokens >= before - 1
    assert message(demo, streams, messages=QUESTION, tools=[TOOL]).content[1].id != call.id


def test_one_conversation_is_one_request_in_all_three_dialects(start):
    server = start()
    pdf = encoded(papers.pdf(papers.lines("Total 12.50")))
    file = {"filename": "bill.pdf", "file_data": f"data:application/pdf;base64,{pdf}"}
    arguments = {"account": "7", "days": [1, {"to": 2.5}]}
    call = {"name": "get_balance", "arguments": json.dumps(arguments)}
    common = {"model": "any", "logit_bias": LETTERS}
    as_chat = common | {
        "messages": [
            {"role": "system", "content": "Be brief."},
            user({"type": "file", "file": file}, {"type": "text", "text": "Check it."}),
            {
                "role": "assistant",
                "reasoning_content": "Ask.",
                "content": "One moment.",
                "tool_calls": [{"id": "a", "function": call}, {"id": "b", "function": call}],
            },
            {"role": "tool", "tool_call_id": "b", "content": "2"},
            {"role": "tool", "tool_call_id": "a", "content": "1"},
            user("Thanks."),
        ],
        "tools": CALL["tools"],
        "reasoning_effort": "low",
        "max_tokens": 5,
    }
    as_response = common | {
        "instructions": "Be brief.",
        "input": [
            user({"type": "input_file", **file}, {"type": "input_text", "text": "Check it."}),
            {"type": "reasoning", "summary": [], "encrypted_content": "millrace1.QXNrLg=="},
            {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
            *({"type": "function_call", "call_id": id, **call} for id in "ab"),
            {"type": "function_call_output", "call_id": "b", "output": "2"},
            {"type": "function_call_output", "call_id": "a", "output": "1"},
            user("Thanks."),
        ],
        "tools": [FLAT | {"strict": False}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "max_output_tokens": 5,
    }
    source = {"type": "base64", "media_type": "application/pdf", "data": pdf}
    use = {"type": "tool_use", "name": "get_balance", "input": arguments}
    as_message = common | {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1.358.79a;"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            user(
                {"type": "document", "title": "bill.pdf", "source": source},
                {"type": "text", "text": "Check it."},
            ),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Ask.", "signature": ""},
                    {"type": "text", "text": "One moment."},
                    *(use | {"id": id} for id in "ab"),
                ],
            },
            user(
                {"type": "tool_result", "tool_use_id": "b", "content": "2"},
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "content": [{"type": "text", "text": "1"}],
                },
                {"type": "text", "text": "Thanks."},
            ),
        ],
        "tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
        "max_tokens": 5,
    }
    ids = server.call("/tokenize", as_chat)[1]["tokens"]
    assert b'<file name="bill.pdf">\nTotal 12.50\n</file>' in bytes(id for id in ids if id < 256)
    assert server.call("/v1/messages/count_tokens", as_message)[1] == {"input_tokens": len(ids)}
    assert server.call("/v1/responses/input_tokens", as_response)[1]["input_tokens"] == len(ids)
    # Only a request with the very same ids joins another.
    routes = {
        "chat/completions": as_chat,
        "responses": as_response,
        "messages?beta=true": as_message,
    }
    assert [server.call(f"/v1/{route}", body)[0] for route, body in routes.items()] == [200] * 3
    assert server.metric("joined_requests") == 2


def test_a_deferred_tool_joins_where_it_is_found_and_leaves_the_opening_alone(server):
    def cached(messages, tools):
        body = {"messages": messages, "tools": tools, "max_tokens": 1}
        return server.call("/v1/messages", body)[1]["usage"]

    search = {"name": "search", "input_schema": {"type": "object"}}
    first = cached([user("Find a tool.")], [search])
    use = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "get_balance"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found}
    history = [user("Find a tool."), {"role": "assistant", "content": [use]}, user([result])]
    tools = [search, TOOL | {"defer_loading": True}]
    assert cached(history, tools)["cache_read_input_tokens"] >= first["input_tokens"] - 1
    forced = {"tool_choice": {"type": "any"}, "messages": history, "tools": tools[1:]}
    assert server.call("/v1/messages/count_tokens", forced)[0] == 200
    assert server.call("/v1/messages/count_tokens", forced | {"messages": history[:1]})[0] == 400


def test_the_assistants_messages_in_a_row_are_one_turn(server):
    uses = [{"type": "tool_use", "id": id, "name": "get_balance", "input": {}} for id in "ab"]
    results = user([{"type": "tool_result", "tool_use_id": id, "content": "5"} for id in "ab"])

    def count(*turns):
        messages = [user("Go."), *({"role": "assistant", "content": it} for it in turns), results]
        return server.call("/v1/messages/count_tokens", {"messages": messages})[:2]

    assert count(uses[:1], uses[1:]) == count(uses) and count(uses)[0] == 200


def test_a_tool_that_is_not_allowed_is_hidden_wherever_it_was_declared(server):
    def count(*names):
        tools = [{"type": "function", "name": name, "parameters": {}} for name in names]
        items = [{"type": "additional_tools", "role": "developer", "tools": tools}, user("Go.")]
        choice = {"type": "allowed_tools", "mode": "auto", "tools": tools[:1]}
        body = {"input": items, "tool_choice": choice}
        return server.call("/v1/responses/input_tokens", body)[1]["input_tokens"]

    assert count("read", "erase") == count("read")


@both_ways
def test_namespaces_and_custom_tools_come_back_as_they_were_declared(server, streams):
    parameters = {"type": "object", "properties": {}}
    inner = {"type": "function", "name": "close", "parameters": parameters}
    tools = [
        {"type": "namespace", "name": "books", "description": "The books.", "tools": [inner]},
        {"type": "custom", "name": "patch"},
    ]
    steer = {"logit_bias": LETTERS | {str(CLOSE): 100}, "reasoning_effort": "none"}
    steer["parallel_tool_calls"] = False

    def call(tool):
        request = {"input": "Go.", "tools": [tool], "tool_choice": "required"}
        return respond(server, streams, **request, extra_body=steer).output[-1]

    closing, patching = map(call, tools)
    assert (closing.namespace, closing.name, closing.arguments) == ("books", "close", "{}")
    assert (patching.type, patching.name) == ("custom_tool_call", "patch")


@both_ways
def test_formats_stops_and_limits(demo, server, streams):
    quiet = {"reasoning_effort": "none"}
    shape = {"type": "json_schema", "schema": VERDICT}
    as_response = respond(
        server, streams, input="Judge.", text={"format": shape | {"name": "v"}}, extra_body=quiet
    )
    as_message = message(
        server,
        streams,
        messages=[user("Judge.")],
        output_config={"format": shape},
        extra_body=quiet,
    )
    assert as_response.output_text == as_message.content[0].text
    assert isinstance(json.loads(as_response.output_text)["fine"], bool)

    stopped = message(demo, streams, messages=[user(LISTS)], stop_sequences=["54.", " differs"])
    assert (stopped.content[1].text, stopped.stop_sequence) == ("The entry fuel", " differs")
    assert message(demo, streams, messages=[user(LISTS)], max_tokens=3).stop_reason == "max_tokens"
    scores = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    cut = respond(demo, streams, input=LISTS, max_output_tokens=3, **scores, extra_body=quiet)
    (part,) = cut.output[0].content
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert "".join(score.token for score in part.logprobs) == part.text != ""


def test_a_reply_that_was_cut_off_anywhere_is_continued(demo):
    def ask(messages, **more):
        reply = demo.call("/v1/chat/completions", {"messages": messages, **more})[1]
        return {"reasoning_content": ""} | reply["choices"][0]["message"], reply["usage"]

    whole, usage = ask([user(LISTS)])
    for tokens in 4, usage["completion_tokens"] - 12:
        begun, before = ask([user(LISTS)], max_tokens=tokens)
        rest, after = ask([user(LISTS), begun | {"partial": True}])
        assert after["prompt_tokens"] == before["total_tokens"]
        assert all(begun[key] + rest[key] == whole[key] for key in ("content", "reasoning_content"))
        vllm = {"continue_final_message": True, "add_generation_prompt": False}
        assert ask([user(LISTS), begun], **vllm)[0] == rest
    blocks = [
        {"type": "thinking", "thinking": begun["reasoning_content"], "signature": ""},
        {"type": "text", "text": begun["content"]},
    ]
    reply = message(demo, True, messages=[user(LISTS), {"role": "assistant", "content": blocks}])
    assert [block.text for block in reply.content] == [rest["content"]]


def test_a_continued_reply_stays_within_its_format(server):
    def ask(begun):
        request = chat("Judge.", response_format={"type": "json_schema", "schema": VERDICT})
        request["messages"].append({"role": "assistant", "content": begun, "partial": True})
        return server.call("/v1/chat/completions", request)

    rest = ask('{"fine": t')[1]["choices"][0]["message"]["content"]
    assert json.loads('{"fine": t' + rest) == {"fine": True}
    assert "does not fit the format" in ask('{"other"')[1]["error"]["message"]


def test_stored_responses_outlast_a_restart_until_they_are_erased(start, tmp_path):
    steer = {"max_output_tokens": 4, "extra_body": {"logit_bias": LETTERS}}
    server = start()
    first = respond(server, True, input="Remember this.", **steer)
    private = respond(server, False, input="Not this.", store=False, **steer)
    server.stop()
    (file,) = (tmp_path / "home/responses").iterdir()
    assert file.stat().st_mode & 0o077 == 0

    server = start()
    assert server.client.responses.retrieve(first.id).output == first.output
    second = respond(server, False, input="And this.", previous_response_id=first.id, **steer)
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    spelled = [user("Remember this."), *references, user("And this.")]
    assert respond(server, False, input=spelled, **steer).usage == second.usage
    bad = {"previous_response_id": second.id, "input": [user("Hi"), {"role": "user"}]}
    assert server.call("/v1/responses", bad)[1]["error"]["param"] == "input[1].content"
    server.client.responses.delete(second.id)
    for gone in second.id, private.id, "../responses/" + first.id:
        with pytest.raises(openai.NotFoundError):
            server.client.responses.retrieve(gone)
    millrace("states", "--erase", "--model-root=model", cwd=tmp_path)
    with pytest.raises(openai.BadRequestError, match="is not stored"):
        respond(server, False, input="More.", previous_response_id=first.id)

    for keeping, is_stored in ("memory", True), ("off", False):
        server = start(f"--states={keeping}")
        response = respond(server, False, input="Hi", **steer)
        assert (
            response.store == (server.call(f"/v1/responses/{response.id}")[0] == 200) == is_stored
        )
    assert not (tmp_path / "home/responses").exists()


def test_a_long_conversation_does_not_push_its_opening_off_the_disk(start, tmp_path):
    def ask(server, messages):
        body = {"system": "Be brief. " * 30, "tools": [TOOL], "messages": messages, "max_tokens": 1}
        return server.call("/v1/messages", body)[1]["usage"]

    server = start()
    opening = ask(server, [user("")])["input_tokens"]
    server.stop()
    size = sum(path.stat().st_size for path in tmp_path.glob("model/millrace/states/*/*"))
    server = start(f"--states-size={2 * size}")
    for turns in range(1, 13):
        ask(server, [user(f"Question number {turn}.") for turn in range(turns)])
    server.stop()
    assert ask(start(), [user("Another.")])["cache_read_input_tokens"] > 0.9 * opening


def test_each_api_has_its_own_errors_and_either_header_takes_the_key(start):
    server = start("--api-key=k3y")
    request = {"model": "any", "max_tokens": 1, "messages": [user("Hi")]}
    assert claude(server, api_key="k3y").messages.create(**request).usage.output_tokens == 1
    assert [model.id for model in claude(server, api_key="k3y").models.list()] == ["made-up"]
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude(server).messages.create(**request)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )

    def refusal(route, body):
        status, reply = server.call(route, body, {"x-api-key": "k3y"})
        assert status == 400 and (reply.get("type") == "error") == ("messages" in route)
        return reply["error"]["message"]

    linked = {"type": "url", "url": f"{server.url}/health"}
    broken = {"type": "base64", "data": encoded(b"%PDF-1.4 cut")}
    use = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
    for messages, cause in [
        ([], "`messages` is missing"),
        ([user("x" * 20_000_000)], "prompt is too long"),
        ([user([{"type": "image", "source": linked}])], "`messages[0].content[0].source` has no"),
        ([user([{"type": "document", "source": broken}])], "content[0]` cannot be used: the file"),
        ([user([use])], "`messages[0].content[0]` does not belong"),
        ([user("Hi"), {"role": "assistant", "content": [use]}], "has calls or pictures"),
        ([{"role": "tool", "content": ""}], "`messages[0].role`"),
    ]:
        assert cause in refusal("/v1/messages", {"messages": messages})
    for body, cause in [
        ({}, "`input` is missing"),
        ({"input": "Hi", "background": True}, "`background` is not supported"),
        ({"input": [{"type": "compaction"}]}, "`input[0].type` is not supported"),
        ({"input": [user([{"type": "input_file", "file_id": "f"}])]}, "fetches nothing"),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "`input` has a tool result"),
        ({"input": "Hi", "tools": [{"type": "function"}]}, "`tools[0].name` is missing"),
        ({"input": "Hi", "tool_choice": {"type": "web_search"}}, "`tool_choice` must be"),
    ]:
        assert cause in refusal("/v1/responses", body)


def test_a_batch_takes_responses(tmp_path):
    line = {"custom_id": "a", "url": "/v1/responses", "body": {"input": LISTS}}
    lines = [line, line | {"custom_id": "b"}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    millrace("batch", "--demo", "in.jsonl", "--output=out.jsonl", cwd=tmp_path)
    outputs = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    one, other = (
        openai.types.responses.Response.model_validate(it["response"]["body"], strict=True)
        for it in outputs
    )
    assert one.output_text == other.output_text == "The entry fuel differs: 45 and 54."
    assert one.output[1].id != other.output[1].id
