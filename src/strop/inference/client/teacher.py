"""A distillation teacher on a running server, strop's or vLLM's."""

import asyncio
import math
from collections.abc import Iterator, Sequence

from transformers import PreTrainedTokenizerBase

from strop.core.errors import RunError, UsageError
from strop.core.images import ImageSpan
from strop.inference.client.images import check_images_used, image_fields
from strop.ipc.peer import ServerClient, Timeouts, root_url

MAX_REQUESTS = 64
TOKENS_PER_PROBE = 512


class RemoteTeacher:
    """A call fails if the server dies, is silent for `freeze_seconds`, or takes more than `startup_seconds`."""

    def __init__(self, url: str, api_key: str | None, timeouts: Timeouts) -> None:
        self.context_tokens = 0
        self._server = ServerClient("teacher", root_url(url), api_key, timeouts)
        self._semaphore = asyncio.Semaphore(MAX_REQUESTS)
        self._model = ""

    async def connect(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Wait for the server, and check that it gives each of the student's tokens the same id."""
        cards = await self._server.open()
        with self._server.reading("/v1/models"):
            self._model, self.context_tokens = cards[0]["id"], int(cards[0]["max_model_len"])
        for text in _vocabulary_texts(tokenizer):
            expected = tokenizer.encode(text, add_special_tokens=False, verbose=False)
            if await self._server.tokenize(self._model, text) != expected:
                raise UsageError(
                    f'{self._server.name} serves "{self._model}", which has another tokenizer than the student. '
                    "Distillation compares them token by token, so choose a teacher from the student's family."
                )

    async def logprobs(self, token_ids: Sequence[int], images: Sequence[ImageSpan] = ()) -> list[float]:
        """The log-probability, at temperature 1, of each token after the first."""
        if len(token_ids) >= self.context_tokens:  # scoring a prompt needs room to sample one token
            raise UsageError(
                f"{self._server.name} scores at most {self.context_tokens - 1} tokens, and a rollout has "
                f"{len(token_ids)}. Lower rollout.max_tokens, or start the teacher with a longer context."
            )
        if len(token_ids) < 2:
            return []
        prompt = [int(token) for token in token_ids]
        body = {"model": self._model, "prompt": prompt, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": 0}
        async with self._semaphore, self._server.deadline("score a rollout"):
            answer = await self._server.call("POST", "/v1/completions", json=body | image_fields(images))
        with self._server.reading("/v1/completions"):
            check_images_used(self._server, answer["choices"][0], images)
            places = zip(prompt[1:], answer["choices"][0]["prompt_logprobs"][1:], strict=True)
            logprobs = [float(place[str(token)]["logprob"]) for token, place in places]
        if not all(map(math.isfinite, logprobs)):
            raise RunError(f"{self._server.name} gave a log-probability that is not finite.")
        return logprobs

    async def aclose(self) -> None:
        await self._server.close()


def _vocabulary_texts(tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """Yield texts that together contain every token, one on each line."""
    tokens = sorted(tokenizer.get_vocab().values())
    for start in range(0, len(tokens), TOKENS_PER_PROBE):
        yield "\n".join(tokenizer.batch_decode([[token] for token in tokens[start : start + TOKENS_PER_PROBE]]))
