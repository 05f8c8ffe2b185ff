"""Tiny Qwen3 checkpoints that embed, rerank and classify, laid out as published ones are.

`pooling_outputs.npz` has what sentence-transformers and transformers compute from them.
"""

import json
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import processors

from tests.reference import tiny
from tests.text.tiny_tokenizer import BOS, END, write_tokenizer

DATA = Path(__file__).parent / "pooling_outputs.npz"
QUERY, INSTRUCTION = "Where is Paris?", "Find the place"
TEXTS = ["Paris is in France.", "a", "Paris is in Texas, and so is Athens ✓", "Cats purr.<|end|>"]
DOCUMENTS = TEXTS[:3]
LABELS = [97, 300, 0]
PROMPTS = {"query": "Instruct: search\nQuery:", "document": ""}

# By name: the class in config.json, the pooling module's config in an old or the new spelling, and the later modules.
EMBEDDERS = {
    "last": ("Qwen3ForCausalLM", {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, ["Normalize"]),
    "mean": ("Qwen3Model", {"pooling_mode": "mean", "include_prompt": False}, []),
    "first": ("Qwen3Model", {"pooling_mode": "cls", "include_prompt": False}, ["Normalize"]),
}
CLASSIFIERS = {"scorer": ["relevant"], "classifier": ["red", "green", "blue"]}
RERANKER = "Qwen3-Reranker-tiny"


def expected(key):
    with np.load(DATA) as saved:
        return saved[key]


@cache
def checkpoint(name):
    """A folder that the whole process shares: copy it before changing it."""
    folder, weights = tiny.scratch() / name, tiny.tensors("qwen3")
    config = tiny.CONFIGS["qwen3"] | {"max_position_embeddings": 512}
    tokenizer = write_tokenizer(folder, None, ("<|im_start|>", "<|im_end|>"), ("yes", "no", "<think>", "</think>"))
    if name in EMBEDDERS:
        architecture, pooling, later = EMBEDDERS[name]
        config["architectures"] = [architecture]
        weights = {key.removeprefix("model."): value for key, value in weights.items() if key != "lm_head.weight"}
        around = [("<|bos|>", BOS), ("<|end|>", END)]
        tokenizer.post_processor = processors.TemplateProcessing(single="<|bos|> $A <|end|>", special_tokens=around)
        tokenizer.save(str(folder / "tokenizer.json"))
        write_modules(folder, pooling, later)
    elif name in CLASSIFIERS:
        labels = dict(enumerate(CLASSIFIERS[name]))
        config |= {"architectures": ["Qwen3ForSequenceClassification"], "id2label": labels, "pad_token_id": END}
        weights["score.weight"] = weights.pop("lm_head.weight")[: len(labels)]
    return tiny.write_folder(folder, config, weights)


def write_modules(folder, pooling, later=()):
    kinds = ["Transformer", "Pooling", *later]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": f"sentence_transformers.models.{kind}"}
        for n, kind in enumerate(kinds)
    ]
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": 64, **pooling},
        "config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": None},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def make():
    import torch
    from sentence_transformers import SentenceTransformer, util
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

    outputs, exact = {}, {"dtype": torch.float32}
    for name in EMBEDDERS:
        model = SentenceTransformer(
            str(checkpoint(name)), model_kwargs=exact, processor_kwargs={"pad_token": "<|end|>"}
        )
        outputs[name], outputs[f"{name}_query"] = model.encode(TEXTS), model.encode(TEXTS, prompt_name="query")
        if name == "last":
            outputs["narrow"] = model.encode(TEXTS, truncate_dim=10, normalize_embeddings=True)
            documents = model.encode_document(DOCUMENTS)
            outputs["cosines"] = util.cos_sim(model.encode_query(QUERY), documents)[0]
            instructed = model.encode(QUERY, prompt=f"Instruct: {INSTRUCTION}\nQuery:")
            outputs["instructed_cosines"] = util.cos_sim(instructed, documents)[0]
            model.max_seq_length = 8
            outputs["truncated"] = model.encode(TEXTS)

    tokenizer = AutoTokenizer.from_pretrained(checkpoint(RERANKER))

    def logits(model, texts, **options):
        return torch.cat([model(tokenizer.encode(text, return_tensors="pt", **options)).logits for text in texts], -2)

    scorer, classifier = (
        AutoModelForSequenceClassification.from_pretrained(checkpoint(n), **exact) for n in CLASSIFIERS
    )
    outputs["scorer"] = logits(scorer, [QUERY + text for text in DOCUMENTS]).sigmoid()[:, 0]
    outputs["classifier"] = logits(classifier, TEXTS).softmax(-1)

    model = AutoModelForCausalLM.from_pretrained(checkpoint(RERANKER), **exact)
    after = torch.stack([logits(model, [QUERY + text])[0, -1] for text in TEXTS])
    outputs["labels"], outputs["labels_softmax"] = after.softmax(-1)[:, LABELS], after[:, LABELS].softmax(-1)
    questions = [
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {INSTRUCTION}\n<Query>: {QUERY}\n<Document>: {text}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
        for text in DOCUMENTS
    ]
    after = torch.stack([logits(model, [question], add_special_tokens=False)[0, -1] for question in questions])
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    outputs["verdicts"] = (after[:, yes] - after[:, no]).sigmoid()
    np.savez_compressed(DATA, **{key: np.asarray(value, np.float32) for key, value in outputs.items()})
