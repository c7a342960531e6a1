"""`pydantic-adherence`: write JSON that a pydantic model accepts."""

import json
import random
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import ConfigDict, Field, NonNegativeInt, ValidationError, create_model

from strop.core.errors import UsageError
from strop.core.task import Task
from strop.core.trace import Trace
from strop.data.splits import generate
from strop.envs.env import Env
from strop.envs.tags import spoken
from strop.envs.words import ADJECTIVES, NOUNS

# A task keeps each field as plain data, [kind, *limits], so that a saved trace can be scored without running code.
FIELD_NAMES = {
    "int": ["amount", "weight", "year", "floor", "price"],
    "str": ["title", "owner", "code", "note"],
    "choice": ["style", "finish", "state"],
    "list": ["tags", "parts", "aliases"],
    "bool": ["active", "insured", "sold"],
}


class FieldType(NamedTuple):
    source: str
    annotation: Any
    example: Any


def load(
    path: str | None = None, count: NonNegativeInt = 2000, eval_count: NonNegativeInt | None = None, seed: int = 0
) -> Env:
    """Write a JSON object that a pydantic model accepts.

    Args:
        path: Refused: the published data set holds Python code, which needs a sandbox.
        count: Training tasks to generate.
        eval_count: Evaluation tasks to generate: by default 256.
        seed: Chooses the generated tasks.
    """
    if path is not None:
        raise UsageError(
            f"pydantic-adherence cannot read {path}: the rows of such a data set hold Python code, which is only safe "
            "to run in a sandbox, and this environment has none. Leave path out to use generated tasks."
        )
    tasks, eval_tasks = generate(_generated, count, eval_count, seed)
    return Env(tasks, eval_tasks=eval_tasks, rewards=[valid])


def valid(trace: Trace) -> float:
    """1 if the reply's JSON object passes the task's model."""
    fields: dict[str, Any] = {
        name: (_field_type(*spec).annotation, ...) for name, spec in trace.task.info["fields"].items()
    }
    model = create_model("Reply", __config__=ConfigDict(extra="forbid"), **fields)
    try:
        model.model_validate_json(_json_in(trace.reply))
    except ValidationError:
        return 0.0
    return 1.0


def _json_in(reply: str) -> str:
    """From the first brace to the last, in the last code fence if there is one. Two objects are not valid JSON."""
    text = spoken(reply)
    if fenced := text.split("```")[1:-1:2]:
        text = fenced[-1]
    return text[text.find("{") : text.rfind("}") + 1]


def _field_type(kind: str, *limits: Any) -> FieldType:
    match kind, limits:
        case "int", (low, high):
            return FieldType(f"int = Field(ge={low}, le={high})", Annotated[int, Field(ge=low, le=high)], low)
        case "str", (length,):
            return FieldType(
                f"str = Field(min_length={length})", Annotated[str, Field(min_length=length)], "x" * length
            )
        case "list", (length,):
            annotation = Annotated[list[str], Field(min_length=length, max_length=length)]
            return FieldType(f"list[str] = Field(min_length={length}, max_length={length})", annotation, NOUNS[:length])
        case "choice", choices:
            return FieldType(f"Literal{json.dumps(choices)}", Literal[choices], choices[0])
        case _:
            return FieldType("bool", bool, True)


def _generated(rng: random.Random) -> Task:
    low = rng.randrange(1, 2000)
    limits: dict[str, list[Any]] = {
        "int": [low, low + rng.randint(1, 20)],
        "str": [rng.randint(2, 12)],
        "choice": rng.sample(ADJECTIVES, 3),
        "list": [rng.randint(1, 4)],
        "bool": [],
    }
    fields = {
        rng.choice(FIELD_NAMES[kind]): [kind, *limits[kind]] for kind in rng.sample(list(limits), rng.randint(3, 4))
    }
    types = {name: _field_type(*spec) for name, spec in fields.items()}
    source = "\n".join(f"    {name}: {field.source}" for name, field in types.items())
    prompt = (
        f'```python\nclass {rng.choice(NOUNS).title()}(BaseModel, extra="forbid"):\n{source}\n```\n\n'
        "Reply with one JSON object that this pydantic model accepts."
    )
    return Task(prompt, {name: field.example for name, field in types.items()}, {"fields": fields})
