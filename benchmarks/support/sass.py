"""Read what XLA makes of a program for an NVIDIA card: its launches, and the machine code (SASS) of each kernel.

Needs `jax[cuda13]` and `nvidia-cuda-nvdisasm`, and no device. Nothing here is run or timed.
"""

import math
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import jax

REGISTER_FILE = 2**16  # of a multiprocessor, on every card from Ampere on
RESERVED_SHARED_MEMORY = 1024  # bytes that the driver adds to each block's

_THUNK = re.compile(r"^( *)\d+: k(\w+)(.*)", re.M)
_KERNEL_THUNKS = (  # as JAX 0.12 and JAX 0.11 print them
    re.compile(r"kernel=(\w+),.*blocks: \{(.*?)\}, threads/block: \{(.*?)\}.*shmem_bytes=(\d+)"),
    re.compile(r"(\w+) grid: \[(.*?)\] threads: \[(.*?)\] +shared_memory: (\d+)"),
)
_CONTAINERS = ("CommandBuffer", "Sequential", "Conditional", "While")
_LABEL = re.compile(r"(\.L\w+):")
_INSTRUCTION = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(@\S+ )?([\w.]+)(.*);")


class Instruction(NamedTuple):
    opcode: str  # with its modifiers, as in `LDGSTS.E.BYPASS.128`
    operands: str

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    @property
    def on_tensor_cores(self) -> bool:
        return self.name.endswith("MMA")

    @property
    def copied_bytes(self) -> int:
        """Asynchronously, from memory. Only 16-byte copies count: narrower ones fetch indices and scales."""
        return 16 if self.name == "LDGSTS" and ".128" in self.opcode else 0


@dataclass(frozen=True)
class Code:
    """One kernel, assembled. Figures are one thread's."""

    registers: int
    spilled_bytes: int
    loop: tuple[Instruction, ...]  # the longest, of those on tensor cores if any is
    unrolled: bool  # it has no loop, and `loop` is all of its code

    def count(self, name: str) -> int:
        return sum(each.name == name for each in self.loop)

    @property
    def tensor_core_instructions(self) -> int:
        return sum(each.on_tensor_cores for each in self.loop)

    @property
    def bytes_in_flight(self) -> int:
        """The least that is on its way from memory at any tensor-core instruction of the loop, or at the first
        of an unrolled one.

        Asynchronous copies (`LDGSTS`) are committed in groups (`LDGDEPBAR`), and a wait (`DEPBAR`) names how many of
        the newest groups may stay pending.
        """
        pending, uncommitted, seen = [], 0, []
        for _ in range(1 if self.unrolled else 8):  # enough turns to fill the deepest pipeline
            seen = []
            for each in self.loop:
                uncommitted += each.copied_bytes
                if each.name == "LDGDEPBAR":
                    pending, uncommitted = [*pending, uncommitted], 0
                elif each.name == "DEPBAR" and (wait := re.search(r"SB0, (0x\w+)", each.operands)):
                    pending = pending[max(0, len(pending) - int(wait[1], 16)) :]
                elif each.on_tensor_cores:
                    seen.append(sum(pending) + uncommitted)
        return min(seen[:1] if self.unrolled else seen, default=0)


@dataclass(frozen=True)
class Launch:
    name: str  # of the kernel, or the kind of a launch that is no kernel of XLA's making, such as `Copy`
    blocks: int = 0
    threads: int = 0
    shared_bytes: int = 0
    ptx: str | None = None

    @cached_property
    def code(self) -> Code:
        assert self.ptx is not None, f"XLA wrote no PTX for {self.name}"
        return assemble(self.ptx)

    def resident_blocks(self, shared_memory: int) -> int:
        """How many fit a multiprocessor at once, on a card that allows a block this much shared memory."""
        registers = math.ceil(self.code.registers / 8) * 8 * self.threads
        shared = (shared_memory + RESERVED_SHARED_MEMORY) // (self.shared_bytes + RESERVED_SHARED_MEMORY)
        return min(REGISTER_FILE // registers, shared)


@dataclass(frozen=True)
class Program:
    compiled: jax.stages.Compiled
    launches: tuple[Launch, ...]  # in order, those of every branch and loop body once
    outermost: tuple[str, ...]  # what the host itself runs; a `CommandBuffer` is a CUDA graph

    @classmethod
    def compile(cls, lowered: jax.stages.Lowered) -> "Program":
        with tempfile.TemporaryDirectory() as folder:
            compiled = lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
            schedule = max(Path(folder).glob("*thunk_sequence*.txt"))  # `..._after_thunk_passes`, if it made a graph
            thunks = _THUNK.findall(schedule.read_text())
            sources = [path.read_text() for path in Path(folder).glob("*.ptx")]
        ptx = {name: source for source in sources for name in re.findall(r"\.entry (\w+)", source)}
        launches = [_launch(kind, details, ptx) for _, kind, details in thunks if kind not in _CONTAINERS]
        return cls(compiled, tuple(launches), tuple(kind for indent, kind, _ in thunks if not indent))

    @property
    def host_waits(self) -> int:
        """Outside a CUDA graph, a branch or a loop makes the host wait for the device to tell it which way to go."""
        return sum(kind in ("Conditional", "While") for kind in self.outermost)

    def named(self, *prefixes: str) -> list[Launch]:
        return [launch for launch in self.launches if launch.name.startswith(prefixes)]


def find_tool(name: str) -> str | None:
    """The copy that pip installed comes first, since XLA uses that one."""
    installed = Path(sysconfig.get_path("purelib"), "nvidia", "cu13", "bin")
    return shutil.which(name, path=os.pathsep.join([str(installed), os.environ.get("PATH", "")]))


@cache
def assemble(ptx: str) -> Code:
    architecture = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = _run("ptxas", "--verbose", f"--gpu-name={architecture}", f"--output-file={binary}", str(source))
        listing = _run("nvdisasm", "--print-code", str(binary))
    registers = int(re.search(r"Used (\d+) registers", report)[1])
    spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    return Code(registers, spilled, *_main_loop(listing))


def _main_loop(listing: str) -> tuple[tuple[Instruction, ...], bool]:
    code, labels, spans = [], {}, []
    for line in listing.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(code)
        elif found := _INSTRUCTION.match(line):
            code.append(Instruction(found[2], found[3].strip()))
            target = re.search(r"\.L\w+", found[3]) if code[-1].name == "BRA" else None
            if target and target[0] in labels:  # a jump backwards
                spans.append((labels[target[0]], len(code)))
    loops = [tuple(code[start:end]) for start, end in spans if end - start > 1]  # a kernel ends in a jump to itself
    with_products = [loop for loop in loops if any(each.on_tensor_cores for each in loop)]
    return max(with_products or loops, key=len, default=tuple(code)), not loops


def _launch(kind: str, details: str, ptx: dict[str, str]) -> Launch:
    for pattern in _KERNEL_THUNKS:
        if found := pattern.search(details):
            blocks, threads = (math.prod(map(int, sides.split(","))) for sides in (found[2], found[3]))
            return Launch(found[1], blocks, threads, int(found[4]), ptx.get(found[1]))
    return Launch(kind)


def _run(tool: str, *arguments: str) -> str:
    program = find_tool(tool)
    if program is None:
        raise FileNotFoundError(f"{tool} was not found: pip install 'jax[cuda13]' nvidia-cuda-nvdisasm")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=True)
    return done.stdout + done.stderr
