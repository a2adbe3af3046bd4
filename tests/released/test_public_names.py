"""A program written against a released name, parameter or flag keeps working.

Lines are only ever added to public_names.jsonl.
"""

import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

from tests.released import public_names

RELEASED = [json.loads(line) for line in Path(__file__).with_name("public_names.jsonl").open()]


def released(section):
    return [(name, value) for kind, name, value in RELEASED if kind == section]


def find(name):
    module, path = name.split(":")
    return reduce(getattr, path.split("."), import_module(module))


def breaks(before, now):
    """How calls that fit the parameters `before` could fail, or mean something else, `now`."""
    positional = [each for each in before if each[1].startswith("POSITIONAL")]
    found = [] if now[: len(positional)] == positional else ["positional parameters differ"]
    found += [f"{each[0]} changed" for each in before if each not in now]
    new = [each for each in now if each[0] not in {old[0] for old in before}]
    return found + [f"{name} is required" for name, kind, default in new if not default and "VAR" not in kind]


def test_every_released_name_takes_the_calls_that_it_took():
    broken = {}
    for name, before in released("names"):
        thing = find(name)
        if before is not None and (found := breaks(before, public_names.parameters(thing))):
            broken[name] = found
    assert not broken


def test_instances_keep_their_released_attributes():
    lost = []
    for name, before in released("attributes"):
        cls = find(name)
        now = {*public_names.attributes(cls), *dir(cls), *getattr(cls, "__dataclass_fields__", ())}
        lost += [f"{name}.{attribute}" for attribute in before if attribute not in now]
    assert not lost


@pytest.mark.parametrize(("script", "before"), released("flags"), ids=lambda value: str(value)[:24])
def test_every_released_flag_keeps_its_default_and_its_choices(script, before):
    now = public_names.flags(script)
    for flag, old in before.items():
        assert now[flag]["default"] == old["default"] and now[flag]["required"] <= old["required"], flag
        assert set(old["choices"]) <= set(now[flag]["choices"]), flag
    assert not [flag for flag in now.keys() - before.keys() if now[flag]["required"]]
