"""Every module and public class of mpirl says what it is, and a class's name means one thing."""

import ast
from collections import defaultdict
from pathlib import Path

import pytest

import mpirl

PACKAGE = Path(mpirl.__file__).parent


@pytest.fixture(scope="module")
def modules():
    """The syntax tree of each module, by its path. Nothing is imported."""
    paths = sorted(PACKAGE.rglob("*.py"))
    return {str(path.relative_to(PACKAGE)): ast.parse(path.read_bytes()) for path in paths}


@pytest.fixture(scope="module")
def classes(modules):
    """Each class of the package, with the path of its module."""
    found = [
        (path, node)
        for path, tree in modules.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    ]
    assert found
    return found


def test_every_module_has_a_docstring(modules):
    assert [path for path, tree in modules.items() if not ast.get_docstring(tree)] == []


def test_every_public_class_has_a_docstring(classes):
    public = [(path, node) for path, node in classes if not node.name.startswith("_")]
    assert [f"{path}: {node.name}" for path, node in public if not ast.get_docstring(node)] == []


def test_no_two_classes_share_a_name(classes):
    paths_of = defaultdict(list)
    for path, node in classes:
        paths_of[node.name].append(path)
    assert {name: paths for name, paths in paths_of.items() if len(paths) > 1} == {}
