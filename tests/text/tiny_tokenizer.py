"""A byte-level tokenizer of under 300 ids, with a chat template. Id b is the byte b."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ("<|bos|>", "<|end|>", "<|turn|>")
BOS, END, TURN = 256, 257, 258
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>")  # ids 259 to 262; added, but not special

# Knows no tools, so they are described in the system message and called in Hermes's format.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# Detected as qwen3. `open_thinking` makes the prompt open the block itself.
THINKING_TEMPLATE = TEMPLATE + (
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}"
    "{% elif open_thinking %}{{ '<think>\\n' }}{% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE, special=(), added=(), eos="<|end|>"):
    """Write the files and return the tokenizer. Extra tokens get ids from 259: `added` first, then `special`."""
    characters = sorted(pre_tokenizers.ByteLevel.alphabet())
    own = {ord(character): character for character in characters if ord(character) < 256}
    stand_ins = iter(character for character in characters if ord(character) >= 256)
    tokenizer = Tokenizer(models.BPE({own.get(byte) or next(stand_ins): byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL))
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    tokenizer.add_special_tokens(list(special))
    tokenizer.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | ({"chat_template": template} if template else {}))
    )
    return tokenizer
