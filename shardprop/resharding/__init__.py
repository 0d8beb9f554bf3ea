"""From one layout to another: the cheapest steps, halo exchanges, and running both."""
