"""The ways in which each operation can run on a mesh, and the decisions that pick among them."""
