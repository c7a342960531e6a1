"""Images through every route, with the model and the processor of `transformers` as the oracle."""

import asyncio
import base64
import io
import socket
import threading

import httpx
import openai
import pytest
import torch
from PIL import Image

import strop
from strop.chat.template import Template
from strop.commands.build import open_runner
from strop.commands.config import Config
from strop.core import images
from strop.core.images import load_image
from strop.model.loading import load_processor, load_tokenizer
from strop.server.settings import ServerSettings
from tests.chat.scripted import Scripted, assert_token_exact
from tests.server.served import HI, served
from tests.tiny_vision import Reference, asking, noise

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
PICTURES = [noise(0), noise(1, (24, 24))]
URLS = [load_image(picture).url for picture in PICTURES]
QUESTION = asking("Compare", PICTURES[0], "with\nthis:", PICTURES[1])


@pytest.fixture(scope="module")
def http(tiny_vision):
    with served(tiny_vision()) as client:
        yield client


@pytest.fixture(scope="module")
def reference(tiny_vision):
    return Reference(tiny_vision())


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part(route, item):
    """A text or a data URL, in the route's format."""
    if not item.startswith("data:"):
        return {"type": "input_text" if route == RESPONSES else "text", "text": item}
    source = {"type": "base64", "media_type": "image/png", "data": item.partition(",")[2]}
    return {
        RESPONSES: {"type": "input_image", "image_url": item, "detail": "auto"},
        MESSAGES: {"type": "image", "source": source},
    }.get(route, {"type": "image_url", "image_url": {"url": item, "detail": "auto"}})


def parts(route, *items):
    return [part(route, item) for item in items]


def question(route):
    return [{"role": "user", "content": parts(route, "Compare", URLS[0], "with", "this:", URLS[1])}]


def post(http, route, messages, **options):
    body = {"input" if route == RESPONSES else "messages": messages, "max_tokens": 8, "seed": 1}
    return http.post(route, json=body | options)


def text_of(route, response):
    assert response.status_code == 200, response.text
    if route == CHAT:
        return response.json()["choices"][0]["message"]["content"]
    return (response.json()["output"][0] if route == RESPONSES else response.json())["content"][0]["text"]


def test_the_openai_client_gets_the_log_probabilities_of_transformers(http, reference):
    options = {"model": "", "max_tokens": 6, "n": 2, "logprobs": True, "extra_body": {"return_token_ids": True}}
    with openai.OpenAI(base_url=f"{http.url}/v1", api_key="any") as client:
        response = client.chat.completions.create(messages=question(CHAT), **options)
    prompt = reference.prompt_ids([QUESTION])
    assert response.prompt_token_ids == prompt
    for choice in response.choices:
        expected = reference.logprobs(prompt + choice.token_ids, PICTURES)[len(prompt) - 1 :]
        found = torch.tensor([token.logprob for token in choice.logprobs.content])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_every_route_builds_the_same_prompt(http, reference):
    prompt = reference.prompt_ids([QUESTION])
    assert post(http, "/tokenize", question(CHAT)).json()["tokens"] == prompt
    assert post(http, f"{MESSAGES}/count_tokens", question(MESSAGES)).json() == {"input_tokens": len(prompt)}
    replies = {text_of(route, post(http, route, question(route))) for route in (CHAT, RESPONSES, MESSAGES)}
    assert replies == {text_of(CHAT, post(http, f"{CHAT}/tokens", question(CHAT), tokens=prompt))}


def test_a_tool_result_may_hold_an_image(http):
    def histories(url):
        call = {"name": "look", "arguments": "{}"}
        use = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": parts(MESSAGES, "Here", url)}
        return {
            CHAT: [
                {"role": "assistant", "tool_calls": [{"id": "1", "function": call}]},
                {"role": "tool", "tool_call_id": "1", "content": parts(CHAT, "Here", url)},
            ],
            RESPONSES: [
                {"type": "function_call", "call_id": "1", **call},
                {"type": "function_call_output", "call_id": "1", "output": parts(RESPONSES, "Here", url)},
            ],
            MESSAGES: [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}],
        }.items()

    first, second = (
        {text_of(route, post(http, route, HI + history)) for route, history in histories(url)}
        for url in (URLS[0], load_image(Image.new("RGB", PICTURES[0].size, "red")).url)
    )
    assert len(first) == len(second) == 1 and first != second


def test_no_url_is_fetched_and_no_file_is_read(http, tmp_path):
    PICTURES[0].save(path := tmp_path / "private.png")
    with socket.create_server(("127.0.0.1", 0)) as listening:
        for name in (str(path), path.as_uri(), f"http://127.0.0.1:{listening.getsockname()[1]}/a.png"):
            layouts = [
                *({"type": "image_url", "image_url": each} for each in (name, {"url": name}, {"path": name})),
                *({"type": kind, key: name} for kind in ("image", "image_url") for key in ("image", "url", "path")),
                *({"type": "input_image", key: name} for key in ("image_url", "file_id")),
                {"type": "image", "source": {"type": "url", "url": name}},
            ]
            for route in (CHAT, RESPONSES, MESSAGES, "/tokenize"):
                for layout in layouts:
                    assert post(http, route, [{"role": "user", "content": [layout]}]).status_code == 400, layout
            body = {"prompt": [1], "images": [{"url": name, "start": 0, "end": 1}]}
            assert "fetches no URL and reads no file" in http.post("/v1/completions", json=body).text
            # Beside a data URL, another key is not looked at.
            both = {**part(CHAT, URLS[1]), "image": name}
            counts = [
                post(http, "/tokenize", [{"role": "user", "content": [each]}]).json()["count"]
                for each in (both, part(CHAT, URLS[1]))
            ]
            assert counts[0] == counts[1]
        listening.setblocking(False)
        with pytest.raises(BlockingIOError):
            listening.accept()


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_bad_image_is_refused_and_the_server_goes_on(http, route, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    noise(2, (40, 40)).save(large := io.BytesIO(), "PNG")
    for role, urls, words in [
        ("user", ["data:image/png;base64,a"], "base64"),
        ("user", [data_url(b"text")], "damaged"),
        ("user", [data_url(load_image(PICTURES[0]).data[:200])], "damaged"),
        ("user", [data_url(large.getvalue())], "40 × 40 pixels"),
        ("user", URLS[:1] * 65, "the limit is 64"),
        ("assistant", URLS[:1], "message of the assistant"),
    ]:
        response = post(http, route, [*HI, {"role": role, "content": parts(route, "See", *urls)}])
        assert response.status_code == 400 and words in response.json()["error"]["message"]
    assert text_of(route, post(http, route, question(route)))


@pytest.mark.parametrize(
    ("prompt", "start", "end", "words"),
    [([1] * 99, 0, 5, "hold 5 placeholders"), ([1] * 9, -1, 99, "hold 0 placeholders"), ("Hi", 0, 1, "token ids")],
)
def test_a_span_must_hold_its_images_placeholders(http, prompt, start, end, words):
    body = {"prompt": prompt, "images": [{"url": URLS[0], "start": start, "end": end}]}
    response = http.post("/v1/completions", json=body)
    assert response.status_code == 400 and words in response.text


def test_a_text_model_refuses_images(tiny):
    with served(tiny()) as http:
        responses = [post(http, route, question(route)) for route in (CHAT, RESPONSES, MESSAGES)]
        body = {"prompt": [1], "images": [{"url": URLS[0], "start": 0, "end": 1}]}
        responses.append(http.post("/v1/completions", json=body))
    assert all(each.status_code == 400 and "only text" in each.text for each in responses)


def test_a_large_photo_is_admitted_unless_the_user_has_set_a_limit(http):
    url = data_url(load_image(PICTURES[0]).data + bytes(7 * 2**20))
    assert post(http, "/tokenize", [{"role": "user", "content": parts(CHAT, url)}]).status_code == 200
    assert ServerSettings(max_body_mib=8).for_images().max_body_mib == 8


def test_other_requests_are_served_while_an_image_is_decoded(http, monkeypatch):
    decode, began, answered, waited = images._decoded, threading.Event(), threading.Event(), []

    def slowly(*arguments):
        began.set()
        waited.append(answered.wait(10))
        return decode(*arguments)

    monkeypatch.setattr(images, "_decoded", slowly)
    messages = [{"role": "user", "content": parts(CHAT, data_url(load_image(PICTURES[0]).data + b"new"))}]
    (thread := threading.Thread(target=post, args=(http, "/tokenize", messages))).start()
    assert began.wait(10) and post(http, CHAT, HI).status_code == 200
    answered.set()
    thread.join()
    assert waited == [True]


@pytest.mark.parametrize("route", [CHAT, RESPONSES, MESSAGES])
def test_a_rollouts_url_keeps_the_sampled_ids_between_images(tiny_vision, route):
    tokenizer = load_tokenizer(tiny_vision())
    template = Template(tokenizer, processor=load_processor(tiny_vision()))
    sampler = Scripted(tokenizer, [" One<end_of_utterance>", " Two<end_of_utterance>"])

    async def rollout(task, chat):
        async with chat.base_url() as url, openai.AsyncOpenAI(base_url=url, api_key="any", max_retries=0) as client:
            messages = []
            for image in URLS:
                messages.append({"role": "user", "content": parts(route, "Look", image)})
                body = {"input" if route == RESPONSES else "messages": messages}
                response = await client.post(route.removeprefix("/v1"), body=body, cast_to=httpx.Response)
                messages.append({"role": "assistant", "content": text_of(route, response)})

    async def run():
        env = strop.Env([strop.Task("Hi")], rollout=rollout, rewards=[lambda trace: 1.0])
        async with open_runner(Config(), sampler, template) as runner:
            return (await runner.group("env", env, env.tasks[0], 1, 0)).traces[0]

    trace = asyncio.run(run())
    assert trace.reward == 1.0, trace.error
    assert_token_exact(trace, sampler)
    first = [*sampler.prompts[0], *sampler.completions[0].token_ids]
    assert list(sampler.prompts[1][: len(first)]) == first
    assert [span.image.url for span in sampler.params[1].images] == URLS
