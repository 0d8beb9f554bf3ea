"""Irregular reshards between devices, such as halos, as a few rounds of point-to-point sends."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from shardprop.sharding.layout import Axes, Layout, Shape, Sizes, axes_of, spans


class Transfer(NamedTuple):
    """A box copied from one device's operand into another's result."""

    sender: int
    receiver: int
    operand: int
    source: Shape
    target: Shape
    size: Shape


@dataclass(eq=False)
class Round:
    """Transfers that go at once: each device sends at most one and receives at most one."""

    local: bool
    size: Shape
    by_sender: dict[int, Transfer] = field(default_factory=dict)
    by_receiver: dict[int, Transfer] = field(default_factory=dict)

    def has_room(self, transfer: Transfer) -> bool:
        fits = all(mine >= its for mine, its in zip(self.size, transfer.size))
        return fits and self.local == (transfer.sender == transfer.receiver)

    def add(self, transfer: Transfer) -> None:
        self.by_sender[transfer.sender] = self.by_receiver[transfer.receiver] = transfer


class Window(NamedTuple):
    """A box's corner in the sender's operand, and in the receiver's result."""

    source: Shape
    target: Shape


class Exchange(NamedTuple):
    """Rounds that build a result of `extent` along `dims`. What none of them writes is undefined.

    Devices are numbered row-major along `axes`.
    """

    axes: Axes
    dims: tuple[int, ...]
    extent: Shape
    rounds: tuple[Round, ...]

    def remote(self) -> list[Round]:
        return [round_ for round_ in self.rounds if not round_.local]

    def window(self, round_: Round, transfer: Transfer) -> Window:
        """A transfer may be smaller than its round, but travels in a box of the round's size. That
        box starts where the transfer does, or as much earlier as keeps it inside the result."""
        sides = zip(transfer.target, self.extent, round_.size)
        target = tuple(min(start, extent - size) for start, extent, size in sides)
        shifts = zip(transfer.source, transfer.target, target)
        return Window(tuple(start - old + new for start, old, new in shifts), target)

    def identity(self, round_: Round) -> tuple[object, ...]:
        """Equal for rounds that send the same data of the same operands to the same devices."""
        transfers = sorted(round_.by_sender.items())
        sent = tuple(
            (s, m.receiver, m.operand, self.window(round_, m).source) for s, m in transfers
        )
        return self.axes, self.dims, round_.size, sent


def _in_rounds(transfers: Iterable[Transfer]) -> tuple[Round, ...]:
    # Like transfers are neighbours in this order, so that most rounds need no per-device offsets.
    def order(transfer: Transfer) -> tuple[object, ...]:
        return (
            transfer.sender != transfer.receiver,
            -math.prod(transfer.size),
            transfer.target,
            transfer,
        )

    rounds: list[Round] = []
    for transfer in sorted(transfers, key=order):
        roomy = [round_ for round_ in rounds if round_.has_room(transfer)]
        sending = [round_ for round_ in roomy if transfer.sender not in round_.by_sender]
        receiving = [round_ for round_ in roomy if transfer.receiver not in round_.by_receiver]
        found = next((round_ for round_ in sending if round_ in receiving), None)
        if not found and sending and receiving and sending[0].size == receiving[0].size:
            _free_receiver(transfer.receiver, found := sending[0], receiving[0])
        if not found:
            rounds.append(found := Round(transfer.sender == transfer.receiver, transfer.size))
        found.add(transfer)
    return tuple(rounds)


def _free_receiver(receiver: int, busy: Round, idle: Round) -> None:
    """Swap a chain of transfers between two rounds, which saves a round (König's theorem)."""
    chain: list[tuple[Transfer, Round, Round]] = []
    while transfer := busy.by_receiver.get(receiver):
        chain.append((transfer, busy, idle))
        if not (transfer := idle.by_sender.get(transfer.sender)):
            break
        chain.append((transfer, idle, busy))
        receiver = transfer.receiver
    for transfer, old, _ in chain:
        del old.by_sender[transfer.sender], old.by_receiver[transfer.receiver]
    for transfer, _, new in chain:
        new.add(transfer)


@lru_cache(maxsize=4096)
def fetch(
    axes: Axes,
    dim: int,
    blocks: Shape,
    portions: tuple[tuple[int | None, int, int], ...],
    starts: Shape,
    extent: int,
) -> Exchange:
    """Give device `i` the range of `extent` at `starts[i]` of the portions laid end to end.

    A portion is (operand, start, length), and one with no operand is left undefined.
    Operand `k` is sharded along `dim` over `axes`, in blocks of `blocks[k]`, or if that is 0,
    is replicated.
    """
    transfers = []
    for receiver, wanted in enumerate(starts):
        offset = 0
        for operand, start, length in portions:
            low, high = max(wanted, offset), min(wanted + extent, offset + length)
            while operand is not None and low < high:
                sender, source, size = receiver, start + low - offset, high - low
                if blocks[operand]:
                    sender, source = divmod(source, blocks[operand])
                    size = min(size, blocks[operand] - source)
                transfers.append(
                    Transfer(sender, receiver, operand, (source,), (low - wanted,), (size,))
                )
                low += size
            offset += length
    return Exchange(axes, (dim,), (extent,), _in_rounds(transfers))


@lru_cache(maxsize=1024)
def between(shape: Shape, source: Layout, target: Layout, sizes: Sizes) -> Exchange:
    """Go straight from one layout to another, each device getting only what it lacks."""
    dims = tuple(d for d in range(len(shape)) if source.dims[d] != target.dims[d])
    holders = [axis for d in dims for axis in axes_of(source.dims[d])]
    axes = sizes.ordered(holders + [axis for d in dims for axis in axes_of(target.dims[d])])
    copies = tuple(axis for axis in axes if axis not in holders)
    held = [_held_runs(shape[d], source, d, sizes) for d in dims]
    transfers, load = [], Counter[int]()
    for receiver in range(sizes.count(axes)):
        at = sizes.coordinates(axes, receiver)
        wanted = (list(spans(shape[d], target.dims[d], sizes, at)) for d in dims)
        for box in itertools.product(*map(_overlaps, held, wanted)):
            owner, sources, targets, size = zip(*box)
            place = {axis: index for part in owner for axis, index in part.items()}
            sender = sizes.index(axes, at | place)
            if sender != receiver:  # any copy will do: take the least busy, the nearest if equal
                others = (sizes.coordinates(copies, i) for i in range(sizes.count(copies)))
                senders = [sender, *(sizes.index(axes, place | other) for other in others)]
                sender = min(senders, key=load.__getitem__)
                load[sender] += 1
            transfers.append(Transfer(sender, receiver, 0, sources, targets, size))
    local = target.local_shape(shape, sizes)
    return Exchange(axes, dims, tuple(local[d] for d in dims), _in_rounds(transfers))


_Run = tuple[dict[str, int], Shape]


def _held_runs(size: int, layout: Layout, dim: int, sizes: Sizes) -> list[_Run]:
    axes = axes_of(layout.dims[dim])
    owners = [sizes.coordinates(axes, index) for index in range(sizes.count(axes))]
    return [(at, span) for at in owners for span in spans(size, layout.dims[dim], sizes, at)]


def _overlaps(
    held: Sequence[_Run], wanted: Sequence[Shape]
) -> list[tuple[dict[str, int], int, int, int]]:
    """The owner, the local starts at both ends and the length of each part of what is wanted."""
    found = []
    for (owner, (start, length, source)), (first, count, target) in itertools.product(held, wanted):
        low, high = max(start, first), min(start + length, first + count)
        if low < high:
            found.append((owner, source + low - start, target + low - first, high - low))
    return found
