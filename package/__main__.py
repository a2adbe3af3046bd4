"""The `featcache` command: the four scripts and `info`, under one name."""

from importlib import import_module
from typing import Annotated

import typer
from typer.core import TyperGroup


class _Group(import_module(".common.cli", __package__).Switches, TyperGroup):  # type: ignore[misc]
    pass


app = typer.Typer(
    cls=_Group,
    help="Run a frozen encoder over a data set once, and cache the result.",
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"featcache {import_module('.common.cache.record', __package__).VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


for _name in ("sd-attention", "vq-codes", "vae-latents", "text-features"):
    _script = f"extract_{_name.replace('-', '_')}"
    (_command,) = import_module(f".{_script}", __package__).app.registered_commands
    _help = _command.help.replace(f"{_script}.py", f"-m featcache {_name}")
    app.command(_name, cls=_command.cls, help=_help, context_settings=_command.context_settings)(
        _command.callback
    )

app.command("info", cls=_command.cls)(import_module(".common.__main__", __package__).info)

if __name__ == "__main__":
    app(prog_name="featcache")
