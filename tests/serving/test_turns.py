"""Sessions on OpenAI's routes: a continued turn has the prompt that sending everything again would have."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.servers import CHAT, COMPLETIONS, HELLO, calling
from tests.serving.test_responses import CHATS_ADD


@pytest.fixture
def session(client):
    return client.post("/open_session")


def turn_id(client, path, stream, **body):
    return client.stream(path, **body)[0]["id"] if stream else client.post(path, **body)["id"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_chats_history_is_its_messages_and_its_reply(client, session, stream):
    client.engine.script = f"<think>Hm.</think>Adding.{calling('add', a=1)}"
    first = turn_id(client, CHAT, stream, messages=HELLO, tools=[CHATS_ADD], session_params={"id": session})
    said = client.chat(tools=[CHATS_ADD])["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": "c", "content": "2"}
    for drop, history in ((False, [*HELLO, said]), (True, HELLO)):
        client.chat(messages=[result], session_params={"id": session, "rid": first, "drop_previous_output": drop})
        assert client.prompt == client.post("/apply-template", messages=[*history, result])["prompt"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_completions_history_is_its_tokens_which_generate_can_continue(client, session, stream):
    first = turn_id(client, COMPLETIONS, stream, prompt="One", max_tokens=3, session_params={"id": session})
    second = client.post(COMPLETIONS, prompt="Two", session_params={"id": session, "rid": first, "offset": -1})["id"]
    assert client.prompt == "<|bos|>OneHeTwo"
    client.post("/generate", text="Three", session_params={"id": session, "rid": second})
    assert client.prompt == "<|bos|>OneHeTwoHello<|end|>Three"


def test_replacing_a_running_turn_ends_its_reply(client, session):
    client.engine.running.clear()
    with (
        ThreadPoolExecutor() as pool,
        client.http.stream(
            "POST", CHAT, json={"messages": HELLO, "stream": True, "session_params": {"id": session}}
        ) as replaced,
    ):
        second = pool.submit(client.chat, session_params={"id": session, "replace": True})
        try:
            assert b'"finish_reason":"length"' in replaced.read()
        finally:
            client.engine.running.set()
        assert second.result()["choices"][0]["message"]["content"] == "Hello"


@pytest.mark.parametrize(
    ("path", "params", "fields", "hint"),
    [
        (CHAT, {"offset": 1}, {}, "offset"),
        (CHAT, {"rid": "absent"}, {}, "absent"),
        (CHAT, {"rid": 1}, {}, "rid"),
        (CHAT, {}, {"n": 2}, "n = 1"),
        (COMPLETIONS, {}, {"prompt": ["a", "b"]}, "one prompt"),
    ],
)
def test_what_a_session_cannot_hold_is_refused(client, session, path, params, fields, hint):
    body = {"messages": HELLO, "session_params": {"id": session} | params} | fields
    error = client.http.post(path, json=body).json()["error"]
    assert error["param"] == "session_params" and hint in error["message"] and not client.engine.requests
