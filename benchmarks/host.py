"""What the host costs beside a fast accelerator.

python -m benchmarks host [MODEL] [--streams 256] [--step-ms 5] [--seconds 10]

The device is simulated: it works through its commands in order, a forward pass takes a fixed time, and the sampler
recites a text. The rest is what `jaxinfer serve` runs, from the scheduler to the socket. Only MODEL's tokenizer and
config are read. The clients are in another process; each starts a new chat when its last one ends, and every reply is
checked.
"""

import argparse
import json
import multiprocessing
import random
import selectors
import socket
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPResponse
from io import BytesIO
from itertools import pairwise
from statistics import median
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
from jaxinfer_convert import resolve

PROMPT_TOKENS, SHORTEST, LONGEST = 100, 400, 1200  # a reply's length is drawn between the last two
TEXT = "The naïve café owner counted 1,204 cups, wrote “enough” in the ledger, and went home.\n\n"


@dataclass
class Pending:
    """A device's array: reading it waits until the device has made it."""

    value: np.ndarray
    ready_at: float

    def __array__(self, dtype=None, copy=None) -> np.ndarray:
        time.sleep(max(0, self.ready_at - time.perf_counter()))
        return self.value


class SimulatedRunner:
    """Stands in for `Runner`. As in JAX, a command gives up the interpreter lock and does not wait for the device."""

    def __init__(self, config, streams: int, recited: list[int], step_seconds: float) -> None:
        from jaxinfer.cache.groups import CacheGroups
        from jaxinfer.engine.sizes import Sizes

        groups = CacheGroups.of([config.window if n in config.sliding_layers else None for n in range(config.layers)])
        sizes = Sizes(2048, streams, 2048, 16, groups, blocks=streams * 128 * groups.tables, cheap_padding=True)
        engine_config = SimpleNamespace(model_config=config, sizes=sizes, adapters=None)
        engine_config.model = SimpleNamespace(expert_layers=[])
        self.programs = SimpleNamespace(sizes=sizes, engine_config=engine_config, lazy_params={})
        self.ranks, self.asleep = 1, False
        self.starts: list[float] = []  # of each forward pass
        self.built_at = 0.0  # the engine thread's CPU time when a step's last input was handed over
        self._recited, self._drawn = np.array(recited, np.int32), np.zeros(streams + 1, int)
        self._step_seconds, self._free_at = step_seconds, 0.0

    def _dispatch(self, seconds: float = 0.0) -> None:
        if self._step_seconds:
            time.sleep(0)
        self._free_at = max(self._free_at, time.perf_counter()) + seconds

    def admit(self, slot: np.ndarray, *_: np.ndarray) -> None:
        self._dispatch()
        self._drawn[slot] = 0

    def set_pages(self, slot: np.ndarray, pages: np.ndarray) -> None:
        self._dispatch()

    def forward(self, packed: np.ndarray) -> None:
        self._dispatch(self._step_seconds)
        self.starts.append(self._free_at - self._step_seconds)

    def head(self, rows: np.ndarray) -> None:
        self.built_at = time.thread_time()
        self._dispatch()

    def sample(self, slots: np.ndarray, mask: None, drafts: None) -> list[SimpleNamespace]:
        self._dispatch()
        tokens = self._recited[self._drawn[slots] % len(self._recited)]
        self._drawn[slots] += 1
        return [SimpleNamespace(token=Pending(tokens, self._free_at), status=Pending(0 * tokens, self._free_at))]

    def close(self) -> None:
        pass


@dataclass
class Chat:
    tokens: int
    pieces: list[bytes] = field(default_factory=list)
    times: list[float] = field(default_factory=list)

    def text(self) -> str:
        response = HTTPResponse(SimpleNamespace(makefile=lambda _: BytesIO(b"".join(self.pieces))))
        response.begin()
        *events, done, _ = response.read().decode().split("\n\n")
        assert (response.status, done) == (200, "data: [DONE]"), done
        deltas = (json.loads(event[6:])["choices"][0]["delta"] for event in events if event.startswith("data: "))
        return "".join(delta.get("content", "") for delta in deltas)


def run_clients(port: int, streams: int, seconds: float, spelled: list[bytes]) -> tuple[int, float, float]:
    """Returns the number of replies, and the median and 99th percentile of the time between two reads of one."""
    rng, selector, chats = random.Random(0), selectors.DefaultSelector(), []

    def ask(connection: socket.socket) -> None:
        chats.append(Chat(rng.randint(SHORTEST, LONGEST)))
        messages = [{"role": "user", "content": f"{len(chats)}. {TEXT * 2}"}]
        body = json.dumps({"messages": messages, "max_tokens": chats[-1].tokens, "stream": True}).encode()
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        selector.register(connection, selectors.EVENT_READ, chats[-1])

    deadline = time.monotonic() + seconds
    for _ in range(streams):
        ask(socket.create_connection(("127.0.0.1", port)))
    while selector.get_map():
        for (connection, _, _, chat), _ in selector.select():
            chat.pieces.append(connection.recv(1 << 16))
            chat.times.append(time.monotonic())
            assert chat.pieces[-1], "the server closed a connection"
            if b"".join(chat.pieces[-2:]).endswith(b"\r\n0\r\n\r\n"):
                selector.unregister(connection)
                ask(connection) if time.monotonic() < deadline else connection.close()
    recital = spelled * -(-LONGEST // len(spelled))
    for chat in chats:
        assert chat.text() == b"".join(recital[: chat.tokens]).decode(errors="replace")
    gaps = [later - earlier for chat in chats for earlier, later in pairwise(chat.times[1:])]
    return len(chats), median(gaps), float(np.percentile(gaps, 99))


def measure_serving(config, text, streams: int, step_seconds: float, seconds: float) -> None:
    from jaxinfer_serving.http.options import ServerOptions
    from jaxinfer_serving.http.server import Server
    from jaxinfer_serving.service import Service

    from jaxinfer.engine.engine import Engine
    from jaxinfer.text.pipeline import Pipeline

    recited = text.tokenizer.encode(TEXT)
    runner, service = SimulatedRunner(config, streams, recited, step_seconds), Service("simulated")
    engine = Engine(runner, vocabulary=text.tokenizer, end_ids=text.end_ids)
    service.attach(Pipeline(engine, text))

    def readings() -> np.ndarray:
        threads = {thread.name: thread.ident for thread in threading.enumerate()}
        cpu = [time.clock_gettime(time.pthread_getcpuclockid(threads[name])) for name in ("jaxinfer-engine", "http")]
        return np.array([time.perf_counter(), engine.stats().generated_tokens, time.process_time(), *cpu])

    with (
        tempfile.TemporaryDirectory() as storage,
        closing(Server(service, ServerOptions(port=0, file_storage_path=storage))) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other,
    ):
        spelled = list(map(text.tokenizer.token_bytes, recited))
        clients = other.submit(run_clients, urlsplit(server.url).port, streams, seconds + 2, spelled)
        while engine.stats().running < 0.95 * streams and not clients.done():
            time.sleep(0.05)
        before = readings()
        time.sleep(seconds)
        elapsed, tokens, *cpu = readings() - before
        replies, usual_gap, long_gap = clients.result()

    steps = sum(before[0] <= start < before[0] + elapsed for start in runner.starts)
    whole, engine_thread, http_thread = (1e3 * each / steps for each in cpu)
    print(f"{streams} streams over HTTP, with a step of {step_seconds * 1e3:g} ms; {replies} replies, all correct")
    print(f"  device busy {steps * step_seconds / elapsed:.1%}")
    print(f"  {tokens / elapsed:,.0f} tokens/s, {tokens / steps:.1f} in a step")
    print(f"  a client reads every {usual_gap * 1e3:.0f} ms (median), {long_gap * 1e3:.0f} ms (99th percentile)")
    print(f"  CPU time a step: {whole:.2f} ms, of which the engine {engine_thread:.2f} and HTTP {http_thread:.2f}")


def measure_scheduling(config, sequences: int) -> None:
    """The mean CPU time of a decode step up to its last input, with a device that takes no time."""
    from jaxinfer.engine.loop import Loop
    from jaxinfer.engine.request import Request
    from jaxinfer.engine.sequence import Sequence
    from jaxinfer.sampling import SamplingParams

    runner, rng, steps = SimulatedRunner(config, sequences, [1], 0.0), random.Random(0), 1000
    loop = Loop(runner, prefix_cache=True)
    for index in range(sequences):
        prompt = rng.choices(range(config.vocab_size), k=PROMPT_TOKENS + index % 16)
        loop.add(
            Sequence(Request(prompt, SamplingParams()), LONGEST, runner.programs.sizes.page_size, 0, lambda _: None)
        )
    for _ in range(LONGEST - steps - 1):
        loop.step()
    total = 0.0
    for _ in range(steps):
        started = time.thread_time()
        loop.step()
        total += runner.built_at - started
    assert loop.stats().running == sequences
    print(f"scheduling and building one step's inputs, {sequences} running: {1e3 * total / steps:.3f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--step-ms", type=float, default=5, help="what the device takes for a forward pass")
    parser.add_argument("--seconds", type=float, default=10)
    args = parser.parse_args()

    # The clients' process imports this file too, and should not load JAX.
    from jaxinfer_serving.service import favour_the_engine

    from jaxinfer.models import read_config
    from jaxinfer.text.model import TextModel
    from jaxinfer.text.options import TextOptions

    folder = resolve(args.model, weights=False)
    config, text = read_config(folder), TextModel.load(folder, TextOptions())
    favour_the_engine()
    for sequences in (1, args.streams):
        measure_scheduling(config, sequences)
    measure_serving(config, text, args.streams, args.step_ms / 1e3, args.seconds)


if __name__ == "__main__":
    main()
