"""What the tests ask of an `Executable`: which kernels it launches, and which arguments it copies."""

import math
import re
from typing import NamedTuple

LARGE = 2**19  # elements; arguments below this are norms, biases and routers
# These only rename an array, or are a TPU's prefetch of it into on-chip memory, which replaces the later read.
_VIEWS = ("bitcast", "copy-start", "copy-done", "slice-start", "slice-done", "async-start", "async-done")


class KernelCall(NamedTuple):
    """One call of a Pallas kernel."""

    name: str
    blocks: int | None  # in its grid, on a GPU


def kernel_calls(executable):
    return [KernelCall(_kernel_name(call), _blocks(call)) for call in executable.instructions if _is_kernel(call)]


def copies_of(executable, argument):
    """Each place where a large array of this argument is copied, transposed, converted, padded or gathered.

    All of those show as an instruction that reads the array and writes at least as many elements. XLA's own
    matmul does too once its batch is as long as the weight is wide, so ask this of a decode step.
    """
    origins = {
        each.name: each
        for each in executable.entry
        if each.op == "parameter" and each.source.startswith(argument) and each.size >= LARGE
    }
    if not origins:
        raise ValueError(f"the program has no large argument named {argument!r}")
    copies = []
    for each in executable.entry:
        for origin in (origins[name] for name in each.operands if name in origins):
            if each.op in _VIEWS or 'target="ConcatBitcast"' in each.attributes:
                origins[each.name] = origin
            elif each.size >= origin.size and each.op != "tuple" and not _is_kernel(each):
                copies.append(f"{origin.source}: {each.op} to {each.shape}")
    return copies


def _is_kernel(instruction):
    return re.search(r'target="(tpu_custom_call|\S*triton)', instruction.attributes) is not None


def _kernel_name(call):
    """The innermost named scope, as in `.../paged_attention/pallas_call` or `.../jit(gmm)/pallas_call`."""
    return re.findall(r"\w+", call.source.removesuffix("pallas_call"))[-1]


def _blocks(call):
    sides = re.findall(r"grid_[xyz] = (\d+)", call.attributes)
    return math.prod(map(int, sides)) if sides else None
