"""vLLM's and SGLang's flags for speculation, read into `--speculate` and `--speculate-tokens`."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from jaxinfer.engine.options import METHOD_NAMES, METHODS_WITH_A_MODEL
from jaxinfer.errors import InvalidOption

CONFIG_KEYS = ("method", "model", "num_speculative_tokens")


def add_speculation(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("speculation, as vLLM and SGLang spell it")
    doc = f"An object with any of {', '.join(CONFIG_KEYS)}."
    group.add_argument("--speculative-config", type=json.loads, metavar="JSON", help=doc)
    doc = "The draft model or EAGLE-3 head."
    group.add_argument("--spec-model", "--speculative-draft-model-path", metavar="TEXT", help=doc)
    doc = "One more than --speculate-tokens."
    group.add_argument("--speculative-num-draft-tokens", type=int, metavar="N", help=doc)
    group.add_argument("--speculative-eagle-topk", type=int, choices=[1], help="Drafts are a chain, never a tree.")
    group.add_argument("--speculative-adaptive", action="store_true", help="Always on.")


def read_speculation(args: Namespace) -> None:
    config = {} if args.speculative_config is None else args.speculative_config
    if not isinstance(config, dict):
        raise InvalidOption(f"--speculative-config must be a JSON object, not {config!r}")
    for key in config.keys() - CONFIG_KEYS:
        raise InvalidOption(f"--speculative-config has {key}, which is not supported; use {', '.join(CONFIG_KEYS)}")
    window = args.speculative_num_draft_tokens
    counts = args.speculate_tokens, config.get("num_speculative_tokens"), None if window is None else window - 1
    args.speculate_tokens = _only("number of drafts", *counts)
    method = _only("method", args.speculate, config.get("method"))
    model = _only("drafter", args.spec_model, config.get("model"))
    if model is not None and str(method).lower() in METHODS_WITH_A_MODEL:
        method = None  # the drafter's config.json tells its kind
    elif model is None and str(method).lower() == "eagle":
        method = "mtp"  # as in SGLang
    args.speculate = _only("drafter", METHOD_NAMES.get(str(method).lower(), method), model)
    for flag in ("speculative_eagle_topk", "speculative_adaptive"):
        if getattr(args, flag) and args.speculate is None:
            raise InvalidOption(f"--{flag.replace('_', '-')} does nothing alone; add --speculate")


def _only(what: str, *values: Any) -> Any:
    first, *others = [value for value in values if value is not None] or [None]
    for other in others:
        if other != first:
            raise InvalidOption(f"the flags for speculation disagree on the {what}: {first} or {other}; give one")
    return first
