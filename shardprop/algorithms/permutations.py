"""Lookups by the order of a sort, as sorts. A lookup would need its whole table.

    x[argsort(keys)]            is x, carried along by a sort of the keys
    zeros.at[order].add(y)      is y, carried along by a sort of the order

The second is the gradient of the first, and of a sort.
"""

from __future__ import annotations

from functools import partial

from jax import Array, lax

from shardprop.algorithms.editor import Editor
from shardprop.algorithms.indices import maker, outermost, plain
from shardprop.algorithms.sorted_rows import overwrites
from shardprop.ir.graph import Graph, Op, Value


def as_sorts(graph: Graph, _devices: int) -> Graph | None:
    editor = Editor(graph)
    for op in [op for block in editor.blocks for op in block.ops]:
        if not (sort := sort_behind(op)):
            continue
        scope, dim, order = editor.before(op), sort.params["dimension"], plain(op.inputs[1])
        if op.name == "gather" and op.inputs[0] in sort.inputs:  # it has been carried along already
            editor.replace(op, [editor.bring(sort.outputs[sort.inputs.index(op.inputs[0])])])
            continue
        if op.name == "gather":
            operands = [*sort.inputs[: sort.params["num_keys"]], op.inputs[0]]
        else:
            operands = [order, op.inputs[2]]
        editor.replace(op, [scope.call(partial(_last_sorted, dim), *map(editor.bring, operands))])
    return editor.finish()


def _last_sorted(dim: int, *operands: Array) -> Array:
    return lax.sort(operands, dim, num_keys=len(operands) - 1)[-1]


def sort_behind(op: Op) -> Op | None:
    """If it moves each element along one dimension by the order of a sort, that sort."""
    if op.name != "gather" and not (op.name.startswith("scatter") and overwrites(op)):
        return None
    sort = maker(order := plain(op.inputs[1]), "sort")
    if not sort or not sort.params["is_stable"]:  # a second sort must give the same order
        return None
    dim, shape = sort.params["dimension"], order.shape
    numbers = maker(outermost(sort.inputs[sort.outputs.index(order)]), "iota")
    others = tuple(d for d in range(len(shape)) if d != dim)
    moved: Value = op.outputs[0] if op.name == "gather" else op.inputs[2]
    is_along = [*map(tuple, op.params["dimension_numbers"])] == [(), (dim,), (dim,), others, others]
    is_whole = op.inputs[0].shape == moved.shape == shape
    return (
        sort if numbers and numbers.params["dimension"] == dim and is_along and is_whole else None
    )
