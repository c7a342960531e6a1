"""Structured output on the server, on a rollout's URL, and in training."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
import torch

import strop
from strop.algorithms.objective import Objective
from strop.commands.build import build_trainer, load_engine, load_template, open_runner
from strop.commands.config import resolve
from strop.core.errors import NoGrammars
from strop.core.masks import banned_by, expanded
from strop.core.sampler import SamplingParams, Structure
from strop.inference.client.remote import NO_MASKS, read_choice
from tests.chat.scripted import Scripted, assert_token_exact
from tests.reference_gradient import OBJECTIVE, TEMPERATURE, assert_gradient_matches
from tests.runs import small_run
from tests.server.served import HI, served
from tests.server.test_gateway import ADD, END, ask, run_agent
from tests.tiny import VOCABULARY, reference

PROPERTIES = {
    "name": {"type": "string", "maxLength": 5, "format": "unheard-of"},
    "format": {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES], "additionalProperties": False}
STRICT = {"type": "function", "function": {"name": "save", "parameters": SCHEMA, "strict": True}}


def shaped(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


@pytest.fixture(scope="module")
def http(tiny):
    with served(tiny()) as client:
        yield client


def chat(http, **body):
    return http.post("/v1/chat/completions", json={"messages": HI, "max_tokens": 400, "seed": 0, **body})


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0}, {"top_k": 3, "repetition_penalty": 1.3}], ids=str)
def test_a_random_model_writes_what_fits_the_schema(http, sampling):
    for choice in chat(http, n=6, **shaped(SCHEMA), **sampling).json()["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "save"}}])
@pytest.mark.parametrize("strict", [True, False])
def test_a_forced_call_has_valid_arguments(http, choice, strict):
    tool = {"type": "function", "function": STRICT["function"] | {"strict": strict}}
    for each in chat(http, n=4, tools=[tool], tool_choice=choice, parallel_tool_calls=False).json()["choices"]:
        (call,) = each["message"]["tool_calls"]
        assert (each["finish_reason"], call["function"]["name"]) == ("tool_calls", "save")
        jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def test_a_free_reply_in_the_same_batch_is_unchanged_and_a_stream_adds_up(http):
    alone, whole = chat(http, max_tokens=40).json(), chat(http, **shaped(SCHEMA)).json()
    with ThreadPoolExecutor() as pool:
        streamed = pool.submit(chat, http, stream=True, **shaped(SCHEMA))
        assert chat(http, max_tokens=40).json()["choices"] == alone["choices"]
    chunks = [json.loads(line[6:]) for line in streamed.result().text.splitlines() if line.startswith("data: {")]
    text = "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)
    assert text == whole["choices"][0]["message"]["content"]


def test_the_other_apis_and_json_object_reach_the_grammar(http):
    expected = chat(http, **shaped(SCHEMA)).json()["choices"][0]["message"]["content"]
    form = {"format": {"type": "json_schema", "name": "reply", "schema": SCHEMA}}
    response = http.post("/v1/responses", json={"input": HI, "text": form, "seed": 0}).json()
    message = http.post("/v1/messages", json={"messages": HI, "output_config": form, "seed": 0}).json()
    assert response["output"][0]["content"][0]["text"] == message["content"][0]["text"] == expected
    for choice in chat(http, n=4, max_tokens=5, response_format={"type": "json_object"}).json()["choices"]:
        assert choice["message"]["content"].lstrip().startswith("{")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


CHAIN = {"$defs": {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(6000)} | {"d6000": {}}, "$ref": "#/$defs/d0"}
UNIQUE = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
REFUSED = {
    "nested more than 48": shaped(nested(50)),
    "the limit is 262,144": shaped({"enum": [str(n) for n in range(40_000)]}),
    "more than 512 properties": shaped({"properties": {str(n): {} for n in range(513)}}),
    "6,001 references": shaped(CHAIN),
    "uniqueItems": shaped(UNIQUE),
    "Unsatisfiable": shaped({"type": "integer", "minimum": 2, "maximum": 1}),
    "needs json_schema.schema": {"response_format": {"type": "json_schema"}},
    'tool "f"': {"tools": [{"type": "function", "function": {"name": "f", "parameters": UNIQUE, "strict": True}}]},
    "min_tokens": {"min_tokens": 5, **shaped(SCHEMA)},
    "prefilled": {
        "messages": [*HI, {"role": "assistant", "content": "a"}],
        "continue_final_message": True,
        **shaped({}),
    },
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_enforced_is_refused(http, words):
    response = chat(http, stream=True, **REFUSED[words])
    assert response.status_code == 400 and words in response.json()["error"]["message"]


@pytest.mark.parametrize("sampling", [{"min_tokens": 5}, {"ignore_eos": True}], ids=str)
def test_a_forced_call_is_prefilled_where_no_grammar_can_apply(http, sampling):
    body = {"tools": [STRICT], "max_tokens": 5, "return_token_ids": True, **sampling}
    forced, free = (chat(http, tool_choice=choice, **body).json() for choice in ("required", "auto"))
    added = http.post("/detokenize", json={"tokens": forced["prompt_token_ids"][len(free["prompt_token_ids"]) :]})
    assert added.json()["prompt"].startswith('<tool_call>\n{"name": "save')
    assert len(forced["choices"][0]["token_ids"]) == 5


def test_a_grammar_that_reaches_a_dead_end_fails_only_its_own_request(http):
    with ThreadPoolExecutor() as pool:
        other = pool.submit(chat, http, **shaped(SCHEMA))
        response = chat(http, **shaped({"$ref": "#"}))
    assert response.status_code == 400 and "cannot be enforced" in response.text
    assert other.result().status_code == 200


@pytest.mark.parametrize("parameters", [UNIQUE, {"properties": 3}, CHAIN], ids=["keyword", "malformed", "deep"])
def test_a_tool_that_is_not_strict_can_always_be_forced(http, parameters):
    body = {"tools": {"f": parameters}, "must_call": ["f"]}
    assert http.post("/v1/completions", json={"prompt": "a", "structure": body}).status_code == 200


WORDS = ["ab", "ac", "b"]
LANGUAGE = [f'{lines}{space}"{word}"' for lines in ("", "\n", "\n\n") for space in ("", " ") for word in WORDS]


async def mixed(task, chat):
    """A constrained and a free reply to one prompt, and a reply of the other kind after each."""
    async with chat.base_url() as url, openai.AsyncOpenAI(base_url=url, api_key="any") as client:
        options = [shaped({"enum": WORDS}), {"max_tokens": 3}]
        for first, second in (options, options[::-1]):
            await ask(client, [*HI, await ask(client, **first), {"role": "user", "content": "More"}], **second)


def test_the_gradient_is_that_of_transformers_over_the_allowed_tokens(tiny, monkeypatch):
    monkeypatch.setattr("strop.trainer.gradient.CHUNK_LOGITS", VOCABULARY * 5)
    tables = {"objective": OBJECTIVE, "rollout": {"temperature": TEMPERATURE}}
    config, _ = resolve({"model": str(tiny()), "device": "cpu", "dtype": "float32", **tables})
    template, trainer = load_template(config), build_trainer(config)
    env = strop.Env([strop.Task("Hi")], rollout=mixed, rewards=[lambda trace: trace.sampled_tokens])

    async def step():
        async with open_runner(config, load_engine(config, template.tokenizer), template) as runner:
            group = await runner.group("env", env, env.tasks[0], 4, 0)
        batch = Objective(config.objective, 16, TEMPERATURE).plan([group]).batch
        return batch, await trainer.forward_backward(batch)

    batch, output = asyncio.run(step())
    replies = [[*template.tokenizer.encode(text), template.tokenizer.eos_token_id] for text in LANGUAGE]

    def to_the_language(sample, logits):
        bias, so_far = torch.zeros(len(sample.trained), VOCABULARY), []
        for row, mask in enumerate(expanded(sample.allowed)):
            if mask:
                bias[row] = -torch.inf
                bias[row, [reply[len(so_far)] for reply in replies if reply[: len(so_far)] == so_far]] = 0
                assert banned_by(mask, VOCABULARY).tolist() == bias[row].isinf().tolist()
                so_far.append(sample.token_ids[sample.trained[row]])
        assert so_far in replies and not bias.isinf().any(1).all()
        return logits + bias

    assert_gradient_matches(trainer, batch, output, reference(tiny()), to_the_language)


AGENT = f"""
import openai
import strop


async def rollout(task, chat):
    async with chat.base_url() as url, openai.AsyncOpenAI(base_url=url, api_key="any") as client:
        for options in ({shaped(SCHEMA)}, {{"max_tokens": 3}}, {{"tools": [{STRICT}], "tool_choice": "required"}}):
            await client.chat.completions.create(model="any", messages=task.messages, **options)


def load():
    return strop.Env([strop.Task("Hi")], rollout=rollout, rewards=[lambda trace: sum(trace.nodes[-1].logprobs) / 99])
"""


@pytest.mark.integration
@pytest.mark.parametrize("where", ["inline", "processes", "top_p"])
def test_a_run_is_on_policy(tiny, tmp_path, where):
    (tmp_path / "agent.py").write_text(AGENT)
    config = small_run(tmp_path, tiny(), steps=1, env=[{"name": f"{tmp_path / 'agent.py'}:load"}])
    config["rollout"] = {
        "groups_per_step": 1,
        "group_size": 4,
        "max_tokens": 40,
        "top_p": 0.9 if where == "top_p" else 1,
    }
    config["launch"] = {"mode": "processes", "env_workers": 1} if where == "processes" else {}
    step = strop.rl(config).metrics[-1]
    assert step["mismatch_kl"] < 1e-6 and step["grad_norm"] > 0 and not step["errors"]


def test_a_server_that_ignores_the_structure_is_noticed(http):
    choice = http.post("/v1/completions", json={"prompt": "a", "logprobs": 0, "return_token_ids": True}).json()
    with pytest.raises(NoGrammars):
        read_choice(choice["choices"][0], SamplingParams(16, structure=Structure(SCHEMA)))


class WithoutGrammars(Scripted):
    async def sample(self, prompt_ids, params):
        if params.structure:
            raise NoGrammars(NO_MASKS)
        return await super().sample(prompt_ids, params)


def test_without_grammars_tools_work_unconstrained_and_a_schema_is_refused():
    async def agent(client):
        assert (await ask(client, tools=[STRICT])).content == "Free"
        assert (await ask(client, tools=[ADD], tool_choice="required")).tool_calls[0].function.name == "add"
        with pytest.raises(openai.BadRequestError, match="needs strop's own engine"):
            await ask(client, **shaped(SCHEMA))

    trace, sampler = run_agent(agent, ["Free" + END, " {}}\n</tool_call>" + END], sampler=WithoutGrammars)
    assert "needs strop's own engine" in trace.error.message
    assert_token_exact(trace, sampler)
