import re

import pytest

from strop.envs.alphabet_sort import load
from tests.chat.scripted import play


def solver(prompt):
    """Plays from what the model is shown, and nothing else."""
    turns = [line.split(", ") for line in re.findall(r"(?:by first name|to the list): (.*)", prompt)]
    new = turns[-1] if len(turns) > 1 else []
    lines = [f"{name} // new name!" if name in new else name for name in sorted(n for turn in turns for n in turn)]
    tag = "combined_alphabetical_sorted" if new else "alphabetical_sorted"
    return "\n".join([f"<{tag}>", *lines, f"</{tag}>"])


def test_following_the_prompts_earns_one_and_echoing_them_nothing():
    env = load(count=12, eval_count=0)
    assert {len(task.answer) for task in env.tasks} == {1, 2, 3}
    for task in env.tasks:
        assert play(env, [solver] * 3, task).reward == 1
        assert play(env, [task.prompt, *task.info["follow_ups"]], task).reward < 0.01


def test_each_turn_counts_equally_even_if_it_is_never_reached():
    env = load(count=12, eval_count=0)
    task = next(task for task in env.tasks if len(task.answer) == 3)
    assert play(env, [solver, "no", solver], task).reward == pytest.approx(2 / 3)
    first = play(env, [solver] * 3, task).nodes[:2]
    cut = play(env, [solver] * 3, task, context_tokens=sum(len(node.token_ids) for node in first))
    assert (cut.truncated, cut.reward) == (True, pytest.approx(1 / 3))


def test_names_come_from_a_file(tmp_path):
    (tmp_path / "names.jsonl").write_text('{"names": ["MeiSato", "AdaBerg", "AdaBerg"]}\n')
    env = load(str(tmp_path / "names.jsonl"), eval_count=0, max_turns=1, max_names=40)
    assert [task.answer for task in env.tasks] == [["AdaBerg\nMeiSato"]]
