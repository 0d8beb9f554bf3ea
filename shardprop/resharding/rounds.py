"""Runs one round of an `Exchange`: each device cuts a box out of its operands, and sends it.

All devices run the same code, so what differs between them is looked up by the device's number. If
devices 0, 1 and 2 send the boxes that start at 4, 0 and 4, all run `x[start:][:size]` with
`start = [4, 0, 4][axis_index]`. Where they agree, as with a halo, the start is a constant.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from shardprop.resharding import arrays
from shardprop.resharding.exchange import Exchange, Round
from shardprop.sharding.layout import Shape, Sizes


@dataclass(frozen=True)
class Device:
    """One device's part in an exchange, inside `shard_map`."""

    exchange: Exchange
    sizes: Sizes
    operands: Sequence[Array]

    @property
    def numbers(self) -> range:
        """Those of all the devices in the exchange."""
        return range(self.sizes.count(self.exchange.axes))

    def own(self, table: Mapping[int, Any], default: int | None = None) -> Any:
        """This device's entry: an int if all agree. With no default, absent ones do not matter."""
        if default is None:
            default = next(iter(table.values()))
        entries = [int(table.get(number, default)) for number in self.numbers]
        if len(set(entries)) == 1:
            return entries[0]
        index = lax.axis_index(self.exchange.axes)
        return arrays.take(jnp.array(entries, np.int32), index, 1, 0).reshape(())

    def receive(self, round_: Round) -> Array:
        """The box that a round brings here. If it brings none, the box holds anything."""
        corners = {
            sender: self.exchange.window(round_, transfer).source
            for sender, transfer in round_.by_sender.items()
        }
        box = self.read(round_, corners, round_.size)
        if round_.local:
            return box
        pairs = [(each.sender, each.receiver) for each in round_.by_sender.values()]
        return arrays.permute(self.sizes, self.exchange.axes, pairs, box)

    def read(self, round_: Round, corners: Mapping[int, Shape], size: Shape) -> Array:
        """A box of the operand that this device sends from in a round, at its entry of
        `corners`."""
        operand_of = {sender: transfer.operand for sender, transfer in round_.by_sender.items()}
        used = sorted(set(operand_of.values()))
        boxes = []
        for operand in used:
            readers = {n: corner for n, corner in corners.items() if operand_of[n] == operand}
            boxes.append(self._cut(self.operands[operand], readers, size))
        if len(boxes) == 1:
            return boxes[0]
        return lax.select_n(self.own({n: used.index(i) for n, i in operand_of.items()}), *boxes)

    def _cut(self, x: Array, corners: Mapping[int, Shape], size: Shape) -> Array:
        """A box may stick out of `x`, where a dynamic slice would be clamped. So the range that
        covers every device's box is cut first, at constant bounds, which pads it."""
        for index, (dim, length) in enumerate(zip(self.exchange.dims, size)):
            starts = {number: corner[index] for number, corner in corners.items()}
            low, high = min(starts.values()), max(starts.values())
            x = arrays.take(x, int(low), int(high - low + length), dim)
            offset = self.own({number: start - low for number, start in starts.items()})
            x = arrays.take(x, offset, length, dim)
        return x
