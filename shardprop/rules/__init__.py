"""How each primitive shards: one module for each family. Importing a module registers it."""

from shardprop.rules import (  # noqa: F401
    collectives,
    effects,
    elementwise,
    external,
    joins,
    linalg,
    lookups,
    products,
    random,
    reductions,
    shapes,
    slots,
    windows,
)
