"""Enforced output on made-up weights, judged by an independent validator."""

import json

import jsonschema
import pytest
from harness import CLOSE, ROOT, Server, chat, millrace

SCHEMAS = json.loads((ROOT / "tests/data/schemas.json").read_text())
EMITTED = sorted((ROOT / "tests/data/emitted").glob("*.jsonl"))
SEEDS = 200
# Without a liking for what ends things, made-up weights would pad for ever.
ENDERS = {str(byte): 4 for byte in (*b'",]}', CLOSE)} | {str(byte): -4 for byte in b" \t\r\n"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A model so small that half a million tokens take little time."""
    directory = tmp_path_factory.mktemp("small")
    config = json.loads((ROOT / "src/checkpoint/synth/presets/tiny.config.json").read_text())
    text = config["text_config"]
    text |= {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "num_experts": 4,
        "num_experts_per_token": 2,
    }
    text["linear_attn_config"] |= {"kda_layers": [1, 2], "full_attn_layers": []}
    text["linear_attn_config"] |= {"num_heads": 1, "head_dim": 32}
    (directory / "config.json").write_text(json.dumps(config))
    millrace("synth", "--config=config.json", "model", cwd=directory)
    running = Server(directory, "--states=off")
    yield running
    running.stop()


def replies(server, **fields):
    """Each choice has its own draws, so a seed with a hundred choices stands for a hundred seeds."""
    for seed in range(SEEDS // 100):
        request = chat(
            "Go", n=100, seed=seed, temperature=1, max_tokens=400, logit_bias=ENDERS, **fields
        )
        status, reply = server.call("/v1/chat/completions", request)
        assert status == 200, reply
        yield from (
            choice["message"] for choice in reply["choices"] if choice["finish_reason"] != "length"
        )


def assert_valid(texts, schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    assert len(texts) >= 0.9 * SEEDS
    for text in texts:
        validator.validate(json.loads(text))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_reply_that_finishes_is_valid(server, schema):
    response_format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    assert_valid(
        [message["content"] for message in replies(server, response_format=response_format)], schema
    )


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_call_that_finishes_has_valid_arguments(server, schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    messages = replies(server, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert_valid(
        [message["tool_calls"][0]["function"]["arguments"] for message in messages], schema
    )


def as_response(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def as_tool(schema):
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    return {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.parametrize("form", [as_response, as_tool])
@pytest.mark.parametrize("library", EMITTED, ids=lambda path: path.stem)
def test_replies_to_what_pydantic_and_zod_emit_are_valid_against_the_original(
    server, library, form
):
    cases = [json.loads(line) for line in library.read_text().splitlines()]
    finished = set()
    for case in cases:
        schema = case["schema"]
        request = chat("Go", n=6, seed=1, temperature=1, max_tokens=200, logit_bias=ENDERS)
        status, reply = server.call("/v1/chat/completions", request | form(schema))
        assert status == 200, (case["name"], reply)
        # Python cannot read such patterns.
        if any(part in json.dumps(schema) for part in ("\\p{", "\\w-.")):
            continue
        validator = jsonschema.validators.validator_for(schema)(schema)
        for choice in reply["choices"]:
            if choice["finish_reason"] != "length":
                message = choice["message"]
                text = message["content"] or message["tool_calls"][0]["function"]["arguments"]
                assert validator.is_valid(json.loads(text)), (case["name"], text)
                finished.add(case["name"])
    # Noise seldom finds the end of a pattern such as `.*\\.pdf$`.
    assert len(finished) >= 0.8 * len(cases)


def test_the_command_line_takes_such_a_schema_and_half_a_surrogate_pair(tmp_path):
    code = {"type": "string", "pattern": "^(?![0-8])[0-9]$", "description": "Cut \ud83c"}
    (tmp_path / "schema").write_text(json.dumps(code))
    (tmp_path / "messages").write_text(json.dumps(chat("Cut \ud83c")))
    flags = ["--demo", "--messages=messages", "--schema=schema", "--states=off"]
    assert json.loads(millrace("run", *flags, cwd=tmp_path)) == "9"
