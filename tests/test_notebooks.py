"""The notebooks, and `LLM` in a real Jupyter kernel. `python -m tests.test_notebooks [NAME...]` renews the outputs."""

import json
import os
import re
import sys
import time
from pathlib import Path

import pytest

from tests.reference import real, tiny

FOLDER = Path(__file__).parent.parent / "notebooks"
CLAIMS = {  # what each notebook's text says, to be checked in its kernel once it has run
    "1_getting_started": "np.argmax(scores) == 0 and set(json.loads(reply.text)) == {'city', 'is_capital'}",
    "2_samplers": "max(repeats(looping)) > 50 and max(repeats(dry)) < 15",
    "3_expert_routing": "(load == (weights > 0).sum(1)).all() and np.allclose(weights.sum(-1), 1, atol=1e-3)",
    "4_pytorch_to_orbax": "same and np.array_equal(np.concatenate([*parts.values()]), fused) and min(scores) < intact",
    "5_fine_tuning": "losses[-1] < losses[0] / 10 and texts(after) == texts(reloaded) == [*lessons.values()]",
    "6_grpo": "np.mean(mean_rewards[-4:]) > np.mean(mean_rewards[:2]) + 0.2 and gap < 2e-3",
}


def environment():
    """A user's: one CPU device, and this Python's `jaxinfer` command."""
    inherited = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    return inherited | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def execute(name):
    import nbclient
    import nbformat

    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {CLAIMS[name]}"))
    client = nbclient.NotebookClient(notebook, startup_timeout=600, record_timing=False, coalesce_streams=True)
    client.execute(env=environment())
    notebook.cells.pop()
    return notebook


def outputs(notebook):
    return [output for cell in notebook["cells"] for output in cell.get("outputs", ())]


def plots(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


def stored(name):
    return json.loads((FOLDER / f"{name}.ipynb").read_text())


@pytest.mark.parametrize("name", sorted({*CLAIMS, *(path.stem for path in FOLDER.glob("*.ipynb"))}))
def test_a_notebook_is_stored_small_with_its_plots_and_without_warnings_or_paths(name):
    notebook = stored(name)
    assert name in CLAIMS and plots(notebook) and len(json.dumps(notebook)) < 250_000
    for output in outputs(notebook):
        assert output["output_type"] != "error" and output.get("name") != "stderr"
        assert not re.search(r"(?<![\w<])/\w+/", str([output.get("text"), output.get("data", {}).get("text/plain")]))


@pytest.mark.real
@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_runs_and_shows_what_it_says(name):
    if real.SMOLLM in json.dumps(stored(name)):
        real.fetch(real.SMOLLM)
    assert plots(execute(name)) == plots(stored(name))


@pytest.mark.slow
def test_interrupting_a_cell_cancels_its_work_and_leaves_the_model_usable(tmp_path):
    from jupyter_client.manager import start_new_kernel

    expected, started = tiny.expected("llama"), tmp_path / "started"
    setup = f"""
import asyncio, pathlib, threading, time
from jaxinfer import LLM, SamplingParams
assert asyncio.get_running_loop()
llm = LLM({str(tiny.checkpoint("llama"))!r}, dtype="float32", max_num_seqs=1, max_step_tokens=1, max_model_len=64)
engine = llm._pipeline.engine

def announce():
    while not engine.stats().generated_tokens:
        time.sleep(0.01)
    pathlib.Path({str(started)!r}).touch()

threading.Thread(target=announce, daemon=True).start()
"""
    afterwards = f"""
(result,) = llm.generate({expected.prompt}, SamplingParams(temperature=0, max_tokens=12))
assert result.token_ids == {expected.continuation}
assert engine.stats().waiting == 0 and engine.stats().generated_tokens < 2000 * 60
"""
    kernel, client = start_new_kernel(startup_timeout=600, env=environment())
    try:

        def reply():
            message = client.get_shell_msg(timeout=500)  # a slow start leaves spare answers to "are you ready?"
            return message["content"] if message["msg_type"] == "execute_reply" else reply()

        client.execute(setup)
        assert (content := reply())["status"] == "ok", content
        client.execute(
            "llm.generate([[1]] * 4000, SamplingParams(ignore_eos=True, max_tokens=60))", stop_on_error=False
        )
        while not started.exists() and not client.shell_channel.msg_ready() and kernel.is_alive():
            time.sleep(0.05)
        kernel.interrupt_kernel()
        assert (content := reply()).get("ename") == "KeyboardInterrupt", content
        client.execute(afterwards)
        assert (content := reply())["status"] == "ok", content
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)


if __name__ == "__main__":
    import nbformat

    for name in sys.argv[1:] or CLAIMS:
        nbformat.write(execute(name), FOLDER / f"{name}.ipynb")
