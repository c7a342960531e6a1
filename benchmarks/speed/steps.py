"""One timed run of RL steps, by strop or by TRL's GRPOTrainer. It prints a line of JSON for `benchmarks.speed`.

Both sides get the same model, prompts in the same order, group size, token limit and threads. Except in "learning",
the reward is a random number, so it differs within every group and neither side can skip one.
"""

import argparse
import itertools
import json
import os
import random
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import tomli_w

import strop
from strop.core.trace import graft
from strop.envs import count_shapes, json_extract


@dataclass(frozen=True)
class Workload:
    groups: int
    group_size: int
    max_tokens: int
    prompt_tokens: int = 0  # 0 leaves a prompt as it is
    turns: int = 1


WORKLOADS = {
    "maths": Workload(4, 8, 128),
    "long": Workload(2, 8, 64, prompt_tokens=1024),
    "agent": Workload(2, 4, 32, prompt_tokens=512, turns=6),
    "learning": Workload(4, 8, 48),
    "quickstart": Workload(4, 8, 48),
    "images": Workload(2, 8, 16),
}
VISION_MODEL, PROCESSOR_KWARGS = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
TEMPLATE_TOKENS = 30
FLOAT32 = {"dtype": "float32"}
LEARNING_STEPS, LEARNING_RATE, TARGET, WINDOW = 60, 3e-5, 0.75, 96

# A setting of TRL is one or more of these, joined by "+", such as "vllm+micro4". None has activation checkpointing or a
# reference model. Only "mixed" keeps float32 weights, as strop always does.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    **{f"micro{size}": {"per_device_train_batch_size": size} for size in (1, 2, 4, 8, 16, 32)},
    "mixed": {"model_init_kwargs": FLOAT32},
    "static": {"cache_implementation": "static"},
    "continuous": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1},
    },
    "vllm": {"use_vllm": True, "vllm_mode": "colocate", "vllm_importance_sampling_correction": False},
    "eager": {},  # after "vllm": it does not compile the model
    "corrected": {"vllm_importance_sampling_correction": True},  # after "vllm": TRL's default, one more forward pass
}
OURS = ("strop", "unshared")

Step = dict[str, float]


def trl_setting(side: str) -> str:
    if not set(side.split("+")) <= set(TRL_SETTINGS):
        raise argparse.ArgumentTypeError(f'"{side}" is not made of {", ".join(TRL_SETTINGS)}, joined by "+"')
    return side


def tasks_of(options: argparse.Namespace) -> list[strop.Task]:
    shape = WORKLOADS[options.workload]
    count = shape.groups * options.steps
    if options.workload in ("learning", "quickstart"):
        return random.Random(options.seed).sample(list(json_extract.load().tasks), count)
    if options.workload == "images":  # each step has new images, so the cache of features saves nothing across steps
        return list(count_shapes.load(count, 0, options.seed).tasks)
    questions = [json.loads(line)["question"] for line in options.gsm8k.read_text().splitlines()]
    if not shape.prompt_tokens:
        return [strop.Task(question) for question in questions[:count]]
    from transformers import AutoTokenizer

    tokenizer, tasks = AutoTokenizer.from_pretrained(options.model), []
    for own in (questions[40 * index :][:40] for index in range(count)):
        text = tokenizer.decode(tokenizer.encode("\n\n".join(own))[: shape.prompt_tokens - TEMPLATE_TOKENS])
        tasks.append(strop.Task(str(text), info={"notes": own[41 - shape.turns :]}))
    return tasks


def reward_of(options: argparse.Namespace) -> Callable[[strop.Task, str], float]:
    """A random reward; or for "learning" the quickstart's, which ends the process once the target score is reached."""
    rng, exact = random.Random(0), []

    def learning(task: strop.Task, reply: str) -> float:
        trace = strop.Trace(task)
        graft(trace, [strop.Message(role="assistant", content=reply)], [])
        exact.append(json_extract.exact(trace))
        if len(exact) % 32 == 0 and sum(exact[-WINDOW:]) >= TARGET * WINDOW:
            seconds = time.time() - psutil.Process().create_time()
            print("\n" + json.dumps({"seconds": seconds, "steps": len(exact) // 32}), flush=True)
            os._exit(0)
        return json_extract.fields(trace)

    return learning if options.workload == "learning" else lambda task, reply: rng.random()


def stop_sharing() -> None:
    """Turn off prefix sharing in the sampler and the trainer. `patch.object` fails if one of these names is gone."""
    from strop.inference.engine.scheduler import PrefixTree
    from strop.trainer import packing

    acquire, numbers = PrefixTree.acquire, itertools.count()
    patch.object(PrefixTree, "acquire", lambda tree, parent, token: acquire(tree, parent, next(numbers))).start()
    patch.object(PrefixTree, "slots_needed", lambda tree, tokens: len(tokens)).start()
    patch.object(packing, "_common_prefix", lambda first, second: 0).start()


def run_strop(options: argparse.Namespace, folder: str) -> list[Step]:
    from strop.commands.config import from_arguments
    from strop.orchestrator.tasks import epoch_order

    tasks, shape, score = tasks_of(options), WORKLOADS[options.workload], reward_of(options)
    placed = dict(zip(epoch_order(options.seed, "benchmark", 0, len(tasks)), tasks, strict=True))  # undoes the shuffle

    async def reward(trace: strop.Trace) -> float:
        return score(trace.task, trace.reply)

    async def rollout(task: strop.Task, chat: strop.Chat) -> None:
        await chat.say(task.prompt)
        for note in task.info.get("notes", []):
            await chat.say(note)

    if options.side == "unshared":
        stop_sharing()
    env = strop.Env([placed[index] for index in range(len(tasks))], rewards=[reward], rollout=rollout, name="benchmark")
    config = {
        "model": options.model,
        "processor_kwargs": PROCESSOR_KWARGS,
        "device": "cpu",
        "dtype": options.dtype,
        "output_dir": f"{folder}/run",
        "steps": options.steps,
        "seed": options.seed,
        "rollout": {"groups_per_step": shape.groups, "group_size": shape.group_size, "max_tokens": shape.max_tokens},
        "objective": {"preset": "dapo"},
        "optimizer": {"lr": options.lr},
        "lora": {"rank": options.lora},
        "eval": {"every": 0},
        "checkpoint": {"every": 0},
    }
    (file := Path(folder, "benchmark.toml")).write_text(tomli_w.dumps(config))
    config = from_arguments([str(file), *options.set]) | {"env": [env]}
    names = {
        "seconds": "time/step",
        "training": "time/training",
        "tokens": "tokens/sampled",
        "positions": "tokens/computed",
        "mismatch_kl": "mismatch_kl",
    }
    return [{name: row[key] for name, key in names.items()} for row in strop.rl(config).metrics if row["step"] > 0]


def run_trl(options: argparse.Namespace, folder: str) -> list[Step]:
    parts, model = options.side.split("+"), options.model
    if "vllm" in parts:
        from benchmarks.speed import trl_vllm
        from strop.model.hub import locate

        trl_vllm.adapt(options.dtype, eager="eager" in parts)
        model = str(locate(model))  # given a name, vLLM asks the hub for more files
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    tasks, shape, score = tasks_of(options), WORKLOADS[options.workload], reward_of(options)
    setting = {"model_init_kwargs": {"dtype": options.dtype}, **TRL_SETTINGS["micro4"]}
    for part in parts:
        setting |= TRL_SETTINGS[part]
    tokens, ends = [], [time.perf_counter()]

    def reward(completion_ids: list[list[int]], completions: list[Any], index: list[int], **_: Any) -> list[float]:
        tokens.append(sum(map(len, completion_ids)))
        return [score(tasks[each], reply[0]["content"]) for each, reply in zip(index, completions, strict=True)]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=options.dtype == "bfloat16",
        gradient_checkpointing=False,
        gradient_accumulation_steps=shape.groups * shape.group_size // setting["per_device_train_batch_size"],
        num_generations=shape.group_size,
        max_completion_length=shape.max_tokens,
        vllm_max_model_length=max(shape.prompt_tokens, 384) + 2 * shape.max_tokens,
        max_steps=options.steps,
        learning_rate=options.lr,
        lr_scheduler_type="constant",
        seed=options.seed,
        beta=0.0,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
        **setting,
    )
    messages = [task.messages[0] for task in tasks]
    rows = [{"prompt": [{"role": "user", "content": each.content}], "index": n} for n, each in enumerate(messages)]
    adapter = processor = None
    if options.workload == "images":
        rows = [row | {"image": each.images[0]} for row, each in zip(rows, messages, strict=True)]
        processor = AutoProcessor.from_pretrained(model, padding_side="left", **PROCESSOR_KWARGS)
        model = AutoModelForImageTextToText.from_pretrained(model, **config.model_init_kwargs)
        config.model_init_kwargs = None
        for part in (model.model.vision_model, model.model.connector):  # as in strop
            part.requires_grad_(False)
    if options.lora:
        has_experts = hasattr(AutoConfig.from_pretrained(options.model), "num_experts_per_tok")
        experts = ["experts.gate_up_proj", "experts.down_proj"] if has_experts else None
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if has_experts else "all-linear"
        adapter = LoraConfig(r=options.lora, lora_alpha=32, target_modules=targets, target_parameters=experts)
    data = Dataset.from_list(rows)
    given = {"train_dataset": data, "processing_class": processor, "peft_config": adapter}
    GRPOTrainer(model, reward, args=config, callbacks=[Clock()], **given).train()
    return [{"seconds": b - a, "tokens": count} for count, (a, b) in zip(tokens, itertools.pairwise(ends), strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("side", type=lambda side: side if side in OURS else trl_setting(side))
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="overrides of strop's settings")
    parser.add_argument("--gsm8k", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=4, help="of which the first is timed only if it is the only one")
    parser.add_argument("--lora", type=int, default=0, help="the rank of an adapter")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    learning = options.workload == "learning"
    options.model = VISION_MODEL if options.workload == "images" else options.model
    options.steps, options.lr = (LEARNING_STEPS, LEARNING_RATE) if learning else (options.steps, 1e-6)

    from strop.model.device import keep_freed_memory

    keep_freed_memory()  # strop sets this for itself, and TRL gains from it too
    with tempfile.TemporaryDirectory() as folder:
        steps = (run_strop if options.side in OURS else run_trl)(options, folder)[options.steps > 1 :]
    if learning:
        raise SystemExit(f"did not reach {TARGET:.0%} in {LEARNING_STEPS} steps")
    print(json.dumps({name: sum(step[name] for step in steps) / len(steps) for name in steps[0]}))


if __name__ == "__main__":
    main()
