"""Check numbers, tune, and race transformers on one GPU, from a checkout, with no install and no network.

    python -m benchmarks gpu --out FOLDER              # every stage that has not yet finished
    python -m benchmarks gpu --out FOLDER llama.ours   # these stages, again
    python -m benchmarks gpu --rehearse                # toy sizes on a CPU, which measure nothing

Weights are seeded and random. The command ends within --seconds; run it again to go on. FOLDER gets results.jsonl,
line by line, a log, and the tuned tile table, which belongs in jaxinfer/kernels/tuned/.
"""

import argparse
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

from benchmarks.gpu.workspace import MODELS, ROOT, Workspace

# Each stage is a process, so that a crash loses only that stage, and JAX and PyTorch each get the whole card.
STAGES = (
    *(f"{model}.{stage}" for model in MODELS for stage in ("reference", "numbers", "ours", "transformers")),
    "all.formats",
)
MODULES = {"reference": "peer", "transformers": "peer", "numbers": "ours", "ours": "ours", "formats": "ours"}
LEAST_SECONDS = 10  # worth starting a stage for
STAGE_SHARE = 0.4  # of the time, so that one that hangs leaves some for the others. A stage that is named has no limit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"Any of {', '.join(STAGES)}.")
    parser.add_argument("--out", type=Path, help="Where to copy the results as they come.")
    parser.add_argument("--seconds", type=float, default=570, help="The time allowed. Default: 570.")
    parser.add_argument("--tune-seconds", type=float, default=40, help="For each model's search. Default: 40.")
    parser.add_argument("--rehearse", action="store_true", help="Toy sizes on a CPU, under the interpreter.")
    parser.add_argument("--work", type=Path, help="Keeps results and caches between runs. Default: build/gpu.")
    parser.add_argument("--resume", type=Path, metavar="FOLDER", help="An earlier --out, to go on on a fresh machine.")
    args = parser.parse_args()
    if unknown := set(args.stages) - set(STAGES):
        parser.error(f"no stage is called {min(unknown)}; use {', '.join(STAGES)}")
    if not args.rehearse and not shutil.which("nvidia-smi"):
        sys.exit("there is no NVIDIA GPU here; --rehearse tries the command on a CPU")

    folder = args.work or ROOT / "build" / ("gpu-rehearsal" if args.rehearse else "gpu")
    workspace = Workspace(folder.resolve(), args.rehearse, args.tune_seconds)
    if args.resume:
        if not (args.resume / "results.jsonl").is_file():
            parser.error(f"--resume {args.resume} has no results.jsonl")
        workspace.restore(args.resume)
    most_seconds = args.seconds * (1 if args.stages else STAGE_SHARE)
    deadline = time.monotonic() + args.seconds
    for stage in args.stages or [stage for stage in STAGES if not workspace.finished(stage)]:
        if (seconds := deadline - time.monotonic()) > LEAST_SECONDS:
            run_stage(stage, workspace, min(seconds, most_seconds), args.out)

    print(f"\n{summary(workspace)}")
    if unfinished := [stage for stage in args.stages or STAGES if not workspace.finished(stage)]:
        sys.exit(f"Failed, or out of time: {', '.join(unfinished)}. Run the command again to go on.")


def run_stage(stage: str, workspace: Workspace, seconds: float, out: Path | None) -> None:
    module = f"benchmarks.gpu.{MODULES[stage.partition('.')[2]]}"
    start = time.monotonic()
    workspace.record(stage, "started")
    print(f"\n== {stage}", flush=True)
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", module, stage],
        cwd=ROOT,
        env=os.environ | workspace.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    echo = threading.Thread(target=_echo, args=(process, workspace, out), daemon=True)
    echo.start()
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        status = None
    finally:
        process.kill()
    echo.join(2)  # a compiler's worker may still hold the pipe
    workspace.record(stage, "ended", status=status, seconds=round(time.monotonic() - start))
    workspace.copy_to(out)


def summary(workspace: Workspace) -> str:
    lines = ["REHEARSAL: toy sizes on a CPU. These figures measure nothing."] if workspace.rehearsal else []
    for model in MODELS:
        theirs = workspace.latest(f"{model}.transformers", "StepSpeed")
        for ours in workspace.latest(f"{model}.ours", "StepSpeed"):
            workload, tokens, speed = ours["workload"], ours["tokens"], ours["tokens_per_second"]
            ceiling = "bandwidth" if workload == "decode" else "matmul_rate"
            share = f"{ours['speed'][f'share_of_{ceiling}']:4.0%} of {ceiling.replace('_', ' ')}"
            line = f"{model:<6}{workload:<8}{tokens:5}{speed:11,.1f} tokens/s  {share:<20}"
            alike = [each for each in theirs if (each["workload"], each["tokens"]) == (workload, tokens)]
            if best := max(alike, key=lambda each: each["tokens_per_second"], default=None):
                line += f"{speed / best['tokens_per_second']:6.2f}× transformers ({best['mode']})"
            lines.append(line)
    return "\n".join(lines)


def _echo(process: subprocess.Popen[str], workspace: Workspace, out: Path | None) -> None:
    for line in process.stdout or ():
        print(line, end="", flush=True)
        with workspace.log.open("a") as log:
            log.write(line)
        workspace.copy_to(out)


if __name__ == "__main__":
    main()
