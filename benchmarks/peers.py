"""The workloads of `jaxinfer bench` on several running servers, in turns, with each one's ratio to the first.

python -m benchmarks peers MODEL llama.cpp=http://127.0.0.1:8080 jaxinfer=http://127.0.0.1:8000

Every server gets the same prompts, round by round, so that a change in the machine's speed falls on all of them.
"""

import argparse

from jaxinfer_serving.bench.clients import OverHttp
from jaxinfer_serving.bench.report import summarize
from jaxinfer_serving.bench.rounds import Bench, Round
from jaxinfer_serving.bench.workloads import WORKLOADS, Workload, choose


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--request-rate", type=float)
    parser.add_argument("--num-prompts", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    try:
        workloads = choose(args.workloads, args.request_rate, args.num_prompts)
    except ValueError as error:
        parser.error(str(error))
    urls = dict(server.split("=", 1) for server in args.servers)
    benches = {server: Bench(OverHttp(url, args.model)) for server, url in urls.items()}
    for workload in workloads:
        timed: dict[str, list[Round]] = {server: [] for server in benches}
        for _ in range(args.rounds):
            for server, bench in benches.items():
                timed[server].append(bench.run_round(workload))
        compare(workload, timed)


def compare(workload: Workload, timed: dict[str, list[Round]]) -> None:
    baseline = next(iter(timed.values()))
    speed = workload.tokens_per_second
    for server, rounds in timed.items():
        figures = summarize(workload, rounds)
        line = f"{workload.name:8}{server:16}{figures.tokens_per_second:8.1f} tokens/s"
        if rounds is not baseline:
            ratio = figures.tokens_per_second / summarize(workload, baseline).tokens_per_second
            by_round = [speed(own) / speed(other) for own, other in zip(rounds, baseline, strict=True)]
            line += f"{ratio:6.2f}x (a round: {min(by_round):.2f} to {max(by_round):.2f})"
        if workload.request_rate or workload.prompt_tokens:
            line += f"; first token {figures.first_token_ms:.0f} ms (p99 {figures.first_token_p99_ms:.0f})"
            line += f", between tokens {figures.between_tokens_ms:.1f} ms (p99 {figures.between_tokens_p99_ms:.1f})"
        print(line, flush=True)


if __name__ == "__main__":
    main()
