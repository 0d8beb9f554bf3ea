"""Imports run one way, as the table in BUILD.md says."""

import ast
import re

from tests.helpers import ROOT


def test_imports_follow_the_table():
    table = (ROOT / "BUILD.md").read_text().partition("| Modules of")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)`", line.split("|")[1]) for line in table.splitlines()[2:]]
    level = {name: number for number, names in enumerate(rows) for name in names}
    for path in (ROOT / "shardprop").rglob("*.py"):
        own = path.relative_to(ROOT / "shardprop").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())) if own != "__init__" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shardprop"):
                for name in node.module.split(".")[1:2] or [each.name for each in node.names]:
                    assert level[name] <= level[own], f"{path.name} imports {name}"
