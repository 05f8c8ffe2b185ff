import json
import threading
from contextlib import closing, contextmanager
from dataclasses import astuple, replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from jaxinfer_serving.bench import clients, report, rounds
from jaxinfer_serving.bench.timing import Piece, Stream
from jaxinfer_serving.bench.workloads import WORKLOADS, choose
from jaxinfer_serving.cli import commands, main

from jaxinfer.text.results import Delta, Usage
from tests.serving.servers import PATIENCE, serving
from tests.text.fake_engine import fake_pipeline
from tests.text.scripted import write_scripted


class Steady:
    """A client whose engine starts after two seconds and gives four tokens a second. A word is a token."""

    def __init__(self):
        self.prompts = []

    def generate(self, prompt, tokens):
        self.prompts.append(prompt)
        return Stream(len(str(prompt).split()), 10.0, [Piece(12 + index / 4, 1) for index in range(tokens)])

    def tokenize(self, text):
        return [sum(word.encode()) for word in text.split()]


def worded(folder, **options):
    pipeline = fake_pipeline(folder / "model", "word " * 300, **{"max_model_len": 8192, "delay": 0.001} | options)
    return closing(pipeline)


def refusal(capsys, *line):
    with pytest.raises(SystemExit) as stopped:
        main(["bench", "org/tiny", *line])
    assert stopped.value.code == 1
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "speed", "gap"),
    [
        ("decode", 4, 250),
        ("prefill", 470 / 2, None),
        ("batch", 16 * 48 / (2 + 47 / 4), 250),
        ("shared", 8 * 16 / (2 + 15 / 4), 250),
        ("edit", 4, 250),
        ("prose", 4, 250),
        ("long", 4, 250),
    ],
)
def test_figures_of_an_engine_that_starts_after_two_seconds_and_gives_four_tokens_a_second(name, speed, gap):
    client = Steady()
    figures = report.measure(client, [WORKLOADS[name]], rounds=4)["workloads"][name]
    assert figures == {
        "tokens_per_second": speed,
        "first_token_ms": 2000,
        "between_tokens_ms": gap,
        "first_token_p99_ms": 2000,
        "between_tokens_p99_ms": gap,
    }
    assert len(set(map(str, client.prompts))) == len(client.prompts) == 1 + 4 * WORKLOADS[name].streams
    if name == "shared":
        assert len({prompt[:1000] for prompt in client.prompts[1:]}) == 4


def test_the_default_workloads_and_their_table():
    assert report.as_table(report.measure(Steady(), choose(None, None, None), rounds=1)).splitlines() == [
        "          tokens/s   first token   between tokens",
        "decode         4.0       2000 ms         250.0 ms",
        "prefill      235.0       2000 ms",
        "batch         55.9       2000 ms         250.0 ms",
        "shared        22.3       2000 ms         250.0 ms",
    ]


def test_a_request_rate_adds_percentiles_to_the_table():
    assert report.as_table(report.measure(Steady(), choose(None, 1e6, 11), rounds=1)).splitlines() == [
        "          tokens/s   first token        p99   between tokens         p99",
        "batch         38.4       2000 ms    2000 ms         250.0 ms    250.0 ms",
        "shared        30.6       2000 ms    2000 ms         250.0 ms    250.0 ms",
    ]


def test_percentiles_are_of_all_rounds_together():
    waits, gaps = np.random.default_rng(0).exponential(size=(2, 250))
    streams = [Stream(1, 0, [Piece(wait, 1), Piece(wait + gap, 1)]) for wait, gap in zip(waits, gaps, strict=True)]
    _, *times = astuple(report.summarize(WORKLOADS["batch"], [streams[:100], streams[100:]]))
    expected = [*np.median([waits, gaps], axis=1), *np.percentile([waits, gaps], 99, axis=1, method="inverted_cdf")]
    assert times == pytest.approx(1e3 * np.array(expected))


def test_arrivals_are_a_seeded_poisson_process(monkeypatch):
    def waits():
        """On a clock that stands still, each wait is the time from the round's start."""
        asked = []
        monkeypatch.setattr(rounds, "Event", lambda: SimpleNamespace(wait=asked.append))
        rounds.Bench(Steady()).run_round(replace(choose(["batch"], 5, 1000)[0], tokens=1))
        return asked

    monkeypatch.setattr(rounds, "time", SimpleNamespace(perf_counter=lambda: 7.0))
    starts = waits()
    assert starts == waits() and starts[0] == 0
    gaps = np.sort([late - early for early, late in pairwise(starts)])
    distance = np.abs(1 - np.exp(-5 * gaps) - np.arange(999) / 999).max()
    assert distance < 1.63 / np.sqrt(999)  # Kolmogorov and Smirnov's test, at 1%


def test_a_request_does_not_wait_for_earlier_answers():
    client = Steady()
    bench, everyone, generate = rounds.Bench(client), threading.Barrier(40), client.generate
    client.generate = lambda *request: (everyone.wait(PATIENCE), generate(*request))[1]
    assert len(bench.run_round(choose(["batch"], 1e4, 40)[0])) == 40


def test_a_failure_ends_a_round_that_would_take_hours():
    def fail(prompt, tokens):
        raise OSError("the server has gone")

    client = Steady()
    bench, client.generate = rounds.Bench(client), fail
    with pytest.raises(OSError, match="has gone"):
        bench.run_round(choose(["batch"], 0.001, None)[0])


@pytest.fixture
def ticking(monkeypatch):
    """The clients' clock gains a second whenever it is read."""
    monkeypatch.setattr(clients, "time", SimpleNamespace(perf_counter=count().__next__))


def test_tokens_that_arrive_together_are_counted_by_their_ids(ticking):
    class Job(list):
        usage = Usage(prompt_tokens=9, completion_tokens=64)

    job = Job(Delta(0, "text", token_ids=[5] * size) for size in (4, 10, 50))
    stream = clients.InProcess(SimpleNamespace(complete=lambda request: job)).generate("Once", 64)
    assert astuple(report.summarize(WORKLOADS["decode"], [[stream]])) == (60 / 2, 1000, 1000 / 50, 1000, 1000 / 10)


@contextmanager
def replaying(chunks):
    """The URL of a server that streams `chunks`, whatever it is asked."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(f"data: {json.dumps(chunk)}\n" for chunk in chunks).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"


def test_a_servers_tokens_are_counted_by_its_usage_and_the_role_is_not_a_token(ticking):
    deltas = [{"role": "assistant", "content": None}, {"reasoning_content": "Hm"}, {"content": "a b"}, {"content": "c"}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"delta": {}, "finish_reason": "length"}]}]
    chunks += [{"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 21}}]
    with replaying(chunks) as url:
        stream = clients.OverHttp(url, "org/tiny").generate(clients.Chat("Hi"), 21)
    assert stream == Stream(9, 0, [Piece(2, 1), Piece(3, 10), Piece(5, 10)])


@pytest.mark.parametrize(
    ("texts", "usage", "message"),
    [
        (["a", "b"], None, "asked for 64 tokens and got None"),
        (["a", "b"], {"completion_tokens": 2}, "asked for 64 tokens and got 2"),
        (["a"], {"completion_tokens": 64}, "came in one piece"),
        ([], {"completion_tokens": 64}, "none was streamed"),
    ],
)
def test_a_reply_that_cannot_be_timed_is_refused(texts, usage, message):
    chunks = [*({"choices": [{"text": text}]} for text in texts), {"usage": usage}]
    with replaying(chunks) as url, pytest.raises(ValueError, match=message):
        clients.OverHttp(url, "org/tiny").generate("Once", 64)


def test_a_server_is_timed_through_its_url(tmp_path, capsys):
    with worded(tmp_path, delay=0.002) as pipeline, serving(pipeline, tmp_path / "storage", api_key="secret") as client:
        line = ["--url", f"{client.url}/v1", "--workloads", "decode", "--rounds", "1", "--json"]
        assert "answered 401" in refusal(capsys, *line)
        main(["bench", "org/tiny", *line, "--api-key", "secret"])
    assert json.loads(capsys.readouterr().out)["workloads"]["decode"]["tokens_per_second"] > 0
    assert [request.params.max_tokens for request in pipeline.engine.requests] == [4, 64]


def test_the_engine_gets_the_same_requests_in_process_and_through_a_url(tmp_path):
    workloads = [WORKLOADS[name] for name in ("edit", "prose", "long")]
    with worded(tmp_path) as pipeline, serving(pipeline, tmp_path / "storage") as server:
        for client in (clients.InProcess(pipeline), clients.OverHttp(server.url, "org/tiny")):
            report.measure(client, workloads, rounds=1)
    requests = [
        (list(each.prompt), each.params.temperature, each.params.max_tokens) for each in pipeline.engine.requests
    ]
    assert requests[:4] == requests[4:]
    _, edit, prose, long = requests[:4]
    assert (edit[1:], prose[1:], long[1:]) == ((0, 256), (0, 128), (0.8, 64))
    assert len(long[0]) == 8000
    before, _, after = pipeline.detokenize(edit[0]).partition(WORKLOADS["edit"].chats[0])
    assert "user" in before and "assistant" in after


@pytest.mark.parametrize("context", [4096, 8030])
def test_long_names_the_context_that_it_needs(tmp_path, capsys, monkeypatch, context):
    with worded(tmp_path, max_model_len=context) as pipeline, serving(pipeline, tmp_path / "storage") as server:
        message = refusal(capsys, "--workloads", "long", "--url", server.url)
        assert "long, which needs a context of 8064 tokens, failed" in message
        pipeline.engine.requests.clear()
        monkeypatch.setattr(commands, "_load", lambda *_, **__: pipeline)
        message = refusal(capsys, "--workloads", "decode", "long")
    assert f"long needs a context of 8064 tokens, and this engine has {context}" in message
    assert not pipeline.engine.requests


def test_a_model_without_a_chat_template_is_refused_before_anything_runs(tmp_path, capsys, monkeypatch):
    with worded(tmp_path, tokenizer={"template": None}) as pipeline:
        monkeypatch.setattr(commands, "_load", lambda *_, **__: pipeline)
        assert "edit needs a chat template" in refusal(capsys, "--workloads", "decode", "edit")
    assert not pipeline.engine.requests


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--url http://127.0.0.1:1 --quantize int8", "engine flags cannot change a server"),
        ("--request-rate 0", "--request-rate 0 must be"),
        ("--request-rate -2", "--request-rate -2 must be"),
        ("--request-rate nan", "--request-rate nan must be"),
        ("--request-rate inf", "--request-rate inf must be"),
        ("--request-rate 2 --workloads batch edit long", "the one request of edit, long; use it with batch or shared"),
        ("--request-rate 2 --num-prompts 1", "--num-prompts 1 must be at least 2"),
        ("--num-prompts 8", "give a rate too"),
    ],
)
def test_bad_flags_are_refused_by_name(capsys, line, message):
    assert message in refusal(capsys, *line.split())


@pytest.mark.exhaustive
def test_in_process_the_table_has_shares_of_the_ceilings(tmp_path, capsys):
    sizes = ["--dtype", "float32", "--tp", "1", "--max-num-seqs", "8", "--max-step-tokens", "8"]
    main(["bench", str(write_scripted(tmp_path)), "--workloads", "decode", "--rounds", "1", *sizes])
    _, decode, ceilings = capsys.readouterr().out.splitlines()
    assert decode.startswith("decode") and decode.endswith("% of bandwidth") and "GFLOP/s" in ceilings
