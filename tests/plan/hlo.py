"""What the tests ask of an `Executable`: which kernels it launches, and which arguments it copies."""

import math
import re
from typing import NamedTuple


class KernelCall(NamedTuple):
    """One call of a Pallas kernel."""

    name: str
    blocks: int | None  # in its grid, on a GPU


def kernel_calls(executable):
    return [KernelCall(_kernel_name(call), _blocks(call)) for call in executable.instructions if call.is_kernel]


def copies_of(executable, argument):
    assert executable.large_arguments(argument), f"the program has no large argument named {argument!r}"
    return executable.copies_of(argument)


def _kernel_name(call):
    """The innermost named scope, as in `.../paged_attention/pallas_call` or `.../jit(gmm)/pallas_call`."""
    return re.findall(r"\w+", call.source.removesuffix("pallas_call"))[-1]


def _blocks(call):
    sides = re.findall(r"grid_[xyz] = (\d+)", call.attributes)
    return math.prod(map(int, sides)) if sides else None
