"""Imports between folders run one way. A folder and those inside it count as one."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imports_among(package):
    """For each folder or module directly in a package, the others there that it imports."""
    depth, graph = len(package), defaultdict(set)
    tops = [ROOT.joinpath(*package)] if package else [ROOT / name for name in ("cli", "runtime", "gguf_loader")]
    for path in (path for top in tops for path in top.rglob("*.py")):
        importer = path.relative_to(ROOT).with_suffix("").parts[depth]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    imported = (*node.module.split("."), alias.name)
                    if imported[:depth] == package and imported[depth] != importer:
                        graph[importer].add(imported[depth])
    return graph


@pytest.mark.parametrize(
    ("package", "importer", "imported"),
    [((), "cli", "runtime"), (("runtime",), "generation", "drafters"), (("runtime", "backends"), "cuda", "ops")],
)
def test_there_is_no_circle(package, importer, imported):
    graph = imports_among(package)
    assert imported in graph[importer]
    TopologicalSorter(graph).prepare()  # raises CycleError, which names the circle
