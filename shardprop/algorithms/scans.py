"""Replaces a `lax.associative_scan`, and its gradient, by the one in `blocked_scan`.

Nothing is replaced until a trace of JAX's own scan, or of its gradient, has the same value numbers.
So a function with a derivative of its own keeps the gradient as it is written.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from shardprop.algorithms.blocked_scan import blocked_scan
from shardprop.algorithms.combiner import Combiner, alternate, combiners_in, level_of
from shardprop.algorithms.editor import Editor
from shardprop.algorithms.indices import maker
from shardprop.algorithms.numbering import Numbering
from shardprop.ir.graph import Block, Graph, Op, Role, Value, is_float, port
from shardprop.ir.origin import Origin
from shardprop.passes.scope import Scope

_MOST_GUESSES = 12  # at which arrays a gradient is of. Each takes a trace.

_Scan = Callable[[Callable[..., Any], int, list[Any]], list[Any]]


def in_blocks(graph: Graph, devices: int) -> Graph | None:
    editor, numbering = Editor(graph), Numbering()
    numbering.add(editor.graph.ops)
    replaced = []
    for block in editor.blocks:
        for combiner in combiners_in(block, numbering):
            if combiner.arrays[0].shape[combiner.dims[0]] >= 2 * devices:
                _Rewrite(editor, numbering, block, combiner, devices).run()
                replaced += [x.producer.op for x in combiner.slices if x.producer]
    return editor.finish(unless_alive=replaced)


def _as_written(combine: Callable[..., Any], dim: int, arrays: list[Any]) -> list[Any]:
    return lax.associative_scan(combine, arrays, axis=dim)


class _Gradient(NamedTuple):
    """Of the arrays at some places, given `cotangents` for the results at others."""

    varied: Sequence[int]
    cotangents: dict[int, Value]


@dataclass(repr=False)
class _Rewrite:
    """Of one scan."""

    editor: Editor
    numbering: Numbering
    block: Block
    combiner: Combiner
    devices: int

    def run(self) -> None:
        nothing = _Gradient((), {})
        ops, results = self._reference(nothing)
        self.numbering.add(ops)
        forward = [[x] if (x := self.numbering.find(self.block, each)) else [] for each in results]
        for block in self.editor.with_later_scans(self.block):
            if found := self._gradient_in(block):
                gradient, terms = found
                # In one block, the two passes share their values.
                self._replace(gradient, (forward if block is self.block else []), terms)
                forward = [] if block is self.block else forward
        if any(forward):
            self._replace(nothing, forward, [])

    def _function(self, scan: _Scan, gradient: _Gradient) -> Callable[..., list[Any]]:
        """From the arrays, the cotangents and what is shared, to the results and the gradients."""
        count, given = len(self.combiner.arrays), len(gradient.cotangents)

        def function(*operands: Any) -> list[Any]:
            combine = partial(self.combiner, operands[count + given :])

            def of_varied(*varied: Any) -> tuple[list[Any], list[Any]]:
                arrays = dict(enumerate(operands[:count])) | dict(zip(gradient.varied, varied))
                aligned = [*itertools.starmap(self.combiner.aligned, arrays.items())]
                results = scan(combine, self.combiner.dim, aligned)
                results = [*itertools.starmap(self.combiner.unaligned, enumerate(results))]
                return [results[place] for place in gradient.cotangents], results

            if not given:
                return of_varied()[1]
            varied = [operands[place] for place in gradient.varied]
            _, pull_back, results = jax.vjp(of_varied, *varied, has_aux=True)
            return [*results, *pull_back([*operands[count : count + given]])]

        return function

    def _operands(self, gradient: _Gradient) -> list[Value]:
        return [*self.combiner.arrays, *gradient.cotangents.values(), *self.combiner.shared]

    def _reference(self, gradient: _Gradient) -> tuple[list[Op], list[Value]]:
        """What JAX itself would compute: the operations, and the results."""
        scope = Scope(Origin())
        results = scope.results(self._function(_as_written, gradient), *self._operands(gradient))
        return scope.ops, results

    def _gradient_in(self, block: Block) -> tuple[_Gradient, list[list[Value]]] | None:
        """With the terms that add up to each array's gradient."""
        arrays, candidates = self.combiner.arrays, self._cotangents_in(block)
        for varied, places in itertools.islice(self._guesses(candidates), _MOST_GUESSES):
            # One trace serves for the cotangents of all the block's scans.
            stand_ins = [
                port([], [arrays[i].like()], Origin(), Role.BOUNDARY).outputs[0] for i in places
            ]
            ops, results = self._reference(_Gradient(varied, dict(zip(places, stand_ins))))
            for cotangents in (each for each in candidates if _types(each) == _types(stand_ins)):
                self.numbering.equate(stand_ins, cotangents)
                self.numbering.add(ops)
                terms = [self._terms_in(block, total) for total in results[len(arrays) :]]
                if all(map(self._only_add_up, terms)):
                    return _Gradient(varied, dict(zip(places, cotangents))), terms
        return None

    def _terms_in(self, block: Block, total: Value) -> list[Value]:
        """The function may add other terms among them, so that no one value is their sum."""
        if (found := self.numbering.find(block, total)) or not (op := maker(total, "add_any")):
            return [found] if found else []
        left, right = (self._terms_in(block, term) for term in op.inputs)
        return [*left, *right] if left and right else []

    def _guesses(
        self, candidates: list[list[Value]]
    ) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
        """The places of the arrays that are varied, and of the results that have cotangents."""
        arrays, wanted = self.combiner.arrays, dict.fromkeys(map(_types, candidates))
        floats = [place for place, value in enumerate(arrays) if is_float(value)]
        for count, types in itertools.product(range(len(floats), 0, -1), wanted):
            for varied in itertools.combinations(floats, count):
                for last_first in itertools.combinations(floats[::-1], len(types)):
                    if _types([arrays[place] for place in last_first[::-1]]) == types:
                        yield varied, last_first[::-1]

    def _cotangents_in(self, block: Block) -> list[list[Value]]:
        """For each gradient, what its first level takes apart, in the order of the arrays."""
        length, found = self.combiner.arrays[0].shape[self.combiner.dims[0]], []
        dims = {op: each[0] for op in block.ops if (each := alternate(op)) and not each[1]}
        # A forward pass leaves the last element out, and a backward pass has cut it off already.
        backward = [x for x in dims if tuple(x.params["limit_indices"]) == x.inputs[0].shape]
        for level, ops in itertools.groupby(backward, level_of):
            wholes = []
            for op in ops:
                join = op.inputs[0].shape[dims[op]] < length and maker(op.inputs[0], "join")
                wholes.append((join or op).inputs[0])
            if level == 1:
                found.append([*{self.numbering.of(x): x for x in wholes}.values()][::-1])
        return found

    def _replace(
        self, gradient: _Gradient, results: Sequence[list[Value]], terms: Sequence[list[Value]]
    ) -> None:
        """Each list of values adds up to one of the function's results, or is empty."""
        count, dims = len(self.combiner.arrays), self.combiner.dims
        olds = [*(results or [[]] * count), *terms]
        scope = self.editor.before(_op_of(next(x for each in olds for x in each)))
        operands = self._operands(gradient)
        # `reverse=True` reverses the arrays, which would move every shard.
        reverse = all(_reverses(maker(x, "rev"), dim) for x, dim in zip(operands, dims))

        def flipped(value: Value, place: int) -> Value:
            op = maker(value, "rev")
            if op and _reverses(op, dims[place]):
                return self.editor.bring(op.inputs[0])
            return scope.call(partial(jnp.flip, axis=dims[place]), self.editor.bring(value))

        places = [*range(count), *gradient.cotangents] if reverse else []
        operands = [
            *map(flipped, operands, places),
            *map(self.editor.bring, operands[len(places) :]),
        ]
        news = scope.results(
            self._function(partial(blocked_scan, self.devices, reverse), gradient), *operands
        )
        for old, new, place in zip(olds, news, [*range(count), *gradient.varied]):
            if not old:
                continue
            self.editor.replace(_op_of(old[0]), [flipped(new, place) if reverse else new])
            for other in old[1:]:
                self.editor.replace(_op_of(other), [scope.zeros(other)])
            for reader, _ in self.editor.graph.uses[old[0]] if reverse and not old[1:] else ():
                if _reverses(reader, dims[place]):
                    self.editor.replace(reader, [new])

    def _only_add_up(self, terms: Sequence[Value]) -> bool:
        """Whether nothing reads these but one sum, which has each once."""
        sums = []
        for value in terms:
            sums.append(set[Op]())
            while len(uses := self.editor.graph.uses[value]) == 1 and uses[0].op.name == "add_any":
                sums[-1].add(uses[0].op)
                (value,) = uses[0].op.outputs
        return len(terms) == 1 or bool(terms and set.intersection(*sums))


def _types(values: Sequence[Value]) -> tuple[object, ...]:
    return tuple((value.shape, value.dtype) for value in values)


def _op_of(value: Value) -> Op:
    assert value.producer
    return value.producer.op


def _reverses(op: Op | None, dim: int) -> bool:
    return op is not None and op.name == "rev" and tuple(op.params["dimensions"]) == (dim,)
