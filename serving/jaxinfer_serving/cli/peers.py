"""vLLM's and SGLang's launch flags, read into ours. They stay out of `--help`; docs/migrating.md lists them."""

import json
import logging
from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any, NamedTuple

from jaxinfer.errors import InvalidOption
from jaxinfer.sampling import FIELDS
from jaxinfer.weight_options import QUANTIZATIONS
from jaxinfer_serving import logs
from jaxinfer_serving.cli.flags import json_object, token_count

logger = logging.getLogger(__name__)


class Spelling(NamedTuple):
    """Another flag for one of our settings."""

    ours: str
    type: Any


SPELLINGS = {
    "--model": Spelling("model", str),
    "--model-path": Spelling("model", str),
    "--tensor-parallel-size": Spelling("tp", int),
    "-tp": Spelling("tp", int),
    "--tp-size": Spelling("tp", int),
    "--data-parallel-size": Spelling("dp", int),
    "-dp": Spelling("dp", int),
    "--dp-size": Spelling("dp", int),
    "--context-length": Spelling("max_model_len", token_count),
    "--max-running-requests": Spelling("max_num_seqs", int),
    "--max-num-batched-tokens": Spelling("max_step_tokens", token_count),
    "--chunked-prefill-size": Spelling("max_step_tokens", token_count),
    "--block-size": Spelling("page_size", int),
    "--max-total-tokens": Spelling("kv_cache_tokens", token_count),
    "--gpu-memory-utilization": Spelling("memory_fraction", float),
    "--mem-fraction-static": Spelling("memory_fraction", float),
    "--nnodes": Spelling("num_processes", int),
    "--node-rank": Spelling("process_id", int),
    "--dist-init-addr": Spelling("coordinator", str),
    "--watchdog-timeout": Spelling("step_timeout", float),
}
SWITCHES_WITHOUT_EFFECT = (
    "--enable-auto-tool-choice", "--enable-chunked-prefill", "--enable-prompt-tokens-details", "--async-scheduling",
    "--enforce-eager", "--enable-metrics", "--disable-cuda-graph", "--enable-torch-compile", "--trust-remote-code",
)  # fmt: skip
VALUES_WITHOUT_EFFECT = (
    "--swap-space", "--distributed-executor-backend", "--attention-backend", "--grammar-backend", "--random-seed",
)  # fmt: skip
DTYPES = {"half": "bfloat16", "float16": "bfloat16", "float": "float32"}
VLLM_MASTER_PORT = 29501


class Unsupported(InvalidOption):
    """A flag that asks for a feature which jaxinfer lacks."""


def add_peer_flags(parser: ArgumentParser) -> None:
    def add(*flags: str, **settings: Any) -> None:
        parser.add_argument(*flags, help=SUPPRESS, **settings)

    for flag, spelling in SPELLINGS.items():
        add(flag, dest=flag, type=spelling.type)
    for flag in SWITCHES_WITHOUT_EFFECT:
        add(flag, dest=flag, action="store_true")
    for flag in VALUES_WITHOUT_EFFECT:
        add(flag, dest=flag)
    add("--enable-prefix-caching", action=BooleanOptionalAction)
    add("--disable-radix-cache", action="store_true")
    add("--enable-expert-parallel", action="store_true")
    add("--enable-ep-moe", action="store_true")
    add("--enable-dp-attention", action="store_true")
    add("--ep-size", "--expert-parallel-size", type=int)
    add("--pipeline-parallel-size", "-pp", "--pp-size", type=int)
    add("--quantization", "-q")
    add("--master-addr")
    add("--master-port", type=int)
    add("--override-generation-config", type=json_object)
    add("--hf-overrides")
    add("--disable-log-requests", action="store_true")
    add("--disable-log-stats", action="store_true")


def unify_spellings(args: Namespace) -> None:
    """Set each of our settings that another flag only names differently."""
    for flag, spelling in SPELLINGS.items():
        _set(args, spelling.ours, getattr(args, flag), flag)
    _set(args, "prefix_cache", args.enable_prefix_caching, "--enable-prefix-caching")
    _set(args, "prefix_cache", False if args.disable_radix_cache else None, "--disable-radix-cache")
    if args.master_port is not None and args.master_addr is None:
        raise InvalidOption("--master-port needs --master-addr")
    if args.master_addr is not None:
        _set(args, "coordinator", f"{args.master_addr}:{args.master_port or VLLM_MASTER_PORT}", "--master-addr")
    for name, value in (args.override_generation_config or {}).items():
        if name not in [field.name for field in FIELDS if field.flags and field.type in (int, float, bool)]:
            raise InvalidOption(f"--override-generation-config cannot set {name}; it takes sampling fields like top_p")
        _set(args, name, value, "--override-generation-config")


def translate(args: Namespace) -> None:
    """Work out our settings from the flags whose meaning differs."""
    if (args.pipeline_parallel_size or 1) > 1:
        raise Unsupported("there is no pipeline parallelism; split the model with --tp, --ep or --dp-attention")
    if args.hf_overrides is not None:
        raise Unsupported("there is no --hf-overrides; change config.json in a copy of the model's folder")
    _translate_mesh(args)
    if args.num_processes == 1 and getattr(args, "--nnodes") and not args.process_id:
        args.coordinator = args.num_processes = args.process_id = None
    elif getattr(args, "--nnodes") and args.process_id is None:
        args.process_id = 0
    if args.dtype in ("half", "float16"):
        logger.warning("--dtype %s runs as bfloat16", args.dtype)
    args.dtype = DTYPES.get(args.dtype, args.dtype)
    if args.quantization in QUANTIZATIONS:
        _set(args, "quantize", args.quantization, "--quantization")
    elif args.quantization is not None:
        _check_stored_format(args)
    if args.allowed_origins and args.allowed_origins[0].startswith("["):
        args.allowed_origins = _json_list(" ".join(args.allowed_origins))
    for name, quiet in ((logs.REQUESTS, args.disable_log_requests), (logs.LOAD, args.disable_log_stats)):
        if quiet:
            logging.getLogger(name).setLevel(logging.WARNING)
    if idle := [flag for flag in (*SWITCHES_WITHOUT_EFFECT, *VALUES_WITHOUT_EFFECT) if getattr(args, flag)]:
        logger.warning("These flags have no effect here: %s", " ".join(idle))
    if args.seed not in (None, -1):
        logger.warning("--seed gives every request the same seed, unless it brings its own")


def _translate_mesh(args: Namespace) -> None:
    """Their experts divide the tensor devices, as do SGLang's data ranks of attention. Our axes multiply."""
    all_devices = args.enable_expert_parallel or args.enable_ep_moe
    if not (all_devices or args.ep_size or args.enable_dp_attention):
        return
    if args.ep is not None:
        raise InvalidOption("--ep multiplies --tp, and the flags of vLLM and SGLang divide it; use one kind")
    devices, ranks = args.tp or 1, args.dp or 1
    ep = args.ep_size or (devices if all_devices else 1)
    if args.enable_dp_attention and ranks == 1:
        logger.warning("--enable-dp-attention has no effect without a --dp-size above 1")
    elif args.enable_dp_attention:
        if devices % ranks or ep not in (1, devices):
            raise InvalidOption(f"--enable-dp-attention needs a --dp-size that divides {devices}, and no --ep-size")
        ep = devices = devices // ranks
    if ep < 1 or devices % ep:
        raise InvalidOption(f"--ep-size {ep} must divide the {devices} devices of --tp-size")
    args.ep, args.tp = ep, devices // ep
    if ranks > 1 and (args.enable_dp_attention or args.enable_expert_parallel):
        _set(args, "dp_attention", True, "--enable-dp-attention or --enable-expert-parallel")


def _check_stored_format(args: Namespace) -> None:
    from jaxinfer_convert import locate

    from jaxinfer.text.tokenizer.base import read_optional

    config = read_optional(locate(args.model, args.revision, args.base_model).folder / "config.json")
    scheme = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    if (stored := scheme.get("quant_method")) != args.quantization.removesuffix("_marlin"):
        found = f"is in {stored}" if stored else "is not quantised"
        raise Unsupported(f"--quantization {args.quantization}: the model {found}; drop the flag, or use int8 or int4")


def _json_list(text: str) -> list[str]:
    try:
        return [str(item) for item in json.loads(text)]
    except ValueError as error:
        raise InvalidOption(f"--allowed-origins {text} is not a JSON list: {error}") from None


def _set(args: Namespace, name: str, value: Any, flag: str) -> None:
    if value is None:
        return
    if (earlier := getattr(args, name)) not in (None, value):
        raise InvalidOption(f"{flag} sets {name} to {value}, but another flag sets it to {earlier}; give one")
    setattr(args, name, value)
