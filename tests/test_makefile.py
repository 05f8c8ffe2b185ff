"""`make serve` on machines of several kinds. Their Pythons, pip and nvidia-smi are scripts that log what is asked."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")

PYTHON = """
if [ "$1" = -c ]; then
    exec {real} -S -c "import sys; sys.version_info = {version}; {pretence}; $2"
fi
echo "venv by {name}" >> log
mkdir -p "$3/bin" && touch "$3/pyvenv.cfg" && cp "$0" "$3/bin/python"
{has_ensurepip} || exit 1
cp tool "$3/bin/pip" && cp tool "$3/bin/jaxinfer"
"""
NVIDIA_SMI = """
if [ "$1" = -L ]; then echo "GPU 0: a card"; exit; fi
[ "$*" = "--query-gpu=driver_version,compute_cap --format=csv,noheader" ] && printf '{cards}'
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.venv = folder, folder / ".venv"
        (folder / "bin").mkdir()
        for name in ("make", "awk", "grep", "touch", "mkdir", "cp", "rm", "echo"):
            (folder / "bin" / name).symlink_to(shutil.which(name))
        for name in ("Makefile", "pyproject.toml"):
            shutil.copy2(ROOT / name, folder)
        self.script("tool", 'echo "${0##*/} $*" >> log')

    def script(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    def add_python(self, name, version, ensurepip=True):
        pretence = f"sys.modules['ensurepip'] = {'sys' if ensurepip else None}"
        facts = {"name": name, "version": version, "pretence": pretence, "has_ensurepip": str(ensurepip).lower()}
        self.script(name, PYTHON.format(real=sys.executable, **facts))

    def add_gpus(self, cards):
        self.script("bin/nvidia-smi", NVIDIA_SMI.format(cards=cards))

    def serve(self, *variables):
        environment = {"PATH": str(self.folder / "bin"), "HOME": str(self.folder)}
        (self.folder / "log").write_text("")
        line = ["make", "serve", "MODEL=m", *variables]
        return subprocess.run(line, cwd=self.folder, env=environment, capture_output=True, text=True)

    @property
    def log(self):
        lines = (self.folder / "log").read_text().splitlines()
        return [line.replace("--quiet --disable-pip-version-check --editable ", "") for line in lines]


@pytest.fixture
def machine(tmp_path):
    machine = Machine(tmp_path)
    machine.add_python("bin/python3", (3, 11))
    return machine


def test_the_first_make_installs_and_the_second_only_serves(machine):
    assert machine.serve("HARDWARE=cpu").returncode == 0
    assert machine.log == ["venv by bin/python3", "pip install .", "jaxinfer serve m"]
    assert machine.serve("HARDWARE=cpu").returncode == 0
    assert machine.log == ["jaxinfer serve m"]


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        (r"580.65.06, 9.0\n", "cuda"),
        (r"610.1, 12.0\n610.1, 7.5\n", "cuda"),
        (r"575.57.08, 9.0\n", "cuda12"),
        (r"580.65.06, 8.6\n580.65.06, 7.0\n", "cuda12"),
        (r'Field "compute_cap" is not a valid field to query.\n', "cuda12"),
        ("", "cuda12"),
    ],
)
def test_the_driver_and_the_oldest_card_choose_the_cuda(machine, cards, extra):
    machine.add_gpus(cards)
    assert machine.serve().returncode == 0
    assert f"pip install .[{extra}]" in machine.log


def test_cuda_12_stays_when_the_driver_is_upgraded(machine):
    machine.serve("HARDWARE=cuda12")
    machine.add_gpus(r"580.65.06, 9.0\n")
    assert machine.serve().returncode == 0
    assert machine.log == ["jaxinfer serve m"]


@pytest.mark.parametrize(("first", "second"), [("cuda", "cuda12"), ("cuda12", "cuda")])
def test_two_cudas_are_never_mixed(machine, first, second):
    machine.serve(f"HARDWARE={first}")
    made = machine.serve(f"HARDWARE={second}")
    assert made.returncode and "Remove .venv" in made.stderr and machine.log == []


@pytest.mark.parametrize("newer", ["bin/python3.12", ".local/bin/python3.13", ".pyenv/versions/3.11.7/bin/python"])
@pytest.mark.parametrize(("version", "ensurepip"), [((3, 10), True), ((3, 12), False)], ids=["old", "no ensurepip"])
def test_a_python_that_will_not_do_is_passed_over(machine, newer, version, ensurepip):
    machine.add_python("bin/python3", version, ensurepip)
    machine.add_python(newer, (3, 12))
    assert machine.serve().returncode == 0
    assert machine.log[0] == f"venv by {newer}"


def test_with_only_an_old_python_nothing_is_made_and_the_remedy_is_given(machine):
    machine.add_python("bin/python3", (3, 10))
    made = machine.serve()
    assert made.returncode and "needs Python 3.11" in made.stderr and "uv python install" in made.stderr
    assert not machine.venv.exists()


def test_a_python_that_is_named_is_never_swapped_for_another(machine):
    machine.add_python("bin/old", (3, 10))
    made = machine.serve("PYTHON=old")
    assert made.returncode and "old is not that" in made.stderr and machine.log == []


@pytest.mark.parametrize("was_there", [False, True])
def test_a_half_made_environment_is_removed_unless_the_folder_is_the_users(machine, was_there):
    machine.add_python("bin/python3", (3, 12), ensurepip=False)
    if was_there:
        machine.venv.mkdir()
    assert machine.serve().returncode
    assert machine.log == ["venv by bin/python3"] and machine.venv.exists() == was_there


def test_an_environment_of_an_old_python_is_not_reused(machine):
    machine.add_python("bin/old", (3, 10))
    subprocess.run([machine.folder / "bin/old", "-m", "venv", ".venv"], cwd=machine.folder, check=True)
    made = machine.serve()
    assert made.returncode and "Remove .venv" in made.stderr and machine.log == []
