import csv
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from strop.data.conversations import conversation_rows, conversations_of, is_marked_bad
from strop.data.rows import Row
from strop.data.tasks import InvalidRow

USER, REPLY = {"role": "user", "content": "Où?"}, {"role": "assistant", "content": "Here."}
OTHER, SYSTEM = {"role": "assistant", "content": "There."}, {"role": "system", "content": "Be brief."}


def read(**values):
    return [(list(each.messages), each.trained) for each in conversations_of(Row(values, "here"))]


def calling(name, **arguments):
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize(
    "values",
    [
        {"messages": [USER, REPLY]},
        {"messages": json.dumps([USER, REPLY])},
        {"messages": repr([USER, REPLY])},
        {"messages": [USER], "completion": "Here."},
        {"messages": [{"Role": " USER ", "content": [{"type": "text", "text": "Où?"}]}, {**REPLY, "name": None}]},
        {"conversations": [{"from": "human", "value": "Où?"}, {"from": "gpt", "value": "Here."}]},
        {"prompt": "Où?", "completion": "Here."},
        {"prompt": unicodedata.normalize("NFD", "Où?"), "response": "Here.", "chosen": None},
        {"prompt": [USER], "completion": [REPLY]},
        {"instruction": "Où?", "input": "", "output": "Here."},
        {"question": "Où?", "answer": "Here."},
    ],
)
def test_every_layout_gives_the_same_conversation(values):
    assert read(**values) == [([USER, REPLY], [1])]
    assert read(**values, system="Be brief.") == [([SYSTEM, USER, REPLY], [2])]


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": "Où?", "chosen": "Here.", "rejected": "There."},
        {"prompt": [USER], "chosen": [REPLY], "rejected": [OTHER]},
        {"chosen": [USER, REPLY], "rejected": [USER, OTHER]},
        {"prompt": "Où?", "chosen": [USER, REPLY], "rejected": [USER, OTHER], "messages": [USER, REPLY]},
        {"messages": [USER, REPLY], "chosen": "Here.", "rejected": "There."},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": "Here."}, "rejected": OTHER},
    ],
)
def test_every_layout_gives_the_same_pair(values):
    assert read(**values) == [([USER, REPLY], [1]), ([USER, OTHER], [1])]


def test_only_replies_that_are_asked_for_are_trained():
    def trained(**values):
        return read(**values)[0][1]

    assert trained(messages=[REPLY, USER, REPLY, USER, {**REPLY, "weight": 0}, USER, REPLY, USER]) == [2, 6]
    assert trained(prompt=[USER, REPLY, USER], completion="There.") == [3]
    assert trained(chosen=[USER, REPLY, USER, REPLY], rejected=[USER, REPLY, USER, OTHER]) == [3]


def test_text_stays_as_written():
    ((messages, _),) = read(instruction="Go on.", input="def f():\N{NO-BREAK SPACE}", output="    return 1\n")
    assert [message.content for message in messages] == ["Go on.\n\ndef f():\N{NO-BREAK SPACE}", "    return 1\n"]


def test_sharegpts_calls_and_results_take_openais_layout():
    turns = [("human", "Où?"), ("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "2")]
    values = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": '[{"name": "f"}]'}
    (conversation,) = conversations_of(Row(values, "here"))
    result = {"role": "tool", "content": "2", "name": "f", "tool_call_id": "call00001"}
    assert conversation.messages == [USER, calling("f", x=1), result]
    assert conversation.tools == [{"type": "function", "function": {"name": "f"}}]


def test_the_padding_of_parquet_and_csv_is_taken_off(tmp_path):
    rows = [{"messages": [USER, calling("f", x=1)]}, {"messages": [USER, calling("g", y="a")]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "calls.parquet")
    found = [conversations_of(row)[0].messages for row in conversation_rows(str(tmp_path / "calls.parquet"))]
    assert found == [row["messages"] for row in rows]

    with (tmp_path / "pairs.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Export", "today"], ["Input", "Output "], ["Où? ", " Here. "]])
    (row,) = conversation_rows(str(tmp_path / "pairs.csv"))
    assert conversations_of(row)[0].messages == [USER, REPLY]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"messages": [SYSTEM, USER]}, "no assistant turn"),
        ({"messages": [SYSTEM, REPLY]}, "no assistant turn that follows a user's"),
        ({"messages": [USER, {**REPLY, "role": "asistant"}]}, 'message 2 has the unknown role "asistant". Did you'),
        ({"messages": [USER, {"content": "Hi"}]}, "message 2 has no role"),
        ({"messages": [USER, {**REPLY, "content": None}]}, "message 2 is from the assistant, and has no content"),
        ({"messages": [{"role": "user"}, REPLY]}, "message 1 is from the user, and has no content"),
        ({"messages": [{**USER, "content": [{"type": "video"}]}, REPLY]}, "only text and images"),
        ({"messages": [USER, {**REPLY, "weight": 0.5}]}, "weight 0.5"),
        ({"messages": [USER, {"from": "function_call", "value": '{"name": '}]}, "broken JSON"),
        ({"messages": [USER, REPLY], "tools": [{"description": "?"}]}, '"tools" is not a list'),
        ({"messages": "Hello"}, "not a list of messages"),
        ({"messages": []}, '"messages" is empty'),
        ({"prompt": "Hi", "completion": " ", "answer": "4"}, '"completion" is empty'),
        ({"prompt": "Hi", "completion": "\ud83d"}, "surrogate"),
        ({"prompt": "Hi", "chosen": "Yes"}, 'no column "rejected"'),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "Yes"}, "are the same"),
        ({"chosen": [USER, REPLY], "rejected": [{**USER, "content": "Why?"}, REPLY]}, "the same prompt"),
        ({"text": "Hi"}, 'only text. Give each row "messages"'),
    ],
)
def test_a_row_that_cannot_be_trained_on_says_why(values, cause):
    with pytest.raises(InvalidRow, match=cause):
        read(**values)


@pytest.mark.parametrize(
    "values",
    [
        {"prompt": "Où?", "response_chosen": "Here.", "response_rejected": "There."},
        {"prompt": "Où?", "preferred": "Here.", "dispreferred": "There."},
        {"query": "Où?", "response": "Here.", "rejected_response": "There."},
        {"messages": [USER, REPLY], "rejected_response": "There."},
        {"input": {"messages": [USER]}, "preferred_output": [REPLY], "non_preferred_output": [OTHER]},
        {"chosen": "\n\nHuman: Où?\n\nAssistant: Here.", "rejected": "\n\nHuman: Où?\n\nAssistant: There."},
        {"prompt": "\n\nHuman: Où?\n\nAssistant:", "response": "Here.", "chosen": "Here.", "rejected": "There."},
    ],
)
def test_pairs_under_other_names_are_pairs(values):
    assert read(**values) == [([USER, REPLY], [1]), ([USER, OTHER], [1])]


@pytest.mark.parametrize(
    "flag", [{"weight": "0"}, {"train": False}, {"loss": False}, {"loss_mask": 0}, {"masked": True}]
)
def test_a_turn_can_be_marked_as_not_trained(flag):
    assert read(messages=[USER, {**REPLY, **flag}, USER, {**REPLY, "train": True, "masked": False}])[0][1] == [3]


def test_a_completion_follows_a_conversation_of_several_turns():
    assert read(messages=[USER, REPLY, USER], completion="There.") == [([USER, REPLY, USER, OTHER], [3])]


def test_a_completion_continues_a_prefill():
    ((messages, trained),) = read(prompt=[USER, {**REPLY, "content": "Place:"}], completion=" here.")
    assert (messages[-1].content, trained) == ("Place: here.", [1])


@pytest.mark.parametrize(
    ("flag", "is_bad", "is_warned"),
    [
        ({"label": False}, True, True),
        ({"label": "FALSE"}, True, True),
        ({"kto_tag": False}, True, True),
        ({"is_correct": 0}, True, True),
        ({"label": 0}, False, True),
        ({"weight": 0.5}, False, True),
        ({"label": True}, False, False),
        ({"label": "travel"}, False, False),
    ],
)
def test_a_reply_marked_as_bad_is_left_out_unless_a_filter_decides(flag, is_bad, is_warned, caplog):
    row = Row({"prompt": "Où?", "completion": "Here.", **flag}, "here")
    assert not is_marked_bad(row, flag) and not caplog.text
    assert (is_marked_bad(row, ()), f'"{next(iter(flag))}"' in caplog.text) == (is_bad, is_warned)


@pytest.mark.parametrize("column", ["context", "choices", "reasoning", "rejected_reason"])
def test_a_column_that_is_not_learnt_is_named(column, caplog):
    assert read(messages=[USER, REPLY], **{column: "Something else."}) == [([USER, REPLY], [1])]
    assert f'not used: "{column}"' in caplog.text
