"""Lists the public names, parameters and flags. `python -m tests.released.public_names` prints them."""

import ast
import dataclasses
import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from typing import Literal, get_args, get_origin

import typer

ROOT = Path(__file__).parents[2]


def parameters(function):
    """Each as [name, kind, default]. A default that is code has no stable text."""

    def default(value):
        return None if value is inspect.Parameter.empty else "code" if callable(value) else repr(value)

    listed = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in listed]


def own_names(module):
    source = Path(module.__file__).read_text()
    defined = re.findall(r"^(?:def |class )?([A-Za-z]\w*)(?:\(|:| =)", source, re.MULTILINE)
    return getattr(module, "__all__", [name for name in defined if hasattr(module, name)])


def our_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.split(".")[0] in ("common", "datasets")]


def attributes(cls):
    """The public attributes that methods set on `self`. The class itself does not show them."""
    nodes = (node for base in our_bases(cls) for node in ast.walk(ast.parse(inspect.getsource(base))))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return sorted({node.attr for node in stored if re.fullmatch(r"self\.[a-z]\w*", ast.unparse(node))})


def members(cls):
    ours = our_bases(cls)
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    return sorted(names | ({"__call__"} if any("__call__" in vars(base) for base in ours) else set()))


def describe(thing):
    """A callable's parameters, or None for a value."""
    has_own_signature = (
        inspect.isfunction(thing) or inspect.ismethod(thing) or dataclasses.is_dataclass(thing)
    )
    is_class = (
        inspect.isclass(thing) and not issubclass(thing, Exception) and type(thing) is not type(list[int])
    )
    return parameters(thing) if has_own_signature or is_class else None


def choices(hint):
    arguments = get_args(hint)
    return (
        list(arguments) if get_origin(hint) is Literal else [c for part in arguments for c in choices(part)]
    )


def flags(script):
    app = import_module(script).app
    command, hints = typer.main.get_command(app), app.registered_commands[0].callback.__annotations__
    return {
        flag: {
            "default": str(option.default),
            "required": option.required,
            "choices": choices(hints.get(option.name)),
        }
        for option in command.params
        for flag in option.opts
    }


def snapshot():
    scripts = sorted(path.stem for path in ROOT.glob("extract_*.py"))
    files = sorted(path for folder in ("common", "datasets") for path in (ROOT / folder).glob("[a-z]*.py"))
    names, of_instances = {}, {}
    for name in [*scripts, "datasets", *(f"{path.parent.name}.{path.stem}" for path in files)]:
        module = import_module(name)
        for own in own_names(module):
            thing = getattr(module, own)
            names[f"{name}:{own}"] = describe(thing)
            for member in members(thing) if inspect.isclass(thing) else ():
                names[f"{name}:{own}.{member}"] = describe(getattr(thing, member))
            if inspect.isclass(thing) and (found := attributes(thing)):
                of_instances[f"{name}:{own}"] = found
    return {
        "names": names,
        "attributes": of_instances,
        "flags": {script: flags(script) for script in scripts},
    }


if __name__ == "__main__":
    for section, entries in snapshot().items():
        for name, value in entries.items():
            print(json.dumps([section, name, value]))
