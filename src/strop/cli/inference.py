"""`strop inference`."""

from strop.cli.arguments import Arguments, DryRun, read_settings


def inference(arguments: Arguments = None, dry_run: DryRun = False) -> None:
    """Serve a model over HTTP, for OpenAI's and vLLM's clients."""
    from strop.run.serving import serve

    serve(read_settings(arguments, dry_run))
