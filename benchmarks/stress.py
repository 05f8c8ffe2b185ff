"""Hard use of the server, on loopback, with a tiny random checkpoint.

python -m benchmarks stress [CHECK ...]

Needs the `test` extra. Prints a line for each check, and stops with an error at the first that fails.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from http.client import HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from jaxinfer_serving.batch.entries import read_entries

from jaxinfer.engine.options import EngineOptions
from jaxinfer.text.pipeline import Pipeline
from tests.reference.tiny import checkpoint
from tests.serving.fuzz import check_answer, requests_for
from tests.serving.servers import CHAT, COMPLETIONS, HELLO, Client, command, joined, serving, serving_process, until
from tests.text.tiny_tokenizer import MARKERS, THINKING_TEMPLATE, write_tokenizer

OPTIONS = {
    "dtype": "float32",
    "tp": 1,
    "max_num_seqs": 8,
    "max_step_tokens": 8,
    "kv_cache_tokens": 512,
    "page_size": 16,
}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
LONG = {"prompt": "Once", "max_tokens": 200, "ignore_eos": True, "temperature": 0}
SECRET = "the canary's secret"
ESCAPES = [  # the served template runs one of these when a request sets the variable `escape`
    "{{ ''.__class__.__mro__[1].__subclasses__() }}",
    "{{ cycler.__init__.__globals__.os.getcwd() }}",
    "{{ raise_exception.__globals__['__builtins__'].open(canary).read() }}",
    "{% include canary %}",
]


@dataclass(frozen=True)
class Setting:
    client: Client  # of a server in a process of its own
    model: Path
    folder: Path
    scale: float

    def count(self, full: int) -> int:
        return max(1, round(full * self.scale))

    def memory(self) -> float:
        return psutil.Process(self.client.process.pid).memory_info().rss / 2**20


def fuzz(setting: Setting) -> str:
    """Schema-driven and malformed requests give no 5xx, and do not change a stream that runs beside them."""
    client, finished = setting.client, threading.Event()
    expected = joined(client.stream(COMPLETIONS, **LONG), "text")
    document = client.http.get("/openapi.json").json()

    def healthy() -> int:
        streams = 0
        while not finished.is_set():
            assert joined(client.stream(COMPLETIONS, **LONG), "text") == expected
            streams += 1
        return streams

    def send(request: tuple[str, str, bytes]) -> int:
        response = client.http.request(*request[:2], content=request[2])
        check_answer(document, *request[:2], response)
        return response.status_code

    requests = requests_for(document, setting.count(2000), random.Random(0))
    with ThreadPoolExecutor(5) as pool:
        beside = pool.submit(healthy)
        try:
            statuses = Counter(pool.map(send, requests))
        finally:
            finished.set()
    return f"statuses {dict(sorted(statuses.items()))}; {beside.result()} streams beside them were unchanged"


def crowd(setting: Setting) -> str:
    """Far more clients than the cache can hold are each answered in full or given a 503."""
    statuses: Counter[int] = Counter()
    with ExitStack() as stack:
        bodies = [LONG | {"prompt": f"{number} " * 16, "max_tokens": 32} for number in range(setting.count(500))]
        for connection in [stack.enter_context(setting.client.connect(COMPLETIONS, body)) for body in bodies]:
            response = HTTPResponse(connection)
            response.begin()
            statuses[response.status] += 1
            assert response.status == 503 or json.load(response)["usage"]["completion_tokens"] == 32
    assert setting.client.metric("kv_cache_usage_ratio") == 0
    return f"statuses {dict(statuses)}; the cache is empty again"


def stalled(setting: Setting) -> str:
    """A client that stops reading delays no other, and the server keeps little for it."""
    client, before = setting.client, setting.memory()
    body = LONG | {"stream": True, "n": setting.count(128), "temperature": 1, "logprobs": 20}
    with client.connect(COMPLETIONS, body, receive_buffer=1024):
        until(lambda: client.metric("requests_processing"))
        assert client.post(COMPLETIONS, **LONG)["usage"]["completion_tokens"] == 200
        until(lambda: not client.metric("requests_processing"))
        held = setting.memory() - before
    assert held < 200, held
    return f"another client was answered; {held:.0f} MiB held for {body['n'] * 200} unread tokens with logprobs"


def memory(setting: Setting) -> str:
    """Memory is flat over many requests of several kinds."""
    kinds = [{}, {"stream": True}, {"logprobs": True}, {"n": 2, "stop": "x"}, {"top_p": 7}]

    def send(number: int) -> None:
        fields = {"regex": f"{number}[a-z]+"} if number % 50 == 0 else kinds[number % len(kinds)]
        body = {"messages": [{"role": "user", "content": str(number)}], "max_tokens": 2} | fields
        assert setting.client.http.post(CHAT, json=body).status_code == (400 if "top_p" in body else 200)

    readings, fifth = [], setting.count(2000)
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, 5 * fifth, fifth):
            list(pool.map(send, range(start, start + fifth)))
            readings.append(round(setting.memory(), 1))
    assert readings[-1] - readings[0] < 16, readings
    return f"MiB after each {fifth} requests: {readings}"


def confined(setting: Setting) -> str:
    """A template reaches neither Python nor files, and no client string is opened or written as a path."""
    http, canary = setting.client.http, setting.folder / "canary"
    canary.write_text(SECRET)
    image = [{"type": "image_url", "image_url": {"url": str(canary)}}]
    bodies = [{"chat_template_kwargs": {"escape": number, "canary": str(canary)}} for number in range(len(ESCAPES))]
    bodies += [{"lora_path": str(canary)}, {"model": str(canary)}, {"messages": [{"role": "user", "content": image}]}]
    responses = [http.post("/apply-template", json={"messages": HELLO} | body) for body in bodies[: len(ESCAPES)]]
    responses += [http.post(CHAT, json={"messages": HELLO} | body) for body in bodies]
    responses += [http.get("/v1/files/..%2F..%2Fcanary/content"), http.get(f"/static/{'..%2F' * 12}{canary}")]
    responses += [http.post("/v1/batches", json={"input_file_id": str(canary), "endpoint": CHAT})]
    for response in responses:
        assert response.status_code in (400, 404) and SECRET not in response.text, response.text
    http.post("/v1/files", files={"file": ("../../canary", b"x")}, data={"purpose": "batch"}).raise_for_status()
    assert canary.read_text() == SECRET
    return f"{len(responses)} attempts refused"


def long_input(setting: Setting) -> str:
    """Of a million-line batch input, only the ids stay in memory."""
    path, lines, own = setting.folder / "long.jsonl", setting.count(10**6), psutil.Process()
    with path.open("w") as file:
        file.writelines(f'{{"custom_id": "{number}", "prompt": "{"x" * 1000}"}}\n' for number in range(lines))
    before = peak = own.memory_info().rss
    with path.open("rb") as file:
        for entry in read_entries(file):
            assert entry.problem is None
            peak = peak if entry.line % 10_000 else max(peak, own.memory_info().rss)
    assert entry.line == lines and peak - before < 200 * lines + 2**22, peak - before
    size = path.stat().st_size
    path.unlink()
    return f"{lines} lines, {size >> 20} MiB, were read in {(peak - before) >> 20} MiB"


def start_up(setting: Setting) -> str:
    """A port in use and a cache too large for memory are each one line, before any weight is read."""
    serve = command("serve", setting.model, "--file-storage-path", setting.folder / "other")
    lines = []
    for flags in (["--port", str(urlsplit(setting.client.url).port)], ["--port=0", f"--kv-cache-tokens={10**12}"]):
        done = subprocess.run([*serve, *flags], capture_output=True, text=True, timeout=300)
        assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
        lines.append(done.stderr.splitlines()[-1])
    assert "in use" in lines[0] and "does not fit" in lines[1], lines
    return " | ".join(lines)


class Gate:
    """Lets an engine take a step only when told to, so that steps can be counted exactly."""

    def __init__(self, engine) -> None:
        self.error: Exception | None = None
        self.waiting = False
        self.permits, self._stepped = threading.Semaphore(0), threading.Semaphore(0)
        self._loop, self._step = engine._loop, engine._loop.step
        self._loop.step = self._gated_step

    def _gated_step(self) -> None:
        self.waiting = True
        self.permits.acquire()
        if self.error:
            raise self.error
        self._step()
        self._stepped.release()

    def step(self) -> None:
        """Returns when the engine is idle or waits here again."""
        until(lambda: self.waiting)
        self.waiting = False
        self.permits.release()
        self._stepped.acquire()
        until(lambda: self.waiting or not self._loop.busy)


@contextmanager
def gated_server(setting: Setting):
    pipeline = Pipeline.load(setting.model, EngineOptions(**OPTIONS))
    gate = Gate(pipeline.engine)
    with serving(pipeline, setting.folder / "gated") as client:
        try:
            yield client, gate
        finally:
            gate.permits.release(10**6)


def vanishing(setting: Setting) -> str:
    """The pages of a client that leaves are free within two steps, wherever its request was."""
    taken = {}
    with gated_server(setting) as (client, gate):
        engine = client.engine
        for phase, steps in {"queued": 0, "in prefill": 2, "in decode": 12}.items():
            for stream in (False, True):
                with client.connect(COMPLETIONS, LONG | {"prompt": f"{stream}{phase}".ljust(60), "stream": stream}):
                    until(lambda: gate.waiting)
                    generated = engine.stats().generated_tokens
                    for _ in range(steps):
                        gate.step()
                    stats = engine.stats()
                    assert (stats.cache_use > 0, stats.generated_tokens > generated) == (steps > 0, steps > 8)
                until(lambda: engine._cancelled)  # the server has seen the connection close
                count = 0
                while (stats := engine.stats()).cache_use or stats.running or stats.waiting:
                    gate.step()
                    count += 1
                taken[phase] = max(count, taken.get(phase, 0))
                while gate.waiting:
                    gate.step()
    assert max(taken.values()) <= 2, taken
    return f"steps until the pages were free: {taken}"


def failing(setting: Setting) -> str:
    """When a step raises, running and waiting clients get an error, and /health fails."""
    with gated_server(setting) as (client, gate), ThreadPoolExecutor(20) as pool:
        bodies = [LONG | {"stream": number % 2 == 0} for number in range(20)]
        replies = [pool.submit(client.http.post, COMPLETIONS, json=body) for body in bodies]
        until(lambda: client.engine.stats().waiting == len(bodies))
        for _ in range(4):
            gate.step()
        gate.error = RuntimeError("the device is gone")
        gate.permits.release()
        assert all("the device is gone" in reply.result().text for reply in replies)
        assert client.http.get("/health").status_code == 503
    return f"{len(replies)} clients were told; /health is 503"


def sigterm(setting: Setting) -> str:
    """SIGTERM lets short requests finish, ends the rest with an error at the time limit, and exits with 0."""
    client = setting.client
    with ThreadPoolExecutor() as pool:
        short = pool.submit(client.stream, COMPLETIONS, **LONG | {"max_tokens": 100})
        until(lambda: short.done() or client.metric("requests_processing"))
        endless = pool.submit(client.stream, COMPLETIONS, **LONG | {"prompt": ["a"] * 32, "n": 128})
        until(lambda: client.metric("requests_deferred") > 1000)
        client.process.terminate()
        started = time.monotonic()
        assert short.result()[-1]["choices"][0]["finish_reason"] == "length" and "error" in endless.result()[-1]
    assert client.process.wait(timeout=30) == 0
    return f"exited after {time.monotonic() - started:.1f} s, with --drain-seconds 5"


CHECKS = {
    check.__name__: check
    for check in (fuzz, crowd, stalled, memory, confined, long_input, start_up, vanishing, failing, sigterm)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"Of {', '.join(CHECKS)}. Default: all.")
    parser.add_argument("--scale", type=float, default=1, help="Multiplies the numbers of requests.")
    args = parser.parse_args()
    if unknown := set(args.checks) - set(CHECKS):
        parser.error(f"no such check: {', '.join(unknown)}")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = shutil.copytree(checkpoint("llama"), folder / "model")
        escapes = "".join(f"{{% if escape == {number} %}}{text}{{% endif %}}" for number, text in enumerate(ESCAPES))
        write_tokenizer(model, THINKING_TEMPLATE + escapes, added=MARKERS)
        with serving_process(model, folder / "storage", *FLAGS, "--drain-seconds=5", patience=600) as client:
            for name, check in CHECKS.items():
                if name in (args.checks or CHECKS):
                    print(f"{name}: {check(Setting(client, model, folder, args.scale))}", flush=True)
        assert "Traceback" not in (log := (folder / "storage" / "log").read_text()), log


if __name__ == "__main__":
    main()
