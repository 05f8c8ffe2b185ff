"""Time and peak memory of converting a model, and of reading every device's slices from either format.

python -m benchmarks checkpoints MODEL [--ep 2] [--tp 2] [--quantize int8]
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from jaxinfer_convert import resolve


def convert(folder: Path, out: Path, quantize: str | None) -> None:
    from jaxinfer.models.convert import convert

    convert(folder, out, quantize=quantize)


def read(folder: Path, ep: int, tp: int) -> None:
    """Each slice is dropped once read, as if it had gone to an accelerator."""
    import jax
    from flax import nnx

    from jaxinfer.kernels import Kernels
    from jaxinfer.models import Decoder, open_weights, read_config
    from jaxinfer.parallel.mesh import make_mesh

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", ep * tp)
    config, mesh = read_config(folder), make_mesh(jax.devices(), ep=ep, tp=tp)
    model = Decoder(
        config, open_weights(folder, config), mesh, Kernels.select("auto", jax.devices()[0], jax.numpy.bfloat16)
    )
    for lazy in jax.tree.leaves(nnx.state(model)):
        for index in jax.NamedSharding(mesh, lazy.spec).devices_indices_map(lazy.shape).values():
            lazy.read(index)


def measure(function, *args) -> str:
    start = time.perf_counter()
    function(*args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - start:5.1f} s with imports, peak {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ep", type=int, default=1)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--quantize", help="Convert to int8 or int4.")
    args = parser.parse_args()
    folder = resolve(args.model, progress=True)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "converted"
        for name, *job in [
            ("convert", convert, folder, out, args.quantize),
            ("read the original", read, folder, args.ep, args.tp),
            ("read the converted", read, out, args.ep, args.tp),
        ]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:  # a peak of its own
                print(f"{name:20}{fresh.submit(measure, *job).result()}")


if __name__ == "__main__":
    main()
