"""The tensors of fp8, compressed-tensors, GPTQ, AWQ and MXFP4 checkpoints, each read into a `Quantized`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxinfer_convert.files import CheckpointError
from jaxinfer_convert.quantized.bits import fields
from jaxinfer_convert.quantized.computed import Computed, Constant, gathered, mapped
from jaxinfer_convert.quantized.lazy import BFLOAT16, FLOAT32, Quantized, QuantizedSource, even_groups
from jaxinfer_convert.quantized.scheme import Form, Module, StorageFormat
from jaxinfer_convert.tensor import FLOATS, Box, Reads, Shape, Source, Tensor

_WORDS = ("int32", "uint32")
_AWQ_FIELDS = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # the field of a word that holds each of its eight columns
_ACTIVATION_SCALES = ("input_scale", "input_zero_point", "activation_scale", "output_scale", "output_zero_point")
_CACHE_SCALES = ("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale", "k_zero_point", "v_zero_point")


class _Parts(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    groups: np.ndarray


def read(module: Module, form: Form, transposed: bool = False) -> QuantizedSource:
    """Checks the names and shapes of the module's tensors. Only group numbers and lone scales are read.

    A `transposed` module has its inputs before its outputs.
    """
    parts = _READERS[form.storage](module, form)
    if transposed and form.rows > 1:
        return _source(module.name, form, _turned_blocks(parts, form.rows), tuple(module.used), turned=True)
    return _source(module.name, form, parts, tuple(module.used))


def imagine(name: str, shape: Shape, form: Form) -> QuantizedSource:
    """What `read` would give, with shapes but no contents."""
    *rows, columns = _upright(shape, form)
    grid = (*rows, _count(columns, form))
    scales = Source(grid, BFLOAT16 if form.storage in ("mxfp4", "packed") else FLOAT32, name)
    codes, zeros = (Source(each, np.dtype(np.int8), name) for each in ((*rows, columns), grid))
    groups = even_groups(columns, form.columns or columns)
    if form.reordered:
        groups = np.random.RandomState(0).permutation(groups)
    return _source(name, form, _Parts(codes, scales, None if form.symmetric else zeros, groups), ())


def is_spare(name: str, tensors: Mapping[str, Source]) -> bool:
    """Whether a tensor of a quantised checkpoint may go unused: activations stay floats, and zeros change nothing."""
    last = name.rpartition(".")[2]
    if last in ("bias", "weight_zero_point"):
        return not tensors[name].read().any()
    return last.endswith(_ACTIVATION_SCALES) or last in _CACHE_SCALES


def _source(name: str, form: Form, parts: _Parts, stored: tuple[str, ...], turned: bool = False) -> QuantizedSource:
    shape = parts.codes.shape
    weight: Tensor = Quantized(shape, FLOAT32, Source(shape, FLOAT32, name), form.kind, *parts)
    weight = weight.transpose() if turned or form.storage == "mxfp4" else weight
    return QuantizedSource(weight.shape, FLOAT32, name, weight, stored=stored)


def _turned_blocks(parts: _Parts, height: int) -> _Parts:
    """The transpose of a matrix whose scales are for blocks of so many rows, which become its groups."""
    *stacks, rows, _ = parts.codes.shape

    def turned(by_row: Tensor) -> Tensor:
        by_block = by_row.take(np.arange(0, rows, height), len(stacks))
        return by_block.transpose().take(parts.groups, len(stacks))

    zeros = None if parts.zeros is None else turned(parts.zeros)
    return _Parts(parts.codes.transpose(), turned(parts.scales), zeros, even_groups(rows, height))


def _plain(module: Module, form: Form) -> _Parts:
    name, columns = module.name, module.shape[-1]
    codes: Tensor = module.part(name, [module.shape], ["float8_e4m3fn" if form.floating else "int8"])
    if form.floating:
        codes = mapped(codes, lambda values: values.view(np.int8), np.int8)
    # In spite of its name, a `scale_inv` multiplies too.
    scale = f"{name}_scale" if f"{name}_scale" in module.tensors else f"{name}_scale_inv"
    zeros = None if form.symmetric else _by_row(module, form, f"{name}_zero_point", ("int8",))
    return _Parts(codes, _by_row(module, form, scale, FLOATS), zeros, _groups(module, form, f"{name}_g_idx", columns))


def _packed(module: Module, form: Form) -> _Parts:
    name, bits, middle = module.name, form.bits, 1 << form.bits - 1
    *stacks, rows, columns = module.shape
    words = module.part(f"{name}_packed", [(*stacks, rows, _words(columns, bits))], _WORDS)
    if f"{name}_shape" in module.tensors:  # it repeats what config.json says
        module.used.append(f"{name}_shape")
    zero_point, zeros = f"{name}_zero_point", None
    if not form.symmetric and zero_point in module.tensors and module.tensors[zero_point].dtype == np.int8:
        zeros = _by_row(module, form, zero_point, ("int8",))
    elif not form.symmetric:
        stored = module.part(zero_point, [(*stacks, _words(rows, bits), _count(columns, form))], _WORDS)
        zeros = fields(stored.transpose(), bits, rows, middle).transpose()
    scales, groups = _by_row(module, form, f"{name}_scale", FLOATS), _groups(module, form, f"{name}_g_idx", columns)
    return _Parts(fields(words, bits, columns, middle), scales, zeros, groups)


def _gptq(module: Module, form: Form) -> _Parts:
    path, bits, middle = module.path, form.bits, 1 << form.bits - 1
    rows, columns = module.shape[-2:]
    count = _count(columns, form)
    words = module.part(f"{path}.qweight", [(_words(columns, bits), rows)], _WORDS)
    stored = module.part(f"{path}.qzeros", [(count, _words(rows, bits))], _WORDS)
    scales = module.part(f"{path}.scales", [(count, rows)], FLOATS).transpose()
    lost = int(form.storage == "gptq")  # the first version stores each zero point less one, so 0 wraps round

    def restore(values: np.ndarray) -> np.ndarray:
        return (values.view(np.uint8) + np.int16(lost)) % (1 << bits) - middle

    zeros = mapped(fields(stored, bits, rows), restore, np.int8).transpose()
    codes, groups = fields(words.transpose(), bits, columns, middle), _groups(module, form, f"{path}.g_idx", columns)
    if not form.symmetric:
        return _Parts(codes, scales, zeros, groups)
    problem = f"has zero points other than {middle}, though sym is true; check sym and checkpoint_format in config.json"
    checked = _SymmetricScales(scales.shape, scales.dtype, scales, zeros, module.error(stored.name, problem))
    return _Parts(codes, checked, None, groups)


def _awq(module: Module, form: Form) -> _Parts:
    rows, columns = module.shape[-2:]
    count, outputs = _count(columns, form), np.arange(rows)

    def unpacked(name: str, height: int) -> Tensor:
        words = module.part(f"{module.path}.{name}", [(height, _words(rows, 4))], _WORDS)
        shuffled = fields(words, 4, 8 * words.shape[1], 8)
        return gathered(shuffled, outputs // 8 * 8 + _AWQ_FIELDS[outputs % 8]).transpose()

    codes, zeros = unpacked("qweight", columns), unpacked("qzeros", count)
    scales = module.part(f"{module.path}.scales", [(count, rows)], FLOATS).transpose()
    return _Parts(codes, scales, zeros, even_groups(columns, form.columns or columns))


def _mxfp4(module: Module, form: Form) -> _Parts:
    *rows, columns = _upright(module.shape, form)
    grid = (*rows, _count(columns, form))
    blocks = module.part(f"{module.name}_blocks", [(*grid, 16)], ["uint8"])
    exponents = module.part(f"{module.name}_scales", [grid], ["uint8"])
    codes = fields(_Flattened((*rows, 16 * grid[-1]), blocks.dtype, blocks), 4, columns)
    scales = mapped(exponents, lambda values: (values.astype(np.uint16) << 7).view(BFLOAT16), BFLOAT16)
    return _Parts(codes, scales, None, even_groups(columns, 32))


_READERS: dict[StorageFormat, Callable[[Module, Form], _Parts]] = {
    "plain": _plain,
    "packed": _packed,
    "gptq": _gptq,
    "gptq_v2": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
}


def _by_row(module: Module, form: Form, name: str, dtypes: tuple[str, ...]) -> Tensor:
    """Scales or zero points, of which the checkpoint has one for a block, a row or a whole matrix."""
    *stacks, rows, columns = module.shape
    grid = (*stacks, -(-rows // form.rows), _count(columns, form))
    lone = [] if form.columns else [(*stacks, *ones) for ones in ((), (1,), (1, 1))]
    tensor = module.part(name, [grid, *lone], dtypes)
    if tensor.shape == grid:
        return tensor.take(np.arange(rows) // form.rows, len(stacks))
    return Constant(np.broadcast_to(tensor.read().reshape(*stacks, 1, 1), (*stacks, rows, 1)))


def _groups(module: Module, form: Form, name: str, columns: int) -> np.ndarray:
    even = even_groups(columns, form.columns or columns)
    if name not in module.tensors and not form.reordered:
        return even
    groups = module.part(name, [(columns,)], ["int32", "int64"]).read(dtype=np.int32)
    if (groups == -1).all() or np.array_equal(groups, even):  # compressed-tensors' way of saying "in order"
        return even
    if groups.min() < 0 or groups.max() > even[-1]:
        raise module.error(name, f"names groups outside 0 to {even[-1]}; download the model again")
    return groups


def _upright(shape: Shape, form: Form) -> Shape:
    """gpt-oss's float experts are [experts, in, out], but its MXFP4 ones are not."""
    return (*shape[:-2], shape[-1], shape[-2]) if form.storage == "mxfp4" else shape


def _count(columns: int, form: Form) -> int:
    return -(-columns // (form.columns or columns))


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)


@dataclass(frozen=True, eq=False)
class _Flattened(Computed):
    """`origin` with its last two axes as one."""

    def compute(self, box: Box) -> np.ndarray:
        size, wanted = self.origin.shape[-1], box[-1]
        block = self.origin.read((*box[:-1], slice(wanted.start // size, -(-wanted.stop // size))))
        return block.reshape(*block.shape[:-2], -1)[..., wanted.start % size :][..., : wanted.stop - wanted.start]


@dataclass(frozen=True, eq=False)
class _SymmetricScales(Computed):
    """Zero points that the config calls neutral take no device memory, but are checked as their scales are read."""

    zeros: Tensor
    error: CheckpointError

    def compute(self, box: Box) -> np.ndarray:
        if self.zeros.read(box).any():
            raise self.error
        return self.origin.read(box)

    def reads(self, box: Box) -> Reads:
        yield from self.zeros.reads(box)
        yield from self.origin.reads(box)
