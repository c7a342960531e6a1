"""`strop rl`."""

import strop
from strop.cli.arguments import Arguments, DryRun, read_settings


def rl(arguments: Arguments = None, dry_run: DryRun = False) -> None:
    """Train a model by reinforcement learning. Running again resumes."""
    print(strop.rl(read_settings(arguments, dry_run)))
