"""Servers on loopback ports, in this process or in one of their own, and ways to talk to them."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import openai
from jaxinfer_serving.http.options import ServerOptions
from jaxinfer_serving.http.server import Server
from jaxinfer_serving.service import Service

ROOT = Path(__file__).parents[2]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hi"}]
PATIENCE = 600  # seconds before a test gives up; never reached by one that passes


@dataclass
class Client:
    url: str
    service: Service | None = None
    server: Server | None = None
    process: subprocess.Popen | None = None

    def __post_init__(self):
        # Plain HTTP, so there is no need to spend time loading certificates.
        self.http = httpx2.Client(base_url=self.url, timeout=PATIENCE, trust_env=False, verify=False)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, http_client=self.http)

    @property
    def engine(self):
        return self.service.pipeline.engine

    @property
    def prompt(self):
        """The text of the last prompt that a fake engine was given."""
        return self.service.pipeline.detokenize(self.engine.requests[-1].prompt)

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def chat(self, **body):
        return self.post(CHAT, **{"messages": HELLO} | body)

    def stream(self, path=CHAT, **body):
        response = self.http.post(path, json={"messages": HELLO, "stream": True} | body)
        assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), response.text
        return chunks_of(response.text)

    def connect(self, path, body, receive_buffer=None):
        """Send a request on a bare socket, for tests that then vanish or do not read."""
        connection, data = socket.socket(), json.dumps(body).encode()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", urlsplit(self.url).port))
        connection.sendall(f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name):
        return float(re.search(rf"^jaxinfer:{name} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)[1])


def chunks_of(text):
    *events, done, nothing = text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    assert all(event.startswith(("data: {", ":")) and len(event.splitlines()) == 1 for event in events)
    return [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]


def events_of(response):
    """Those of a stream whose events have names, which their data must repeat."""
    assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream"), response.text
    *texts, nothing = response.text.split("\n\n")
    pairs = [re.fullmatch(r"event: (\S+)\ndata: (.*)", text).groups() for text in texts]
    events = [json.loads(data) for _, data in pairs]
    assert not nothing and [event["type"] for event in events] == [name for name, _ in pairs]
    return events


def calling(name, **arguments):
    """A call as the tiny tokenizer's model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def joined(chunks, key="content", index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    return "".join(choice.get("delta", choice).get(key) or "" for choice in choices)


def until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return value


@contextmanager
def serving(pipeline, storage, model="org/tiny", aliases=(), strict_fields=False, **options):
    service = Service(model, aliases, strict_fields)
    if pipeline:
        service.attach(pipeline)
    options = ServerOptions(**{"port": 0, "file_storage_path": str(storage), "drain_seconds": 1} | options)
    with closing(Server(service, options)) as server:
        client = Client(server.url, service, server)
        with client.http:
            yield client


def command(*arguments, fake=False):
    """`jaxinfer ...`; if `fake`, over an engine that needs no model and no JAX."""
    return [sys.executable, "-m", "tests.serving.fake_command" if fake else "jaxinfer_serving", *map(str, arguments)]


@contextmanager
def serving_process(model, storage, *flags, fake=False, patience=PATIENCE):
    """`jaxinfer serve` on one CPU device. Its log is `storage/log`."""
    storage.mkdir(exist_ok=True)
    arguments = command("serve", model, "--port", 0, "--file-storage-path", storage, *flags, fake=fake)
    with (storage / "log").open("w") as log:
        process = subprocess.Popen(arguments, cwd=ROOT, stderr=log, env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"})

    def address():
        text = (storage / "log").read_text()
        assert process.poll() is None, text
        return re.search(r"Ready: chat at (\S+)/,", text)

    try:
        client = Client(until(address, patience)[1], process=process)
        with client.http:
            yield client
    finally:
        process.kill()
        process.wait()
