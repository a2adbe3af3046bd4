"""Imports run one way between the parts of common/, and no file reaches for another's underscore names."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.support import ROOT

SOURCES = [*ROOT.glob("extract_*.py"), *ROOT.glob("common/**/*.py"), *ROOT.glob("datasets/**/*.py")]
# Those of NamedTuple and os.
FOREIGN = {"_replace", "_asdict", "_fields", "_make", "_exit"}


def imported_parts(path):
    """The modules and folders directly in common/ that this file imports, for types too."""
    depth = len(path.relative_to(ROOT / "common").parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            names = [node.module.split(".")[0]] if node.module else (each.name for each in node.names)
            yield from (name for name in names if name != "submodule")


@pytest.fixture(scope="module")
def graph():
    parts = {}
    for path in ROOT.glob("common/**/*.py"):
        part = path.relative_to(ROOT / "common").parts[0].removesuffix(".py")
        parts.setdefault(part, set()).update(set(imported_parts(path)) - {part})
    return parts


def test_no_part_of_common_imports_one_that_imports_it(graph):
    assert graph["loop"] >= {"layouts", "cache"}
    assert set(TopologicalSorter(graph).static_order()) == set(graph)  # raises at a cycle


@pytest.mark.parametrize("part", ["loop", "cache", "layouts"])
def test_the_core_does_not_import_the_optional_parts(graph, part):
    assert not graph[part] & {"sources", "pipelines", "kernels"}


def test_no_file_uses_an_underscore_name_that_another_defines():
    defined, used = {}, {}
    for path in SOURCES:
        defined[path], used[path] = set(), set()
        modules = {each.stem for each in [*path.parent.iterdir(), *path.parent.parent.iterdir()]}
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[path].add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[path].add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                defined[path].add(node.attr)
            elif isinstance(node, ast.Attribute) and not is_own_object(node.value):
                used[path].add(node.attr)
            elif isinstance(node, ast.ImportFrom) and node.level:
                used[path] |= {each.name for each in node.names} - modules
    private = {name for names in defined.values() for name in names if name[0] == "_" and name[:2] != "__"}
    reaches = {str(path): (used[path] - defined[path] - FOREIGN) & private for path in SOURCES}
    assert not {path: names for path, names in reaches.items() if names}


def is_own_object(node):
    """A subclass may use what it inherits."""
    return ast.unparse(node) in ("self", "cls", "super()")
