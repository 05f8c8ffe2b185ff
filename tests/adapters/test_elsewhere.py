"""Slots on two hosts, and in a step that is lowered for TPUs."""

import json

import numpy as np
import pytest
from scipy.special import log_softmax

from benchmarks.support.shapes import write_config
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import Programs
from jaxinfer.models import read_config
from tests.parallel.cluster import cluster
from tests.plan import absent_tpus
from tests.reference import adapters, tiny
from tests.reference.adapters import PROMPT


@pytest.mark.exhaustive
def test_two_hosts_take_turns_at_one_slot(tmp_path):
    names = ["plain", "patterns", "plain"]
    body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(body | {"model": name}) + "\n" for name in names))
    flags = ["--dtype", "float32", "--max-num-seqs", 1, "--max-step-tokens", 1, "--tp", 2, "--max-loras", 1]
    flags += ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
    flags += ["--lora", *(f"{name}={adapters.folder(name)}" for name in names[:2])]
    with cluster(tmp_path, "batch", tiny.checkpoint("llama"), *flags, devices=1) as hosts:
        assert hosts.exits() == [0, 0], hosts.log(0) + hosts.log(1)
    results = sorted(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()), key=lambda each: each["line"])
    ours = [result["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"][0] for result in results]
    np.testing.assert_allclose(ours, [log_softmax(adapters.expected(name)[-1]).max() for name in names], atol=2e-3)


@pytest.mark.compile
def test_slots_add_no_collective_to_a_tpus_step(tmp_path):
    def lowered(**options):
        programs = Programs(absent_tpus.resolve_config(config, "v6e-8", EngineOptions(tp=8, **options)))
        return absent_tpus.lower(programs.mesh, programs.forward, *programs.abstract_inputs(64))

    config = read_config(write_config(tmp_path, "llama-3.1-8b", num_hidden_layers=1))
    plain, adapted = lowered(), lowered(enable_lora=True)
    assert adapted.count("stablehlo.dot_general") == plain.count("stablehlo.dot_general") + 4 + 7  # the As, the Bs
    assert adapted.count("stablehlo.all_") == plain.count("stablehlo.all_") > 0
