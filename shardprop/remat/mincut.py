"""The cheapest set that is closed under implications: a minimum cut."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable

import numpy as np

YES, NO = "yes", "no"  # the source, which is in every set, and the sink, which is in none
_ENDLESS = 1 << 30  # SciPy's capacities are 32-bit integers


class Network:
    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {YES: 0, NO: 1}
        self._costs: dict[tuple[int, int], float] = defaultdict(float)

    def imply(self, one: Hashable, other: Hashable, cost: float = math.inf) -> None:
        """A set with the one and without the other costs so much."""
        start = self._numbers.setdefault(one, len(self._numbers))
        end = self._numbers.setdefault(other, len(self._numbers))
        self._costs[start, end] += cost

    def cheapest(self, bound: float) -> set[Hashable]:
        """Of several, the smallest. Some set must be known to cost no more than `bound`."""
        # Few programs get here, and the import takes longer than planning a small one.
        from scipy.sparse import csgraph, csr_array

        if not bound:
            return {YES}
        scaled = np.ceil(np.array(list(self._costs.values())) * (_ENDLESS / 2 / bound))
        ends, count = np.array(list(self._costs), np.int32).T, len(self._numbers)
        capacity = csr_array((np.minimum(scaled, _ENDLESS).astype(np.int32), ends), (count, count))
        spare = capacity - csgraph.maximum_flow(capacity, 0, 1).flow
        spare.eliminate_zeros()
        nodes = list(self._numbers)
        return {nodes[i] for i in csgraph.breadth_first_order(spare, 0, return_predecessors=False)}
