"""The planner's result as plain data, and its file."""
