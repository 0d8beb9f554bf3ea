"""A traced function as a graph of operations, simplified so that rules stay few."""
