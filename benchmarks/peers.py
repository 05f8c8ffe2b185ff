"""The workloads of `jaxinfer bench` on several running servers, in turns, with each one's ratio to the first.

python benchmarks/peers.py MODEL llama.cpp=http://127.0.0.1:8080 jaxinfer=http://127.0.0.1:8000

Every server gets the same prompts, round by round, so that a change in the machine's speed falls on all of them.
"""

import argparse
from functools import partial
from statistics import median

from jaxinfer_serving.bench.clients import over_http
from jaxinfer_serving.bench.workloads import WORKLOADS, Bench


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    urls = dict(server.split("=", 1) for server in args.servers)
    benches = [Bench(partial(over_http, url, args.model, None)) for url in urls.values()]
    for name in args.workloads:
        rounds = [
            [bench.measure(WORKLOADS[name], 1).tokens_per_second for bench in benches] for _ in range(args.rounds)
        ]
        for place, server in enumerate(urls):
            speed, ratios = median(each[place] for each in rounds), [each[place] / each[0] for each in rounds]
            spread = f"{median(ratios):6.2f}x ({min(ratios):.2f} to {max(ratios):.2f})" if place else ""
            print(f"{name:8}{server:16}{speed:8.1f} tokens/s{spread}", flush=True)


if __name__ == "__main__":
    main()
