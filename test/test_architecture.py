"""Constraints on the imports of the source modules, and on their use of private xDSL members."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).parents[1]
PACKAGES = ("dialects", "frontends", "transforms", "targets", "opt_tool")
SYNTAX_TREE_BY_PATH = {
    path.relative_to(PROJECT_DIRECTORY).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for package in PACKAGES
    for path in sorted((PROJECT_DIRECTORY / package).rglob("*.py"))
}


def test_only_listed_modules_access_private_xdsl_members():
    private_members = {
        "_operands",
        "_operand_uses",
        "_successors",
        "_type",
        "_name_hint",
        "_resume_from",
    }
    accessing_paths = {
        path
        for path, tree in SYNTAX_TREE_BY_PATH.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in private_members
    }
    assert accessing_paths == {
        "dialects/core/xdsl_compat.py",
        "frontends/mlir/line_cache.py",
        "frontends/mlir/parser.py",
        "targets/mlir/printer.py",
    }


def get_module_name(path):
    name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    return name if name.startswith("opt_tool") else f"opt_tool.{name}"


PATH_BY_MODULE = {get_module_name(path): path for path in SYNTAX_TREE_BY_PATH}


def get_imported_paths(tree):
    """Yield the source paths that `tree` imports, also in functions and under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module in PATH_BY_MODULE:
            for alias in node.names:
                yield PATH_BY_MODULE.get(f"{node.module}.{alias.name}", PATH_BY_MODULE[node.module])


IMPORTS_BY_PATH = {
    path: set(get_imported_paths(tree)) - {path} for path, tree in SYNTAX_TREE_BY_PATH.items()
}


def test_packages_import_only_lower_level_packages():
    level_by_package = {"opt_tool": 3, "targets": 2, "frontends": 2, "transforms": 1, "dialects": 0}
    package_imports = {
        (path.split("/")[0], dependency.split("/")[0])
        for path, imported_paths in IMPORTS_BY_PATH.items()
        for dependency in imported_paths
    }
    assert ("targets", "transforms") in package_imports
    assert [
        (importer, dependency)
        for importer, dependency in package_imports
        if importer != dependency and level_by_package[importer] <= level_by_package[dependency]
    ] == []


def test_imports_are_acyclic():
    # `static_order` raises CycleError, which lists the modules of the cycle.
    assert set(TopologicalSorter(IMPORTS_BY_PATH).static_order()) == set(SYNTAX_TREE_BY_PATH)


def test_targets_do_not_import_each_other():
    def get_target_name(path):
        path_components = path.split("/")
        return (
            path_components[1]
            if path_components[0] == "targets" and len(path_components) > 2
            else None
        )

    for path in filter(get_target_name, IMPORTS_BY_PATH):
        assert set(map(get_target_name, IMPORTS_BY_PATH[path])) <= {None, get_target_name(path)}, (
            path
        )


def test_core_imports_no_dialect():
    for path in IMPORTS_BY_PATH:
        if path.startswith("dialects/core/"):
            assert all(
                imported_path.startswith("dialects/core/")
                for imported_path in IMPORTS_BY_PATH[path]
            ), path
