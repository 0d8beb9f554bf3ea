"""What the devices and their links cost, and how each of XLA's back ends behaves."""
