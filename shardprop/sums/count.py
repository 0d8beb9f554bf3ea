"""Counts the terms that each device adds up before a partial sum is reduced."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from shardprop.hardware.backend import Backend
from shardprop.ir.constants import is_zero
from shardprop.ir.graph import Block, Graph, Op, Role, Use, Value, is_float
from shardprop.rules.vocabulary import Factor, Terms
from shardprop.sums.widths import bits_for

_UNKNOWN_TRIPS = 1 << 20  # so many that only float64 will do
_MOST_NESTED = 4  # loops that one sum is put off through; each counts its body about four times

Factors = Mapping[Op, Sequence[Factor]]  # of each operation, those that make its results partial


class Sum(NamedTuple):
    """What is known of a value that is, or may be, partial."""

    terms: float = 0  # the most that one device has added up in one element
    read: bool = False  # it may be elements of a sharded array, among zeros
    computed: bool = False  # it may have terms on several devices
    bits: int = 0  # of the wider floats that hold its terms, if it needs any

    def either(self, other: Sum) -> Sum:
        return Sum(
            max(self.terms, other.terms),
            self.read or other.read,
            self.computed or other.computed,
            max(self.bits, other.bits),
        )


_ZERO, _READ, _COMPUTED = Sum(), Sum(1, read=True), Sum(1, computed=True)


def is_carry(op: Op) -> bool:
    return op.role is Role.CARRY


def partial_operands(op: Op, factor: Factor) -> list[Use]:
    return [Use(op, tensor) for tensor in factor.partial if tensor < len(op.inputs)]


def leading_to(values: Iterable[Value], factors: Factors) -> set[Value]:
    """These values, and those whose terms can become theirs."""
    pending = list(values)
    found = set(pending)
    while pending:
        maker = pending.pop().producer
        if maker is None:
            continue
        for factor in factors.get(maker.op, ()):
            fresh = {use.value for use in partial_operands(maker.op, factor)} - found
            found |= fresh
            pending += fresh
    return found


def pinned_partial(graph: Graph) -> tuple[list[Value], list[Value]]:
    """The values that the user takes as partial sums, and those that they give as such."""
    taken, given = list[Value](), list[Value]()
    for op in graph.nodes:
        for tensor, pin in enumerate(op.tensor_pins):
            if pin.layout.partial:
                (taken if tensor < len(op.inputs) else given).append(op.tensors[tensor])
    return taken, given


def is_maskable(graph: Graph, use: Use) -> bool:
    """Whether one device may take this operand as its term, beside zeros on the others."""
    return not is_float(use.value) or is_zero(use.value) or _starts_a_total(graph, use)


def _starts_a_total(graph: Graph, use: Use) -> bool:
    """Whether this is the first value of a carry, and `carry += something` is all that becomes of
    it, at least once. It is then one more term of a sum, and is never seen unchanged."""
    if not is_carry(use.op) or use.index != 0:
        return False
    inside, updated = use.op.outputs[:-1], use.op.inputs[1]
    readers = [each.op for value in inside for each in graph.uses.get(value, ())]
    if len(readers) == 1 and _only_drops_weak_type(readers[0]):
        readers = [each.op for each in graph.uses.get(readers[0].outputs[0], ())]
    adds = len(readers) == 1 and readers[0].name in ("add", "add_any", "sub")
    runs = bool(graph.regions[use.op].blocks[-1].trips)
    return adds and readers[0].outputs[0] is updated and runs


def _only_drops_weak_type(op: Op) -> bool:
    return op.name == "convert_element_type" and op.inputs[0].dtype == op.outputs[0].dtype


def _nested_loops(op: Op) -> int:
    """How many loops lie one within another here, with this one if it is a loop."""
    inside = (_nested_loops(each) for block in op.blocks for each in block.ops if each.blocks)
    return max(inside, default=0) + (1 if op.name in ("scan", "while") else 0)


class Count:
    """Follows partial sums through a graph, given the factors that may be sharded.

    Attributes:
        sums: each value that can be partial.
        safe: for each operation, the factors that keep the rules of this package.
        final: whether the factors have been chosen already, so that none can be refused.
    """

    def __init__(self, graph: Graph, factors: Factors, backend: Backend, final: bool) -> None:
        self.graph, self.factors, self.final = graph, factors, final
        self.widest = backend.widest_float
        taken, given = pinned_partial(graph)
        # The user gets these terms in the value's own type, so a wider one would not help.
        self.handed_over = leading_to(taken, factors)
        self.sums: dict[Value, Sum] = dict.fromkeys(given, _COMPUTED)
        self.safe: dict[Op, list[Factor]] = {}

    def run(self) -> Count:
        self._block(self.graph.body)
        return self

    def _block(self, block: Block) -> None:
        for op in block.ops:
            if not op.ports:
                self._operation(op)
                continue
            fed = dict.fromkeys(use.op for use in op.feeds)
            for port in fed:
                if not is_carry(port):
                    self._operation(port)
            self._region(op)
            for port in op.ports:
                if port not in fed:
                    self._operation(port)

    def _operand(self, use: Use) -> Sum | None:
        """None if it cannot be partial."""
        found = self.sums.get(use.value)
        if _starts_a_total(self.graph, use) and not is_zero(use.value):
            return (found or _COMPUTED)._replace(read=False, computed=True)
        if found is None and is_maskable(self.graph, use):
            return _ZERO
        return found or (_COMPUTED if self.final else None)  # `check_rule` masks any operand

    def _record(self, op: Op, factors: Sequence[Factor], result: Sum | None) -> None:
        """A loop's body is counted several times, and the last count stands."""
        self.safe[op] = list(factors)
        for value in op.outputs:
            if result is None:
                self.sums.pop(value, None)
            else:
                self.sums[value] = result

    def _operation(self, op: Op) -> None:
        if op not in self.factors:
            return
        safe, merged = [], None
        for factor in self.factors[op]:
            if (result := self._result(op, factor)) is not None:
                safe.append(factor)
                merged = result.either(merged or _ZERO)
        self._record(op, safe, merged)

    def _result(self, op: Op, factor: Factor) -> Sum | None:
        """Of the operation with this factor sharded, or None if that is not safe."""
        uses, value = partial_operands(op, factor), op.outputs[0]
        if not (self.final or factor.places or any(use.value in self.sums for use in uses)):
            return None  # there is no sum to put off
        operands = [operand for use in uses if (operand := self._operand(use)) is not None]
        if len(operands) < len(uses):
            return None
        if factor.terms is Terms.MOVED:
            return self._moved(value, [*operands, _READ if factor.places else _ZERO])
        # To sum what was only read is one reduction in another order, however long it is.
        waiting = sum(each.terms * (factor.fan_in if each.computed else 1) for each in operands)
        bits = max((each.bits for each in operands), default=0)
        own = 1 if factor.places else 0  # a sharded factor starts a term of its own
        result = Sum(waiting + own, computed=True, bits=bits)
        if waiting and factor.terms is not Terms.OTHER:  # that may run in only one type
            # A difference is where a program expects large values to cancel.
            return self._widened(value, result, at_once=op.name == "sub")
        # Even a single term may overflow a float16, where the whole sum does not.
        overflows = value.dtype == np.float16 and factor.terms is Terms.ADDED
        return result._replace(bits=32) if overflows and value not in self.handed_over else result

    def _moved(self, value: Value, operands: Sequence[Sum]) -> Sum | None:
        merged = _ZERO
        for operand in operands:
            merged = merged.either(operand)
        mixes = merged.read and merged.computed and sum(each.terms > 0 for each in operands) > 1
        return None if mixes and is_float(value) and not self.final else merged

    def _widened(self, value: Value, result: Sum, at_once: bool = False) -> Sum | None:
        """With a type that is wide enough for its terms, or None if there is none. `at_once`, not
        even a few may stay in the value's own."""
        if not is_float(value):
            return result
        widest = jnp.finfo(value.dtype).bits if value in self.handed_over else self.widest
        bits = bits_for(value, result.terms, widest, at_once)
        if bits is None:
            if not self.final:
                return None
            bits = widest
        return result._replace(bits=max(result.bits, bits))

    def _region(self, region: Op) -> None:
        """Count a loop or a branch. Carries that cannot be partial drop out, until all can."""
        firsts: dict[Op, Sum] = {}
        shallow = _nested_loops(region) <= _MOST_NESTED
        for port in region.ports:
            if is_carry(port) and port in self.factors:
                if not shallow or (first := self._operand(Use(port, 0))) is None:
                    self._drop(port)
                else:
                    firsts[port] = first
        while len(lasts := self._all_trips(region, firsts)) < len(firsts):
            for port in [port for port in firsts if port not in lasts]:
                del firsts[port]
                self._drop(port)
        for port, last in lasts.items():
            self._record(port, self.factors[port], last)

    def _drop(self, carry: Op) -> None:
        uncounted = Sum(math.inf, computed=True)
        self._record(carry, (), self._widened(carry.outputs[0], uncounted) if self.final else None)

    def _all_trips(self, loop: Op, firsts: dict[Op, Sum]) -> dict[Op, Sum]:
        """The carries after the last trip, without following every one. Stops at any that fail.

        A carry with 3 terms after one trip and 5 after two is guessed to gain 2 on each. The last
        trip must bear that out, which it does not for `c = c + roll(c) + term`. Counts are sums and
        maxima, so they are convex, and the trips in between are then within the guess too.
        """
        once = self._trip(loop, firsts)
        if len(once) < len(firsts) or not firsts:
            return once
        twice = self._trip(loop, once)
        if len(twice) < len(firsts) or twice == once:
            return twice
        trips = loop.blocks[-1].trips
        more = max((_UNKNOWN_TRIPS if trips is None else trips) - 1, 1)
        guesses, before_last = {}, {}
        for port, found in twice.items():
            growth = found.terms - once[port].terms
            guess: Sum | None = found._replace(terms=once[port].terms + more * growth)
            if growth and guess:
                guess = self._widened(port.outputs[0], guess)
            if guess:
                guesses[port] = guess
                before_last[port] = guess._replace(terms=guess.terms - growth)
        if len(guesses) < len(firsts):
            return guesses
        lasts = self._trip(loop, before_last)
        return {port: last for port, last in lasts.items() if last == guesses[port]}

    def _trip(self, region: Op, carries: dict[Op, Sum]) -> dict[Op, Sum]:
        """Count a region's blocks once, and return the carries that are partial afterwards."""
        for port, start in carries.items():
            self._record(port, (), start)
        for block in region.blocks:
            self._block(block)
        after = {}
        for port, start in carries.items():
            end = self._operand(Use(port, 1))
            if end is None:
                continue
            merged = self._moved(port.outputs[0], [start, end])
            if merged and (merged.terms or self.final):
                after[port] = merged
        return after
