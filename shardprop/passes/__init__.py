"""Rewrites of a whole graph. Each leaves its argument as it was."""
