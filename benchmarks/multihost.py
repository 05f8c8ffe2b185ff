"""Granite on several processes with two CPU devices each: what does each hold and fetch, and are its tokens right?

python -m benchmarks multihost load     # 2 and 4 processes read the weights, from disk and from a hub on loopback
python -m benchmarks multihost serve    # in float32, so it needs 13 GB of memory
"""

import argparse
import math
import mmap
import os
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

from jaxinfer_convert import locate, resolve

from benchmarks.support.memory import peak_bytes, reset_peak
from tests.convert.mock_hub import mock_hub
from tests.parallel.cluster import cluster
from tests.reference import real
from tests.serving.servers import COMPLETIONS

FLAGS = ["--dtype", "float32", "--max-num-seqs", 8, "--max-step-tokens", 32, "--kv-cache-tokens", 1024, "--port", 0]
MESHES = {
    "one": (1, ["--ep", 2]),
    "ep": (2, ["--ep", 2, "--tp", 2]),
    "dp": (2, ["--dp", 2, "--ep", 2]),
    "dp-attention": (2, ["--dp", 2, "--ep", 2, "--dp-attention"]),
}
SOURCES = ["disk", "hub"]
DEVICES = 2  # in each process


def serve(meshes: list[str]) -> None:
    cases, texts = real.cases(real.GRANITE)[:3], []
    body = {"prompt": [case.prompt for case in cases], "max_tokens": len(cases[0].continuation)}
    for count, mesh in map(MESHES.get, meshes):
        with tempfile.TemporaryDirectory() as scratch:
            arguments = ["serve", resolve(real.GRANITE), "--file-storage-path", f"{scratch}/files", *FLAGS, *mesh]
            with cluster(Path(scratch), *arguments, hosts=count, devices=DEVICES) as hosts:
                client = hosts.client()
                peaks = ", ".join(f"{peak_bytes(process.pid) / 1e9:.2f}" for process in hosts.processes)
                reply = client.post(COMPLETIONS, **body, temperature=0, ignore_eos=True)
                texts = texts or [client.post("/detokenize", tokens=case.continuation)["content"] for case in cases]
        same = [choice["text"] for choice in reply["choices"]] == texts
        print(f"{count} host(s), {' '.join(map(str, mesh))}: peak {peaks} GB; {'same' if same else 'OTHER'} tokens")


def load_share(model: str, environment: dict[str, str], coordinator: str, count: int, index: int) -> tuple[int, int]:
    """In a process of its own: the bytes of weights that it holds, and its peak above where it stood before."""
    os.environ |= environment | {"HF_TOKEN": f"host-{index}"}
    import jax
    import numpy as np

    from jaxinfer.engine.config import EngineConfig
    from jaxinfer.engine.options import EngineOptions
    from jaxinfer.engine.params import load_params
    from jaxinfer.engine.programs import Programs
    from jaxinfer.models import open_weights, read_config

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.distributed.initialize(
        coordinator, count, index, cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )
    devices, files = jax.devices(), replace(locate(model), in_place=True)
    reset_peak()
    baseline = peak_bytes()

    config, options = read_config(files), EngineOptions(dtype="bfloat16", ep=len(devices), kv_cache_tokens=1024)
    programs = Programs(EngineConfig.resolve(config, open_weights(files, config), options, devices, None))
    params = load_params(programs.lazy_params, programs.mesh)
    peak = peak_bytes() - baseline

    shards = [shard for array in jax.tree.leaves(params) for shard in array.addressable_shards]
    by_address = {shard.data.unsafe_buffer_pointer(): np.asarray(shard.data).nbytes for shard in shards}
    jax.distributed.shutdown()
    return sum(by_address.values()), peak


def load(sources: list[str]) -> None:
    from jaxinfer_convert.checkpoint import open_checkpoint

    folder = resolve(real.GRANITE)
    largest = max(each.dtype.itemsize * math.prod(each.shape) for each in open_checkpoint(folder).values())
    with mock_hub() as hub, tempfile.TemporaryDirectory() as scratch, (folder / "model.safetensors").open() as file:
        weights = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        hub.publish(
            "local/granite", {"config.json": (folder / "config.json").read_bytes(), "model.safetensors": weights}
        )
        print(f"The checkpoint has {len(weights) / 1e6:.0f} MB, and its largest tensor {largest / 1e6:.0f} MB.")
        for count, source in product((2, 4), sources):
            model = str(folder) if source == "disk" else "local/granite"
            with socket.create_server(("127.0.0.1", 0)) as free:
                coordinator = f"127.0.0.1:{free.getsockname()[1]}"
            hub.ranges.clear()
            host = partial(load_share, model, hub.environment(Path(scratch)), coordinator, count)
            with ProcessPoolExecutor(count, get_context("spawn")) as processes:
                figures = list(processes.map(host, range(count)))
            for index, (share, peak) in enumerate(figures):
                sizes = [end - start for token, _, start, end in hub.ranges if token == f"Bearer host-{index}"]
                fetched = f", fetched {sum(sizes) / 1e6:.0f} MB in {len(sizes)} requests" if sizes else ""
                memory = f"share {share / 1e6:.0f} MB, peak {(peak - share) / 1e6:+.0f} MB"
                print(f"Process {index} of {count}, from {source}: {memory}{fetched}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["load", "serve"], help="Default: both.")
    parser.add_argument("--meshes", nargs="+", choices=MESHES, default=list(MESHES), help="To serve on.")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES, help="To load from.")
    args = parser.parse_args()
    if args.part != "serve":
        load(args.sources)
    if args.part != "load":
        serve(args.meshes)


if __name__ == "__main__":
    main()
