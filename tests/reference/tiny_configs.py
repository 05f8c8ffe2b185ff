"""The config.json of each tiny checkpoint, in the older spelling that most published models use.

The sizes are awkward on purpose: on four devices they need repeated KV heads, and padded heads, widths and vocabulary.
Windows and original contexts are shorter than the prompt, and limits are low enough to be reached.
"""

_BASE = {
    "vocab_size": 301,
    "max_position_embeddings": 256,
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 50,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.01,
    "rope_theta": 300.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_GRANITE = {
    "embedding_multiplier": 1.5,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.25,
}
_DEEPSEEK = {
    "num_attention_heads": 2,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 18,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}


def _config(model_type, architecture, **changes):
    return {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"], **_BASE, **changes}


CONFIGS = {
    "llama": _config(
        "llama",
        "Llama",
        rope_scaling={
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ),
    "llama_tied": _config(
        "llama",
        "Llama",
        hidden_size=72,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
        attention_bias=True,
        mlp_bias=True,
        rope_scaling={"type": "linear", "factor": 2.0},
    ),
    "llama_yarn": _config("llama", "Llama", num_key_value_heads=1, head_dim=32, rope_scaling=_YARN),
    "granite": _config("granite", "Granite", hidden_size=96, num_attention_heads=6, **_GRANITE),
    "granitemoe": _config(
        "granitemoe",
        "GraniteMoe",
        intermediate_size=32,
        num_local_experts=8,
        num_experts_per_tok=2,
        tie_word_embeddings=True,
        torch_dtype="bfloat16",
        **_GRANITE,
    ),
    "qwen3": _config("qwen3", "Qwen3", head_dim=32, torch_dtype="float16"),
    "qwen3_moe": _config(
        "qwen3_moe",
        "Qwen3Moe",
        head_dim=32,
        moe_intermediate_size=25,
        num_experts=8,
        num_experts_per_tok=3,
        norm_topk_prob=True,
        mlp_only_layers=[0],
    ),
    "xverse_moe": _config(
        "xverse",
        "Xverse",
        hidden_size=160,
        num_attention_heads=2,
        num_key_value_heads=None,
        intermediate_size=27,
        num_experts=8,
        moe_top_k=3,
        num_shared_experts=2,
    ),
    "xverse": _config("xverse", "Xverse"),
    "mistral": _config("mistral", "Mistral", head_dim=8, sliding_window=11),
    "mixtral": _config("mixtral", "Mixtral", num_local_experts=4, num_experts_per_tok=2),
    "qwen2": _config("qwen2", "Qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen2_moe": _config(
        "qwen2_moe",
        "Qwen2Moe",
        use_sliding_window=True,
        sliding_window=9,
        decoder_sparse_step=2,
        moe_intermediate_size=20,
        shared_expert_intermediate_size=42,
        num_experts=4,
        num_experts_per_tok=2,
    ),
    "olmoe": _config(
        "olmoe", "Olmoe", hidden_size=48, num_attention_heads=6, num_experts=8, num_experts_per_tok=3, clip_qkv=1.5
    ),
    "gemma3": _config(
        "gemma3_text",
        "Gemma3",
        head_dim=32,
        query_pre_attn_scalar=24,
        sliding_window=7,
        sliding_window_pattern=2,
        rope_local_base_freq=40.0,
        rope_scaling={"rope_type": "linear", "factor": 4.0},
        final_logit_softcapping=4.0,
        tie_word_embeddings=True,
    ),
    "deepseek_v2": _config(
        "deepseek_v2",
        "DeepseekV2",
        q_lora_rank=None,
        n_shared_experts=2,
        topk_method="group_limited_greedy",
        rope_scaling={**_YARN, "mscale": 1.0, "mscale_all_dim": 0.707},
        **_DEEPSEEK,
    ),
    "deepseek_v3": _config(
        "deepseek_v3",
        "DeepseekV3",
        q_lora_rank=24,
        n_shared_experts=1,
        norm_topk_prob=True,
        attention_bias=True,
        **{**_DEEPSEEK, "num_attention_heads": 6, "num_key_value_heads": 6},
    ),
    "gpt_oss": _config(
        "gpt_oss",
        "GptOss",
        head_dim=16,
        intermediate_size=37,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=8,
        swiglu_limit=1.0,
        rope_scaling={**_YARN, "truncate": False},
    ),
    "yi_vl": _config(
        "llava",
        "LlavaLlama",
        mm_vision_tower="./vit/clip",
        mm_hidden_size=32,
        mm_projector_type="mlp2x_gelu_Norm",
        mm_vision_select_layer=-2,
        mm_vision_select_feature="patch",
        image_aspect_ratio="pad",
    ),
}

TOWER_FOLDER = "vit/clip"
TOWER = {
    "model_type": "clip_vision_model",
    "image_size": 28,
    "patch_size": 7,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "layer_norm_eps": 0.01,
    "hidden_act": "gelu",
}
