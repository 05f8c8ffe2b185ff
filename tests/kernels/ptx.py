"""An emulator of the few PTX instructions that the GPU kernels write by hand, after NVIDIA's definitions of them."""

import ml_dtypes
import numpy as np

WORD = 2**32 - 1


def permute(first, second, selector):
    source, result = first | second << 32, 0
    for place in range(4):
        digit = selector >> 4 * place & 15
        byte = source >> 8 * (digit & 7) & 255
        result |= ((byte >> 7) * 255 if digit & 8 else byte) << 8 * place
    return result


def truth_table(a, b, c, table):
    rows = [(a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in range(8)]
    return sum(bits & WORD for row, bits in enumerate(rows) if table >> row & 1)


def to_pair(word):
    """The two bfloat16 of a register, low half first."""
    return np.array([word & 0xFFFF, word >> 16], np.uint16).view(ml_dtypes.bfloat16).astype(np.float64)


def multiply_add_pairs(a, b, c):
    low, high = (to_pair(a) * to_pair(b) + to_pair(c)).astype(ml_dtypes.bfloat16).view(np.uint16).tolist()
    return low | high << 16


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": lambda a, b: a & b,
    "xor.b32": lambda a, b: a ^ b,
    "shl.b32": lambda a, count: a << count & WORD,
    "shr.b32": lambda a, count: a >> count,
    "prmt.b32": permute,
    "lop3.b32": truth_table,
    "fma.rn.bf16x2": multiply_add_pairs,
}


def run(code, registers):
    """The registers after `code`, given those that it starts with. Reading one that was never written is an error."""
    registers = dict(registers)
    for line in code.splitlines():
        if not line.startswith(("{", "}", ".reg")):
            opcode, target, *operands = line.replace(",", "").removesuffix(";").split()
            values = [int(each, 0) if each[0].isdigit() else registers[each] for each in operands]
            registers[target] = INSTRUCTIONS[opcode](*values)
    return registers
