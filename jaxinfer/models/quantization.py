"""How a model comes to be quantised: by the `quantize` option, or as its `quantization_config` describes."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxinfer_convert.quantized.scheme import Form, Scheme, StorageFormat

from jaxinfer.errors import InvalidOption
from jaxinfer.layers.config import ModelConfig
from jaxinfer.layers.quantizer import Quantizer
from jaxinfer.models.fields import Fields

Forms = list[tuple[str, Form | None]]

_ANY = ""  # the pattern that fits every module
_STORAGE_FORMATS: dict[str, StorageFormat] = {
    "float-quantized": "plain",
    "int-quantized": "plain",
    "naive-quantized": "plain",
    "pack-quantized": "packed",
}
_PACKINGS: dict[str, StorageFormat] = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def with_quantizer(config: ModelConfig, kind: Any, skip: tuple[str, ...]) -> ModelConfig:
    """A decoder built from the result rounds its weights as it reads them."""
    if kind is None:
        return config
    quantizer = Quantizer(kind, skip, head="embed.weight" if config.tied else "head.weight")
    if config.scheme or config.quantizer not in (None, quantizer):
        raise InvalidOption(f"quantize={kind} needs float weights, but these are quantised already; leave it out")
    return replace(config, quantizer=quantizer)


def read_scheme(config: Fields) -> Scheme | None:
    old = config.path.with_name("quantize_config.json")
    if "quantization_config" in config:
        fields = config.section("quantization_config")
    elif "quantization_config" in config.text_model():
        fields = config.text_model().section("quantization_config")
    elif old.exists():
        fields = Fields.read(old).with_defaults(quant_method="gptq")
    else:
        return None
    forms = _METHODS[fields.choice("quant_method", _METHODS)](fields)
    for pattern, _ in forms:
        if not _is_regex(pattern):
            raise fields.error(f"{pattern!r}, which selects modules to quantise, is not a regular expression")
    return Scheme(tuple(forms))


def _fp8(fields: Fields) -> Forms:
    fields.choice("fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
    form = Form("plain", 8, floating=True)
    return [
        *_skipped(fields),
        (_ANY, _blocked(form, fields, "weight_block_size") if "weight_block_size" in fields else form),
    ]


def _awq(fields: Fields) -> Forms:
    fields.choice(fields.spelling("version", "format"), ("gemm", "GEMM"), "gemm")
    form = Form("awq", _bits(fields, "bits", 4), symmetric=False, columns=_group_size(fields))
    return [*_skipped(fields), (_ANY, form)]


def _mxfp4(fields: Fields) -> Forms:
    return [*_skipped(fields), (r".*\.experts\.(gate_up|down)_proj$", Form("mxfp4", 4, floating=True, columns=32))]


def _gptq(fields: Fields) -> Forms:
    first = fields.choice(fields.spelling("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq") == "gptq"

    def form(overrides: Fields) -> Form:
        merged = overrides.with_defaults(**fields.values)
        return Form(
            "gptq" if first else "gptq_v2",
            _bits(merged, "bits", 2, 3, 4, 8),
            symmetric=merged.flag("sym", True),
            columns=_group_size(merged),
            reordered=merged.flag("desc_act") and _group_size(merged) is not None,
        )

    dynamic = fields.section("dynamic")
    forms: Forms = [] if fields.flag("lm_head") else [("lm_head$", None)]
    for key in dynamic.values:
        forms.append((key[2:], None) if key.startswith("-:") else (key.removeprefix("+:"), form(dynamic.section(key))))
    return [*forms, (_ANY, form(fields))]


def _auto_round(fields: Fields) -> Forms:
    """AutoRound chooses the codes, and stores them as another library does. `extra_config` has the exceptions."""
    storage = _PACKINGS[fields.choice("packing_format", _PACKINGS, "auto_round:auto_gptq")]
    for key in ("rotation_config", "hadamard_config"):
        if fields.values.get(key):
            raise fields.error(f"quantization_config has a {key}, which is not supported")

    def form(overrides: Fields) -> Form | None:
        merged = overrides.with_defaults(**fields.values)
        if merged.size("bits") >= 16:
            return None
        merged.choice("data_type", ("int",), "int")
        bits = _bits(merged, "bits", *((4,) if storage == "awq" else (2, 3, 4, 8)))
        symmetric = storage != "awq" and merged.flag("sym", True)
        return Form(storage, bits, symmetric=symmetric, columns=_group_size(merged))

    extra = fields.section("extra_config")
    keys = sorted(extra.values, key=lambda key: not re.fullmatch(r"[\w.]+", key))  # a name goes before an expression
    return [
        *((rf".*(?:{key})(\.|$)", form(extra.section(key))) for key in keys),
        ("lm_head$", None),
        (_ANY, form(fields)),
    ]


def _compressed_tensors(fields: Fields) -> Forms:
    for key in ("transform_config", "sparsity_config"):
        if fields.section(key).values and fields.section(key).values.get("format") != "dense":
            raise fields.error(f"quantization_config has a {key}, which is not supported")
    groups, targets = fields.section("config_groups"), []
    for group in map(groups.section, groups.values):
        if "weights" in group:
            storage = _STORAGE_FORMATS[(group if "format" in group else fields).choice("format", _STORAGE_FORMATS)]
            targets += [
                (target, _compressed_form(group.section("weights"), storage)) for target in group.texts("targets")
            ]

    def pattern(target: str) -> str:
        classes = {"Linear": r"(?!.*embed_tokens$)", "Embedding": r".*embed_tokens$"}
        return target[3:] if target.startswith("re:") else classes.get(target, re.escape(target) + "$")

    # A module's own name goes before an expression, and that before its class.
    targets.sort(key=lambda pair: (pair[0] in ("Linear", "Embedding"), pair[0].startswith("re:"), pair[0]))
    ignored: Forms = [(pattern(entry), None) for entry in fields.texts("ignore")]
    return ignored + [(pattern(target), form) for target, form in targets]


def _compressed_form(weights: Fields, storage: StorageFormat) -> Form:
    floating = weights.choice("type", ("int",) if storage == "packed" else ("int", "float"), "int") == "float"
    bits = _bits(weights.with_defaults(num_bits=8), "num_bits", *((8,) if floating else (2, 4, 8)))
    form = Form(storage, bits, floating, symmetric=weights.flag("symmetric", True))
    strategy = weights.choice(
        "strategy", ("tensor", "channel", "group", "block"), "group" if "group_size" in weights else "tensor"
    )
    if strategy == "group":
        return replace(form, columns=_group_size(weights), reordered=weights.values.get("actorder") in ("group", True))
    return _blocked(form, weights, "block_structure") if strategy == "block" else form


_METHODS: dict[str, Callable[[Fields], Forms]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
    "auto-round": _auto_round,
}


def _skipped(fields: Fields) -> Forms:
    """An entry is an expression for the start of a path, up to a dot, or the plain text of a path's end."""
    entries = [*fields.texts("ignored_layers"), *fields.texts("modules_to_not_convert")]
    starts, ends = "|".join(filter(_is_regex, entries)), "|".join(map(re.escape, entries))
    return [(rf"(model\.)?({starts})(\.|$)|.*({ends})$", None)] if entries else []


def _blocked(form: Form, fields: Fields, key: str) -> Form:
    sizes = fields.numbers(key)
    if len(sizes) != 2 or any(type(size) is not int or size < 1 for size in sizes):
        raise fields.error(f"{key} is {list(sizes)}, but must be two positive integers")
    return replace(form, rows=int(sizes[0]), columns=int(sizes[1]))


def _bits(fields: Fields, key: str, *choices: int) -> int:
    if (bits := fields.size(key)) not in choices:
        raise fields.error(f"{key} is {bits}, but must be one of the supported values: {str(list(choices))[1:-1]}")
    return bits


def _group_size(fields: Fields) -> int | None:
    return None if fields.values.get("group_size") == -1 else fields.size("group_size", 128)


def _is_regex(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError):
        return False
    return True
