"""Quantised checkpoints and the `quantize` option, against each format's own library and transformers."""

import json
import re

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh
from jaxinfer_convert import CheckpointError
from jaxinfer_convert.quantized.computed import Constant
from jaxinfer_convert.quantized.lazy import QuantizedSource
from jaxinfer_convert.quantized.packed import Packed, pack, turn
from jaxinfer_convert.quantized.rounding import quantize

from jaxinfer.errors import InvalidOption
from jaxinfer.kernels import Kernels, linear
from jaxinfer.kernels.hardware import Hardware
from jaxinfer.models import Decoder, open_weights, read_config
from tests.models.engines import assert_matches, load, score
from tests.models.params import assert_same_params, build, lazy_params
from tests.reference import real, tiny
from tests.reference.tiny_quantized import CASES, checkpoint, checksum, tensors, words
from tests.tiers import tier

QUICK = ("fp8_block", "int8")
SHARDED = ("gptq", "int4")  # in CI; the others run whole


def floats(name):
    """Each weight that the case quantises, as we read it."""
    case, folder = CASES[name], checkpoint(name)
    if case.options:
        chosen = {key: (value, case.format(key)) for key, value in tensors(name).items()}
        return {key: quantize(Constant(value), form.kind).read() for key, (value, form) in chosen.items() if form}
    config = read_config(folder)
    weights = open_weights(folder, config)
    Decoder(config, weights, AbstractMesh((1, 1), ("expert", "tensor")), Kernels(Hardware("cpu"), np.float32))
    sources = [source for tensor in weights.taken.values() for source in tensor.sources]
    return {source.name: source.read() for source in sources if isinstance(source, QuantizedSource)}


@pytest.mark.parametrize("name", CASES)
def test_every_weight_is_bit_for_bit_what_the_formats_own_library_gives(name):
    assert {key: checksum(value) for key, value in floats(name).items()} == tiny.manifest(name)["checksums"]


def runs():
    for name in CASES:
        yield pytest.param(name, 1, 1, marks=tier(name, QUICK, slow=CASES.keys() - SHARDED))
        yield pytest.param(name, 2, 2, marks=tier(name, slow=SHARDED))


@pytest.mark.parametrize(("name", "ep", "tp"), list(runs()))
def test_logits_match_transformers_on_the_dequantised_weights(name, ep, tp):
    assert_matches(checkpoint(name), tiny.expected(name), ep, tp, **CASES[name].options or {})


@pytest.mark.real
def test_int8_hardly_moves_a_real_models_logprobs_or_perplexity():
    case = real.cases(real.SMOLLM)[-1]
    with load(real.fetch(real.SMOLLM), step=256, dtype="bfloat16", quantize="int8", max_model_len=1024) as engine:
        moved = score(engine, case.prompt) - case.prompt_logprobs
    assert np.abs(moved).mean() < 0.1
    assert abs(np.expm1(-moved.mean())) < 0.02


def weights_of(model):
    tree = nnx.to_pure_dict(nnx.state(model))
    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda leaf: isinstance(leaf, Packed))
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def unpack(packed, inputs):
    """One shard's matrices, a column at a time."""
    run = packed.run or packed.shape[-1]
    weight = np.zeros((*packed.shape[:-1], inputs + 1), np.float32)  # the last column takes the padding
    for column in range(packed.shape[-1]):
        group, place = divmod(column, run)
        if packed.planes == 1:
            code = packed.codes[..., column]
            value = code if packed.kind == "int8" else code.view(ml_dtypes.float8_e4m3fn)
        else:
            code = packed.codes[..., group * run // 2 + place % (run // 2)] >> 4 * (place // (run // 2)) & 15
            value = (code ^ 8) - 8 if packed.kind == "int4" else code.view(ml_dtypes.float4_e2m1fn)
        value = value.astype(np.float32) - (0 if packed.zeros is None else packed.zeros[..., group].astype(np.float32))
        target = min(column, inputs) if packed.order is None else packed.order[..., None, None, column]
        target = np.broadcast_to(target, (*value.shape, 1))
        np.put_along_axis(weight, target, (value * packed.scales[..., group].astype(np.float32))[..., None], -1)
    return weight[..., :-1]


@pytest.mark.parametrize("name", CASES)
def test_each_shard_holds_its_share_packed_however_the_mesh_cuts_the_groups(name, tmp_path):
    case, entry, exact = CASES[name], tiny.manifest(name), floats(name)
    config = {key: value for key, value in case.config.items() if key != "quantization_config"}
    plain = tiny.write_folder(tmp_path, config, tiny.draw(config, entry["shapes"], entry["seed"]) | exact)
    paths = {key.removesuffix(".weight") for key in exact if "kv_b_proj" not in key}
    for ep, tp in [(1, 1), (2, 2), (1, 5)]:
        ours = weights_of(build(checkpoint(name), ep, tp, **case.options or {}))
        for key, lazy in weights_of(build(plain, ep, tp)).items():
            assert isinstance(ours[key], Packed) == (lazy.role != "other" and lazy.paths[0] in paths), key
            if isinstance(ours[key], Packed):
                cuts = {None: 1, "tensor": tp}.get(lazy.spec[-1], ep * tp)
                parts, tree = jax.tree.flatten(ours[key])
                shards = zip(*(np.split(part.read(), cuts, axis=-1) for part in parts), strict=True)
                found = [unpack(tree.unflatten(shard), lazy.shape[-1] // cuts) for shard in shards]
                np.testing.assert_array_equal(np.concatenate(found, axis=-1), lazy.read(), err_msg=f"{key} {ep} {tp}")


@pytest.mark.parametrize(("kind", "bits"), [("int8", 8 + 32 / 512), ("int4", 4.5)])
@pytest.mark.parametrize("turned", [False, True])
def test_large_weight_takes_its_nominal_bits_and_is_multiplied_in_blocks(kind, bits, turned, monkeypatch):
    random = np.random.RandomState(0)
    weight, x = random.randn(1100, 512).astype(ml_dtypes.bfloat16), random.randn(3, 512).astype(np.float32)
    weight[7] = 0
    rounded = quantize(Constant(weight), kind)
    packed = pack(rounded, 1)
    assert 8 * sum(part.read().nbytes for part in jax.tree.leaves(packed)) == bits * weight.size
    packed = jax.tree.map(lambda part: part.read(), turn(packed, 1, 1) if turned else packed)
    monkeypatch.setattr(linear, "CPU_BLOCK", 200_000)
    product = jax.jit(lambda x, packed: linear.matmul(x, packed, Hardware("cpu")))(x, packed)
    np.testing.assert_allclose(product, x @ rounded.read().T, atol=1e-4)
    assert not np.asarray(product)[:, 7].any()


@pytest.mark.parametrize("name", ["fp8_block", "awq", "mxfp4", "int8"])
def test_abstract_weights_declare_the_packed_shapes_that_real_ones_do(name):
    def declared(abstract):
        params = lazy_params(build(checkpoint(name), 2, 2, abstract=abstract, **CASES[name].options or {}))
        return {path: (lazy.shape, lazy.dtype, lazy.spec, lazy.role) for path, lazy in params.items()}

    assert declared(abstract=True) == declared(abstract=False)


def changed(folder, name, settings=(), weights=()):
    """A copy of the checkpoint with other settings in its `quantization_config`, and other tensors or none."""
    config = CASES[name].config
    config = config | {"quantization_config": config["quantization_config"] | dict(settings)}
    weights = {key: value for key, value in (tensors(name) | dict(weights)).items() if value is not None}
    return tiny.write_folder(folder, config, weights)


def test_gptq_v2_stores_its_zero_points_as_they_are(tmp_path):
    zeros = {key: value + 0x11111111 for key, value in tensors("gptq_symmetric").items() if key.endswith("qzeros")}
    second = changed(tmp_path, "gptq_symmetric", {"checkpoint_format": "gptq_v2"}, zeros)
    assert_same_params(second, checkpoint("gptq_symmetric"))


@pytest.mark.parametrize(
    ("name", "packing", "shift"),
    [
        ("gptq_symmetric", "auto_round:auto_gptq", 0),
        ("gptq_symmetric", "auto_round", 0x11111111),
        ("gptq_symmetric", "auto_round:gptqmodel", 0x11111111),
        ("awq", "auto_round:auto_awq", 0),
    ],
)
def test_auto_round_is_read_as_the_format_that_it_packs_in(name, packing, shift, tmp_path):
    zeros = {key: value + shift for key, value in tensors(name).items() if key.endswith("qzeros")}
    settings = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    settings["extra_config"] = {"lm_head": {"bits": 4}}
    assert_same_params(changed(tmp_path, name, settings, zeros), checkpoint(name))


def test_old_gptq_has_its_settings_in_a_file_of_their_own_and_no_group_numbers(tmp_path):
    config = CASES["gptq_symmetric"].config
    settings = {key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"}
    weights = {key: value for key, value in tensors("gptq_symmetric").items() if not key.endswith("g_idx")}
    (tiny.write_folder(tmp_path, config, weights) / "quantize_config.json").write_text(json.dumps(settings))
    assert_same_params(tmp_path, checkpoint("gptq_symmetric"))


def test_compressed_tensors_in_activation_order_follows_its_group_numbers(tmp_path):
    """Shuffling a weight's columns, and its group numbers with them, shuffles the floats."""
    name, order = "model.layers.1.mlp.experts.3.down_proj.weight", np.random.RandomState(0).permutation(96)
    codes = (tensors("compressed")[f"{name}_packed"][..., None] >> np.arange(0, 32, 4) & 15).reshape(64, 96)
    shuffled = {f"{name}_packed": words(codes[:, order], 4), f"{name}_g_idx": (order // 32).astype(np.int32)}
    down = weights_of(build(changed(tmp_path, "compressed", weights=shuffled)))["layers.1.mlp.experts.down"]
    found = unpack(jax.tree.map(lambda part: part.read(), down), 96)
    np.testing.assert_array_equal(found[3], floats("compressed")[name][:, order])


def test_fp8_experts_may_be_fused_as_transformers_holds_them(tmp_path):
    weights, prefix = tensors("fp8_block"), "model.layers.1.mlp.experts"
    fused = dict.fromkeys(key for key in weights if key.startswith(prefix) and "down_proj" in key)
    for ending in ("", "_scale_inv"):
        fused[f"{prefix}.down_proj{ending}"] = np.stack(
            [weights[f"{prefix}.{expert}.down_proj.weight{ending}"] for expert in range(8)]
        )
    assert_same_params(changed(tmp_path, "fp8_block", weights=fused), checkpoint("fp8_block"), ep=2, tp=2)


UP, K = "model.layers.1.mlp.up_proj", "model.layers.1.self_attn.k_proj"
AUTO_ROUND = {"quant_method": "auto-round"}
WEIGHTS = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "float"}}}}


@pytest.mark.parametrize(
    ("name", "settings", "weights", "message"),
    [
        ("fp8_tensor", {"quant_method": "hqq"}, {}, "quant_method is 'hqq', but must be one of"),
        ("fp8_tensor", {"ignored_layers": ["layers.1.mlp"]}, {}, "mlp.gate_proj in .* quantization_config leaves it"),
        ("fp8_tensor", {"ignored_layers": "lm_head"}, {}, "ignored_layers is 'lm_head', but must be a list"),
        ("fp8_tensor", {}, {f"{UP}.weight_scale": None}, f"{UP}.weight in .* float8_e4m3fn, and no scales"),
        ("fp8_tensor", {}, {f"{K}.weight_scale": None, f"{K}.weight": np.ones((32, 64))}, f"is fp8, but {K} is float"),
        ("fp8_block", {"weight_block_size": [16, 8]}, {}, r"weight_scale_inv in .* \[3, 4\], but .* implies \[2, 8\]"),
        ("fp8_block", {"weight_block_size": [0]}, {}, "must be two positive integers"),
        ("compressed", {"format": "nvfp4-pack-quantized", **WEIGHTS}, {}, "format is 'nvfp4-pack-quantized'"),
        ("compressed", {"format": "float-quantized", **WEIGHTS}, {}, "num_bits is 4"),
        ("compressed", {"transform_config": {"config_groups": {}}}, {}, "transform_config, which is not supported"),
        ("compressed", {"ignore": ["re:("]}, {}, "is not a regular expression"),
        ("compressed", {"ignore": ["re:.*experts"]}, {}, "experts.0.gate_proj in .* leaves it float"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "checkpoint_format is 'marlin'"),
        ("gptq", {}, {f"{K}.g_idx": None}, f"lacks the tensor {K}.g_idx"),
        ("gptq", {}, {f"{K}.g_idx": np.arange(64)}, f"{K}.g_idx in .* names groups outside 0 to 1"),
        ("gptq", {}, {f"{K}.g_idx": np.arange(64) % 2}, f"and {K} group their inputs differently"),
        ("gptq_symmetric", {"bits": 8}, {}, r"q_proj.qweight in .* \[8, 64\], but config.json implies \[16, 64\]"),
        ("gptq_symmetric", {"lm_head": False}, {}, "lm_head in .* leaves it float"),
        ("gptq_symmetric", {"checkpoint_format": "gptq_v2"}, {}, "qzeros in .* has zero points other than 8"),
        ("gptq_symmetric", {}, {f"{UP}.bias": np.ones(96)}, f"unexpected tensor {UP}.bias"),
        ("gptq_symmetric", AUTO_ROUND, {}, "lm_head in .* leaves it float"),
        ("awq", AUTO_ROUND | {"packing_format": "auto_round:mlx"}, {}, "packing_format is 'auto_round:mlx'"),
        ("awq", AUTO_ROUND | {"data_type": "mx_fp"}, {}, "data_type is 'mx_fp'"),
        ("awq", AUTO_ROUND | {"rotation_config": {"block_size": 32}}, {}, "rotation_config, which is not supported"),
        (
            "gptq_symmetric",
            AUTO_ROUND | {"extra_config": {".*k_proj": {"bits": 16}}},
            {},
            "k_proj in .* leaves it float",
        ),
        ("awq", {"version": "gemv"}, {}, "version is 'gemv'"),
        ("awq", {}, {f"{K}.qzeros": np.ones((2, 4), np.int8)}, f"{K}.qzeros in .* has the type int8"),
        ("mxfp4", {}, {"model.layers.0.mlp.experts.down_proj_scales": None}, "lacks the tensor .*down_proj_scales"),
    ],
)
def test_bad_checkpoint_gets_one_line_naming_the_cause(name, settings, weights, message, tmp_path):
    with pytest.raises(CheckpointError, match=message) as error:
        for lazy in lazy_params(build(changed(tmp_path, name, settings, weights))).values():
            lazy.read()
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "patterns", "left"),
    [
        ("qwen2_moe", ("mlp.gate",), ""),  # the router, which is float anyway; not `mlp.gate_proj`
        ("qwen2_moe", ("lm_head", "layers.*.o_proj"), r"head|attention\.out"),
        ("qwen2_moe", ("model.layers.1.mlp.experts",), r"mlp\.experts"),
        ("llama_tied", ("lm_head",), "embed"),
    ],
)
def test_quantize_skip_leaves_exactly_the_matching_modules_float(name, patterns, left):
    every, some = (weights_of(build(tiny.checkpoint(name), quantize="int8", quantize_skip=s)) for s in ((), patterns))
    packed = {key for key, weight in every.items() if isinstance(weight, Packed)}
    skipped = {key for key in packed if not isinstance(some[key], Packed)}
    assert skipped == {key for key in packed if left and re.search(left, key)}


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("self_atn", InvalidOption, "'self_atn' matches no module; use a dotted path such as model.layers.1"),
        ("experts.2", InvalidOption, "matches .*experts.2.w1 but not .*experts.0.w1; they run as one matmul"),
        ("k_proj", CheckpointError, "q_proj is int8, but .*k_proj is float; they run as one matmul"),
    ],
)
def test_quantize_skip_that_cannot_be_honoured_is_refused(pattern, error, message):
    with pytest.raises(error, match=message):
        build(tiny.checkpoint("mixtral"), quantize="int8", quantize_skip=(pattern,))


def test_quantised_checkpoint_is_not_rounded_again():
    with pytest.raises(InvalidOption, match="quantised already"):
        build(checkpoint("awq"), quantize="int4")
