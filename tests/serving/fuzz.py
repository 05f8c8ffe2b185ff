"""Seeded requests drawn from the server's own OpenAPI document, then damaged more or less."""

import json
import re

import jsonschema

from tests.serving.servers import CHAT, COMPLETIONS, HELLO, MESSAGES, RESPONSES

ODD = [
    None,
    True,
    False,
    0,
    -1,
    1,
    2,
    0.5,
    1e39,
    -1e-39,
    2**31,
    2**64,
    float("nan"),
    float("inf"),
    [],
    {},
    [[]],
    [None],
]
ODD += [
    "",
    "a",
    "é🙂",
    "\x00",
    "\ud800",
    "<think>",
    "{{ 1 }}",
    "(",
    "x" * 2000,
    [0],
    [-1],
    [2**40],
    ["a", 1],
    {"a": {}},
]

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1}, "b": {"enum": ["x", None]}}}
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
TAG = {"type": "tag", "begin": "<a>", "content": {"type": "json_schema", "json_schema": SCHEMA}, "end": "</a>"}
STRUCTURE = {"begin": "<a>", "schema": SCHEMA, "end": "</a>"}
# For fields whose schema says little more than "object" or "string".
EXAMPLES = {
    "messages": [
        HELLO,
        [{"role": "developer", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "content": "b"}],
        [*HELLO, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "tool_call_id": "c", "content": "1"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}],
    ],
    "prompt": ["a", [1, 2], ["a", "b"], [[1], [2]]],
    "tools": [[{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]],
    "tool_choice": ["none", "auto", "required", {"type": "function", "function": {"name": "f"}}],
    "response_format": [
        {"type": "json_object"},
        {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}},
        {"type": "structural_tag", "structures": [STRUCTURE], "triggers": ["<a"]},
        {"type": "structural_tag", "format": {"type": "triggered_tags", "triggers": ["<a"], "tags": [TAG]}},
        {"type": "structural_tag", "format": {"type": "sequence", "elements": [TAG, {"type": "any_text"}]}},
    ],
    "json_schema": [SCHEMA, json.dumps(SCHEMA), {"$ref": "#"}],
    "regex": ["[a-c]{2,5}", "a|b*"],
    "ebnf": ['root ::= "a" root | "b"'],
    "chat_template_kwargs": [{"enable_thinking": False}, {"open_thinking": True}],
    "samplers": ["kt", ["top_p", "temperature"]],
    "logit_bias": [{"97": 5}, [[98, False]], {"a": -1}],
    "label_token_ids": [[1, 2], None],
    "model": [None],
    "functions": [[{"name": "f", "parameters": SCHEMA}]],
    "function_call": ["auto", {"name": "f"}],
    "session_params": [{"id": "a"}, {"id": "a", "rid": "a", "replace": True}],
    "parameters": [SCHEMA],
    "input_schema": [SCHEMA],
    "schema": [SCHEMA],
    "arguments": ['{"a": 1}', "{"],
    "image_url": ["data:image/png;base64,AAAA"],
}
WEIGHTS = {CHAT: 30, COMPLETIONS: 15, RESPONSES: 20, MESSAGES: 20, "/generate": 15, "/completion": 15}
# What a route's schema leaves optional, but most requests need to get far, or to end soon.
USUAL = {
    CHAT: {"max_tokens": 8},
    COMPLETIONS: {"max_tokens": 8},
    RESPONSES: {"max_output_tokens": 8, "input": "a"},
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 8}},
    "/completion": {"n_predict": 8},
}


def requests_for(document, count, rng):
    """(method, path, body) triples, most of them for the generation routes."""
    schemas = document["components"]["schemas"]
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods]
    for _ in range(count):
        method, path = rng.choice(
            [*routes, *(("post", path) for path, weight in WEIGHTS.items() for _ in range(weight))]
        )
        content = document["paths"][path][method].get("requestBody", {}).get("content", {})
        body = _draw(content["application/json"]["schema"], schemas, rng) if "application/json" in content else {}
        if path == RESPONSES and rng.random() < 0.7:
            body["input"] = _draw(schemas["ResponseRequest"]["properties"]["input"], schemas, rng)
        body = USUAL.get(path, {}) | body
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            body = _damage(body, rng)
        data = bytearray(json.dumps(body).encode())
        if rng.random() < 0.1:
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 10**6])] = rng.randbytes(rng.randrange(3))
        query = rng.choice(["", "", "?limit=0", "?limit=x&order=up", "?after=%00%ff&purpose="])
        yield method, path.replace("{id}", rng.choice(["a", "%00", "%ff%2F", "x" * 3000])) + query, bytes(data)


def check_answer(document, method, path, response):
    """No fault of the server's, before or inside a stream; and a refusal has the shape that its route declares."""
    assert response.status_code < 500 and not re.search('"(server|api)_error"', response.text), (
        path,
        response.request.content,
        response.text,
    )
    declared = document["paths"].get(path.partition("?")[0], {}).get(method)
    if response.status_code >= 400 and declared:
        schema = declared["responses"]["default"]["content"]["application/json"]["schema"]
        jsonschema.Draft202012Validator(schema | {"components": document["components"]}).validate(response.json())


def _draw(schema, schemas, rng):
    if "$ref" in schema:
        return _draw(schemas[schema["$ref"].rpartition("/")[2]], schemas, rng)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _draw(rng.choice(options), schemas, rng)
    if "const" in schema:
        return schema["const"]
    if "enum" in schema:
        return rng.choice(schema["enum"])
    if "properties" in schema:
        members = schema["properties"]
        names = [*schema.get("required", ()), *rng.sample(list(members), min(len(members), rng.randrange(7)))]
        described = {name for name in names if "$ref" in json.dumps(members[name]) or name not in EXAMPLES}
        return {n: _draw(members[n], schemas, rng) if n in described else rng.choice(EXAMPLES[n]) for n in names}
    if schema.get("type") == "array":
        return [
            _draw(schema.get("items", {}), schemas, rng) for _ in range(schema.get("minItems", 0) + rng.randrange(3))
        ]
    plain = {
        "integer": [0, 1, 1, 2, 3],
        "number": [0, 0.3, 0.9, 1, 1.5],
        "boolean": [True, False],
        "string": ["a", "é"],
        "object": [{}, {"a": 1}],
    }
    return rng.choice(plain.get(schema.get("type"), [None]))


def _damage(value, rng):
    """A copy in which one part, at any depth, is missing or odd."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.05:
        return rng.choice(ODD)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = _damage(copy[key], rng) if rng.random() < 0.8 else rng.choice(ODD)
    return copy
