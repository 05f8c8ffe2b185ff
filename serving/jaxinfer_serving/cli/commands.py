"""The commands and their flags. Each imports its own work, so `--help` loads neither JAX nor the HTTP libraries."""

from __future__ import annotations

import json
import logging
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxinfer import exiting
from jaxinfer.engine.options import EngineOptions
from jaxinfer.errors import EngineError
from jaxinfer.parallel.options import ClusterOptions
from jaxinfer.sampling import FIELDS, SamplingParams
from jaxinfer.text.options import TextOptions
from jaxinfer_serving import logs, version
from jaxinfer_serving.bench.workloads import CONCURRENT, DEFAULT, WORKLOADS, choose
from jaxinfer_serving.cli import peers
from jaxinfer_serving.cli.config_file import fill_from_file
from jaxinfer_serving.cli.flags import Parser, add_options, add_sampling, read_options, read_sampling, with_dashes
from jaxinfer_serving.cli.hosts import on_hosts
from jaxinfer_serving.cli.process import keep_freed_memory, set_environment
from jaxinfer_serving.cli.speculation import add_speculation, read_speculation
from jaxinfer_serving.http.options import ServerOptions
from jaxinfer_serving.logs import LogOptions
from jaxinfer_serving.wire.errors import Unavailable

if TYPE_CHECKING:
    from jaxinfer.text.pipeline import Pipeline

logger = logging.getLogger(__name__)

# Beside the text and sampling flags, these can change an answer. The mesh and the sizes only change its rounding.
ANSWERING_OPTIONS = (
    "revision",
    "base_model",
    "lora",
    "dtype",
    "quantize",
    "quantize_skip",
    "kv_cache_dtype",
    "logprobs_mode",
    "max_tokens",
)


def main(argv: Sequence[str] | None = None) -> None:
    args = build_parser().parse_args(with_dashes(sys.argv[1:] if argv is None else argv))
    set_environment()
    try:
        settle(args)
        if getattr(args, "lora", None) and args.run in (chat, generate, bench):
            raise ValueError("--lora is for requests that choose an adapter; here, give its folder as MODEL")
        args.run(args)
        if argv is None:  # the process is ours. A server that was stopped while it warmed up may still be compiling
            exiting.end_with(0)
    except KeyboardInterrupt:
        if argv is None:
            exiting.end_with(130)
        sys.exit(130)
    except BrokenPipeError:  # as in `jaxinfer generate ... | head`; Python would complain again as it flushed at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ValueError, OSError, EngineError, Unavailable) as error:
        line = f"jaxinfer: {' '.join(str(error).splitlines())}"
        if _logs_json(args):
            logs.configure(LogOptions(log_format="json"))  # the flags may have failed before that
            logger.critical("%s", line)
        else:
            print(line, file=sys.stderr)
        sys.exit(2 if isinstance(error, peers.Unsupported) else 1)


def settle(args: Namespace) -> None:
    """Turn a config file and other engines' flags into our own, and set up the log."""
    if args.run is serve:
        peers.unify_spellings(args)
        if args.config is not None:
            fill_from_file(args, args.parser)
        if args.model is None:
            args.parser.error("the following arguments are required: MODEL")
    logs.configure(read_options(LogOptions, args) if "log_level" in args else LogOptions())
    if args.run is serve:
        peers.translate(args)
    if "speculate" in args:
        read_speculation(args)


def build_parser() -> ArgumentParser:
    parser = Parser(prog="jaxinfer", description="An LLM inference engine in JAX for GPUs and TPUs.")
    parser.add_argument("--version", action="version", version=f"jaxinfer {version()}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_engine(command: ArgumentParser) -> None:
        add_options(command, "engine", EngineOptions)
        add_speculation(command)

    def add(run: Callable[[Namespace], None], operands: str = "", generates: bool = True) -> ArgumentParser:
        usage = " ".join(["%(prog)s MODEL", *operands.split(), "[options]"])
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__, usage=usage)
        command.set_defaults(run=run, parser=command)
        doc = "A hub id, or a model's folder here or in a bucket."
        command.add_argument("model", metavar="MODEL", nargs="?" if run is serve else None, help=doc)
        if generates:
            add_engine(command)
            add_options(command, "text", TextOptions)
            add_sampling(command)
        return command

    def add_limit(command: ArgumentParser, doc: str, default: int | None = None) -> None:
        command.add_argument("-n", "--max-tokens", type=int, default=default, metavar="N", help=doc)

    def add_request_options(command: ArgumentParser) -> None:
        doc = "More names that a request may give as its model."
        command.add_argument("--served-model-name", action="extend", nargs="+", default=[], metavar="NAME", help=doc)
        doc = "Refuse a request with a field that would have no effect, rather than name it in a header and the log."
        command.add_argument("--strict-fields", action="store_true", help=doc)
        add_options(command, "logging", LogOptions)

    command = add(serve)
    command.add_argument("--config", metavar="FILE", help="YAML that maps flags to values. The command line wins.")
    peers.add_peer_flags(command)
    add_request_options(command)
    add_options(command, "server", ServerOptions)
    add_options(command, "many hosts", ClusterOptions)
    command.add_argument("--enable-cache-report", action="store_true", help="Always on; accepted for SGLang's users.")

    command = add(chat)
    command.add_argument("--system", metavar="TEXT", help="The system message.")
    add_limit(command, "Most tokens in a reply. Default: the rest of the context.")

    command = add(generate, "PROMPT")
    command.add_argument("prompt", metavar="PROMPT", help="The text to continue; - reads it from standard input.")
    command.add_argument("--stop", action="append", metavar="TEXT", help="Ends the output. Repeatable.")
    add_limit(command, "Most tokens to generate; -1 is the rest of the context. Default: 256.", 256)

    command = add(batch, "--input IN --output OUT")
    command.add_argument("-i", "--input", required=True, metavar="IN", help="JSONL requests: a path or a gs:// URL.")
    command.add_argument("-o", "--output", required=True, metavar="OUT", help="JSONL results; resumed if it exists.")
    doc = "Resume although the model or the defaults have changed."
    command.add_argument("--allow-changes", action="store_true", help=doc)
    add_limit(command, "Token limit of lines that set none. Default: 16 for a prompt, the context for messages.")
    add_options(command, "many hosts", ClusterOptions)
    add_request_options(command)

    command = add(convert, "OUT", generates=False)
    command.add_argument("out", metavar="OUT", help="The folder to make, which MODEL may then name.")
    command.add_argument("--revision", metavar="TEXT", help="Branch, tag or commit of a model on the hub.")
    command.add_argument("--base-model", metavar="TEXT", help="If MODEL is a LoRA adapter: its base.")
    command.add_argument("--quantize", metavar="KIND", help="Round the weights to int8, or to int4 in groups of 32.")
    doc = "Modules to leave as floats: dotted paths or parts of them, with *."
    command.add_argument("--quantize-skip", action="extend", nargs="+", default=[], metavar="PATTERN", help=doc)
    doc = "The format to write; transformers reads safetensors. Default: orbax."
    command.add_argument("--to", choices=("orbax", "safetensors"), default="orbax", help=doc)
    command.add_argument("--dry-run", action="store_true", help="Print the mapping of tensor names; write nothing.")

    command = add(plan, "--target TARGET", generates=False)
    command.add_argument("--target", required=True, help="Such as v6e-8, v5e-64, v5p-16, h100, h200x16, a100, rtx4090.")
    command.add_argument("--json", action="store_true", help="Print the plan as one JSON object.")
    add_engine(command)

    command = add(bench, generates=False)
    command.add_argument("--url", help="Time this OpenAI-compatible server instead; MODEL is the name that it serves.")
    command.add_argument("--api-key", metavar="KEY", help="With --url: the server's key.")
    doc = f"Default: {' '.join(DEFAULT)}; with --request-rate, {' '.join(CONCURRENT)}."
    command.add_argument("--workloads", nargs="+", choices=WORKLOADS, help=doc)
    doc = "Send X requests a second, as seeded Poisson arrivals, and print 99th percentiles. Default: all at once."
    command.add_argument("--request-rate", type=float, metavar="X", help=doc)
    doc = "With --request-rate: the requests in a round. Default: the workload's streams."
    command.add_argument("--num-prompts", type=int, metavar="N", help=doc)
    command.add_argument("--rounds", type=int, default=3, metavar="N", help="Figures are medians. Default: 3.")
    command.add_argument("--json", action="store_true", help="Print the figures as one JSON object.")
    add_engine(command)

    usage = "%(prog)s [MODEL] [options]"
    command = commands.add_parser("doctor", help=doctor.__doc__, description=doctor.__doc__, usage=usage)
    command.set_defaults(run=doctor)
    command.add_argument("model", metavar="MODEL", nargs="?", help="Only its config is read. Default: a small MoE.")
    command.add_argument("--json", action="store_true", help="Print the report as one JSON object.")
    command.add_argument("--tune", action="store_true", help="Search for faster tiles, and save them for later starts.")
    add_engine(command)
    return parser


def serve(args: Namespace) -> None:
    """Serve OpenAI's API and a chat page."""
    if args.api_key is None:
        args.api_key = os.environ.get("JAXINFER_API_KEY") or None
    if args.weights_root and read_options(ClusterOptions, args).enabled:
        raise ValueError("--weights-root is for one host, since the others cannot be sent new weights; drop it")
    if args.lora_folder and args.enable_lora is False:
        raise ValueError("--lora-folder needs slots for adapters; drop --no-enable-lora")
    if args.lora_folder:
        args.enable_lora = True
    options, load = read_options(ServerOptions, args), _loader(args, warm=True)

    from jaxinfer_serving.http import server
    from jaxinfer_serving.service import Service

    work = partial(server.serve, Service(args.model, args.served_model_name, args.strict_fields), options)
    on_hosts(args, work, load, options.drain_seconds)


def chat(args: Namespace) -> None:
    """Chat in the terminal."""
    from jaxinfer_serving.cli.terminal import converse

    params = SamplingParams(max_tokens=args.max_tokens)
    with closing(_loader(args)()) as pipeline:
        converse(pipeline, params, args.system)


def generate(args: Namespace) -> None:
    """Print the continuation of a prompt."""
    from jaxinfer.text.requests import CompletionRequest
    from jaxinfer_serving.cli.terminal import show

    prompt = sys.stdin.read() if args.prompt == "-" else args.prompt
    request = CompletionRequest(prompt=prompt, params=SamplingParams(max_tokens=args.max_tokens, stop=args.stop))
    with closing(_loader(args)()) as pipeline:
        show(pipeline.complete(request))


def batch(args: Namespace) -> None:
    """Answer a JSONL file of requests. If it is interrupted, run it again."""
    max_tokens, load = args.max_tokens, _loader(args)
    SamplingParams(max_tokens=max_tokens)  # a bad limit should fail now, not on every line

    from jaxinfer_serving.batch.job import run_job
    from jaxinfer_serving.batch.settings import job_settings
    from jaxinfer_serving.service import Service

    service = Service(args.model, args.served_model_name, args.strict_fields)
    names = [*ANSWERING_OPTIONS, *(each.name for each in fields(TextOptions)), *(f.name for f in FIELDS if f.flags)]
    settings = job_settings(args.model, {name: getattr(args, name) for name in names})
    job = partial(run_job, service, args.input, args.output, settings=settings, allow_changes=args.allow_changes)
    on_hosts(args, job, load)


def convert(args: Namespace) -> None:
    """Write a self-contained Orbax checkpoint, or safetensors."""
    from jaxinfer.models import convert

    options = {"revision": args.revision, "quantize": args.quantize, "quantize_skip": args.quantize_skip}
    options |= {"base_model": args.base_model}
    mapping = convert.convert(args.model, args.out, **options, to=args.to, dry_run=args.dry_run, progress=True)
    print("\n".join(mapping) if args.dry_run else f"Wrote {args.out}")


def plan(args: Namespace) -> None:
    """Compile for hardware that you do not have, and say whether the model fits."""
    options = read_options(EngineOptions, args)
    os.environ["JAX_PLATFORMS"] = "cpu"  # the target is only described; leave any real device to others

    import jaxinfer.plan

    logger.info("Planning %s for %s; compiling a large model takes minutes", args.model, args.target)
    found = jaxinfer.plan.plan(args.model, args.target, options)
    print(json.dumps(found.as_dict(), indent=2) if args.json else found)


def bench(args: Namespace) -> None:
    """Time decode, prefill, a batch, a shared prefix and other workloads."""
    from jaxinfer_serving.bench import clients, report

    options = read_options(EngineOptions, args)
    workloads = choose(args.workloads, args.request_rate, args.num_prompts)
    if args.rounds < 1:
        raise ValueError(f"--rounds {args.rounds} must be at least 1")
    if args.url:
        if options != EngineOptions():
            raise ValueError("engine flags cannot change a server that is running; drop them, or drop --url")
        figures = report.measure(clients.OverHttp(args.url, args.model, args.api_key), workloads, args.rounds)
    elif args.api_key:
        raise ValueError("--api-key is for a server; give its --url")
    else:
        with closing(_load(args.model, options, warm=False)) as pipeline:
            client = clients.InProcess(pipeline)
            for workload in workloads:
                client.check(workload)
            pipeline.engine.warm_up(progress=True)
            figures = report.measure(client, workloads, args.rounds)
        report.add_ceilings(figures, pipeline.engine.engine_config)
    print(json.dumps(figures, indent=2) if args.json else report.as_table(figures))


def doctor(args: Namespace) -> None:
    """Check this machine's drivers, devices and kernels, and time them."""
    options = read_options(EngineOptions, args)

    from jaxinfer.doctor.examination import examine
    from jaxinfer.doctor.findings import Problem, as_report

    keep_freed_memory()
    findings = []
    for finding in examine(args.model, options, args.tune):
        findings.append(finding)
        print(finding, file=sys.stderr if args.json else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(as_report(findings), indent=2))
    if any(isinstance(finding, Problem) for finding in findings):
        sys.exit(1)


def _loader(args: Namespace, warm: bool = False) -> Callable[..., Pipeline]:
    """Check the flags now, and return the slow part. Without `warm`, each shape is compiled when first met."""
    settings = read_options(EngineOptions, args), read_options(TextOptions, args), read_sampling(args)
    for name in settings[0].adapters.keys() & {args.model, *getattr(args, "served_model_name", ())}:
        raise ValueError(f"the adapter {name} has a name of the model itself; choose another")
    return partial(_load, args.model, *settings, warm=warm, progress=not _logs_json(args))


def _logs_json(args: Namespace) -> bool:
    return getattr(args, "log_format", None) == "json"


def _load(model: str, *settings: Any, warm: bool, progress: bool = True, **extras: Any) -> Pipeline:
    from jaxinfer.text.pipeline import Pipeline

    extras["progress"] = progress
    pipeline = Pipeline.load(model, *settings, **extras)
    keep_freed_memory()
    revision = f" at {pipeline.commit}" if pipeline.commit else ""
    logger.info("Loaded %s%s, with %s, on %s", model, revision, pipeline.model.parsers, pipeline.engine.summary)
    if warm:
        pipeline.engine.warm_up(progress=progress)
    return pipeline
