"""The arguments that every command with settings takes."""

from typing import Annotated, Any

import typer

Arguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.toml] [key=value ...]",
        help="A file of settings, then overrides such as steps=5 or env.0.path=train.jsonl.",
        show_default=False,
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the resolved settings and stop.")]


def read_settings(arguments: list[str] | None, dry_run: bool) -> dict[str, Any]:
    """The settings that the arguments give. A dry run prints them, with every default, and exits."""
    from strop.run.config import from_arguments, resolve, to_toml

    values = from_arguments(arguments or [])
    if dry_run:
        print(to_toml(resolve(values)[0]), end="")
        raise typer.Exit
    return values
