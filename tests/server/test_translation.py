"""The Responses and Messages APIs. Chat completions are the oracle for prompts, and OpenAI's types for formats."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from strop.core.errors import RolloutError
from strop.server.errors import ApiError
from strop.server.translation import ConversationStore
from tests.chat.scripted import assert_token_exact
from tests.server.served import ADD, HI, PARAMETERS, served
from tests.server.test_gateway import CALL, END, run_agent

RESPONSES, MESSAGES, COUNT = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
ADD_FUNCTION = {"type": "function", **ADD["function"]}
ADD_TOOL = {"name": "add", "description": "Add one.", "input_schema": PARAMETERS}
THOUGHT = "<think>\nHm.\n</think>\n\n"


@pytest.fixture(scope="module")
def http(tiny):
    with served(tiny(max_position_embeddings=2048), max_body_mib=1, api_key="secret") as client:
        client.headers["x-api-key"] = "secret"
        yield client


def events_of(text):
    """The events of a stream, each of which must be named for its type."""
    pairs = [block.split("\n") for block in text.removesuffix("\n\n").split("\n\n")]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return events


def message_of(events):
    """Add up a stream from /v1/messages, as Anthropic documents it."""
    start, *blocks, delta, stop = events
    assert [each["type"] for each in (start, delta, stop)] == ["message_start", "message_delta", "message_stop"]
    content = start["message"]["content"]
    for event in blocks:
        if event["type"] == "content_block_start":
            content.append(event["content_block"])
        assert event["index"] == len(content) - 1
        for key, text in event.get("delta", {}).items():
            if key == "partial_json":
                content[-1]["input"] = json.loads(text)
            elif key != "type":
                content[-1][key] += text
    return start["message"] | delta["delta"] | {"usage": delta["usage"]}


async def send(client, stream=False, **body):
    text = await client.post("messages", body={"max_tokens": 500, "stream": stream, **body}, cast_to=str)
    return message_of(events_of(text)) if stream else json.loads(text)


def test_a_conversation_has_the_same_reply_in_each_api(http):
    options, arguments = {"seed": 1, "ignore_eos": True, "temperature": 0.05}, '{"a": 1}'
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": arguments}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HI,
        {"role": "assistant", "content": "Well.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "2"},
        {"role": "user", "content": "So?"},
    ]
    chat = http.post("/v1/chat/completions", json={"messages": messages, "tools": [ADD], "max_tokens": 40, **options})
    text, usage = chat.json()["choices"][0]["message"]["content"], chat.json()["usage"]
    assert len(text) > 10

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Well."}]},
        {"type": "function_call", "call_id": "c1", "name": "add", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c1", "output": "2"},
        messages[-1],
    ]
    body = {"instructions": "Be brief.", "input": items, "tools": [ADD_FUNCTION], "max_output_tokens": 40, **options}
    whole = Response.model_validate(http.post(RESPONSES, json=body).json())
    assert (whole.output_text, whole.usage.total_tokens) == (text, usage["total_tokens"])
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    events = events_of(http.post(RESPONSES, json=body | {"stream": True}).text)
    assert "".join(event.get("delta", "") for event in events) == text

    use = {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 1}}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "2"}]}
    turns = [
        *HI,
        {"role": "assistant", "content": [{"type": "text", "text": "Well."}, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "So?", "cache_control": {"type": "ephemeral"}}]},
    ]
    body = {"system": "Be brief.", "messages": turns, "tools": [ADD_TOOL], "max_tokens": 40, **options}
    streamed = message_of(events_of(http.post(MESSAGES, json=body | {"stream": True}).text))
    for message in (http.post(MESSAGES, json=body).json(), streamed):
        assert (message["content"], message["stop_reason"]) == ([{"type": "text", "text": text}], "max_tokens")
        assert message["usage"] == {"input_tokens": usage["prompt_tokens"], "output_tokens": 40}
    assert http.post(COUNT, json=body).json() == {"input_tokens": usage["prompt_tokens"]}


@pytest.mark.parametrize("called", [False, True])
def test_a_schema_binds_the_answer_or_the_arguments_of_a_forced_call(http, called):
    schema = {"type": "object", "properties": {"a": {"enum": [7, 8]}}, "required": ["a"], "additionalProperties": False}
    response = {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}}
    message = {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    if called:
        add, choice = {"name": "add", "strict": True}, {"type": "function", "name": "add"}
        response = {"tools": [{"type": "function", **add, "parameters": schema}], "tool_choice": choice}
        message = {"tools": [{**add, "input_schema": schema}], "tool_choice": choice | {"type": "tool"}}
    (item,) = http.post(RESPONSES, json={"input": "Hi", "seed": 0, **response}).json()["output"]
    reply = http.post(MESSAGES, json={"messages": HI, "seed": 0, **message}).json()
    (block,) = reply["content"]
    value = json.loads(item["arguments"] if called else item["content"][0]["text"])
    assert value == (block["input"] if called else json.loads(block["text"])) and value in ({"a": 7}, {"a": 8})
    assert http.post(COUNT, json={"messages": HI, **message}).json()["input_tokens"] == reply["usage"]["input_tokens"]


def test_a_streamed_response_has_openais_events_in_order():
    events = []

    async def agent(client):
        body = {"input": "Hi", "tools": [ADD_FUNCTION], "stream": True}
        events.extend(events_of(await client.post("responses", body=body, cast_to=str)))

    trace, sampler = run_agent(agent, [f"{THOUGHT}So.\n{CALL}{END}"], "qwen3")
    assert trace.error is None

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def part(kind):
        return item("content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    kinds = ["created", "in_progress", *part("reasoning_text"), *part("output_text"), *call, "completed"]
    typed = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [(event.sequence_number, event.type) for event in typed] == [*enumerate(f"response.{k}" for k in kinds)]
    response = typed[-1].response
    reasoning, _, call = response.output
    assert (reasoning.content[0].text, response.output_text, json.loads(call.arguments)) == ("Hm.", "So.", {"a": 1})
    assert response.usage.output_tokens_details.reasoning_tokens == len(sampler.tokenizer.encode(THOUGHT.strip()))


def test_previous_response_id_continues_without_the_instructions():
    async def agent(client):
        options = {"model": "any", "tools": [ADD_FUNCTION]}
        first = await client.responses.create(input="Hi", instructions="Be brief.", **options)
        result = [{"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "2"}]
        options |= {"input": result, "previous_response_id": first.id}
        unstored = await client.responses.create(instructions="Be brief.", store=False, **options)
        with pytest.raises(openai.BadRequestError) as refused:
            await client.responses.create(**options | {"previous_response_id": unstored.id})
        assert refused.value.code == "previous_response_not_found"
        await client.responses.create(**options)

    trace, sampler = run_agent(agent, [THOUGHT + CALL + END, *[THOUGHT + "Two" + END] * 2], "qwen3")
    assert (trace.error, len(trace.branches)) == (None, 2)
    first, second, third = map(sampler.tokenizer.decode, sampler.prompts)
    assert second.startswith(first + THOUGHT + CALL)
    assert "Be brief." in second and "Be brief." not in third and "Hi" in third and "Hm." in third
    assert_token_exact(trace, sampler)


def test_the_store_drops_the_least_recently_used():
    store, conversation = ConversationStore(1), {"messages": "a" * 400_000}
    store.put("a", conversation)
    store.put("b", conversation)
    store.get("a", 400, "id", "")
    store.put("c", conversation)
    assert store.get("a", 400, "id", "") == store.get("c", 400, "id", "") == conversation
    with pytest.raises(ApiError, match="1 MiB"):
        store.get("b", 400, "id", "")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thread", [False, True])
@pytest.mark.parametrize("call", [CALL, CALL.replace("1}", "1"), CALL.replace("1", "NaN")], ids=["good", "cut", "nan"])
def test_a_messages_loop_is_one_branch_even_if_a_call_is_malformed(call, thread, stream):
    async def agent(client):
        start = {"messages": HI, "system": "Be brief.", "tools": [ADD_TOOL], "thinking": {"type": "enabled"}}
        first = await send(client, stream, **start, thread={"type": "create"} if thread else None)
        thinking, use = first["content"]
        assert (thinking["thinking"], first["stop_reason"]) == ("Hm.", "tool_use")
        assert list(use["input"]) == ["a" if call == CALL else "INVALID_JSON"]
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": "2"}]}
        by_id = {"messages": [result], "thread": {"type": "continue", "previous_message_id": first["id"]}}
        second = await send(client, stream, **by_id if thread else start | {"messages": [*HI, first, result]})
        assert (second["content"][-1]["text"], second["stop_reason"]) == ("Two", "end_turn")

    trace, sampler = run_agent(agent, [THOUGHT + call + END, THOUGHT + "Two" + END], "qwen3")
    assert (trace.error, len(trace.branches)) == (None, 1)
    assert_token_exact(trace, sampler)


def test_a_final_assistant_message_is_continued_up_to_a_stop_sequence():
    async def agent(client):
        messages = [*HI, {"role": "assistant", "content": "It is"}]
        rest = await send(client, messages=messages, stop_sequences=["?", "!"])
        assert (rest["content"][0]["text"], rest["stop_reason"], rest["stop_sequence"]) == (" 4", "stop_sequence", "!")
        assert (await send(client, messages=[*messages, rest, *HI]))["content"] == []

    trace, sampler = run_agent(agent, [" 4!", END])
    assert (trace.error, trace.messages[1].content) == (None, "It is 4")
    assert_token_exact(trace, sampler)


def test_disabled_thinking_reaches_the_template():
    async def agent(client):
        await send(client, messages=HI, thinking={"type": "disabled"})

    _, sampler = run_agent(agent, ["Yes" + END], "qwen3")
    assert sampler.tokenizer.decode(sampler.prompts[0]).endswith("</think>\n\n")


@pytest.mark.parametrize(("limit", "reward"), [(2, 1.0), (100, None)])
def test_an_agent_that_raises_after_an_incomplete_response_is_scored(limit, reward):
    async def agent(client):
        await client.responses.create(model="any", input="Hi", max_output_tokens=limit)
        raise RolloutError("The agent's program failed.")

    trace, _ = run_agent(agent, ["Well, so" + END])
    assert (trace.reward, trace.truncated) == (reward, bool(reward))


@pytest.mark.parametrize(
    ("path", "fields", "status", "words"),
    [
        (RESPONSES, {"tools": [{"type": "web_search"}]}, 400, 'tools.0: the type "web_search" is not supported'),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, 400, "file_search"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, 400, "item_reference"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, 400, "fetches no URL"),
        (RESPONSES, {"input": []}, 400, "input is missing or empty"),
        (RESPONSES, {"truncation": "auto"}, 400, "truncation"),
        (RESPONSES, {"background": True}, 400, "background"),
        (RESPONSES, {"conversation": "conv_1"}, 400, "conversation"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, 400, "logprobs"),
        (RESPONSES, {"n": 2}, 400, '"n"'),
        (RESPONSES, {"input": "a" * 3000, "stream": True}, 400, "context_length_exceeded"),
        (RESPONSES, {"input": "a" * 2**20}, 413, "server.max_body_mib"),
        (RESPONSES, {"deep": json.loads("[" * 70 + "]" * 70)}, 400, "nested"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, 400, "web_search_20250305"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, 400, '"document" is not'),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, 400, "mcp_servers"),
        (MESSAGES, {"system": "a" * 3000, "stream": True}, 400, "prompt is too long"),
        (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "a"}}, 404, "thread_not_found"),
        (MESSAGES, {"system": "a" * 2**20}, 413, "request_too_large"),
        (COUNT, {"system": "a" * 2**20}, 413, "request_too_large"),
        (COUNT, {"system": "a" * 900_000}, 400, "prompt is too long"),
        (COUNT, {"messages": []}, 400, "invalid_request_error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_why_in_its_apis_format(http, path, fields, status, words):
    response = http.post(path, json={"input": "Hi", "messages": HI, **fields})
    assert (response.status_code, response.json().get("type")) == (status, None if path == RESPONSES else "error")
    assert words in str(response.json()["error"])


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES, COUNT])
def test_a_wrong_key_is_refused(http, path):
    response = http.post(path, json={"input": "Hi", "messages": HI}, headers={"x-api-key": "secre"})
    assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")


def test_requests_are_queued_within_the_limit_and_an_abort_is_an_error_event(tiny):
    body = {"input": "Hi", "messages": HI, "stream": True, "ignore_eos": True}
    with (
        served(tiny(max_position_embeddings=2**15), max_requests=2) as http,
        http.stream("POST", RESPONSES, json=body) as one,
        http.stream("POST", MESSAGES, json=body) as other,
    ):
        http.post("/pause?mode=keep")
        for path in (RESPONSES, MESSAGES, COUNT):
            assert http.post(path, json=body).json()["error"]["type"] == "rate_limit_error"
        http.post("/pause?mode=abort")
        for response in (one, other):
            last = events_of(response.read().decode())[-1]
            assert last["type"] == "error" and "aborted" in last["error"]["message"]
