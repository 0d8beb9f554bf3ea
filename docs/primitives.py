"""Prints primitives.md, from the rules themselves."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from shardprop.frontend.build import REWRITES
from shardprop.rules.registry import RULES
from shardprop.rules.unsupported import UNSUPPORTED

_INTRODUCTION = """# Primitives

What each primitive can shard. `make docs` generates this page from the rules. It covers both
supported JAX versions, so some names exist in only one. Any factor may be uneven unless the
operation cannot run padded, in which case its operand is resharded first.

`join` stands for every slice, split, pad, roll and concatenation; `update` for a static or dynamic
update of one window; `constraint` for `with_sharding_constraint`; and `port` for a value that
enters or leaves a loop, a branch, a checkpoint or the program. Those under Slots are the planner's
own, for pipelines and micro-batches.
"""


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def table() -> str:
    families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, maker in RULES.items():
        package, _, family = maker.__module__.rpartition(".")
        if package == "shardprop.rules" and maker.__doc__:
            families[family][" ".join(maker.__doc__.split())].append(name)
    lines = [_INTRODUCTION]
    for family, rules in sorted(families.items()):
        lines += [
            f"## {family.capitalize()}",
            "",
            "| Primitives | What can be sharded |",
            "|---|---|",
        ]
        lines += [*(f"| {_names(names)} | {text} |" for text, names in rules.items()), ""]
    lines += [
        "## Rewritten before planning",
        "",
        "These are inlined, or become the operations above:",
        "",
    ]
    lines += [_names(REWRITES.keys() - RULES.keys()), "", "## Without a rule", ""]
    lines += ["One of these in a program runs replicated, and is listed in `plan.unruled`.", ""]
    lines += ["| Primitives | Why |", "|---|---|"]
    return "\n".join(
        [*lines, *(f"| {_names(names)} | {why} |" for why, names in UNSUPPORTED.items())]
    )


if __name__ == "__main__":
    print(table())
