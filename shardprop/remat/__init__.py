"""Rematerialisation: computing a value again where it is needed, and not keeping it until then.

`gaps` finds where values wait, `curve` chooses what to recompute for a given amount of memory, and
`rewrite` makes the graph that does so.
"""
