"""The wheel, installed into a clean environment and run far from the source."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.serving.servers import ROOT, Client, until
from tests.text.scripted import ANSWER, write_scripted

pytestmark = pytest.mark.slow


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", *map(str, arguments), "--quiet"], check=True)


def test_the_wheel_installs_and_serves_the_api_and_the_chat_page(tmp_path):
    source, venv, log = tmp_path / "source", tmp_path / "venv", tmp_path / "log"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    uv("build", source, "--out-dir", tmp_path)  # by way of the source distribution, so that is checked too
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    packages = {"jaxinfer", "jaxinfer_convert", "jaxinfer_serving"}
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == packages
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    assert any(name.endswith("/LICENSE") for name in names)
    page = [path for path in (ROOT / "serving/jaxinfer_serving/static").rglob("*") if path.is_file()]
    assert {str(path.relative_to(ROOT / "serving")) for path in page} <= set(names)

    uv("venv", venv, "--python", sys.executable)
    uv("pip", "install", "--python", venv, wheel)
    flags = ["--port", "0", "--file-storage-path", "files", "--max-num-seqs", "1", "--max-step-tokens", "1"]
    line = [venv / "bin" / "jaxinfer", "serve", write_scripted(tmp_path / "model"), *flags]
    environment = os.environ | {"PYTHONPATH": "", "JAX_NUM_CPU_DEVICES": "1"}
    with log.open("w") as errors, subprocess.Popen(line, cwd=tmp_path, stderr=errors, env=environment) as server:
        try:
            until(lambda: server.poll() is not None or "/v1\n" in log.read_text(), 600)
            assert server.poll() is None, log.read_text()
            client = Client(re.search(r"Ready: chat at (\S+)/,", log.read_text())[1])
            assert client.chat(temperature=0)["choices"][0]["message"]["content"] == ANSWER
            assets = re.findall(r'(?:src|href)="([^":]+\.(?:js|css))"', client.http.get("/").text)
            assert assets and all(client.http.get(asset).status_code == 200 for asset in assets)
        finally:
            server.kill()
