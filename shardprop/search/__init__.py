"""Finds the decisions that make the fastest program in the memory there is."""
