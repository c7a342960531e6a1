"""`count-shapes`: count the circles and squares in an image."""

import io
import random
import re

from pydantic import NonNegativeInt

from strop.core.task import Task
from strop.core.trace import Trace
from strop.data.splits import GeneratedCount, generate
from strop.envs.env import Env

CELLS, CELL_PIXELS = 3, 96  # each shape has a cell of a square grid to itself
COLOURS = [(220, 30, 30), (20, 160, 50), (30, 70, 220)]
NUMBERS = "zero one two three four five six seven eight nine ten".split()
MAX_SHAPES = 6
QUESTION = "How many shapes are in the image? Answer with a number."


def load(count: GeneratedCount = 2000, eval_count: NonNegativeInt | None = None, seed: int = 0) -> Env:
    """Count the circles and squares in an image. It needs a vision model.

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
    """The text is always the same, so without the image a reply is right one time in `MAX_SHAPES`."""
    from PIL import Image, ImageDraw

    answer = rng.randint(1, MAX_SHAPES)
    draw = ImageDraw.Draw(image := Image.new("RGB", (CELLS * CELL_PIXELS,) * 2, "white"))
    for cell in rng.sample(range(CELLS**2), answer):
        side = rng.randint(CELL_PIXELS // 2, CELL_PIXELS * 3 // 4)
        left, top = (index * CELL_PIXELS + rng.randint(4, CELL_PIXELS - side - 4) for index in divmod(cell, CELLS))
        rng.choice([draw.ellipse, draw.rectangle])((left, top, left + side, top + side), fill=rng.choice(COLOURS))
    image.save(file := io.BytesIO(), "PNG")  # which takes a hundredth of the memory
    content = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": QUESTION}]
    return Task([{"role": "user", "content": content}], answer)
