"""The `featcache` command: the four scripts and `info`, under one name."""

from importlib import import_module

import typer

app = typer.Typer(
    help="Run a frozen encoder over a data set once, and cache the result.",
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)

for _name in ("sd-attention", "vq-codes", "vae-latents", "text-features"):
    _script = f"extract_{_name.replace('-', '_')}"
    (_command,) = import_module(f".{_script}", __package__).app.registered_commands
    _help = _command.help.replace(f"{_script}.py", f"-m featcache {_name}")
    app.command(_name, help=_help, context_settings=_command.context_settings)(_command.callback)

app.command("info")(import_module(".common.__main__", __package__).info)

if __name__ == "__main__":
    app(prog_name="featcache")
