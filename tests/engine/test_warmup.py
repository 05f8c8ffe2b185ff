"""Compiling side by side, and Ctrl-C in the middle of it."""

import signal
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import numpy as np
import pytest

from jaxinfer.cache.groups import CacheGroups
from jaxinfer.engine import programs, warmup
from jaxinfer.engine.compiled import Shape
from jaxinfer.engine.sizes import Sizes
from jaxinfer.sampling import prepare
from jaxinfer.sampling.schedule import TURNS, Schedule
from tests.engine.driver import compilations, greedy, load, run, tokens
from tests.reference import tiny
from tests.serving.servers import PATIENCE, ROOT
from tests.text.scripted import write_scripted

# Stands in for a compilation that takes minutes: it keeps its thread in XLA, and never ends.
ENDLESS_COMPILATION = """
import itertools, os, sys, jax
from jaxinfer.engine import compiled, runner

def endless(*_):
    for number in itertools.count():
        jax.jit(lambda x: jax.numpy.sort(x) + number).lower(jax.ShapeDtypeStruct((99,), "int32")).compile()
        if number == 0:
            os.write(1, b"compiling\\n")

compiled.Shape.compile = runner.Runner.forward = endless
"""
SCRIPT = """
import atexit
from jaxinfer import LLM

atexit.register(print, "the handler ran")
notes = open("notes", "w")
notes.write("not yet flushed")
with LLM(sys.argv[1]) as llm:
    llm.{call}
"""


def interrupted(program, folder, *arguments):
    """The exit status, the output and the errors of a program that gets Ctrl-C while it compiles."""
    line = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})" + ENDLESS_COMPILATION + program]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*line, *map(str, arguments)], cwd=folder, **pipes) as process:
        try:
            assert process.stdout.readline() == "compiling\n", process.stderr.read()
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    return process.returncode, output, errors


@pytest.mark.slow
@pytest.mark.parametrize("call", ["warm_up()", "generate('a')"])
def test_ctrl_c_ends_a_script_without_waiting_for_xla_and_loses_nothing(call, tmp_path):
    status, output, errors = interrupted(SCRIPT.format(call=call), tmp_path, write_scripted(tmp_path / "model"))
    assert status == -signal.SIGINT and "KeyboardInterrupt" in errors, errors
    assert "the handler ran" in output and (tmp_path / "notes").read_text() == "not yet flushed"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "flags", "expected"),
    [("serve", ["--host", "127.0.0.1", "--port", 0, "--file-storage-path", "files"], 0), ("generate", ["a"], 130)],
)
def test_ctrl_c_ends_a_command_without_waiting_for_xla(command, flags, expected, tmp_path):
    program = "from jaxinfer_serving.cli import main; main()"
    status, _, errors = interrupted(program, tmp_path, command, write_scripted(tmp_path / "model"), *flags)
    assert status == expected and "Traceback" not in errors and "Ready" not in errors, errors


def test_a_shape_that_fails_is_named_and_the_engine_still_works(monkeypatch):
    expected = tiny.expected("llama")
    monkeypatch.setattr(Shape, "compile", Mock(side_effect=RuntimeError("no such kernel")))
    with load("llama", max_num_seqs=1) as engine:
        with pytest.raises(RuntimeError, match=r"no such kernel\nwhile compiling: .* tokens"):
            engine.warm_up()
        assert tokens(*run(engine, greedy(expected.prompt))) == expected.continuation


@pytest.mark.slow
def test_a_gpus_small_and_large_steps_are_all_compiled_ahead_and_give_transformers_tokens(monkeypatch):
    monkeypatch.setattr(programs, "LAYER_BY_LAYER_FROM", 16)
    expected = tiny.expected("llama")
    with load("llama", kernels="gpu", tp=2, max_num_seqs=2, max_step_tokens=16) as engine:
        names = [shape.name for shape in engine._runner.programs.shapes()]
        assert {"forward, 1 tokens", "layer 0 and its like, 16 tokens"} <= set(names)
        warmup.Compilation.of(engine._runner.programs).start().wait(progress=False)
        with compilations() as seen:
            engine.warm_up()
            assert tokens(*run(engine, greedy(expected.prompt))) == expected.continuation
        assert seen == []


def test_the_rehearsals_need_every_program_of_the_sampler():
    schedules = [Schedule.of(prepare(params, 0, 1000, (), None)) for params in warmup.EVERY_SAMPLER_PROGRAM]
    assert {turn for each in schedules for turn in each.turns} == set(TURNS)
    for flag in ("draws", "masks", "adaptive", "logprobs", "has_finalists"):
        assert {getattr(each, flag) for each in schedules} == {False, True}


@pytest.mark.parametrize(
    ("platform", "processes", "expected"),
    [("tpu", 2, ["a", "B", "c", "D"]), ("gpu", 1, ["BD", "a", "c"]), ("gpu", 2, ["aBcD"])],
)
def test_gpus_tune_one_program_at_a_time_and_their_processes_keep_to_one_order(platform, processes, expected):
    shapes = [Shape(name, jax.jit(abs), (), tuned=name.isupper()) for name in "aBcD"]
    mesh = SimpleNamespace(devices=np.array([SimpleNamespace(platform=platform)]), is_multi_process=processes > 1)
    assert ["".join(shape.name for shape in job) for job in warmup.jobs(shapes, mesh)] == expected


def test_buckets_end_at_the_limits():
    def buckets(seqs, step_tokens, cheap_padding):
        sizes = Sizes(4096, seqs, step_tokens, 16, CacheGroups.of([None]), 256, cheap_padding)
        return sizes.token_buckets, sizes.row_buckets, sizes.score_rows

    assert buckets(256, 2048, True) == ((1, 16, 64, 128, 256, 512, 1024, 2048), (16, 64, 256), 64)
    assert buckets(5, 100, True) == ((1, 16, 64, 100), (5,), 32)
    assert buckets(20, 200, False) == ((1, 8, 16, 32, 64, 128, 192, 200), (1, 8, 16, 20), 32)
    assert buckets(1, 1, False) == ((1,), (1,), 32)
