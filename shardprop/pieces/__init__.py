"""Running a part of a program in pieces, one after another, so that its values are smaller.

Time is taken for one more mesh axis, and the rules do the rest. A factor that is sharded over it is
looped over, and a partial sum over it is an accumulator:

    logits = x @ head                   scan over pieces of x's rows:
    total = sum(f(logits))       ->       logits = x_piece @ head
                                          total += sum(f(logits))

That gives gradient accumulation, a chunked loss and blockwise attention alike. Batch norm reads a
sum over all rows, so its reader cannot be in the same loop.

`axis` has the strategies over time, `part` finds what a loop can hold, `choose` says where loops
are wanted, and `rewrite` makes them.
"""
