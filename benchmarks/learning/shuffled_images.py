"""Does a trained vision model use its images? Evaluate it again with the images shuffled between the tasks.

python -m benchmarks.learning.shuffled_images runs/count-shapes
"""

import argparse
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import strop
from strop.commands.config import from_arguments, load_envs, resolve
from strop.core.message import image_parts, replace_images


def shuffled(tasks: list[strop.Task], seed: int) -> list[strop.Task]:
    images = [part for task in tasks for part in image_parts(task.prompt)]
    random.Random(seed).shuffle(images)
    return [
        replace(task, prompt=[replace_images(message, lambda part: images.pop()) for message in task.prompt])
        for task in tasks
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a finished run with one environment")
    run = parser.parse_args().run
    settings = from_arguments([str(run / "config.toml")])
    (env,) = load_envs(*resolve(settings)).values()
    envs = [
        strop.Env(eval_tasks=tasks, rewards=env.rewards, name=name)
        for name, tasks in (("unchanged", env.eval_tasks), ("shuffled", shuffled(list(env.eval_tasks), 0)))
    ]
    with tempfile.TemporaryDirectory() as folder:
        results = strop.evaluate(settings | {"model": str(run / "model"), "env": envs, "output_dir": f"{folder}/eval"})
    for env in envs:
        print(f"{env.name}: {results[env.name]['reward']:.3f}")


if __name__ == "__main__":
    main()
