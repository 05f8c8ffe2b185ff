"""Tiny quantised checkpoints. Their codes, scales and zero points are seeded noise in each format's own shapes.

What that noise means is never said here: `make_quantized.py` has each format's own library turn it into floats.
"""

import math
import re
import zlib
from dataclasses import dataclass
from functools import cache

import ml_dtypes
import numpy as np

from tests.reference import tiny
from tests.reference.tiny_configs import CONFIGS


def words(values, bits):
    """Pack the last axis into int32, lowest bits first."""
    flat = (values[..., None] >> np.arange(bits) & 1).reshape(*values.shape[:-1], -1)
    flat = np.pad(flat, [(0, 0)] * (flat.ndim - 1) + [(0, -flat.shape[-1] % 32)])
    return np.ascontiguousarray(np.packbits(flat.astype(np.uint8), axis=-1, bitorder="little")).view(np.int32)


def scales(random, shape, size, dtype=np.float32):
    return (random.uniform(0.5, 1.5, shape) * size).astype(dtype)


def fp8_codes(random, shape):
    """Scaled so unevenly that subnormals and the largest exponents both occur."""
    values = random.standard_normal(shape) * 2.0 ** random.choice([-7, 0, 6, 6], shape)
    return values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)


@dataclass(frozen=True)
class Fp8:
    block: tuple[int, int] | None = None

    def draw(self, random, name, rows, columns):
        codes, size = fp8_codes(random, (rows, columns)), 1 / 45 / math.sqrt(columns)
        if self.block:
            grid = math.ceil(rows / self.block[0]), math.ceil(columns / self.block[1])
            return {"weight": codes, "weight_scale_inv": scales(random, grid, size)}
        return {"weight": codes, "weight_scale": scales(random, (), size), "input_scale": scales(random, (), 1)}


@dataclass(frozen=True)
class Compressed:
    format: str
    targets: tuple[str, ...]
    weights: dict

    def draw(self, random, name, rows, columns):
        bits, symmetric, strategy = self.weights["num_bits"], self.weights["symmetric"], self.weights["strategy"]
        grid = {
            "tensor": (1,),
            "channel": (rows, 1),
            "group": (rows, columns // 32),
            "block": (rows // 16, columns // 32),
        }[strategy]
        if self.weights["type"] == "float":
            size = 1 / 45 / math.sqrt(columns)
            return {"weight": fp8_codes(random, (rows, columns)), "weight_scale": scales(random, grid, size)}
        codes, zeros = random.randint(2**bits, size=(rows, columns)), random.randint(-2, 3, size=grid)
        parts = {"weight_scale": scales(random, grid, 3.5 / 2**bits / math.sqrt(columns), ml_dtypes.bfloat16)}
        if self.format == "pack-quantized":
            parts |= {"weight_packed": words(codes, bits), "weight_shape": np.array([rows, columns])}
            zeros = words(zeros.T + 2 ** (bits - 1), bits).T
        else:
            parts["weight"], zeros = (codes - 2 ** (bits - 1)).astype(np.int8), zeros.astype(np.int8)
        return parts if symmetric else parts | {"weight_zero_point": zeros}

    @property
    def config(self):
        return {"format": self.format, "targets": list(self.targets), "weights": self.weights}


@dataclass(frozen=True)
class Gptq:
    bits: int
    group: int
    symmetric: bool = False
    reordered: bool = False

    def draw(self, random, name, rows, columns):
        group = columns if self.group == -1 else self.group
        grid, groups = (math.ceil(columns / group), rows), np.arange(columns, dtype=np.int32) // group
        if self.reordered:  # GPTQ orders by the input, so projections of one input agree
            seed = zlib.crc32(re.sub(r"[qkv]_proj|w[13]", "", name).encode())
            groups = np.random.RandomState(seed).permutation(groups)
        zeros = np.full(grid, 2 ** (self.bits - 1) - 1) + (0 if self.symmetric else random.randint(-1, 2, size=grid))
        return {
            "qweight": words(random.randint(2**self.bits, size=(rows, columns)), self.bits).T,
            "qzeros": words(zeros, self.bits),
            "scales": scales(random, grid, 3.5 / 2**self.bits / math.sqrt(columns), np.float16),
            "g_idx": groups,
            "bias": np.zeros(rows, np.float16),
        }


@dataclass(frozen=True)
class Awq:
    def draw(self, random, name, rows, columns):
        grid = columns // 32, rows
        return {
            "qweight": words(random.randint(16, size=(columns, rows)), 4),
            "qzeros": words(random.randint(6, 10, size=grid), 4),
            "scales": scales(random, grid, 0.2 / math.sqrt(columns), np.float16),
        }


@dataclass(frozen=True)
class Mxfp4:
    def draw(self, random, name, experts, columns, rows):
        grid = experts, rows, columns // 32
        blocks, exponents = random.randint(256, size=(*grid, 16)), random.randint(121, 124, size=grid)
        return {"_blocks": blocks.astype(np.uint8), "_scales": exponents.astype(np.uint8)}


@dataclass(frozen=True)
class Rounded:
    """The checkpoint keeps the floats, for the `quantize` option to round."""

    kind: str


@dataclass(frozen=True)
class Case:
    family: str
    changes: dict  # to its config
    formats: dict  # by an expression to search for in a weight's name; the first hit counts, and none means float
    options: dict | None = None

    @property
    def config(self):
        return CONFIGS[self.family] | self.changes

    def format(self, name):
        return next((each for pattern, each in self.formats.items() if re.search(pattern, name)), None)


def _quantized(family, quantization_config, formats, **sizes):
    return Case(family, sizes | {"quantization_config": quantization_config}, formats)


def _compressed(format, target, type, bits, strategy, symmetric=True, **more):
    weights = {"type": type, "num_bits": bits, "strategy": strategy, "symmetric": symmetric, **more}
    return Compressed(format, (target,), weights)


_PROJECTIONS = r"(_proj|_with_mqa|\.w\d)\.weight$"
_COMPRESSED = {
    r"lm_head": _compressed("int-quantized", "lm_head", "int", 8, "tensor"),
    r"\.0\.self_attn\.._proj": _compressed("float-quantized", r"re:.*\.0\.self_attn", "float", 8, "channel"),
    r"\.1\.self_attn\.[qkv]_proj": _compressed(
        "float-quantized", r"re:.*\.1\.self_attn\.[qkv]", "float", 8, "block", block_structure=[16, 32]
    ),
    r"\.0\.mlp\.down": _compressed("int-quantized", "model.layers.0.mlp.down_proj", "int", 8, "channel", False),
    r"\.0\.mlp\.": _compressed("pack-quantized", r"re:.*\.0\.mlp", "int", 8, "channel"),
    r"experts": _compressed("pack-quantized", "Linear", "int", 4, "group", False, group_size=32),
}

# A width of 96 has groups of 32 that two shards cut through.
CASES = {
    "fp8_block": _quantized(
        "deepseek_v3",
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [8, 16]},
        {_PROJECTIONS: Fp8((8, 16))},
        n_routed_experts=8,
    ),
    "fp8_tensor": _quantized(
        "llama",
        {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head", "model.layers.0.mlp"]},
        {r"\.0\.mlp\.": None, _PROJECTIONS: Fp8()},
    ),
    "compressed": _quantized(
        "qwen3_moe",
        {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "config_groups": {f"group_{n}": each.config for n, each in enumerate(reversed(_COMPRESSED.values()))},
            "ignore": ["re:.*mlp.gate$", "model.layers.1.self_attn.o_proj"],
            "sparsity_config": {},
        },
        _COMPRESSED,
        moe_intermediate_size=96,
    ),
    "gptq": _quantized(
        "mixtral",
        {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 32,
            "sym": False,
            "desc_act": True,
            "dynamic": {
                r"-:.*\.0\.self_attn\.o_proj": {},
                r"+:.*\.o_proj": {"bits": 8, "group_size": -1},
                r".*\.1\.self_attn": {"bits": 3},
                r"+:.*\.0\.self_attn": {"bits": 2, "desc_act": False},
            },
        },
        {
            r"\.0\.self_attn\.o_proj": None,
            r"o_proj": Gptq(8, -1),
            r"\.1\.self_attn": Gptq(3, 32, reordered=True),
            r"self_attn": Gptq(2, 32),
            _PROJECTIONS: Gptq(4, 32, reordered=True),
        },
        intermediate_size=96,
    ),
    "gptq_symmetric": _quantized(
        "llama",
        {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False, "lm_head": True},
        {f"{_PROJECTIONS}|lm_head": Gptq(4, 64, symmetric=True)},
        intermediate_size=96,
        vocab_size=320,
    ),
    "awq": _quantized(
        "qwen2_moe",
        {
            "quant_method": "awq",
            "bits": 4,
            "group_size": 32,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": ["gate", "model.layers.0.self_attn"],
        },
        {r"\.0\.self_attn": None, _PROJECTIONS: Awq()},
        intermediate_size=64,
        moe_intermediate_size=96,
        shared_expert_intermediate_size=32,
    ),
    "mxfp4": _quantized(
        "gpt_oss",
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]},
        {r"experts\.\w+_proj$": Mxfp4()},
        intermediate_size=96,
    ),
    "int8": Case(
        "granitemoe", {}, {rf"{_PROJECTIONS}|put_linear|embed_tokens": Rounded("int8")}, options={"quantize": "int8"}
    ),
    "int4": Case(
        "xverse_moe",
        {},
        {r"\.0\.self_attn": None, "lm_head": Rounded("int8"), _PROJECTIONS: Rounded("int4")},
        options={"quantize": "int4", "quantize_skip": ("layers.0.self_attn",)},
    ),
}


def parts(case, name, shape, seed):
    """The tensors that stand for one weight, by the ends of their names."""
    return case.format(name).draw(np.random.RandomState([seed, zlib.crc32(name.encode())]), name, *shape)


def tensors(name):
    case, entry = CASES[name], tiny.manifest(name)
    weights = tiny.draw(case.config, entry["shapes"], entry["seed"])
    for key, shape in entry["shapes"].items():
        if case.format(key) and not case.options:
            del weights[key]
            stem = key.removesuffix("weight")
            weights |= {stem + end: part for end, part in parts(case, key, shape, entry["seed"]).items()}
    return weights


@cache
def checkpoint(name):
    """A folder that the whole process shares. `tiny.expected(name)` has its outputs."""
    return tiny.write_folder(tiny.scratch() / name, CASES[name].config, tensors(name))


def checksum(weight):
    return zlib.crc32(np.ascontiguousarray(weight + np.float32(0), np.float32).tobytes())  # the sum turns -0 into 0
