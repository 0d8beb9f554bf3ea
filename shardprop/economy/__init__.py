"""Fitting a program into its memory by rewriting it: what to recompute, and what to run in pieces.

`trials` is the search, around that of `shardprop.search` for layouts.
"""
