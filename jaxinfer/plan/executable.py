"""What a compiled program does, read from the text of its optimised HLO."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import jax

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")

LARGE = 2**19  # elements; arguments below this are norms, biases and routers
# These only rename an array, or are a TPU's prefetch of it into on-chip memory, which replaces the later read.
_VIEWS = ("bitcast", "copy-start", "copy-done", "slice-start", "slice-done", "async-start", "async-done")

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(?:, (.*))?$")


class Instruction(NamedTuple):
    name: str
    shape: str
    op: str
    operands: tuple[str, ...]
    attributes: str

    @property
    def size(self) -> int:
        """The elements of its largest result."""
        shapes = re.findall(r"\[([\d,]+)\]", self.shape)
        return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=1)

    @property
    def source(self) -> str:
        """Where in the JAX program it comes from: an argument's path, or a stack of function names."""
        found = re.search(r'op_name="([^"]*)"', self.attributes)
        return found[1].replace("\\", "") if found else ""

    @property
    def is_kernel(self) -> bool:
        """Whether it launches a Pallas kernel."""
        return re.search(r'target="(tpu_custom_call|\S*triton)', self.attributes) is not None


@dataclass(frozen=True)
class Executable:
    """Bytes are one device's."""

    temp_bytes: int
    aliased_bytes: int  # of arguments that are updated in place
    entry: tuple[Instruction, ...]  # the main computation, in order
    instructions: tuple[Instruction, ...]  # of all computations

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> "Executable":
        memory, text = compiled.memory_analysis(), compiled.as_text()
        assert memory is not None and text is not None
        before, _, rest = text.partition("\nENTRY ")
        main, _, after = rest.partition("\n}")
        entry = _parse(main)
        return cls(memory.temp_size_in_bytes, memory.alias_size_in_bytes, entry, _parse(before + after) + entry)

    @property
    def collectives(self) -> Counter[str]:
        return Counter(op for each in self.instructions if (op := each.op.removesuffix("-start")) in COLLECTIVES)

    def large_arguments(self, name: str) -> list[Instruction]:
        parameters = (each for each in self.entry if each.op == "parameter")
        return [each for each in parameters if each.source.startswith(name) and each.size >= LARGE]

    def copies_of(self, argument: str) -> list[str]:
        """Each place where a large array of this argument is copied, transposed, converted, padded or gathered.

        All of those show as an instruction that reads the array and writes at least as many elements. XLA's own
        matmul does too once its batch is as long as the weight is wide, so ask this of a decode step.
        """
        origins = {each.name: each for each in self.large_arguments(argument)}
        copies = []
        for each in self.entry:
            for origin in (origins[name] for name in each.operands if name in origins):
                if each.op in _VIEWS or 'target="ConcatBitcast"' in each.attributes:
                    origins[each.name] = origin
                elif each.size >= origin.size and each.op != "tuple" and not each.is_kernel:
                    copies.append(f"{origin.source}: {each.op} to {each.shape}")
        return copies


def _parse(text: str) -> tuple[Instruction, ...]:
    matches = filter(None, map(_INSTRUCTION.match, text.split("\n")))
    return tuple(Instruction(m[1], m[2], m[3], tuple(re.findall(r"%([\w.-]+)", m[4])), m[5] or "") for m in matches)
