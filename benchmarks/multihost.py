"""Granite on two processes with two CPU devices each: are its tokens transformers', and what does each host hold?

python -m benchmarks multihost      # in float32, so it needs 13 GB of memory
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.support.memory import peak_bytes
from tests.parallel.cluster import cluster
from tests.reference import real
from tests.serving.servers import COMPLETIONS

FLAGS = ["--dtype", "float32", "--max-num-seqs", 8, "--max-step-tokens", 32, "--kv-cache-tokens", 1024, "--port", 0]
MESHES = [(1, ["--ep", 2]), (2, ["--ep", 2, "--tp", 2]), (2, ["--dp", 2, "--ep", 2])]


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    cases, texts = real.cases(real.GRANITE)[:3], []
    body = {"prompt": [case.prompt for case in cases], "max_tokens": len(cases[0].continuation)}
    for count, mesh in MESHES:
        with tempfile.TemporaryDirectory() as scratch:
            arguments = ["serve", real.GRANITE, "--file-storage-path", f"{scratch}/files", *FLAGS, *mesh]
            with cluster(Path(scratch), *arguments, hosts=count) as hosts:
                client = hosts.client()
                peaks = ", ".join(f"{peak_bytes(process.pid) / 1e9:.2f}" for process in hosts.processes)
                reply = client.post(COMPLETIONS, **body, temperature=0, ignore_eos=True)
                texts = texts or [client.post("/detokenize", tokens=case.continuation)["content"] for case in cases]
        same = [choice["text"] for choice in reply["choices"]] == texts
        print(f"{count} host(s), {' '.join(map(str, mesh))}: peak {peaks} GB; {'same' if same else 'OTHER'} tokens")


if __name__ == "__main__":
    main()
