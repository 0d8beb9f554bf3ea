"""Makes the planner recompute and cut at random, whether or not that saves anything."""

import collections
import contextlib
from unittest import mock

from shardprop.economy.economy import Economy
from shardprop.economy.rewrites import Rewrites
from shardprop.pieces.part import Finder, Loop
from shardprop.pieces.rewrite import in_pieces
from shardprop.remat.curve import Recompute
from shardprop.remat.gaps import ScanGap, gaps_of
from shardprop.remat.rewrite import recomputing


def some(rng, gap):
    share = rng.choice([0.3, 0.7, 1])
    return tuple(index for index in range(len(gap.ops)) if rng.random() < share)


def random_step(rng, number, gap):
    step = Recompute(number, some(rng, gap))
    kind = rng.random() if isinstance(gap, ScanGap) else 1
    if kind < 0.3:
        return step._replace(last_trips=rng.randint(1, gap.copies - 1), last_ops=some(rng, gap))
    if kind < 0.6 and gap.repeats_whole:
        return step._replace(group=rng.randint(2, gap.copies))
    return step


def random_loops(rng, graph, backend, reach):
    """One, if any of a few draws gives a loop."""
    finder = Finder(graph, backend)
    for _ in range(8):
        number, count = rng.randrange(len(graph.ops)), rng.choice([2, 2, 3, 4, 5])
        op = graph.ops[number]
        space = finder.axis(count).space(op)
        factors = [pair for pair in zip(space.names, space.factors) if pair[1].places]
        if op.role or not op.outputs or not factors:
            continue
        name, factor = rng.choice(factors)
        size = min(op.tensors[tensor].shape[dim] for tensor, dim, _ in factor.places)
        loop = Loop(number, name, rng.choice([1, max(size // count, 1)]), count, reach)
        if count <= size and (part := finder.part(loop)) and part.ops:
            return (loop,)
    return ()


@contextlib.contextmanager
def rewriting_at_random(rng):
    """Counts the rewrites of each kind."""
    counts = collections.Counter()

    def first(economy):
        graph, backend = economy.graph, economy.cluster.backend
        gaps = gaps_of(graph)
        steps = tuple(random_step(rng, *each) for each in enumerate(gaps) if rng.random() < 0.8)
        graph = recomputing(graph, gaps, steps)
        batch = random_loops(rng, graph, backend, 0) if rng.random() < 0.6 else ()
        graph = in_pieces(graph, batch, backend)
        parts = random_loops(rng, graph, backend, rng.choice([2, 4, 100]))
        counts.update(recompute=any(step.ops for step in steps), batch=len(batch), parts=len(parts))
        search = economy.search_of(in_pieces(graph, parts, backend), economy.cluster.sizes)
        return Rewrites(steps, batch, parts), search

    with mock.patch.object(Economy, "_first", property(first)):
        yield counts
