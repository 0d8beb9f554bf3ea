"""Programs to measure and to test on, each with the layouts that its author would give it."""
