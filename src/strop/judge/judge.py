"""`Judge`: a reward function that asks another model, with bounded concurrency, retries and a cache."""

import asyncio
import random
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strop.core.errors import RewardError, StropError
from strop.core.interruption import never
from strop.core.sampler import SamplingParams, derive_seed
from strop.core.settings import Settings, validate
from strop.core.trace import Trace
from strop.inference.client.endpoint import Endpoint
from strop.inference.settings import InferenceSettings
from strop.judge.prompt import Judgement, Question, question_about, read_judgement, read_yes_or_no, reply_text
from strop.model.hub import locate

CACHED_JUDGEMENTS = 10_000

Ask = Callable[[Question], Awaitable[Judgement]]


class JudgeSettings(Settings):
    rubric: str = Field(pattern=r"\S")
    model: str | None = Field(min_length=1)
    url: str | None
    api_key: str | None = Field(repr=False)
    yes_or_no: bool
    max_tokens: NonNegativeInt
    concurrency: PositiveInt
    retries: NonNegativeInt
    timeout_seconds: PositiveFloat

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not (self.model or self.url):
            raise ValueError("give the model to run here, or the url of an OpenAI-compatible server.")
        if self.url and not self.max_tokens:
            raise ValueError("max_tokens = 0 leaves a server no room to write its score.")
        return self


class Judge:
    """A reward from 0 to 1, which another model gives by a rubric. Its reasons are kept in `trace.info`.

    As a reward, it scores each rollout alone. As `GroupReward(judge)`, it sees a group side by side, in shuffled order.
    With `yes_or_no`, it only says whether each reply meets the rubric, which suits small models better than a scale.
    With a `url` it calls an OpenAI-compatible server, and otherwise it loads `model` in this process.
    `max_tokens` limits its reasons, and `timeout_seconds` limits one call with all of its `retries`.
    The judge reads only text, with "[image]" in place of each image.
    """

    __name__ = "judge"

    def __init__(
        self,
        rubric: str,
        model: str | None = None,
        url: str | None = None,
        *,
        yes_or_no: bool = False,
        api_key: str | None = None,
        max_tokens: int = 512,
        concurrency: int = 16,
        retries: int = 4,
        timeout_seconds: float = 600,
    ) -> None:
        given = {"rubric": rubric, "model": model, "url": url, "api_key": api_key, "yes_or_no": yes_or_no}
        limits = {
            "max_tokens": max_tokens,
            "concurrency": concurrency,
            "retries": retries,
            "timeout_seconds": timeout_seconds,
        }
        self._settings = validate(JudgeSettings, given | limits, "Judge: ")
        self._server = validate(InferenceSettings, {"urls": url or [], "api_key": api_key}, "Judge: ")
        if not url:
            locate(str(model), "The judge's model")  # a wrong name should show before the run starts
        self._identity = rubric, model, yes_or_no, max_tokens  # a resumed run warns if this has changed
        self._judgements: OrderedDict[int, Judgement] = OrderedDict()
        self._session: _Session | None = None

    async def __call__(self, traces: Trace | Sequence[Trace]) -> Any:
        """{"score": ..., "reasons": ...} for a trace, or a list of those for a list of traces."""
        if isinstance(traces, Trace):
            return (await self([traces]))[0]
        if self._settings.yes_or_no and len(traces) > 1:
            return list(await asyncio.gather(*map(self, traces)))
        texts = [reply_text(trace) for trace in traces]
        # Equal replies are shown once, so they get equal scores. The order depends only on the replies.
        shown = sorted(set(texts))
        random.Random(derive_seed(*shown)).shuffle(shown)
        judgement = await self._cached(self._question(traces[0], shown))
        scores = dict(zip(shown, judgement.scores, strict=True))
        notes = {text: f"This is reply {number}.\n\n" * (len(shown) > 1) for number, text in enumerate(shown, 1)}
        return [{"score": scores[text], "reasons": notes[text] + judgement.reasons} for text in texts]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_session": None}

    def _question(self, trace: Trace, replies: Sequence[str]) -> Question:
        return question_about(self._settings.rubric, trace, replies, self._settings.yes_or_no)

    async def _cached(self, question: Question) -> Judgement:
        key, asking = derive_seed(question.user), _session_of(self).asking
        if key in self._judgements:
            self._judgements.move_to_end(key)
            return self._judgements[key]
        if key not in asking:
            asking[key] = asyncio.create_task(_session_of(self).ask(question))
            asking[key].add_done_callback(partial(self._keep, key))
        return await asyncio.shield(asking[key])  # other rollouts may be waiting for the same judgement

    def _keep(self, key: int, task: asyncio.Task[Judgement]) -> None:
        """Cache a judgement. A failure is not cached, so the next rollout tries again."""
        del _session_of(self).asking[key]
        if not task.cancelled() and not task.exception():
            self._judgements[key] = task.result()
            if len(self._judgements) > CACHED_JUDGEMENTS:
                self._judgements.popitem(last=False)


async def ask_afresh(judge: Judge, trace: Trace, replies: Sequence[str]) -> list[float]:
    """The scores of these replies to the trace's prompt, shown in this order, and without the cache."""
    together = [[reply] for reply in replies] if judge._settings.yes_or_no else [replies]
    judgements = [await _session_of(judge).ask(judge._question(trace, each)) for each in together]
    return [score for judgement in judgements for score in judgement.scores]


def _session_of(judge: Judge) -> "_Session":
    if judge._session is None or judge._session.loop is not asyncio.get_running_loop():
        judge._session = _Session(judge._settings, judge._server)
    return judge._session


class _Session:
    """A judge's connection or its loaded model, which belong to one event loop."""

    def __init__(self, settings: JudgeSettings, server: InferenceSettings) -> None:
        self.loop = asyncio.get_running_loop()
        self.asking: dict[int, asyncio.Task[Judgement]] = {}
        self._settings, self._server = settings, server
        self._slots, self._opening = asyncio.Semaphore(settings.concurrency), asyncio.Lock()
        self._ask: Ask | None = None

    async def ask(self, question: Question) -> Judgement:
        seconds = self._settings.timeout_seconds
        try:
            async with self._opening:
                self._ask = self._ask or await (self._connect() if self._settings.url else self._load())
            async with self._slots, asyncio.timeout(seconds):
                return await self._ask(question)
        except TimeoutError:
            raise RewardError(f"The judge did not answer in {seconds:g} seconds (timeout_seconds).") from None
        except RewardError:
            raise
        except StropError as error:
            raise RewardError(f"The judge failed: {error}") from error

    async def _load(self) -> Ask:
        from strop.judge.local import LocalJudge  # a judge on a server needs no torch
        from strop.model.device import compute

        return (await compute(partial(LocalJudge, str(self._settings.model), self._settings.max_tokens))).ask

    async def _connect(self) -> Ask:
        settings, names = self._settings, ("the judge's url", "the judge's api_key")
        endpoint = Endpoint(self._server, settings.model or "", 1 + settings.retries, names)

        async def keep_open() -> None:
            async with endpoint:
                await never()

        self._open = asyncio.create_task(keep_open())  # it is cancelled when the loop ends
        await asyncio.sleep(0)
        try:
            if not settings.model:
                await endpoint.connect(model_chosen=False)
        except BaseException:
            self._open.cancel()
            raise

        async def ask(question: Question) -> Judgement:
            response = await endpoint.respond(question.messages, (), SamplingParams(settings.max_tokens, temperature=0))
            if response.cut_off:
                raise RewardError(f"The judge's answer was cut off at max_tokens = {settings.max_tokens}. Raise that.")
            if question.yes_or_no:
                return read_yes_or_no(response.text)
            return read_judgement(response.text, len(question.labels))

        return ask
