"""What an environment talks to."""

from dataclasses import replace

from strop.chat.template import Template
from strop.core.message import Message, Prompt, as_messages
from strop.core.sampler import Sampler, SamplingParams, derive_seed
from strop.core.task import Task
from strop.core.trace import Node, Trace


class Chat:
    """One rollout's conversation with the model. Everything said is recorded in `trace`."""

    def __init__(self, task: Task, sampler: Sampler, template: Template, params: SamplingParams) -> None:
        self.trace = Trace(task, max_tokens=params.max_tokens)
        self._sampler = sampler
        self._template = template
        self._params = params

    async def say(self, prompt: Prompt) -> Message:
        """Send a user's text, or a list of messages, and return the assistant's message."""
        messages = as_messages(prompt)
        prompt_ids = self._template.prompt_ids(messages)
        params = self._params
        if params.seed is not None:
            params = replace(params, seed=derive_seed(params.seed, 0))
        completion = await self._sampler.sample(prompt_ids, params)
        reply = self._template.reply(completion.token_ids)
        parent = None
        for message in messages:
            parent = self.trace.add(Node.of(parent, message, prompt_ids if message is messages[-1] else ()))
        self.trace.add(Node.of(parent, reply, sampled=completion))
        self.trace.truncated = completion.finish_reason == "length"
        return reply
