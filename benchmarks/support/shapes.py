"""The sizes of some published models, for measuring and compiling without their weights."""

import json
from pathlib import Path
from typing import Any


def _config(
    family: str, layers: int, hidden: int, heads: tuple[int, int], vocab: int, context: int, **rest: Any
) -> Any:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "tie_word_embeddings": False,
        **rest,
    }


_QWEN = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
_QWEN_NEXT = {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512, "rope_theta": 1e7}
_XVERSE = {"num_experts": 64, "moe_top_k": 6, "num_shared_experts": 2}
_GEMMA4 = {
    "head_dim": 256,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
    "tie_word_embeddings": True,
}
_DEEPSEEK = {
    "moe_intermediate_size": 2048,
    "n_shared_experts": 1,
    "n_routed_experts": 256,
    "routed_scaling_factor": 2.5,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 3,
    "norm_topk_prob": True,
    "quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
}
_GPT_OSS = {
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}
SHAPES = {
    "deepseek-v3": _config("deepseek_v3", 61, 7168, (128, 128), 129280, 163840, intermediate_size=18432, **_DEEPSEEK),
    "gemma-4-26b-a4b": _config("gemma4_text", 30, 2816, (16, 8), 262144, 262144, intermediate_size=2112, **_GEMMA4),
    "gpt-oss-120b": _config("gpt_oss", 36, 2880, (64, 8), 201088, 131072, intermediate_size=2880, **_GPT_OSS),
    "llama-3.1-8b": _config("llama", 32, 4096, (32, 8), 128256, 131072, intermediate_size=14336),
    "qwen3-30b-a3b": _config(
        "qwen3_moe", 48, 2048, (32, 4), 151936, 40960, intermediate_size=6144, moe_intermediate_size=768, **_QWEN
    ),
    "qwen3-next-80b": _config("qwen3_next", 48, 2048, (16, 2), 151936, 262144, **_QWEN_NEXT),
    "xverse-moe-a4.2b": _config("xverse", 28, 2560, (32, 32), 100534, 8192, intermediate_size=1728, **_XVERSE),
    "xverse-moe-a36b": _config("xverse", 50, 6144, (48, 16), 100534, 8192, intermediate_size=4096, **_XVERSE),
}


def write_config(folder: Path, name: str, **changes: Any) -> Path:
    """Make `folder` a model folder without weights."""
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return folder
