"""How a checkpoint turns a text into one vector, as its sentence-transformers files say."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from jaxinfer_convert import CheckpointError, read_json
from jaxinfer_convert.files import inner_path, open_file

from jaxinfer.text.tokenizer.base import read_optional

Mode = Literal["last", "mean", "first"]

_MODES: Mapping[str, Mode] = {
    "lasttoken": "last",
    "mean_tokens": "mean",
    "mean": "mean",
    "cls_token": "first",
    "cls": "first",
}


@dataclass(frozen=True)
class Recipe:
    """The defaults are those of a model that has no such files."""

    mode: Mode = "last"
    normalize: bool = True
    include_prompt: bool = True  # a mean counts the tokens of the prefix too
    prompts: Mapping[str, str] = field(default_factory=dict)  # prefixes by name, such as "query"
    default_prompt: str | None = None  # the name of one
    embeds: bool = False  # it was trained to, so cosines mean something
    yes_or_no: bool = False  # it is a Qwen3-Reranker
    pad_id: int | None = None  # a classifier looks past these at the end of a text
    multi_label: bool = False  # a classifier's labels do not exclude each other
    label_names: Mapping[str, str] = field(default_factory=dict)  # a classifier's, by number
    problem: str | None = None  # why it cannot embed here. It may still generate

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        """Only its `name` tells a Qwen3-Reranker from any other Qwen3."""
        config = read_optional(folder / "config.json")
        recipe = cls(
            yes_or_no=config.get("model_type") == "qwen3" and "reranker" in Path(name).name.lower(),
            pad_id=config.get("pad_token_id"),
            multi_label=config.get("problem_type") == "multi_label_classification",
            label_names=config.get("id2label") or {},
        )
        if recipe.yes_or_no or not (folder / "modules.json").exists():
            return recipe
        recipe = replace(recipe, embeds=True)
        if config.get("use_bidirectional_attention") or config.get("is_causal") is False:
            return replace(recipe, problem="its attention is bidirectional, and only causal models are supported")
        try:
            return replace(recipe, **_read_modules(folder), **_read_prompts(folder))
        except CheckpointError as error:
            return replace(recipe, problem=str(error).replace(f"{folder}/", ""))


def _read_modules(folder: Path) -> dict[str, Any]:
    listing = folder / "modules.json"
    with open_file(listing) as file:
        try:
            stages = [(module["type"].rpartition(".")[2], module["path"]) for module in json.load(file)]
        except (ValueError, TypeError, KeyError, AttributeError):
            raise CheckpointError("modules.json must be a list of objects, each with a type and a path") from None
    kinds = [kind for kind, _ in stages]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise CheckpointError(f"modules.json lists {', '.join(kinds)}; only Transformer, Pooling and Normalize can run")
    pooling = read_json(folder / inner_path(stages[1][1], listing) / "config.json")
    flagged = [key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_") and pooling[key]]
    named = pooling.get("pooling_mode") or flagged
    modes = [str(mode) for mode in (named if isinstance(named, list) else [named])]
    if len(modes) != 1 or modes[0] not in _MODES:
        raise CheckpointError(f"its pooling mode is {modes}; only one of the last token, the mean or the first can run")
    include_prompt = pooling.get("include_prompt") is not False
    return {"mode": _MODES[modes[0]], "normalize": "Normalize" in kinds, "include_prompt": include_prompt}


def _read_prompts(folder: Path) -> dict[str, Any]:
    config = read_optional(folder / "config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(prefix, str) for prefix in prompts.values()):
        raise CheckpointError("the prompts in config_sentence_transformers.json must map names to strings")
    default = config.get("default_prompt_name")
    if default not in (None, *prompts):
        raise CheckpointError(f"config_sentence_transformers.json has no prompt named {default!r}, its default")
    return {"prompts": prompts, "default_prompt": default}
