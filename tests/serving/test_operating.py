"""What an operator sees of a server: its log, its vLLM metrics, its health, TLS and traces."""

import json
import logging
import re
import shutil
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from jaxinfer_serving import logs, monitor
from prometheus_client.parser import text_string_to_metric_families

from jaxinfer.engine.loop import Stats
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.runner import Runner
from jaxinfer.errors import EngineError
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.options import TextOptions
from jaxinfer.text.pipeline import Pipeline
from tests.reference import tiny
from tests.serving.servers import CHAT, COMPLETIONS, HELLO, MESSAGES, serving, serving_process, until
from tests.text.fake_engine import fake_pipeline
from tests.text.tiny_tokenizer import write_tokenizer

SECRET = "hunter2"


def logged(caplog, response):
    """A request is logged just after its last byte is sent."""

    def records():
        lines = [each for each in caplog.records if each.name == logs.REQUESTS]
        return [each for each in lines if each.fields["request_id"] == response.headers["x-request-id"]]

    [record] = until(records)
    return record


def vllm_metrics(client):
    found = {}
    for family in text_string_to_metric_families(client.http.get("/metrics").text):
        for name, labels, value, *_ in family.samples:
            if name.startswith("vllm:"):
                assert (labels.pop("model_name"), labels.pop("engine")) == ("org/tiny", "0")
                found[" ".join([name.removeprefix("vllm:"), *labels.values()])] = value
    return found


def test_each_request_is_logged_with_its_id_and_its_tokens(client, caplog):
    caplog.set_level(logging.INFO, logs.REQUESTS)
    response = client.http.post(CHAT, json={"messages": HELLO, "max_tokens": 2}, headers={"X-Request-Id": "abc-1"})
    usage, record = response.json()["usage"], logged(caplog, response)
    assert record.getMessage().startswith("Request abc-1: POST /v1/chat/completions 200 in ")
    assert record.getMessage().endswith(f"{usage['prompt_tokens']} tokens in (0 cached), 2 out, length")

    response = client.http.get("/x%0Aforged?key=k", headers={"X-Request-Id": "two words"})
    assert re.fullmatch("[0-9a-f]{32}", response.headers["x-request-id"])
    line = logged(caplog, response).getMessage()
    assert "GET /x%0Aforged 404" in line and "\n" not in line and "key" not in line


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {"messages": HELLO, "top_p": 7}, "top_p=7"),
        (CHAT, {"messages": [{"role": SECRET, "content": "x"}]}, "role"),
        (CHAT, {"messages": f'it\'s "{SECRET}"'}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": {"text": SECRET}}]}, "content"),
        (CHAT, {"messages": [{"role": "user", "content": SECRET}], "chat_template_kwargs": {"fail": 1}}, "template"),
        (COMPLETIONS, {"prompt": [SECRET, 1]}, "prompt"),
        (COMPLETIONS, {"prompt": "x", "regex": f"({SECRET}"}, "regex"),
        (COMPLETIONS, {"prompt": "x", "json_schema": {"type": SECRET}}, "json_schema cannot be enforced"),
        (MESSAGES, {"max_tokens": 1, "messages": [{"role": "user", "content": [{"type": [SECRET]}]}]}, "content.0"),
        (COMPLETIONS, {"prompt": "x", "model": SECRET}, "is not served here"),
        (MESSAGES, {"max_tokens": 1, "messages": [{"role": "user", "content": [SECRET]}]}, "messages"),
    ],
)
def test_a_refusal_is_logged_with_its_cause_and_nothing_that_was_sent(path, body, cause, tmp_path, caplog):
    template = "{% if fail %}{{ raise_exception('bad ' + messages[0].content) }}{% endif %}{{ messages[0].content }}"
    with serving(fake_pipeline(tmp_path, tokenizer={"template": template}), tmp_path / "s", api_key=SECRET) as client:
        refused = client.http.post(path, json=body, headers={"x-api-key": SECRET})
        assert 400 <= refused.status_code < 500 and cause in logged(caplog, refused).fields["cause"]
        assert "API key" in logged(caplog, client.http.post(path, headers={"x-api-key": SECRET * 2})).fields["cause"]
    assert SECRET not in caplog.text


def test_a_stream_that_fails_is_logged_and_counted(tmp_path, caplog):
    with serving(fake_pipeline(tmp_path, [65, EngineError("the logits are NaN")]), tmp_path / "storage") as client:
        fields = logged(caplog, client.http.post(CHAT, json={"messages": HELLO, "stream": True})).fields
        assert (fields["status"], fields["finish"], fields["cause"]) == (200, "error", "the logits are NaN")
        assert vllm_metrics(client)["request_success_total error"] == 1


def test_the_load_is_logged_as_rates_and_only_when_there_is_some(caplog):
    caplog.set_level(logging.INFO, logs.LOAD)
    before = Stats(steps=9, prompt_tokens=100, admitted_tokens=100)
    now = Stats(steps=20, prompt_tokens=400, generated_tokens=50, admitted_tokens=500, cached_tokens=100, running=3)
    monitor.log_load(before, before, 5)
    monitor.log_load(before, now, 5)
    assert caplog.messages == [
        "Load: 60.0 prompt and 10.0 new tokens/s; 3 running, 0 waiting, 0 preempted; cache 0% full, 25% prefix hits"
    ]


def test_default_template_variables_give_way_to_a_requests(tmp_path):
    options = TextOptions(default_chat_template_kwargs={"a": 1, "b": 2})
    pipeline = fake_pipeline(
        tmp_path, text_options=options, tokenizer={"template": "{{a}}{{b}}{{messages[0].content}}"}
    )
    with serving(pipeline, tmp_path / "storage") as client:
        assert client.post("/apply-template", messages=HELLO, chat_template_kwargs={"b": 3})["prompt"] == "13Hi"


def test_a_value_error_of_ours_is_a_500_with_a_traceback(client, caplog, monkeypatch):
    monkeypatch.setattr(client.engine, "submit", lambda *_: int("a bug"))
    assert client.http.post(CHAT, json={"messages": HELLO}).status_code == 500 and "Traceback" in caplog.text


def test_without_a_key_another_sites_page_cannot_post(tmp_path):
    cases = [
        ("https://other.example", "text/plain;charset=UTF-8", 403),
        ("null", "application/x-www-form-urlencoded", 403),
        ("https://other.example", None, 403),
        ("https://friend.example", "text/plain", 200),
        ("https://proxy.example", "application/json", 200),  # our own page, under another name
        (None, "text/plain", 200),
    ]
    with serving(fake_pipeline(tmp_path), tmp_path / "storage", allowed_origins=("https://friend.example",)) as client:
        for origin, kind, status in [*cases, (client.url, "text/plain", 200)]:
            headers = {name: value for name, value in (("Origin", origin), ("Content-Type", kind)) if value}
            assert client.http.post(COMPLETIONS, content='{"prompt": "a"}', headers=headers).status_code == status
        form = {"data": {"purpose": "batch"}, "files": {"file": b"x"}, "headers": {"Origin": "https://other.example"}}
        assert client.http.post("/v1/files", **form).status_code == 403 and not client.server.store.files


def test_metrics_can_be_public_and_profiling_is_off(tmp_path):
    with serving(fake_pipeline(tmp_path), tmp_path / "storage", api_key="k", public_metrics=True) as client:
        assert [client.http.get(path).status_code for path in ("/metrics", "/props")] == [200, 401]
        assert "--profile-dir" in client.http.post("/start_profile", headers={"x-api-key": "k"}).text


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_it_serves_https(tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "cert.pem")
    making = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    with serving(fake_pipeline(tmp_path), tmp_path / "storage", ssl_certfile=certificate, ssl_keyfile=key) as client:
        trust = ssl.create_default_context(cafile=certificate)
        reply = httpx2.post(client.url + CHAT, json={"messages": HELLO}, verify=trust, trust_env=False, timeout=600)
    assert client.url.startswith("https://") and reply.json()["choices"][0]["message"]["content"] == "Hello"


def test_a_real_engine_is_counted_traced_and_unhealthy_while_a_step_hangs(tmp_path, monkeypatch):
    sizes = {"tp": 1, "max_num_seqs": 1, "max_step_tokens": 8, "max_model_len": 64, "page_size": 4}
    pipeline = Pipeline.load(tiny.checkpoint("llama"), EngineOptions(**sizes), defaults=SamplingParams(min_tokens=2))
    body = {"prompt": list(range(10)), "max_tokens": 3, "temperature": 0}
    with serving(pipeline, tmp_path / "storage", profile_dir=str(tmp_path), step_timeout=0.01) as client:
        assert {name: value for name, value in vllm_metrics(client).items() if value} == {"cache_config_info 4 16": 1}
        client.post(COMPLETIONS, **body)
        assert [client.http.post("/start_profile").status_code for _ in range(2)] == [200, 409]

        released, forward = threading.Event(), Runner.forward
        monkeypatch.setattr(Runner, "forward", lambda *args: released.wait() and forward(*args))
        with ThreadPoolExecutor() as pool:
            reply = pool.submit(client.post, COMPLETIONS, **body)
            try:
                until(lambda: "a step has been running" in client.http.get("/health").text)
            finally:
                released.set()
            reply.result()
        until(lambda: client.http.get("/health").status_code == 200)

        assert [client.http.post("/stop_profile").status_code for _ in range(2)] == [200, 409]
        until(lambda: vllm_metrics(client)["request_success_total length"] == 2)
        found = vllm_metrics(client)
        scored = client.post(COMPLETIONS, **body | {"max_tokens": 0, "echo": True, "logprobs": 0})
        assert len(scored["choices"][0]["logprobs"]["token_logprobs"]) == 10  # although min_tokens is 2 by default
    counts = {"prompt_tokens_total": 20, "prefix_cache_hits_total": 8, "inter_token_latency_seconds_count": 4}
    counts |= {
        "generation_tokens_total": 6,
        "request_prompt_tokens_bucket 10.0": 2,
        "request_prompt_tokens_bucket 5.0": 0,
    }
    assert {name: found[name] for name in counts} == counts
    parts = [found[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")]
    assert min(parts) > 0 and sum(parts) == pytest.approx(found["e2e_request_latency_seconds_sum"])
    [trace] = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    assert b"schedule_and_launch" in trace.read_bytes()


def test_every_line_of_a_json_log_is_an_object(tmp_path):
    write_tokenizer(tmp_path)
    with serving_process(tmp_path, tmp_path / "storage", "--log-format", "json", fake=True) as client:
        client.chat()
        log = tmp_path / "storage" / "log"
        until(lambda: re.search(r"Request .*\n", log.read_text()))
        lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert any(line["message"].startswith(f"Loaded {tmp_path}, with parsers for reasoning: none") for line in lines)
    [request] = [line for line in lines if "request_id" in line]
    assert (request["level"], request["status"], request["path"]) == ("info", 200, CHAT)
