"""The sizes of four published models, for measuring and compiling without their weights."""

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
_XVERSE = {"num_experts": 64, "moe_top_k": 6, "num_shared_experts": 2}
SHAPES = {
    "llama-3.1-8b": _config("llama", 32, 4096, (32, 8), 128256, 131072, intermediate_size=14336),
    "qwen3-30b-a3b": _config(
        "qwen3_moe", 48, 2048, (32, 4), 151936, 40960, intermediate_size=6144, moe_intermediate_size=768, **_QWEN
    ),
    "xverse-moe-a4.2b": _config("xverse", 28, 2560, (32, 32), 100534, 8192, intermediate_size=1728, **_XVERSE),
    "xverse-moe-a36b": _config("xverse", 50, 6144, (48, 16), 100534, 8192, intermediate_size=4096, **_XVERSE),
}


def write_config(folder: Path, name: str, **changes: Any) -> Path:
    """Make `folder` a model folder without weights."""
    (folder / "config.json").write_text(json.dumps(SHAPES[name] | changes))
    return folder
