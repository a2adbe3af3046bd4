"""`python -m common CACHE`, which is `featcache info CACHE` in the package."""

from pathlib import Path
from typing import Annotated

import typer

from . import cli


def info(
    cache: Annotated[Path, typer.Argument(help="The folder that a script wrote.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every output against its checksum. Exits 1 on damage.")
    ] = False,
) -> None:
    """Show how a cache was made, what it holds, and whether it is ready for training.

    It needs neither the data nor the model, and changes nothing.
    """
    from .cache.info import report

    with cli.guarded():
        raise typer.Exit(report(cache, verify=verify))


if __name__ == "__main__":
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(cls=cli.Command, context_settings={"help_option_names": ["--help", "-h"]})(info)
    app()
