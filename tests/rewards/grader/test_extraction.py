import pytest

from strop.rewards.grader.verdict import grade


@pytest.mark.parametrize(
    ("extractor", "reply", "extracted", "right"),
    [
        ("answer_tag", "<think><answer>1</answer></think><answer> 72 </answer>", "72", True),
        ("answer_tag", r"<answer>It is $\boxed{72}$.</answer>", "72", True),
        ("answer_tag", "<answer>71</answer><answer>72</answer>", "72", False),
        ("answer_tag", r"<answer>\boxed{71} or \boxed{72}</answer>", "72", False),
        ("answer_tag", "<answer>72</answer> No: <answer>7", None, False),
        ("answer_tag", r"\boxed{72}", None, False),
        ("hashes", "#### Step 1\nShe has 48 + 24.\n#### 72\n", "72", True),
        ("hashes", "#### $72.00", "$72.00", True),
        ("hashes", "#### 71\n#### 72", "72", False),
        ("hashes", "#### 71 or 72", "71 or 72", False),
        ("hashes", "72 ####", None, False),
        ("answer_line", "Work.\nAnswer: 72\nDone.", "72", True),
        ("answer_line", "**Final answer:** 72 clips.", "72 clips.", True),
        ("answer_line", "**Answer**:\n\n**72**", "72", True),
        ("answer_line", "Answer: \\boxed{72}\r\n", "72", True),
        ("answer_line", "Work.\nA: 72", "72", True),
        ("answer_line", "Answer: 48 + 24", "48 + 24", False),
        ("answer_line", "Plan A: 72", None, False),
        ("last_number", "She sold 48+24=72 clips.", "72", True),
        ("last_number", "It costs $72.00.", "$72.00", True),
        ("last_number", "It fell to -72.", "-72", False),
        ("last_number", "It is 1,072.", "1,072", False),
        ("last_number", "It is 1/72.", "1/72", False),
        ("last_number", r"It is \frac{1}{72}.", r"\frac{1}{72}", False),
        ("last_number", "It is 71 or 72.", "72", False),
        ("last_number", "70, 71, 72", "72", False),
        ("last_number", "<think>72</think> I do not know.", None, False),
    ],
)
def test_each_extractor_finds_the_last_answer_and_refuses_alternatives(extractor, reply, extracted, right):
    verdict = grade(reply, "72", extractor)
    assert (verdict.extracted, verdict.correct) == (extracted, right)
