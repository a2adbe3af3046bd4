"""Turns a script's `main` into a Typer program with the shared flags and no tracebacks for user errors."""

import copy
import inspect
import os
import re
import shlex
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from typer.core import TyperCommand

from . import libraries, messages
from .atomic import refuse_url
from .distributed import Ranks, signals
from .errors import RunError, UsageError, cause_of
from .hashes import script_hash
from .options import Options


class Switches:
    """Typer would show a switch as if it took a value, as in `--flip <bool>`."""

    def get_params(self, ctx: Any) -> list[Any]:
        for flag in (flags := super().get_params(ctx)):  # type: ignore[misc]
            if getattr(flag, "is_flag", False):
                flag.metavar, flag.show_default = " ", False
        return flags


class Command(Switches, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Braces without quotes give extra arguments, which Typer's error would show with their secrets."""
        try:
            return super().parse_args(ctx, list(args))
        except Exception as error:
            for word in (re.sub(r"^--[\w-]+=", "", each) for each in args if hasattr(error, "message")):
                vars(error)["message"] = vars(error)["message"].replace(word, messages.without_secrets(word))
            raise


def app(main: Callable[..., None], *, aliases: Mapping[str, str] | None = None) -> typer.Typer:
    """A parameter of `main` whose type is a dataclass, such as `Options`, becomes that class's flags.

    Every flag takes dashes or underscores. `aliases` gives a shared flag a second name.
    """
    script_hash(sys._getframe(1).f_code.co_filename, starting=True)
    hints = inspect.get_annotations(main, eval_str=True)
    groups = {name: hint for name, hint in hints.items() if isinstance(hint, type) and is_dataclass(hint)}
    flags = {name: _flags_of(group, aliases or {}) for name, group in groups.items()}
    own = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY, annotation=_as_flag(hints[name]))
        for name, parameter in inspect.signature(main).parameters.items()
        if name not in groups
    ]

    def command(**values: Any) -> None:
        with guarded():
            for name, value in values.items():
                if isinstance(value, Path):
                    refuse_url(value, f"--{_with_dashes(name)}")
            line = _command_line(Path(inspect.getfile(main)).name, parameters, values)
            for name, group in groups.items():
                given = {flag.name: values.pop(flag.name) for flag in flags[name]}
                values[name] = group(**given, **({"command": line} if issubclass(group, Options) else {}))
            main(**values)

    parameters = own + [flag for group in flags.values() for flag in group]
    parameters = [_for_help(parameter) for parameter in parameters]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    program = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    settings = {"token_normalize_func": _with_dashes, "help_option_names": ["--help", "-h"]}
    program.command(cls=Command, help=inspect.getdoc(main), context_settings=settings)(command)
    return program


def _command_line(script: str, flags: list[inspect.Parameter], values: Mapping[str, Any]) -> str:
    """The command that makes this cache, without secrets and without the flags that only say how to run."""
    words, how_to_run = [script], {field.name for field in fields(Options)} - {"dtype", "revision"}
    for flag in flags:
        if flag.name in how_to_run or (value := values[flag.name]) in (flag.default, None):
            continue
        if isinstance(
            value, bool
        ):  # Typer keeps the names that were declared, such as "--on/--off", in `default`.
            declared = flag.annotation.__metadata__[0].default
            name = _with_dashes(flag.name)
            words.append(
                (declared if isinstance(declared, str) else f"--{name}/--no-{name}").split("/")[not value]
            )
        else:
            each = value if isinstance(value, list) else [value]
            words += (f"--{_with_dashes(flag.name)}={messages.without_secrets(str(one))}" for one in each)
    return shlex.join(words)


def _with_dashes(token: str) -> str:
    return token.replace("_", "-")


def _as_flag(hint: Any) -> Any:
    """Left alone, Typer would make a required parameter a positional argument."""
    return hint if hasattr(hint, "__metadata__") else Annotated[hint, typer.Option()]


def _for_help(flag: inspect.Parameter) -> inspect.Parameter:
    """A long list of choices goes into the flag's text, as its narrow column would break the words."""
    kind, option = get_args(flag.annotation)[:2]
    inner = kind
    while get_args(inner) and get_origin(inner) is not Literal:  # through `| None` and `list[]`
        inner = get_args(inner)[0]
    if get_origin(inner) is not Literal:
        return flag
    option = copy.copy(option)
    if len(choices := ", ".join(get_args(inner))) > 16:
        option.metavar, option.help = "NAME", f"{option.help or ''} One of: {choices}."
    if libraries.is_older("typer", "0.19"):  # It cannot read a Literal's values.
        import click

        option.click_type = click.Choice(get_args(inner))
    return flag.replace(annotation=Annotated[kind, option])


def _flags_of(group: type, aliases: Mapping[str, str]) -> list[inspect.Parameter]:
    flags = []
    for field in fields(group):
        annotation: Any = field.type
        if not hasattr(annotation, "__metadata__"):
            continue
        name = f"--{_with_dashes(field.name)}"
        if name in aliases:
            option = copy.copy(annotation.__metadata__[0])
            option.default, option.param_decls = name, (aliases[name],)  # Typer reads both as names
            annotation = Annotated[annotation.__origin__, option]
        kind = inspect.Parameter.KEYWORD_ONLY
        flags.append(inspect.Parameter(field.name, kind, default=field.default, annotation=annotation))
    return flags


@contextmanager
def guarded() -> Iterator[None]:
    """Print the log, handle stop signals, and turn each expected error into a message and an exit status."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # a lost rank is reported in our own words
    leads = True
    try:
        leads = Ranks.from_environment().leads
        with messages.to_terminal(quiet=not leads), signals.handled():
            yield
    except UsageError as error:
        if not leads:
            time.sleep(3)  # the first exit makes a launcher kill the rest: let rank 0 say it, once
        typer.echo(f"Error: {messages.printable(*map(str, error.args))}", err=True)
        raise typer.Exit(2) from None
    except (RunError, OSError) as error:
        typer.echo(messages.printable(f"Error: {cause_of(error)}"), err=True)
        raise typer.Exit(1) from None
    except signals.Stopped as stop:
        raise typer.Exit(stop.status) from None
