"""Short ways to send wire-shaped requests through a pipeline."""

import json

from jaxinfer.engine.request import Update
from jaxinfer.text.choice import Choice
from jaxinfer.text.requests import ChatRequest, CompletionRequest

HELLO = [{"role": "user", "content": "Hello"}]


def tool(name, strict=None, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": schema, "strict": strict}}


def chat_request(**body):
    return ChatRequest.from_wire({"messages": HELLO, "max_tokens": 1000, **body})


def chat(pipeline, script=None, **body):
    pipeline.engine.script = pipeline.engine.script if script is None else script
    return pipeline.chat(chat_request(**body)).results()[0]


def complete(pipeline, script=None, **body):
    pipeline.engine.script = pipeline.engine.script if script is None else script
    return pipeline.complete(CompletionRequest.from_wire({"prompt": "Hi", "max_tokens": 1000, **body})).results()[0]


def stream(pipeline, script, ending="stop", **body):
    """The deltas of a reader that keeps up with every token. With `ending="length"` the last token hits the limit."""
    choice = Choice(0, pipeline.builder.chat(chat_request(**body))[0])
    tokens = pipeline.tokenize(script) if isinstance(script, str) else list(script)
    tokens += [min(pipeline.model.end_ids)] if ending == "stop" else []
    deltas = []
    for place, token in enumerate(tokens, 1):
        if not choice.finish_reason:
            choice.add(Update(0, token, finish_reason=ending if place == len(tokens) else None))
            deltas += filter(None, [choice.take()])
    return deltas


def calls_of(result):
    return [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
