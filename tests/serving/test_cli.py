import gzip
import io
import json
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import fields

import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem
from jaxinfer_serving.cli import main
from jaxinfer_serving.cli.commands import build_parser
from jaxinfer_serving.cli.flags import read_options, read_sampling
from jaxinfer_serving.cli.speculation import read_speculation

from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.sampling import SamplingParams
from jaxinfer.text.pipeline import Pipeline
from tests.serving.servers import COMPLETIONS, HELLO, ROOT, command, joined, serving_process, until
from tests.text.fake_engine import fake_pipeline
from tests.text.tiny_tokenizer import MARKERS, THINKING_TEMPLATE, write_tokenizer


@pytest.fixture
def run(monkeypatch, capsys, tmp_path_factory):
    """Runs the command in this process and returns (status, output, errors). The model repeats its prompt."""

    def load(model, options, text_options, defaults, progress):
        tokenizer = {"template": THINKING_TEMPLATE, "added": MARKERS}
        run.loaded.append(fake_pipeline(folder, run.script, text_options, defaults, tokenizer))
        return run.loaded[-1]

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        try:
            status = main([str(argument) for argument in arguments]) or 0
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    folder, run.loaded, run.script = tmp_path_factory.mktemp("model"), [], lambda request: request.prompt[1:]
    monkeypatch.setattr(Pipeline, "load", load)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return run


def read_results(path):
    return sorted((json.loads(line) for line in path.read_text().splitlines()), key=lambda result: result["line"])


def text_of(result):
    return result["response"]["body"]["choices"][0]["text"]


def test_help_loads_neither_jax_nor_the_server():
    code = "import sys; from jaxinfer_serving.cli.commands import *; build_parser().format_help(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"jax", "numpy", "starlette", "uvicorn", "pydantic", "tokenizers", "rich"} & set(loaded)


def test_every_engine_option_is_a_flag(run):
    status, usage, _ = run("serve", "--help")
    assert status == 0 and all(f"--{each.name.replace('_', '-')}" in usage for each in fields(EngineOptions))
    args = build_parser().parse_args(["chat", "m", "--tp", "2", "--dtype=float32", "--no-prefix-cache"])
    assert read_options(EngineOptions, args) == EngineOptions(tp=2, dtype="float32", prefix_cache=False)


def test_llama_cpps_sampler_flags_set_only_their_fields():
    flags = "--temp 0.5 -s 7 --top-nsigma -1 --mirostat-lr 0.2 --sampler-seq kt -l 5+1 -l 6-2 --ignore-eos"
    args = build_parser().parse_args(["serve", "m", *flags.split(), "--dry-sequence-breaker", "none"])
    assert read_sampling(args) == SamplingParams(
        temperature=0.5,
        seed=7,
        top_n_sigma=-1,
        mirostat_eta=0.2,
        samplers="kt",
        logit_bias={5: 1, 6: -2},
        ignore_eos=True,
        dry_sequence_breakers=[],
    )


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        ("", "COMMAND"),
        ("serv m", "serve"),
        ("generate m", "PROMPT"),
        ("serve m --nope", "--nope"),
        ("serve m --tp two", "'two'"),
        ("serve m --tp 0", "tp=0"),
        ("serve m --top-p 2", "top_p=2"),
        ("serve m --port 70000", "70000"),
        ("serve m --weights-root missing", "not a folder"),
        ("serve m --weights-root . --coordinator 127.0.0.1:1 --num-processes 2 --process-id 0", "one host"),
        ("serve m --api-key=", "empty"),
        ("serve m --allowed-origins example.com", "https://"),
        ("chat m --max-tokens -5", "max_tokens=-5"),
        ("batch m -i missing.jsonl -o out.jsonl", "missing.jsonl"),
        ("batch m -i nowhere://in.jsonl -o out.jsonl", "gs://"),
    ],
)
def test_a_mistake_is_one_line_before_any_loading(run, arguments, hint):
    status, output, errors = run(*arguments.split())
    assert status in (1, 2) and not output and not run.loaded
    assert errors.count("\n") == 1 and hint in errors


def test_a_port_in_use_is_reported_before_loading(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, errors = run("serve", "m", "--port", taken.getsockname()[1], "--file-storage-path", tmp_path)
    assert (status, run.loaded) == (1, []) and "in use" in errors and "--port" in errors


def test_generate_prints_only_the_continuation(run):
    assert run("generate", "m", "one two", "--stop", " t", "--temp", 0.25)[:2] == (0, "one\n")
    assert run.loaded[0].engine.requests[0].params.temperature == 0.25
    status, output, errors = run("generate", "m", "-", "-n", 3, stdin="piped")
    assert (status, output) == (0, "pip\n") and "cut off after 3 tokens" in errors


def test_chat_keeps_the_conversation_until_it_is_cleared(run):
    run.script = "<think>Hm.</think>Yes."
    status, output, errors = run("chat", "m", "--system", "Agree.", stdin="A?\n\nB?\n/clear\nC?\n/exit\nD?\n")
    assert (status, output, errors.count("Hm.")) == (0, "Yes.\n" * 3, 3)
    [pipeline] = run.loaded
    _, second, third = [pipeline.detokenize(request.prompt) for request in pipeline.engine.requests]
    opening, ending = "<|bos|><|turn|>system\nAgree.<|end|><|turn|>user\n", "<|end|><|turn|>assistant\n"
    assert (second, third) == (f"{opening}A?{ending}Yes.<|end|><|turn|>user\nB?{ending}", f"{opening}C?{ending}")


def test_batch_answers_every_kind_of_line_and_goes_on_after_bad_ones(run, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "new" / "out.jsonl"
    wrapped = {"custom_id": "w", "method": "POST", "url": COMPLETIONS, "body": {"prompt": "wxyz", "max_tokens": 1}}
    lines = [{"prompt": "abcd"}, "oops", wrapped, {"messages": HELLO}, {"prompt": "a", "top_p": 7}]
    source.write_text("\r\n".join(map(json.dumps, lines)), "utf-16")
    assert run("batch", "m", "--input", source, "--output", target, "--max-tokens", 3)[:2] == (0, "")
    plain, bad, openai, chat, refused = read_results(target)
    assert (text_of(plain), text_of(openai), openai["custom_id"]) == ("abc", "w", "w")
    assert (bad["line"], bad["response"], bad["error"]["code"]) == (2, None, "invalid_json_line")
    assert (chat["response"]["body"]["object"], refused["response"]["status_code"]) == ("chat.completion", 400)


def test_a_batchs_lines_follow_the_servers_rules_for_fields(run, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        {"custom_id": "a", "prompt": "abcd", "max_new_tokens": 1, "return_token_ids": True},
        {"prompt": "a", "x": 1},
    ]
    source.write_text("\n".join(map(json.dumps, lines)))
    assert run("batch", "m", "-i", source, "-o", target, "--max-tokens", 3, "--strict-fields")[0] == 0
    answered, refused = (result["response"]["body"] for result in read_results(target))
    assert (answered["choices"][0]["token_ids"], refused["error"]["param"]) == ([ord("a")], "x")


def test_a_line_whose_own_limit_is_dropped_gets_the_batchs(run, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"prompt": "abcdef", "max_new_tokens": -5}))
    assert run("batch", "m", "-i", source, "-o", target, "--max-tokens", 3)[0] == 0
    assert read_results(target)[0]["response"]["body"]["choices"][0]["text"] == "abc"


def test_batch_again_does_only_what_is_missing_and_refuses_a_changed_input(run, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    arguments = ("batch", "m", "-i", source, "-o", target)
    source.write_text('{"prompt": "a"}\n')
    assert run(*arguments)[0] == run(*arguments)[0] == 0 and len(run.loaded) == 1
    source.write_text('{"prompt": "a"}\n{"prompt": "b"}\n')
    assert run(*arguments)[0] == 0 and len(run.loaded[1].engine.requests) == 1
    source.write_text('{"prompt": "changed"}\n{"prompt": "b"}\n')
    status, _, errors = run(*arguments)
    assert status == 1 and "has changed" in errors and list(map(text_of, read_results(target))) == ["a", "b"]
    status, _, errors = run("batch", "m", "-i", source, "-o", source)
    assert status == 1 and "is the input" in errors


def test_a_batch_is_not_resumed_under_other_settings_unless_it_records_none(run, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def resume(prompts, model, *flags):
        source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        return run("batch", model, "-i", source, "-o", target, *flags)

    resume("a", "m", "--temp", 0)
    status, _, errors = resume("ab", "n", "--top-k", 5, "--tp", 1)
    changes = "model was m and is n; temperature was 0.0 and is not set; top_k was not set and is 5. Restore"
    assert status == 1 and changes in errors and len(run.loaded) == 1
    assert resume("ab", "n", "--allow-changes")[0] == resume("abc", "n", "--max-num-seqs", 2)[0] == 0
    assert [result["settings"]["model"] for result in read_results(target)] == ["m", "n", "n"]

    unnumbered = [{key: value for key, value in each.items() if key != "settings"} for each in read_results(target)]
    target.write_text("".join(json.dumps(result) + "\n" for result in unnumbered))
    assert resume("abcd", "o")[0] == 0 and list(map(text_of, read_results(target))) == list("abcd")


@pytest.mark.parametrize(
    "save",
    [
        lambda rows: "\n".join(map(json.dumps, rows)).encode(),
        lambda rows: gzip.compress("\n".join(map(json.dumps, rows)).encode()),
        lambda rows: json.dumps(rows, indent=2).encode("utf-16"),
    ],
    ids=["lines", "gzip", "array"],
)
def test_rows_of_a_table_act_or_are_named_as_ignored(run, save, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out.jsonl"
    rows = [
        {"id": 7.0, "prompt": "abcd", "max_tokens": 2.0, "system": "Be brief.", "topic": "x", "messages": None},
        {"id": "b", "messages": HELLO, "system": "Be brief.", "sampling_params": {"max_new_tokens": 1.0, "top_k": 3}},
        {"id": "c", "prompt": "a", "top_k": 1, "sampling_params": {"top_k": 3}},
        {"body": {"prompt": "a"}, "temperature": 0},
    ]
    source.write_bytes(save(rows))
    assert run("batch", "m", "-i", source, "-o", target)[0] == 0
    plain, chat, torn, wrapped = results = read_results(target)
    assert [result.get("input_id") for result in results] == [7, "b", "c", None] and text_of(plain) == "ab"
    assert (plain["ignored_fields"], wrapped["ignored_fields"]) == (["system", "topic"], ["temperature"])
    assert "ignored_fields" not in chat and "another value in sampling_params" in torn["error"]["message"]
    [request] = [each for each in run.loaded[0].engine.requests if each.params.top_k == 3]
    assert request.params.max_tokens == 1 and "system\nBe brief." in run.loaded[0].detokenize(request.prompt)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(gzip.compress(b'{"prompt": "a"}\n')[:-6], "damaged gzip file"), (b'[\n{"prompt": "a"}\n', "one JSON array")],
    ids=["gzip", "array"],
)
def test_a_file_that_is_cut_short_is_named_before_any_loading(run, data, cause, tmp_path):
    (tmp_path / "in").write_bytes(data)
    status, _, errors = run("batch", "m", "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert status == 1 and cause in errors and not run.loaded


class Bucket(MemoryFileSystem):
    """As in an object store, a folder cannot be made, and exists only while it holds an object."""

    def mkdir(self, *_, **__):
        pass

    makedirs = mkdir


def test_batch_reads_and_resumes_in_an_object_store(run, monkeypatch):
    monkeypatch.setattr(Bucket, "store", {})
    monkeypatch.setattr(epath.gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", lambda _: Bucket())
    source, target = epath.Path("s3://bucket/in.jsonl"), epath.Path("s3://bucket/out.jsonl")
    assert "is not a regular file" in run("batch", "m", "-i", source, "-o", target)[2]
    for prompts in ("a", "abc"):
        source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        assert run("batch", "m", "-i", source, "-o", target)[0] == 0
        assert list(map(text_of, read_results(target))) == list(prompts)
    assert [len(pipeline.engine.requests) for pipeline in run.loaded] == [1, 2]
    assert sorted(Bucket.store) == [str(source), str(target)]


def test_batch_fails_if_every_line_does(run, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "a", "model": "gpt"}\n')
    status, _, errors = run("batch", "m", "-i", tmp_path / "in", "-o", tmp_path / "out")
    assert status == 1 and "every line failed" in errors
    assert run("batch", "m", "-i", tmp_path / "in", "-o", tmp_path / "again", "--served-model-name", "gpt")[0] == 0


@pytest.mark.slow
def test_a_batch_killed_at_ten_random_moments_answers_each_line_once(tmp_path):
    write_tokenizer(tmp_path)
    source, target, rng = tmp_path / "in.jsonl", tmp_path / "out.jsonl", random.Random(0)
    prompts = [f"line {number}" for number in range(6000)]
    source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    target.touch()
    arguments = command("batch", tmp_path, "-i", source, "-o", target, fake=True)
    for _ in range(10):
        goal = target.stat().st_size + rng.choice([0, rng.randrange(100_000), rng.randrange(100_000)])
        with subprocess.Popen(arguments, cwd=ROOT) as process:
            until(lambda: target.stat().st_size >= goal)  # noqa: B023
            time.sleep(rng.random() / 50)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert 0 < target.read_text().count("\n") < len(prompts)
    subprocess.run(arguments, cwd=ROOT, check=True)
    assert list(map(text_of, read_results(target))) == prompts


@pytest.mark.slow
def test_sigterm_finishes_the_running_stream_and_exits_with_0(tmp_path):
    write_tokenizer(tmp_path)
    with serving_process(tmp_path, tmp_path / "storage", fake=True) as client, ThreadPoolExecutor() as pool:
        streamed = pool.submit(client.stream, COMPLETIONS, prompt="x" * 1000, max_tokens=1000)
        until(lambda: client.metric("requests_processing"))
        client.process.terminate()
        assert joined(streamed.result(), "text") == "x" * 1000
        assert client.process.wait() == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ('--speculative-config {"method":"ngram","num_speculative_tokens":4}', ("ngram", 4)),
        ('--speculative-config {"method":"eagle3","model":"a/b"}', ("a/b", None)),
        ('--speculative-config {"method":"deepseek_mtp"} --speculate-tokens 1', ("mtp", 1)),
        ("--spec-method draft_model --spec-model a/b --spec-tokens 2", ("a/b", 2)),
        ("--speculative-algorithm STANDALONE --speculative-draft-model-path a/b --speculative-adaptive", ("a/b", None)),
        ("--speculative-algorithm EAGLE --speculative-num-steps 3 --speculative-num-draft-tokens 4", ("mtp", 3)),
        ("--speculative-algorithm NEXTN --speculative-eagle-topk 1", ("mtp", None)),
        ("--speculative-algorithm EAGLE3", "names no drafter"),
        ("--speculate ngram --spec-model a/b", "disagree on the drafter"),
        ("--speculate mtp --spec-tokens 3 --speculative-num-draft-tokens 8", "disagree on the number of drafts"),
        ('--speculative-config {"method":"ngram","prompt_lookup_max":4}', "prompt_lookup_max, which is not supported"),
        ('--speculative-config {"model":1}', "must be ngram, mtp"),
        ("--speculative-adaptive", "does nothing alone"),
        ("--speculative-config []", "must be a JSON object"),
    ],
)
def test_the_speculation_flags_of_vllm_and_sglang_are_honoured_or_refused(flags, expected):
    args = build_parser().parse_args(["serve", "model", *flags.split()])
    refused = isinstance(expected, str)
    with pytest.raises(InvalidOption, match=expected) if refused else nullcontext():
        read_speculation(args)
        options = read_options(EngineOptions, args)
    assert refused or (options.speculate, options.speculate_tokens) == expected
