"""The source stays easy to find one's way in: small folders, and one class for each name."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]
MODULES = [
    path.relative_to(ROOT)
    for package in ("beamsplit", "deployments", "graphs")
    for path in sorted((ROOT / package).rglob("*.py"))
]


def test_no_folder_has_over_15_modules():
    sizes = Counter(str(path.parent) for path in MODULES)
    assert {"beamsplit", "deployments", "graphs"} <= sizes.keys()
    assert {folder: size for folder, size in sizes.items() if size > 15} == {}


def test_no_class_name_is_defined_twice():
    homes = defaultdict(list)
    for path in MODULES:
        for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
            if isinstance(node, ast.ClassDef):
                homes[node.name].append(str(path))
    assert homes["Gateway"] == ["beamsplit/pipeline/gateway.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}
