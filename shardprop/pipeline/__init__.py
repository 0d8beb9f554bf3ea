"""Running a stack of like layers as a pipeline, so that only activations cross the slow links.

Each *stage* is a group of devices with some of the layers. All stages run one program, in *ticks*:
a stage puts a micro-batch through its layers, and sends it on to the next. On three stages:

    tick        0   1   2   3   4   5
    stage 0     a   b   c   d   .   .
    stage 1     .   a   b   c   d   .
    stage 2     .   .   a   b   c   d

The dots are the *bubble*. Those ticks run too, on anything, and their results are selected away.

The stack is a scan, and its backward pass is another. `roll` makes those from unrolled layers, and
`totals` moves out of them what needs the whole batch. `stacks` finds them, `timetable` says what
runs when, `staged_scan` what the stages hold, and `ticks` makes the loops. `rewrite` puts those in
the graph, with `rounds` where the two passes take turns. A stage's operations are those of a piece
(`shardprop.pieces`), in a region like the user's `shard_map`, so the search gives them the other
axes as it would any others.
"""
