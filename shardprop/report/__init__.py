"""Text, pages, checks and differences of a plan, and the audit of what XLA made of it."""
