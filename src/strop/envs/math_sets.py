"""The published math sets. Each is the `math` environment with other defaults."""

from collections.abc import Callable
from functools import partial
from typing import Any

from strop.envs.env import Env

# name: (summary, defaults). Users cannot mend a hub's rows, so the large sets skip any that are invalid.
MATH_SETS: dict[str, tuple[str, dict[str, Any]]] = {
    "gsm8k": (
        "Grade-school word problems, evaluated on the test split.",
        {"path": "openai/gsm8k", "config": "main", "eval_split": "test"},
    ),
    "hendrycks-math": (
        "Competition problems from the MATH training set.",
        {"path": "PrimeIntellect/Hendrycks-Math", "skip_invalid": True},
    ),
    "deepscaler-math": (
        "The competition problems that trained DeepScaleR.",
        {"path": "agentica-org/DeepScaleR-Preview-Dataset", "skip_invalid": True},
    ),
    "acereason-math": (
        "The problems that trained AceReason-Nemotron.",
        {"path": "nvidia/AceReason-Math", "skip_invalid": True},
    ),
    "skywork-math": (
        "The math problems of Skywork-OR1, with solve rates to filter by.",
        {"path": "PrimeIntellect/Skywork-OR1-RL-Data-v1-math-prime-rl-format", "skip_invalid": True},
    ),
    "intellect-math": (
        "The math problems of INTELLECT-2, with solve rates to filter by.",
        {"path": "PrimeIntellect/INTELLECT-2-only-math", "skip_invalid": True},
    ),
    "math500": (
        "The MATH-500 benchmark, for evaluation.",
        {"path": "HuggingFaceH4/MATH-500", "split": "test", "eval_count": "all"},
    ),
    "aime2024": (
        "The AIME 2024 benchmark, for evaluation.",
        {"path": "HuggingFaceH4/aime_2024", "split": "train", "eval_count": "all"},
    ),
    "aime2025": (
        "The AIME 2025 benchmark, for evaluation.",
        {"path": "opencompass/AIME2025", "config": ["AIME2025-I", "AIME2025-II"], "split": "test", "eval_count": "all"},
    ),
}


def math_set_loader(name: str) -> Callable[..., Env]:
    from strop.envs.math_problems import load  # other environments need not import the grader

    summary, defaults = MATH_SETS[name]
    loader = partial(load, **defaults)
    loader.__doc__ = summary + "\n" + (load.__doc__ or "").partition("\n")[2]
    return loader
