"""Rewrites of a whole graph. Each returns a new graph, and leaves its argument as it was."""
