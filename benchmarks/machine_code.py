"""Print what a model's forward step compiles to on an NVIDIA card, which need not be present.

    python -m benchmarks machine_code qwen3-30b-a3b --target h100 --tokens 1 64 2048 [--quantize int4] [--launches]

Needs `jax[cuda13]` and `nvidia-cuda-nvdisasm`. These are readings of machine code, not timings. XLA cannot tune its own
matmuls without a device, so only the Pallas kernels are listed.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
from jaxinfer_convert.quantized.lazy import BITS
from rich.console import Console
from rich.table import Table

from benchmarks.support.sass import Launch, Program
from benchmarks.support.shapes import SHAPES, write_config
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import Programs
from jaxinfer.errors import InvalidOption
from jaxinfer.layers.config import ModelConfig
from jaxinfer.models import read_config
from jaxinfer.plan import planner, targets
from jaxinfer.weight_options import QUANTIZATIONS

STREAMING_KERNELS = (
    "paged_attention",
    "dense_matmul",
    "grouped_matmul",
    "packed_matmul",
)  # they loop over keys or weights
KERNELS = (*STREAMING_KERNELS, "merge_attention", "route", "sort_assignments")


def two_layers(model: str) -> ModelConfig:
    """Of a name in `SHAPES` or a folder with a config.json. If the model has experts, both layers do."""
    with tempfile.TemporaryDirectory() as folder:
        config = read_config(write_config(Path(folder), model) if model in SHAPES else Path(model))
    experts = config.experts and replace(config.experts, dense_layers=frozenset())
    return replace(config, layers=2, experts=experts)


def compile_forward(config: ModelConfig, target: str, tokens: int, quantize: str | None = None) -> Program:
    options = EngineOptions(quantize=quantize, kv_cache_tokens=2**17, max_model_len=2**13)
    programs = Programs(planner.resolve_config(config, targets.parse(target), options))
    if tokens not in programs.sizes.token_buckets:
        raise InvalidOption(f"no step has {tokens} tokens; use one of {programs.sizes.token_buckets}")
    with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
        return Program.compile(programs.forward.lower(*programs.abstract_inputs(tokens)))


def one_layer(program: Program) -> tuple[Launch, ...]:
    """The launches from the first layer's attention up to the second's."""
    first, second = (at for at, launch in enumerate(program.launches) if launch.name.startswith("paged_attention"))
    return program.launches[first:second]


def instructions_a_byte(launch: Launch, bits: int) -> float:
    """The whole loop of a matmul by one token, for each byte of weights that have this many bits.

    With one token each weight meets one `HMMA`, which takes 16 by 16 of them for a warp, so 8 a thread.
    """
    code = launch.code
    weight_bytes = code.count("HMMA") * bits
    assert weight_bytes <= sum(each.copied_bytes for each in code.loop), "warps multiply by the same weights"
    return len(code.loop) / weight_bytes


def tabulate(program: Program, card: targets.Gpu, title: str, code_bits: int | None) -> Table:
    headings = "blocks", "warps", "shared KiB", "registers", "spilled", "resident", "loop", "MMA", "KiB in flight"
    table = Table("kernel", *headings, "a byte", title=title, box=None)
    for launch in one_layer(program):
        if launch.name.startswith(KERNELS):
            code = launch.code
            figures = (
                launch.blocks,
                launch.threads // 32,
                round(launch.shared_bytes / 1024),
                code.registers,
                code.spilled_bytes,
                launch.resident_blocks(card.shared_memory),
                len(code.loop),
                code.tensor_core_instructions,
                code.bytes_in_flight * launch.threads // 1024,
            )
            unpacks = code_bits and launch.name.startswith("packed_matmul") and code.count("HMMA")
            a_byte = f"{instructions_a_byte(launch, code_bits):.1f}" if unpacks else ""
            table.add_row(launch.name, *map(str, figures), a_byte)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a folder with a config.json, or one of {', '.join(SHAPES)}")
    cards = {chip.name: chip for chip in targets.CHIPS if isinstance(chip, targets.Gpu)}
    parser.add_argument("--target", choices=cards, default="h100")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1], help="in a step")
    parser.add_argument("--quantize", choices=QUANTIZATIONS)
    parser.add_argument("--launches", action="store_true", help="name all of a layer's launches, XLA's too")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # leave any card that is present alone

    config, console = two_layers(args.model), Console(width=120)
    code_bits = BITS.get(args.quantize)
    for tokens in args.tokens:
        try:
            program = compile_forward(config, args.target, tokens, args.quantize)
        except InvalidOption as error:
            parser.error(str(error))
        layer = one_layer(program)
        title = f"A step of {tokens}: {len(layer)} launches a layer, {program.host_waits} waits for the host"
        console.print(tabulate(program, cards[args.target], title, code_bits if tokens == 1 else None))
        if args.launches:
            console.print(", ".join(launch.name for launch in layer), highlight=False)


if __name__ == "__main__":
    main()
