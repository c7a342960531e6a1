"""The remote sampler against a stand-in that misbehaves on demand. test_contract.py has the real servers."""

import asyncio
import json
import math
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from strop.core.errors import RolloutError, RunError, UsageError
from strop.core.images import ImageSpan, load_image
from strop.core.sampler import SamplingParams, VersionSpan, Weights
from tests.inference.remote_sampler import remote_sampler
from tests.tiny_vision import noise

PARAMS = SamplingParams(max_tokens=1)
TOKENIZER = SimpleNamespace(encode=lambda text, add_special_tokens: list(text.encode()))
STEPS = ["/weight_info", "/pause", "/collective_rpc", "/update_weight_version", "/resume"]


class StandIn:
    """`faults[path]` lists what the next calls get: a status, "drop" once it has acted, "hang", or a function."""

    def __init__(self):
        self.model, self.tokenize, self.tempered = "org/model", lambda text: list(text.encode()), True
        self.faults, self.calls, self.keys = {}, [], set()
        self.owner, self.cache_resets = "strop", True
        self.finish_reason, self.spans = "length", None
        self.hanging, self.hung_up = asyncio.Event(), asyncio.Event()
        self.restart()

    def restart(self):
        self.version, self.folder, self.paused = "default", None, False

    async def serve(self, reader, writer):
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, value in (field.split(": ") for field in fields)}
            body = json.loads(await reader.readexactly(int(headers.get("content-length", 0))) or "{}")
            path = line.split()[1].partition("?")[0]
            self.calls.append(path)
            self.keys.add(headers.get("authorization"))
            fault = self.faults[path].pop(0) if self.faults.get(path) else None
            if callable(fault):
                fault = await fault()
            status = fault if isinstance(fault, int) else 200
            answer = self.answer(path, body) if status == 200 else {"error": {"message": "it went wrong"}}
            if fault == "hang":
                self.hanging.set()
                await reader.read()
                self.hung_up.set()
            elif fault != "drop":
                writer.write(f"HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n{json.dumps(answer)}".encode())
        writer.close()

    def answer(self, path, body):
        match path:
            case "/v1/models":
                return {"data": [{"id": self.model, "max_model_len": 32, "owned_by": self.owner}]}
            case "/reset_prefix_cache":
                return {"success": self.paused and self.cache_resets}
            case "/tokenize":
                return {"tokens": self.tokenize(body["prompt"])}
            case "/v1/completions":
                logits = [logit / (body["temperature"] if self.tempered else 1) for logit in (2, 1, 0)]
                total = math.log(sum(map(math.exp, logits)))
                top = {f"token_id:{token}": logit - total for token, logit in enumerate(logits)}
                logprobs = {"token_logprobs": [top["token_id:0"]], "top_logprobs": [top]}
                choice = {"token_ids": [0], "logprobs": logprobs, "finish_reason": self.finish_reason}
                return {"choices": [{**choice, "weight_versions": self.spans}]}
            case "/pause" | "/resume":
                self.paused = path == "/pause"
            case "/collective_rpc":
                assert self.paused
                self.folder = body["kwargs"]["weights_path"]
            case "/update_weight_version":
                self.version = body["new_version"]
        return {"weight_version": self.version}


@asynccontextmanager
async def sampling(*servers, **tables):
    async with AsyncExitStack() as stack:
        urls = []
        for server in servers:
            listener = await stack.enter_async_context(await asyncio.start_server(server.serve, "127.0.0.1", 0))
            urls.append(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1/")
        tables["inference"] = {"urls": urls, **tables.get("inference", {})}
        async with remote_sampler({"model": "org/model", **tables}, TOKENIZER) as sampler:
            await sampler.update(weights(0))
            yield sampler


def weights(version):
    return Weights(version, folder=f"/weights/{version}")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def server():
    return StandIn()


pytestmark = pytest.mark.anyio


async def test_the_first_weights_are_always_loaded_and_the_same_ones_not_again(server):
    server.version, server.paused = "0", True
    async with sampling(server) as sampler:
        await sampler.update(weights(0))
    assert (server.folder, server.paused, server.calls.count("/collective_rpc")) == ("/weights/0", False, 1)


async def test_a_server_that_ignores_images_is_refused(server):
    params = SamplingParams(max_tokens=1, images=(ImageSpan(load_image(noise(0)), 0, 1),))
    async with sampling(server) as sampler:
        with pytest.raises(UsageError, match="ignored a prompt's images"):
            await sampler.sample([1], params)


@pytest.mark.parametrize("path", STEPS)
async def test_an_update_survives_a_dropped_connection(server, path):
    async with sampling(server) as sampler:
        server.faults[path] = ["drop"]
        await sampler.update(weights(1))
    assert (server.version, server.folder, server.paused, server.faults) == ("1", "/weights/1", False, {path: []})


@pytest.mark.parametrize("faults", [[500], ["drop"] * 3, pytest.param(["hang"], marks=pytest.mark.integration)])
async def test_a_failed_update_leaves_no_server_paused(server, faults):
    other = StandIn()
    async with sampling(server, other, launch={"startup_seconds": 2.0}) as sampler:
        server.faults["/collective_rpc"], other.faults["/pause"] = list(faults), ["hang"]
        with pytest.raises(RunError, match=r"inference server at http://127\.0\.0\.1"):
            await sampler.update(weights(1))
    assert not server.paused and not other.paused


async def test_a_cancelled_update_leaves_no_server_paused(server):
    async with sampling(server) as sampler:
        server.faults["/collective_rpc"] = ["hang"]
        update = asyncio.create_task(sampler.update(weights(1)))
        await server.hanging.wait()
        update.cancel()
        await asyncio.wait([update])
    assert update.cancelled() and not server.paused


async def test_vllm_is_asked_to_reset_its_cache_and_must_succeed(server):
    server.owner = "vllm"
    async with sampling(server) as sampler:
        server.cache_resets = False
        with pytest.raises(RunError, match="could not reset its KV cache"):
            await sampler.update(weights(1))
    assert (server.folder, server.paused) == ("/weights/0", False)


async def test_only_the_named_servers_sleep_and_an_update_first_wakes_them(server):
    other = StandIn()
    server.owner = other.owner = "vllm"
    async with sampling(server, other) as sampler:
        assert server.calls.index("/wake_up") < server.calls.index("/resume")  # it may have begun asleep
        server.calls, other.calls = [], []
        await sampler.sleep([sampler._replicas[0].url])
        await sampler.update(weights(1))
    assert [path for path in server.calls if path != "/health"][:2] == ["/sleep", "/wake_up"]
    assert not {"/sleep", "/wake_up"} & set(other.calls)


async def test_a_version_that_did_not_arrive_is_an_error(server):
    async def forget():
        server.version = "0"

    async with sampling(server) as sampler:
        server.faults["/resume"] = [forget]
        with pytest.raises(RunError, match='holds the weights "0", not those of step 1'):
            await sampler.update(weights(1))


@pytest.mark.parametrize("label", ["default", "0", "7"])
@pytest.mark.parametrize("then", ["sample", "sample with spans", "update", "repeat"])
async def test_a_server_that_restarted_is_noticed(server, then, label):
    async with sampling(server) as sampler:
        await sampler.update(weights(1))
        server.version = label
        server.spans = [{"version": label, "start": 0, "end": 1}] if "spans" in then else None
        with pytest.raises(RunError, match="restarted"):
            await (sampler.sample([1], PARAMS) if "sample" in then else sampler.update(weights(1 + (then == "update"))))


@pytest.mark.parametrize(("spans", "version"), [(None, 0), ([{"version": "1", "start": 0, "end": 1}], 1)])
async def test_a_reply_that_spans_an_update_gets_the_older_version_unless_the_server_knows(server, spans, version):
    async with sampling(server) as sampler:
        server.faults["/v1/completions"], server.spans = [lambda: sampler.update(weights(1))], spans
        assert (await sampler.sample([1], PARAMS)).versions == [VersionSpan(version, 0, 1)]


async def test_a_busy_server_is_waited_for_and_a_dropped_request_repeated(server):
    async with sampling(server) as sampler:
        server.faults["/v1/completions"] = [429, 429, "drop", 429]
        reply = await sampler.sample([1], SamplingParams(max_tokens=1, temperature=0.5))
    assert reply.logprobs == pytest.approx([-0.1429], abs=1e-4)


async def test_cancelling_a_sample_closes_its_connection(server):
    async with sampling(server) as sampler:
        server.faults["/v1/completions"] = ["hang"]
        sample = asyncio.create_task(sampler.sample([1], PARAMS))
        await server.hanging.wait()
        sample.cancel()
        await asyncio.wait_for(server.hung_up.wait(), 10)


async def test_an_aborted_reply_is_a_failure(server):
    async with sampling(server) as sampler:
        server.finish_reason = "abort"
        with pytest.raises(RolloutError, match="abort"):
            await sampler.sample([1], PARAMS)


async def test_servers_share_the_groups(server):
    other = StandIn()
    async with sampling(server, other, rollout={"group_size": 3}) as sampler:
        server.calls, other.calls = [], []
        await asyncio.gather(*(sampler.sample([1, 1, task], PARAMS) for task in range(3) for _ in range(3)))
    assert [each.calls.count("/v1/completions") for each in (server, other)] == [6, 3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tempered": False}, "--logprobs-mode processed_logprobs"),
        ({"model": "org/other"}, 'serves "org/other"'),
        ({"tokenize": lambda text: [1, 2]}, "tokenizers differ"),
        ({"faults": {"/resume": [404]}}, "VLLM_SERVER_DEV_MODE=1"),
        ({"faults": {"/v1/models": [401]}}, "refused our key"),
    ],
)
async def test_an_unfit_server_is_refused_before_its_weights_are_touched(server, change, message):
    vars(server).update(change)
    with pytest.raises(UsageError, match=message):
        async with sampling(server):
            pass
    assert server.folder is None


@pytest.mark.parametrize(
    ("tables", "key"),
    [
        ({}, "environment"),
        ({"server": {"api_key": "server"}}, "server"),
        ({"server": {"api_key": "server"}, "inference": {"api_key": "inference"}}, "inference"),
    ],
)
async def test_the_most_specific_key_is_sent(server, monkeypatch, tables, key):
    monkeypatch.setenv("STROP_API_KEY", "environment")
    async with sampling(server, **tables):
        assert server.keys == {f"Bearer {key}"}
