"""SGLang's /generate and its sessions."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from jaxinfer_serving.memory import Memory
from jaxinfer_serving.sessions import SessionParams, Sessions

from jaxinfer.errors import InvalidRequest
from tests.serving.servers import chunks_of, until
from tests.text.tiny_tokenizer import BOS, END

GENERATE = "/generate"


@pytest.fixture
def session(client):
    id = client.post("/open_session", capacity_of_str_len=1000)
    yield id
    client.http.post("/close_session", json={"session_id": id})


def refusal(client, path=GENERATE, **body):
    response = client.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def prompt_of_turn(client, session, text, name=None, **params):
    client.post(GENERATE, text=text, rid=name, session_params={"id": session, **params})
    return client.service.pipeline.detokenize(client.engine.requests[-1].prompt)


def test_a_reply_has_the_text_the_ids_and_why_it_ended(client):
    reply = client.post(GENERATE, text="Hi", rid="mine", priority=3, extra_key="tenant")
    assert reply["meta_info"].pop("e2e_latency") > 0
    counts = {"prompt_tokens": 3, "completion_tokens": 6, "cached_tokens": 0}
    meta = {"id": "mine", "finish_reason": {"type": "stop", "matched": END}, **counts}
    assert reply == {"text": "Hello", "output_ids": [*b"Hello", END], "meta_info": meta}
    (request,) = client.engine.requests
    assert (request.params.max_tokens, request.priority, request.cache_salt) == (128, -3, "tenant")


def test_several_prompts_or_choices_give_one_flat_list(client):
    samplings = [{"max_new_tokens": 2, "n": 2}, {"stop": "o"}, {"max_new_tokens": 0}]
    replies = client.post(GENERATE, input_ids=[[1], [2], [3]], sampling_params=samplings, rid=["a", "b", "c"])
    assert [(each["meta_info"]["id"], each["text"], each["meta_info"]["finish_reason"]) for each in replies] == [
        *[("a", "He", {"type": "length", "length": 2})] * 2,
        ("b", "Hell", {"type": "stop", "matched": "o"}),
        ("c", "", {"type": "length", "length": 0}),
    ]
    assert [each["text"] for each in client.post(GENERATE, text=["a"])] == ["Hello"]


def test_logprobs_are_triples_and_the_prompts_begin_where_asked(client):
    fields = {"text": "abc", "return_logprob": True, "sampling_params": {"max_new_tokens": 1}}
    meta = client.post(GENERATE, **fields, logprob_start_len=2, top_logprobs_num=2, return_text_in_logprobs=True)
    assert {key: value for key, value in meta["meta_info"].items() if "logprobs" in key} == {
        "input_token_logprobs": [[None, 98, "b"], [-0.5, 99, "c"]],
        "input_top_logprobs": [None, [[-0.5, 99, "c"], [-1.5, 100, "d"]]],
        "output_token_logprobs": [[-0.5, 72, "H"]],
        "output_top_logprobs": [[[-0.5, 72, "H"], [-1.5, 73, "I"]]],
    }
    meta = client.post(GENERATE, **fields)["meta_info"]
    assert (meta["input_token_logprobs"], meta["output_token_logprobs"]) == ([], [[-0.5, 72, None]])
    assert not client.engine.requests[-1].score_prompt


def test_each_event_of_a_stream_holds_everything_so_far(client):
    client.engine.delay = 0.002
    body = {"text": ["a", "b"], "rid": "r", "return_logprob": True, "logprob_start_len": 0}
    chunks = chunks_of(client.http.post(GENERATE, json=body | {"stream": True}).text)
    for index, whole in enumerate(client.post(GENERATE, **body)):
        *earlier, last = (chunk for chunk in chunks if chunk["index"] == index)
        for chunk in earlier:
            assert whole["text"].startswith(chunk["text"]) and chunk["meta_info"]["finish_reason"] is None
            assert [token for _, token, _ in chunk["meta_info"]["output_token_logprobs"]] == chunk["output_ids"]
        del last["meta_info"]["e2e_latency"], whole["meta_info"]["e2e_latency"]
        assert last == whole | {"index": index} and whole["meta_info"]["input_token_logprobs"][0] == [None, BOS, None]


def test_a_bad_prompt_is_blamed_on_the_field_that_held_it(client):
    for name, prompt in (("input_ids", [10**6]), ("text", "x" * 5000)):
        assert client.http.post(GENERATE, json={name: prompt}).json()["error"]["param"] == name


def test_a_list_that_names_no_adapter_is_accepted(client):
    assert len(client.post(GENERATE, text=["a", "b"], lora_path=[None, None])) == 2


def test_unknown_fields_are_named_inside_the_sampling_params_too(client):
    body = {"text": "a", "log_metrics": True, "odd": 1, "sampling_params": {"custom_params": {}, "top_k": -1}}
    headers = client.http.post(GENERATE, json=body).headers
    assert headers["x-jaxinfer-ignored-fields"] == "odd,sampling_params.custom_params"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"text": None}, "text or input_ids"),
        ({"input_ids": [1]}, "not both"),
        ({"text": []}, "empty"),
        ({"text": None, "input_ids": [10**6]}, "not a token id"),
        ({"sampling_params": [{}, {}]}, "2 entries for 1"),
        ({"rid": ["a", "b"]}, "2 entries for 1"),
        ({"sampling_params": {"temperature": -1}}, "temperature"),
        ({"sampling_params": {"stop_regex": "("}}, "stop_regex"),
        ({"text": ["a"] * 33, "sampling_params": [{"n": 128}] * 33}, "4096"),
        ({"return_logprob": True, "logprob_start_len": 9}, "past the end"),
        ({"image_data": "cat.png"}, "not supported"),
        ({"session_params": {"id": "none"}}, "no open session"),
        ({"session_params": {"id": "any"}, "text": ["a"]}, "one prompt"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_mistake_is_a_400_that_says_what_is_wrong(client, body, cause):
    assert cause in refusal(client, **{"text": "a"} | body)
    assert not client.engine.requests


def test_a_turn_continues_the_one_that_it_names(client, session):
    assert prompt_of_turn(client, session, "A", "first") == "<|bos|>A"
    assert prompt_of_turn(client, session, "B", "second", rid="first") == "<|bos|>AHello<|end|>B"
    assert prompt_of_turn(client, session, "C", rid="second") == "<|bos|>AHello<|end|>BHello<|end|>C"
    assert prompt_of_turn(client, session, "D", rid="first") == "<|bos|>AHello<|end|>D"
    assert prompt_of_turn(client, session, "E") == "<|bos|>E"
    assert prompt_of_turn(client, session, "F", rid="first", drop_previous_output=True) == "<|bos|>AF"
    assert prompt_of_turn(client, session, "G", rid="first", offset=4) == "<|bos|>AHeG"
    assert prompt_of_turn(client, session, "", rid="first", offset=-1) == "<|bos|>AHello"
    assert "earlier turn" in refusal(client, text="a", rid="first", session_params={"id": session})


def test_replace_forgets_the_descendants_unless_its_request_is_refused(client, session):
    for name, parent in [("a", None), ("b", "a"), ("c", "b"), ("d", None)]:
        prompt_of_turn(client, session, name, name, rid=parent)

    def known():
        return "".join(client.service.memory.get(("session", session)).turns)

    refusal(client, text="x", sampling_params={"regex": "("}, session_params={"id": session, "replace": True})
    assert known() == "abcd"
    assert prompt_of_turn(client, session, "e", "b", rid="a", replace=True) == "<|bos|>aHello<|end|>e"
    assert known() == "adb" and "no turn" in refusal(client, text="x", session_params={"id": session, "rid": "c"})
    prompt_of_turn(client, session, "f", "f", replace=True)
    assert known() == "f"


@pytest.mark.parametrize("stream", [False, True])
def test_a_running_turn_is_continued_only_by_aborting_it(client, session, stream):
    client.engine.running.clear()
    body = {"text": "a", "rid": "slow", "stream": stream, "session_params": {"id": session}}
    with ThreadPoolExecutor(2) as pool:
        try:
            slow = pool.submit(client.http.post, GENERATE, json=body)
            until(lambda: client.service.memory.get(("session", session)).turns)
            assert "still running" in refusal(client, text="b", session_params={"id": session, "rid": "slow"})
            later = pool.submit(prompt_of_turn, client, session, "b", rid="slow", replace=True)
            text = slow.result().text
        finally:
            client.engine.running.set()
        assert later.result() == "<|bos|>ab"
    reply = chunks_of(text)[-1] if stream else json.loads(text)
    assert reply["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_session_is_opened_once_and_closed_for_good(client):
    assert client.post("/open_session", session_id="mine") == "mine"
    assert "open already" in refusal(client, "/open_session", session_id="mine")
    response = client.http.post("/close_session", json={"session_id": "mine"})
    assert (response.status_code, response.content) == (200, b"")
    assert "no open session" in refusal(client, text="a", session_params={"id": "mine"})


def test_a_session_ends_when_it_is_idle_but_not_while_a_turn_runs():
    now = 0
    sessions = Sessions(Memory(), lambda: now)
    params = SessionParams(id=sessions.open(None, timeout=10))
    turn = sessions.begin(params, "a")
    turn.start([1], abort=lambda: None)
    now = 100
    sessions.begin(params, "b")
    turn.finish()
    now = 111
    with pytest.raises(InvalidRequest, match="no open session"):
        sessions.begin(params, "c")


def test_sessions_share_the_bound_on_memory_and_a_closed_one_stays_closed():
    sessions = Sessions(Memory(max_bytes=10_000))
    turns = [sessions.begin(SessionParams(id=sessions.open(id, None)), "a") for id in ("old", "new", "closed")]
    sessions.close("closed")
    for turn in turns:
        turn.start(range(1500), abort=lambda: None)
    assert [sessions.open(id, None) for id in ("old", "closed")] == ["old", "closed"]
    assert sessions.begin(SessionParams(id="new", rid="a", replace=True), "b").history == list(range(1500))


def test_the_front_ends_other_routes(client):
    info = {"model_path": "org/tiny", "tokenizer_path": "org/tiny", "is_generation": True}
    assert client.http.get("/get_model_info").json() == client.http.get("/model_info").json() == info
    before = client.engine.flushes
    assert [client.http.request(method, "/flush_cache").status_code for method in ("GET", "POST")] == [200, 200]
    assert client.engine.flushes == before + 2
