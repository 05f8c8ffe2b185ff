"""The official client against `jaxinfer serve` with a real model. JAXINFER_TEST_MODEL names another than Granite."""

import json
import os
import re
import subprocess
from typing import Literal

import pydantic
import pytest

from tests.serving.servers import CHAT, ROOT, serving_process, until

pytestmark = pytest.mark.real

MODEL = os.environ.get("JAXINFER_TEST_MODEL", "ibm-granite/granite-3.1-1b-a400m-instruct")
GREEDY = {"model": MODEL, "temperature": 0}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    flags = ["--max-model-len", 1024, "--max-num-seqs", 8, "--max-step-tokens", 32]
    with serving_process(MODEL, tmp_path_factory.mktemp("storage"), *flags, patience=1800) as client:
        yield client


def user(text):
    return {"role": "user", "content": text}


def test_a_streamed_conversation(real):
    def say(messages):
        stream = real.openai.chat.completions.create(messages=messages, max_tokens=20, stream=True, **GREEDY)
        pieces = [chunk.choices[0].delta.content or "" for chunk in stream]
        assert sum(map(bool, pieces)) > 1
        return "".join(pieces)

    messages = [user("What is the capital of France?")]
    assert "Paris" in (answer := say(messages))
    assert "Rome" in say([*messages, {"role": "assistant", "content": answer}, user("And of Italy?")])


def test_a_tool_round_trip(real):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_temperature", "description": "The temperature in a city now", "parameters": city}
    ask = {"tools": [{"type": "function", "function": function}], "max_tokens": 48, **GREEDY}
    messages = [user("What is the temperature in Oslo now?")]
    reply = real.openai.chat.completions.create(
        messages=messages, tool_choice="required", parallel_tool_calls=False, **ask
    )
    [call] = reply.choices[0].message.tool_calls
    assert (reply.choices[0].finish_reason, call.function.name) == ("tool_calls", "get_temperature")
    assert json.loads(call.function.arguments)["city"] == "Oslo"
    messages += [reply.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "17 degrees"}]
    assert "17" in real.openai.chat.completions.create(messages=messages, **ask).choices[0].message.content


def test_parse_fills_a_pydantic_model(real):
    class Home(pydantic.BaseModel):
        city: Literal["Lima", "Oslo", "Rome"]

    class Person(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        age: int = pydantic.Field(ge=0, le=120)
        home: Home

    messages = [user("Ada is 36 and lives in Oslo. Give her name, age and home in JSON.")]
    reply = real.openai.chat.completions.parse(messages=messages, response_format=Person, max_tokens=80, **GREEDY)
    assert reply.choices[0].message.parsed == Person(name="Ada", age=36, home=Home(city="Oslo"))


def test_a_batch(real):
    capitals = {"France": "Paris", "Japan": "Tokyo"}
    lines = ""
    for country in capitals:
        body = {"messages": [user(f"What is the capital of {country}?")], "max_tokens": 12, **GREEDY}
        lines += json.dumps({"custom_id": country, "method": "POST", "url": CHAT, "body": body}) + "\n"
    file = real.openai.files.create(file=("in.jsonl", lines.encode()), purpose="batch")
    batch = real.openai.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")
    output = until(lambda: real.openai.batches.retrieve(batch.id).output_file_id)
    for result in map(json.loads, real.openai.files.content(output).text.splitlines()):
        assert capitals.pop(result["custom_id"]) in result["response"]["body"]["choices"][0]["message"]["content"]
    assert not capitals


def test_the_manuals_examples_run(real):
    manual = (ROOT / "docs" / "server.md").read_text().replace("http://127.0.0.1:8000", real.url)
    script = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), script)
    assert script["batch"].request_counts.completed == 2
    for arguments in re.findall(r"^curl (.*)$", manual, re.MULTILINE):
        subprocess.run(f"curl --fail --silent {arguments}", shell=True, check=True)
