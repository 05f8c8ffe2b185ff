import json

import pytest
from jaxinfer_serving.bench.workloads import WORKLOADS, Bench, Figures, Stream
from jaxinfer_serving.cli import main

from tests.serving.servers import serving
from tests.text.fake_engine import fake_pipeline
from tests.text.scripted import write_scripted


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("decode", Figures(4, 2000, 250)),
        ("prefill", Figures(470 / 2, 2000, None)),
        ("batch", Figures(16 * 48 / (2 + 47 / 4), 2000, 250)),
        ("shared", Figures(8 * 16 / (2 + 15 / 4), 2000, 250)),
    ],
)
def test_figures_of_an_engine_that_starts_after_two_seconds_and_gives_four_tokens_a_second(name, expected):
    prompts = []

    def complete(prompt, tokens):
        prompts.append(prompt)
        return Stream(len(prompt.split()), 10.0, [12 + index / 4 for index in range(tokens)])

    assert Bench(complete).measure(WORKLOADS[name], rounds=2) == expected
    assert len(set(prompts)) == len(prompts) == 1 + 2 * WORKLOADS[name].streams
    if name == "shared":
        assert len({prompt[:1000] for prompt in prompts[1:]}) == 2


def test_a_server_is_timed_through_its_url(tmp_path, capsys):
    pipeline = fake_pipeline(tmp_path / "model")
    pipeline.engine.script, pipeline.engine.delay = "word " * 20, 0.002
    with serving(pipeline, tmp_path / "storage", api_key="secret") as client:
        line = ["bench", "org/tiny", "--url", f"{client.url}/v1", "--workloads", "decode", "--rounds", "1", "--json"]
        with pytest.raises(SystemExit):
            main(line)
        assert "answered 401" in capsys.readouterr().err
        main([*line, "--api-key", "secret"])
    assert json.loads(capsys.readouterr().out)["workloads"]["decode"]["tokens_per_second"] > 0
    assert [request.params.max_tokens for request in pipeline.engine.requests] == [4, 64]


def test_engine_flags_are_refused_with_a_url(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "org/tiny", "--url", "http://127.0.0.1:1", "--quantize", "int8"])
    assert "engine flags cannot change a server" in capsys.readouterr().err


@pytest.mark.slow
def test_in_process_the_table_has_shares_of_the_ceilings(tmp_path, capsys):
    sizes = ["--dtype", "float32", "--tp", "1", "--max-num-seqs", "8", "--max-step-tokens", "8"]
    main(["bench", str(write_scripted(tmp_path)), "--workloads", "decode", "--rounds", "1", *sizes])
    _, decode, ceilings = capsys.readouterr().out.splitlines()
    assert decode.startswith("decode") and decode.endswith("% of bandwidth") and "GFLOP/s" in ceilings
