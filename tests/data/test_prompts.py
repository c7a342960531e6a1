import json

import numpy as np
import pytest

from strop.data.conversations import conversations_of
from strop.data.prompts import prompt_of
from strop.data.rows import Row
from strop.data.tasks import InvalidRow


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def as_task(values):
    prompt = prompt_of(Row({**values, "answer": "Rome"}, "here"))
    return chat(prompt) if isinstance(prompt, str) else prompt


def as_example(values):
    return conversations_of(Row({**values, "response": "Rome"}, "here"))[0].messages[:-1]


both_readers = pytest.mark.parametrize("read", [as_task, as_example])
TURNS = chat("Hi.", "Hello.", "Where?")


def spelled(write):
    return [write(turn["role"], turn["content"]) for turn in TURNS]


@both_readers
@pytest.mark.parametrize(
    "values",
    [
        {"conversations": spelled(lambda role, text: {"from": role.replace("user", "human"), "value": text})},
        {"prompt": spelled(lambda role, text: {"Speaker": role.upper(), "text": text})},
        {"prompt": spelled(lambda role, text: {"role": role, "content": [{"type": "text", "content": text}]})},
        {"prompt": spelled(lambda role, text: {"role": role, "content": [{"type": "text", "value": text}]})},
        {"prompt": spelled(lambda role, text: {"role": role, "content": [text[:2], text[2:]]})},
        {
            "contents": spelled(
                lambda role, text: {"role": role.replace("assistant", "model"), "parts": [{"text": text}]}
            )
        },
        {"prompt": spelled(lambda role, text: [role, text])},
        {"prompt": str(np.array(TURNS))},
        {"input": {"messages": TURNS}},
        {"prompt": "\n\nHuman: Hi.\n\nAssistant: Hello.\n\nHuman: Where?\n\nAssistant:"},
        {"instruction": "Where?", "input": "", "history": [["Hi.", "Hello."]]},
        {"query": "Where?", "history": json.dumps([["Hi.", "Hello."]])},
        {"question": "Where?", "chat_history": TURNS[:2]},
        {"question": "Where?", "history": [{"user": "Hi.", "bot": None, "assistant": "Hello."}]},
    ],
)
def test_tasks_and_examples_read_the_same_layouts(read, values, caplog):
    assert read(values) == TURNS
    assert read({**values, "system_prompt": "Be brief."}) == chat("Hi.", "Hello.", "Where?", system="Be brief.")
    assert not caplog.text


@both_readers
@pytest.mark.parametrize(
    ("values", "text"),
    [
        ({"question": "Where?", "passage": "Ann is in Rome."}, "Ann is in Rome.\n\nWhere?"),
        ({"instruction": "Where?", "context": ["Ann left.", "For Rome."]}, "Ann left.\n\nFor Rome.\n\nWhere?"),
        ({"prompt": chat("Where?"), "context": "Ann is in Rome."}, "Ann is in Rome.\n\nWhere?"),
        ({"instruction": "Name the city.", "input": "city"}, "Name the city.\n\ncity"),
        ({"prompt": "Name the city.", "input": "Ann is in Rome."}, "Name the city.\n\nAnn is in Rome."),
        ({"instruction": "Be exact.", "question": "Where?"}, "Be exact.\n\nWhere?"),
        ({"prompt": "Ann is in\nRome. Where?", "context": "Ann is in Rome."}, "Ann is in\nRome. Where?"),
        ({"question": "Where?", "input": "Q: Where? A:", "context": "", "images": [], "history": "[]"}, "Where?"),
        ({"question": '[{"from": "Oslo", "value": 3}]'}, '[{"from": "Oslo", "value": 3}]'),
    ],
)
def test_a_context_or_input_reaches_the_prompt_once(read, values, text, caplog):
    assert read(values) == chat(text)
    assert "not used" not in caplog.text


@both_readers
@pytest.mark.parametrize(
    "values",
    [
        {"question": "Where?", "videos": ["map.mp4"]},
        {"question": "Where?", "audio": {"bytes": b"RIFF"}},
        {"question": "<video>Where?", "video": "00017"},
        {"prompt": [{"role": "user", "content": "Where?", "audios": ["aGk="]}]},
        {"prompt": [{"role": "user", "content": [{"type": "video", "text": ""}, {"type": "text", "text": "Where?"}]}]},
    ],
)
def test_a_row_with_a_video_or_a_sound_is_invalid(read, values):
    with pytest.raises(InvalidRow, match=r"(video|audio).* only text and images"):
        read(values)


def test_one_warning_for_a_file_names_the_columns_that_are_not_used(caplog):
    values, reported = {"question": "Sum?", "table": [[1, 2]], "context": {"id": 3}, "level": 2}, set()
    assert [prompt_of(Row(values, f"row {n}", reported)) for n in (1, 2)] == ["Sum?"] * 2
    (message,) = caplog.messages
    assert message.startswith('row 1: these columns are not used: "table", "context".')


def test_messages_in_openais_layout_keep_their_keys_and_order():
    messages = [{"content": "Be brief.", "role": "developer"}, {"content": "Where?", "userId": 7, "role": "user"}]
    assert json.dumps(as_task({"prompt": messages})) == json.dumps(messages)


@pytest.mark.parametrize(
    ("column", "reply", "is_kept"),
    [
        ("prompt", "Let me see.\n<think>\n", True),
        ("prompt", "Let us think step by step.", True),
        ("prompt", "Step 1:", True),
        ("prompt", "It is Rome.", False),
        ("prompt", r"So \boxed{Oslo}.", False),
        ("messages", "<think>", True),
        ("messages", "The capital of Italy.", False),
        ("messages", "<think>" + "It must be Rome. " * 20, False),
    ],
)
def test_a_prefill_is_kept_and_a_worked_reply_is_not(column, reply, is_kept, caplog):
    assert as_task({column: chat("Where?", reply)}) == (chat("Where?", reply) if is_kept else chat("Where?"))
    assert ("left out" in caplog.text) == (column == "prompt" and not is_kept)


def test_a_prefill_can_be_marked_as_one():
    messages = [*chat("Where?"), {"role": "assistant", "content": "Rome or", "prefix": True}]
    assert as_task({"messages": messages}) == messages
