"""`strop eval`."""

import strop
from strop.cli.arguments import Arguments, DryRun, read_settings


def eval(arguments: Arguments = None, dry_run: DryRun = False) -> None:
    """Score a model, an endpoint or saved traces on environments. Running again resumes."""
    print(strop.evaluate(read_settings(arguments, dry_run)))
