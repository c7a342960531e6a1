"""`count-shapes`: count the shapes of one colour in an image."""

import io
import random
import re

from pydantic import NonNegativeInt

from strop.core.task import Task
from strop.core.trace import Trace
from strop.data.splits import GeneratedCount, generate
from strop.envs.env import Env

CELLS, CELL_PIXELS = 4, 64  # each shape has a cell of a square grid to itself
COLOURS = {"red": (220, 30, 30), "green": (20, 160, 50), "blue": (30, 70, 220)}
NUMBERS = "zero one two three four five six seven eight nine ten".split()
MAX_COUNTED, MAX_OTHERS = 5, 3


def load(count: GeneratedCount = 2000, eval_count: NonNegativeInt | None = None, seed: int = 0) -> Env:
    """Count the shapes of one colour in an image. It needs a vision model.

    Args:
        count: Training tasks to generate.
        eval_count: Evaluation tasks, by default 256.
        seed: Chooses the generated tasks.
    """
    tasks, eval_tasks = generate(_generated, count, eval_count, seed)
    return Env(tasks, eval_tasks=eval_tasks, rewards=[correct])


def correct(trace: Trace) -> float:
    """1 if the reply names the right number, in digits or as a word, and no other."""
    words = re.findall(r"-?\d+(?:\.\d+)?|[a-z]+", trace.reply.lower())
    named = {str(NUMBERS.index(word)) if word in NUMBERS else word for word in words}
    return float({word for word in named if word[-1].isdigit()} == {str(trace.task.answer)})


def _generated(rng: random.Random) -> Task:
    """The text says nothing about the answer, so without the image a reply is right one time in `MAX_COUNTED`."""
    from PIL import Image, ImageDraw

    asked, *others = rng.sample(list(COLOURS), len(COLOURS))
    answer = rng.randint(1, MAX_COUNTED)
    colours = [asked] * answer + rng.choices(others, k=rng.randint(0, MAX_OTHERS))
    draw = ImageDraw.Draw(image := Image.new("RGB", (CELLS * CELL_PIXELS,) * 2, "white"))
    for colour, cell in zip(colours, rng.sample(range(CELLS**2), len(colours)), strict=True):
        side = rng.randint(CELL_PIXELS // 2, CELL_PIXELS * 3 // 4)
        left, top = (index * CELL_PIXELS + rng.randint(4, CELL_PIXELS - side - 4) for index in divmod(cell, CELLS))
        rng.choice([draw.ellipse, draw.rectangle])((left, top, left + side, top + side), fill=COLOURS[colour])
    image.save(file := io.BytesIO(), "PNG")  # a hundredth of the memory
    question = f"How many {asked} shapes are in the image? Answer with a number."
    content = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": question}]
    return Task([{"role": "user", "content": content}], answer)
