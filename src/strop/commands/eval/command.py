"""`strop eval`: sample or rescore rollouts, from a local model or an endpoint, and write `results.json`."""

import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from rich.progress import Progress

from strop.chat.chat import Chat, template_variables
from strop.chat.text_backend import TextBackend
from strop.commands.config import Config, Source, load_envs, resolve
from strop.commands.eval.directory import evaluation_directory, save_results
from strop.commands.eval.results import EvalResult
from strop.commands.eval.rollouts import Evaluation, RunRollout, rescore_files, tasks_to_evaluate, trace_files
from strop.core.errors import RunError, UsageError
from strop.core.garbage import gc_paused
from strop.core.interruption import run_interruptibly
from strop.core.paths import from_current_directory, user_path
from strop.core.task import Task
from strop.core.trace import Trace
from strop.envs.env import Env, run_rollout
from strop.inference.client.endpoint import Endpoint
from strop.model.hub import asking_hub_once
from strop.rewards.signatures import compares_rollouts
from strop.run.directory import keep_tokenizer
from strop.run.display import showing
from strop.storage.paths import is_url

log = logging.getLogger("strop")


@from_current_directory()
@asking_hub_once()
def evaluate(config: Source) -> EvalResult:
    """Score a model, an endpoint or saved traces on the environments. Running again resumes.

    `config` is the path of a TOML file, or a dict of the same shape, whose `env` list may also hold `Env` objects.
    The result maps each environment's name to its metrics.
    """
    settings, objects = resolve(config)
    for key, location in (("output_dir", settings.output_dir), ("eval.traces", settings.eval.traces)):
        if location and is_url(location):
            raise UsageError(
                f'`strop eval` cannot use an object store, as in {key} = "{location}". Set a local folder.'
            )
    with showing("rollout") as progress:
        envs = load_envs(settings, objects)
        if settings.eval.traces:
            return run_interruptibly(_rescore(settings, envs, settings.eval.traces))
        return run_interruptibly(_sample(settings, envs, progress))


async def _sample(config: Config, envs: Mapping[str, Env], progress: Progress) -> EvalResult:
    tasks = tasks_to_evaluate(config, envs)
    config = config.model_copy(update={"rollout": config.rollout.model_copy(update=config.eval.sampling)})
    if config.eval.samples > 1 and config.rollout.temperature == 0:
        log.warning("At temperature 0 the samples of a task are all the same. Raise eval.temperature.")
    if config.eval.samples == 1 and any(map(compares_rollouts, chain(*(env.rewards for env in envs.values())))):
        log.warning("A group reward compares the samples of one task, and there is only one. Raise eval.samples.")
    async with AsyncExitStack() as stack:
        endpoint = None
        if config.inference.urls:
            endpoint = await stack.enter_async_context(Endpoint(config.inference, config.model))
            await endpoint.connect(model_chosen="model" in config.model_fields_set)
            config = config.model_copy(update={"model": endpoint.model})
        directory = stack.enter_context(evaluation_directory(config, envs))
        log.info("Evaluating %s at temperature %g, into %s.", config.model, config.rollout.temperature, directory)
        runner = (
            nullcontext(_endpoint_rollouts(config, endpoint))
            if endpoint
            else _local_rollouts(config, envs.values(), directory)
        )
        return _save(config, await Evaluation(config, envs, tasks, directory).run(runner, progress), directory)


async def _rescore(config: Config, envs: Mapping[str, Env], source: str) -> EvalResult:
    files = trace_files(source)
    with evaluation_directory(config, envs) as directory:
        log.info("Scoring the traces of %s again, into %s.", source, directory)
        return _save(config, await rescore_files(config, envs, files, directory), directory)


def _save(config: Config, results: dict[str, dict[str, Any]], directory: Path) -> EvalResult:
    save_results(directory, results)
    if all(metrics["reward"] is None for metrics in results.values()):
        raise RunError(f"Every rollout failed. The traces in {directory} say why. Fix that and run again.")
    given = user_path(config.output_dir or "runs")
    return EvalResult(results, given / directory.relative_to(given.absolute()))


def _endpoint_rollouts(config: Config, endpoint: Endpoint) -> RunRollout:
    async def rollout(name: str, env: Env, task: Task, seed: int) -> Trace:
        variables = {**config.rollout.chat_template_kwargs, **template_variables(task)}
        backend = TextBackend(partial(endpoint.respond, variables=variables))
        chat = Chat(task, backend, replace(config.rollout.sampling(), seed=seed))
        return await run_rollout(env, chat, config.rollout.timeout_seconds)

    return rollout


@asynccontextmanager
async def _local_rollouts(config: Config, envs: Iterable[Env], directory: Path) -> AsyncIterator[RunRollout]:
    # Nothing else in an evaluation needs torch, which takes seconds to import.
    with gc_paused():
        from strop.commands.build import check_takes_images, load_engine, load_template, open_runner

    if config.inference.backend == "vllm":
        log.info("This uses the embedded engine. For vLLM, start `strop inference` and set inference.urls.")
    template = load_template(config)
    check_takes_images(config, template, envs)
    keep_tokenizer(directory, template.tokenizer)
    async with open_runner(config, load_engine(config, template.tokenizer), template) as runner:

        async def rollout(name: str, env: Env, task: Task, seed: int) -> Trace:
            return (await runner.group(name, env, task, 1, seed)).traces[0]

        yield rollout
