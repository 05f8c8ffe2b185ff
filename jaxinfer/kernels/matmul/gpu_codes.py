"""Codes to tensor-core operands on a GPU: four bytes at a time, by bit operations that make pairs of bfloat16.

The card converts an integer to a float at an eighth of its usual rate, and the compiler handles one byte at a time,
so this is inline PTX. In each snippet `$2` holds four codes, and `$0` and `$1` take two results each.

`prmt` builds a word from the eight bytes of two others. Each hex digit of its last operand picks one, lowest byte
first; a digit of 8 or more gives instead the sign bit of that byte, eight times over.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxinfer_convert.quantized.lazy import Kind
from jaxtyping import Array, Float, Int8

from jaxinfer.kernels import triton
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.kernels.unpacking import decode


class Decoder(NamedTuple):
    """Gives `value * unit + offset`, exactly. Undoing those two after a product costs far less than before it."""

    planes: tuple[str, ...] | None = None  # the PTX of each; None for `decode`
    unit: float = 1.0
    offset: float = 0.0

    @classmethod
    def of(cls, kind: Kind, dtype: DTypeLike) -> "Decoder":
        return DECODERS[kind] if dtype == jnp.bfloat16 else cls()

    def __call__(
        self, codes: Int8[Array, "*shape"], kind: Kind, dtype: DTypeLike, hardware: Hardware
    ) -> list[Float[Array, "*shape"]]:
        if self.planes is None:
            return [plane.astype(dtype) for plane in decode(codes, kind)]
        if hardware.interpret:
            return [(plane * self.unit + self.offset).astype(dtype) for plane in decode(codes, kind)]
        return [triton.inline_ptx(code, "=r,=r,r", [codes], dtype, pack=4) for code in self.planes]


def _block(*lines: str) -> str:
    """With registers of its own. The assembler merges the lines that the two planes of a byte have in common."""
    return "\n".join(["{", ".reg .b32 a, b, c, d;", *(f"{line};" for line in lines), "}"])


def _multiply_add(factor: int, term: int) -> list[str]:
    """Both are the bits of a bfloat16. This instruction keeps subnormals, on every card that has it."""
    return [
        f"mov.b32 c, {factor * 0x10001:#x}",
        f"mov.b32 d, {term * 0x10001:#x}",
        "fma.rn.bf16x2 $0, a, c, d",
        "fma.rn.bf16x2 $1, b, c, d",
    ]


def _int8() -> str:
    """A bfloat16 whose high byte is zero is its low byte times 2**-133."""
    return _block(
        "xor.b32 c, $2, 0x80808080",  # code + 128
        "prmt.b32 a, c, 0, 0x4140",
        "prmt.b32 b, c, 0, 0x4342",
        *_multiply_add(0x7F00, 0xC000),  # times 2**127, less 128 / 64
    )


def _fp8() -> str:
    """The sign, exponent and fraction go to their places, and a product makes up for the exponent's smaller bias."""
    return _block(
        "prmt.b32 a, $2, 0, 0x9180",  # each code, sign-extended
        "prmt.b32 b, $2, 0, 0xB3A2",
        "shl.b32 a, a, 4",
        "shl.b32 b, b, 4",
        "and.b32 a, a, 0x87F087F0",
        "and.b32 b, b, 0x87F087F0",
        *_multiply_add(0x7B80, 0x8000),  # times 2**120, plus -0
    )


def _int4(plane: int) -> str:
    """0x4300 is 128, and its last bit is worth 1. Flipping a code's sign bit adds 8 to it."""
    return _block(
        f"shr.b32 a, $2, {4 * plane}",
        "lop3.b32 a, a, 0x0F0F0F0F, 0x08080808, 0x6A",  # (first & second) ^ third
        "prmt.b32 $0, a, 0x43, 0x4140",
        "prmt.b32 $1, a, 0x43, 0x4342",
    )


def _fp4(plane: int) -> str:
    """As for fp8. A code's magnitude belongs in bits 6 to 8, across the two bytes of a result, and its sign in 15."""
    return _block(
        "shl.b32 c, $2, 2",  # the low bytes
        "shr.b32 d, $2, 6",
        "lop3.b32 d, d, $2, 0x01010101, 0xE4",  # the high bytes: third ? first : second
        "prmt.b32 a, c, d, 0x5140",  # now the high nibbles are in place, and the low ones 4 bits short of it
        "prmt.b32 b, c, d, 0x7362",
        f"shl.b32 a, a, {4 - 4 * plane}",
        f"shl.b32 b, b, {4 - 4 * plane}",
        "and.b32 a, a, 0x81C081C0",
        "and.b32 b, b, 0x81C081C0",
        *_multiply_add(0x7E80, 0x8000),  # times 2**126, plus -0
    )


DECODERS: dict[Kind, Decoder] = {
    "int8": Decoder((_int8(),), unit=1 / 64),
    "fp8": Decoder((_fp8(),)),
    "int4": Decoder((_int4(0), _int4(1)), offset=128 + 8),
    "fp4": Decoder((_fp4(0), _fp4(1))),
}
