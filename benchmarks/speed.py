"""Time strop beside its peers, print the table, and draw the README's chart.

    python -m benchmarks.speed --gsm8k train.jsonl [--workload maths long agent learning serving] [--chart FILE]

Each run is a process of its own, under a memory guard. The sides take turns, and a figure is the median of the
repeats, with the lowest and the highest.
"""

import argparse
import json
import os
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import chart, limit
from benchmarks.guard import guarded
from benchmarks.steps import TRL_SETTINGS, WORKLOADS
from strop.model.device import compute_dtype

TITLES = {"maths": "Maths step", "long": "Long-prompt step", "agent": "Agent step", "learning": "Time to 75% exact"}
PEERS = {"maths": ["micro4"], "long": ["micro2"], "agent": ["unshared"], "learning": ["mixed"]}
LIMITED = ("maths", "long")

Run = dict[str, Any]


def run_sides(options: argparse.Namespace, workload: str) -> dict[str, list[Run]]:
    """A shared machine's speed drifts, so each of strop's runs carries the limit as measured just before it."""
    peers = PEERS[workload] if options.trl is None or workload == "agent" else options.trl
    shared = [f"--{key}={getattr(options, key)}" for key in ("model", "dtype", "gsm8k")]
    runs = defaultdict(list)
    for seed in range(options.repeats):
        machine = guarded(["-m", "benchmarks.limit", f"--dtype={options.dtype}"]) if workload in LIMITED else {}
        for side in ["strop", *peers]:
            run = machine | guarded(["-m", "benchmarks.steps", workload, side, *shared, f"--seed={seed}"])
            print(workload, side, json.dumps(run), file=sys.stderr, flush=True)
            runs[side].append(run)
    return runs


def spread(values: list[float], digits: int) -> str:
    ends = f" ({min(values):.{digits}f}–{max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):.{digits}f}{ends}"


def speed(runs: list[Run]) -> float:
    return median(run.get("tokens", 1) / run["seconds"] for run in runs)


def share_of_limit(options: argparse.Namespace, workload: str, run: Run) -> float:
    shape = WORKLOADS[workload]
    replies = shape.groups * shape.group_size
    prompt, reply = (run["rows"] - run["tokens"] + replies) / shape.groups, run["tokens"] / replies
    context = (shape.groups * prompt * prompt / 2 + run["tokens"] * (prompt + reply / 2)) / run["rows"]
    work = {"rows": run["rows"], "sampled": run["tokens"], "context": context, "passes": shape.max_tokens}
    return limit.least_seconds(run, options.model, options.dtype, **work) / run["seconds"]


def compare(options: argparse.Namespace, workload: str) -> dict[str, float]:
    """Print the workload's rows, and return its bar of the chart: the lead over the fastest peer."""
    sides, ratios = run_sides(options, workload), []
    for side, runs in sides.items():
        name = f"TRL, {side}" if side in TRL_SETTINGS else {"unshared": "strop, not sharing"}.get(side, side)
        if failed := [run["failed"] for run in runs if "failed" in run]:
            print(f"| {TITLES[workload]} | {name} | {failed[0]} | | | |", flush=True)
            if side == "strop":
                return {}
            continue
        note = ""
        if side != "strop":
            ratios.append(speed(sides["strop"]) / speed(runs))
            note = f"strop is {ratios[-1]:.1f}× as fast"
        elif workload in LIMITED:
            share = spread([100 * share_of_limit(options, workload, run) for run in runs], 0)
            flops, bandwidth = (spread([run[key] / 1e9 for run in runs], 0) for key in ("flops", "bytes"))
            note = f"{share}% of the limit at {flops} GFLOP/s and {bandwidth} GB/s"
        rate = spread([run["tokens"] / run["seconds"] for run in runs], 0) if "tokens" in runs[0] else ""
        seconds, peak = spread([run["seconds"] for run in runs], 1), median(run["peak_gib"] for run in runs)
        print(f"| {TITLES[workload]} | {name} | {seconds} | {rate} | {peak:.1f} | {note} |", flush=True)
    peer = "not sharing prefixes" if workload == "agent" else "TRL"
    return {f"{TITLES[workload]}, against {peer}": min(ratios)} if ratios else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--workload", nargs="+", choices=[*WORKLOADS, "serving"], default=[*WORKLOADS, "serving"])
    parser.add_argument("--trl", nargs="*", choices=TRL_SETTINGS, help="by default the fastest that was found")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    native = str(compute_dtype(torch.device("cpu"), "auto")).removeprefix("torch.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default=native)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="such as docs/images/speed.svg")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = str(options.threads)

    print("| Workload | Side | Seconds | Sampled tokens a second | Peak GiB | |\n|---|---|---|---|---|---|")
    bars = {}
    for workload in (each for each in options.workload if each != "serving"):
        bars |= compare(options, workload)
    if "serving" in options.workload:
        from benchmarks import serving

        bars |= serving.compare(options.model, options.dtype, options.threads, options.repeats)
    if options.chart:
        chart.draw(bars, options.chart)


if __name__ == "__main__":
    main()
