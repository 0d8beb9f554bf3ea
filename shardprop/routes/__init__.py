"""Moving a value between layouts: finding the cheapest steps, and running them."""
