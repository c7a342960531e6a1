"""`strop orchestrator`."""

from strop.cli.arguments import Arguments, DryRun, read_settings


def orchestrator(arguments: Arguments = None, dry_run: DryRun = False) -> None:
    """Run the training loop against a trainer and inference servers that you start yourself."""
    from strop.run.launch.handover import take_over
    from strop.run.rl import orchestrate

    given = read_settings(arguments, dry_run)
    if (handed := take_over()) is None:
        print(orchestrate(given, wiring={}))
    else:
        orchestrate(handed, wiring=given)  # the launcher prints the result
