"""The checks that need the model: sample a few groups, and estimate the memory and the time that the run needs."""

import asyncio
import heapq
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean

import psutil
import torch

from strop.chat.template import Template
from strop.commands.build import (
    check_takes_images,
    load_engine,
    load_template,
    open_runner,
    prompt_tokens,
    prompts_have_images,
    typical_prompt_tokens,
)
from strop.commands.check.gold import is_built_in
from strop.commands.check.judges import JUDGED_GROUPS, is_judge, judge_findings
from strop.commands.check.report import Finding, counted, first_few, quoted
from strop.commands.config import Config
from strop.commands.memory import GIB, LIBRARY_BYTES, MemoryModel, frozen_bytes
from strop.core.concurrency import for_each, together
from strop.core.errors import InvalidImage, PromptTooLong, UsageError
from strop.core.images import is_link, load_image, source_of
from strop.core.message import as_messages, image_parts
from strop.core.sampler import SamplingParams, derive_seed
from strop.core.task import Task, has_images, label_of
from strop.core.trace import Group, split_prompt
from strop.envs.env import Env, add_group_rewards, rescore, without_rewards
from strop.inference.engine.engine import Engine
from strop.model.device import choose_device, device_memory
from strop.orchestrator.rollouts import RolloutRunner
from strop.rewards.reward import GroupReward

GROUP_SIZE = 8
GROUPS_AT_ONCE = 3
ENOUGH_GROUPS = 6
MAX_GROUPS = 48  # if no group has had reward variance yet
MAX_SAMPLES = 100  # for a reward that is not built in, which may be a paid judge
MIN_SAMPLING_SECONDS = 15  # even if the model was slow to download
PROMPT_TOKENS = 256
LONGEST_PROMPTS = 100
LONGEST_WITH_IMAGES = 16  # the processor runs once for each size of image
IMAGE_CHARACTERS, PIXELS_PER_CHARACTER = 256, 256  # roughly what an image adds to a prompt, in characters of text
SHOWN_CHARACTERS = 300
MIN_SCORED_GROUPS = 2  # one group without reward variance proves nothing
MAX_TRUNCATED_FRACTION = 2 / 3
TRAINING_PASSES = 3.5  # training cost per token, in prefill passes: forward 1, backward 2, logits 0.5
TOO_LONG_SECONDS = 30 * 86_400


@dataclass(frozen=True)
class Speed:
    """Seconds per token, in batched decode and in prefill, and the seconds that a group's images take to encode."""

    decode: float
    prefill: float
    images: float = 0


async def model_findings(
    config: Config, envs: Mapping[str, Env], trained: Mapping[str, Env], deadline: float
) -> list[Finding]:
    device, template = choose_device(config.device), load_template(config)
    check_takes_images(config, template, envs.values())
    prompt, has_sampler = typical_prompt_tokens(template, trained.values()), not config.inference.urls
    images, free = prompts_have_images(trained.values()), free_bytes(device)
    memory = MemoryModel.of(config, device, prompt, is_sft=False, has_sampler=has_sampler, has_images=images)
    findings = [memory_finding(memory, free)]
    if config.inference.backend != "embedded":
        findings.append(Finding("samples", "Taken from the embedded engine. No other server was tried or timed."))
    if frozen_bytes(memory.shape, memory.device, config.lora.quantize) * 1.5 + LIBRARY_BYTES > free:
        return [*findings, Finding("samples", "None were taken, because the model alone may not fit in memory.")]

    engine = load_engine(config, template.tokenizer, config.lora.quantize)
    for name, env in envs.items():
        tasks = [*env.tasks, *env.eval_tasks]
        found = long_prompts(
            tasks, partial(prompt_tokens, template, env), engine.context_tokens, config.rollout.max_tokens
        )
        findings += [replace(finding, env=name) for finding in found]

    prefill_seconds = await _prefill_seconds(engine)
    image_seconds = await _image_seconds(engine, template, trained.values(), prefill_seconds)
    start, computed = time.monotonic(), engine.computed_tokens
    async with open_runner(config, engine, template) as runner:
        groups = await _sample(config, trained, runner, max(deadline - start, MIN_SAMPLING_SECONDS))
    seconds = time.monotonic() - start
    seconds -= min(image_seconds * sum(map(len, groups.values())), 0.9 * seconds)
    token_seconds = seconds / max(engine.computed_tokens - computed, 1)
    # Prefill is never slower per token than decode. If it seems so, its short measurement was noisy.
    speed = Speed(token_seconds, min(prefill_seconds, token_seconds), image_seconds)
    for name, sampled in groups.items():
        judged = await _judge(envs[name], sampled, config.rollout.timeout_seconds)
        checks = no_variance(sampled), truncation(sampled, config.rollout.max_tokens), failures(sampled)
        findings += [replace(finding, env=name) for check in (*checks, judged, replies(sampled)) for finding in check]
    evaluated = sum(config.eval.count(len(env.eval_tasks)) for env in envs.values())
    return [*findings, time_finding(config, list(itertools.chain(*groups.values())), speed, evaluated)]


async def _sample(
    config: Config, envs: Mapping[str, Env], runner: RolloutRunner, seconds: float
) -> dict[str, list[Group]]:
    """Sample groups from the environments in turn, for at most `seconds`. Each stops once its rewards have varied.

    Judges are left out, so that their calls neither use up the time nor count as the model's.
    """
    groups: dict[str, list[Group]] = {name: [] for name in envs}
    size = min(config.rollout.group_size, GROUP_SIZE)

    def wanted() -> Iterator[tuple[str, int]]:
        for number, name in itertools.product(range(MAX_GROUPS), envs):
            if (number + 1) * size > MAX_SAMPLES and not is_built_in(envs[name]):
                continue
            if number >= JUDGED_GROUPS and any(map(is_judge, envs[name].rewards)):
                continue
            if number < ENOUGH_GROUPS or not any(group.spread for group in groups[name]):
                yield name, derive_seed(config.seed, "check", name, number)

    async def run(job: tuple[str, int]) -> None:
        name, seed = job
        task = random.Random(seed).choice(envs[name].tasks)
        env = envs[name]
        if any(map(is_judge, env.rewards)):
            env = without_rewards(env, lambda reward: is_judge(reward) or isinstance(reward, GroupReward))
        groups[name].append(await runner.group(name, env, task, size, seed))

    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await for_each(wanted(), run, GROUPS_AT_ONCE)
    return groups


async def _judge(env: Env, groups: Sequence[Group], seconds: float) -> list[Finding]:
    """Measure the environment's judges. If they answer, score the groups again with them."""
    findings = [each for reward in filter(is_judge, env.rewards) for each in await judge_findings(reward, groups)]

    async def score(group: Group) -> None:
        await together(rescore(trace, env, seconds) for trace in group.traces if not trace.error)
        await add_group_rewards(group.traces, env, seconds)

    if findings and not any(each.kind == "judge" and each.is_problem for each in findings):
        await together(map(score, groups))
    return findings


def replies(groups: Sequence[Group]) -> Iterator[Finding]:
    """The best and the worst reply of the group whose rewards vary most, and one to another task."""
    ranked = sorted(groups, key=lambda group: -(group.spread or 0))
    for index, group in enumerate(ranked[:2]):
        traces = sorted((trace for trace in group.traces if trace.nodes), key=lambda trace: -(trace.reward or 0))
        if not traces:
            continue
        asked = [message.content for message in split_prompt(traces[0])[0] if message.role == "user"]
        lines = [f"To {quoted(''.join(asked[-1:]), SHOWN_CHARACTERS)}"]
        for trace in dict.fromkeys([traces[0], traces[0 if index else -1]]):
            outcome = "error" if trace.reward is None else f"{trace.reward:.2f}"
            lines.append(f"{outcome}{', cut off' * trace.truncated}: {quoted(trace.reply, SHOWN_CHARACTERS)}")
        yield Finding("replies", "\n    ".join(lines))


async def _prefill_seconds(engine: Engine) -> float:
    """Prefill time per token, from which training time is estimated. The first of two passes is a warm-up."""
    count, times = min(PROMPT_TOKENS, engine.context_tokens - 1), []
    for token in range(2):
        start = time.monotonic()
        await engine.sample([token] * count, SamplingParams(max_tokens=1))
        times.append(time.monotonic() - start)
    return min(times) / count


async def _image_seconds(engine: Engine, template: Template, envs: Iterable[Env], prefill_seconds: float) -> float:
    """The vision tower's time for the average task, from the prefill of one prompt with images."""
    tasks = [task for env in envs for task in env.tasks]
    if not (shown := list(filter(has_images, tasks))):
        return 0
    with suppress(UsageError, PromptTooLong):  # `long_prompts` and the rollouts report that
        token_ids = template.prompt_ids(messages := shown[0].messages)
        params, start = SamplingParams(max_tokens=1, images=template.image_spans(messages, token_ids)), time.monotonic()
        await engine.sample(token_ids, params)
        return max(time.monotonic() - start - len(token_ids) * prefill_seconds, 0) * len(shown) / len(tasks)
    return 0


def long_prompts(tasks: Sequence[Task], tokens: Callable[[Task], int], context: int, reply: int) -> Iterator[Finding]:
    """Report prompts that leave too little context for a reply. Only the longest, by characters, are tokenized."""
    tried = LONGEST_WITH_IMAGES if any(map(has_images, tasks)) else LONGEST_PROMPTS
    lengths, refused = [], []
    for task in heapq.nlargest(tried, tasks, key=_characters):
        try:
            lengths.append((tokens(task), label_of(task)))
        except (InvalidImage, PromptTooLong) as error:
            refused.append(f"{label_of(task)}: {error}")
    if refused:
        yield Finding("images", refused[0], "Replace or remove such images. Their rollouts would fail.")
    over = [f"{label} has {count:,}" for count, label in sorted(lengths, reverse=True) if count + reply > context]
    if over:
        yield Finding(
            "long prompts",
            f"{'At least ' * (len(over) == tried)}{counted(len(over), 'prompt')} too long to leave "
            f"{reply:,} tokens for a reply in a context of {context:,}: {first_few(over)}.",
            "Shorten or remove them, lower rollout.max_tokens, or use a model with a longer context.",
        )
    elif lengths:
        yield Finding("prompts", f"The longest has {max(lengths)[0]:,} tokens, in a context of {context:,}.")


def no_variance(groups: Sequence[Group]) -> Iterator[Finding]:
    scored = [group for group in groups if group.spread is not None]
    rewards = [trace.reward for group in scored for trace in group.traces if trace.reward is not None]
    varied = sum(bool(group.spread) for group in scored)
    if varied:
        yield Finding("samples", f"Mean reward {fmean(rewards):.2f}. It varies in {varied} of {len(scored)} groups.")
    elif len(scored) < MIN_SCORED_GROUPS:
        yield Finding("samples", "Too few groups were scored in time to say whether their rewards vary.")
    else:
        names = ", ".join(dict.fromkeys(name for group in scored for trace in group.traces for name in trace.rewards))
        yield Finding(
            "no variance",
            f"In each of {len(scored)} groups all replies got the same reward ({names}; mean {fmean(rewards):.2f}), "
            "so there is little or nothing to learn from.",
            "Use tasks that the model solves only sometimes, give partial credit, or raise rollout.group_size.",
        )


def truncation(groups: Sequence[Group], max_tokens: int) -> Iterator[Finding]:
    traces = [trace for group in groups for trace in group.traces if trace.nodes]
    cut = sum(
        trace.truncated and any(node.sampled_mask.sum() >= max_tokens for node in trace.nodes) for trace in traces
    )
    if cut:
        is_problem = cut > MAX_TRUNCATED_FRACTION * len(traces)
        yield Finding(
            "cut off",
            f"{cut} of {len(traces)} rollouts had a reply cut off at max_tokens = {max_tokens}.",
            "Raise rollout.max_tokens, or ask for shorter replies." if is_problem else "",
        )


def failures(groups: Sequence[Group]) -> Iterator[Finding]:
    traces = [trace for group in groups for trace in group.traces]
    if failed := [f"{label_of(trace.task)}: {trace.error.message}" for trace in traces if trace.error]:
        yield Finding(
            "errors",
            f"{len(failed)} of {len(traces)} rollouts failed, first on {failed[0]}",
            "Fix the cause. A failed rollout is sampled and then left out of training.",
        )


def _characters(task: Task) -> int:
    if isinstance(task.prompt, str):
        return len(task.prompt)
    sizes = [
        load_image(source_of(part)).size for part in image_parts(task.prompt) if source_of(part) and not is_link(part)
    ]
    images = sum(IMAGE_CHARACTERS + width * height // PIXELS_PER_CHARACTER for width, height in sizes)
    return images + sum(len(message.content) for message in as_messages(task.prompt))


def free_bytes(device: torch.device) -> int:
    """The memory that a run could use now, including what this process holds on the CPU."""
    size = device_memory(device, torch.float32).bytes
    return (
        min(size, psutil.virtual_memory().available + psutil.Process().memory_info().rss)
        if device.type == "cpu"
        else size
    )


def memory_finding(memory: MemoryModel, free: int) -> Finding:
    sized = memory.sized()
    detail = ", ".join(f"{name} {size / GIB:.1f}" for name, size in sized.parts().items())
    remedy = ""
    if sized.peak > free:
        remedy = (
            memory.remedy()
            if sized.peak > memory.device.bytes
            else "Close other programs, or lower inference.cache_gib and trainer.tokens_per_microbatch."
        )
    needed = f"Training needs about {sized.peak / GIB:.1f} GiB ({detail})"
    return Finding("memory", f"{needed}, and {free / GIB:.1f} GiB is free on {memory.device.kind}.", remedy)


def time_finding(config: Config, groups: Sequence[Group], speed: Speed, evaluated_tasks: int) -> Finding:
    traces = [trace for group in groups for trace in group.traces if trace.nodes]
    if traces:
        prompt = fmean(
            next((len(node.token_ids) for node in trace.nodes if len(node.token_ids)), 0) for trace in traces
        )
        rest = fmean(sum(len(node.token_ids) for node in trace.nodes) for trace in traces) - prompt
    else:  # no rollout finished in time, so assume the longest replies
        prompt, rest = 0, config.rollout.max_tokens

    def sampling_seconds(replies: int) -> float:
        return speed.images + prompt * speed.prefill + replies * rest * speed.decode  # one prefill per group

    size = config.rollout.group_size
    training = (prompt + size * rest) * speed.prefill * TRAINING_PASSES
    step = config.rollout.groups_per_step * (sampling_seconds(size) + training)
    evaluations = -(-config.steps // config.eval.every) + 1 if config.eval.every else 0
    evaluating = evaluations * evaluated_tasks * sampling_seconds(config.eval.samples)
    total = config.steps * step + evaluating
    return Finding(
        "time",
        f"Roughly {_duration(total)}: {config.steps:,} steps of {_duration(step)}, "
        f"and {_duration(evaluating)} of evaluation, if replies keep their length.",
        "Lower steps or the tokens in a step, or use a faster device." if total > TOO_LONG_SECONDS else "",
    )


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit}"
    return f"{seconds:.0f} seconds" if seconds >= 2 else f"{seconds:.1f} seconds"
