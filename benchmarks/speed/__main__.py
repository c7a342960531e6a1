"""Time whole RL steps against TRL and serving against other servers, print the table, and draw the README's chart.

    python -m benchmarks.speed --gsm8k train.jsonl [--workload maths long agent learning images serving] [--chart FILE]

Each run is a process of its own, under a memory guard. The systems take turns, and a figure is the median of the
repeats, with the lowest and the highest. Each setting of TRL runs once, and only the fastest is repeated.
"""

import argparse
import json
import os
import shlex
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any
from xml.sax.saxutils import escape

import torch
from transformers import AutoConfig

from benchmarks.speed import roofline, serving
from benchmarks.speed.guard import guarded
from benchmarks.speed.steps import OURS, TRL_SETTINGS, VISION_MODEL, WORKLOADS, trl_setting
from strop.model.device import compute_dtype

TITLES = {
    "maths": "Maths step",
    "long": "Long-prompt step",
    "agent": "Agent step",
    "learning": "Time to 75% exact",
    "quickstart": "Quickstart step",
    "images": "Image step",
}
PEERS = {
    "maths": ["micro4", "static+micro8", "vllm+micro4"],
    "long": ["micro2", "vllm+micro1", "vllm+micro2"],
    "agent": ["unshared"],
    "learning": ["mixed", "mixed+micro8", "vllm+mixed"],
    "quickstart": ["micro4", "micro8", "vllm+micro4"],
    "images": ["micro4", "micro8", "micro16"],
}
HEADLINE = ["maths", "long", "agent", "learning", "images", "serving"]

LABELS, BARS, ROW = 300, 340, 34
STYLE = (
    "text{font:14px system-ui,sans-serif;fill:#1f2328}.ours{fill:#2a78d6}.peer{stroke:#1f2328}.page{fill:#fff}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}.peer{stroke:#e6edf3}.page{fill:#0d1117}}"
)

Run = dict[str, Any]


def has_roofline(options: argparse.Namespace, workload: str) -> bool:
    """Its formula is for full fine-tuning of a Llama."""
    is_llama = AutoConfig.from_pretrained(options.model).model_type == "llama"
    return workload in ("maths", "long") and is_llama and not options.lora


def measure(options: argparse.Namespace, workload: str, side: str, seed: int, machine: Run) -> Run:
    """Run one side once. The result is printed and appended to the file at once, since the whole takes hours."""
    shared = {key: getattr(options, key) for key in ("model", "dtype", "lora", "steps")} | {"seed": seed}
    shared |= {"model": VISION_MODEL} if workload == "images" else {}
    overrides = options.set if side in OURS else []
    arguments = [workload, side, f"--gsm8k={options.gsm8k}", *(f"--{key}={value}" for key, value in shared.items())]
    python = options.vllm_python if "vllm" in side.split("+") else [sys.executable]
    if python:
        run = machine | guarded(["-m", "benchmarks.speed.steps", *arguments, "--set", *overrides], python=python)
    else:
        run = {"failed": "not run without --vllm-python"}
    line = json.dumps({"workload": workload, "side": side, **run, **shared, "set": overrides})
    print(line, file=sys.stderr, flush=True)
    with options.results.open("a") as file:
        print(line, file=file)
    return run


def run_sides(options: argparse.Namespace, workload: str) -> dict[str, list[Run]]:
    """A shared machine's speed drifts, so the roofline is measured again just before each of strop's runs."""
    peers = PEERS[workload] if options.trl is None or workload == "agent" else options.trl
    runs = defaultdict(list)
    for seed in range(options.repeats):
        machine = (
            guarded(["-m", "benchmarks.speed.roofline", f"--dtype={options.dtype}"])
            if has_roofline(options, workload)
            else {}
        )
        for side in ["strop", *peers]:
            runs[side].append(measure(options, workload, side, seed, machine))
        working = [side for side in peers if "failed" not in runs[side][0]]
        peers = sorted(working, key=lambda side: speed(runs[side][:1]))[-1:]
    return runs


def spread(values: list[float], digits: int) -> str:
    ends = f" ({min(values):.{digits}f}–{max(values):.{digits}f})" if len(values) > 1 else ""
    return f"{median(values):.{digits}f}{ends}"


def speed(runs: list[Run]) -> float:
    return median(run.get("tokens", 1) / run["seconds"] for run in runs)


def share_of_roofline(options: argparse.Namespace, workload: str, run: Run) -> float:
    shape = WORKLOADS[workload]
    replies = shape.groups * shape.group_size
    prompt, reply = (run["positions"] - run["tokens"] + replies) / shape.groups, run["tokens"] / replies
    context = (shape.groups * prompt * prompt / 2 + run["tokens"] * (prompt + reply / 2)) / run["positions"]
    work = {"positions": run["positions"], "sampled": run["tokens"], "context": context, "passes": shape.max_tokens}
    return roofline.least_seconds(run, options.model, options.dtype, **work) / run["seconds"]


def compare(options: argparse.Namespace, workload: str) -> dict[str, float]:
    """Print the workload's rows, and return its bar of the chart: the lead over the fastest peer."""
    sides, ratios = run_sides(options, workload), []
    for side, runs in sides.items():
        name = {"strop": "strop", "unshared": "strop, not sharing"}.get(side, f"TRL, {side}")
        if failed := [run["failed"] for run in runs if "failed" in run]:
            print(f"| {TITLES[workload]} | {name} | {failed[0]} | | | |", flush=True)
            if side == "strop":
                return {}
            continue
        note = ""
        if side != "strop":
            ratios.append(speed(sides["strop"]) / speed(runs))
            note = f"strop is {ratios[-1]:.1f}× as fast"
        elif has_roofline(options, workload):
            share = spread([100 * share_of_roofline(options, workload, run) for run in runs], 0)
            flops, bandwidth = (spread([run[key] / 1e9 for run in runs], 0) for key in ("flops", "bytes"))
            note = f"{share}% of the roofline at {flops} GFLOP/s and {bandwidth} GB/s"
        rate = spread([run["tokens"] / run["seconds"] for run in runs], 0) if "tokens" in runs[0] else ""
        seconds, peak = spread([run["seconds"] for run in runs], 1), median(run["peak_gib"] for run in runs)
        print(f"| {TITLES[workload]} | {name} | {seconds} | {rate} | {peak:.1f} | {note} |", flush=True)
    peer = "not sharing prefixes" if workload == "agent" else "TRL"
    return {f"{TITLES[workload]}, against {peer}": min(ratios)} if ratios else {}


def draw_chart(ratios: dict[str, float], path: Path) -> None:
    """Write an SVG bar chart of how many times as fast strop is as its peer, on each workload."""
    scale, height = BARS / max(1, *ratios.values()), ROW * len(ratios) + 40
    parts = [f"<style>{STYLE}</style>", '<rect class="page" width="100%" height="100%"/>']
    for index, (label, ratio) in enumerate(ratios.items()):
        top = 10 + ROW * index
        parts += [
            f'<text x="{LABELS - 10}" y="{top + 16}" text-anchor="end">{escape(label)}</text>',
            f'<rect class="ours" x="{LABELS}" y="{top}" width="{ratio * scale:.0f}" height="22" rx="3"/>',
            f'<text x="{LABELS + max(ratio, 1) * scale + 8:.0f}" y="{top + 16}">{ratio:.1f}×</text>',
        ]
    level = round(LABELS + scale)
    parts += [
        f'<line class="peer" x1="{level}" x2="{level}" y1="4" y2="{height - 28}" stroke-dasharray="3 3"/>',
        f'<text x="{level}" y="{height - 10}" text-anchor="middle">as fast as the peer</text>',
    ]
    size = f'width="{LABELS + BARS + 60}" height="{height}"'
    path.write_text("\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gsm8k", type=Path, required=True, help="GSM8K's train.jsonl")
    parser.add_argument("--workload", nargs="+", choices=[*WORKLOADS, "serving"], default=HEADLINE)
    parser.add_argument("--trl", nargs="*", type=trl_setting, help=f'each joins with "+": {", ".join(TRL_SETTINGS)}')
    parser.add_argument("--vllm-python", type=shlex.split, help="the command of a Python with vLLM, TRL and strop")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides of strop's settings")
    parser.add_argument("--results", type=Path, default=Path("runs/speed.jsonl"), help="each run adds a line to it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    native = str(compute_dtype(torch.device("cpu"), "auto")).removeprefix("torch.")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default=native)
    parser.add_argument("--lora", type=int, default=0, help="the rank of an adapter, for both sides")
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up, unless it is the only one")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", type=Path, help="such as docs/images/speed.svg")
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    os.environ["OMP_NUM_THREADS"] = str(options.threads)

    print("| Workload | Side | Seconds | Sampled tokens a second | Peak GiB | |\n|---|---|---|---|---|---|")
    bars = {}
    for workload in (each for each in options.workload if each != "serving"):
        bars |= compare(options, workload)
    if "serving" in options.workload:
        bars |= serving.compare(options.model, options.dtype, options.threads, options.repeats)
    if options.chart:
        draw_chart(bars, options.chart)


if __name__ == "__main__":
    main()
