"""From a scheduled program to a JAX function, with every collective explicit."""
