"""`sp.jit` and `sp.local`: options, tracing, dispatch, and agreement between hosts."""
