"""The outputs of the tiny quantised checkpoints: each format's own library gives floats, and transformers runs those.

Beside torch and transformers this needs `pip install --no-deps compressed-tensors loguru psutil autoawq auto-gptq`.
"""

import importlib.util
import runpy
from functools import cache
from pathlib import Path

import numpy as np
import torch
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.reference import tiny
from tests.reference.tiny_quantized import Awq, Compressed, Fp8, Gptq, Mxfp4, Rounded, parts


def float_weights(case, shapes, seed):
    weights = tiny.draw(case.config, shapes, seed)
    for name, shape in shapes.items():
        match form := case.format(name):
            case Rounded():
                weights[name] = _rounded(_tensor(weights[name]), form.kind).numpy()
            case _ if form:
                stored = {end: _tensor(part) for end, part in parts(case, name, shape, seed).items()}
                weights[name] = _dequantized(form, stored, shape).numpy()
    return {name: value.astype(np.float32) for name, value in weights.items()}


def _dequantized(form, stored, shape):
    match form:
        case Fp8():
            scale = stored["weight_scale_inv" if form.block else "weight_scale"]
            return _dequantize_fp8_weight(stored["weight"], scale, form.block, torch.float32)
        case Mxfp4():
            return convert_moe_packed_tensors(stored["_blocks"], stored["_scales"], dtype=torch.float32)
        case Compressed():
            from compressed_tensors.compressors import BaseCompressor
            from compressed_tensors.quantization import QuantizationScheme

            compressor = BaseCompressor.get_value_from_registry(form.format)
            return compressor.decompress(stored, QuantizationScheme(**form.config))["weight"]
        case Awq():
            dequantize = _file("awq", "utils/packing_utils.py")["dequantize_gemm"]
            return dequantize(stored["qweight"], stored["qzeros"], stored["scales"], 4, 32).T
        case Gptq():
            linear = _file("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")["QuantLinear"]
            layer = linear(form.bits, form.group, shape[1], shape[0], bias=True, weight_dtype=torch.float32)
            layer.load_state_dict(stored)
            return layer(torch.eye(shape[1])).T


def _rounded(weight, kind):
    """As docs/quantization.md defines the two."""
    if kind == "int8":
        scale = weight.abs().amax(-1, keepdim=True) / 127
        return (weight / scale).round() * scale
    groups = []
    for group in weight.split(32, dim=-1):
        top, bottom = group.amax(-1, keepdim=True), group.amin(-1, keepdim=True)
        scale = (torch.where(top > -bottom, top, bottom) / -8).bfloat16().float()
        groups.append((group / scale).round().clamp(-8, 7) * scale)
    return torch.cat(groups, dim=-1)


@cache
def _file(package, path):
    """One file of a package that, as a whole, no longer imports beside today's transformers."""
    return runpy.run_path(str(Path(importlib.util.find_spec(package).origin).parent / path))


def _tensor(array):
    if array.dtype.name == "float8_e4m3fn":
        return torch.tensor(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.tensor(array if array.dtype.kind in "iu" else array.astype(np.float32)).contiguous()
