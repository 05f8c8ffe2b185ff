"""What pip makes of the hardware extras, against a folder of empty wheels that stands in for the index."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
PLUGINS = {"cuda": "jax-cuda13-plugin", "cuda12": "jax-cuda12-plugin", "tpu": "libtpu"}
JAX_EXTRAS = {"cuda13": "jax-cuda13-plugin", "cuda12": "jax-cuda12-plugin", "tpu": "libtpu"}
RELEASES = ("0.4.0", "0.10.2", "0.11.0", "0.11.2", "0.12.1", "0.12.2")


def jax_among(requirements):
    (jax,) = (requirement for requirement in map(Requirement, requirements) if requirement.name == "jax")
    return jax


def write_wheel(folder, name, version, extras):
    """`extras` has the requirements of each."""
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    for extra, requirements in extras.items():
        lines += [f"Provides-Extra: {extra}", *(f"Requires-Dist: {each}; extra == '{extra}'" for each in requirements)]
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")


def resolve(folder, extra):
    write_wheel(folder, "project", "1", {extra: PROJECT["optional-dependencies"][extra]})
    for version in RELEASES:
        write_wheel(folder, "jax", version, {name: [f"{plugin}=={version}"] for name, plugin in JAX_EXTRAS.items()})
    offline = ["--isolated", "--disable-pip-version-check", "--no-index", "--find-links", folder]
    line = [sys.executable, "-m", "pip", "install", *offline, "--dry-run", "--ignore-installed", f"project[{extra}]"]
    return subprocess.run(line, env=os.environ | {"PIP_CONFIG_FILE": os.devnull}, capture_output=True, text=True)


@pytest.mark.parametrize("extra", PLUGINS)
def test_an_extra_allows_the_same_jax_as_the_project(extra):
    assert jax_among(PROJECT["optional-dependencies"][extra]).specifier == jax_among(PROJECT["dependencies"]).specifier


@pytest.mark.slow
@pytest.mark.parametrize("extra", PLUGINS)
def test_pip_names_a_missing_plugin_without_trying_older_jaxes(tmp_path, extra):
    pytest.importorskip("pip")
    pip = resolve(tmp_path, extra)
    assert pip.returncode and f"No matching distribution found for {PLUGINS[extra]}" in pip.stderr
    assert [version for version in RELEASES if f"jax-{version}-" in pip.stdout] in ([], ["0.12.1"])


@pytest.mark.slow
@pytest.mark.parametrize("extra", PLUGINS)
def test_pip_takes_the_newest_jax_that_works_with_its_own_plugin(tmp_path, extra):
    pytest.importorskip("pip")
    for version in RELEASES:
        write_wheel(tmp_path, PLUGINS[extra], version, {})
    pip = resolve(tmp_path, extra)
    assert f"Would install jax-0.12.1 {PLUGINS[extra]}-0.12.1 " in pip.stdout, pip.stdout + pip.stderr
