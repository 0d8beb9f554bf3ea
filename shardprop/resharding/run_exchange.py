"""Run an `Exchange` on each device's shard, inside `shard_map`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.hardware.backend import Backend
from shardprop.resharding import arrays
from shardprop.resharding.exchange import Exchange, Round, Transfer
from shardprop.sharding.layout import Sizes

_MOST_SLOT_ROUNDS = 5
_LONGEST_CONSTANT = 1 << 14  # a mask that is read makes a faster loop than one that is computed


def run_exchange(exchange: Exchange, sizes: Sizes, backend: Backend, *operands: Array) -> Array:
    return arrays.on_bits(backend, _Runner(exchange, sizes).run, *operands)


class _Runner:
    def __init__(self, exchange: Exchange, sizes: Sizes) -> None:
        self.exchange, self.sizes = exchange, sizes
        self.devices = sizes.count(exchange.axes)

    def run(self, *operands: Array) -> Array:
        exchange = self.exchange
        shape = list(operands[0].shape)
        for dim, extent in zip(exchange.dims, exchange.extent):
            shape[dim] = extent
        if tiles := self._tiles():
            return self._side_by_side(tiles, operands, shape)
        if (index := self._slotted_dim()) is not None:
            return self._in_slots(index, operands)
        rounds = exchange.rounds
        if rounds and rounds[0].local:  # the device's own data, shifted, is the background
            moves = rounds[0].by_sender
            shifts = {d: tuple(np.subtract(m.source, m.target)) for d, m in moves.items()}
            result, first = self._read(operands, moves, shifts, exchange.extent), 1
        else:
            result, first = jnp.zeros(shape, operands[0].dtype), 0
        for index in range(first, len(rounds)):
            box = self._deliver(rounds[index], operands)
            result = self._write(result, box, rounds[index], rounds[:index])
        return result

    def _side_by_side(
        self, tiles: list[tuple[int, Round]], operands: Sequence[Array], shape: list[int]
    ) -> Array:
        (dim,), parts, end = self.exchange.dims, [], 0
        edges = [tile for tile in tiles if tile[1].size == (1,) and len(tiles) <= 3]
        edges = edges if len(edges) < len(tiles) else []
        for start, round_ in tiles:
            if (start, round_) not in edges:
                parts.append(arrays.pad(self._deliver(round_, operands), dim, start - end, 0))
                end = start + round_.size[0]
        result = arrays.resize(lax.concatenate(parts, dim), shape)
        for start, round_ in edges:  # a selection fuses into faster loops than a concatenation
            edge = jnp.broadcast_to(self._deliver(round_, operands), shape)
            place: Any = (np if shape[dim] <= _LONGEST_CONSTANT else jnp).arange(shape[dim])
            result = lax.select(arrays.along(place == start, dim, shape), edge, result)
        return result

    def _tiles(self) -> list[tuple[int, Round]]:
        """The rounds and their starts, if they lie side by side in the same way on all devices."""
        if len(self.exchange.dims) > 1:
            return []
        tiles, end = [], 0
        for round_ in self.exchange.rounds:
            starts = {self.exchange.window(round_, m)[1][0] for m in round_.by_sender.values()}
            if len(starts) > 1:
                return []
            tiles.append((starts.pop(), round_))
        tiles.sort(key=lambda tile: tile[0])
        for start, round_ in tiles:
            if start < end:
                return []
            end = start + round_.size[0]
        return tiles

    def _slotted_dim(self) -> int | None:
        """Which of `dims`, if the result is a few equal slots along one, each filled by a round."""
        exchange = self.exchange
        if not 0 < len(exchange.rounds) <= _MOST_SLOT_ROUNDS:
            return None
        size = exchange.rounds[0].size
        moves = [move for round_ in exchange.rounds for move in round_.by_sender.values()]
        aligned = all(m.size == size and not np.mod(m.target, size).any() for m in moves)
        cut = [i for i, extent in enumerate(exchange.extent) if extent != size[i]] or [0]
        slots, rest = divmod(exchange.extent[cut[0]], size[cut[0]])
        return (
            cut[0]
            if aligned and len(cut) == 1 and not rest and slots <= _MOST_SLOT_ROUNDS
            else None
        )

    def _in_slots(self, index: int, operands: Sequence[Array]) -> Array:
        """One pass over the result, where writing round by round would take several."""
        rounds, slots = self.exchange.rounds, []
        boxes = [self._deliver(round_, operands) for round_ in rounds]
        for start in range(0, self.exchange.extent[index], rounds[0].size[index]):
            filled = {
                device: number
                for number, round_ in enumerate(rounds)
                for device, move in round_.by_receiver.items()
                if move.target[index] == start
            }
            slots.append(lax.select_n(self._lookup(filled or {0: 0}), *boxes))
        return lax.concatenate(slots, self.exchange.dims[index])

    def _lookup(self, table: dict[int, Any], default: int | None = None) -> Any:
        """This device's entry: an int if all agree. With no default, absent ones do not matter."""
        other = next(iter(table.values())) if default is None else default
        entries = [int(table.get(device, other)) for device in range(self.devices)]
        if len(set(entries)) == 1:
            return entries[0]
        index = lax.axis_index(self.exchange.axes)
        return arrays.take(jnp.array(entries, np.int32), index, 1, 0).reshape(())

    def _read(
        self,
        operands: Sequence[Array],
        moves: dict[int, Transfer],
        corners: dict[int, tuple[int, ...]],
        size: Sequence[int],
    ) -> Array:
        used, boxes = sorted({move.operand for move in moves.values()}), []
        for operand in used:
            box = operands[operand]
            for index, (dim, length) in enumerate(zip(self.exchange.dims, size)):
                starts = {d: c[index] for d, c in corners.items() if moves[d].operand == operand}
                low, high = min(starts.values()), max(starts.values())
                box = arrays.take(box, int(low), int(high - low + length), dim)
                box = arrays.take(
                    box, self._lookup({d: s - low for d, s in starts.items()}), length, dim
                )
            boxes.append(box)
        if len(boxes) == 1:
            return boxes[0]
        return lax.select_n(
            self._lookup({d: used.index(m.operand) for d, m in moves.items()}), *boxes
        )

    def _deliver(self, round_: Round, operands: Sequence[Array]) -> Array:
        moves = round_.by_sender
        corners = {device: self.exchange.window(round_, m)[0] for device, m in moves.items()}
        box = self._read(operands, moves, corners, round_.size)
        if round_.local:
            return box
        # ppermute numbers devices in the mesh's order, whatever the order of the names it is given.
        axes = self.sizes.ordered(self.exchange.axes)

        def number(device: int) -> int:
            return self.sizes.index(axes, self.sizes.coordinates(self.exchange.axes, device))

        pairs = sorted((number(m.sender), number(m.receiver)) for m in moves.values())
        return lax.ppermute(box, axes, pairs)

    def _write(self, result: Array, box: Array, round_: Round, earlier: Sequence[Round]) -> Array:
        moves, dims = round_.by_receiver, self.exchange.dims
        corners = {device: self.exchange.window(round_, m)[1] for device, m in moves.items()}
        corners = dict.fromkeys(range(self.devices), next(iter(corners.values()))) | corners
        starts = {
            dim: self._lookup({d: c[i] for d, c in corners.items()}) for i, dim in enumerate(dims)
        }
        if any(
            _intersect(corners[device], round_.size, move.target, move.size)
            for other in earlier
            for device, move in other.by_receiver.items()
        ):
            old, mask = result, jnp.array(True)
            for i, dim in enumerate(dims):
                old = arrays.take(old, starts[dim], round_.size[i], dim)
                lows = {d: m.target[i] - corners[d][i] for d, m in moves.items()}
                highs = {d: lows[d] + m.size[i] for d, m in moves.items()}
                place = lax.broadcasted_iota(np.int32, box.shape, dim)
                mask &= (place >= self._lookup(lows, 0)) & (place < self._lookup(highs, 0))
            box = lax.select(mask, box, old)
        return arrays.put(result, box, starts)


def _intersect(*boxes: Sequence[int]) -> bool:
    return all(a < b + m and b < a + n for a, n, b, m in zip(*boxes))
