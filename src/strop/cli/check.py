"""`strop check`."""

import typer

from strop.cli.arguments import Arguments, DryRun, read_settings


def check(arguments: Arguments = None, dry_run: DryRun = False) -> None:
    """Find what would waste a training run, before it starts. Exits 1 if there is a problem."""
    from strop.run.check.command import check_run

    report = check_run(read_settings(arguments, dry_run))
    print(report)
    raise typer.Exit(1 if report.problems else 0)
