"""How long `jaxinfer serve` takes to be ready, with an empty compilation cache and a warm one, and its peak memory.

python -m benchmarks startup [MODEL [FLAG ...]]
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

from jaxinfer_convert import resolve

from benchmarks.support.memory import peak_bytes
from tests.reference.real import GRANITE
from tests.serving.servers import command, serving_process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="Passed to `jaxinfer serve`.")
    args = parser.parse_args()
    model, flags = args.model, args.flags
    resolve(model, progress=True)
    start = time.perf_counter()
    subprocess.run(command("--help"), stdout=subprocess.DEVNULL, check=True)
    print(f"jaxinfer --help: {time.perf_counter() - start:.2f} s")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{scratch}/cache"
        for cache in ("empty", "warm"):
            start = time.perf_counter()
            with serving_process(model, Path(scratch) / cache, *flags, patience=3600) as client:
                ready = time.perf_counter() - start
                load = command("bench", model, "--url", client.url, "--rounds", 1, "--workloads", "prefill", "batch")
                subprocess.run(load, capture_output=True, check=True)
                peak = peak_bytes(client.process.pid) / 1e9
                print(f"With the cache {cache}: ready in {ready:.1f} s; peak memory {peak:.2f} GB after a batch")


if __name__ == "__main__":
    main()
