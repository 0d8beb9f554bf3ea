"""Where a sum across devices may be put off, and in what type its terms then wait.

A linear operation can run on the terms of a partial sum, so that one reduction serves many:

    total = 0
    for x in batches:
        total += x @ w      # each device adds up its own terms; one all-reduce follows the loop

That is exact for integers. For floats it changes the order of the program's additions. If one
device's terms are near 1000 and another's near -1000, the program adds up small numbers, while
here two totals grow, lose their low bits, and cancel only at the end. So, for floats:

- A replicated operand never becomes a term, unless it is zero or an accumulator's first value.
- Terms are added, and scaled on the way there, only where that saves something.
- A loop carries terms only if their count grows by the same amount on each trip.
- Beyond a few terms, they wait in a wider type. Without one, the sum is not put off that far.
- A read from a sharded array is a partial sum too, of one element and zeros. It is reduced as
  integers, which keeps every bit, so it never shares an array with terms that must be added.

`permit` applies these rules before the search, and `holding` gives the types after it. Both rest
on `count`, and that on `widths`.
"""
