import json
import re

import pytest

from strop.envs.calculator import calculator, load
from tests.chat.scripted import play


@pytest.mark.parametrize(
    ("expression", "result"),
    [("0.1 + 0.2", "0.3"), ("(3 + 4.5) * 12", "90"), ("2^3 * 2", "16"), ("-1/3", "-0.333333333333"), ("9**.5", "3")],
)
def test_arithmetic_is_exact(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize("expression", ["9**9**9", "1/0", "abs(1)", "'a' * 9", "1,000", "(-1)**.5", "1+" * 300 + "1"])
def test_anything_else_is_refused(expression):
    with pytest.raises(ValueError):
        calculator(expression)


def test_it_agrees_with_the_calculations_in_gsm8k(shared_data):
    worked = re.findall(r"<<([^=>]+)=(-?[\d.]+)>>", (shared_data / "gsm8k" / "test.jsonl").read_text())
    assert len(worked) > 4000
    assert [float(calculator(left)) for left, _ in worked] == pytest.approx([float(right) for _, right in worked])


def test_an_episode_uses_the_result_of_its_call(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"question": "6 boxes of 17?", "answer": "6*17\n#### 102"}))
    env = load(str(tmp_path / "train.jsonl"))
    call = '<tool_call>{"name": "calculator", "arguments": {"expression": "6 * 17"}}</tool_call>'
    trace = play(env, [call, lambda prompt: "\\boxed{" + re.search(r"<tool_response>\n(.*)", prompt)[1] + "}"])
    assert (trace.reward, trace.rewards) == (1, {"correct": 1, "tool_calls": 1})
