"""Strict clients of the Responses and Messages APIs. The libraries themselves validate nothing."""

import anthropic
import pydantic
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
MESSAGE_EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def claude(server, **options):
    return anthropic.Anthropic(base_url=server.url, **{"api_key": "x", "max_retries": 0} | options)


def respond(server, streams, **request):
    request = {"model": "any"} | request
    if not streams:
        raw = server.client.responses.with_raw_response.create(**request)
        Response.model_validate_json(raw.text, strict=True)
        return raw.parse()
    events = list(server.client.responses.create(**request, stream=True))
    for event in events:
        RESPONSE_EVENT.validate_python(event.to_dict(), strict=True)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == response.output
    for index, item in enumerate(done):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        text = "".join(event.delta for event in own if event.type.endswith(".delta"))
        fields = item.to_dict()
        whole = item.content[0].text if "content" in fields else fields.get("arguments")
        assert own[0].type == "response.output_item.added" and text == (whole or item.input)
    return response


def message(server, streams, **request):
    request = {"model": "any", "max_tokens": 400} | request
    if not streams:
        reply = claude(server).messages.create(**request)
        Message.model_validate(reply.to_dict(), strict=True)
        return reply
    for event in claude(server).messages.create(**request, stream=True):
        MESSAGE_EVENT.validate_python(event.to_dict(), strict=True)
    with claude(server).messages.stream(**request) as stream:
        return stream.get_final_message()
