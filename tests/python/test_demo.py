"""Whole conversations with the trained demo model, through the real client."""

import json
import subprocess
import sys

import pytest
from harness import BINARY, ROOT, Server


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    running = Server(tmp_path_factory.mktemp("demo"), model="--demo")
    yield running.client
    running.stop()


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_function_is_called_and_its_result_is_used(client, choice):
    request = json.loads((ROOT / "demo/samples/call.json").read_text()) | {"model": "any"}
    first = client.chat.completions.create(**request, tool_choice=choice).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, call.function.name) == ("tool_calls", "get_balance")
    assert json.loads(call.function.arguments) == {"account": "4411"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"balance": 1207.35}'}
    request["messages"] += [first.message, result]
    second = client.chat.completions.create(**request).choices[0]
    assert second.message.content == "The balance of account 4411 is 1207.35."
    assert second.finish_reason == "stop"


def test_thinking_streams_before_the_answer_and_a_second_turn_reuses_the_state(client):
    lists = "Which entry differs?\nLedger: fuel 45, rent 900\nBank: fuel 54, rent 900"
    messages = [{"role": "user", "content": lists}]
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(
        model="any", messages=messages, stream=True, stream_options=usage
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    thoughts = [getattr(delta, "reasoning_content", "") for delta in deltas]
    begins = next(at for at, delta in enumerate(deltas) if delta.content)
    thought, answer = "".join(thoughts[:begins]), "".join(d.content or "" for d in deltas)
    assert thought == "fuel 45 and 54: differs. rent 900 and 900: same."
    assert answer == "The entry fuel differs: 45 and 54." and not any(thoughts[begins:])
    assert chunks[-1].choices[0].finish_reason == "stop"

    messages.append({"role": "assistant", "content": answer, "reasoning_content": thought})
    messages.append({"role": "user", "content": "Label this ledger line: Taxi to the airport"})
    second = client.chat.completions.create(model="any", messages=messages)
    assert second.choices[0].message.content == "travel"
    assert second.usage.prompt_tokens_details.cached_tokens == last.usage.total_tokens - 1


def test_each_task_is_done_right_on_unseen_cases():
    script = [sys.executable, ROOT / "scripts/demo/evaluate.py", f"--millrace={BINARY}"]
    subprocess.run([*script, "--cases=20", "--only-accuracy"], check=True)
