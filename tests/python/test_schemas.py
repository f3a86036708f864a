"""Enforced output on made-up weights, judged by an independent validator."""

import json

import jsonschema
import pytest
from harness import CLOSE, ROOT, chat

SCHEMAS = json.loads((ROOT / "tests/data/schemas.json").read_text())
SEEDS = 200
# Without a liking for what ends things, made-up weights would pad for ever.
ENDERS = {str(byte): 4 for byte in (*b'",]}', CLOSE)} | {str(byte): -4 for byte in b" \t\r\n"}


def replies(server, **fields):
    """Each choice has its own draws, so a seed with a hundred choices stands for a hundred seeds."""
    for seed in range(SEEDS // 100):
        request = chat("Go", n=100, seed=seed, temperature=1, max_tokens=400, logit_bias=ENDERS, **fields)
        status, reply = server.call("/v1/chat/completions", request)
        assert status == 200, reply
        yield from (choice["message"] for choice in reply["choices"] if choice["finish_reason"] != "length")


def assert_valid(texts, schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert len(texts) >= 0.9 * SEEDS
    for text in texts:
        validator.validate(json.loads(text))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_reply_that_finishes_is_valid(server, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert_valid([message["content"] for message in replies(server, response_format=response_format)], schema)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_call_that_finishes_has_valid_arguments(server, schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    messages = replies(server, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert_valid([message["tool_calls"][0]["function"]["arguments"] for message in messages], schema)
