"""The operands and results of cuDNN's attention, as JAX passes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jax import Array

from shardprop.ir.graph import Op
from shardprop.rules.registry import ATTENTION

# The places of operands. One that is not given is an empty array.
QUERY, KEY, VALUE, BIAS = range(4)
TABLES = range(4, 10)  # lengths, offsets and pages, each with a row for each sequence
QUERY_LENGTHS, KEY_LENGTHS, _QUERY_OFFSETS, _KEY_PAGES = 4, 5, 6, 8
STATISTICS, RESULT, COTANGENT = range(10, 13)  # only the backward kernel takes these


@dataclass(frozen=True)
class Attention:
    """A forward or a backward kernel. The *statistics* are the logarithm of each softmax's sum, as
    `[batch, head, position]`. The lists are of tensors, with results counted after operands."""

    op: Op

    @property
    def is_forward(self) -> bool:
        return self.op.name == ATTENTION[0]

    @property
    def head(self) -> int:
        return 2 if self.op.params["layout"] == 0 else 1  # BTNH or BNTH

    @property
    def position(self) -> int:
        return 3 - self.head

    @property
    def mask(self) -> str:
        return self.op.params["mask_type"].name

    @property
    def is_causal(self) -> bool:
        return "CAUSAL" in self.mask

    @property
    def is_paged(self) -> bool:
        return bool(self.op.inputs[_KEY_PAGES].size)

    @property
    def is_packed(self) -> bool:
        return bool(self.op.inputs[_QUERY_OFFSETS].size)

    @property
    def like_queries(self) -> list[int]:
        read = [QUERY] if self.is_forward else [QUERY, RESULT, COTANGENT]
        return [*read, *self._results(QUERY)]

    @property
    def like_keys(self) -> list[int]:
        return [KEY, VALUE, *([] if self.is_forward else self._results(KEY, VALUE))]

    @property
    def like_bias(self) -> list[int]:
        return [BIAS, *self._results(BIAS)] if self.op.inputs[BIAS].size else []

    @property
    def statistics(self) -> list[int]:
        return self._results(1) if self.is_forward else [STATISTICS]

    def _results(self, *places: int) -> list[int]:
        return [len(self.op.inputs) + place for place in places if place < len(self.op.outputs)]

    def kernel(self, operands: Sequence[Any], mask: str = "", **changes: Any) -> list[Array]:
        """The kernel itself, without the partitioning that JAX wraps it in."""
        params = self.op.params | changes
        if mask:
            params["mask_type"] = type(params["mask_type"])[mask]
        return list(self.op.primitive.impl(*operands, **params))
