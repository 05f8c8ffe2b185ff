"""Whole tool loops of real agents, over the real engine. Needs the `agents` extra, and `codex` on the PATH."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from jaxinfer.engine.options import EngineOptions
from jaxinfer.text.options import TextOptions
from jaxinfer.text.pipeline import Pipeline
from tests.serving.servers import PATIENCE, ROOT, serving
from tests.text.scripted import write_scripted

pytestmark = pytest.mark.slow

COMMAND, RESULT, ANSWER = "echo $((6*7))apples", "42apples", "There are 42."
CALLING = ("<think>", "I should count.", "</think>", "<tool_call>", '\n{"name": "exec_command", "arguments": ')
SCRIPT = (*CALLING, json.dumps({"cmd": COMMAND}), "}\n", "</tool_call>", "<|end|>", "<|answer|>", "There are", " 42.")
# The model calls the tool again and again, unless the prompt ends with the token that a true result puts there.
# A token is a byte, so the template keeps little of an agent's long instructions and descriptions.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content[-200:] }}<|end|>{% endfor %}"
    "<|turn|>assistant\n{% if '" + RESULT + "' in messages[-1].content %}<|answer|>{% endif %}"
)
CODEX_OFFLINE = """
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
"""
CODEX_FEATURES_OFF = (
    "api_key_model_discovery", "apps", "daemon_auto_start", "daemon_updates", "model_catalog_lookup", "plugins",
    "remote_plugin", "unbounded_connection_retries",
)  # fmt: skip


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    folder = write_scripted(tmp_path_factory.mktemp("model"), SCRIPT, TEMPLATE, special=("<|end|>", "<|answer|>"))
    options = EngineOptions(dtype="float32", tp=1, max_num_seqs=1, max_step_tokens=8)
    pipeline = Pipeline.load(folder, options, TextOptions(reasoning_parser="qwen3", tool_call_parser="hermes"))
    with serving(pipeline, tmp_path_factory.mktemp("storage"), "local", api_key="key") as client:
        yield client


@pytest.fixture
def tool():
    def exec_command(cmd: str) -> str:
        """Run a shell command."""
        exec_command.calls.append(cmd)
        return RESULT

    exec_command.calls = []
    return exec_command


@pytest.mark.parametrize("streamed", [False, True])
def test_the_agents_sdk(client, tool, streamed, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents, openai = pytest.importorskip("agents"), pytest.importorskip("openai")
    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{client.url}/v1", api_key="key") as connection:
            model = agents.OpenAIResponsesModel("local", connection)
            agent = agents.Agent(name="counter", instructions="Count.", model=model, tools=[agents.function_tool(tool)])
            if not streamed:
                return await agents.Runner.run(agent, "How many?")
            result = agents.Runner.run_streamed(agent, "How many?", auto_previous_response_id=True)
            assert [event async for event in result.stream_events()]
            return result

    result = asyncio.run(run())
    assert (result.final_output, tool.calls) == (ANSWER, [COMMAND])
    assert result.context_wrapper.usage.input_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(client, tool, provider, streamed, monkeypatch):
    pydantic_ai = pytest.importorskip("pydantic_ai")
    for name, url in (("OPENAI", f"{client.url}/v1"), ("ANTHROPIC", client.url)):
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_KEY", "key")

    async def run():
        async with pydantic_ai.Agent(f"{provider}:local", instructions="Count.", tools=[tool]) as agent:
            if not streamed:
                return (await agent.run("How many?")).output
            async with agent.run_stream("How many?") as result:
                return await result.get_output()

    assert (asyncio.run(run()), tool.calls) == (ANSWER, [COMMAND])


@pytest.mark.skipif(not shutil.which("codex"), reason="needs @openai/codex")
def test_codex_with_the_manuals_configuration(client, tmp_path):
    manual = re.search(r"(?s)```toml\n(.*?)```", (ROOT / "docs" / "agents.md").read_text())[1]
    config = f"{CODEX_OFFLINE}{manual}\n[features]\n"
    config += "".join(f"{name} = false\n" for name in CODEX_FEATURES_OFF)
    caches = Path.home() / ".cache"  # Codex will not set its sandbox up from a home in the folder for temporary files
    caches.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="codex-", dir=caches) as home:
        Path(home, "config.toml").write_text(config.replace("http://127.0.0.1:8000", client.url))
        done = subprocess.run(
            ["codex", "exec", "--json", "--skip-git-repo-check", "--sandbox", "read-only", "How many?"],
            env={"PATH": os.environ["PATH"], "HOME": home, "CODEX_HOME": home, "JAXINFER_API_KEY": "key"},
            cwd=tmp_path,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    events = [json.loads(line) for line in done.stdout.splitlines()]
    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert RESULT in items["command_execution"]["aggregated_output"] and items["agent_message"]["text"] == ANSWER
