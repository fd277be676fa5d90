"""The rules about the code's layout that import-linter cannot hold."""

import ast
from collections import defaultdict

from tests.manual import REPOSITORY

SOURCE = ("actcache", "probes", "pipeline", "benchmarks")


def nodes_in(*folders):
    for folder in folders:
        for path in sorted((REPOSITORY / folder).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_text())):
                yield path.relative_to(REPOSITORY).as_posix(), node


def imports_in(*folders):
    """Each file with each dotted name that it imports, as a list of its parts."""
    for path, node in nodes_in(*folders):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                yield path, (package + alias.name).split(".")


def test_only_tests_import_tests():
    assert [path for path, parts in imports_in(*SOURCE) if parts[0] in ("tests", "tests_vllm")] == []


def test_no_test_imports_another_test_file():
    imports = imports_in("tests", "tests_vllm")
    assert [path for path, parts in imports if any(part.startswith("test_") for part in parts)] == []


def test_a_class_name_is_used_once():
    homes = defaultdict(list)
    for path, node in nodes_in(*SOURCE):
        if isinstance(node, ast.ClassDef):
            homes[node.name].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
