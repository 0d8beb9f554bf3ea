"""Tells the solver how many launches a program's collectives really share.

Whether two all-reduces share a launch depends on all that lies between them, which a table on two
nodes cannot see. Thirty gradients take one launch, and twenty steps of a decoder take twenty. So
the tables begin with a usual share of a launch for each kind of collective, and if `evaluate` shows
that to be far off for this program, they take the shares that it found.
"""

from __future__ import annotations

from shardprop.cost.timeline import Timeline
from shardprop.hardware.cluster import Cluster
from shardprop.resharding.resharder import LaunchShares
from shardprop.schedule.program import Reshard

# Of the step's time. A smaller error is within the model's own, and not worth solving again for.
_TOLERANCE = 0.1


def corrected_shares(
    assumed: LaunchShares, timeline: Timeline, cluster: Cluster
) -> LaunchShares | None:
    """The shares in this timeline, or None if those that were `assumed` are close enough."""
    alone = dict.fromkeys(assumed, 0.0)  # seconds of latency, if none shared a launch
    paid = dict.fromkeys(assumed, 0.0)
    for launch in timeline.launches:
        kind, axes = launch.send.kind, launch.send.axes
        if kind in assumed and isinstance(launch.instruction, Reshard):
            seconds = cluster.rates(kind, axes)[0] * launch.expected_trips
            alone[kind] += seconds
            if not launch.shared:
                paid[kind] += seconds
    error = sum(abs(paid[kind] - assumed[kind] * alone[kind]) for kind in assumed)
    if error <= _TOLERANCE * timeline.expected_seconds:
        return None
    return {kind: paid[kind] / alone[kind] if alone[kind] else assumed[kind] for kind in assumed}
