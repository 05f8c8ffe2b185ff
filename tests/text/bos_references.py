"""Whether transformers adds a BOS and an EOS, for each way of stating that beside a `tokenizer.json`.

`python -m tests.text.bos_references` records the installed version's answers. Run it with 4 and with 5.
"""

import itertools
import json
import tempfile
from pathlib import Path

from tokenizers import processors

from tests.text.tiny_tokenizer import BOS, END, write_tokenizer

RECORD = Path(__file__).with_name("reference_bos.json")

CLASSES = (
    *("PreTrainedTokenizerFast", "LlamaTokenizer", "LlamaTokenizerFast", "CodeLlamaTokenizer", "GemmaTokenizer"),
    *("CohereTokenizerFast", "GPTNeoXTokenizer", "Qwen2Tokenizer", "GPT2Tokenizer", "unstated"),
)
_TEMPLATE = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)])
POST_PROCESSORS = {
    "none": None,
    "byte_level": processors.ByteLevel(),  # DeepSeek's
    "template": _TEMPLATE,
    "sequence": processors.Sequence([processors.ByteLevel(), _TEMPLATE]),  # Llama 3's
    "empty_template": processors.TemplateProcessing(single="$A"),  # how transformers 5 saves "no BOS"
}
FLAGS = (
    {},
    {"add_bos_token": True},
    {"add_bos_token": False},
    {"add_bos_token": None},
    {"add_eos_token": True},
    {"add_bos_token": True, "add_eos_token": True},
)


def write_case(folder, tokenizer_class, post_processor, flags):
    tokenizer = write_tokenizer(folder)
    tokenizer.post_processor = POST_PROCESSORS[post_processor]
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<|bos|>", "eos_token": "<|end|>", "unk_token": "?", **flags}
    if tokenizer_class != "unstated":
        config["tokenizer_class"] = tokenizer_class
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} if tokenizer_class == "unstated" else {}))
    return folder


def spell(tokens):
    """`<a>` is a BOS, the text, and an EOS."""
    return "".join({BOS: "<", END: ">", ord("a"): "a"}.get(token, "") for token in tokens)


def make():
    import transformers

    def answer(*case):
        with tempfile.TemporaryDirectory() as folder:
            return spell(transformers.AutoTokenizer.from_pretrained(write_case(Path(folder), *case)).encode("a"))

    record = json.loads(RECORD.read_text()) if RECORD.exists() else {}
    record[transformers.__version__.partition(".")[0]] = {
        f"{name} {post_processor}": " ".join(answer(name, post_processor, flags) for flags in FLAGS)
        for name, post_processor in itertools.product(CLASSES, POST_PROCESSORS)
    }
    RECORD.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    make()
