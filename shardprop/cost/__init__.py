"""What a set of decisions costs, in time and in memory."""
