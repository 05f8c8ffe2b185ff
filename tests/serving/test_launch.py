"""vLLM's and SGLang's launch lines, and config files, against the flags of ours that they stand for."""

import json
import logging
import shlex

import pytest
import yaml
from jaxinfer_serving.cli import main
from jaxinfer_serving.cli.commands import build_parser, settle
from jaxinfer_serving.cli.flags import read_options, read_sampling, with_dashes
from jaxinfer_serving.http.app import HEALTH
from jaxinfer_serving.http.options import ServerOptions

from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import InvalidOption
from jaxinfer.parallel.options import ClusterOptions
from jaxinfer.text.options import TextOptions
from jaxinfer.text.parsing import formats
from tests.serving.servers import ROOT


def settings(line):
    args = build_parser().parse_args(with_dashes(["serve", *shlex.split(line)]))
    settle(args)
    options = [read_options(kind, args) for kind in (EngineOptions, TextOptions, ServerOptions, ClusterOptions)]
    return args.model, args.served_model_name, read_sampling(args), *options


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--model m -tp 4 --max_model_len 32k --gpu-memory-utilization 0.9 --max-num-batched-tokens 8K --dtype half"
            " --block-size 32 --no-enable-prefix-caching --enforce-eager --swap-space 4 --trust-remote-code -pp 1",
            "m --tp 4 --max-model-len 32000 --memory-fraction 0.9 --max-step-tokens 8192 --dtype bfloat16"
            " --page-size 32 --no-prefix-cache",
        ),
        (
            "--model-path m --tp-size 8 --ep-size 2 --context-length -1 --max-running-requests 64 --dtype float"
            " --mem-fraction-static 0.8 --max-total-tokens 4096 --disable-radix-cache --nnodes 1 --node-rank 0",
            "m --ep 2 --tp 4 --max-num-seqs 64 --dtype float32 --memory-fraction 0.8 --kv-cache-tokens 4096"
            " --no-prefix-cache",
        ),
        ("m -tp 8 --enable-expert-parallel -q int8", "m --ep 8 --tp 1 --quantize int8"),
        ("m -dp 16 --enable-expert-parallel", "m --dp 16 --ep 1 --tp 1 --dp-attention"),
        ("m --tp 16 --dp-size 8 --enable-dp-attention", "m --dp 8 --ep 2 --tp 1 --dp-attention"),
        ("m --nnodes 2 --master-addr 127.0.0.1", "m --num-processes 2 --process-id 0 --coordinator 127.0.0.1:29501"),
        (
            "m --nnodes 2 --node-rank 1 --dist-init-addr 127.0.0.1:5",
            "m --num-processes 2 --process-id 1 --coordinator 127.0.0.1:5",
        ),
        (
            """m --override-generation-config '{"temperature": 0.5}' --allowed-origins '["*"]' --tp 2 -tp 2""",
            "m --temp 0.5 --allowed-origins * --tp 2",
        ),
    ],
)
def test_their_launch_lines_mean_ours(theirs, ours):
    assert settings(theirs) == settings(ours)


def test_flags_without_effect_are_listed_in_one_line(caplog, tmp_path):
    (tmp_path / "c.yaml").write_text("enable-chunked-prefill: false")
    with caplog.at_level(logging.WARNING):
        settings(f"m --enable-metrics --attention-backend fa3 --seed 0 --config {tmp_path}/c.yaml")
    idle, seed = caplog.messages
    assert idle.endswith("--enable-chunked-prefill --enable-metrics --attention-backend")
    assert "every request the same seed" in seed


def test_dp_attention_on_one_rank_is_said_to_have_no_effect(caplog):
    settings("m --tp-size 8 --enable-dp-attention")
    assert "--enable-dp-attention has no effect" in caplog.text


@pytest.mark.parametrize(
    ("line", "status", "hint"),
    [
        ("", 2, "MODEL"),
        ("m --model n", 1, "--model sets model to n, but another flag sets it to m"),
        ("m --tp 2 --tensor-parallel-size 4", 1, "sets tp to 4"),
        ("m --enable-prefix-caching --disable-radix-cache", 1, "prefix_cache"),
        ("m --tp-size 4 --ep-size 3", 1, "must divide the 4 devices"),
        ("m --pp-size 2", 2, "no pipeline parallelism"),
        ("m --hf-overrides {}", 2, "config.json"),
        ("FOLDER -q awq", 2, "the model is in gptq"),
        ("""m --override-generation-config '{"num_beams": 2}'""", 1, "num_beams"),
        ("m --default-chat-template-kwargs []", 2, "not a JSON object"),
        ("m --log-level loud", 1, "debug, info"),
        ("m --ssl-keyfile key.pem", 1, "--ssl-certfile"),
        ("m --port 0 --file-storage-path FOLDER --ssl-certfile FOLDER/config.json", 1, "cannot read a certificate"),
        ("m --config FOLDER/absent.yaml", 1, "absent.yaml"),
        ("m --config FOLDER/config.json", 1, "has --model-type, which it cannot set"),
    ],
)
def test_what_cannot_be_honoured_stops_the_start_with_one_line(line, status, hint, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    config = {"model_type": "llama", "quantization_config": {"quant_method": "gptq"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert settings(f"{tmp_path} -q gptq_marlin") == settings(str(tmp_path))
    with pytest.raises(SystemExit) as stop:
        main(["serve", *shlex.split(line.replace("FOLDER", str(tmp_path)))])
    errors = capsys.readouterr().err
    assert stop.value.code == status and hint in errors and errors.count("\n") == 1


CONFIG = """# Zoë's server
model: m
tensor_parallel_size: 2
enable-expert-parallel: true
enable-prefix-caching: false
strict-fields: false
api-key: 0123
max-model-len: 32k
revision:
served-model-name: [é, b]
default-chat-template-kwargs: {thinking: false}
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_lies_under_the_command_line(encoding, newline, tmp_path):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline=newline)
    assert settings(f"--config {tmp_path}/c.yaml --tp 4") == settings(
        "m --ep 4 --tp 1 --no-prefix-cache --api-key 0123 --max-model-len 32000 --served-model-name é b"
        """ --default-chat-template-kwargs '{"thinking": false}'"""
    )


@pytest.mark.parametrize(
    ("text", "hint"), [("api-key: [hunter2, b]", "it takes one"), ('port: 1\napi-key: "hunter2', "YAML at line 2")]
)
def test_a_bad_config_file_is_refused_without_showing_its_key(text, hint, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InvalidOption, match=hint) as refusal:
        settings(f"m --config {tmp_path}/c.yaml")
    assert "hunter2" not in str(refusal.value)


def test_an_empty_key_in_a_config_file_does_not_open_the_server(tmp_path):
    (tmp_path / "c.yaml").write_text("api-key:\n")
    with pytest.raises(ValueError, match="empty api-key"):
        settings(f"m --config {tmp_path}/c.yaml")


def test_their_names_for_parsers_are_known():
    def nothing(text):
        return False

    assert formats.tool_format("llama3_json", "", nothing) is formats.TOOL_FORMATS["llama3"]
    assert formats.reasoning_format("openai_gptoss", "", nothing) is formats.REASONING_FORMATS["gpt-oss"]


def test_the_kubernetes_example_uses_flags_and_routes_that_the_server_has():
    _, deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    server = read_options(ServerOptions, build_parser().parse_args(container["args"]))
    assert container["ports"] == [{"name": "http", "containerPort": server.port}]
    assert server.drain_seconds + 10 < pod["terminationGracePeriodSeconds"]
    assert all(container[f"{kind}Probe"]["httpGet"]["path"] in HEALTH for kind in ("startup", "readiness", "liveness"))
