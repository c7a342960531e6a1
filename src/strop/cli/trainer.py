"""`strop trainer`."""

from typing import Annotated

import typer

from strop.cli.arguments import Arguments, DryRun, read_settings

NodeRank = Annotated[int, typer.Option(help="Which of trainer.nodes machines this is. 0 is the one at trainer.url.")]


def trainer(arguments: Arguments = None, node_rank: NodeRank = 0, dry_run: DryRun = False) -> None:
    """Run only the trainer, at trainer.url, until the orchestrator's run is complete."""
    from strop.run.trainer import role

    role.trainer(read_settings(arguments, dry_run), node_rank)
