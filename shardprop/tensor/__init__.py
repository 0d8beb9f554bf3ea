"""Specs, layout inference and `DistTensor`: layouts as users handle them."""
