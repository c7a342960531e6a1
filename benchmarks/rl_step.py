"""Time whole RL steps of strop beside TRL's GRPOTrainer.

    python benchmarks/rl_step.py [--workload json maths long] [--gsm8k train.jsonl] [--trl SETTING ...]

Both sides get the same model, prompts in the same order, group size, token limit and threads. The reward is a
random number, so it differs within every group and neither side can skip one. The first step is not timed.
"""

import argparse
import itertools
import json
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guard import guarded

GROUP_SIZE = 8
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Workload:
    groups: int
    max_tokens: int


WORKLOADS = {"json": Workload(4, 48), "maths": Workload(4, 128), "long": Workload(2, 64)}

# Every setting turns off gradient checkpointing and the reference model, and uses the precision that strop picks.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    **{f"micro{size}": {"per_device_train_batch_size": size} for size in (1, 2, 4, 8, 16, 32)},
    "static-cache": {"per_device_train_batch_size": 8, "cache_implementation": "static"},
    "continuous": {
        "per_device_train_batch_size": 8,
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1},
    },
}


def prompts(options: argparse.Namespace, workload: str) -> list[str]:
    count = WORKLOADS[workload].groups * (options.steps + 1)
    if workload == "json":
        from strop.envs.json_extract import load

        return [str(task.prompt) for task in load().tasks[:count]]
    rows = [json.loads(line) for line in options.gsm8k.read_text().splitlines()]
    if workload == "maths":
        return [row["question"] for row in rows[:count]]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = ["\n\n".join(row["question"] for row in rows[40 * index :][:40]) for index in range(count)]
    return [str(tokenizer.decode(tokenizer.encode(text)[:994])) for text in texts]  # the template adds 30 tokens


def time_strop(options: argparse.Namespace, workload: str, folder: str) -> list[tuple[int, float]]:
    """The sampled tokens and the seconds of each step."""
    import strop
    from strop.orchestrator.schedule import epoch_order

    texts, shape, rng = prompts(options, workload), WORKLOADS[workload], random.Random(0)
    placed = dict(zip(epoch_order(0, "benchmark", 0, len(texts)), texts, strict=True))  # undoes the shuffle
    tasks = [strop.Task(placed[index]) for index in range(len(texts))]
    result = strop.rl(
        {
            "model": options.model,
            "device": "cpu",
            "output_dir": folder,
            "steps": options.steps + 1,
            "env": [strop.Env(tasks, rewards=[lambda trace: rng.random()], name="benchmark")],
            "rollout": {"groups_per_step": shape.groups, "group_size": GROUP_SIZE, "max_tokens": shape.max_tokens},
            "optimizer": {"lr": LEARNING_RATE},
            "eval": {"every": 0},
            "checkpoint": {"every": 0},
        }
    )
    return [(int(row["tokens/sampled"]), row["time/step"]) for row in result.metrics if row["step"] > 0]


def time_trl(options: argparse.Namespace, workload: str, folder: str) -> list[tuple[int, float]]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from strop.model.device import compute_dtype

    shape, setting, rng = WORKLOADS[workload], TRL_SETTINGS[options.side], random.Random(0)
    tokens: list[int] = []
    ends = [time.perf_counter()]

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [rng.random() for _ in completion_ids]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    dtype = compute_dtype(torch.device("cpu"), "auto")
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=dtype == torch.bfloat16,
        model_init_kwargs={"dtype": dtype},
        gradient_checkpointing=False,
        gradient_accumulation_steps=shape.groups * GROUP_SIZE // setting["per_device_train_batch_size"],
        num_generations=GROUP_SIZE,
        max_completion_length=shape.max_tokens,
        max_steps=options.steps + 1,
        learning_rate=LEARNING_RATE,
        beta=0.0,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        **setting,
    )
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in prompts(options, workload)]
    GRPOTrainer(options.model, reward, args=config, train_dataset=Dataset.from_list(rows), callbacks=[Clock()]).train()
    return list(zip(tokens, (end - start for start, end in itertools.pairwise(ends)), strict=True))


def run_side(options: argparse.Namespace) -> None:
    import torch

    from strop.model.device import keep_freed_memory

    keep_freed_memory()  # strop sets this for itself, and TRL gains from it too
    torch.set_num_threads(options.threads)
    with tempfile.TemporaryDirectory() as folder:
        steps = (time_strop if options.side == "strop" else time_trl)(options, options.workload[0], folder)[1:]
    print(json.dumps({"tokens": sum(tokens for tokens, _ in steps), "seconds": sum(seconds for _, seconds in steps)}))


def compare(options: argparse.Namespace) -> None:
    print("| Workload | Side | Seconds a step | Sampled tokens a second | Peak GiB | strop is faster by |")
    print("|---|---|---|---|---|---|")
    for workload in options.workload:
        ours = None
        for side in ["strop", *options.trl]:
            shared = [f"--{key}={getattr(options, key)}" for key in ("model", "steps", "threads", "gsm8k")]
            result = guarded([__file__, *shared, f"--side={side}", f"--workload={workload}"])
            name = side if side == "strop" else f"TRL, {side}"
            if "failed" in result:
                print(f"| {workload} | {name} | {result['failed']} | | | |", flush=True)
                continue
            rate = result["tokens"] / result["seconds"]
            ratio = f"{ours / rate:.2f}×" if ours else ""
            ours = rate if side == "strop" else ours
            figures = f"{result['seconds'] / options.steps:.1f} | {rate:.0f} | {result['peak_gib']:.2f} | {ratio}"
            print(f"| {workload} | {name} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["json"])
    parser.add_argument("--gsm8k", type=Path, help="GSM8K's train.jsonl, for the workloads maths and long")
    parser.add_argument(
        "--trl", nargs="*", choices=TRL_SETTINGS, default=["static-cache"], help="by default the fastest"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.workload != ["json"] and not (options.gsm8k and options.gsm8k.is_file()):
        parser.error("the workloads maths and long need --gsm8k")
    (run_side if options.side else compare)(options)


if __name__ == "__main__":
    main()
