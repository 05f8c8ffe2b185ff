"""What a compiled program does, read from the text of its optimised HLO."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import jax

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "ragged-all-to-all", "collective-permute")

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


def _parse(text: str) -> tuple[Instruction, ...]:
    matches = filter(None, map(_INSTRUCTION.match, text.split("\n")))
    return tuple(Instruction(m[1], m[2], m[3], tuple(re.findall(r"%([\w.-]+)", m[4])), m[5] or "") for m in matches)
