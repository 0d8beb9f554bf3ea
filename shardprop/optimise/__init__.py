"""Choosing the cheapest layouts whose peak memory fits."""
