"""How long it takes to compile every shape of a model's warm-up, for hardware that may be absent.

python -m benchmarks compile_time h100 [--model llama-3.1-8b]    # needs the cuda extra, but no such device
python -m benchmarks compile_time h100 --side-by-side            # in threads, as a start does
python -m benchmarks compile_time v6e-1                          # without libtpu, lowers and counts operations

With no device, XLA's GPU compiler cannot time candidate matmul kernels, which a real start also does.
"""

import argparse
import re
import tempfile
import time
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import jax

from benchmarks.support.shapes import SHAPES, write_config
from jaxinfer.engine import warmup
from jaxinfer.engine.compiled import Shape
from jaxinfer.engine.options import EngineOptions
from jaxinfer.engine.programs import Programs
from jaxinfer.models import read_config
from jaxinfer.plan import planner, targets
from tests.plan import absent_tpus


def operations(module: str) -> int:
    """In a lowered module, counting a function once for each call of it, since the compiler inlines them."""
    bodies = dict(re.findall(r"func\.func \w+ @([\w.\"<>]+)(.*?)(?=func\.func|\Z)", module, re.S))

    def count(name: str) -> int:
        own = len(re.findall(r'= "?(?:stablehlo|chlo)\.(?!constant)', bodies[name]))
        callees = Counter(re.findall(r"\bcall @([\w.\"<>]+)", bodies[name]))
        return own + sum(times * count(callee) for callee, times in callees.items())

    return count("main")


def cpu_seconds(shape: Shape) -> float:
    start = time.process_time()
    shape.compile()
    return time.process_time() - start


def report(costs: dict[str, float], unit: str) -> None:
    """One line for each program, over all its sizes."""
    totals: Counter[str] = Counter()
    sizes = Counter(name.partition(",")[0] for name in costs)
    for name, cost in costs.items():
        totals[name.partition(",")[0]] += cost
    for name, total in totals.items():
        print(f"{name:32}{sizes[name]:3} x{total / sizes[name]:9.1f}")
    sampler = sum(cost for name, cost in costs.items() if name.startswith(("sampler", "logprobs")))
    print(f"{len(costs)} programs: {totals.total():.0f} {unit}, of which the sampler {sampler:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("--model", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--side-by-side", action="store_true")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    with tempfile.TemporaryDirectory() as folder:
        config = read_config(write_config(Path(folder), args.model))
    target = targets.parse(args.target)
    print(f"{args.model} for {target.name}, JAX {jax.__version__}")

    if isinstance(target.chip, targets.Tpu) and not find_spec("libtpu"):
        print("The TPU compiler, libtpu, is not installed. These are sizes of lowered programs, not times.")
        programs = Programs(absent_tpus.resolve_config(config, target.name, EngineOptions()))
        with jax.sharding.use_abstract_mesh(programs.mesh):
            sizes = {}
            for shape in programs.shapes():
                sizes[shape.name] = operations(absent_tpus.lower(programs.mesh, shape.function, *shape.args))
        return report(sizes, "operations")

    programs = Programs(planner.resolve_config(config, target, EngineOptions()))
    start, cpu = time.perf_counter(), time.process_time()
    if args.side_by_side:
        warmup.Compilation.of(programs).start().wait(progress=True)
    else:
        with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
            report({shape.name: cpu_seconds(shape) for shape in programs.shapes()}, "s of CPU")
    print(f"In all: {time.perf_counter() - start:.1f} s, and {time.process_time() - cpu:.1f} s of CPU")


if __name__ == "__main__":
    main()
