"""Finds the results that are an argument's next state, and so must keep its layout."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple


class _Subtree(NamedTuple):
    first: int
    count: int  # type: ignore[assignment]
    look: Hashable


def _subtrees(tree: Any, types: Sequence[Hashable], first: int = 0) -> Iterator[_Subtree]:
    if count := tree.num_leaves:
        yield _Subtree(first, count, (tree, *types[first : first + count]))
        for child in tree.children():
            yield from _subtrees(child, types, first)
            first += child.num_leaves


def match_state(
    in_tree: Any,
    in_types: Sequence[Hashable],
    out_tree: Any,
    out_types: Sequence[Hashable],
    donated: Collection[int],
) -> tuple[dict[int, int], dict[int, int]]:
    """Maps from result leaves to argument leaves: those that are state, and mere look-alikes.

    State is a whole donated argument, or any subtree of several leaves.
    """
    states: dict[Hashable, list[_Subtree]] = {}
    first = 0
    for argument in in_tree.children():
        for part in _subtrees(argument, in_types, first):
            if part.count > 1 or (argument.num_leaves == 1 and first in donated):
                states.setdefault(part.look, []).append(part)
        first += argument.num_leaves
    state: dict[int, int] = {}
    taken: set[int] = set()
    for result in sorted(_subtrees(out_tree, out_types), key=lambda part: -part.count):
        for part in sorted(states.get(result.look, ()), key=lambda part: part.first not in donated):
            leaves = range(part.first, part.first + part.count)
            if result.first not in state and taken.isdisjoint(leaves):
                state.update(enumerate(leaves, result.first))
                taken.update(leaves)
    spare: dict[Hashable, list[int]] = {}
    for leaf in sorted(range(len(in_types)), key=lambda leaf: leaf not in donated):
        if leaf not in taken:
            spare.setdefault(in_types[leaf], []).append(leaf)
    alike = {i: spare[t].pop(0) for i, t in enumerate(out_types) if i not in state and spare.get(t)}
    return state, alike
