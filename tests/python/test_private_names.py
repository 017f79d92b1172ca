"""Every private name of PyTorch's that the package spells out, even on paths that need a GPU."""

import ast
import pkgutil
from pathlib import Path

import pytest

import shardwright


def dotted_names(source):
    tree, imported = ast.parse(source), {}
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported[alias.asname or alias.name] = prefix + alias.name
    yield from imported.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            if first in imported and all(part.isidentifier() for part in rest):
                yield ".".join([imported[first], *rest])


FILES = Path(shardwright.__file__).parent.rglob("*.py")
NAMES = {name for path in FILES for name in dotted_names(path.read_text())}


def test_the_private_names_are_where_the_package_looks_for_them():
    private = sorted(name for name in NAMES if name.startswith("torch.") and "._" in name)
    assert "torch.distributed.distributed_c10d._world.pg_names" in private
    for name in private:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            pytest.fail(f"{name} has moved")
