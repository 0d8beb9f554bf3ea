"""From a jaxpr to a graph."""
