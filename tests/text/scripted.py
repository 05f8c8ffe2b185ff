"""A tiny Llama checkpoint whose weights write a fixed script, so that real inference can produce any output."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import pre_tokenizers

from tests.text.tiny_tokenizer import END, MARKERS, THINKING_TEMPLATE, write_tokenizer

WIDTH, VOCAB_SIZE = 64, 320

# The reasoning markers are whole tokens and the call's is cut in two; real tokenizers do both.
THOUGHT, ANSWER = "Two and two make four.", "It is 4 ✓"
THINKING = ("<think>", "\nTwo", " and two", " make", " four.\n", "</think>", "\n\n", "It is", " 4 ✓")
CALLING = (*THINKING[:7], "<tool", "_call>\n", '{"name": "add", ', '"arguments": {"a": 2', "}}\n", "</tool_call>")


def write_scripted(folder, script=THINKING, template=THINKING_TEMPLATE, added=MARKERS, special=()):
    """After any prompt the model writes the pieces of `script`, one token each, and then its end token.

    Each token decides the next alone, so the pieces must differ from one another and from the prompt's last token.
    A piece forced out of turn takes the script on from there. Tokens outside the script are all equally unlikely.
    """
    tokenizer = write_tokenizer(folder, template, special, added)
    spec = json.loads(tokenizer.to_str())
    vocabulary = spec["model"]["vocab"] = tokenizer.get_vocab()
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    names = [piece if piece in (*added, *special) else spell(piece)[0][0] for piece in script]
    tokens = [vocabulary.setdefault(name, len(vocabulary)) for name in names]  # with no merges, so no prompt has them
    assert len(set(tokens)) == len(tokens) < WIDTH and len(vocabulary) <= VOCAB_SIZE
    (folder / "tokenizer.json").write_text(json.dumps(spec))

    place = np.zeros(VOCAB_SIZE, int)
    place[tokens] = 1 + np.arange(len(tokens))
    head = np.zeros((VOCAB_SIZE, WIDTH), np.float32)
    head[[*tokens, END], np.arange(len(tokens) + 1)] = 5
    ones, zeros = np.ones(WIDTH, np.float32), np.zeros((WIDTH, WIDTH), np.float32)
    layer = {f"self_attn.{name}_proj": zeros for name in "qkvo"} | {
        f"mlp.{name}_proj": zeros for name in ("gate", "up", "down")
    }
    layer |= {"input_layernorm": ones, "post_attention_layernorm": ones}
    weights = {"model.embed_tokens": np.eye(WIDTH, dtype=np.float32)[place], "model.norm": ones, "lm_head": head}
    weights |= {f"model.layers.0.{name}": value for name, value in layer.items()}
    save_file({f"{name}.weight": value for name, value in weights.items()}, folder / "model.safetensors")
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 2048,
    }
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "torch_dtype": "float32", **sizes}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "rms_norm_eps": 1e-6, "eos_token_id": END}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
