"""The program: the instructions that each device runs, in order."""
