"""Play the word game with verifiers' own clients: direct.py URL MODEL. This runs in verifiers' interpreter."""

import asyncio
import json
import sys
from pathlib import Path

import mischief  # noqa: F401  (it ends the process if anything but loopback is reached)
import verifiers as vf
from verifiers.clients import resolve_client

sys.path.append(str(Path(__file__).parents[3] / "examples"))
URL, MODEL = sys.argv[1:]


async def classic(client_type):
    async def note(response):
        routes.add(f"{response.status_code} {response.url.path}")

    env, routes = vf.load_environment("guess_word", max_turns=2), set()
    client = resolve_client(vf.ClientConfig(client_type=client_type, api_base_url=URL, api_key_var="NO_KEY"))
    client.client._client.event_hooks["response"].append(note)
    # The token client goes on from the sampled ids only after a reply that has ended by itself.
    outputs = await env.run_group([env.get_dataset()[0]] * 8, client, MODEL, {"max_tokens": 200, "temperature": 1})
    turns = [output["metrics"]["num_turns"] for output in outputs if not output["error"]]
    return {"turns": turns, "routes": sorted(routes)}


async def taskset():
    from verifiers.v1.clients import EvalClientConfig, ModelContext
    from verifiers.v1.types import Sampling
    from verifiers.v1.utils.loaders import load_environment, resolve_env_config

    config = {"taskset": {"id": "guess_word_v1"}, "player": {"runtime": {"type": "subprocess"}}, "max_turns": 2}
    env = load_environment(resolve_env_config(config))
    context = ModelContext(MODEL, EvalClientConfig(base_url=URL, api_key_var="NO_KEY"), Sampling(max_tokens=16))
    async with env.serving():
        episodes = await asyncio.gather(*(env.run_episode(task, context) for task in env.taskset.take(8)))
    return {"turns": [episode.num_turns for episode in episodes if episode.ok]}


async def main():
    if not hasattr(vf, "load_environment"):
        return {"chat": await taskset()}
    return {"chat": await classic("openai_chat_completions"), "tokens": await classic("openai_chat_completions_token")}


print(json.dumps(asyncio.run(main())))
