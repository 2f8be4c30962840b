"""Imports run one way, between files and between folders."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.support.paths import ROOT

LAYERS = "cli", "server", "runtime", "gguf_loader"  # each may import only those after it


@pytest.fixture(scope="module")
def imports():
    """For each module, those of ours that it imports anywhere, also for types alone. A name is a tuple of its parts."""
    paths = {path.relative_to(ROOT).with_suffix("").parts: path for x in LAYERS for path in ROOT.glob(f"{x}/**/*.py")}
    graph = defaultdict(set)
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    top, *rest = f"{prefix}{alias.name}".split(".")
                    candidates = tuple(rest), tuple(rest[:-1]), (*rest[:-1], "__init__")
                    if top == "longdraft" and (found := [each for each in candidates if each in paths]):
                        graph[module].add(found[0])
    return graph


def test_there_is_no_cycle_between_files(imports):
    assert ("runtime", "llm_engine") in imports["runtime", "api", "base"]
    TopologicalSorter(imports).prepare()  # raises CycleError, which names the cycle


def test_no_layer_imports_one_above_it(imports):
    for module, others in imports.items():
        assert all(LAYERS.index(other[0]) >= LAYERS.index(module[0]) for other in others), module


@pytest.mark.parametrize(
    ("package", "importer", "imported"),
    [((), "cli", "runtime"), (("runtime",), "generation", "drafters"), (("runtime", "backends"), "cuda", "ops")],
)
def test_there_is_no_cycle_between_the_folders_of_a_package(imports, package, importer, imported):
    depth, graph = len(package), defaultdict(set)
    for module, others in imports.items():
        for other in others:
            if module[:depth] == other[:depth] == package and module[depth] != other[depth]:
                graph[module[depth]].add(other[depth])
    assert imported in graph[importer]
    TopologicalSorter(graph).prepare()
