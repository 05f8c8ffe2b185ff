"""Loading, disconnects, failure, shutdown, and who may come in."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from jaxinfer_serving.http import streaming

from tests.serving.servers import CHAT, COMPLETIONS, HELLO, chunks_of, joined, serving, until


def test_everything_that_needs_the_model_is_a_503_until_it_is_loaded(pipeline, tmp_path):
    with serving(None, tmp_path) as client:
        for response in [*map(client.http.get, ["/health", "/v1/models", "/props"]), client.http.post(CHAT, json={})]:
            assert (response.status_code, response.json()["error"]["type"]) == (503, "unavailable_error")
        client.service.attach(pipeline)
        assert client.http.get("/health").json() == client.http.get("/v1/health").json() == {"status": "ok"}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True])
def test_a_client_that_leaves_cancels_its_request(client, stream, queued):
    engine, before = client.engine, client.engine.generated
    engine.script, engine.delay = "x" * 4000, 0.02
    if queued:
        engine.running.clear()
    with client.connect(CHAT, {"messages": HELLO, "n": 2, "stream": stream}):
        until(lambda: engine.live and (queued or engine.generated > before))
    until(lambda: not engine.live)
    assert engine.generated - before < 4000


def test_a_silent_stream_sends_comments(client, monkeypatch):
    monkeypatch.setattr(streaming, "SILENT_SECONDS", 0.01)
    client.engine.running.clear()
    with client.http.stream("POST", COMPLETIONS, json={"prompt": "a", "stream": True}) as response:
        pieces = response.iter_text()
        comment = next(pieces)
        client.engine.running.set()
        assert comment.startswith(":") and joined(chunks_of("".join(pieces)), "text") == "Hello"


def test_a_client_that_stops_reading_stalls_nobody_and_is_dropped(client, monkeypatch):
    monkeypatch.setattr(streaming, "SILENT_SECONDS", 0.1)
    monkeypatch.setattr(streaming, "STALLED_SECONDS", 0.1)
    client.engine.script, client.engine.delay = lambda request: "x" * (4000 if request.params.n > 1 else 1), 0.02
    body = {"messages": HELLO, "stream": True, "n": 8, "logprobs": True, "top_logprobs": 20}
    monkeypatch.setattr(client.service, "names", ["m" * 20_000])  # in every chunk, so buffers fill quickly
    before = client.engine.generated
    with client.connect(CHAT, body, receive_buffer=1024):
        until(lambda: client.engine.live)
        assert client.chat()["choices"][0]["message"]["content"] == "x"
        until(lambda: not client.engine.live)
    assert client.engine.generated - before < 8 * 2000


def test_when_the_engine_fails_waiting_clients_get_errors_and_health_fails(pipeline, tmp_path):
    pipeline.engine.running.clear()
    with serving(pipeline, tmp_path) as client, ThreadPoolExecutor() as pool:
        plain, streamed = pool.submit(client.http.post, CHAT, json={"messages": HELLO}), pool.submit(client.stream)
        until(lambda: len(pipeline.engine.live) == 2)
        pipeline.engine.fail(RuntimeError("device lost"))
        assert plain.result().status_code == 500 and "device lost" in streamed.result()[-1]["error"]["message"]
        health = client.http.get("/health")
        assert health.status_code == 503 and "device lost" in health.text


@pytest.mark.parametrize("finishes", [True, False])
def test_shutdown_lets_a_stream_finish_or_ends_it_with_an_error(pipeline, tmp_path, finishes):
    pipeline.engine.script, pipeline.engine.delay = "x" * (40 if finishes else 4000), 0.01
    with serving(pipeline, tmp_path, drain_seconds=60 if finishes else 0) as client, ThreadPoolExecutor() as pool:
        streamed = pool.submit(client.stream)
        until(lambda: pipeline.engine.generated)
        client.server.close()
        *chunks, last = streamed.result()
    assert (joined(chunks) == "x" * 40 and "error" not in last) if finishes else "closed" in last["error"]["message"]


def test_an_api_key_guards_everything_but_health_and_the_pages_files(pipeline, tmp_path):
    with serving(pipeline, tmp_path, api_key="key") as client:
        paths = client.http.get("/openapi.json", headers={"Authorization": "Bearer key"}).json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path] if not path.endswith("/health")]
        for method, path in [*routes, ("get", "/"), ("get", "/openapi.json"), ("get", "/unknown")]:
            response = client.http.request(method, path)
            assert response.status_code == 401 and "API key" in response.text
        assert client.http.post(CHAT).json()["error"]["code"] == "invalid_api_key"
        for header in (b"Bearer ke", b"Bearer keys", b"Basic key", b"key", b"Bearer k\xe9y"):
            assert client.http.get("/props", headers={b"Authorization": header}).status_code == 401
        assert client.http.get("/health").status_code == client.http.get("/static/chat.js").status_code == 200
        assert client.http.get("/", headers={"Accept": "text/html"}).status_code == 200
        assert client.openai.models.retrieve("org/tiny").id == "org/tiny"


def test_cors_is_off_unless_origins_are_listed(client, pipeline, tmp_path):
    def allowed(client, origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        before = client.http.options(CHAT, headers={"Origin": origin} | asking)
        refused = client.http.post(CHAT, headers={"Origin": origin})
        return {response.headers.get("access-control-allow-origin") for response in (before, refused)}

    assert allowed(client, "https://a.test") == {None}
    with serving(pipeline, tmp_path, allowed_origins=("https://a.test",), api_key="key") as listed:
        assert allowed(listed, "https://a.test") == {"https://a.test"}
        assert allowed(listed, "https://b.test") == {None}
