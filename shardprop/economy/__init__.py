"""Fitting a program into its memory by rewriting it: what to recompute, and what to run in pieces.

Start at `economy`. It is a search around that of `shardprop.search` for layouts.
"""
