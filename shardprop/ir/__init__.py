"""The graph: a program of whole arrays, with no layouts yet."""
